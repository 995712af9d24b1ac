"""File locks that die with their process. They only save work, so we go on without one that is refused or kept."""

import contextlib
import logging
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

QUIET_WAIT, LONGEST_WAIT = 10.0, 60.0  # seconds. A build takes a few

_log = logging.getLogger("aiter_lite")


def path_of(cache: Path, key: str) -> Path:
    return cache / "locks" / key


@contextlib.contextmanager
def locked(path: Path, wait: bool = True, keep_file: bool = False) -> Iterator[bool]:
    """Gives False if another process has the lock and we do not `wait`.

    Without `keep_file` the file goes with the lock, and a process that was waiting may then overlap with a newcomer.
    """
    import filelock  # not at import, since a call that finds its module takes no lock

    lock = filelock.FileLock(path, fallback_to_soft=False)  # a soft lock would outlive its process
    try:
        is_ours = _acquire(lock, path, wait)
    except OSError:  # a file system without locks, or a folder that is not ours
        is_ours = True
    try:
        yield is_ours or wait
    finally:
        if is_ours and not keep_file:
            with contextlib.suppress(OSError):
                path.unlink()
        lock.release()


def _acquire(lock: "BaseFileLock", path: Path, wait: bool) -> bool:
    patience = {f"Waiting up to {LONGEST_WAIT:.0f} s for": QUIET_WAIT, "Going on without": LONGEST_WAIT - QUIET_WAIT}
    for text, seconds in patience.items() if wait else [("", 0)]:
        try:
            lock.acquire(seconds)
        except TimeoutError:
            if wait:
                _log.warning("%s %s, which holds %s.", text, _holder(path), path)
        else:
            path.write_text(f"process {os.getpid()} on {platform.node()}", encoding="utf-8")
            return True
    return False


def _holder(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace") or "another process"
    except OSError:  # it has just let go
        return "another process"
