"""vLLM's own routers, align, samplers and engine with the plugin, on a CPU. scripts/test-vllm sets them up."""

import json
import os
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, output_of, randint, randn, start_python

from aiter_lite.integrations import vllm as plugin
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference
from aiter_lite.ops.sampling.reference import Distribution

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("VLLM_TARGET_DEVICE") != "cpu", reason="needs vLLM: run scripts/test-vllm"),
]

MOE = "vllm.model_executor.layers.fused_moe"
CPU, TOKENS, EXPERTS, ROWS, VOCABULARY = torch.device("cpu"), 9, 256, 16, 100
BIAS = randn(EXPERTS, seed=1) / 4
GROUPS = {"num_expert_group": 8, "topk_group": 4}
OUR_GROUPS = {"num_groups": 8, "topk_groups": 4}
BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
OUR_BIASED = {"score": "sigmoid", "bias": BIAS, "scale": 2.5}


@pytest.fixture(scope="module", autouse=True)
def loaded():
    """By vLLM's loader, from the installed entry point."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AITER_LITE_VLLM", "1")
        import_module("vllm.plugins").load_general_plugins()
    import_module("vllm.v1.worker.cpu.shm")  # vLLM's stand-ins for pinned memory and streams


@pytest.fixture(autouse=True)
def nothing_is_refused(monkeypatch):
    warnings = []
    monkeypatch.setattr(plugin.vllm_patching.logger, "warning", lambda *parts: warnings.append(parts))
    yield
    assert warnings == []


def router(module, name, k=8, **options):
    return getattr(import_module(f"{MOE}.router.{module}"), name)(k, EXPERTS, **options)


def test_every_signature_is_known():
    for name, replacements in plugin._REPLACEMENTS.items():
        for path, ours in replacements.items():
            found = import_module(name)
            for part in path.split("."):
                found = getattr(found, part)
            assert ours in [cell.cell_contents for cell in found.__closure__], path


def test_every_importer_of_the_mask_gets_ours():
    mask = import_module("vllm.v1.sample.ops.topk_topp_sampler").apply_top_k_top_p
    for name in ("worker.gpu.sample.states", "worker.gpu.sample.sampler", "worker.cpu.sampler"):
        assert import_module(f"vllm.v1.{name}").apply_top_k_top_p is mask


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
def test_the_grouped_router_agrees_with_vllms_own(options):
    ours, logits = import_module(f"{MOE}.router.grouped_topk_router").grouped_topk, randn(TOKENS, EXPERTS)

    def by_expert(function):
        weights, ids = function(logits, logits, 8, True, **options, is_padding=torch.arange(TOKENS) == 2)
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
    expert_map = (torch.arange(16, dtype=torch.int32) - 8).clamp(min=-1) if mapped else None
    *results, kept = align(ids, 4, 16, expert_map, ignore_invalid_experts=True, return_scatter_idx=True)
    for got, expected in zip(results, reference_align.moe_align(ids, 16, 4, expert_map), strict=True):
        assert torch.equal(got, expected[: len(got)])
    assert torch.equal(kept.flatten() >= 0, ids.flatten() >= (8 if mapped else 0))


def sampler_for(runner, requests, **options):
    """vLLM's sampler with these requests, past its warm-up, as a function of the logits and the position."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

    rows = len(requests)
    if runner == "gpu":
        state = import_module("vllm.v1.worker.gpu.states").RequestState(rows, 8, rows, 0, VOCABULARY, CPU)
        kind = import_module("vllm.v1.worker.gpu.sample.sampler").Sampler
    else:
        state = import_module("vllm.v1.worker.cpu.states").CPURequestState(rows, 8, rows, VOCABULARY, CPU)
        kind = import_module("vllm.v1.worker.cpu.sampler").CPUSampler
    sampler = kind(SimpleNamespace(reasoning_config=None), rows, VOCABULARY, CPU, state, **options)
    for row, request in enumerate(requests):
        sampler.add_request(row, SamplingParams(**request))
    if runner == "gpu":
        sampler.apply_staged_writes()
        sampler.use_flashinfer = True  # as on a GPU. Reaching FlashInfer would fail here
    batch = InputBatch.make_dummy(rows, rows, InputBuffers(rows, rows, CPU))
    plugin.adapters._warm.add(CPU)

    def step(logits, position=0):
        batch.positions.fill_(position)
        return sampler(logits, batch)

    return step


@pytest.mark.parametrize("runner", ["gpu", "cpu"])
def test_tokens_follow_the_filtered_distribution(runner):
    options = {"temperature": 0.7, "top_k": 6, "top_p": 0.9}
    logits, step = randn(1, VOCABULARY), sampler_for(runner, [options] * ROWS)
    tokens = torch.cat([step(logits.repeat(ROWS, 1), position).sampled_token_ids for position in range(40)])
    assert (tokens.dtype, tokens.shape) == (torch.int64, (40 * ROWS, 1))
    expected = Distribution(logits, **options)
    kept = int(expected.most)
    counts = tokens.flatten().bincount(minlength=VOCABULARY)[expected.tokens[0, :kept]]
    means = expected.exponents[0, :kept].softmax(0) * len(tokens)
    assert counts.sum() == len(tokens)
    assert ((counts - means) ** 2 / means).sum() < 36  # chi-square, with at most 5 degrees of freedom: p = 1e-6


@pytest.mark.parametrize("runner", ["gpu", "cpu"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_modes_in_a_mixed_batch(runner, mode):
    requests = [{"temperature": 0, "logprobs": 0}, {"temperature": 0.5, "top_k": 3, "logprobs": 0}]
    logits = randn(2, VOCABULARY)
    passed = logits.clone()
    output = sampler_for(runner, requests, logprobs_mode=mode)(passed)
    tokens = output.sampled_token_ids
    assert torch.equal(passed, logits)
    assert tokens[0] == logits[0].argmax()
    assert tokens[1] in logits[1].topk(3).indices
    if mode.startswith("processed"):
        logits[1] = (logits[1] / 0.5).where(logits[1] >= logits[1].topk(3).values[-1], -torch.inf)
    expected = logits.log_softmax(1) if mode.endswith("logprobs") else logits
    torch.testing.assert_close(output.logprobs_tensors.logprobs, expected.gather(1, tokens))


def test_a_seeded_request_gets_vllms_own_tokens_in_any_batch(monkeypatch):
    seeded, logits = {"seed": -5, "top_k": 30, "top_p": 0.95}, randn(3, VOCABULARY)

    def tokens(requests, row):
        step = sampler_for("gpu", requests)
        batch = logits.roll(row, 0)[: len(requests)]
        return [int(step(batch, position).sampled_token_ids[row]) for position in range(8)]

    alone, among_others = tokens([seeded], 0), tokens([{"temperature": 0}, {"top_k": 2}, seeded], 2)
    module = sys.modules["vllm.v1.worker.gpu.sample.sampler"]
    in_torch = sys.modules["vllm.v1.sample.ops.topk_topp_sampler"].apply_top_k_top_p_pytorch
    monkeypatch.setattr(module.Sampler, "_sample_random", module.Sampler._sample_random.__wrapped__)
    monkeypatch.setattr(module, "apply_top_k_top_p", lambda x, k, p, **_: in_torch(x, k, p))
    assert alone == among_others == tokens([seeded], 0)
    assert len(set(alone)) > 3


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True, "tensor_parallel_size": 2}], ids=["compiled", "ranks"])
def test_a_whole_engine_agrees_with_transformers(tmp_path, options):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, initializer_range=0.2))
    model.save_pretrained(tmp_path)
    variables = {"AITER_LITE_VLLM": 1, "VLLM_CACHE_ROOT": tmp_path / "cache", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    output = output_of(start_python(ROOT / "op_tests/vllm_engine.py", tmp_path, json.dumps(options), **variables))

    served = set(re.findall(r"aiter_lite serves \S+\.(\w+)", output))
    assert served == {"_softmax_topk", "moe_align_block_size", "moe_sum", "apply_top_k_top_p", "_sample_random"}
    assert not re.search("aiter_lite (leaves|passes|cannot)", output)
    unseeded, alone, mixed = json.loads(output.partition("RESULTS")[2].splitlines()[0])
    assert alone[0]["tokens"] == mixed[1]["tokens"]
    for result in unseeded + alone + mixed:
        tokens = torch.tensor(result["tokens"])[:, None]
        logits = model(torch.tensor([result["prompt"] + result["tokens"]])).logits[0, -len(tokens) - 1 : -1].detach()
        assert result["logprob"] == pytest.approx(float(logits.log_softmax(1).gather(1, tokens).sum()), rel=1e-4)
        expected = Distribution(logits, **{name: value for name, value in result["request"].items() if name != "seed"})
        assert ((expected.tokens == tokens).int().argmax(1, keepdim=True) < expected.most).all()
