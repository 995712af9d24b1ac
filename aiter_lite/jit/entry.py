"""One folder of a cache: its name, what it holds, and its removal."""

import contextlib
import hashlib
import json
import re
import shutil
import uuid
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
            if hidden.is_dir() and not hidden.is_symlink():
                shutil.rmtree(hidden)
            else:
                hidden.unlink()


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
