"""The CPU backend."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from aiter_lite.core.target import CPU_MACHINES, Target
from aiter_lite.jit import host, threads


class Cpu:
    sources: ClassVar = {"cpu.cpp": "cpu"}
    intermediates: ClassVar[list[str]] = []

    def flags(self, arch: str) -> list[str]:
        return [*host.FLAGS, "-O2", f"-march={arch}", "-ffp-contract=fast", "-fno-strict-aliasing", *host.LINK_FLAGS]

    def compile(self, arch: str, output: Path) -> str:
        host.build(["cpu.cpp", *self.flags(arch)], output, CPU_MACHINES[arch])
        return host.version(CPU_MACHINES[arch])

    def require_compilers(self, target: Target) -> None:
        host.version(target.machine)

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: run(*arguments, threads.count())
