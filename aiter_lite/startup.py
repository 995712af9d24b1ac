"""Keeps importing the package short."""

import contextlib
import gc
from collections.abc import Iterator

import torch  # noqa: F401 - before the pause, or its objects would all be young, and the next collection long


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Our few objects can set off a full collection of torch's many, which takes as long as our whole import."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
