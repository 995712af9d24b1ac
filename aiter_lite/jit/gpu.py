"""What the GPU backends share: a module is a launcher that embeds the device's binary."""

import abc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiter_lite.core.target import Target
from aiter_lite.jit import host

_LAUNCHER_FLAGS = [*host.FLAGS, "-Os"]
# RELRO pads each file to a page, to guard a few pointers beside a table of them that stays writable.
# A segment of its own for 10 KB of code would pad it to two more.
_LINK_FLAGS = [*host.LINK_FLAGS, "-Wl,-z,norelro,-z,noseparate-code"]


class Gpu(abc.ABC):
    @abc.abstractmethod
    def device_flags(self, arch: str) -> list[str]: ...

    @abc.abstractmethod
    def compile_device(self, arch: str, folder: Path) -> str:
        """Builds the binary that the launcher embeds from the source in the folder. Returns the compiler's version."""

    @abc.abstractmethod
    def require_device_compiler(self, arch: str) -> None: ...

    def require_compilers(self, target: Target) -> None:
        host.version()
        self.require_device_compiler(target.arch)

    def flags(self, arch: str) -> list[str]:
        return [*self.device_flags(arch), *_LAUNCHER_FLAGS, *_LINK_FLAGS]

    def compile(self, arch: str, output: Path) -> str:
        # The launcher embeds the binary only when it is assembled, so the two compilers can run side by side.
        # Clang's own assembler would read the binary even under -S.
        host_version = host.version()
        to_assembly = ["-S", "-fno-integrated-as"] if "clang" in host_version else ["-S"]
        with ThreadPoolExecutor(1) as pool:
            arguments = [*_LAUNCHER_FLAGS, *to_assembly, "launcher.cpp"]
            launcher = pool.submit(host.build, arguments, output.with_name("launcher.s"))
            device_version = self.compile_device(arch, output.parent)
        launcher.result()
        host.build(["launcher.s", *_LINK_FLAGS], output)
        return f"{device_version}; {host_version}"

    def bind(self, run: Callable[..., None]) -> Callable[..., None]:
        return run
