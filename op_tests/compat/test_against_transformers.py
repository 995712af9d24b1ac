"""Each model's router in transformers, in float32 on the CPU, against the adapter that an engine calls for it."""

import importlib

import pytest
import torch
from adapter_support import assert_same_routing, by_id, hash_inputs, router_outputs, small_bias
from support import randn

import aiter_lite as aiter
from aiter_lite.compat import sglang, vllm

transformers = pytest.importorskip("transformers")

HIDDEN = 32
STATES = randn(200, HIDDEN, seed=3)


def make_router(model, router_class, config_class, **options):
    """With weights that give logits of about unit variance."""
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    config = getattr(transformers, config_class)(hidden_size=HIDDEN, num_attention_heads=2, **options)
    router = getattr(module, router_class)(config).requires_grad_(False)
    for seed, parameter in enumerate(router.parameters()):
        parameter.copy_(randn(*parameter.shape, seed=seed) * HIDDEN**-0.5)
    if hasattr(router, "e_score_correction_bias"):
        router.e_score_correction_bias.copy_(small_bias(len(router.weight), "cpu"))
    return router


@pytest.mark.parametrize(
    ("model", "name", "options", "k", "renormalize"),
    [
        ("mixtral", "Mixtral", {"num_local_experts": 8}, 2, True),
        ("qwen3_moe", "Qwen3Moe", {"num_experts": 128, "norm_topk_prob": True}, 8, True),
        ("olmoe", "Olmoe", {"num_experts": 64, "norm_topk_prob": False}, 8, False),
        ("gpt_oss", "GptOss", {"num_local_experts": 128}, 4, True),  # its softmax of the picks is the same thing
    ],
    ids=["mixtral", "qwen3", "olmoe", "gpt-oss"],
)
def test_softmax_routers(device, model, name, options, k, renormalize):
    router = make_router(model, f"{name}TopKRouter", f"{name}Config", num_experts_per_tok=k, **options)
    logits, *expected = router(STATES)
    logits = logits.to(device)
    for call in (
        lambda weights, ids, sources: vllm.topk_softmax(weights, ids, sources, logits, renormalize),
        lambda weights, ids, sources: aiter.topk_softmax(weights, ids, sources, logits, renormalize),
        lambda weights, ids, _: sglang.topk_softmax(weights, ids, logits, renormalize),
    ):
        outputs = router_outputs(logits, k)
        call(*outputs)
        assert_same_routing(outputs, expected)


def test_llama4(device):
    router = make_router("llama4", "Llama4Router", "Llama4TextConfig", num_local_experts=16, num_experts_per_tok=1)
    scores, logits = router(STATES)  # a score for every expert, which is 0 unless it is picked
    assert scores.count_nonzero(-1).tolist() == [1] * len(STATES)
    logits = logits.to(device)
    assert_same_routing(vllm.llama4_routing(STATES, logits, 1, False), scores.topk(1))
    weights, ids, _ = router_outputs(logits, 1)
    aiter.topk_sigmoid(weights, ids, logits)
    assert_same_routing((weights, ids), scores.topk(1))


def test_deepseek_v2(device):
    options = {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
    options |= {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}
    logits, *expected = make_router("deepseek_v2", "DeepseekV2TopkRouter", "DeepseekV2Config", **options)(STATES)
    logits = logits.to(device)
    weights, ids, _ = router_outputs(logits, 6)
    aiter.grouped_topk(logits, weights, ids, 8, 3, False, True, 16.0)
    assert_same_routing(by_id(weights, ids), by_id(*expected))


@pytest.mark.parametrize(
    ("model", "name", "experts", "groups", "best"),
    [("deepseek_v3", "DeepseekV3", 256, 8, 4), ("glm4_moe", "Glm4Moe", 160, 1, 1)],
    ids=["deepseek-v3", "glm-4"],
)
def test_biased_sigmoid_routers(device, model, name, experts, groups, best):
    options = {"n_routed_experts": experts, "num_experts_per_tok": 8, "n_group": groups, "topk_group": best}
    options |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5}
    router = make_router(model, f"{name}TopkRouter", f"{name}Config", **options)
    logits, *expected = router(STATES)
    logits, bias = logits.to(device), router.e_score_correction_bias.to(device)
    weights, ids, _ = router_outputs(logits, 8)
    aiter.biased_grouped_topk(logits, bias, weights, ids, groups, best, True, 2.5)
    for got in (
        (weights, ids),
        vllm.grouped_topk(logits, groups, best, 8, True, 2.5, bias, 1),
        sglang.moe_fused_gate(logits, bias, 8, "sigmoid", 0, True, 2.5, True, 0.0, groups, best),
    ):
        assert_same_routing(by_id(*got), by_id(*expected))


DEEPSEEK_V4 = {
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "vocab_size": 50,
}


def test_deepseek_v4(device):
    router = make_router("deepseek_v4", "DeepseekV4TopKRouter", "DeepseekV4Config", **DEEPSEEK_V4)
    logits, *expected = router(STATES)
    logits, bias = logits.to(device), router.e_score_correction_bias.to(device)
    by_vllm, by_aiter = router_outputs(logits, 6), router_outputs(logits, 6)
    vllm.topk_hash_softplus_sqrt(*by_vllm, logits, True, 1.5, bias)
    aiter.topk_gating(*by_aiter[:2], logits, bias, True, 1.5)
    for got in (by_vllm, by_aiter, sglang.moe_fused_gate(logits, bias, 6, "sqrtsoftplus", 0, True, 1.5, True)):
        assert_same_routing(by_id(*got[:2]), by_id(*expected))


def test_deepseek_v4_hash_layers(device):
    router = make_router("deepseek_v4", "DeepseekV4HashRouter", "DeepseekV4Config", **DEEPSEEK_V4)
    tokens, table = hash_inputs(len(STATES), 256, 6, device, torch.int64, DEEPSEEK_V4["vocab_size"])
    router.tid2eid.copy_(table)
    logits, *expected = router(STATES, tokens.cpu())
    logits = logits.to(device)
    outputs = router_outputs(logits, 6)
    vllm.topk_hash_softplus_sqrt(*outputs, logits, True, 1.5, None, tokens, table)
    assert_same_routing(outputs, expected)
