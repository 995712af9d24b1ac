"""`moe_sum` against the reference, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, NAN, needs_gpu, randn, random_bits

from aiter_lite import moe_sum
from aiter_lite.ops.experts import reference as reference_align

pytestmark = pytest.mark.contract
POISON = 77.0


def checked(input, topk_ids=None, expert_map=None, margin=8):
    """Sums into the middle of a poisoned buffer."""
    expected = reference_align.moe_sum(input, topk_ids, expert_map)
    tokens, columns = input.shape[:-2].numel(), input.shape[-1]
    buffer = input.new_full((tokens + 2, columns + 2 * margin), POISON)
    output = buffer[1:-1, margin : margin + columns]
    assert moe_sum(input, output, topk_ids, expert_map) is None
    got = output.clone().view(expected.shape)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    output.fill_(POISON)
    assert (buffer == POISON).all()
    return got


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(33, 8, 7168), (5, 22, 2056), (3, 1, 1), (2, 3, 4, 100), (6, 64), (0, 8, 16), (4, 0, 16), (4, 2, 0)],
    ids=str,
)
def test_shapes(device, dtype, shape):
    checked(randn(*shape, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bits_round_as_torch_does(device, dtype):
    checked(random_bits(64, 2, 4096, dtype=dtype, device=device))
    for size in (torch.finfo(dtype).tiny, 1.0, torch.finfo(dtype).max / 2):
        checked((randn(16, 3, 4096, device=device) * size).to(dtype))


def test_the_sum_is_taken_in_float32(device):
    input = torch.tensor([256.0, 1, 1, 1, 1], dtype=torch.bfloat16, device=device).view(1, 5, 1)
    assert checked(input).item() == 260


def test_skipped_slots_may_hold_anything(device):
    input = torch.tensor([[1.0, NAN, 4], [NAN, 16, NAN], [NAN, NAN, NAN]], device=device)[..., None].repeat(1, 1, 8)
    topk_ids = torch.tensor([[0, -1, 2], [1, 2, 3], [4, 2**32, 1000000]], device=device)
    expert_map = torch.tensor([0, -1, 1, 4], dtype=torch.int32, device=device)
    assert checked(input, topk_ids, expert_map)[:, 0].tolist() == [5, 16, 0]
    assert checked(input[:1], topk_ids[:1])[:, 0].tolist() == [5]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layout(device, dtype):
    whole = randn(4, 6, 5, 72, dtype=dtype, device=device)
    views = [whole[..., 1:65], whole[..., :64], whole[..., ::3], whole.permute(2, 1, 0, 3), whole.transpose(2, 3)]
    for input in [*views, whole[:, :, :1].expand(4, 6, 9, 72)]:
        topk_ids = randn(*input.shape[-2::-1], device=device).int().permute(*range(input.ndim - 2, -1, -1))
        for margin in (1, 8):
            checked(input, margin=margin)
            checked(input, topk_ids, margin=margin)


@settings(max_examples=100)
@given(
    shape=st.tuples(
        st.integers(1, 40), st.integers(1, 20), st.integers(1, 70) | st.integers(1, 600).map(lambda n: 8 * n)
    ),
    dtype=st.sampled_from(DTYPES),
    id_dtype=st.none() | st.sampled_from([torch.int32, torch.uint32, torch.int64]),
    mapped=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_shape(device, shape, dtype, id_dtype, mapped, seed):
    topk_ids = expert_map = None
    if id_dtype:
        topk_ids = (randn(*shape[:2], device=device, seed=seed) * 3 + 3).long().to(id_dtype)
        expert_map = torch.tensor([2, -1, 0, 9, 1, -1], device=device).to(id_dtype) if mapped else None
    checked(randn(*shape, dtype=dtype, device=device, seed=seed), topk_ids, expert_map)


@needs_gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    input = torch.zeros(2**16 + 1, 8, 4096, dtype=torch.bfloat16, device="cuda")
    input[-1, :, -1] = 1
    output = torch.full_like(input[:, 0], POISON)
    moe_sum(input, output)
    assert (output[-1, -1].item(), output.count_nonzero().item()) == (8, 1)
