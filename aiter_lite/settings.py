"""Where things are: the kernel sources, the cache and the compiler."""

import os
import shlex
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries kernels/, templates/ and configs/ inside the package; a checkout has them beside it.
_INSTALLED = (_PACKAGE / "kernels").is_dir()
_ROOT = _PACKAGE if _INSTALLED else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
TEMPLATES = _ROOT / "templates"
CONFIGS = _ROOT / "configs"


def cache_folder() -> Path:
    if chosen := os.environ.get("AITER_LITE_CACHE"):
        return Path(chosen).expanduser().absolute()
    if not _INSTALLED and os.access(_ROOT / "jit_cache", os.W_OK):
        return _ROOT / "jit_cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "aiter_lite"


def host_compiler() -> list[str]:
    program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    return [str(Path(program).absolute()) if "/" in program else program, *arguments]  # builds run in another folder
