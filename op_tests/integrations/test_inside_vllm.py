"""vLLM's own routers, align, indexer and engine with the plugin. scripts/test-vllm sets them up."""

import json
import pkgutil
from importlib import import_module
from types import SimpleNamespace

import engine_support
import pytest
import torch
from inside_support import DEVICE, in_engine, nothing_is_refused, on_cpu, randint, randn  # noqa: F401
from support import ROOT, output_of, start_python

from aiter_lite.integrations import vllm as plugin
from aiter_lite.integrations.engine import sources
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference
from aiter_lite.ops.sparse import reference as reference_sparse

pytestmark = in_engine("vllm")

MOE = "vllm.model_executor.layers.fused_moe"
TOKENS, EXPERTS = 9, 256
BIAS = randn(EXPERTS, seed=1) / 4
GROUPS = {"num_expert_group": 8, "topk_group": 4}
OUR_GROUPS = {"num_groups": 8, "topk_groups": 4}
BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
OUR_BIASED = {"score": "sigmoid", "bias": BIAS, "scale": 2.5}


def router(module, name, k=8, **options):
    return getattr(import_module(f"{MOE}.router.{module}"), name)(k, EXPERTS, **options)


def test_every_hook_fits():
    assert not any(sources.misfits(plugin.HOOKS).values())
    for hook in plugin.HOOKS:
        if DEVICE != "cpu" and ".worker.cpu" in hook.module:  # importing it takes pinned memory from the whole process
            continue
        function = pkgutil.resolve_name(f"{hook.module}:{hook.path}")
        assert function.__code__.co_name == "patched", hook


@on_cpu
def test_loading_imports_nothing_more_of_vllm_and_only_the_switch_changes_the_cache_key():
    script = """
import json, sys, torch
from vllm import envs, plugins
from vllm.config.utils import hash_factors
key, before = hash_factors(envs.compile_factors()), set(sys.modules)
plugins.load_general_plugins()
added = sorted(name for name in set(sys.modules) - before if name.startswith("vllm"))
from vllm import _custom_ops as ops
changed = [key != hash_factors(envs.compile_factors()), hasattr(ops.topk_softmax, "__wrapped__")]
print(json.dumps([added, torch.cuda.is_initialized(), changed]))
"""
    for switch in (0, 1):
        output = output_of(start_python("-c", script, AITER_LITE_VLLM=switch, VLLM_PLUGINS="aiter_lite"))
        assert json.loads(output.splitlines()[-1]) == [[], False, [bool(switch)] * 2]


@pytest.mark.parametrize(
    ("module", "name", "theirs", "ours"),
    [
        ("fused_topk_router", "FusedTopKRouter", {}, {}),
        ("fused_topk_router", "FusedTopKRouter", {"scoring_func": "sigmoid"}, {"score": "sigmoid"}),
        ("fused_topk_bias_router", "FusedTopKBiasRouter", BIASED, OUR_BIASED),
        (
            "fused_topk_bias_router",
            "FusedTopKBiasRouter",
            BIASED | {"scoring_func": "sqrtsoftplus"},
            OUR_BIASED | {"score": "sqrtsoftplus"},
        ),
        ("grouped_topk_router", "GroupedTopKRouter", GROUPS, OUR_GROUPS),
        ("grouped_topk_router", "GroupedTopKRouter", GROUPS | BIASED, OUR_GROUPS | OUR_BIASED),
        ("cpu_router", "CPURouter", {}, {}),
        ("cpu_router", "CPURouter", BIASED, OUR_BIASED),
        ("cpu_router", "CPURouter", GROUPS | BIASED | {"use_grouped_topk": True}, OUR_GROUPS | OUR_BIASED),
    ],
)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_routers(module, name, theirs, ours, index_dtype):
    logits = randn(TOKENS, EXPERTS)
    weights, ids = router(module, name, **theirs).select_experts(logits, logits, index_dtype)
    assert (weights.dtype, ids.dtype, ids.shape) == (torch.float32, index_dtype, (TOKENS, 8))
    reference.check(logits, weights, ids, renormalize=True, **ours)


@pytest.mark.parametrize("options", [GROUPS, GROUPS | BIASED, GROUPS | BIASED | {"scoring_func": "softmax"}])
@on_cpu
def test_the_grouped_router_agrees_with_vllms_own(options):
    ours, logits = import_module(f"{MOE}.router.grouped_topk_router").grouped_topk, randn(TOKENS, EXPERTS)

    def by_expert(function):
        weights, ids = function(logits, logits, 8, True, **options, is_padding=torch.arange(TOKENS, device=DEVICE) == 2)
        ids, order = ids.sort()
        return weights.gather(1, order), ids

    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(by_expert(ours), by_expert(ours.__wrapped__), rtol=2e-5, atol=0)


@pytest.mark.parametrize("hashed", [False, True])
def test_deepseek_v4(hashed, monkeypatch):
    monkeypatch.setattr(import_module(f"{MOE}.router.dsv4_topk"), "dsv4_topk_platform_supported", lambda: True)
    logits, tokens = randn(TOKENS, EXPERTS), randint(0, 50, TOKENS)
    table = randn(50, EXPERTS).topk(6).indices.int() if hashed else None
    options = BIASED | {"scoring_func": "sqrtsoftplus", "hash_indices_table": table}
    layer = router("fused_topk_bias_router", "FusedTopKBiasRouter", 6, **options)
    routed = layer.select_experts(logits, logits, input_ids=tokens)
    ours = OUR_BIASED | {"score": "sqrtsoftplus", "hash_table": table, "token_ids": tokens}
    reference.check(logits, *routed, renormalize=True, **ours)


def test_llama4_is_still_recognised():
    function = import_module("vllm.model_executor.models.llama4").Llama4MoE.custom_routing_function
    layer = router("custom_routing_router", "CustomRoutingRouter", 1, custom_routing_function=function)
    logits = randn(TOKENS, EXPERTS)
    assert layer.routing_method_type.name == "Llama4"
    expected = function.__wrapped__(logits, logits, 1, False)
    torch.testing.assert_close(layer.select_experts(logits, logits), expected, rtol=2e-5, atol=0)


@on_cpu
def test_routers_compile_without_a_break():
    routers = f"{MOE}.router"
    plain, grouped = import_module(f"{routers}.fused_topk_router"), import_module(f"{routers}.grouped_topk_router")

    @torch.compile(fullgraph=True, dynamic=True)
    def layers(x):
        return (
            plain.fused_topk(x, x, 8, True)[:2],
            grouped.fused_grouped_topk(x, x, 8, True, **GROUPS, **BIASED),
            grouped.grouped_topk(x, x, 8, True, **GROUPS, **BIASED),
        )

    for tokens in (TOKENS, 33):
        logits = randn(tokens, EXPERTS)
        for routed, ours in zip(layers(logits), [{}, *[OUR_GROUPS | OUR_BIASED] * 2], strict=True):
            reference.check(logits, *routed, renormalize=True, **ours)


@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize("mapped", [False, True])
def test_align(tokens, mapped):
    align = import_module(f"{MOE}.moe_align_block_size").moe_align_block_size
    ids = randint(-1, 16, tokens, 2).int()
    expert_map = (torch.arange(16, dtype=torch.int32, device=DEVICE) - 8).clamp(min=-1) if mapped else None
    *results, kept = align(ids, 4, 16, expert_map, ignore_invalid_experts=True, return_scatter_idx=True)
    for got, expected in zip(results, reference_align.moe_align(ids, 16, 4, expert_map), strict=True):
        assert torch.equal(got, expected[: len(got)])
    assert torch.equal(kept.flatten() >= 0, ids.flatten() >= (8 if mapped else 0))


def padded(is_padding):
    context = import_module("vllm.forward_context")
    return context.override_forward_context(SimpleNamespace(is_padding=is_padding))


@pytest.mark.parametrize("masked", [True, pytest.param(False, marks=pytest.mark.skipif(DEVICE == "cpu", reason="GPU"))])
def test_placement_spreads_tokens_over_replicas_and_counts_the_real_ones(masked):
    """Without a mask, vLLM's own kernel places our picks."""
    first = torch.arange(EXPERTS, device=DEVICE)
    state = import_module("vllm.distributed.eplb.eplb_state").EplbLayerState(
        expert_load_view=torch.zeros(2 * EXPERTS, dtype=torch.int32, device=DEVICE),
        logical_to_physical_map=torch.stack([first + EXPERTS, first, torch.full_like(first, -1)], 1),
        logical_replica_count=1 + first % 2,
        should_record_tensor=torch.tensor(True, device=DEVICE),
        num_unpadded_tokens_tensors=[torch.tensor(7, dtype=torch.int32, device=DEVICE)],
    )
    layer, logits = router("fused_topk_router", "FusedTopKRouter", eplb_state=state), randn(TOKENS, EXPERTS)
    with padded(torch.arange(TOKENS, device=DEVICE) >= 7 if masked else None), torch.inference_mode():
        weights, ids = layer.select_experts(logits, logits)
    real = ids[:7]
    reference.check(logits[:7], weights[:7], real % EXPERTS, renormalize=True)
    assert (real[real % 2 == 0] >= EXPERTS).all()
    assert 0 < (real[real % 2 == 1] < EXPERTS).float().mean() < 1
    assert torch.equal(state.expert_load_view.long(), real.flatten().bincount(minlength=2 * EXPERTS))
    assert (ids[7:] == -1).all() == masked


@pytest.mark.parametrize("tokens", [1, 8, 9])
def test_few_tokens_skip_align_just_where_vllm_does(tokens):
    assign = import_module(f"{MOE}.fused_moe")._prepare_expert_assignment
    arguments = (randint(0, EXPERTS, tokens, 8).int(), {"BLOCK_SIZE_M": 16}, tokens, 8, EXPERTS, None)
    torch.testing.assert_close(assign(*arguments), assign.__wrapped__(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("next_n", [1, 2])
def test_the_indexer(next_n):
    indexer = import_module("vllm.model_executor.layers.indexer_topk").SparseIndexerTopk("auto")
    scores, lengths = randn(3 * next_n, 3000), torch.tensor([[3000], [40], [700]], dtype=torch.int32, device=DEVICE)
    each_row = (lengths + torch.arange(1 - next_n, 1, device=DEVICE)).flatten().int()
    expected = reference_sparse.ragged_topk(scores, 512, each_row)
    decoded, prefilled = torch.full((2, len(scores), 512), 7777, dtype=torch.int32, device=DEVICE)
    indexer(scores, lengths, next_n, decoded, 512, 3000)
    indexer.forward_prefill(scores, None, each_row, prefilled, 512)
    assert torch.equal(decoded, expected)
    assert torch.equal(prefilled, expected)


NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@on_cpu
@pytest.mark.parametrize(
    "options",
    [{}, {"enforce_eager": True, "tensor_parallel_size": 2}, {"enforce_eager": True, "speculative_config": NGRAM}],
    ids=["with vLLM's compiler", "on two ranks", "with drafts"],
)
def test_a_whole_engine_agrees_with_transformers(tmp_path, options):
    model = engine_support.save_model(tmp_path, torch.float32, width=64, experts=16)
    few = {"each": 1, "new_tokens": 5, "max_num_seqs": 5, "max_num_batched_tokens": 64}
    kernels = {"kernel_config": {"enable_jit_warmup": False}, "compilation_config": {"custom_ops": ["none"]}}
    given = options | few | kernels | {"dtype": "float32", "worker_cls": "vllm_cpu_worker.Worker"}
    variables = {"VLLM_CACHE_ROOT": tmp_path / "cache", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    variables |= {} if options else {"WITH_VLLMS_COMPILER": 1}
    engine = start_python(ROOT / "op_tests/vllm_engine.py", tmp_path, json.dumps(given), **variables)
    results, log = engine_support.results_of(engine)

    speculates = "speculative_config" in options
    steps = engine_support.USUAL_STEPS - {"gate"}  # a CPU has no kernel for a float32 weight
    assert engine_support.served_steps(log) == steps | ({"verification"} if speculates else set())
    assert ("Compiling a graph for" in log) == (not options)
    assert bool(results["accepted"]) == speculates
    assert results["seeded"][0] == results["seeded"][1]
    for batches in ("together", "alone"):
        engine_support.assert_greedy_in_transformers(model, results[batches], "vllm")
