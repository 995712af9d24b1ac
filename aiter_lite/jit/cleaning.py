"""Removes what the cache made, and nothing else, while other processes use it."""

import contextlib
import errno
import glob
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from aiter_lite.jit import entry, locks
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.entry import Entry

_SOURCES = [name for backend in BACKENDS.values() for name in backend.sources]
_INTERMEDIATES = [name for backend in BACKENDS.values() for name in backend.intermediates]
_OWN_FILES = {entry.MANIFEST, *_INTERMEDIATES, *_SOURCES}


class Outcome(NamedTuple):
    folder: Path
    size: int
    kept_because: str | None = None
    failed: bool = False


def clean(cache: Path, prebuilt: list[Path], unwanted: Callable[[Entry], bool], dry_run: bool) -> Iterator[Outcome]:
    """Removes the unwanted entries, and the folders and locks that killed processes left. Spares what is prebuilt."""
    spared = _places_of(prebuilt)
    for folder in entry.folders_in(cache):
        hidden = entry.HIDDEN_NAME.fullmatch(folder.name)
        if hidden or (entry.NAME.fullmatch(folder.name) and unwanted(Entry(folder))):
            owner, size = Entry(cache / hidden[1] if hidden else folder), entry.size_of(folder)
            try:
                reason = "it is part of AITER_LITE_PREBUILT" if _is_within(folder, spared) else None
                yield Outcome(folder, size, reason or _remove(folder, owner, dry_run))
            except FileNotFoundError:  # published, or removed by another process
                continue
            except OSError as error:
                yield Outcome(folder, size, error.strerror, failed=True)
    for lock in () if dry_run or _is_within(cache, spared) else (cache / "locks").glob("*"):
        if entry.KEY.fullmatch(lock.name):
            with locks.locked(lock, wait=False):
                pass  # whoever releases a lock removes its file


def _places_of(prebuilt: list[Path]) -> set[tuple[int, int]]:
    """Those folders, and the entries elsewhere that their links lead to."""
    # Unlike Path.glob, this passes over a folder that it may not read.
    files = [folder / name for folder in prebuilt for name in glob.glob("module_*/*", root_dir=folder)]  # noqa: PTH207
    return _identities([*prebuilt, *(Path(os.path.realpath(file)).parent for file in files)])


def _is_within(folder: Path, places: set[tuple[int, int]]) -> bool:
    return bool(places & _identities([folder, *folder.resolve().parents]))


def _identities(folders: list[Path]) -> set[tuple[int, int]]:
    """Unlike paths, these are the same through any link or mount."""
    found = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            status = folder.stat()
            found.add((status.st_dev, status.st_ino))
    return found


def _remove(folder: Path, owner: Entry, dry_run: bool) -> str | None:
    """Returns why the folder stays, if it does."""
    own = {*_OWN_FILES, owner.library.name}
    if foreign := [path.name for path in folder.iterdir() if path.name not in own or path.is_dir()]:
        return f"the cache did not make {min(foreign)} in it"
    lock = locks.path_of(folder.parent, owner.key)
    if dry_run and not lock.exists():
        return None
    with locks.locked(lock, wait=False) as ours:
        if not ours:
            return "a process is building it"
        if dry_run:
            return None
        # Renamed first, so that nobody sees a part of it, or publishes a part of a build.
        try:
            folder = folder.rename(owner.hidden_folder())
        except OSError as error:
            if error.errno != errno.EXDEV:  # as in an image's lower layer, where it can still be removed
                raise
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    return None
