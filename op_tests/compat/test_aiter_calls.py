"""The kinds of call that aiter's own op_tests make. routing/test_aiter_gates.py has more on the gates."""

import pytest
import torch
from adapter_support import DEEPSEEK_V3, assert_same_routing, router_outputs, small_bias
from support import INF, NAN, assert_same_bits, hard_logits, is_untouched, poisoned, randn, refuses

import aiter_lite as aiter
from aiter_lite.ops.routing import call as routing_call
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract
F32, I32 = torch.float32, torch.int32


def spaced_outputs(logits, k):
    return [output[:, :k] for output in router_outputs(logits, k + 10)]


@pytest.mark.parametrize("operator", [aiter.topk_gating, aiter.topk_softplus])
def test_an_empty_bias_is_none(device, operator):
    logits = hard_logits(16, F32, device)
    weights, ids, _ = router_outputs(logits, 4)
    operator(weights, ids, logits, torch.empty(0, device=device), need_renorm=False, score_func="softmax")
    reference.check(logits, weights, ids)


@pytest.mark.parametrize("score", ["sqrtsoftplus", "sigmoid", "softmax"])
def test_gating_passes_over_nan_and_takes_infinity(device, score):
    logits, bias = randn(16, 16, device=device), small_bias(16, device) * 0.1
    for shift, value in enumerate([NAN, NAN, -INF, INF]):
        logits[torch.arange(16), torch.arange(16).roll(-shift)] = value
    weights, ids, _ = router_outputs(logits, 4)
    aiter.topk_gating(weights, ids, logits, bias, need_renorm=True, routed_scaling_factor=2.5, score_func=score)
    reference.check(logits, weights, ids, score=score, bias=bias, renormalize=True, scale=2.5)
    picked = logits.gather(1, ids.long())
    assert not picked.isnan().any()
    assert picked.isposinf().any(1).all()


@pytest.mark.parametrize("operator", [aiter.topk_softmax, aiter.topk_softmax_asm])
def test_softmax_of_a_slice_into_spaced_rows(device, operator):
    logits = randn(9, 138, dtype=torch.bfloat16, device=device)[:, :128]
    weights, ids, sources = spaced_outputs(logits, 8)
    assert operator(weights, ids, sources, logits, True) is None
    reference.check(logits, weights, ids, renormalize=True)


WIDE_CALLS = {
    "topk_softmax": (0, lambda x, w, i, b: aiter.topk_softmax(w, i, None, x, False)),
    "shared softmax": (1, lambda x, w, i, b: aiter.topk_softmax(w, i, None, x, False, 1, "sigmoid")),
    "topk_sigmoid": (0, lambda x, w, i, b: aiter.topk_sigmoid(w, i, x)),
    "topk_gating": (1, lambda x, w, i, b: aiter.topk_gating(w, i, x, b, True, 2.5, "sigmoid", 1)),
    "grouped_topk": (0, lambda x, w, i, b: aiter.grouped_topk(x, w, i, 4, 2, True, False)),
    "biased_grouped_topk": (0, lambda x, w, i, b: aiter.biased_grouped_topk(x, b, w, i, 4, 2, False)),
}


@pytest.mark.parametrize(("shared", "call"), WIDE_CALLS.values(), ids=WIDE_CALLS)
@pytest.mark.parametrize("first_time", [True, False])
def test_spare_columns_of_the_weights_stay(device, monkeypatch, shared, call, first_time):
    monkeypatch.setattr(routing_call, "_had_spare_columns", not first_time)
    logits, bias = randn(9, 16 + shared, device=device), small_bias(16, device)
    exact, wide = (poisoned(9, 4 + shared + spare, dtype=F32, device=device) for spare in (0, 3))
    ids, more_ids = (poisoned(9, 4, dtype=I32, device=device) for _ in range(2))
    call(logits, exact, ids, bias)
    call(logits, wide, more_ids, bias)
    assert_same_bits((wide[:, :-3], more_ids), (exact, ids))
    assert not is_untouched(exact[:, -1])
    assert is_untouched(wide[:, -3:])


@pytest.mark.parametrize("width", [4, 6, 9])
def test_shared_experts_with_no_scoring_get_no_weights(device, width):
    logits = hard_logits(18, F32, device)
    weights, (_, ids, sources) = router_outputs(logits, width)[0], router_outputs(logits, 4)
    aiter.topk_softmax(weights, ids, sources, logits, False, 2, "")
    reference.check(logits[:, :16], weights[:, :4], ids)
    assert is_untouched(weights[:, 4:])


def test_the_other_names_of_the_biased_router(device):
    logits, bias = hard_logits(256, F32, device), small_bias(256, device)
    weights, ids, _ = spaced_outputs(logits, 8)
    aiter.biased_grouped_topk_hip(
        logits, bias, weights, ids, 8, topk_grp=4, need_renorm=True, routed_scaling_factor=2.5
    )
    reference.check(logits, weights, ids, bias=bias, **DEEPSEEK_V3)
    outputs = spaced_outputs(logits, 8)[:2]
    results = aiter.moe_fused_gate(logits, bias, *outputs, 8, 4, 8, 0, 2.5)
    assert list(map(id, results)) == list(map(id, outputs))
    assert_same_bits(results, (weights, ids))


def test_moe_fused_gate_refuses_shared_experts_and_another_k(device):
    logits, bias = randn(3, 256, device=device), small_bias(256, device)
    outputs = router_outputs(logits, 9)[:2]
    with refuses(ValueError, "n_share_experts_fusion is not supported, and must be 0, got 1"):
        aiter.moe_fused_gate(logits, bias, *outputs, 8, 4, 9, 1)
    with refuses(ValueError, "topk_ids must have shape [3, 8]"):
        aiter.moe_fused_gate(logits, bias, *outputs, 8, 4, 8, 0)
    assert all(map(is_untouched, outputs))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("groups", [(4, 2), (1, 1), (16, 5)], ids=str)
def test_the_routers_in_torch_match_the_reference(device, groups, renormalize):
    logits, bias = hard_logits(16, torch.bfloat16, device), small_bias(16, device)
    options = {"renormalize": renormalize, "num_groups": groups[0], "topk_groups": groups[1]}
    weights, ids, scores = aiter.biased_grouped_topk_torch(logits, bias, 4, renormalize, *groups, True)
    assert (weights.dtype, ids.dtype) == (F32, I32)
    reference.check(logits, weights, ids, score="sigmoid", bias=bias, **options)
    torch.testing.assert_close(scores, logits.float().sigmoid().nan_to_num(0.0))
    assert_same_routing(aiter.biased_grouped_topk_torch(logits, bias, 4, renormalize, *groups), (weights, ids))
    for score in ("softmax", "sigmoid"):
        reference.check(
            logits, *aiter.grouped_topk_torch(logits, 4, renormalize, *groups, score), score=score, **options
        )


def test_the_routers_in_torch_compile_whole():
    def both(logits, bias):
        options = (4, True, 4, 2)
        return *aiter.grouped_topk_torch(logits, *options), *aiter.biased_grouped_topk_torch(logits, bias, *options)

    inputs = randn(5, 16), randn(16, seed=1)
    torch.testing.assert_close(torch.compile(both, fullgraph=True, backend="eager")(*inputs), both(*inputs))
