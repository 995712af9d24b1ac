"""Which calls get Triton, and what its own limits add to the contract. `--platform=triton` runs all of that."""

import ast
import json
import sys
import types
import warnings

import pytest
import torch
from cache_support import command
from platforms import backends
from support import ROOT, checked, hard_logits, output_of, randn, refuses, start_python
from vocab_support import (
    FILTERS,
    ORDERS,
    assert_identical,
    checked_mask,
    checked_probs,
    checked_sample,
    checked_topk,
    checked_verify,
    hard_rows,
    map_tensors,
    random_edits,
)

import aiter_lite
from aiter_lite import BuildError
from aiter_lite.backends import triton
from aiter_lite.core import capability, dispatch, models, settings
from aiter_lite.ops.routing import reference
from aiter_lite.ops.routing.declaration import RouteKey, key_of
from aiter_lite.ops.sampling.declaration import LogprobKey, TopkKey

PLATFORM = backends.ON_GPU[1] if torch.cuda.device_count() else backends.INTERPRETED
NPU, LOGITS = torch.device("xpu"), randn(2, 16)  # torch knows that name without a plugin
QWEN3 = "--op topk_softmax --dtype bf16 --num-experts 128 --topk 8 --renormalize"


@pytest.fixture
def launches(monkeypatch):
    """Triton serves `here`, with Ascend's tiles. Lists the name and the programs of each launch."""
    PLATFORM.take_over(monkeypatch)
    launch, seen = triton.launch, []

    def watched(kernel, programs, *arguments, **constants):
        seen.append((kernel.__name__, programs))
        launch(kernel, programs, *arguments, **constants)

    monkeypatch.setattr(triton, "launch", watched)
    return seen


@pytest.fixture
def here(launches):
    return torch.device(PLATFORM.device)


@pytest.fixture
def fresh(monkeypatch):
    """Nothing is loaded, and nothing has been warned of."""
    monkeypatch.setattr(dispatch, "loaded", {})
    dispatch._warn_once.cache_clear()


@pytest.fixture
def vendors_triton(monkeypatch, fresh):
    """A Triton whose driver is for NPU's kind of device."""
    driver = types.SimpleNamespace(get_current_target=lambda: types.SimpleNamespace(backend=NPU.type))
    monkeypatch.setattr(pytest.importorskip("triton").runtime, "driver", types.SimpleNamespace(active=driver))
    monkeypatch.setattr(triton, "_is_interpreted", lambda: False)
    monkeypatch.setattr(triton, "load", lambda key, row: lambda *_: row.kernel)
    return driver


@pytest.mark.sweep
@pytest.mark.parametrize("model", models.table().values(), ids=models.table())
def test_each_models_router(here, launches, model):
    options = {name: getattr(model, name) for name in ("score", "renormalize", "scale", "num_groups", "topk_groups")}
    bias = randn(model.num_experts, device=here) / 8 if model.bias else None
    checked(hard_logits(model.num_experts, model.dtype, here), model.k, bias=bias, **options)
    assert [name for name, _ in launches] == ["route_tile"]


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("number", [0, 3, 7, 9, 13], ids=lambda number: str(FILTERS[number]))
def test_sample_on_hard_rows(here, number, part):
    """The contract's own tests have too many rows for the interpreter. A list this long takes several tiles."""
    logits = hard_rows(1100, torch.bfloat16 if part == number % 4 else torch.float32, here)[part::4]
    checked_sample(logits, order=ORDERS[part % 3], raw_logprobs=part == 0, temperature=0.7, **FILTERS[number])


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(4))
def test_topk_and_the_masks_on_hard_rows(here, part):
    logits = hard_rows(700, torch.float16 if part % 2 else torch.float32, here)[part::4]
    checked_topk(logits, [1, 9, 30, 64][part], largest=part != 1)
    (checked_probs if part == 2 else checked_mask)(logits, **FILTERS[[2, 9, 4, 12][part]])


@pytest.mark.parametrize("check", [checked_mask, checked_probs])
def test_a_row_with_no_filter_keeps_all_but_nan_and_minus_infinity(here, check):
    logits = randn(5, 40, device=here)
    logits[:, -3:] = torch.tensor([torch.nan, -torch.inf, torch.finfo(torch.float32).min])
    logits[3], logits[4, 1] = -torch.inf, torch.inf
    check(logits, top_k=torch.tensor([0, 3], device=here), slots=torch.tensor([0, 1, 7, 0, 0], device=here))


def test_edits_and_drafts_draw_with_the_same_kernel(here, launches):
    logits, edits = randn(1, 2, 300, device=here), random_edits(1, 300, here)
    del edits["bitmask"]
    token, _ = checked_sample(logits[:, 0], top_p=0.9, **edits)
    tokens, counts = checked_verify(logits, token[:, None], top_p=0.9, **edits)
    assert (tokens[0, 0], counts[0]) == (token[0], 2)
    assert [name for name, _ in launches].count("filter_rows") == 2


def test_a_batch_past_the_limit_of_programs_takes_several_launches(here, launches, monkeypatch):
    def results():
        outputs = *checked(logits[:, :16].repeat(300, 1), 2), *checked_topk(logits, 3), checked_mask(logits, top_k=2)
        return *outputs, *checked_sample(logits, top_k=2, raw_logprobs=True)

    logits = randn(3, 40, device=here)
    monkeypatch.setattr(triton, "tiling_of", lambda _: triton.NPU_TILING._replace(routed=2**13))
    expected = results()
    launches.clear()
    for module in ("routing.triton", "sampling.triton", "sampling.triton_launches"):
        monkeypatch.setattr(f"aiter_lite.ops.{module}.MAX_PROGRAMS", 2)
    assert_identical(results(), expected)
    assert max(programs for _, programs in launches) == 2


def test_a_failure_after_rows_are_masked_in_place_is_not_one_to_fall_back_from(here, launches, monkeypatch):
    def refuse_the_second_row(kernel, *arguments, **constants):
        if ("write_kept", 1) in launches:
            raise BuildError("ub overflow")
        launch(kernel, *arguments, **constants)

    launch, logits = triton.launch, randn(2, 40, device=here)
    monkeypatch.setattr(triton, "launch", refuse_the_second_row)
    monkeypatch.setattr("aiter_lite.ops.sampling.triton_launches.MAX_PROGRAMS", 1)
    with refuses(RuntimeError, "Only the first 1 rows are written. ub overflow") as raised:
        aiter_lite.mask_logits(logits, top_p=0.7, out=logits)
    assert not isinstance(raised.value, BuildError)


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({"temperature": 0.5, "top_k": 40}, ["draw_by_index"]),
        ({"top_p": 1 - 2**-24}, ["draw_from_lists"]),
        ({"top_p": 1 - 1e-9, "min_p": 1e-50}, ["draw_by_index"]),
        ({"temperature": 1e-50}, ["draw_from_lists"]),
        ({"temperature": 1e-40}, ["draw_from_lists", "draw_by_index"]),
        ({"min_p": 1e-40}, ["draw_from_lists", "draw_by_index"]),
        ({"top_k": torch.tensor([0, 3, 40]), "slots": torch.tensor([0, 1, 7])}, ["draw_from_lists", "draw_by_index"]),
        ({"slots": torch.tensor([0, -1, 7])}, ["draw_by_index"]),
    ],
    ids=str,
)
def test_a_draw_launches_what_its_rows_may_need(here, launches, options, kernels):
    checked_sample(randn(3, 40, device=here), **map_tensors(lambda each: each.to(here), options))
    assert [name for name, _ in launches if name.startswith("draw")] == kernels


def test_what_the_table_leaves_out_gets_the_portable_form(here, launches):
    checked(randn(2, 1025, device=here), 3)
    checked(randn(2, 73, device=here), 3, num_shared_experts=65)
    checked_topk(randn(1, 5000, device=here), 2049)
    assert aiter_lite.token_logprobs(LOGITS.to(here), torch.tensor([0, 1], device=here))[2].min() >= 1
    assert launches == []


def test_each_model_has_a_row():
    assert all(capability.triton_row(key_of(model)) for model in models.table().values())


def test_the_kernels_use_nothing_that_ascend_lacks():
    files = list(ROOT.glob("aiter_lite/**/triton_*.py"))
    nodes = [
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Attribute)
    ]
    used = {node.attr for node in nodes if ast.unparse(node.value) == "tl"}
    assert {"load", "cumsum"} <= used
    assert not [name for name in used if name.startswith(("sort", "topk", "uint", "atomic", "float64", "rand"))]


def test_triton_is_imported_only_for_a_call_that_gets_it():
    script = """
import os, sys, torch, aiter_lite
aiter_lite.topk(torch.ones(9), 2)
os.environ["AITER_LITE_BACKEND"] = "torch"
aiter_lite.topk(torch.ones(9).half(), 2)
assert "triton" not in sys.modules
os.environ["AITER_LITE_BACKEND"] = "triton"
try:
    aiter_lite.route(torch.ones(9), 2)
except aiter_lite.BuildError as error:
    print(error)
"""
    said = output_of(start_python("-c", script, TRITON_INTERPRET=None))
    assert said == "AITER_LITE_BACKEND=triton cannot serve cpu tensors: on a CPU Triton needs TRITON_INTERPRET=1.\n"


@pytest.mark.parametrize(
    ("text", "meant"), [(" Triton\r", "triton"), ('"TORCH"', "torch"), ("auto", None), ("off", None), ("", None)]
)
def test_the_variable_as_users_type_it(monkeypatch, text, meant):
    monkeypatch.setenv("AITER_LITE_BACKEND", text)
    assert settings.forced_backend() == meant


@pytest.mark.parametrize("text", ["1", "cuda", "tritn", "triton,torch"])
def test_any_other_value_is_refused(monkeypatch, fresh, text):
    monkeypatch.setenv("AITER_LITE_BACKEND", text)
    with refuses(BuildError, f"AITER_LITE_BACKEND must be triton, torch or auto, got {text!r}"):
        aiter_lite.topk(LOGITS, 2)
    assert "advice     AITER_LITE_BACKEND must be" in command("info").out


def test_forced_without_triton_is_refused(monkeypatch, fresh):
    monkeypatch.setenv("AITER_LITE_BACKEND", "triton")
    monkeypatch.setitem(sys.modules, "triton", None)
    with refuses(BuildError, "cannot serve cpu tensors: Triton is not usable (ModuleNotFoundError"):
        aiter_lite.topk(LOGITS, 2)


def test_it_is_the_default_on_its_own_kind_of_device_and_warns_of_what_it_lacks(vendors_triton):
    with warnings.catch_warnings(action="error"):
        assert dispatch.load(TopkKey(torch.float32), NPU, "x")() == "list_best"
        assert dispatch.load(RouteKey(torch.float32, 8, 2), NPU, "x")() == "route_tile"
        assert dispatch.backend_for(torch.device("cpu")) == "native"
    with pytest.warns(RuntimeWarning, match="no Triton kernel for this token_logprobs"):
        dispatch.load(LogprobKey(torch.float32), NPU, "x")
    with pytest.warns(RuntimeWarning, match="no kernels for mps devices.*: this Triton is for xpu devices"):
        assert dispatch.backend_for(torch.device("mps")) == "torch"


def test_frozen_it_gives_way_to_torch_with_a_warning_or_if_forced_is_refused(vendors_triton, monkeypatch):
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    with pytest.warns(RuntimeWarning, match="in plain torch, which is slower: AITER_LITE_NO_JIT forbids"):
        assert dispatch.backend_for(NPU) == "torch"
    monkeypatch.setenv("AITER_LITE_BACKEND", "triton")
    with refuses(BuildError, "cannot serve cpu tensors: AITER_LITE_NO_JIT forbids compiling"):
        aiter_lite.topk(LOGITS, 2)
    done = command(f"explain {QWEN3}")
    assert (done.code, "every call would be refused" in done.err) == (2, True)
    assert "every call will fail: AITER_LITE_NO_JIT" in command("info").out


def test_a_recording_holds_the_call_and_warns_that_it_cannot_spare_triton_compiling(
    vendors_triton, monkeypatch, tmp_path
):
    monkeypatch.setenv("AITER_LITE_RECORD", str(tmp_path / "used.jsonl"))
    with pytest.warns(RuntimeWarning, match="Triton compiles its own on first use"):
        dispatch.load(TopkKey(torch.float16), NPU, "x")
    assert json.loads((tmp_path / "used.jsonl").read_text()).items() >= {"op": "topk", "dtype": "fp16"}.items()


def test_a_kernel_that_the_compiler_refuses_gets_torch_with_a_warning_unless_forced(monkeypatch, fresh):
    class Refused:
        __name__, launches = "route_tile", 0

        def __getitem__(self, grid):
            self.launches += 1
            raise RuntimeError("ub overflow")

    pytest.importorskip("triton")
    monkeypatch.setattr("aiter_lite.ops.routing.triton.route_tile", kernel := Refused())
    monkeypatch.setattr(triton, "obstacle", lambda _: None)
    monkeypatch.setattr(triton, "_is_interpreted", lambda: True)
    monkeypatch.setattr(dispatch, "target_for", lambda *_: None)
    with pytest.warns(
        RuntimeWarning, match="this route in plain torch from now on.*route_tile: RuntimeError: ub overflow"
    ):
        reference.check(LOGITS, *aiter_lite.route(LOGITS, 2))
    reference.check(LOGITS, *aiter_lite.route(LOGITS, 2))
    assert kernel.launches == 1
    done = command("check --op topk_softmax --device cpu")
    assert (done.code, "Triton cannot build or launch route_tile" in done.out) == (1, True)
    monkeypatch.setenv("AITER_LITE_BACKEND", "triton")
    with refuses(BuildError, "Triton cannot build or launch route_tile"):
        aiter_lite.route(LOGITS, 3)


def test_explain_says_which_form_each_call_gets(monkeypatch):
    def forms(words):
        return {
            each["options"]["op"]: each["implementation"] for each in command(f"explain --json {words}").json["forms"]
        }

    pytest.importorskip("triton")
    monkeypatch.setenv("AITER_LITE_BACKEND", "triton")
    assert forms("--op sample,token_logprobs --dtype bf16") == {"sample": "triton", "token_logprobs": "torch"}
    assert forms("--op route_and_align --dtype bf16 --num-experts 8 --topk 2") == {
        "route": "triton",
        "moe_align": "torch",
    }
    assert forms("--op route --dtype bf16 --num-experts 2048 --topk 2") == {"route": "torch"}
    text = command("explain --op topk --dtype bf16").out
    assert "triton: list_best (configs/capabilities/sampling.toml, row " in text
    assert "torch: the portable form, if top_k is above 2048" in text
    assert command(f"explain --source {QWEN3}").code == 2
    monkeypatch.setenv("AITER_LITE_BACKEND", "torch")
    assert forms(QWEN3) == {"route": "torch"}


def test_the_commands_on_a_machine_with_such_a_device(vendors_triton, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: NPU)
    assert "triton: route_tile" in command(f"explain {QWEN3}").out
    assert "module_topk" in command(f"explain {QWEN3} --arch sm_90").out
    assert "No module serves xpu tensors" in command(f"prebuild --check {QWEN3}").err


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", ["prebuild", "prebuild --check", "tune"])
def test_native_modules_are_not_built_for_a_forced_backend(monkeypatch, cache, backend, name):
    monkeypatch.setenv("AITER_LITE_BACKEND", backend)
    done = command(f"{name} {QWEN3}")
    assert (done.code, cache.exists()) == (2, False)
    assert f"with AITER_LITE_BACKEND={backend} no call loads a native module" in done.err
    assert f"backend    {backend} (AITER_LITE_BACKEND)" in command("info").out


def test_bench_times_it_beside_the_torch_form_and_builds_no_module(here, launches, cache, monkeypatch):
    monkeypatch.setattr("aiter_lite.harness.timing.device_us", lambda call, inputs: len([call(inputs[0]), *launches]))
    monkeypatch.setattr("aiter_lite.harness.timing.HOST_CALLS", 1)
    run = command(f"bench --model mixtral --num-tokens 2 --json --device {here}").json
    ((times, mismatch),) = [(each["device_us"], each["mismatch"]) for each in run["results"]]
    assert run["backend"].startswith("Triton 3.")
    assert times["torch_form"] == times["aiter_lite"] == 3  # the check's launch and one more, and none for the former
    assert (mismatch, cache.exists()) == (None, False)
