"""`moe_sorting` against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import is_untouched, poisoned, randint, randn

from aiter_lite import moe_sorting, moe_sorting_fwd
from aiter_lite.ops.experts import reference
from experts.test_align import THRESHOLDS, random_ids

pytestmark = pytest.mark.contract
I32, BF16 = torch.int32, torch.bfloat16


def checked(topk_ids, weights, experts, block_size, mask=None, count=None, cleared=slice(1, 12)):
    """Sorts into the middle of poisoned buffers. `cleared` is moe_buf's place in its own."""
    expected = reference.moe_sorting(topk_ids, weights, experts, block_size, mask, count)
    buffers = [poisoned(len(part) + 2, dtype=part.dtype, device=topk_ids.device) for part in expected]
    moe_buf = torch.ones(cleared.stop + 9, dtype=BF16, device=topk_ids.device)
    lists = [buffer[1:-1] for buffer in buffers]
    moe_sorting_fwd(topk_ids, weights, *lists, moe_buf[cleared], experts, block_size, mask, count)
    for got, wanted, buffer in zip(lists, expected, buffers, strict=True):
        assert torch.equal(got, wanted)
        assert is_untouched(buffer[[0, -1]])
    assert (moe_buf == 0).nonzero().flatten().tolist() == list(range(cleared.start, cleared.stop))
    return lists


def routes(tokens, k, experts, device, seed=0):
    return random_ids(tokens, k, experts=experts, device=device, seed=seed).int(), randn(tokens, k, device=device)


def test_aiters_layout(device):
    topk_ids = torch.tensor([[3, 0], [1, 3], [3, -1]], dtype=I32, device=device)
    weights, slot, padding = torch.arange(1.0, 7, device=device).view(3, 2), 2**24, 2 * 2**24 + 3
    ids, sorted_weights, experts, totals, moe_buf = moe_sorting(topk_ids, weights, 4, 5, BF16, 2)
    assert ids.tolist() == [slot + 0, padding, 1, padding, 0, slot + 1, 2, *[padding] * 5]
    assert sorted_weights.tolist() == [2, 0, 3, 0, 1, 4, 5, 0, 0, 0, 0, 0]
    assert (experts.tolist(), totals.tolist()) == ([0, 1, 3, 3, -1, -1], [8, 3])
    assert (moe_buf.dtype, moe_buf.tolist()) == (BF16, [[0] * 5] * 3)

    mask, count = (torch.tensor(values, dtype=I32, device=device) for values in ([0, 1, 1, 1], [2]))
    ids, _, experts, totals, _ = moe_sorting(topk_ids, weights, 4, 5, BF16, 2, mask, count)
    assert ids.tolist() == [1, padding, 0, slot + 1, *[padding] * 8]
    assert (experts.tolist(), totals.tolist()) == ([0, 2, -1, -1, -1, -1], [4, 2])


def test_what_moe_buf_is(device):
    given = *routes(3, 2, 4, device), 4, 6, torch.float32
    output, mask = poisoned(3, 6, dtype=torch.float32, device=device), torch.ones(4, dtype=I32, device=device)
    assert moe_sorting(*given, accumulate=False, output=output)[4].shape == (0, 0)
    assert is_untouched(output)
    assert moe_sorting(*given, expert_mask=mask, accumulate=False, output=output, dispatch_policy=2)[4] is output
    assert output.count_nonzero() == 0


@pytest.mark.parametrize("count", [-(2**31), -1, 0, 4, 5, 6, 2**31 - 1])
def test_num_local_tokens_is_not_trusted(device, count):
    """As in aiter's own tests, the ids have spare rows and the weights have none."""
    topk_ids, weights = routes(8, 3, 6, device)
    totals = checked(topk_ids, weights[:5].clone(), 6, 4, count=torch.tensor(count, dtype=I32, device=device))[3]
    assert totals[1] == min(max(count, 0), 5)


@pytest.mark.parametrize("cleared", [slice(0, 0), slice(3, 5), slice(8, 24), slice(7, 41), slice(1, 30000)], ids=str)
def test_moe_buf_is_cleared_wherever_it_lies(device, cleared):
    checked(*routes(2, 2, 4, device), 4, 2, cleared=cleared)


def test_each_path_on_a_few_rows(device):
    for tokens, experts in [(0, 4), (300, 600), (min(THRESHOLDS) // 2 + 1, 20)]:
        mask, count = randint(0, 2, experts, device=device).int(), torch.tensor([tokens - 9], dtype=I32, device=device)
        checked(*routes(tokens, 2, experts, device), experts, 4, mask, count)


def test_any_id_type_and_layout(device):
    topk_ids, weights = routes(9, 127, 5, device)
    mask = randint(-1, 2, 10, device=device).int()[::2]
    checked(topk_ids.long(), weights, 5, 3, mask)
    checked(topk_ids.to(torch.uint32)[::2, 1:], weights.T.contiguous().T[::2, 1:], 5, 3, mask)


@settings(max_examples=40)
@given(
    tokens=st.integers(0, 70) | st.integers(0, 600),
    k=st.integers(1, 9),
    experts=st.integers(1, 40) | st.integers(1, 1200),
    block_size=st.integers(1, 40),
    masked=st.booleans(),
    count=st.none() | st.integers(-1, 100),
    seed=st.integers(0, 2**32),
)
def test_any_shape(device, tokens, k, experts, block_size, masked, count, seed):
    mask = randint(0, 2, experts, device=device, seed=seed + 1).int() if masked else None
    count = None if count is None else torch.tensor([count], dtype=I32, device=device)
    checked(*routes(tokens, k, experts, device, seed), experts, block_size, mask, count)
