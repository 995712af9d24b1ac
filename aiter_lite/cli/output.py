"""Results go to stdout, as text or JSON; progress and errors go to stderr."""

import argparse
import io
import json
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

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
    """A row that is there twice is shown once."""
    headers, text = _headers(rows), io.StringIO()
    grid = Table(*(Column(each, justify="left" if left else "right") for each in headers), box=None, pad_edge=False)
    for cells in dict.fromkeys(tuple(row.get(header, "-") for header in headers) for row in rows):
        grid.add_row(*cells)
    Console(file=text, width=10**6, color_system=None, markup=False, emoji=False).print(grid)  # never wrapped
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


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
