"""Finds, builds and loads modules. Each has an entry named by a hash of all that went into it."""

import contextlib
import glob
import json
import logging
import os
import platform
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from aiter_lite import settings
from aiter_lite.errors import BuildError
from aiter_lite.jit import ffi, manifest
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.entry import KEY_DIGITS, Entry, sha256
from aiter_lite.jit.locks import locked
from aiter_lite.jit.spec import Spec

FORMAT = 2
_log = logging.getLogger("aiter_lite")


class _RemovedError(BuildError):
    """`clean` took a folder that we were using, and no lock told it so."""


def load(spec: Spec) -> Callable[..., None]:
    """The module's entry point. Builds the module first if no folder has it, unless the cache is frozen."""
    if file := settings.manifest_file():
        manifest.append(file, spec)
    try:
        run = _load(spec)
    except _RemovedError:
        run = _load(spec)
    return BACKENDS[spec.target.backend].bind(run)


def build(spec: Spec, cache: Path | None = None) -> Path:
    """The path of the module's shared object in that one folder, whole and checked. Needs no GPU."""
    sources = _sources(spec)
    entry = Entry((cache or settings.cache_folder()) / _name(spec, sources))
    if entry.is_whole():
        return entry.library
    with _built(spec, sources, entry):
        return entry.library


def find(name: str, folders: list[Path]) -> Entry | None:
    """The first whole entry of that `entry_name`."""
    return next((entry for folder in folders if (entry := Entry(folder / name)).is_whole()), None)


def entry_name(spec: Spec) -> str:
    return _name(spec, _sources(spec))


def _sources(spec: Spec) -> dict[str, str]:
    return {name: spec.render(template) for name, template in BACKENDS[spec.target.backend].sources.items()}


def _name(spec: Spec, sources: dict[str, str]) -> str:
    flags = BACKENDS[spec.target.backend].flags(spec.target.arch)
    recipe = [FORMAT, sources, flags, spec.target, spec.target.machine, platform.libc_ver()[0]]
    return f"{spec.module}-{spec.label}-{spec.target.arch}-{sha256(json.dumps(recipe).encode())[:KEY_DIGITS]}"


def _load(spec: Spec) -> Callable[..., None]:
    sources, folders = _sources(spec), settings.search_path()
    name = _name(spec, sources)
    if entry := find(name, folders):
        return _open(entry)
    notes = [f"{folder / name} is damaged or unreadable." for folder in folders if os.path.lexists(folder / name)]
    if settings.is_frozen():
        raise BuildError(_miss(spec, folders, notes))
    for note in notes:
        _log.warning("%s Building it again.", note)
    entry = Entry(settings.cache_folder() / name)
    with _built(spec, sources, entry):
        return _open(entry)


def _open(entry: Entry) -> Callable[..., None]:
    try:
        run = ffi.entry_point(entry.library)
    except RuntimeError as error:
        if not entry.is_whole():
            raise _RemovedError(f"{entry.folder} was removed while it was being loaded.") from error
        raise BuildError(f"Cannot load {entry.library}. Its file system must allow running code. {error}") from error
    _log.debug("loaded %s", entry.library)
    return run


def _miss(spec: Spec, folders: list[Path], notes: list[str]) -> str:
    stem = f"{spec.module}-{spec.label}-"
    # Unlike Path.glob, this passes over a folder that it may not read.
    names = [name for folder in folders for name in glob.glob(f"{stem}*", root_dir=folder)]  # noqa: PTH207
    near = {name[len(stem) : -KEY_DIGITS - 1] for name in names}
    if other_archs := near - {spec.target.arch}:
        notes = [*notes, f"Modules like it are there for {', '.join(sorted(other_archs))}."]
    if spec.target.arch in near:
        notes = [*notes, "One like it is there for this arch. Was it built with this version and these tuned tables?"]
    notes = [*notes, *(f"{folder} does not exist." for folder in folders if not os.path.lexists(folder))]
    searched = ", ".join(map(str, folders))
    lines = [
        f"{stem}{spec.target.arch} is not prebuilt, and AITER_LITE_NO_JIT forbids compiling it.",
        f"Looked in: {searched or 'no folder, since AITER_LITE_PREBUILT is not set'}",
        *notes,
        "Build it with the same version of aiter-lite, on a machine that has a compiler:",
        f"  {shlex.join(spec.prebuild_command())}",
    ]
    return "\n".join(lines)


@contextlib.contextmanager
def _built(spec: Spec, sources: dict[str, str], entry: Entry) -> Iterator[None]:
    """Makes the entry whole, and holds its lock, so that `clean` leaves it alone."""
    cache = entry.folder.parent
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache, entry.key):
            if not entry.is_whole():
                _compile(spec, sources, entry)
            yield
    except OSError as error:
        raise BuildError(
            f"Cannot write {spec.module} to the cache {cache} ({error.strerror}). "
            "Set AITER_LITE_CACHE to a writable folder with space."
        ) from error


def _compile(spec: Spec, sources: dict[str, str], entry: Entry) -> None:
    if entry.folder.is_dir() and not os.access(entry.folder, os.R_OK | os.W_OK):  # it may well serve its owner
        raise BuildError(
            f"{entry.folder} is damaged or unreadable, and this user may not replace it. "
            "Change its permissions, or set AITER_LITE_CACHE to a folder of your own."
        )
    started = time.perf_counter()
    private = entry.hidden_folder()
    private.mkdir()  # not mkdtemp, whose mode would shut out the cache's other users
    try:
        _fill(private, spec, sources, entry)
        _publish(private, entry)
    except (BuildError, OSError) as error:
        if not private.exists():
            raise _RemovedError(f"{private} was removed during the build.") from error
        raise
    finally:
        shutil.rmtree(private, ignore_errors=True)
    _log.info("built %s in %.2f s", entry.library, time.perf_counter() - started)


def _fill(folder: Path, spec: Spec, sources: dict[str, str], entry: Entry) -> None:
    for name, text in sources.items():
        (folder / name).write_text(text, encoding="utf-8")
    library, backend = folder / entry.library.name, BACKENDS[spec.target.backend]
    compilers = backend.compile(spec.target.arch, library)
    for path in set(folder.iterdir()) - {library}:
        path.unlink()
    # Without their headers, which all entries would repeat, and which `explain --source` pastes in.
    for name, template in backend.sources.items():
        (folder / name).write_text(spec.instantiate(template), encoding="utf-8")
    facts = {
        "format": FORMAT,
        "key": entry.key,
        "arch": spec.target.arch,
        "options": spec.options,
        "compilers": compilers,
        "sha256": sha256(library.read_bytes()),
    }
    (folder / "manifest.json").write_text(json.dumps(facts, indent=2), encoding="utf-8")


def _publish(private: Path, entry: Entry) -> None:
    if os.path.lexists(entry.folder) and not entry.is_whole():  # an absent one may be published by another any moment
        entry.remove()
    try:
        private.rename(entry.folder)
    except OSError:
        if not entry.is_whole():  # else a process that the lock did not stop got there first
            raise
