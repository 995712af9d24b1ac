"""What the GPU backends share: a module is a launcher that embeds the device's binary."""

import abc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiter_lite.jit import host

_LAUNCHER_FLAGS = [*host.FLAGS, "-O1"]


class Gpu(abc.ABC):
    @abc.abstractmethod
    def device_flags(self, arch: str) -> list[str]: ...

    @abc.abstractmethod
    def compile_device(self, arch: str, folder: Path) -> str:
        """Builds the binary that the launcher embeds from the source in the folder. Returns the compiler's version."""

    def flags(self, arch: str) -> list[str]:
        return [*self.device_flags(arch), *_LAUNCHER_FLAGS, *host.LINK_FLAGS]

    def compile(self, arch: str, output: Path) -> str:
        # The launcher embeds the binary only when it is assembled, so the two compilers can run side by side.
        with ThreadPoolExecutor(1) as pool:
            launcher = pool.submit(host.build, [*_LAUNCHER_FLAGS, "-S", "launcher.cpp"], output.with_name("launcher.s"))
            device_version = self.compile_device(arch, output.parent)
        launcher.result()
        host.build(["launcher.s", *host.LINK_FLAGS], output)
        return f"{device_version}; {host.version()}"

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        return run
