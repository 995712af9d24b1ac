"""`route`'s model-specific steps against the reference: groups, scores, the cap, shared experts and hashing."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    INF,
    NAN,
    assert_right_at_every_batch_size,
    assert_same_bits,
    checked,
    hard_logits,
    randint,
    randn,
    random_bits,
    routed,
)

from aiter_lite import Router, route

pytestmark = pytest.mark.contract
SCORES = ["softmax", "sigmoid", "sqrtsoftplus", "identity"]
ID_DTYPES = [torch.int32, torch.uint32, torch.int64]


# Experts, groups, the best of them, k. Both sides of the table's bounds on groups, and of a lane's 32 experts.
GROUPINGS = [
    (256, 8, 4, 8),
    (160, 8, 3, 6),
    (96, 3, 2, 5),
    (768, 3, 1, 20),
    (771, 3, 2, 8),
    (1024, 32, 7, 64),
    (66, 33, 4, 7),
    (16, 16, 5, 5),
    (64, 8, 1, 8),
    (512, 2, 1, 65),
    (4100, 2050, 1500, 9),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("experts", "groups", "best", "k"), GROUPINGS)
def test_groups_with_a_bias(device, experts, groups, best, k):
    logits, small = hard_logits(experts, torch.float32, device), randn(experts, device=device, seed=1) * 0.1
    options = {"score": "sigmoid", "num_groups": groups, "topk_groups": best, "renormalize": True, "scale": 2.5}
    for bias in (small, small - 7, small * 0, random_bits(experts, dtype=torch.float32, device=device)):
        assert_right_at_every_batch_size(logits, k, bias=bias, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(("experts", "groups", "best", "k"), GROUPINGS)
def test_groups_break_ties_exactly(device, experts, groups, best, k):
    """Identity scores leave no room for rounding, so the reference excuses nothing."""
    logits, steps = hard_logits(experts, torch.bfloat16, device), randn(experts, device=device).round()
    for bias in (steps, steps * 0, steps.where(steps > 0, -INF), steps.where(steps < 1, INF)):
        checked(logits, k, score="identity", bias=bias, num_groups=groups, topk_groups=best)


@pytest.mark.sweep
@pytest.mark.parametrize(("experts", "groups", "best", "k"), GROUPINGS[:3] + GROUPINGS[6:8])
@pytest.mark.parametrize("renormalize", [False, True])
def test_groups_without_a_bias(device, experts, groups, best, k, renormalize):
    logits = hard_logits(experts, torch.float16, device)
    checked(logits, k, num_groups=groups, topk_groups=best, renormalize=renormalize)


def test_a_group_counts_its_best_two_only_with_a_bias(device):
    logits = torch.tensor([[5.0, 0, 4, 4]], device=device)
    options = {"score": "identity", "num_groups": 2, "topk_groups": 1}
    assert routed(logits, 2, **options)[1].tolist() == [[0, 1]]
    assert routed(logits, 2, bias=torch.zeros(4, device=device), **options)[1].tolist() == [[2, 3]]


@pytest.mark.parametrize(("experts", "groups"), [(8, 2), (256, 8), (2048, 64)])
def test_dead_experts_of_a_kept_group_beat_a_dropped_group(device, experts, groups):
    size = experts // groups
    logits = torch.ones(1, experts, device=device)
    logits[0, -size:] = torch.tensor([NAN, -INF, 3, NAN]).repeat(size // 4).where(torch.arange(size) < 4, -INF)
    weights, ids = checked(logits, 4, score="sigmoid", num_groups=groups, topk_groups=1)
    assert (ids - (experts - size)).tolist() == [[2, 0, 1, 3]]
    assert weights[0, 1:].tolist() == [0, 0, 0]


def test_the_lower_group_wins_a_tie(device):
    logits, bias = torch.zeros(3, 256, device=device), torch.zeros(256, device=device)
    logits[:, 31::32] = 1
    _, ids = checked(logits, 6, score="sigmoid", bias=bias, num_groups=8, topk_groups=4)
    assert ids.tolist() == [[31, 63, 95, 127, 0, 1]] * 3


@pytest.mark.sweep
@pytest.mark.parametrize("score", ["sqrtsoftplus", "identity"])
@pytest.mark.parametrize(
    ("experts", "k", "dtype", "biased", "renormalize"),
    [
        (256, 6, torch.float32, True, True),
        (7, 7, torch.float16, False, True),
        (384, 24, torch.bfloat16, False, False),
        (384, 25, torch.bfloat16, True, False),
        (1500, 70, torch.float32, False, True),
    ],
    ids=str,
)
def test_further_scores(device, score, experts, k, dtype, biased, renormalize):
    bias = randn(experts, device=device, seed=1) * 0.1 if biased else None
    logits = hard_logits(experts, dtype, device)
    assert_right_at_every_batch_size(logits, k, score=score, bias=bias, renormalize=renormalize, scale=1.5)


def test_sqrt_softplus_is_accurate_where_softplus_underflows(device):
    logits = torch.cat([torch.linspace(-138, 30, 20000), torch.logspace(1, 38, 100)])[:, None].to(device)
    weights, _ = checked(logits, 1, score="sqrtsoftplus")
    assert 1e-30 < weights.min() < 1.1e-30
    assert checked(logits, 1, score="sqrtsoftplus", scale=1e30)[0].isfinite().all()


def test_identity_passes_values_through(device):
    logits = torch.tensor([[-3.0, NAN, INF, -INF]], device=device)
    weights, ids = routed(logits, 4, score="identity")
    assert ids.tolist() == [[2, 0, 1, 3]]
    torch.testing.assert_close(weights, logits[:, [2, 0, 1, 3]], equal_nan=True, rtol=0, atol=0)


def test_identity_is_renormalised_only_by_a_positive_sum(device):
    logits = torch.tensor([[3.0, -1], [1, -3], [2, -2]], device=device)
    assert routed(logits, 2, score="identity", renormalize=True, scale=2.0)[0].tolist() == [[3, -1], [2, -6], [4, -4]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("score", "experts", "k", "dtype", "biased"),
    [
        ("softmax", 8, 2, torch.bfloat16, False),
        ("softmax", 200, 30, torch.float32, True),
        ("sigmoid", 128, 8, torch.float16, True),
        ("sqrtsoftplus", 1100, 4, torch.float32, False),
    ],
    ids=str,
)
def test_the_soft_cap(device, score, experts, k, dtype, biased):
    bias = randn(experts, device=device, seed=1) * 0.1 if biased else None
    for cap in (30.0, 1, 0.05, 1e-30, 3e38):
        checked(hard_logits(experts, dtype, device), k, score=score, bias=bias, softcap=cap)


def test_capped_logits_are_accurate(device):
    logits = torch.cat([torch.linspace(-400, 400, 40001), torch.logspace(-30, 0, 100)])[:, None].to(device)
    capped, _ = routed(logits, 1, score="identity", softcap=30.0)
    torch.testing.assert_close(capped.double(), 30 * (logits.double() / 30).tanh(), rtol=2**-22, atol=0)


def test_logits_at_the_cap_tie_and_dead_ones_stay_dead(device):
    weights, ids = routed(torch.tensor([[NAN, 100, INF, -INF, 200, -100]], device=device), 6, softcap=2.0)
    assert ids.tolist() == [[1, 2, 4, 5, 0, 3]]
    terms = [1, 1, 1, math.exp(-4), 0, 0]
    assert weights[0].tolist() == pytest.approx([term / sum(terms) for term in terms], rel=1e-6, abs=0)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("experts", "k", "shared", "more"),
    [
        (128, 8, 1, {}),
        (60, 30, 40, {"softcap": 5.0}),
        (256, 8, 2, {"score": "sigmoid", "num_groups": 8, "topk_groups": 4}),
        (1200, 3, 300, {}),
    ],
    ids=str,
)
def test_shared_experts(device, experts, k, shared, more):
    logits = hard_logits(experts + shared, torch.bfloat16, device)
    options = {"bias": randn(experts, device=device) * 0.01, "renormalize": True, "scale": 2.5} | more
    weights, ids = checked(logits, k, torch.int64, num_shared_experts=shared, **options)
    assert ids[0, k:].tolist() == list(range(experts, experts + shared))

    padding = torch.arange(len(logits), device=device) % 2 == 0
    padded = routed(logits, k, num_shared_experts=shared, is_padding=padding, **options)
    assert_same_bits(padded, (weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("score", "experts", "k", "renormalize"),
    [
        ("sqrtsoftplus", 256, 6, True),
        ("softmax", 256, 12, True),
        ("softmax", 257, 64, False),
        ("identity", 5, 5, False),
        ("softmax", 1025, 3, False),
        ("sigmoid", 400, 300, True),
    ],
)
def test_hash_routing(device, score, experts, k, renormalize):
    logits = hard_logits(experts, torch.float32, device)
    table = randint(0, experts + 4, 50, 2 * k, device=device)[:, ::2] - 2
    tokens = randint(0, 54, 2 * len(logits), device=device)[::2] - 2
    options = {"score": score, "renormalize": renormalize, "scale": 1.5}
    expected = checked(logits, k, hash_table=table, token_ids=tokens, **options)
    for dtype in ID_DTYPES:
        strided = table.to(dtype).T.contiguous().T, tokens.repeat_interleave(3).to(dtype)[::3]
        assert_same_bits(routed(logits, k, hash_table=strided[0], token_ids=strided[1], **options), expected)
    assert_same_bits(
        routed(logits[7:8], k, hash_table=table, token_ids=tokens[7:8], **options), [part[7:8] for part in expected]
    )


def test_hash_routing_keeps_the_tables_order_and_trusts_no_id(device):
    logits = torch.tensor([[1.0, 2, 3, 4]], device=device).expand(6, 4)
    table = torch.tensor([[0, 3, 2], [1, 1, 2**32 + 1], [-1, 4, -(2**63)]], device=device)
    tokens = torch.tensor([0, 1, 2, 3, -1, 2**32], device=device)
    unused = {"bias": torch.full((4,), NAN, device=device), "num_groups": 4, "topk_groups": 1}
    weights, ids = route(logits, 3, score="identity", renormalize=True, hash_table=table, token_ids=tokens, **unused)
    assert ids.tolist() == [[0, 3, 2], [1, 1, -1], *[[-1, -1, -1]] * 4]
    assert weights.tolist() == [[0.125, 0.5, 0.375], [0.5, 0.5, 0], *[[0, 0, 0]] * 4]
    assert (route(logits, 3, hash_table=table[:0], token_ids=tokens)[1] == -1).all()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("experts", "options"), [(128, {}), (1500, {}), (256, {"num_groups": 8, "topk_groups": 4})])
def test_rows_from_num_valid_on_are_padding(device, dtype, experts, options):
    logits = randn(5, 7, experts, device=device).transpose(0, 1)
    rows = torch.arange(35, device=device).view(7, 5)
    for valid in (-3, 0, 1, 17, 35, torch.iinfo(dtype).max, *[2**32] * (dtype == torch.int64)):
        num_valid = torch.tensor([valid], dtype=dtype, device=device)
        got = routed(logits, 8, num_valid=num_valid, is_padding=rows == 3, **options)
        assert_same_bits(got, routed(logits, 8, is_padding=(rows == 3) | (rows >= valid), **options))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_groups_in_any_layout(device, dtype):
    logits, bias = hard_logits(256, dtype, device), randn(256, device=device) * 0.1
    options = {"score": "sigmoid", "num_groups": 8, "topk_groups": 4, "renormalize": True}
    expected = checked(logits, 8, bias=bias, **options)
    shifted = torch.cat([logits[:, :1], logits], dim=1)[:, 1:]
    for view in (shifted, logits.T.contiguous().T):
        assert_same_bits(routed(view, 8, bias=bias.repeat_interleave(2)[::2], **options), expected)


@pytest.mark.sweep
@settings(max_examples=40)
@given(
    data=st.data(),
    groups=st.integers(1, 9) | st.integers(1, 40),
    size=st.integers(1, 9) | st.integers(1, 70),
    dtype=st.sampled_from(DTYPES),
    bias_dtype=st.none() | st.sampled_from(DTYPES),
    score=st.sampled_from(SCORES),
    renormalize=st.booleans(),
    softcap=st.just(0.0) | st.floats(0.5, 60, width=32),
    shared=st.sampled_from([0, 0, 1, 3]),
    seed=st.integers(0, 2**32),
)
def test_any_steps_together(device, data, groups, size, dtype, bias_dtype, score, renormalize, softcap, shared, seed):
    experts, best = groups * size, data.draw(st.integers(1, groups))
    assert_right_at_every_batch_size(
        hard_logits(experts + shared, dtype, device, seed),
        data.draw(st.integers(1, min(best * size, 70))),
        score=score,
        bias=None if bias_dtype is None else randn(experts, dtype=bias_dtype, device=device, seed=seed),
        renormalize=renormalize,
        num_groups=groups,
        topk_groups=best,
        softcap=softcap,
        num_shared_experts=shared,
    )


TWELVE_FLOATS = st.lists(st.floats(width=32), min_size=12, max_size=12)


@settings(max_examples=300)
@given(row=TWELVE_FLOATS, bias=st.none() | TWELVE_FLOATS, score=st.sampled_from(SCORES))
def test_any_values_in_groups(device, row, bias, score):
    bias = None if bias is None else torch.tensor(bias, device=device)
    checked(
        torch.tensor([row], device=device), 5, score=score, bias=bias, num_groups=4, topk_groups=2, renormalize=True
    )


def test_a_router_applies_the_further_options(device):
    logits, num_valid = randn(9, 65, device=device), torch.tensor(7, device=device)
    options = {"score": "sqrtsoftplus", "softcap": 3.0, "num_shared_experts": 1, "num_groups": 4, "topk_groups": 2}
    expected = route(logits, 6, num_valid=num_valid, **options)
    assert_same_bits(Router(64, 6, **options)(logits, num_valid=num_valid), expected)

    table, tokens = randint(0, 64, 20, 6, device=device), randint(0, 20, 9, device=device)
    _, ids = Router(64, 6, hash_table=table, **options)(logits, token_ids=tokens)
    assert torch.equal(ids[:, :6].long(), table[tokens])
