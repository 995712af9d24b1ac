"""Removes what the cache made, and nothing else, while other processes use it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from aiter_lite.jit import entry, locks
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.entry import Entry

_SOURCES = [name for backend in BACKENDS.values() for name in backend.sources]
_INTERMEDIATES = [name for backend in BACKENDS.values() for name in backend.intermediates]
_GZIPPED = [f"{name}.gz" for name in _SOURCES]  # in the entries of earlier versions
_OWN_FILES = {"manifest.json", *_INTERMEDIATES, *_SOURCES, *_GZIPPED}


class Outcome(NamedTuple):
    folder: Path
    size: int
    kept_because: str | None = None
    failed: bool = False


def clean(cache: Path, unwanted: Callable[[Entry], bool], dry_run: bool) -> Iterator[Outcome]:
    """Removes the unwanted entries, and the folders and locks that killed processes left."""
    for folder in entry.folders_in(cache):
        hidden = entry.HIDDEN_NAME.fullmatch(folder.name)
        if hidden or (entry.NAME.fullmatch(folder.name) and unwanted(Entry(folder))):
            owner, size = Entry(cache / hidden[1] if hidden else folder), entry.size_of(folder)
            try:
                yield Outcome(folder, size, _remove(folder, owner, dry_run))
            except FileNotFoundError:  # published, or removed by another process
                continue
            except OSError as error:
                yield Outcome(folder, size, error.strerror, failed=True)
    for lock in () if dry_run else (cache / "locks").glob("*"):
        if entry.KEY.fullmatch(lock.name):
            with locks.locked(cache, lock.name, wait=False):
                pass  # whoever releases a lock removes its file


def _remove(folder: Path, owner: Entry, dry_run: bool) -> str | None:
    """Returns why the folder stays, if it does."""
    if foreign := {path.name for path in folder.iterdir()} - _OWN_FILES - {owner.library.name}:
        return f"the cache did not make {min(foreign)} in it"
    if dry_run and not locks.path_of(folder.parent, owner.key).exists():
        return None
    with locks.locked(folder.parent, owner.key, wait=False) as ours:
        if not ours:
            return "a process is building it"
        if dry_run:
            return None
        # Renamed first, so that nobody loads a part of it, or publishes a part of a build.
        hidden = folder.rename(owner.hidden_folder())
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(hidden)
    return None
