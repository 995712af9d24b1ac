"""One folder of a cache: its name, what it holds, its lock, and its removal."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KEY_DIGITS = 20
KEY = re.compile(f"[0-9a-f]{{{KEY_DIGITS}}}")
NAME = re.compile(rf"module_\w+-[\w-]+-{KEY.pattern}")
HIDDEN_NAME = re.compile(rf"\.({NAME.pattern})\.[0-9a-f]{{32}}")  # while it is built or removed


@dataclass(frozen=True)
class Entry:
    folder: Path  # named module-label-arch-key

    @property
    def module(self) -> str:
        return self.folder.name.partition("-")[0]

    @property
    def key(self) -> str:
        return self.folder.name[-KEY_DIGITS:]

    @property
    def library(self) -> Path:
        return self.folder / f"{self.module}.so"

    def facts(self) -> dict[str, Any]:
        """Its manifest.json, or nothing if that is unreadable."""
        try:
            facts = json.loads((self.folder / "manifest.json").read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        return facts if isinstance(facts, dict) else {}

    def is_whole(self) -> bool:
        facts = self.facts()
        try:
            return facts.get("key") == self.key and facts.get("sha256") == sha256(self.library.read_bytes())
        except OSError:
            return False

    def size(self) -> int:
        return size_of(self.folder)

    def hidden_folder(self) -> Path:
        """A new name beside the entry, which no process will look for."""
        return self.folder.with_name(f".{self.folder.name}.{uuid.uuid4().hex}")

    def remove(self) -> None:
        """Takes the entry away at once, so that no process sees a part of it."""
        with contextlib.suppress(FileNotFoundError):
            hidden = self.folder.rename(self.hidden_folder())
            shutil.rmtree(hidden) if hidden.is_dir() and not hidden.is_symlink() else hidden.unlink()


def entries_in(cache: Path) -> list[Entry]:
    return [Entry(path) for path in folders_in(cache) if NAME.fullmatch(path.name)]


def folders_in(cache: Path) -> list[Path]:
    """A cache that does not exist yet is empty. The cache makes no links, so a link is somebody else's."""
    return (
        [path for path in sorted(cache.iterdir()) if path.is_dir() and not path.is_symlink()] if cache.exists() else []
    )


def size_of(folder: Path) -> int:
    try:
        return sum(path.lstat().st_size for path in folder.iterdir())
    except OSError:  # removed meanwhile, or another user's
        return 0


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def locked(cache: Path, key: str, wait: bool = True) -> Iterator[bool]:
    """Holds the key's lock, which dies with its process. Gives False if another has it and we do not `wait`.

    Locks only save work, since entries come and go by renaming. Where one is refused, we go on without it.
    """
    with contextlib.ExitStack() as held:
        ours = True
        try:
            _acquire(cache / "locks" / key, wait, held)
        except BlockingIOError:
            ours = False
        except OSError:
            pass
        yield ours


def _acquire(path: Path, wait: bool, held: contextlib.ExitStack) -> None:
    path.parent.mkdir(exist_ok=True)
    while True:
        file = held.enter_context(path.open("ab"))
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Closing would not release it while a forked child has the descriptor.
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                held.callback(_discard, path)
                return
        held.close()  # the owner before us removed the file, and newcomers lock another


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
