"""Where patched routers call `gate`, and where they keep their own projection. The emulator stands in for a GPU."""

import platforms
import pytest
import torch
from cache_support import command
from fused_support import takes_its_module
from patch_support import (
    HIDDEN,
    ONE_OF_EACH_FORM,
    assert_same_outputs,
    make_model,
    record_launches,  # noqa: F401
    routers_of,
)
from support import randn
from torch.nn.utils import parametrize

from aiter_lite import BuildError, jit
from aiter_lite.backends import native
from aiter_lite.core import capability, dispatch
from aiter_lite.core.target import Target
from aiter_lite.integrations import transformers as integration
from aiter_lite.jit.cache import entry_name
from aiter_lite.ops.fused.declaration import GateKey

FP32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def inference_with_no_gate_known(monkeypatch):
    monkeypatch.setattr(integration, "_GATED_DEVICES", ("cuda", "cpu"))
    integration._loads_gate.cache_clear()
    with torch.no_grad():
        yield
    integration._loads_gate.cache_clear()


@pytest.fixture
def gpu(device, monkeypatch):
    if device.type == "cpu":
        platforms.ALL["clusters"].take_over(monkeypatch)
    return device


def coarse(tensor):
    """With so few bits, sums in float32 are exact in any order."""
    return (tensor * 64).round() / 64


def patched(family, device, dtype=BF16, **options):
    router = routers_of(make_model(family, **options))[0]
    for parameter in router.parameters():
        parameter.copy_(coarse(parameter))
    assert integration.patch(router) == 1
    return router.to(device, dtype)


def states(tokens, device, dtype=BF16):
    return coarse(randn(tokens, HIDDEN, seed=99)).to(device, dtype)


def operators(launches):
    return [launch.operator for launch in launches]


def check(router, hidden):
    assert_same_outputs(router(hidden), type(router).forward(router, hidden))


def check_both_sizes(router, device, dtype, launches):
    few, many = states(4, device, dtype), states(100, device, dtype)
    assert takes_its_module(lambda: check(router, few))
    assert not takes_its_module(lambda: check(router, many))
    assert [(operator, x.data_ptr()) for operator, x in launches] == [("gate", x.data_ptr()) for x in (few, many)]


@pytest.mark.sweep
@pytest.mark.parametrize("family", ONE_OF_EACH_FORM)
def test_few_tokens_take_the_gates_module_and_no_cast(family, gpu, launches):
    check_both_sizes(patched(family, gpu), gpu, BF16, launches)


@pytest.mark.slow
def test_a_float32_weight_beside_bfloat16_activations(gpu, launches):
    check_both_sizes(patched("deepseek_v3", gpu, FP32), gpu, BF16, launches)


def test_a_target_with_no_kernel_for_it_keeps_two_steps(launches):
    check(patched("mixtral", "cpu", FP32), states(4, "cpu", FP32))
    assert operators(launches) == ["route"]


class Quantised(torch.Tensor):
    """As such weights do, it has a product of its own."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return 2 * function(args[0], args[1].as_subclass(torch.Tensor))
        return super().__torch_function__(function, types, args, kwargs)


def quantise(router):
    router.weight = torch.nn.Parameter(router.weight.as_subclass(Quantised))


def parametrise(router):
    parametrize.register_parametrization(router, "weight", torch.nn.ReLU())


def offload(router):
    pytest.importorskip("accelerate").cpu_offload(router, execution_device=router.weight.device)


@pytest.mark.parametrize("change", [quantise, parametrise, offload])
def test_a_weight_that_is_not_plain_keeps_its_projection(change, gpu, launches):
    router, hidden = patched("mixtral", gpu), states(20, gpu)
    change(router)
    got = router(hidden)
    assert operators(launches) == ["route"]
    integration.unpatch(router)
    assert_same_outputs(got, router(hidden))


def test_autocast_keeps_its_projection(gpu, launches):
    with torch.autocast(gpu.type, BF16):
        check(patched("mixtral", gpu, FP32), states(4, gpu, FP32))
    assert operators(launches) == ["route"]


def test_dtypes_that_the_router_refuses_are_still_refused(gpu):
    with pytest.raises(RuntimeError, match="same dtype"):
        patched("mixtral", gpu, FP32)(states(4, gpu))


@pytest.mark.parametrize("is_built", [True, False])
def test_one_graph_serves_any_number_of_tokens(gpu, monkeypatch, is_built):
    router, graphs, load = patched("deepseek_v3", gpu), [], native.load

    def load_all_but_gates(shape, *more):
        if isinstance(shape, GateKey):
            raise BuildError("not prebuilt")
        return load(shape, *more)

    if not is_built:
        monkeypatch.setattr(native, "load", load_all_but_gates)
    torch.compiler.reset()
    compiled = torch.compile(router, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g.code) or g)
    for hidden in (states(4, gpu), states(100, gpu)):
        assert_same_outputs(compiled(hidden), type(router).forward(router, hidden))
    assert ["aiter_lite.gate" in code for code in graphs] == [is_built]


def test_a_frozen_folder_with_only_routes_module_still_serves(cache, device, monkeypatch, launches, caplog):
    arch = dispatch.target_for(device).arch
    assert command("prebuild --op route --dtype bf16 --num-experts 8 --topk 2 --renormalize --arch", arch).code == 0
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    if device.type == "cpu":  # the miss is a real one, of a GPU's module
        hopper, load, rows = Target("cuda", "sm_90"), native.load, capability.rows
        monkeypatch.setattr(capability, "rows", lambda key, on: rows(key, hopper if isinstance(key, GateKey) else on))
        monkeypatch.setattr(native, "load", lambda key, on: load(key, hopper if isinstance(key, GateKey) else on))
    router = patched("mixtral", device)
    for tokens in (4, 100):
        check(router, states(tokens, device))
    assert operators(launches) == ["route"] * 2
    assert caplog.text.count("--op gate --dtype bf16 --num-experts 8 --topk 2") == 1


def test_a_recording_on_a_cpu_holds_the_gate_that_a_gpu_will_call(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(integration, "_GATED_DEVICES", ("cuda",))
    monkeypatch.setattr(jit.cache, "_load", lambda spec: lambda *_: True)
    router = patched("mixtral", "cpu")
    monkeypatch.setenv("AITER_LITE_RECORD", str(file := tmp_path / "used.jsonl"))
    router(states(4, "cpu"))
    modules = command("explain --json --arch sm_90 --manifest", file).json["modules"]
    assert sum(module["name"].startswith("module_fused-gate") for module in modules) == 1


DEEPSEEK_V3 = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}


@pytest.mark.parametrize(
    ("name", "family", "options", "dtype"),
    [
        ("mixtral", "mixtral", {}, BF16),
        ("llama4-scout", "llama4", {"num_local_experts": 16}, BF16),
        ("deepseek-v3", "deepseek_v3", DEEPSEEK_V3, BF16),
        ("deepseek-v3", "deepseek_v3", DEEPSEEK_V3, FP32),  # as from_pretrained leaves the router
        ("kimi-k2", "deepseek_v3", DEEPSEEK_V3 | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1}, FP32),
    ],
)
def test_a_models_prebuild_has_what_its_patched_router_loads(cache, monkeypatch, name, family, options, dtype):
    called = set()
    monkeypatch.setattr(dispatch, "target_for", lambda *_: Target("cuda", "sm_90"))
    monkeypatch.setattr(jit, "load", lambda spec: called.add(entry_name(spec)) or (lambda *_: True))
    router = patched(family, "cpu", dtype, **options)
    monkeypatch.setattr(torch.Tensor, "scatter_", lambda x, *_: x)  # the ids are not written
    router(states(4, "cpu"))
    assert sum(name.startswith("module_fused-gate") for name in called) == 1
    assert called <= {module["name"] for module in command("explain --json --arch sm_90 --model", name).json["modules"]}
