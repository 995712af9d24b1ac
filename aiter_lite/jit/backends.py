"""How each backend turns rendered sources into a shared object."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Protocol

from aiter_lite.core.target import Target
from aiter_lite.jit.cpu import Cpu
from aiter_lite.jit.cuda import Cuda
from aiter_lite.jit.hip import Hip


class Backend(Protocol):
    sources: ClassVar[dict[str, str]]  # file name -> template
    intermediates: ClassVar[list[str]]  # the other files that a killed build may leave

    def flags(self, arch: str) -> list[str]:
        """All that shapes the binary besides the sources. It is part of the cache key, so it holds no path."""

    def compile(self, arch: str, output: Path) -> str:
        """Builds `output` from the sources beside it, and returns the compilers' versions."""

    def require_compilers(self, target: Target) -> None:
        """Raises the BuildError that every build for the target would, if one of its compilers is missing."""

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        """Adds the arguments that every module of this backend takes."""


BACKENDS: dict[str, Backend] = {"cpu": Cpu(), "cuda": Cuda(), "hip": Hip()}
