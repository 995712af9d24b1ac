"""`moe_align` against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import is_untouched, poisoned, randint

from aiter_lite import moe_align
from aiter_lite.core import capability
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.experts.declaration import MOE_ALIGN

pytestmark = pytest.mark.contract
THRESHOLDS = [row.most_rows for row in capability.table(MOE_ALIGN) if row.most_rows]


def random_ids(*shape, experts, device, seed=0):
    """One in ten is out of range."""
    spare = experts // 20 + 1
    return randint(-spare, experts + spare, *shape, device=device, seed=seed)


def checked(topk_ids, experts, block_size, expert_map=None, positions=False):
    """Aligns into the middle of poisoned buffers."""
    expected = reference_align.moe_align(topk_ids, experts, block_size, expert_map)
    if positions:
        expected += reference_align.positions_and_starts(topk_ids, experts, block_size, expert_map)
    buffers = [poisoned(part.numel() + 2, dtype=torch.int32, device=topk_ids.device) for part in expected]
    out = [buffer[1:-1].view(part.shape) for buffer, part in zip(buffers, expected, strict=True)]
    out = moe_align(topk_ids, experts, block_size, expert_map=expert_map, out=out, return_positions=positions)
    for got, wanted, buffer in zip(out, expected, buffers, strict=True):
        assert torch.equal(got, wanted)
        assert is_untouched(buffer[[0, -1]])
    return out


def test_ids_are_not_trusted(device):
    topk_ids = torch.tensor([[0, -1], [2, 1000000], [0, 2]], dtype=torch.int32, device=device)
    for out in (moe_align(topk_ids, 4, 2), checked(topk_ids, 4, 2)):
        assert [part.tolist() for part in out] == [[0, 4, 2, 5, 6, 6, 6, 6, 6, 6], [0, 2, -1, -1, -1], [4]]
        assert {part.dtype for part in out} == {torch.int32}


def test_the_map_comes_first(device):
    topk_ids, expert_map = (torch.tensor(ids, device=device) for ids in ([[0, 1], [2, 3], [4, 0]], [1, -1, 0, 5, 0]))
    sorted_token_ids, expert_ids, total = checked(topk_ids, 5, 3, expert_map)
    assert (sorted_token_ids[:7].tolist(), expert_ids[:3].tolist(), total.item()) == (
        [2, 4, 6, 0, 5, 6, 6],
        [0, 1, -1],
        6,
    )


def test_positions_and_expert_starts(device):
    topk_ids = torch.tensor([[0, -1], [3, 1000000], [0, 3], [0, 1]], device=device)
    for out in (moe_align(topk_ids, 5, 2, return_positions=True), checked(topk_ids, 5, 2, positions=True)):
        assert out[0][:8].tolist() == [0, 4, 6, 8, 7, 8, 2, 5]
        assert [part.tolist() for part in out[3:]] == [[[0, -1], [6, -1], [1, 7], [2, 4]], [0, 4, 6, 6, 8, 8]]
        assert {part.dtype for part in out} == {torch.int32}


@pytest.mark.parametrize("positions", [False, True])
def test_longer_outputs_are_padded_to_their_ends(device, positions):
    topk_ids = random_ids(9, 2, experts=5, device=device)
    ids, blocks, *rest = checked(topk_ids, 5, 4, positions=positions)
    out = [poisoned(*shape, dtype=torch.int32, device=device) for shape in ([9001], [77], *(x.shape for x in rest))]
    moe_align(topk_ids, 5, 4, out=out, return_positions=positions)
    assert out[0].tolist() == ids.tolist() + [18] * (9001 - len(ids))
    assert out[1].tolist() == blocks.tolist() + [-1] * (77 - len(blocks))
    assert all(map(torch.equal, out[2:], rest))


@pytest.mark.large
def test_every_run_gives_the_same_order(device):
    topk_ids = random_ids(4097, 16, experts=128, device=device).int()
    expected = checked(topk_ids, 128, 64)
    for _ in range(100):
        assert all(map(torch.equal, moe_align(topk_ids, 128, 64), expected))


@pytest.mark.parametrize("experts", [1, 8, 255, 256, 257, 511, 512, 513, 896, 1025])
def test_both_sides_of_every_threshold(device, experts):
    for bound in [1, 256, 512, *THRESHOLDS, 96 * 512]:
        for positions in (bound - 1, bound, bound + 1):
            checked(random_ids(positions, 1, experts=experts, device=device, seed=positions).int(), experts, 16)


def test_each_path_on_a_few_rows(device):
    """Small enough for compute-sanitizer's racecheck."""
    checked(random_ids(70, 8, experts=20, device=device), 20, 4)
    checked(random_ids(300, 2, experts=600, device=device), 600, 2)
    checked(random_ids(300, 2, experts=600, device=device), 600, 2, positions=True)
    checked(random_ids(min(THRESHOLDS) + 1, 1, experts=20, device=device), 20, 2)
    checked(random_ids(min(THRESHOLDS) + 1, 1, experts=20, device=device), 20, 2, positions=True)


@pytest.mark.parametrize(
    ("tokens", "k", "experts", "block_size"),
    [
        (0, 8, 4, 1),
        (0, 8, 4, 16),
        (5, 0, 4, 3),
        (40000, 8, 256, 64),
        (3000, 4, 65536, 2),
        (9, 2, 3, 100000),
        (99, 3, 7, 1),
    ],
)
def test_unusual_sizes(device, tokens, k, experts, block_size):
    for positions in (False, True):
        checked(random_ids(tokens, k, experts=experts, device=device), experts, block_size, positions=positions)


@pytest.mark.parametrize("expert", [-1, 0, 699])
def test_every_token_picks_one_expert(device, expert):
    checked(torch.full((20000, 4), expert, device=device), 700, 48)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
def test_any_id_type_and_layout(device, dtype):
    wide = random_ids(6, 50, 9, experts=64, device=device).to(dtype)
    expert_map = random_ids(128, experts=64, device=device, seed=1).to(dtype)[::2]
    for topk_ids in (wide, wide[..., 1:], wide.transpose(0, 1), wide.flatten()[1:], wide[:1, :1].expand(3, 4, 9)):
        checked(topk_ids, 64, 8)
        checked(topk_ids, 64, 8, expert_map, positions=True)


def test_outputs_that_partly_overlap_are_refused(device):
    buffer = poisoned(16, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"out\[0\] must have memory of its own, got that of out\[1\]"):
        moe_align(random_ids(3, 2, experts=4, device=device), 4, 2, out=(buffer[:10], buffer[9:14], buffer[15:]))
    assert is_untouched(buffer)


def test_all_64_bits_of_an_id_count(device):
    topk_ids, expert_map = (torch.tensor(ids, device=device) for ids in ([2**32, 1, -(2**32), 0], [2**32 + 1, 0]))
    assert checked(topk_ids, 2, 1, expert_map)[0].tolist() == [1, 4, 4, 4]


@settings(max_examples=150)
@given(
    tokens=st.integers(0, 70) | st.integers(0, 3000),
    k=st.integers(1, 9),
    experts=st.integers(1, 40) | st.integers(1, 1200),
    block_size=st.integers(1, 130),
    mapped=st.booleans(),
    positions=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_any_shape(device, tokens, k, experts, block_size, mapped, positions, seed):
    expert_map = random_ids(experts, experts=experts, device=device, seed=seed + 1).int() if mapped else None
    topk_ids = random_ids(tokens, k, experts=experts, device=device, seed=seed).int()
    checked(topk_ids, experts, block_size, expert_map, positions)
