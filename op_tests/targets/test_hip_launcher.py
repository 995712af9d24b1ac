"""The real launcher against a stand-in HIP runtime with two devices. Each call is made on a new thread."""

import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch
from launcher_support import (
    CLANG,
    STAND_IN,
    both_sides_of_each_threshold,
    needs_clang,
    numbers_in,
    printed_by_calls,
    shared_library,
)

from aiter_lite.core import settings
from aiter_lite.core.target import Target
from aiter_lite.jit.hip import Hip
from aiter_lite.ops.experts.declaration import SumKey
from aiter_lite.ops.routing.declaration import RouteKey
from aiter_lite.ops.sampling.declaration import SampleKey

pytestmark = needs_clang
ROUTING, SUM = RouteKey(torch.float32, 128, 8, "softmax"), SumKey(torch.float32)
MACHINES = {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F, "gfx1100": 0x41, "gfx1201": 0x4E}  # EF_AMDGPU_MACH
BUNDLED = "libamdhip64-1a2b3c.so"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """As in a wheel, torch's library depends on a runtime beside it. There are other copies under the usual names."""
    folder = tmp_path_factory.mktemp("lib")
    runtime = shared_library(folder / BUNDLED, STAND_IN / "libamdhip64.cpp", f"-I{settings.KERNELS}")
    for name in ("libamdhip64.so", "libamdhip64.so.7"):
        shutil.copy(runtime, folder / name)
    linking = "-Wl,-soname,libc10_hip.so,-rpath,$ORIGIN,--no-as-needed"
    shared_library(folder / "libc10_hip.so", linking, f"-L{folder}", f"-l:{BUNDLED}")
    return folder


@pytest.fixture(scope="module")
def launch(libraries):
    def launch(*calls, module=SUM, arch="gfx942", opened="libc10_hip.so", **environment):
        environment = {"MACHINE": MACHINES[arch], "LD_LIBRARY_PATH": libraries} | environment
        return printed_by_calls(libraries / opened, module.spec(Target("hip", arch)), calls, **environment)

    return launch


def without_loads(lines):
    return [line for line in lines if not line.startswith("load:")]


def launches_in(lines):
    assert lines[-1] == "after: current=0 last_error=0"
    return [numbers_in(line) for line in without_loads(lines)[:-1]]


def test_a_call_runs_on_its_tensors_device_and_restores_the_threads(launch):
    calls = [{"device": device, "current": current} for device in (1, 0) for current in (None, 0, 1)]
    lines = without_loads(launch(*calls))
    for call, launched, after in zip(calls, lines[::2], lines[1::2], strict=True):
        assert launched.endswith(f"device={call['device']} stream={70 + call['device']}")
        assert after == f"after: current={call['current'] or 0} last_error=0"


def test_each_call_is_given_torchs_current_stream_of_its_first_tensors_device(monkeypatch):
    streams, calls, tensor = {0: 70, 1: 71}, [], SimpleNamespace(get_device=lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.get, raising=False)
    run = Hip().bind(lambda *arguments: calls.append(arguments))
    run(tensor, None, 4)
    streams[1] = 2**47
    run(tensor)
    assert calls == [(tensor, None, 4, 71), (tensor, 2**47)]


def test_racing_threads_load_a_module_once_for_each_device(launch):
    calls = [{"device": device, "tokens": tokens} for device in (0, 1) for tokens in (1, 10**5)] * 4
    lines = launch(calls, module=ROUTING)
    assert sorted(line.split()[1] for line in lines if line.startswith("load:")) == ["device=0", "device=1"]
    launches = [numbers_in(line) for line in lines if line.startswith("topk_")]
    assert sorted((each["device"], each["stream"], each["rows"]) for each in launches) == sorted(
        (call["device"], 70 + call["device"], call["tokens"]) for call in calls
    )


@pytest.mark.parametrize(
    ("function", "code"), [("hipModuleLoadData", 200), ("hipModuleGetFunction", 500), ("hipModuleLaunchKernel", 719)]
)
def test_a_failure_is_reported_and_leaves_nothing_behind(launch, function, code):
    lines = launch(*[{"device": 1, "current": 0}] * 2, FAIL_ONCE=function)
    error, after_error, launched, after = without_loads(lines)
    assert error == f"RuntimeError: {function} failed with HIP error {code}: the stand-in refused"
    assert after_error == after == "after: current=0 last_error=0"
    assert launched.endswith("device=1 stream=71")
    assert len(lines) == 5  # one load


def test_a_device_that_is_not_there(launch):
    assert launch({"device": 2, "current": 1}) == [
        "RuntimeError: hipSetDevice failed with HIP error 101: the stand-in refused",
        "after: current=1 last_error=0",
    ]


def test_a_module_for_another_arch(launch):
    error, _ = launch({"device": 0}, MACHINE=MACHINES["gfx90a"])
    assert error.startswith("RuntimeError: hipModuleLoadData failed with HIP error 209")


def test_tensors_on_two_gpus_and_no_rows_launch_nothing(launch):
    error, *rest = launch({"device": 0, "ids_device": 1}, {"device": 0, "tokens": 0}, module=ROUTING)
    assert error.startswith("ValueError: {ids.name} must be on the device of {logits.name}")
    assert rest == ["after: current=0 last_error=0"] * 2


@pytest.mark.parametrize(
    ("variable", "used"),
    [("OPEN_BEFORE", BUNDLED), ("OPEN_GLOBALLY_AFTER", BUNDLED), ("LD_PRELOAD", "libamdhip64.so.7")],
)
def test_of_two_runtimes_it_takes_the_one_that_torch_is_bound_to(launch, libraries, variable, used):
    load, launched, _ = launch({"device": 0}, **{variable: libraries / "libamdhip64.so.7"})
    assert (load, launched.startswith("moe_sum")) == (f"load: device=0 runtime={used}", True)


@pytest.mark.slow
def test_clang_can_be_the_hosts_compiler_too(launch, cache, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([CLANG, "--driver-mode=g++"]))
    (only,) = launches_in(launch({"device": 1, "tokens": 7}))
    assert (only["rows"], only["device"]) == (7, 1)


def test_it_loads_no_library_itself(launch):
    error, _ = launch({"device": 0}, opened=BUNDLED)
    assert error == "RuntimeError: libc10_hip.so not found in this process: AMD GPUs need a build of torch for ROCm"


@pytest.mark.parametrize(
    "arch", [arch if arch == "gfx942" else pytest.param(arch, marks=pytest.mark.slow) for arch in MACHINES]
)
def test_the_row_count_picks_the_tables_kernel(launch, arch):
    rows = ROUTING.spec(Target("hip", arch)).constants["variants"][1:]
    sides = both_sides_of_each_threshold(rows)
    assert len({row.lanes for _, row in sides}) > 1
    lines = without_loads(launch(*({"device": 0, "tokens": tokens} for tokens, _ in sides), module=ROUTING, arch=arch))
    for (tokens, row), line in zip(sides, lines[::2], strict=True):
        assert line.startswith(
            f"topk_{row.symbol} blocks={-(-tokens * row.lanes // row.threads)} threads={row.threads} "
        )


@pytest.mark.parametrize(
    ("module", "more", "input_bytes", "output_bytes"),
    [
        (ROUTING, {}, 128 * 4, 8 * 4),
        pytest.param(ROUTING.replace(k=65), {"k": 65}, 128 * 4, 65 * 4, marks=pytest.mark.slow),
        pytest.param(SampleKey(torch.float32), {"vocab": 3}, 3 * 4, 4, marks=pytest.mark.slow),
    ],
    ids=["teams", "general", "sample"],
)
def test_rows_past_2_to_the_32_threads_are_each_launched_once(launch, module, more, input_bytes, output_bytes):
    tokens, done = 2**31 + 5, 0
    for each in launches_in(launch({"device": 0, "tokens": tokens, **more}, module=module)):
        assert (each["first"], each["input"], each["output"]) == (done, done * input_bytes, done * output_bytes)
        done += each["rows"]
    assert done == tokens


@pytest.mark.parametrize(
    ("tokens", "columns"),
    [(2**22 + 3, 7168), (2**21 + 1, 2051), (3, 2**34 + 4), (1, 2**32 + 1)],
    ids=["many packed rows", "many odd rows", "long packed rows", "a long odd row"],
)
def test_sums_past_2_to_the_32_threads_cover_each_value_once(launch, tokens, columns):
    per_thread, done = 1 if columns % 4 else 4, 0
    for each in launches_in(launch({"device": 0, "tokens": tokens, "columns": columns})):
        row, column = divmod(done, columns)
        assert (each["input"], each["output"], each["ids"]) == ((row * 2 * columns + column) * 4, done * 4, row * 2 * 4)
        assert each["columns"] == columns or (each["rows"] == 1 and column + each["columns"] <= columns)
        assert each["columns"] % per_thread == 0
        teams = -(-each["columns"] // per_thread // 8)  # of 8 lanes, for each row
        assert each["blocks"] == -(-each["rows"] * teams * 8 // each["threads"])
        done += each["rows"] * each["columns"]
    assert done == tokens * columns


def test_a_large_prefill_is_one_launch(launch):
    (only,) = launches_in(launch({"device": 0, "tokens": 2**20, "columns": 8192}))
    assert (only["rows"], only["columns"]) == (2**20, 8192)
