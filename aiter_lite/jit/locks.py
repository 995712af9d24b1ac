"""File locks that die with their process. They only save work, so where one is refused we go on without it."""

import contextlib
import fcntl
import io
import os
from collections.abc import Iterator
from pathlib import Path

_open_files: set[io.FileIO] = set()


def _close_in_child() -> None:
    """A lock lasts while any copy of its descriptor does, so a forked child could keep a killed parent's."""
    while _open_files:
        _open_files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def appending(path: Path, wait: bool = True) -> Iterator[io.FileIO]:
    """The file, open and locked. Raises BlockingIOError if another has it and we do not `wait`."""
    with path.open("ab", buffering=0) as file:
        _open_files.add(file)
        try:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:
                pass
            yield file
        finally:
            _open_files.discard(file)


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
        file = held.enter_context(appending(path, wait))
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                held.callback(_discard, path)
                return
        held.close()  # the owner before us removed the file, and newcomers lock another


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
