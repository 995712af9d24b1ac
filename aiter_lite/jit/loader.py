"""Loads a module from a copy that nobody else can reach.

A process reads a loaded file's pages as it needs them. It would crash if the file were overwritten, or removed by
another host of a network file system.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from aiter_lite.core.errors import BuildError
from aiter_lite.jit import ffi
from aiter_lite.jit.entry import Library, RemovedError

_by_checksum: dict[str, Callable[..., None]] = {}  # the system cannot tell that two copies are one module


def entry_point(library: Library) -> Callable[..., None]:
    if library.checksum not in _by_checksum:
        _by_checksum[library.checksum] = _from_copy(library) or _in_place(library)
    return _by_checksum[library.checksum]


def _from_copy(library: Library) -> Callable[..., None] | None:
    """None if no temporary folder can be written and run from."""
    with (
        contextlib.suppress(OSError, RuntimeError),
        tempfile.NamedTemporaryFile(prefix=f"{library.path.stem}-{library.checksum[:16]}-", suffix=".so") as copy,
    ):
        copy.write(library.code)
        copy.flush()
        return ffi.entry_point(Path(copy.name))
    return None


def _in_place(library: Library) -> Callable[..., None]:
    try:
        return ffi.entry_point(library.path)
    except RuntimeError as error:
        if not library.path.exists():
            raise RemovedError(f"{library.path} was removed while it was being loaded.") from error
        no_exec = os.statvfs(library.path).f_flag & os.ST_NOEXEC
        cause = "Its file system forbids running code. Set TMPDIR to a folder that allows it." if no_exec else error
        raise BuildError(f"Cannot load {library.path}. {cause}") from error
