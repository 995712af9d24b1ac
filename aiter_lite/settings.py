"""Where things are, and what the environment variables choose. They are read at each use."""

import os
import shlex
from pathlib import Path

from aiter_lite.errors import BuildError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries kernels/, templates/ and configs/ inside the package; a checkout has them beside it.
_INSTALLED = (_PACKAGE / "kernels").is_dir()
_ROOT = _PACKAGE if _INSTALLED else _PACKAGE.parent
_CHECKOUT_CACHE = _ROOT / "jit_cache"

KERNELS = _ROOT / "kernels"
TEMPLATES = _ROOT / "templates"
CONFIGS = _ROOT / "configs"


def cache_folder() -> Path:
    """Where builds go."""
    if chosen := os.environ.get("AITER_LITE_CACHE"):
        return _path(chosen)
    if not _INSTALLED and os.access(_CHECKOUT_CACHE, os.W_OK):
        return _CHECKOUT_CACHE
    return _path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "aiter_lite"


def search_path() -> list[Path]:
    """Where modules are looked for, in order."""
    folders = [_path(folder) for folder in os.environ.get("AITER_LITE_PREBUILT", "").split(os.pathsep) if folder]
    if not _INSTALLED and not os.environ.get("AITER_LITE_CACHE"):
        folders.append(_CHECKOUT_CACHE)  # also where it has become read-only
    try:
        return list(dict.fromkeys([*folders, cache_folder()]))
    except BuildError:  # a user without a home can still load what was prebuilt
        return folders


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def is_frozen() -> bool:
    return is_on("AITER_LITE_NO_JIT")


def manifest_file() -> Path | None:
    chosen = os.environ.get("AITER_LITE_RECORD")
    return _path(chosen) if chosen else None


def tuning_file() -> Path | None:
    """The user's tuned table, which need not exist. It is not in the cache, since measuring again costs GPU time."""
    if chosen := os.environ.get("AITER_LITE_TUNING"):
        if not is_on("AITER_LITE_TUNING"):
            return None
    else:
        chosen = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/aiter_lite/tuned.json"
    try:
        return _path(chosen)
    except BuildError:  # a user without a home has none
        return None


def host_compiler() -> list[str]:
    try:
        program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX is not a command ({error}): {os.environ['CXX']}") from error
    return [str(Path(program).absolute()) if "/" in program else program, *arguments]  # builds run in another folder


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError as error:
        raise BuildError(f"There is no home folder for {text}. Set AITER_LITE_CACHE to a writable folder.") from error
