"""Parsers for the values of flags."""

import argparse
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import torch

from aiter_lite import models
from aiter_lite.dispatch import DTYPES, dtype_name
from aiter_lite.target import is_supported

T = TypeVar("T")


def comma_list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"expected {', '.join(choices)}, got {text!r}")
        return text

    return choice


def count(text: str) -> int:
    return _positive(text, "positive integers separated by commas")


def single_count(text: str) -> int:
    return _positive(text, "a positive integer")


def _positive(text: str, expected: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")
    return int(text)


def folder(text: str) -> Path:
    """One that may not exist yet. An empty text is more likely an unset variable than the current folder."""
    if not text or (os.path.lexists(text) and not Path(text).is_dir()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).absolute()


def existing_folder(text: str) -> Path:
    if not (path := folder(text)).exists():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return path


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def dtype(text: str) -> torch.dtype:
    for short, value in DTYPES.items():
        if text in (short, dtype_name(value)):
            return value
    raise argparse.ArgumentTypeError(f"expected {', '.join(DTYPES)}, got {text!r}")


def model_names() -> str:
    return f"{', '.join(models.table())}, or all"


def model_list(text: str) -> list[models.Model]:
    chosen = comma_list(str)(text)
    if unknown := [name for name in chosen if name not in (*models.table(), "all")]:
        raise argparse.ArgumentTypeError(f"expected {model_names()}, got {unknown[0]!r}")
    return [models.table()[name] for name in (models.table() if "all" in chosen else chosen)]


def usable_gpus() -> list[torch.device]:
    """Those with kernels, which an integrated one may lack. If none has any, all, so that `target_of` says why."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return list(filter(is_supported, gpus)) or gpus
