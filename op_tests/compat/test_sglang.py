"""SGLang's signatures against the reference and worked examples."""

import math

import pytest
import torch
from adapter_support import DEEPSEEK_V3, assert_same_routing, router_outputs, small_bias
from support import INF, NAN, assert_same_bits, hard_logits, randn, refuses

from aiter_lite.compat import sglang
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract
F32, I32 = torch.float32, torch.int32


@pytest.mark.parametrize(("adapter", "score"), [(sglang.topk_softmax, "softmax"), (sglang.topk_sigmoid, "sigmoid")])
def test_the_defaults_do_not_renormalise(device, adapter, score):
    logits = hard_logits(16, F32, device)
    weights, ids, _ = router_outputs(logits, 4)
    assert adapter(weights, ids, logits) is None
    reference.check(logits, weights, ids, score=score)


def test_the_bias_of_topk_sigmoid_only_ranks(device):
    logits, bias = hard_logits(16, F32, device), small_bias(16, device)
    weights, ids, _ = router_outputs(logits, 4)
    sglang.topk_sigmoid(weights, ids, logits, True, bias)
    reference.check(logits, weights, ids, score="sigmoid", bias=bias, renormalize=True)


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_sigmoid_scales_only_renormalised_weights(device, renormalize, shared):
    logits, bias = hard_logits(16, F32, device), small_bias(16, device)
    with torch.inference_mode():
        weights, ids, _ = router_outputs(logits, 4 + shared)
    sglang.topk_sigmoid(weights, ids, logits, renormalize, bias, 2.5, shared)
    options = {"score": "sigmoid", "bias": bias, "renormalize": renormalize, "scale": 2.5 if renormalize else 1.0}
    reference.check(logits, weights[:, :4], ids[:, :4], **options)
    if shared:
        expected = torch.ones(len(logits), device=device) if renormalize else weights[:, :4].sum(1) / 2.5
        assert (ids[:, 4] == 16).all()
        torch.testing.assert_close(weights[:, 4], expected, rtol=1e-6, atol=1e-36)


def test_topk_sigmoid_takes_one_shared_expert_beside_a_routed_one(device):
    logits = randn(3, 16, device=device)
    with refuses(ValueError, "num_fused_shared_experts must be from 0 to 1, got 2"):
        sglang.topk_sigmoid(*router_outputs(logits, 4)[:2], logits, True, None, 1.0, 2)
    with refuses(ValueError, "the last dimension of topk_ids must be from 2 to 17 (the shared expert included), got 1"):
        sglang.topk_sigmoid(*router_outputs(logits, 1)[:2], logits, True, None, 1.0, 1)


@pytest.mark.parametrize(("cap", "biased", "renormalize"), [(0.0, True, True), (3.0, False, True), (3.0, True, False)])
def test_softmax_takes_the_capped_logits_plus_the_bias(device, cap, biased, renormalize):
    logits, bias = randn(50, 16, device=device) * 2, randn(16, device=device, seed=1) if biased else None
    x = cap * (logits.double() / cap).tanh() if cap else logits.double()
    scores, picks = (x + bias if biased else x).softmax(-1).topk(4)
    weights, ids, _ = router_outputs(logits, 4)
    sglang.topk_softmax(weights, ids, logits, renormalize, cap, bias)
    assert_same_routing((weights, ids), (scores / scores.sum(-1, keepdim=True) if renormalize else scores, picks))
    fused = sglang.moe_fused_gate(logits, bias, 4, "softmax", 0, renormalize, 1.0, False, cap)
    assert_same_bits(fused, (weights, ids))


def test_neither_cap_nor_bias_revives_a_dead_logit(device):
    logits, bias = torch.full((2, 16), -INF, device=device), torch.zeros(16, device=device)
    logits[0, [1, 5, 9]] = torch.tensor([NAN, -100, INF], device=device)
    bias[:2], bias[5] = 50, 1
    weights, ids, _ = router_outputs(logits, 4)
    sglang.topk_softmax(weights, ids, logits, False, 2.0, bias)
    assert ids.tolist() == [[9, 5, 0, 1], [0, 1, 2, 3]]
    first = 1 / (1 + math.exp(-3))
    assert weights.flatten().tolist() == pytest.approx([first, 1 - first] + [0] * 6, rel=1e-5, abs=0)


def test_moe_fused_gate_defaults_to_renormalised_sigmoid(device):
    logits, bias = hard_logits(16, F32, device), small_bias(16, device)
    weights, ids = sglang.moe_fused_gate(logits, bias, 4)
    assert (weights.dtype, ids.dtype, weights.shape, ids.shape) == (F32, I32, (len(logits), 4), (len(logits), 4))
    reference.check(logits, weights, ids, score="sigmoid", bias=bias, renormalize=True)


@pytest.mark.parametrize(("factor", "applied", "scale"), [(1.5, True, 1.5), (1.5, False, 1), (None, True, 1)])
def test_the_scale_is_applied_only_on_request(device, factor, applied, scale):
    logits, bias = hard_logits(256, F32, device), small_bias(256, device)
    weights, ids = sglang.moe_fused_gate(logits, bias, 6, "sqrtsoftplus", 0, True, factor, applied)
    reference.check(logits, weights, ids, score="sqrtsoftplus", bias=bias, renormalize=True, scale=scale)


def test_the_scores_name_has_any_case_and_only_softmax_is_capped(device):
    logits, bias = randn(9, 16, device=device) * 3, small_bias(16, device)
    capped = sglang.moe_fused_gate(logits, bias, 4, "Sigmoid", moe_softcapping=0.5)
    assert_same_bits(capped, sglang.moe_fused_gate(logits, bias, 4))


@pytest.mark.parametrize(("applied", "scale", "shared_weight"), [(True, 2.5, 1), (False, 1, 0.4)])
@pytest.mark.parametrize(("experts", "k", "groups", "best", "shared"), [(256, 8, 8, 4, 1), (16, 4, 1, 1, 3)])
def test_shared_slots_count_in_topk(device, experts, k, groups, best, shared, applied, scale, shared_weight):
    logits, bias = hard_logits(experts, F32, device), small_bias(experts, device)
    weights, ids = sglang.moe_fused_gate(
        logits, bias, k + shared, "sigmoid", shared, True, 2.5, applied, 0.0, groups, best
    )
    options = DEEPSEEK_V3 | {"num_groups": groups, "topk_groups": best, "scale": scale}
    reference.check(logits, weights[:, :k], ids[:, :k], bias=bias, **options)
    assert ids[:, k:].tolist() == [list(range(experts, experts + shared))] * len(logits)
    assert weights[:, k:].flatten().tolist() == pytest.approx([shared_weight] * shared * len(logits), rel=1e-6)


@pytest.mark.parametrize("score", ["sigmoid", "softmax"])
def test_groups_rank_by_their_best_two_even_without_a_bias(device, score):
    """Of softmax it is the logits that are summed: the probabilities would put the first group first."""
    logits = torch.tensor([[5.0, -5, 1, 2]], device=device)
    got = sglang.moe_fused_gate(logits, None, 2, score, renormalize=False, num_expert_group=2, topk_group=1)
    scores = logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)
    assert_same_routing(got, (scores[:, [3, 2]], torch.tensor([[3, 2]])))


@pytest.mark.parametrize("valid", [0, 4, [4], 9, 100], ids=str)
def test_rows_from_num_token_non_padded_on_lose_their_shared_slots_too(device, valid):
    arguments = (randn(9, 256, device=device), small_bias(256, device), 9, "sigmoid", 1, True, 2.5, True, 0.0, 8, 4)
    weights, ids = sglang.moe_fused_gate(*arguments)
    count = torch.tensor(valid, dtype=I32, device=device)
    weights[count.item() :], ids[count.item() :] = 0, -1
    assert_same_bits(sglang.moe_fused_gate(*arguments, num_token_non_padded=count), (weights, ids))


@pytest.mark.parametrize(
    ("name", "default", "value", "got"),
    [
        ("bias_alt", None, torch.zeros(16), "a tensor"),
        ("input_ids", None, torch.zeros(9, dtype=I32), "a tensor"),
        ("bias_alt_token_id", None, 0, "0"),
        ("dp_real_rows", None, torch.tensor([9]), "a tensor"),
        ("renormalize_epsilon", 0.0, 1e-20, "1e-20"),
        ("packed_out", None, torch.zeros(9, 4, dtype=I32), "a tensor"),
        ("sqrtsoftplus_log1p", False, True, "True"),
    ],
)
def test_a_lacking_option_is_refused_by_name_unless_it_has_its_default(device, name, default, value, got):
    arguments = (randn(9, 16, device=device), small_bias(16, device), 4)
    assert_same_bits(sglang.moe_fused_gate(*arguments, **{name: default}), sglang.moe_fused_gate(*arguments))
    with refuses(ValueError, f"{name} is not supported, and must be {default}, got {got}"):
        sglang.moe_fused_gate(*arguments, **{name: value})


def test_an_unknown_option_is_refused():
    with refuses(TypeError, "unexpected keyword argument 'renormalise'"):
        sglang.moe_fused_gate(randn(9, 16), None, 4, renormalise=False)


@pytest.mark.parametrize(("groups", "best"), [(0, 0), (1, 0), (1, 4)])
def test_without_groups_topk_group_is_ignored(device, groups, best):
    logits, bias = torch.zeros(1, 4, device=device), torch.arange(4.0, device=device)
    assert sglang.moe_fused_gate(logits, bias, 2, num_expert_group=groups, topk_group=best)[1].tolist() == [[3, 2]]
