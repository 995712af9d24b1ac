"""The plugin against a small stand-in for vLLM. test_inside_vllm.py runs it in vLLM itself."""

import inspect
import logging
import pickle
import sys
import tomllib
from importlib import import_module
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, needs_gpu, output_of, randn, start_python

import aiter_lite
from aiter_lite.integrations import vllm as plugin
from aiter_lite.integrations import vllm_adapters
from aiter_lite.ops.routing import reference
from aiter_lite.ops.sampling.reference import Distribution

OPS, MASK = "vllm._custom_ops", "vllm.v1.sample.ops.topk_topp_sampler"
SAMPLER, LLAMA4 = "vllm.v1.worker.gpu.sample.sampler", "vllm.model_executor.models.llama4"
ROUTERS = "vllm.model_executor.layers.fused_moe.router"
THEIRS = "vLLM's own"
ROWS, VOCABULARY = 64, 300


def source_of(path, replacement):
    """A function or method with the replacement's signature, which only says that it ran."""
    parameters = inspect.signature(replacement).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    owner, _, name = path.rpartition(".")
    function = f"def {name}{signature}: return {THEIRS!r}\n"
    static = "" if "self" in signature.parameters else "    @staticmethod\n"
    return f"class {owner}:\n{static}    {function}" if owner else function


def loaded():
    return {name for name in sys.modules if name.split(".")[0] == "vllm"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Installs the stand-in, with the switch on. Returns a function that writes one of its modules."""

    def write(module, source):
        file = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        for folder in file.relative_to(tmp_path).parents[:-1]:
            (tmp_path / folder / "__init__.py").touch()
        file.write_text(source)
        return file

    for module, replacements in plugin._REPLACEMENTS.items():
        write(module, "".join(source_of(*each) for each in replacements.items()))
    write("vllm.envs", "environment_variables = {}")
    write("vllm.user", f"from {MASK} import apply_top_k_top_p")

    real = {name: sys.modules.pop(name) for name in loaded()}
    finders = [each for each in sys.meta_path if not type(each).__module__.startswith("aiter_lite")]
    monkeypatch.setattr(sys, "meta_path", finders)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setattr(vllm_adapters, "_warm", set())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AITER_LITE_VLLM", "1")
    plugin._install.cache_clear()
    yield write
    plugin._install.cache_clear()
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(real)


@pytest.fixture
def registered(write):
    plugin.register()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def masks(apply_top_k_top_p):
    logits = torch.tensor([[1.0, 3.0, 2.0]])
    return apply_top_k_top_p(logits, torch.tensor([1]), None) is logits and logits.isfinite().sum() == 1


def test_the_entry_point_names_register():
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    assert [EntryPoint(name, value, "").load() for name, value in group.items()] == [plugin.register]


@pytest.mark.parametrize("switch", [None, "", "0", "false", "OFF"])
def test_nothing_changes_while_the_switch_is_off(write, monkeypatch, switch):
    monkeypatch.delenv("AITER_LITE_VLLM")
    if switch is not None:
        monkeypatch.setenv("AITER_LITE_VLLM", switch)
    finders = list(sys.meta_path)
    plugin.register()
    assert (loaded(), sys.meta_path) == (set(), finders)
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


def test_the_first_call_is_logged(registered, caplog):
    caplog.set_level(logging.INFO, "vllm")
    assert all(masks(import_module(MASK).apply_top_k_top_p) for _ in range(2))
    assert caplog.messages == [f"aiter_lite serves {MASK}.apply_top_k_top_p"]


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


@pytest.mark.parametrize(
    "parameters",
    [
        "input, output, topk_ids=None, expert_map=None, scale=1.0",
        "output, input, topk_ids=None, expert_map=None",
        "input, output, topk_ids=None, expert_map=0",
        "*args, **kwargs",
    ],
)
def test_an_unknown_signature_leaves_that_operator_in_place(write, caplog, parameters):
    known = source_of("topk_softmax", aiter_lite.compat.vllm.topk_softmax)
    write(OPS, f"{known}def moe_sum({parameters}): return {THEIRS!r}")
    plugin.register()
    ops = import_module(OPS)
    assert ops.moe_sum(torch.ones(1, 2, 4), torch.empty(1, 4)) == THEIRS
    assert hasattr(ops.topk_softmax, "__wrapped__")
    expected = "it expects (input, output, topk_ids=None, expert_map=None)"
    assert f"aiter_lite leaves {OPS}.moe_sum in place: {expected}, and found ({parameters})" in warnings_in(caplog)


def test_a_missing_module_or_class_is_warned_of(write, caplog):
    write(MASK, "").unlink()
    write(LLAMA4, "")
    plugin.register()
    import_module(LLAMA4)
    module, method = warnings_in(caplog)
    assert module.endswith(f"apply_top_k_top_p: vLLM has no {MASK}")
    assert "Llama4MoE.custom_routing_function in place" in method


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


def sampler_of(device, seeded=False, greedy=False, **fields):
    """Row r belongs to request ROWS - 1 - r. With `greedy`, the odd requests are."""
    temperature = torch.tensor([0.5, 0.0 if greedy else 2.0], device=device).repeat(ROWS // 2)
    states = SimpleNamespace(
        temperature=SimpleNamespace(gpu=temperature),
        seeds=SimpleNamespace(gpu=(torch.arange(ROWS, device=device) - ROWS // 2) * 2**57),
        any_explicit_seed=lambda _: seeded,
        any_greedy=lambda _: greedy,
    )
    sampler = import_module(SAMPLER).Sampler()
    defaults = {"use_fp64_gumbel": False, "return_sampling_mask": False, "logprobs_mode": "raw_logprobs"}
    vars(sampler).update(defaults | fields, sampling_states=states)
    return sampler


def draw(sampler, logits, position=0, fused=True):
    def each_row(value, dtype):
        return torch.full((ROWS,), value, dtype=dtype, device=logits.device)

    requests = torch.arange(ROWS, dtype=torch.int32, device=logits.device).flip(0)
    filters = (each_row(20, torch.int32), each_row(0.9, torch.float32))
    return sampler._sample_random(logits, requests, None, each_row(position, torch.int64), *filters, False, fused)


def test_tokens_follow_the_requests_seeds_and_positions(registered, device):
    logits = randn(ROWS, VOCABULARY, device=device)
    sampler, passed = sampler_of(device, greedy=True), logits.clone()
    tokens, returned = draw(sampler, passed)
    assert (tokens.dtype, tokens.shape, returned is passed) == (torch.int64, (ROWS,), True)
    assert torch.equal(passed, logits)
    assert torch.equal(tokens[::2], logits.argmax(1)[::2])
    expected = Distribution(logits, top_k=20, top_p=0.9)
    assert ((expected.tokens == tokens[:, None]).int().argmax(1, keepdim=True) < expected.most).all()
    assert torch.equal(draw(sampler, logits)[0], tokens)
    assert (draw(sampler, logits, position=1)[0] != tokens).sum() > ROWS // 4


@pytest.mark.parametrize(
    "fields",
    [{"logprobs_mode": "processed_logprobs"}, {"logprobs_mode": "processed_logits"}, {"return_sampling_mask": True}],
)
def test_the_logits_are_masked_in_place_when_vllm_reads_them(registered, device, fields):
    logits = randn(ROWS, VOCABULARY, device=device)
    passed = logits.clone()
    tokens, returned = draw(sampler_of(device, **fields), passed)
    assert returned is passed
    Distribution(logits, top_k=20, top_p=0.9).check_mask(returned)
    assert torch.equal(tokens, draw(sampler_of(device), logits)[0])


@pytest.mark.parametrize("fields", [{"seeded": True}, {"use_fp64_gumbel": True}])
def test_seeded_and_float64_draws_stay_with_vllm(registered, caplog, fields):
    assert draw(sampler_of("cpu", **fields), randn(ROWS, VOCABULARY)) == THEIRS
    assert warnings_in(caplog) == []


def test_a_batch_without_filters_stays_with_vllm(registered, caplog):
    rows = torch.arange(ROWS)
    assert sampler_of("cpu")._sample_random(randn(ROWS, 8), rows, None, rows, None, None, False, True) == THEIRS
    assert warnings_in(caplog) == []


def test_the_warm_up_still_reaches_vllms_draw(registered):
    sampler, logits = sampler_of("cpu"), randn(ROWS, VOCABULARY)
    assert [draw(sampler, logits, fused=False) == THEIRS for _ in range(2)] == [True, False]


def test_a_sampler_with_other_fields_stays_with_vllm(registered, caplog):
    sampler = sampler_of("cpu")
    del sampler.sampling_states.seeds
    assert draw(sampler, randn(ROWS, VOCABULARY)) == THEIRS
    assert "no attribute 'seeds'" in warnings_in(caplog)[0]


def test_a_traced_graph_has_our_operator_or_falls_back_without_a_break(registered, device):
    route = import_module(LLAMA4).Llama4MoE.custom_routing_function
    compiled = torch.compile(lambda x: route(x, x, 1, False), fullgraph=True, dynamic=True, backend="aot_eager")
    logits = randn(5, 16, dtype=torch.bfloat16, device=device)
    reference.check(logits, *compiled(logits), score="sigmoid")
    assert compiled(logits.double()) == THEIRS
    assert compiled(logits.to("meta")) == THEIRS


@needs_gpu
def test_routing_and_sampling_replay_in_a_cuda_graph(registered):
    route = import_module(LLAMA4).Llama4MoE.custom_routing_function
    sampler = sampler_of("cuda", greedy=True)
    scores, logits = randn(5, 16, dtype=torch.bfloat16, device="cuda"), randn(ROWS, VOCABULARY, device="cuda")
    draw(sampler, logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        routed, (tokens, _) = route(scores, scores, 1, False), draw(sampler, logits)
    scores.neg_()
    logits.neg_()
    graph.replay()
    reference.check(scores, *routed, score="sigmoid")
    assert torch.equal(tokens, draw(sampler, logits)[0])
