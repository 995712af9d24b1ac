"""A progress bar on stderr, if that is a terminal."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

T = TypeVar("T")


def track(items: Iterable[T], doing: str, total: int, ticking: bool = False) -> Iterator[T]:
    """Unless it is `ticking` it is drawn only between items, since a thread would disturb timings."""
    console, columns = Console(stderr=True), (doing, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, auto_refresh=ticking, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        for item in items:
            yield item
            bar.update(task, advance=1, refresh=True)
