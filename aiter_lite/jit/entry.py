"""One folder of a cache: its name, what it holds, and whether that can be used."""

import hashlib
import json
import platform
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from aiter_lite.core.errors import BuildError
from aiter_lite.core.target import CPU_MACHINES
from aiter_lite.jit import loadable

FORMAT = 2
MANIFEST = "manifest.json"
KEY_DIGITS = 20
KEY = re.compile(f"[0-9a-f]{{{KEY_DIGITS}}}")
NAME = re.compile(rf"module_\w+-[\w-]+-{KEY.pattern}")
HIDDEN_NAME = re.compile(rf"\.({NAME.pattern})\.[0-9a-f]{{32}}")  # while it is built or removed


class RemovedError(BuildError):
    """`clean` took a folder that we were using, and no lock told it so."""


class Library(NamedTuple):
    path: Path
    code: bytes
    checksum: str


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
            facts = json.loads((self.folder / MANIFEST).read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        return facts if isinstance(facts, dict) else {}

    def builder(self) -> str:
        """The version that built it. Those that recorded none all called themselves 0.1.0."""
        facts = self.facts()
        return str(facts.get("version", "0.1.0" if facts else "of unknown version"))

    def read(self) -> Library | None:
        """Its shared object, unless that is missing or not the one that was built."""
        facts = self.facts()
        try:
            code = self.library.read_bytes()
        except OSError:
            return None
        library = Library(self.library, code, sha256(code))
        return library if (facts.get("key"), facts.get("sha256")) == (self.key, library.checksum) else None

    def usable(self) -> Library | None:
        library = self.read()
        return None if self._fault_of(library) else library

    def fault(self) -> str | None:
        """Why it is not usable, as the rest of a sentence."""
        return self._fault_of(self.read())

    def _fault_of(self, library: Library | None) -> str | None:
        if not library:
            return "is damaged or unreadable"
        fault = loadable.fault(library.code, CPU_MACHINES.get(str(self.facts().get("arch"))) or platform.machine())
        return fault and f"cannot be loaded: {fault}"

    def size(self) -> int:
        return size_of(self.folder)

    def hidden_folder(self) -> Path:
        """A new name beside the entry, which no process will look for."""
        return self.folder.with_name(f".{self.folder.name}.{uuid.uuid4().hex}")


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
