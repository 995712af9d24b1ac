"""`route_and_align` against `route` and the reference of `moe_align`, bit for bit."""

import functools

import pytest
import torch
from fused_support import modules_loaded_by, options_of, takes_its_module, thresholds
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, hard_logits, is_untouched, poisoned, randint, randn

from aiter_lite import Placement, Router, route, route_and_align
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract
FP32, BF16 = torch.float32, torch.bfloat16


def checked(logits, k, block_size, expert_map=None, index_dtype=torch.int32, **options):
    """Into the middle of poisoned buffers."""
    routed = [part.flatten(0, -2) for part in route(logits[None], k, index_dtype=index_dtype, **flat(options))]
    aligned = reference_align.moe_align(routed[1], aligned_experts(logits.shape[-1], options), block_size, expert_map)
    buffers = [
        poisoned(len(part) + 2, *part.shape[1:], dtype=part.dtype, device=logits.device) for part in (*routed, *aligned)
    ]
    out = [buffer[1:-1] for buffer in buffers]
    results = route_and_align(logits, k, block_size, expert_map=expert_map, out=out, **options)
    assert_same_bits(results[:2], routed)
    for got, wanted in zip(results[2:], aligned, strict=True):
        assert torch.equal(got, wanted)
    assert all(is_untouched(buffer[:1]) and is_untouched(buffer[-1:]) for buffer in buffers)
    return results


def aligned_experts(columns, options):
    placement = options.get("placement")
    return placement.num_physical + options.get("num_shared_experts", 0) if placement else columns


def flat(options):
    return {name: value.flatten() if name in ("is_padding", "token_ids") else value for name, value in options.items()}


def test_an_example(device):
    logits = torch.tensor([[0.0, 1, 0, 1], [3, 3, 0, 0], [0, 0, 0, 0]], dtype=BF16, device=device)
    results = route_and_align(logits, 2, 2, renormalize=True, is_padding=logits.sum(-1) == 0)
    assert [part.tolist() for part in results] == [
        [[0.5, 0.5], [0.5, 0.5], [0, 0]],
        [[1, 3], [0, 1], [-1, -1]],
        [2, 6, 0, 3, 1, 6, 6, 6, 6, 6],
        [0, 1, 3, -1, -1],
        [6],
    ]
    assert [part.dtype for part in results] == [FP32, *[torch.int32] * 4]


@pytest.mark.parametrize(
    ("kind", "dtype", "experts", "k"),
    [
        ("plain", BF16, 8, 2),
        ("plain", BF16, 256, 8),
        ("softmax", FP32, 1023, 24),
        ("grouped", FP32, 256, 8),
        ("shared", torch.float16, 64, 6),
        ("hashed", BF16, 32, 6),
        ("placed", BF16, 8, 2),
        ("plain", BF16, 1100, 4),
    ],
    ids=str,
)
def test_each_kind_of_router_on_both_sides_of_every_threshold(device, kind, dtype, experts, k):
    hard = hard_logits(experts + (kind == "shared"), dtype, device)

    def call(tokens):
        logits, options = hard[torch.arange(tokens) * 7 % len(hard)], options_of(kind, experts, k, tokens, device)
        count = aligned_experts(logits.shape[-1], options)
        expert_map = randint(-1, experts // 2, count, device=device) if tokens % 3 == 2 else None
        weights, ids, *_ = checked(logits, k, 4, expert_map, **options)
        if kind not in ("shared", "placed"):
            reference.check(logits, weights, ids, **options)

    bounds = thresholds(lambda: call(1), device)
    for tokens in {2, 5, *(bound + more for bound in bounds for more in (0, 1))}:
        assert takes_its_module(lambda: call(tokens)) == (tokens <= max(bounds, default=0))  # noqa: B023


@settings(max_examples=40)
@given(
    tokens=st.integers(0, 9) | st.integers(0, 70),
    block_size=st.sampled_from([1, 2, 3, 7, 16, 64, 128, 16384, 16385, 40001]),
    spread=st.sampled_from([0.0, 1.0]),
    targets=st.sampled_from([None, 1, 3, 8]),
    index_dtype=st.sampled_from([torch.int32, torch.uint32, torch.int64]),
)
def test_any_block_size_and_map(device, tokens, block_size, spread, targets, index_dtype):
    logits = randn(tokens, 8, dtype=BF16, device=device, seed=block_size) * spread
    expert_map = targets and randint(-1, targets + 1, 8, device=device, seed=tokens)
    checked(logits, 2, block_size, expert_map, index_dtype, renormalize=True)


@pytest.mark.parametrize("tokens", [4, 7, 13, 64])
def test_both_sides_of_a_full_block(device, tokens):
    """Every token has the shared expert. While it needs one block, a GPU ranks the used experts in a bitmap."""
    logits = randn(tokens, 301, dtype=BF16, device=device)
    rows = torch.arange(tokens, device=device)
    for block_size in (tokens - 1, tokens):
        for is_padding in (rows < 0, rows % 3 == 0, rows >= 0):
            checked(logits, 20, block_size, renormalize=True, num_shared_experts=1, is_padding=is_padding)


@pytest.mark.parametrize(("tokens", "physical"), [(3, 8), (20, 8), (300, 8), (3, 500)])
def test_a_placement_that_swaps_two_experts_does_so_once_and_counts_each_pick_once(device, tokens, physical):
    logits = torch.tensor([[2.0, 0, 1, 0, 0, 0, 0, 0]] * tokens, dtype=BF16, device=device)
    replicas = torch.tensor([1, 0, 2, 3, 4, 5, 6, 7], device=device)[:, None]
    load = torch.zeros(physical, dtype=torch.int32, device=device)
    placement = Placement(replicas, torch.ones_like(replicas[:, 0]), physical, load)
    router = Router(8, 2, renormalize=True, num_shared_experts=2, shared_weight=1.0, placement=placement)
    _, ids, sorted_ids, block_experts, total = router.route_and_align(logits, 512)
    assert ids.tolist() == [[1, 2, physical, physical + 1]] * tokens
    assert (block_experts[:5].tolist(), total.item()) == ([1, 2, physical, physical + 1, -1], 4 * 512)
    assert sorted_ids[:tokens].tolist() == list(range(0, 4 * tokens, 4))
    assert load.tolist() == [0, tokens, tokens] + [0] * (physical - 3)


@pytest.mark.parametrize("tokens", [3, 300])
def test_longer_lists_are_padded_to_their_ends(device, tokens):
    logits = randn(tokens, 8, dtype=BF16, device=device)
    *routed, sorted_ids, block_experts, total = checked(logits, 2, 4, renormalize=True)
    longer = [
        poisoned(len(each) + more, dtype=torch.int32, device=device)
        for each, more in ((sorted_ids, 999), (block_experts, 7))
    ]
    route_and_align(logits, 2, 4, renormalize=True, out=(*routed, *longer, total))
    assert longer[0].tolist() == sorted_ids.tolist() + [2 * tokens] * 999
    assert longer[1].tolist() == block_experts.tolist() + [-1] * 7


def test_any_layout(device):
    wide = randn(2, 2, 2, 17, dtype=BF16, device=device)
    expert_map = randint(0, 8, 16, device=device).int()[::2]
    for logits in (wide[0, 0, 0, :8], wide[..., 1:9], wide[..., 1::2], wide[..., :8].transpose(0, 2)):
        results = route_and_align(logits, 2, 4, expert_map=expert_map, renormalize=True)
        assert results[0].shape == results[1].shape == (*logits.shape[:-1], 2)
        for got, wanted in zip(results, checked(logits, 2, 4, expert_map, renormalize=True), strict=True):
            assert torch.equal(got.flatten(), wanted.flatten())


def test_no_batch_size_or_block_size_needs_a_module_that_the_first_call_did_not_load(device):
    calls = [(randn(tokens, 8, dtype=BF16, device=device), 2, block) for tokens, block in [(1, 4), (9, 3), (300, 64)]]
    first, *others = (modules_loaded_by(functools.partial(route_and_align, *call, renormalize=True)) for call in calls)
    assert all(modules == first for modules in others)
