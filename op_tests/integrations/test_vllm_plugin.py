"""The plugin against a small stand-in for vLLM. test_inside_vllm.py runs it in vLLM itself."""

import logging
import pickle
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cache_support import command
from engine_support import edited
from plugin_support import THEIRS, entry_points, fresh_report, stand_in, warnings_in  # noqa: F401
from support import output_of, randn, start_python

import aiter_lite
from aiter_lite.integrations import vllm as plugin
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference

OPS, MASK = "vllm._custom_ops", "vllm.v1.sample.ops.topk_topp_sampler"
SAMPLER, LLAMA4 = "vllm.v1.worker.gpu.sample.sampler", "vllm.model_executor.models.llama4"
MOE = "vllm.model_executor.layers.fused_moe"
ROUTERS, ROWS, VOCABULARY = f"{MOE}.router", 32, 300


@pytest.fixture
def write(tmp_path, monkeypatch):
    with stand_in("vllm", plugin, tmp_path, monkeypatch) as write:
        write("vllm.envs", "environment_variables = {}\nVLLM_BATCH_INVARIANT = False")
        write("vllm.user", f"from {MASK} import apply_top_k_top_p")
        write("vllm._aiter_ops", "class rocm_aiter_ops:\n    is_fused_moe_enabled = lambda: False")
        write(f"{ROUTERS}.base_router", "get_moe_padding_mask = lambda tokens: None", append=True)
        yield write


@pytest.fixture
def registered(write):
    plugin.register()


def masks(apply_top_k_top_p):
    logits = torch.tensor([[1.0, 3.0, 2.0]])
    return apply_top_k_top_p(logits, torch.tensor([1]), None) is logits and logits.isfinite().sum() == 1


def test_the_entry_point_names_register():
    assert entry_points("vllm.general_plugins") == [plugin.register]


@pytest.mark.parametrize("switch", [None, "", "0", "false", "OFF"])
def test_nothing_changes_while_the_switch_is_off(write, monkeypatch, switch):
    monkeypatch.delenv("AITER_LITE_VLLM")
    if switch is not None:
        monkeypatch.setenv("AITER_LITE_VLLM", switch)
    finders = list(sys.meta_path)
    plugin.register()
    assert ("vllm" in sys.modules, sys.meta_path) == (False, finders)
    assert import_module(MASK).apply_top_k_top_p(None, None, None) == THEIRS
    assert import_module("vllm.envs").environment_variables == {}


def test_registering_imports_no_operator_and_starts_no_device(write, tmp_path):
    script = """
import sys, torch
from aiter_lite.integrations.vllm import register
register()
print(sorted(name for name in sys.modules if name.startswith("vllm")), torch.cuda.is_initialized())
"""
    assert output_of(start_python("-c", script, cwd=tmp_path)) == "['vllm', 'vllm.envs'] False\n"


@pytest.mark.parametrize("imported", [[], [MASK], ["vllm.user"]])
def test_a_function_is_replaced_once_wherever_and_whenever_it_is_imported(write, imported, caplog):
    for name in imported:
        import_module(name)
    plugin.register()
    plugin.register()
    operator = import_module("vllm.user").apply_top_k_top_p
    plugin.register()
    assert masks(operator)
    assert operator is import_module(MASK).apply_top_k_top_p
    assert operator.__wrapped__(None, None, None) == THEIRS
    assert pickle.loads(pickle.dumps(operator)) is operator
    assert warnings_in(caplog) == []


def test_looking_for_a_module_does_not_use_up_its_hook(registered):
    assert "def apply_top_k_top_p" in find_spec(MASK).loader.get_source(MASK)
    assert masks(import_module(MASK).apply_top_k_top_p)


def test_the_compile_cache_is_keyed_by_our_version(registered):
    variables = import_module("vllm.envs").environment_variables
    assert {name: read() for name, read in variables.items()} == {"AITER_LITE_VLLM": aiter_lite.__version__}


def test_a_compile_cache_that_cannot_be_keyed_is_warned_of(write, caplog):
    write("vllm.envs", "")
    plugin.register()
    (warning,) = warnings_in(caplog)
    assert "VLLM_DISABLE_COMPILE_CACHE=1" in warning


def test_a_missing_module_or_class_is_warned_of_and_info_says_so(write, caplog, cache):
    write(f"{MOE}.runner.moe_runner", "").unlink()
    write(LLAMA4, "")
    plugin.register()
    import_module(LLAMA4)
    missing = [f"{MOE}.runner.moe_runner.MoERunner._forward_impl", f"{LLAMA4}.Llama4MoE.custom_routing_function"]
    assert warnings_in(caplog) == [f"aiter_lite leaves {name} in place: there is no {name}" for name in missing]
    others = f"Not served: gate (there is no {missing[0]}); routing (there is no {missing[1]})"
    served = "the plugin is on, and serves placement, align, sum, sampler, logprobs, verification, indexer"
    assert f"{served}. {others}\n" in command("info").out


def test_info_reads_signatures_without_importing_vllm(write, monkeypatch, cache):
    write(OPS, "def moe_sum(input, output, scale): ...", append=True)
    monkeypatch.delenv("AITER_LITE_VLLM")
    (engine,) = (each for each in command("info --json").json["engines"] if each["name"] == "vllm")
    assert {step: found for step, found in engine["misfits"].items() if found} == {
        "sum": [f"{OPS}.moe_sum also takes scale"]
    }
    assert (engine["on"], "vllm" in sys.modules) == (False, False)
    assert "With AITER_LITE_VLLM=1 it serves gate, routing" in command("info").out


def test_a_refused_option_goes_to_vllm_with_one_warning(registered, caplog):
    weights, ids = torch.zeros(2, 2), torch.zeros(2, 2, dtype=torch.int32)
    route = import_module(OPS).topk_hash_softplus_sqrt
    assert [route(weights, ids, None, randn(2, 8), bias_vl=randn(8)) for _ in range(2)] == [THEIRS] * 2
    assert not weights.any()
    (warning,) = warnings_in(caplog)
    assert "topk_hash_softplus_sqrt: bias_vl is not supported" in warning


@pytest.mark.parametrize("logits", [torch.ones(1, 3, device="meta"), torch.ones(1, 3, dtype=torch.float64)])
def test_another_device_or_dtype_goes_to_vllm(registered, logits):
    k = torch.ones(1, dtype=torch.int32, device=logits.device)
    assert import_module(MASK).apply_top_k_top_p(logits, k, None) == THEIRS


def test_a_failed_build_is_not_hidden(registered, cache, monkeypatch):
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    with pytest.raises(aiter_lite.BuildError):
        masks(import_module(MASK).apply_top_k_top_p)


def test_llama4_stays_recognisable(registered, device):
    layer, logits = import_module(LLAMA4).Llama4MoE, randn(5, 16, dtype=torch.bfloat16, device=device)
    assert layer().custom_routing_function == layer.custom_routing_function
    routed = layer().custom_routing_function(hidden_states=None, gating_output=logits, topk=1, renormalize=False)
    reference.check(logits, *routed, score="sigmoid")


def test_the_grouped_router(registered, device):
    logits, bias = randn(5, 256, device=device), randn(256, device=device, seed=1)
    padding = torch.arange(5, device=device) == 4
    grouped_topk = import_module(f"{ROUTERS}.grouped_topk_router").grouped_topk
    weights, ids = grouped_topk(logits, logits, 8, True, 8, 4, "sigmoid", 2.5, bias, padding)
    options = {"score": "sigmoid", "bias": bias, "renormalize": True, "scale": 2.5, "num_groups": 8, "topk_groups": 4}
    reference.check(logits[:4], weights[:4], ids[:4], **options)
    assert (weights[4].tolist(), ids[4].tolist()) == ([0] * 8, [-1] * 8)


def test_a_layer_is_projected_routed_and_aligned(registered, device):
    class GateLinear(torch.nn.Linear):
        quant_method, skip_bias_add = type("UnquantizedLinearMethod", (), {})(), False

    class FusedTopKRouter(import_module(f"{ROUTERS}.base_router").BaseRouter):
        top_k, scoring_func, renormalize, eplb_state, capture_fn = 2, "softmax", True, None, None

    runner = import_module(f"{MOE}.runner.moe_runner").MoERunner()
    runner.gate, runner.router = GateLinear(64, 8, False, device, torch.bfloat16), FusedTopKRouter()
    hidden, align = randn(3, 64, dtype=torch.bfloat16, device=device), import_module(f"{MOE}.moe_align_block_size")
    for _ in range(2):
        assert runner._forward_impl() == THEIRS
        weights, ids = runner.router._select_experts(hidden, logits := runner.gate(hidden).detach())
        reference.check(logits, weights, ids, renormalize=True)
        for got, expected in zip(
            align.moe_align_block_size(ids, 4, 8), reference_align.moe_align(ids, 8, 4), strict=True
        ):
            assert torch.equal(got, expected[: len(got)])
    assert align.moe_align_block_size(ids.clone(), 4, 8) == THEIRS


def sampler_of(device, requests, **fields):
    """Each request has seen token 1 in its prompt, and generated token 2 twice."""

    def state(name, default, dtype=torch.float32):
        values = torch.tensor([each.get(name, default) for each in requests], dtype=dtype)
        return SimpleNamespace(np=values.numpy(), gpu=values.to(device))

    def processor(name, **attributes):
        return type(name, (SimpleNamespace,), {})(**attributes)

    none, everyone = state("", 0, torch.int32), np.ones(len(requests), bool)
    counts = torch.zeros(len(requests), VOCABULARY, dtype=torch.int32, device=device).index_fill(
        1, torch.tensor([2], device=device), 2
    )
    penalties = {
        f"{name}_penalty": state(f"{name}_penalty", name == "repetition")
        for name in ("repetition", "frequency", "presence")
    }
    penalties |= {
        "output_bin_counts": counts,
        "prompt_bin_mask": aiter_lite.pack_tokens(counts[:, 2:3] // 2, VOCABULARY),
    }
    bias = {"logit_bias_token_ids": state("", [3], torch.int32), "logit_bias": state("bias", [0.0])}
    bias |= {"num_logit_bias": state("", 1, torch.int32), "num_allowed_token_ids": none, "num_stop_token_ids": none}
    sampler = import_module(SAMPLER).Sampler()
    sampler.logits_processors = [
        processor("LogitBiasState", use_logit_bias=everyone, **bias),
        processor("PenaltiesState", use_penalty=everyone, **penalties),
        processor("BadWordsState", num_bad_words=none),
    ]
    sampler.sampling_states = SimpleNamespace(
        temperature=state("temperature", 1),
        top_k=state("top_k", VOCABULARY, torch.int32),
        top_p=state("top_p", 1),
        min_p=state("min_p", 0),
        seeds=state("seed", 0, torch.int64),
        any_explicit_seed=lambda slots: any("seed" in requests[slot] for slot in slots),
    )
    usual = {"use_fp64_gumbel": False, "return_sampling_mask": False, "logprobs_mode": "raw_logprobs"}
    vars(sampler).update(usual | fields, thinking_budget_state=SimpleNamespace(enabled=False))
    return sampler


def draw(sampler, logits, slots, position=0):
    rows, positions = (
        torch.tensor(slots, device=logits.device),
        torch.full([len(slots)], position, device=logits.device),
    )
    return sampler.sample(logits, rows, rows, np.array(slots), positions, None, None, None)


def test_each_row_gets_the_edits_of_its_slot(registered, device):
    kinds = [{}, {"repetition_penalty": 9.0}, {"frequency_penalty": 3.0}, {"presence_penalty": 1.0, "bias": [7.0]}]
    requests, logits = [{"temperature": 0} | kind for kind in kinds], randn(4, VOCABULARY, device=device)
    logits[:, 1:4] = torch.tensor([8.0, 9.0, 5.0])
    tokens, returned = draw(sampler_of(device, requests), logits, [3, 1, 0, 2])
    in_words = [each | {"logit_bias": {3: each.get("bias", [0])[0]}} for each in requests]
    expected = [
        int(edited(row, in_words[slot], [1], [2, 2], "vllm").argmax())
        for row, slot in zip(logits.cpu(), [3, 1, 0, 2], strict=True)
    ]
    assert (tokens.dtype, tokens.tolist(), returned is logits) == (torch.int64, expected, True)
    assert expected == [3, 3, 2, 1]


def test_tokens_follow_the_requests_seeds_and_positions_in_any_batch(registered, device):
    requests = [
        {"seed": (slot - 16) << 58, "top_k": 20 + slot % 3, "temperature": 1 + slot % 2} for slot in range(ROWS)
    ]
    sampler, logits, slots = sampler_of(device, requests), randn(1, VOCABULARY, device=device), list(range(ROWS))
    tokens = draw(sampler, logits.repeat(ROWS, 1), slots)[0]
    assert set(tokens.tolist()) <= set(logits.topk(22).indices[0].tolist())
    assert len(set(tokens.tolist())) > 8
    assert [int(draw(sampler, logits, [slot])[0]) for slot in slots] == tokens.tolist()
    assert (draw(sampler, logits.repeat(ROWS, 1), slots, position=1)[0] != tokens).sum() > ROWS // 2


@pytest.mark.parametrize("fields", [{"num_speculative_tokens": 3}, {"use_fp64_gumbel": True}])
def test_a_seeded_draw_stays_with_vllm_where_vllm_draws_in_other_batches(registered, caplog, fields):
    assert draw(sampler_of("cpu", [{"seed": 1}], **fields), randn(1, VOCABULARY), [0]) == THEIRS
    assert warnings_in(caplog) == []


def test_a_sampler_with_other_fields_stays_with_vllm(registered, caplog):
    sampler = sampler_of("cpu", [{}])
    del sampler.sampling_states.seeds
    assert draw(sampler, randn(1, VOCABULARY), [0]) == THEIRS
    assert "no attribute 'seeds'" in warnings_in(caplog)[0]


def test_the_line_at_start_up_says_what_was_served_and_why_not(registered, caplog):
    caplog.set_level(logging.INFO, "vllm")
    import_module(OPS).moe_sum(torch.ones(1, 2, 4), torch.empty(1, 4))
    worker = import_module("vllm.v1.worker.gpu_worker").Worker()
    worker.model_runner = SimpleNamespace(sampler=sampler_of("cpu", [{}], use_fp64_gumbel=True))
    assert [worker.compile_or_warm_up_model() for _ in range(2)] == [THEIRS] * 2
    (line,) = caplog.messages
    assert line.startswith("aiter_lite serves sum. Not served: gate (not called")
    assert "; sampler (use_fp64_gumbel is set); " in line


def test_a_traced_graph_has_our_operator_or_falls_back_without_a_break(registered, device):
    route = import_module(LLAMA4).Llama4MoE.custom_routing_function
    compiled = torch.compile(lambda x: route(x, x, 1, False), fullgraph=True, dynamic=True, backend="aot_eager")
    logits = randn(5, 16, dtype=torch.bfloat16, device=device)
    reference.check(logits, *compiled(logits), score="sigmoid")
    assert compiled(logits.double()) == THEIRS
    assert compiled(logits.to("meta")) == THEIRS
