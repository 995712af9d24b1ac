"""The AMD backend. Clang compiles the kernels, with no header or library of ROCm."""

import functools
import glob
import importlib.util
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import torch

from aiter_lite.core import settings
from aiter_lite.core.errors import BuildError
from aiter_lite.jit import host
from aiter_lite.jit.gpu import Gpu

_OPT = Path("/opt")
_ADVICE = (
    "Install ROCm's compiler (rocm-llvm, or the rocm-sdk-core wheel) or a recent clang with its lld "
    "(apt install clang-22 lld-22). HIP_CLANG_PATH can name the folder that holds `clang`."
)


class Hip(Gpu):
    sources: ClassVar = {"device.hip": "device", "launcher.cpp": "launcher"}
    intermediates: ClassVar = ["device.hsaco", "launcher.s"]

    def device_flags(self, arch: str) -> list[str]:
        return [
            *("-x", "hip", f"--offload-arch={arch}", "--cuda-device-only", "--no-gpu-bundle-output"),
            *("-nogpulib", "-nogpuinc", "-mcode-object-version=5"),
            *("-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"),
            # Inline everything, lambdas too: a call needs a stack, in scratch memory.
            *("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false"),
        ]

    def require_device_compiler(self, arch: str) -> None:
        find_clang(arch)

    def compile_device(self, arch: str, folder: Path) -> str:
        clang = find_clang(arch)
        host.run([clang, *self.device_flags(arch), "device.hip", "-o", "device.hsaco"], folder, _ADVICE)
        return _version(clang)

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        """Adds the stream of the first tensor's device. The one that tvm-ffi finds has been wrong under ROCm."""
        return lambda first, *rest: run(first, *rest, torch._C._cuda_getCurrentRawStream(first.get_device()))


def version(archs: list[str]) -> str:
    """The compilers that these archs get, and where they are."""
    return "; ".join(f"{_version(clang)} at {clang}" for clang in dict.fromkeys(map(find_clang, archs)))


def find_clang(arch: str) -> str:
    """The first clang that builds the device layer alone, and so knows the arch and the built-ins, and has a linker."""
    faults = []
    for clang in _candidates():
        try:
            _try_out(clang, arch)
        except BuildError as error:
            faults.append(f"\n  {clang}: {_fault(str(error), arch)}")
        else:
            return clang
    raise BuildError(f"Found no clang that compiles for {arch}. {_ADVICE}{''.join(faults)}")


@functools.cache  # a failure is not remembered, so a clang that was mended meanwhile is found
def _try_out(clang: str, arch: str) -> None:
    trial = [*Hip().device_flags(arch), "-I.", "-w", "common/hip_device.h", "-o", os.devnull]
    host.run([clang, *trial], settings.KERNELS, advice="")


def _candidates() -> list[str]:
    """ROCm's before the system's. The paths are absolute, since builds run in another folder."""
    if chosen := settings.path_in("HIP_CLANG_PATH"):
        return [str(chosen / "clang")]
    wheel = importlib.util.find_spec("_rocm_sdk_core")
    roots: list[str | Path] = [
        *filter(None, map(settings.path_in, ["ROCM_PATH", "ROCM_HOME"])),
        *((wheel and wheel.submodule_search_locations) or []),
        _OPT / "rocm",
        *_newest_first([_OPT], "rocm"),
    ]
    programs = [Path(root, llvm, "bin/clang") for root in roots for llvm in ("lib/llvm", "llvm")]
    programs += [Path("amdclang"), *_newest_first(list(map(Path, os.get_exec_path())), "clang"), Path("clang")]
    found: dict[Path, str] = {}
    for program in filter(None, map(shutil.which, programs)):
        found.setdefault(Path(program).resolve(), str(Path(program).absolute()))  # many are links to one file
    return list(found.values())


def _newest_first(folders: list[Path], stem: str) -> list[Path]:
    """Such as clang-22, or rocm-7.2.0."""
    # Unlike Path.glob, this passes over a folder that it may not read.
    paths = [folder / name for folder in folders for name in glob.glob(f"{stem}-[0-9]*", root_dir=folder)]  # noqa: PTH207
    return sorted(paths, key=lambda path: list(map(int, re.findall("[0-9]+", path.name))), reverse=True)


def _fault(log: str, arch: str) -> str:
    if re.search("invalid target ID|unsupported HIP gpu|undeclared identifier '__builtin_|unknown argument", log):
        return f"too old for {arch}"
    if "amdgcn-link command failed" in log:
        return "needs lld of the same version"
    return log.strip()


def _version(clang: str) -> str:
    return host.run([clang, "--version"], None, _ADVICE).partition("\n")[0]
