"""`shared_weight` and `Placement`, in `route` and in `Router`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, checked, hard_logits, is_untouched, poisoned, randint, randn, refuses, routed

from aiter_lite import Placement, Router, route
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract
BF16, INT32, INT64 = torch.bfloat16, torch.int32, torch.int64
SHARED = {"renormalize": True, "num_shared_experts": 2, "shared_weight": 0.25}


def placement_for(experts, physical, device, width=4, dtype=INT64, seed=0):
    """In strided tensors. Some counts and some replicas are out of range."""
    replicas = randint(-1, physical + 1, width, experts, device=device, seed=seed).to(dtype).T
    counts = randint(-1, width + 2, 2 * experts, device=device, seed=seed + 1).to(dtype)[::2]
    return Placement(replicas, counts, physical, randint(0, 9, physical, 2, device=device).to(dtype)[:, 0])


def placed(logits, k, placement, **options):
    """Against the reference, for the picks of a router that has neither shared experts nor a placement."""
    shared, before = options.get("num_shared_experts", 0), placement.load.long().clone()
    weights, ids = routed(logits, k, placement=placement, **options)
    plain = routed(logits, k, **{name: value for name, value in options.items() if "shared" not in name})
    expected, load = reference.placed(plain[1], *placement[:3])
    assert_same_bits((weights[..., :k], ids[..., :k]), (plain[0], expected))
    live = ~options["is_padding"][..., None] if "is_padding" in options else torch.ones_like(ids[..., :1]).bool()
    numbers = torch.arange(shared, device=ids.device) + placement.num_physical
    assert torch.equal(ids[..., k:].long(), numbers.where(live, -1))
    assert (weights[..., k:] == live * options.get("shared_weight", 0)).all()
    records = placement.record is None or bool(placement.record)
    assert torch.equal(placement.load.long(), before + load * records)
    return weights, ids


def test_an_example(device):
    logits = torch.tensor([[3.0, 0, 0, 0, 0, 0, 0, 3]] * 4, dtype=BF16, device=device)
    replicas = torch.tensor([[0, 8, 9]] + [[expert, -1, -1] for expert in range(1, 8)], device=device)
    counts, load = (replicas >= 0).sum(1), torch.zeros(10, dtype=INT32, device=device)
    weights, ids = route(logits, 2, scale=2.0, placement=Placement(replicas, counts, 10, load), **SHARED)
    assert ids.tolist() == [[0, 7, 10, 11], [8, 7, 10, 11], [9, 7, 10, 11], [0, 7, 10, 11]]
    assert weights.tolist() == [[1, 1, 0.25, 0.25]] * 4
    assert load.tolist() == [2, 0, 0, 0, 0, 0, 0, 4, 1, 1]


def test_shared_experts_with_one_weight_need_no_logits(device):
    logits = hard_logits(8, BF16, device)
    weights, ids = checked(logits, 2, scale=2.5, **SHARED)
    assert_same_bits((weights[:, :2], ids[:, :2]), route(logits, 2, renormalize=True, scale=2.5))
    assert_same_bits(Router(8, 2, scale=2.5, **SHARED)(logits), (weights, ids))
    weights, ids = route(logits, 2, is_padding=torch.ones(len(logits), dtype=torch.bool, device=device), **SHARED)
    assert (weights == 0).all()
    assert (ids == -1).all()


@settings(max_examples=30)
@given(
    tokens=st.integers(0, 150),
    physical=st.integers(1, 20),
    width=st.integers(1, 7),
    dtype=st.sampled_from([INT32, INT64]),
    record=st.sampled_from([None, False, True]),
)
def test_any_tables(device, tokens, physical, width, dtype, record):
    placement = placement_for(8, physical, device, width, dtype, seed=tokens)
    placement = placement._replace(record=None if record is None else torch.tensor(record, device=device))
    is_padding = torch.arange(tokens, device=device) % 5 == 2
    placed(randn(tokens, 8, dtype=BF16, device=device), 2, placement, is_padding=is_padding, **SHARED)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["grouped", "hashed", "general", "slots"])
def test_each_kernel_places_its_picks(device, kind):
    experts, k = {"grouped": (256, 8), "hashed": (32, 6), "general": (1100, 4), "slots": (64, 40)}[kind]
    for tokens in (3, 140, 3000):
        options = {"renormalize": True}
        if kind == "grouped":
            options |= {"score": "sigmoid", "bias": randn(experts, device=device), "num_groups": 8, "topk_groups": 4}
        if kind == "hashed":
            table, token_ids = randint(-1, experts, 20, k, device=device), randint(-1, 21, tokens, device=device)
            options |= {"score": "sqrtsoftplus", "hash_table": table, "token_ids": token_ids}
        if tokens < 3000 or device.type == "cuda":
            logits = randn(tokens, experts, dtype=torch.float32 if kind == "grouped" else BF16, device=device)
            placed(logits, k, placement_for(experts, experts + 32, device), **options)


def test_a_token_is_numbered_across_leading_dimensions_of_any_layout(device):
    logits = randn(5, 3, 16, dtype=BF16, device=device).transpose(0, 1)[..., ::2]
    placed(logits, 2, placement_for(8, 12, device), **SHARED)


def test_numbers_past_32_bits_are_out_of_range_and_a_load_may_pass_them(device):
    replicas, counts = torch.arange(8, device=device)[:, None], torch.ones(8, dtype=INT64, device=device)
    replicas[0], counts[1] = 2**32, 2**32 + 1
    load = torch.full((8,), 2**32 - 1, device=device)
    _, ids = placed(randn(40, 8, dtype=BF16, device=device), 2, Placement(replicas, counts, 8, load), **SHARED)
    assert set(ids[:, :2].flatten().tolist()) == {-1, *range(2, 8)}


def test_threads_lose_no_count():
    placed(randn(100_000, 8, dtype=BF16), 2, placement_for(8, 3, "cpu"), **SHARED)


def test_a_router_sees_its_placement_change(device):
    placement, logits = placement_for(8, 12, device), randn(9, 8, dtype=BF16, device=device)
    router = Router(8, 2, placement=placement, **SHARED)
    assert "shared_weight=0.25, placement=<12 physical experts>" in repr(router)
    for _ in range(2):
        version = placement.load._version
        assert_same_bits(router(logits), route(logits, 2, placement=placement._replace(load=None), **SHARED))
        assert placement.load._version > version
        placement.replicas.copy_(placement.replicas.flip(0))


def test_a_bad_placement_is_refused_before_anything_is_written(place):
    good, logits = placement_for(8, 12, place), randn(6, 8, dtype=BF16, device=place)
    out = poisoned(6, 4, dtype=torch.float32, device=place), poisoned(6, 4, dtype=INT32, device=place)
    before, flag = good.load.clone(), torch.ones(2, dtype=torch.bool, device=place)
    for change, exception, message in [
        ({"replicas": good.replicas.tolist()}, TypeError, "placement.replicas must be a torch.Tensor"),
        ({"replicas": good.replicas.float()}, TypeError, "placement.replicas must have dtype torch.int32"),
        ({"replicas": good.replicas[:7]}, ValueError, "placement.replicas must have shape [8, R]"),
        ({"replicas": good.replicas[:, :0]}, ValueError, "with R from 1 to 65536, got [8, 0]"),
        ({"replicas": good.counts}, ValueError, "placement.replicas must have shape [8, R]"),
        ({"counts": None}, TypeError, "placement.counts must be a torch.Tensor"),
        ({"counts": good.counts[1:]}, ValueError, "placement.counts must have shape [8], a count for each expert"),
        ({"num_physical": 0}, ValueError, "placement.num_physical must be from 1 to 65536"),
        ({"num_physical": 12.0}, TypeError, "placement.num_physical must be an integer"),
        ({"num_physical": 13}, ValueError, "placement.load must have shape [13], a count for each physical expert"),
        ({"load": good.load.float()}, TypeError, "placement.load must have dtype torch.int32"),
        ({"load": good.load[:1].expand(12)}, ValueError, "placement.load must have elements that do not overlap"),
        ({"record": True}, TypeError, "placement.record must be a torch.Tensor"),
        ({"record": flag[0].int()}, TypeError, "placement.record must have dtype torch.bool"),
        ({"record": flag}, ValueError, "placement.record must have one element"),
        ({"record": flag[0], "load": None}, ValueError, "placement.load must be passed with placement.record"),
    ]:
        with refuses(exception, message):
            route(logits, 2, out=out, placement=good._replace(**change), **SHARED)
        with refuses(exception, message):
            Router(8, 2, placement=good._replace(**change), **SHARED)
    for wrong, exception, message in [
        (tuple(good), TypeError, "placement must be an aiter_lite.Placement, got tuple"),
        (good._replace(counts=good.counts.to("meta")), ValueError, "placement.counts must be on the device of logits"),
        (good._replace(counts=good.load[:8]), ValueError, "placement.load must have memory of its own"),
        (good._replace(load=out[1].flatten()[:12]), ValueError, "of its own, got that of placement.load"),
    ]:
        with refuses(exception, message):
            route(logits, 2, out=out, placement=wrong, **SHARED)
    assert all(map(is_untouched, out))
    assert torch.equal(good.load, before)


def test_a_bad_shared_weight(device):
    for change, exception, message in [
        ({"num_shared_experts": 0}, ValueError, "num_shared_experts must be from 1 to 65536 with shared_weight, got 0"),
        ({"shared_weight": float("inf")}, ValueError, "shared_weight must be finite"),
        ({"shared_weight": "1"}, TypeError, "shared_weight must be a number"),
    ]:
        with refuses(exception, message):
            route(randn(2, 8, dtype=BF16, device=device), 2, **SHARED | change)
        with refuses(exception, message):
            Router(8, 2, **SHARED | change)
    with refuses(ValueError, "logits must have shape [..., 8], got [2, 10]"):
        Router(8, 2, **SHARED)(randn(2, 10, device=device))
