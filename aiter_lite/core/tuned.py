"""The tuned tables, which `aiter-lite tune` writes: the user's, and the one that is shipped. See docs/tuning.md."""

import contextlib
import functools
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from aiter_lite.core import inputs, names, settings, tuned_query
from aiter_lite.core.choices import APART, Choice
from aiter_lite.core.target import Target

if TYPE_CHECKING:
    from aiter_lite.core.key import Key

FORMAT = 1
SHIPPED = settings.CONFIGS / "tuned.json"
MAX_STEPS, LARGEST_THRESHOLD = 256, 2**31 - 1
LOCK_SECONDS = 30  # a write takes milliseconds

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


def find(key: "Key", target: Target) -> tuple[Steps, Origin] | None:
    """The first entry that can be used. Serving does not need any, so what is wrong is only a warning."""
    for file in files():
        wanted = target.arch, tuned_query.of_key(key)
        for number, (subject, rows) in enumerate(_read_once(file), start=1):
            if subject == wanted:
                try:
                    return _steps(rows, key.operator.tunables.choices(key.query(), target)), Origin(file, number)
                except ValueError as error:
                    _warn_once(f"Ignoring entry {number} of {file}: {error}. `aiter-lite tune` replaces it.")
    return None


def faults(file: Path, entries: list[Entry]) -> Iterator[str]:
    """A message for each entry that no call can ask for."""
    seen: list[tuned_query.Subject | None] = []
    for number, entry in enumerate(entries, start=1):
        try:
            subject = tuned_query.subject(entry["arch"], entry["query"])
        except ValueError as error:
            subject = None
            yield f"Ignoring entry {number} of {file}: {error}."
        if subject and subject in seen:
            yield f"Entry {number} of {file} is for the same shape as entry {seen.index(subject) + 1}, which is first."
        seen.append(subject)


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
    replaced = list(filter(None, map(_subject, entries)))
    draft = file.with_name(f".{file.name}.{os.urandom(8).hex()}")
    with _locked(file):
        kept = [entry for entry in read(file) if _subject(entry) not in replaced]
        ordered = sorted([*kept, *entries], key=lambda entry: (entry["arch"], json.dumps(entry["query"])))
        try:
            with draft.open("w", encoding="utf-8") as stream:
                print(json.dumps({"format": FORMAT, "entries": ordered}, indent=2), file=stream)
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


def _subject(entry: Entry) -> tuned_query.Subject | None:
    try:
        return tuned_query.subject(entry["arch"], entry["query"])
    except ValueError:
        return None


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """By making a file, which unlike flock also works on every network file system."""
    import filelock  # only `tune` writes

    lock = filelock.SoftFileLock(file.with_name(f".{file.name}.lock"), timeout=LOCK_SECONDS)
    try:
        with lock:
            yield
    except filelock.Timeout as error:
        raise ValueError(f"{file} is locked. If no other `tune` is running, remove {lock.lock_file}") from error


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
    if not isinstance(rows, list) or not 1 <= len(rows) <= MAX_STEPS or any(type(row) is not dict for row in rows):
        raise ValueError(f'"rows" must be a list of 1 to {MAX_STEPS} objects')
    steps: Steps = []
    covered = 0
    for number, row in enumerate(rows, start=1):
        words = {name: names.word(value) for name, value in row.items() if isinstance(value, str)}
        fields = Choice._field_defaults | row | words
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
def _read_once(file: Path) -> list[tuple[tuned_query.Subject | None, object]]:
    """Each entry's subject and rows."""
    try:
        entries = read(file)
    except ValueError as error:
        _warn_once(f"{error}. Going on without it.")
        return []
    if not _stand_in.get():  # `tune` stands in a table that it is about to fill
        exists = os.path.exists(file)  # noqa: PTH110
        if exists and not file.stat().st_size:  # as a copy that failed leaves it
            _warn_once(f"{file} is an empty file. Going on without it.")
        elif not exists and file == settings.named_tuning_file():
            _warn_once(f"AITER_LITE_TUNING names {file}, which does not exist. Going on without it.")
    if file != SHIPPED:  # which the tests check, and every first call reads
        for fault in faults(file, entries):
            _warn_once(fault)
    return [(_subject(entry), entry.get("rows")) for entry in entries]


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
