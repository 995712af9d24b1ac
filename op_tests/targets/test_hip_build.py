"""Knowing an AMD GPU, finding a clang for it, and the commands, on a faked ROCm build of torch."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cache_support import NO_CUPY, command, entries
from launcher_support import CLANG, needs_clang
from support import fork_python, output_of, refuses

from aiter_lite import BuildError, jit
from aiter_lite.backends import native
from aiter_lite.core import dispatch, registry
from aiter_lite.core.target import Target, is_supported, target_of
from aiter_lite.jit import hip
from aiter_lite.ops.experts.declaration import AlignKey, SumKey

pytestmark = pytest.mark.usefixtures("cache")
SUM, SUM_FLAGS = SumKey(torch.float32), "--op moe_sum --dtype fp32"
GPU = torch.device("cuda", 0)
# What clang 19 and 16 print, and clang 22 without lld.
UNKNOWN_ARCH = "clang: error: invalid target ID 'gfx950'; format is a processor name followed by"
UNKNOWN_BUILT_IN = "error: use of undeclared identifier '__builtin_amdgcn_exp2f'"
NO_LLD = "clang: error: amdgcn-link command failed with exit code 1 (use -v to see invocation)"


@pytest.fixture
def rocm(monkeypatch):
    """Torch for ROCm, with a GPU for each name in the list that this returns."""
    names = ["gfx942:sramecc+:xnack-"]
    for name, value in {"cuda": None, "hip": "7.2.26015", "rocm": "7.2.0"}.items():
        monkeypatch.setattr(torch.version, name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD card")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(gcnArchName=names[gpu.index]))
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", None)
    return names


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A machine with no clang, and a function that puts a fake one there."""
    for name in ("HIP_CLANG_PATH", "ROCM_PATH", "ROCM_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name) for name in ("absent", "bin", "usr/bin")))
    monkeypatch.setattr(hip, "_OPT", tmp_path / "opt")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])

    def install(place, error=None):
        (clang := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        clang.write_text(f'#!/bin/sh\necho "{error or "fake clang 1.0"}"\nexit {int(bool(error))}\n')
        clang.chmod(0o755)
        return str(clang)

    return install


@pytest.mark.parametrize(
    ("name", "arch", "wave_size"),
    [
        ("gfx90a:sramecc+:xnack-", "gfx90a", 64),
        ("gfx942:sramecc+:xnack+", "gfx942", 64),
        ("gfx950:sramecc+:xnack-", "gfx950", 64),
        ("gfx1100", "gfx1100", 32),
        ("gfx1201", "gfx1201", 32),
    ],
)
def test_a_gpus_arch_is_its_name_less_the_features(rocm, name, arch, wave_size):
    rocm.append(name)
    target = target_of(torch.device("cuda", 1))
    assert (target, target.wave_size, target.has_pdl, target.has_clusters) == (("hip", arch), wave_size, False, False)


def test_an_older_amd_gpu_is_refused(rocm):
    rocm[0] = "gfx906:sramecc+:xnack-"
    assert not is_supported(GPU)
    with pytest.raises(ValueError, match=r"logits must be on an AMD GPU of gfx90a, .*, got gfx906$"):
        target_of(GPU, "logits")


def test_the_order_in_which_clang_is_looked_for(install, tmp_path, monkeypatch):
    places = [
        *("rocm path; $(x)/lib/llvm/bin/clang", "rocm path; $(x)/llvm/bin/clang", "home/llvm/bin/clang"),
        "site/_rocm_sdk_core/lib/llvm/bin/clang",
        *("opt/rocm/llvm/bin/clang", "opt/rocm-10.0.0/lib/llvm/bin/clang", "opt/rocm-7.2.0/lib/llvm/bin/clang"),
        *("usr/bin/amdclang", "usr/bin/clang-22", "bin/clang-19", "usr/bin/clang-9", "bin/clang"),
    ]
    clangs = list(map(install, places))
    install("bin/clang-format-23")
    (tmp_path / "site/_rocm_sdk_core/__init__.py").write_text("raise ImportError")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm path; $(x)"))
    monkeypatch.setenv("ROCM_HOME", "home")
    monkeypatch.chdir(tmp_path)
    for clang in clangs:
        assert hip.find_clang("gfx942") == clang
        Path(clang).unlink()
    with pytest.raises(BuildError, match=r"Found no clang that compiles for gfx942\. .* clang-22 lld-22.*`clang`\.$"):
        hip.find_clang("gfx942")


def test_a_clang_that_will_not_do_is_passed_over_and_named(install, tmp_path):
    faults = {
        install("opt/rocm/llvm/bin/clang", UNKNOWN_ARCH): "too old for gfx950",
        install("bin/clang-22", NO_LLD): "needs lld of the same version",
        install("bin/clang-16", UNKNOWN_BUILT_IN): "too old for gfx950",
    }
    (tmp_path / "bin/clang").symlink_to("clang-16")
    with pytest.raises(BuildError) as error:
        hip.find_clang("gfx950")
    assert str(error.value).splitlines()[1:] == [f"  {clang}: {fault}" for clang, fault in faults.items()]
    assert install("bin/clang-20") == hip.find_clang("gfx950")


def test_hip_clang_path_is_the_only_place_if_it_is_set(install, tmp_path, monkeypatch):
    install("opt/rocm/llvm/bin/clang")
    monkeypatch.setenv("HIP_CLANG_PATH", "mine")
    monkeypatch.chdir(tmp_path)
    with refuses(BuildError, f"{tmp_path}/mine/clang` (No such file or directory)"):
        hip.find_clang("gfx942")
    install("mine/clang", "libLLVM.so: cannot open shared object file")
    with refuses(BuildError, "libLLVM.so: cannot open shared object file"):
        hip.find_clang("gfx942")
    assert install("mine/clang") == hip.find_clang("gfx942")


def test_a_clang_is_tried_once_for_each_arch(install, monkeypatch):
    clang, tried = install("bin/clang"), []
    monkeypatch.setattr(hip.host, "run", lambda words, *_, **__: tried.extend(filter(re.compile(".*gfx").match, words)))
    assert [hip.find_clang(arch) for arch in ("gfx942", "gfx950", "gfx942")] == [clang] * 3
    assert tried == ["--offload-arch=gfx942", "--offload-arch=gfx950"]


@needs_clang
def test_what_a_real_clang_says_of_an_unknown_arch_and_of_no_lld(install, tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_CLANG_PATH", str(Path(CLANG).resolve().parent))
    with refuses(BuildError, "clang: too old for gfx9999"):
        hip.find_clang("gfx9999")
    if not Path(CLANG).resolve().is_relative_to("/usr/lib"):
        pytest.skip("only a distribution's clang finds its libraries when it is copied")
    monkeypatch.setenv("HIP_CLANG_PATH", str(tmp_path))
    shutil.copy(CLANG, tmp_path / "clang")
    with refuses(BuildError, "clang: needs lld of the same version"):
        hip.find_clang("gfx942")


def test_prebuild_without_a_clang_says_what_to_install(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_CLANG_PATH", str(tmp_path))
    done = command(f"prebuild {SUM_FLAGS} --arch gfx942")
    assert (done.code, "apt install clang-22 lld-22" in done.err, entries(cache)) == (1, True, [])


@needs_clang
def test_a_frozen_miss_is_mended_by_its_command_and_loads_with_no_clang(rocm, cache, monkeypatch):
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    with refuses(BuildError, "module_align-moe_sum-float32-gfx942 is not prebuilt") as miss:
        dispatch.load(SUM, GPU, "input")
    flags = str(miss.value).rpartition("aiter-lite ")[2]
    assert flags == f"prebuild --arch gfx942 {SUM_FLAGS}"
    assert "1 built" in command(flags).out

    monkeypatch.setattr(hip, "_candidates", lambda: pytest.fail("looked for clang"))
    run = dispatch.load(SUM, GPU, "input")
    with refuses(RuntimeError, "this module was built for another input"):
        run(torch.ones(1, 2, 3), torch.ones(1, 3), None, None, 4)


@needs_clang
def test_prebuild_explain_list_and_clean(rocm, cache):
    rocm.append("gfx1201")
    assert [each["arch"] for each in command(f"prebuild --json {SUM_FLAGS}").json["modules"]] == ["gfx942", "gfx1201"]
    listed = command("list --json").json["modules"]
    assert sorted((each["arch"], each["status"]) for each in listed) == [("gfx1201", "ok"), ("gfx942", "ok")]

    (module,) = command(f"explain --json --source {SUM_FLAGS} --arch gfx942").json["modules"]
    (kernel,), folder = module["kernels"], Path(module["path"])
    assert (kernel["pdl"], kernel["cluster"]) == (None, None)
    assert f"\n{kernel['symbol']}(const experts::Summation" in module["sources"]["device.hip"]
    assert {"kernels/common/hip_device.h", "kernels/common/hip_launcher.h"} <= set(module["headers"])
    assert "clang version" in json.loads((folder / "manifest.json").read_text())["compilers"]

    (killed := folder.with_name(f".{folder.name}.{'0' * 32}")).mkdir()
    for name in ("device.hip", "device.hsaco", "launcher.cpp", "launcher.s"):
        (killed / name).touch()
    assert command("clean --stale --json").json["removed"] == [str(killed)]
    assert (len(command("clean --json").json["removed"]), entries(cache)) == (2, [])


@needs_clang
@pytest.mark.slow
def test_a_model_is_prebuilt_with_no_gpu_and_no_cupy(cache):
    words = "prebuild --model deepseek-v3 --arch gfx942 --json"
    script = f"{NO_CUPY}from aiter_lite import cli; sys.exit(cli.main({words.split()}))"
    assert json.loads(output_of(fork_python("-c", script)))["built"] == len(entries(cache)) > 3
    assert jit.build(AlignKey(256).spec(Target("hip", "gfx942"))).parent in entries(cache)


@needs_clang
@pytest.mark.slow
@pytest.mark.parametrize(("operator", "dtype"), [("gate", torch.bfloat16), ("route_and_align", torch.float32)])
def test_a_fused_module_builds_and_loads(rocm, operator, dtype):
    key, target = (
        registry.parse({"op": operator, "dtype": dtype, "num_experts": 8, "topk": 2}),
        dispatch.target_for(GPU),
    )
    assert key.max_rows(target)
    plain = {"tensor": torch.ones(8, 8), "float": 1.0, "int": 1, "bool": True}
    arguments = [None if each.optional else plain[each.kind] for each in key.operator.args.declared()]
    with refuses(RuntimeError, "this module was built for "):
        native.load(key, target)(*arguments)


def test_without_an_arch_gpus_with_no_kernels_are_skipped_unless_all_are_such(rocm, cache):
    rocm[:] = ["gfx1036", "gfx1100"]
    assert [each["arch"] for each in command(f"explain --json {SUM_FLAGS}").json["modules"]] == ["gfx1100"]
    rocm.pop()
    refused = command(f"prebuild {SUM_FLAGS}")
    assert (refused.code, "got gfx1036" in refused.err) == (2, True)


def test_info_on_rocm(rocm, install, monkeypatch):
    monkeypatch.setenv("CXX", install("c++"))
    (advice,) = command("info --json").json["advice"]
    assert advice.startswith("Found no clang that compiles for gfx942")
    assert "HIP        missing\n" in command("info").out

    clang = install("opt/rocm/llvm/bin/clang")
    facts, text = command("info --json").json, command("info").out
    assert facts["devices"][1] == {"device": "cuda:0", "name": "AMD card", "arch": "gfx942"}
    assert (facts["torch_rocm"], facts["hip_compiler"]) == ("7.2.0", f"fake clang 1.0 at {clang}")
    assert (facts["torch_cuda"], facts["nvrtc"], facts["advice"]) == (None, None, [])
    assert (", ROCm 7.2.0\n" in text, f"at {clang}\n" in text, "CUDA" in text) == (True, True, False)


def test_info_asks_for_no_clang_without_rocm(install, monkeypatch):
    monkeypatch.setenv("CXX", install("c++"))
    for name, value in {"cuda": "13.0", "hip": None, "rocm": None}.items():
        monkeypatch.setattr(torch.version, name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", None)
    facts = command("info --json").json
    (advice,) = facts["advice"]
    assert (facts["torch_rocm"], facts["hip_compiler"], "pip install cupy-cuda13x" in advice) == (None, None, True)
    assert "\nHIP " not in command("info").out
