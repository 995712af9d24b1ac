"""The tuned tables, which `aiter-lite tune` writes: the user's, and the one that is shipped. See docs/tuning.md."""

import contextlib
import fcntl
import functools
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from aiter_lite import inputs, settings
from aiter_lite.choices import APART, Choice

FORMAT = 1
SHIPPED = settings.CONFIGS / "tuned.json"
MOST_STEPS, LARGEST_THRESHOLD = 256, 2**31 - 1
_DEFAULTS = [("num_experts", 1), ("k", 1), ("groups", 1), ("hashed", False)]  # of a capability.Query

Entry = dict[str, Any]
Steps = list[tuple[int | None, Choice]]  # each choice with its `most_rows`

_log = logging.getLogger("aiter_lite")
_stand_in: ContextVar[Path | None] = ContextVar("stand_in", default=None)


class Origin(NamedTuple):
    file: Path
    entry: int  # counted from 1


def files() -> list[Path]:
    """In order of precedence."""
    return list(dict.fromkeys(filter(None, [_stand_in.get() or settings.tuning_file(), SHIPPED])))


@contextlib.contextmanager
def as_the_users(file: Path) -> Iterator[None]:
    """Meanwhile, that file takes the place of the user's table."""
    token = _stand_in.set(file)
    try:
        yield
    finally:
        _stand_in.reset(token)


def find(arch: str, key: dict[str, Any], legal: Callable[[], list[Choice]]) -> tuple[Steps, Origin] | None:
    """The first entry that can be used. Serving does not need any, so what is wrong is only a warning."""
    for file in files():
        for number, entry in enumerate(_read_once(file), start=1):
            if _subject(entry) == (arch, key):
                try:
                    return _steps(entry.get("rows"), legal()), Origin(file, number)
                except ValueError as error:
                    _warn_once(f"Ignoring entry {number} of {file}: {error}. `aiter-lite tune` replaces it.")
    return None


def read(file: Path) -> list[Entry]:
    """All the entries, whether or not this release can use them. A file that is not there has none."""
    try:
        if not os.path.exists(file):  # noqa: PTH110 - unlike Path.exists, it passes over another user's home
            return []
        if not file.is_file():
            raise ValueError("not a file")
        data = inputs.read(file)
        return _entries(inputs.json_object(data)) if data else []
    except ValueError as error:
        raise ValueError(f"{file} cannot serve as a tuned table: {error}") from error


def write(file: Path, entries: list[Entry]) -> None:
    """Replaces the entries for the same arch and query, and keeps the others."""
    file = Path(os.path.realpath(file))  # a link stays one
    file.parent.mkdir(parents=True, exist_ok=True)
    replaced = list(map(_subject, entries))
    draft = file.with_name(f".{file.name}.{os.urandom(8).hex()}")
    with _locked(file.parent):
        kept = [entry for entry in read(file) if _subject(entry) not in replaced]
        ordered = sorted([*kept, *entries], key=lambda entry: (entry["arch"], json.dumps(entry["query"])))
        try:
            with draft.open("w", encoding="utf-8") as stream:
                stream.write(f'{{"format": {FORMAT}, "entries": [{",".join(map(_as_text, ordered))}\n]}}\n')
                stream.flush()
                os.fsync(stream.fileno())
            if file.exists():
                shutil.copymode(file, draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    _read_once.cache_clear()


def as_rows(steps: Steps) -> list[dict[str, object]]:
    return [({"most_rows": most} if most else {}) | choice.fields() for most, choice in steps]


def plain(query: dict[str, Any]) -> dict[str, Any]:
    """One spelling for each. Defaults are left out, so that a new field outdates no file."""
    experts = query.get("num_experts", 1)
    # All sizes in one of these ranges share a module, which lets a model's prebuild serve a rank with fewer.
    if query.get("module") == "moe_align" and type(experts) is int:
        query = query | {"num_experts": 256 if experts <= 256 else 65536}
    return {name: value for name, value in query.items() if (name, value) not in _DEFAULTS}


def _subject(entry: Entry) -> tuple[str, dict[str, Any]]:
    return entry["arch"], plain(entry["query"])


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder and not the file, which is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no such locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _as_text(entry: Entry) -> str:
    """A line for each field, and for each row."""

    def spelt(value: object) -> str:
        if isinstance(value, list):
            return "[" + ",".join(f"\n      {json.dumps(item)}" for item in value) + "\n    ]"
        return json.dumps(value)

    return "\n  {" + ",".join(f"\n    {json.dumps(name)}: {spelt(value)}" for name, value in entry.items()) + "\n  }"


def _entries(table: dict[str, Any]) -> list[Entry]:
    version, entries = table.get("format"), table.get("entries")
    if type(version) is int and version > FORMAT:
        raise ValueError(f"it has format {version}, and this release reads {FORMAT}. Upgrade aiter-lite")
    if version != FORMAT or not isinstance(entries, list) or len(table) != 2:
        raise ValueError(f'it must hold "format": {FORMAT}, a list of "entries", and nothing else')
    for number, entry in enumerate(entries, start=1):
        if not (isinstance(entry, dict) and type(entry.get("arch")) is str and type(entry.get("query")) is dict):
            raise ValueError(f'entry {number} must be an object with an "arch" and a "query"')
    return entries


def _steps(rows: object, legal: list[Choice]) -> Steps:
    if not isinstance(rows, list) or not 1 <= len(rows) <= MOST_STEPS or any(type(row) is not dict for row in rows):
        raise ValueError(f'"rows" must be a list of 1 to {MOST_STEPS} objects')
    steps: Steps = []
    covered = 0
    for number, row in enumerate(rows, start=1):
        fields = Choice._field_defaults | row
        most = fields.pop("most_rows", None)
        if number == len(rows):
            if most is not None:
                raise ValueError('the last row must have no "most_rows"')
        elif type(most) is not int or not covered < most <= LARGEST_THRESHOLD:
            raise ValueError(f'row {number} must have a "most_rows" from {covered + 1} to {LARGEST_THRESHOLD}')
        choice = Choice(*map(fields.get, Choice._fields))
        # True and 1.0 equal 1, but not in C++.
        if len(fields) != len(choice) or choice not in legal or {bool, float} & set(map(type, choice)):
            raise ValueError(f"row {number} is no kernel that this release has for the shape: {json.dumps(row)[:200]}")
        if APART in legal and (choice == APART) != (number == len(rows)):
            raise ValueError('the last row, and no other, must be "apart"')
        steps.append((most, choice))
        covered = most or 0
    return steps


@functools.cache
def _read_once(file: Path) -> list[Entry]:
    try:
        return read(file)
    except ValueError as error:
        _warn_once(f"{error}. Going on without it.")
        return []


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
