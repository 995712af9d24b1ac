"""The NVIDIA backend. CuPy's binding of NVRTC compiles the kernels, so no CUDA toolkit is needed."""

import shlex
import zlib
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import torch

from aiter_lite.core.errors import BuildError
from aiter_lite.jit.gpu import Gpu


class Cuda(Gpu):
    sources: ClassVar = {"device.cu": "device", "launcher.cpp": "launcher"}
    intermediates: ClassVar = ["device.cubin", "device.cubin.z", "launcher.s"]

    def device_flags(self, arch: str) -> list[str]:
        # Where the compiler fused multiply-adds would differ between kernels that must give the same bits.
        return [f"-arch={arch}", "-std=c++17", "-fmad=false"]

    def require_device_compiler(self, arch: str) -> None:
        known_arch(arch)

    def compile_device(self, arch: str, folder: Path) -> str:
        nvrtc = _nvrtc()
        source, options = folder / "device.cu", self.device_flags(known_arch(arch))
        program = nvrtc.createProgram(source.read_text(encoding="utf-8"), source.name, [], [])
        try:
            nvrtc.compileProgram(program, options)
            # CuPy drops the binary's last byte, a zero, as if it ended a string.
            cubin = nvrtc.getCUBIN(program) + b"\0"
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise BuildError(f"{version()} failed with {shlex.join(options)}:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)
        (folder / "device.cubin").write_bytes(cubin)
        (folder / "device.cubin.z").write_bytes(len(cubin).to_bytes(8, "little") + zlib.compress(cubin))
        return version()


def version() -> str:
    return "NVRTC {}.{}".format(*_nvrtc().getVersion())


def known_arch(arch: str) -> str:
    """The arch itself, or else the newest of its family before it that NVRTC knows, whose binaries it runs too."""
    number, known = int(arch.removeprefix("sm_")), _nvrtc().getSupportedArchs()
    if family := [each for each in known if each // 10 == number // 10 and each <= number]:
        return f"sm_{max(family)}"
    raise BuildError(
        f"{version()} cannot compile for {arch}, only for {', '.join(f'sm_{each}' for each in known)}. "
        "Install one that can, or use prebuilt modules."
    )


def _nvrtc() -> ModuleType:
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()  # opens the library itself
    except (ImportError, RuntimeError) as error:
        major = (torch.version.cuda or "13").split(".")[0]
        raise BuildError(
            f"Compiling for CUDA needs CuPy and NVRTC ({error}). Install aiter-lite's `cuda{major}` extra, "
            f"or run: pip install cupy-cuda{major}x 'cuda-toolkit[nvrtc]=={major}.*'"
        ) from error
    module: ModuleType = nvrtc
    return module
