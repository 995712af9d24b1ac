"""File locks that die with their process. They only save work, so we go on without one that is refused or kept."""

import contextlib
import fcntl
import io
import logging
import os
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

QUIET_WAIT, LONGEST_WAIT = 10.0, 60.0  # seconds. A build takes a few
_log = logging.getLogger("aiter_lite")
_open_files: set[io.FileIO] = set()


def _close_in_child() -> None:
    """A lock lasts while any copy of its descriptor does, so a forked child could keep a killed parent's."""
    while _open_files:
        _open_files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[io.FileIO]:
    """The file, open and locked."""
    with _opened(path) as file:
        _lock(file, wait=True, holder=lambda: f"the process that has locked {path}")
        yield file


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.FileIO]:
    with path.open("ab", buffering=0) as file:
        _open_files.add(file)
        try:
            yield file
        finally:
            _open_files.discard(file)


def _lock(file: io.FileIO, wait: bool, holder: Callable[[], str]) -> bool:
    """False if the holder keeps it too long, as a stopped one does. Without `wait`, raises BlockingIOError."""
    started, said = time.monotonic(), False
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
        except OSError:  # this file system has none
            return True
        else:
            return True
        waited = time.monotonic() - started
        if waited >= QUIET_WAIT and not said:
            _log.warning("Waiting up to %.0f s for %s.", LONGEST_WAIT, holder())
            said = True
        if waited >= LONGEST_WAIT:
            _log.warning("Going on without %s.", holder())
            return False
        time.sleep(0.02)


def path_of(cache: Path, key: str) -> Path:
    return cache / "locks" / key


@contextlib.contextmanager
def locked(cache: Path, key: str, wait: bool = True) -> Iterator[bool]:
    """Holds an entry's lock, whose file goes with it. Gives False if another has it and we do not `wait`."""
    with contextlib.ExitStack() as held:
        ours = True
        try:
            _acquire(path_of(cache, key), wait, held)
        except OSError as error:
            ours = not isinstance(error, BlockingIOError)
        yield ours


def _acquire(path: Path, wait: bool, held: contextlib.ExitStack) -> None:
    path.parent.mkdir(exist_ok=True)
    while True:
        file = held.enter_context(_opened(path))
        if not _lock(file, wait, lambda: _holder(path)):
            return
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                held.callback(_discard, path)
                file.write(f"process {os.getpid()} on {platform.node()}\n".encode())
                return
        held.close()  # the owner before us removed the file, and newcomers lock another


def _holder(path: Path) -> str:
    """The last line names it. Any before that are of killed processes."""
    try:
        name = path.read_text(encoding="utf-8", errors="replace").splitlines()[-1]
    except (OSError, IndexError):
        name = "another process"
    return f"{name}, which is building a module and holds {path}"


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
