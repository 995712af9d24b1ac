"""Finds, builds and loads modules. Each has an entry named by a hash of all that went into it."""

import contextlib
import errno
import json
import logging
import os
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from aiter_lite.core import settings
from aiter_lite.core.errors import BuildError
from aiter_lite.jit import building, loader, locks, manifest, miss
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.entry import FORMAT, KEY_DIGITS, Entry, Library, RemovedError, sha256
from aiter_lite.jit.spec import Spec

VISIBLE_WITHIN = 60  # seconds for which NFS may remember, by default, that a name is absent
_log = logging.getLogger("aiter_lite")


def load(spec: Spec) -> Callable[..., None]:
    """The module's entry point. Builds the module first if no folder has it, unless the cache is frozen."""
    settings.warn_of_unknown_variables()
    if file := settings.manifest_file():
        manifest.append(file, spec)
    try:
        run = _load(spec)
    except RemovedError:
        run = _load(spec)
    return BACKENDS[spec.target.backend].bind(run)


def build(spec: Spec, cache: Path | None = None) -> Path:
    """The path of the module's shared object in that one folder, whole and checked. Needs no GPU."""
    sources = _sources(spec)
    entry = Entry((cache or settings.cache_folder()) / _name(spec, sources))
    if entry.usable():
        return entry.library
    with _writing(spec, entry):
        if not entry.usable():
            with building.compiled(spec, sources, entry) as library:
                try:
                    building.publish(library, entry)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                    _await_winner(entry)
    return entry.library


def find(name: str, folders: list[Path]) -> Entry | None:
    """The first usable entry of that `entry_name`."""
    return next((entry for folder in folders if (entry := Entry(folder / name)).usable()), None)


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
    entries = [Entry(folder / name) for folder in folders]
    if library := next(filter(None, map(Entry.usable, entries)), None):
        return _open(library)
    faults = [f"{each.folder} {fault}." for each in entries if os.path.lexists(each.folder) and (fault := each.fault())]
    if settings.is_frozen():
        raise BuildError(miss.message(spec, name, folders, faults))
    for fault in faults:
        _log.warning("%s Building it again.", fault)
    entry = Entry(settings.cache_folder() / name)
    with _writing(spec, entry):
        if library := entry.usable():
            return _open(library)
        with building.compiled(spec, sources, entry) as library:
            run = _open(library)
            try:
                building.publish(library, entry)
            except OSError as error:
                _log.warning("Cannot publish %s (%s). This process runs its own build.", entry.folder, error.strerror)
            return run


def _open(library: Library) -> Callable[..., None]:
    run = loader.entry_point(library)
    _log.debug("loaded %s", library.path)
    return run


@contextlib.contextmanager
def _writing(spec: Spec, entry: Entry) -> Iterator[None]:
    """Holds the entry's lock, so that others share our build and `clean` leaves it alone."""
    cache = entry.folder.parent
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locks.locked(locks.path_of(cache, entry.key)):
            yield
    except OSError as error:
        raise BuildError(
            f"Cannot write {spec.module} to the cache {cache} ({error.strerror}). "
            "Set AITER_LITE_CACHE to a writable folder with space."
        ) from error


def _await_winner(entry: Entry) -> None:
    """Another process published first, and this host does not see its entry yet."""
    _log.warning("Waiting for %s, which another process has published, to become visible.", entry.folder)
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not entry.usable():
        if time.monotonic() >= deadline:
            raise BuildError(f"Another process published {entry.folder}, which this host still cannot see. Try again.")
        time.sleep(0.1)
