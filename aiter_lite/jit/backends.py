"""How each backend turns rendered sources into a shared object."""

import shlex
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Protocol

import torch

from aiter_lite import settings
from aiter_lite.errors import BuildError
from aiter_lite.jit import ffi

# Hidden visibility keeps two loaded modules' templates apart. CXX may bring -ffast-math, which loses NaNs.
_HOST_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-fast-math"]
# The process has the C and C++ runtimes already. Linking them would tie a module to the builder's glibc version.
_LINK_FLAGS = ["-shared", "-s", "-nostdlib", "-lgcc"]


class Backend(Protocol):
    sources: ClassVar[dict[str, str]]  # file name -> template

    def flags(self, arch: str) -> list[str]:
        """All that shapes the binary besides the sources. It is part of the cache key, so it holds no path."""

    def compile(self, arch: str, output: Path) -> str:
        """Builds `output` from the sources beside it, and returns the compilers' versions."""

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        """Adds the arguments that every module of this backend takes."""


class Cpu:
    sources: ClassVar = {"cpu.cpp": "cpu"}

    def flags(self, arch: str) -> list[str]:
        return [*_HOST_FLAGS, "-O2", f"-march={arch}", "-ffp-contract=fast", "-fno-strict-aliasing", *_LINK_FLAGS]

    def compile(self, arch: str, output: Path) -> str:
        return _compile_host(["cpu.cpp", *self.flags(arch)], output)

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: run(*arguments, torch.get_num_threads())


class Cuda:
    sources: ClassVar = {"device.cu": "device", "launcher.cpp": "launcher"}
    _launcher_flags: ClassVar = [*_HOST_FLAGS, "-O1"]

    def _device_flags(self, arch: str) -> list[str]:
        # Where the compiler fused multiply-adds would differ between kernels that must give the same bits.
        return [f"-arch={arch}", "-std=c++17", "-fmad=false"]

    def flags(self, arch: str) -> list[str]:
        return [*self._device_flags(arch), *self._launcher_flags, *_LINK_FLAGS]

    def compile(self, arch: str, output: Path) -> str:
        # The launcher embeds the cubin only when it is assembled, so the two compilers can run side by side.
        with ThreadPoolExecutor(1) as pool:
            host = pool.submit(
                _compile_host, [*self._launcher_flags, "-S", "launcher.cpp"], output.with_name("launcher.s")
            )
            device_version = self._compile_device(arch, output)
        host_version = host.result()
        _run([*settings.host_compiler(), "launcher.s", *_LINK_FLAGS, "-o", output.name], output.parent)
        return f"{device_version}; {host_version}"

    def _compile_device(self, arch: str, output: Path) -> str:
        nvrtc = _nvrtc()
        source, options = output.with_name("device.cu"), self._device_flags(arch)
        version = nvrtc_version()
        program = nvrtc.createProgram(source.read_text(encoding="utf-8"), source.name, [], [])
        try:
            nvrtc.compileProgram(program, options)
            # CuPy drops the binary's last byte, a zero, as if it ended a string.
            output.with_name("device.cubin").write_bytes(nvrtc.getCUBIN(program) + b"\0")
        except nvrtc.NVRTCError as error:
            raise BuildError(f"{version} failed with {shlex.join(options)}:\n{nvrtc.getProgramLog(program)}") from error
        finally:
            nvrtc.destroyProgram(program)
        return version

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        return run


BACKENDS: dict[str, Backend] = {"cpu": Cpu(), "cuda": Cuda()}


def host_compiler_version() -> str:
    return _run([*settings.host_compiler(), "--version"], None).partition("\n")[0]


def nvrtc_version() -> str:
    return "NVRTC {}.{}".format(*_nvrtc().getVersion())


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


def _compile_host(arguments: list[str], output: Path) -> str:
    includes = [f"-I{folder}" for folder in ffi.include_folders()]
    _run([*settings.host_compiler(), *includes, *arguments, "-o", output.name], output.parent)
    return host_compiler_version()


def _run(command: list[str], folder: Path | None) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(
            f"Cannot run the C++ compiler `{command[0]}` ({error.strerror}). Install GCC 11 or later "
            "(apt install g++, or dnf install gcc-c++), or set CXX to such a compiler or to clang++."
        ) from error
    if done.returncode:
        raise BuildError(
            f"The compiler exited with {done.returncode}: {shlex.join(command)}\n{done.stdout}{done.stderr}"
        )
    return done.stdout
