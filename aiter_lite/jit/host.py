"""The host's C++ compiler, which builds a CPU module and the launcher of a GPU one."""

import platform
import shlex
import subprocess
from pathlib import Path

from aiter_lite.core import settings
from aiter_lite.core.errors import BuildError
from aiter_lite.jit import ffi

# Hidden visibility keeps two loaded modules' templates apart. CXX may bring -ffast-math, which loses NaNs.
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-fast-math"]
# The process has the C and C++ runtimes already. Linking them would tie a module to the builder's glibc version.
LINK_FLAGS = ["-shared", "-s", "-nostdlib", "-lgcc"]

_ADVICE = (
    "Install GCC 11 or later (apt install g++, or dnf install gcc-c++), or set CXX to such a compiler or to clang++."
)


def version(machine: str | None = None) -> str:
    return _run_for(machine, ["--version"], None).partition("\n")[0]


def build(arguments: list[str], output: Path, machine: str | None = None) -> None:
    """The arguments name files beside `output`. `machine` is the kind that will load it, if not this one's."""
    includes = [f"-I{folder}" for folder in ffi.include_folders()]
    _run_for(machine, [*includes, *arguments, "-o", output.name], output.parent)


def _run_for(machine: str | None, arguments: list[str], folder: Path | None) -> str:
    if machine in (None, platform.machine()):
        return run([*settings.host_compiler(), *arguments], folder)
    # Not CXX, since one command may build for both kinds of machine.
    package = f"g++-{machine}-linux-gnu".replace("_", "-")
    advice = f"Install it (apt install {package}), or build on an {machine} machine. CXX does not replace it."
    return run([f"{machine}-linux-gnu-g++", *arguments], folder, advice)


def run(command: list[str], folder: Path | None, advice: str = _ADVICE) -> str:
    """Runs a compiler and returns its output. `advice` says how to get one that is missing."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"Cannot run the C++ compiler `{command[0]}` ({error.strerror}). {advice}") from error
    if done.returncode:
        raise BuildError(
            f"The compiler exited with {done.returncode}: {shlex.join(command)}\n{done.stdout}{done.stderr}"
        )
    return done.stdout
