"""`gate` with a block size, against `gate` without one and the reference of `moe_align`, bit for bit."""

import pytest
import torch
from fused_support import options_of, takes_its_module, thresholds
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, is_untouched, poisoned, randint, randn, refuses

from aiter_lite import Router, gate, route
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.fused import reference as reference_gate
from fused.test_fused_gate import layer
from fused.test_route_and_align import aligned_experts

pytestmark = pytest.mark.contract


def checked(hidden, weight, k, block_size, expert_map=None, linear_bias=None, **options):
    """Into the middle of poisoned buffers."""
    *routed, logits = gate(hidden, weight, k, linear_bias=linear_bias, return_logits=True, **options)
    reference_gate.check_logits(hidden, weight, logits, linear_bias)
    assert_same_bits(routed, route(logits, k, **options))
    aligned = reference_align.moe_align(routed[1], aligned_experts(len(weight), options), block_size, expert_map)
    buffers = [
        poisoned(len(part) + 2, *part.shape[1:], dtype=part.dtype, device=hidden.device) for part in (*routed, *aligned)
    ]
    own = {"block_size": block_size, "expert_map": expert_map, "out": [buffer[1:-1] for buffer in buffers]}
    results = gate(hidden, weight, k, linear_bias=linear_bias, return_logits=True, **own, **options)
    assert_same_bits(results[:2], routed)
    for got, wanted in zip(results[2:], (logits, *aligned), strict=True):
        assert torch.equal(got, wanted)
    assert all(is_untouched(buffer[:1]) and is_untouched(buffer[-1:]) for buffer in buffers)
    return results


@pytest.mark.parametrize(
    ("kind", "experts", "k"),
    [("plain", 8, 2), ("grouped", 256, 8), ("shared", 64, 6), ("hashed", 32, 6), ("placed", 8, 2), ("plain", 1100, 4)],
)
def test_each_kind_of_router_on_both_sides_of_every_threshold(device, kind, experts, k):
    def operands(tokens):
        return *layer(tokens, experts + (kind == "shared"), 1032, device), k

    def call(tokens):
        gate(*operands(tokens), block_size=4, **options_of(kind, experts, k, tokens, device))

    bounds = thresholds(lambda: call(1), device)
    for tokens in {1, 5, *(bound + more for bound in bounds for more in (0, 1))}:
        checked(*operands(tokens), 4, **options_of(kind, experts, k, tokens, device))
        assert takes_its_module(lambda: call(tokens)) == (tokens <= max(bounds, default=0))  # noqa: B023


@pytest.mark.parametrize("tokens", [3, 8, 33])
def test_on_a_few_rows(device, tokens):
    """Below a GPU's crossover, for compute-sanitizer's racecheck."""
    for block_size in (3, 128):
        checked(*layer(tokens, 8, 520, device), 2, block_size, renormalize=True)


@settings(max_examples=20)
@given(
    tokens=st.integers(0, 9) | st.integers(0, 70),
    depth=st.sampled_from([8, 13, 520, 2880]),
    block_size=st.sampled_from([1, 3, 16, 128]),
    mapped=st.booleans(),
)
def test_any_sizes_with_a_map_and_a_linear_bias(device, tokens, depth, block_size, mapped):
    expert_map = randint(-1, 4, 8, device=device, seed=tokens) if mapped else None
    checked(*layer(tokens, 8, depth, device), 2, block_size, expert_map, randn(8, device=device), renormalize=True)


@pytest.mark.parametrize("tokens", [3, 20, 300])
def test_a_router_passes_its_options_on_and_counts_each_pick_once(device, tokens):
    (hidden, weight), options = layer(tokens, 8, 72, device), options_of("placed", 8, 2, tokens, device)
    weights, ids, _, *lists = checked(hidden, weight, 2, 4, **options)
    is_padding, load = options.pop("is_padding"), torch.zeros(12, dtype=torch.int64, device=device)
    router = Router(8, 2, **options | {"placement": options["placement"]._replace(load=load)})
    for got, wanted in [
        (router.gate(hidden, weight, is_padding=is_padding), (weights, ids)),
        (router.gate(hidden, weight, is_padding=is_padding, block_size=4), (weights, ids, *lists)),
    ]:
        assert all(torch.equal(*pair) for pair in zip(got, wanted, strict=True))
    with refuses(ValueError, "expert_map must have shape [14]"):
        router.gate(hidden, weight, block_size=4, expert_map=torch.arange(8, device=device))
    with refuses(ValueError, "expert_map must have shape [14]"):
        router.route_and_align(randn(tokens, 8, device=device), 4, expert_map=torch.arange(8, device=device))
    with refuses(TypeError, "scale is an option of the Router, and not of one call"):
        router.gate(hidden, weight, scale=2.0)
    assert torch.equal(load, 2 * ids[:, :2][ids[:, :2] >= 0].bincount(minlength=12))
    with refuses(ValueError, "weight must have shape [8, H], got [7, 72]"):
        router.gate(hidden, weight[:7])
    with refuses(ValueError, "logits must have shape [..., 8], got [2, 10]"):
        router.route_and_align(randn(2, 10, device=device), 4)
