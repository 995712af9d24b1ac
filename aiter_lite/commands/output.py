"""Results go to stdout, as text or JSON; progress and errors go to stderr."""

import argparse
import json
import sys
from collections.abc import Sequence

Cells = dict[str, str]


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def show(flags: argparse.Namespace, data: object, text: str) -> None:
    print(json.dumps(data, indent=2, default=str) if flags.json else text, flush=True)


def complain(flags: argparse.Namespace, message: object) -> None:
    print(f"aiter-lite {flags.command}: error: {message}", file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB"


def table(rows: Sequence[Cells], left: bool = False) -> str:
    headers = _headers(rows)
    lines = [tuple(headers), *(tuple(row.get(header, "-") for header in headers) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    justify = str.ljust if left else str.rjust
    return "\n".join("  ".join(map(justify, line, widths)).rstrip() for line in dict.fromkeys(lines))


def _headers(rows: Sequence[Cells]) -> list[str]:
    """Rows differ in their columns. A new header goes before the one that follows it in its row."""
    headers: list[str] = []
    for row in sorted(rows, key=len, reverse=True):
        place = len(headers)
        for header in reversed(row):
            if header not in headers:
                headers.insert(place, header)
            place = headers.index(header)
    return headers
