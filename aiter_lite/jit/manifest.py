"""The manifest of the modules that a run used: JSON Lines, to which any number of processes add at once."""

import codecs
import json
from pathlib import Path
from typing import Any, NamedTuple

from aiter_lite.core import inputs
from aiter_lite.core.errors import BuildError
from aiter_lite.jit import locks
from aiter_lite.jit.spec import Spec

FORMAT = 1


class Line(NamedTuple):
    number: int
    arch: object
    options: dict[str, Any]


def read(path: Path) -> list[Line]:
    """Raises ValueError with the line and the cause. The caller checks the archs and options, and names the file."""
    return _parse(inputs.read(path))


def append(path: Path, spec: Spec) -> None:
    """Adds the module's line, unless the manifest has it."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        # Where the lock does nothing a line may only come twice, since each is one write to the end.
        lock = path.resolve().with_name(f".{path.resolve().name}.lock")
        with locks.locked(lock, keep_file=True), path.open("ab", buffering=0) as file:
            found = inputs.read(path)
            before = found[: len(found) - _torn_tail(found)]
            lines = _parse(before)  # first, so that a file that is no manifest is never cut
            if before != found:
                file.truncate(len(before))
            if any((line.arch, line.options) == (spec.target.arch, spec.options) for line in lines):
                return
            text = json.dumps({"format": FORMAT, "arch": spec.target.arch, **spec.options})
            data = (b"\n" if before[-1:] not in (b"", b"\n") else b"") + text.encode() + b"\n"
            if (written := file.write(data)) < len(data):
                file.truncate(file.tell() - written)
                raise ValueError("no space left for a whole line")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BuildError(
            f"Cannot record to {path}: {cause}. AITER_LITE_RECORD must name a manifest or a new file."
        ) from error


def _torn_tail(data: bytes) -> int:
    """The length of a last line that a crash cut short, which must not stop every later run."""
    tail = data.rpartition(b"\n")[2]
    return len(tail) if tail.startswith(b'{"format": %d, "arch"' % FORMAT) and b"}" not in tail else 0


def _parse(data: bytes) -> list[Line]:
    lines = []
    for number, text in enumerate(data.split(b"\n"), start=1):
        if not text.removeprefix(codecs.BOM_UTF8).strip():
            continue
        try:
            options = inputs.json_object(text.decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}; a manifest is UTF-8, with a JSON object on each line") from error
        version = options.pop("format", None)
        if type(version) is not int or version < 1:
            raise ValueError(f'line {number}: not a line of a manifest, which has "format": {FORMAT}, got {version!r}')
        if version > FORMAT:
            raise ValueError(
                f"line {number}: format {version} needs a newer aiter-lite; this one reads format {FORMAT}"
            )
        lines.append(Line(number, options.pop("arch", None), options))
    return lines
