"""Compiles a module in a hidden folder, and publishes that as its entry."""

import contextlib
import json
import logging
import os
import shlex
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from aiter_lite.core import settings
from aiter_lite.core.errors import BuildError
from aiter_lite.core.version import version
from aiter_lite.jit import loadable
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.entry import FORMAT, MANIFEST, Entry, Library, RemovedError, sha256
from aiter_lite.jit.spec import Spec

_log = logging.getLogger("aiter_lite")


@contextlib.contextmanager
def compiled(spec: Spec, sources: dict[str, str], entry: Entry) -> Iterator[Library]:
    """A new build, in a folder that is removed afterwards unless it is published."""
    started = time.perf_counter()
    private = entry.hidden_folder()
    private.mkdir()  # not mkdtemp, whose mode would shut out the cache's other users
    try:
        yield _fill(private, spec, sources, entry)
    except (BuildError, OSError) as error:
        if not private.exists():
            raise RemovedError(f"{private} was removed during the build.") from error
        raise
    finally:
        shutil.rmtree(private, ignore_errors=True)
    _log.info("built %s in %.2f s", entry.library, time.perf_counter() - started)


def _fill(folder: Path, spec: Spec, sources: dict[str, str], entry: Entry) -> Library:
    for name, text in sources.items():
        (folder / name).write_text(text, encoding="utf-8")
    path, backend = folder / entry.library.name, BACKENDS[spec.target.backend]
    compilers = backend.compile(spec.target.arch, path)
    code = path.read_bytes() if path.exists() else b""
    if fault := loadable.fault(code, spec.target.machine) or loadable.fault_in_initializers(path):
        raise BuildError(
            f"{spec.module} was compiled, but cannot be loaded: {fault}. "
            f"Check the compiler and its arguments: CXX is `{shlex.join(settings.host_compiler())}`."
        )
    for other in set(folder.iterdir()) - {path}:
        other.unlink()
    # Without their headers, which all entries would repeat, and which `explain --source` pastes in.
    for name, template in backend.sources.items():
        (folder / name).write_text(spec.instantiate(template), encoding="utf-8")
    library = Library(path, code, sha256(code))
    facts = {
        "format": FORMAT,
        "key": entry.key,
        "version": version(),
        "arch": spec.target.arch,
        "options": spec.options,
        "outside": spec.root != settings.ROOT,  # of another package, which may not be installed where it is listed
        "compilers": compilers,
        "sha256": library.checksum,
    }
    (folder / MANIFEST).write_text(json.dumps(facts, indent=2), encoding="utf-8")
    return library


def publish(library: Library, entry: Entry) -> None:
    private = library.path.parent
    try:
        private.rename(entry.folder)
    except OSError:
        if entry.usable():  # a process that the lock did not stop got there first
            return
        if not os.path.lexists(entry.folder):
            raise
        if entry.folder.is_symlink() or not entry.folder.is_dir():
            entry.folder.unlink()
            private.rename(entry.folder)
            return
        _mend(entry, private)


def _mend(entry: Entry, private: Path) -> None:
    """File by file: a folder in an image's lower layer cannot be renamed, and it may hold a file of somebody's."""
    try:
        for path in sorted(private.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(entry.folder / path.name)
    except PermissionError:  # another user's, in a cache that we share. Their `clean` removes it
        if not entry.facts():  # it may be whole, and only hidden from us
            raise
        entry.folder.rename(entry.hidden_folder())
        private.rename(entry.folder)
