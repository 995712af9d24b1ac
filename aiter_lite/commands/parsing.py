"""Parsers for the values of flags."""

import argparse
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import torch

from aiter_lite import models, names
from aiter_lite.dispatch import DTYPES
from aiter_lite.target import is_supported

T = TypeVar("T")


def comma_list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if names.word(text) not in choices:
            raise argparse.ArgumentTypeError(f"expected {', '.join(choices)}, got {text!r}")
        return names.word(text)

    return choice


def count(text: str) -> int:
    return _positive(text, "positive integers separated by commas")


def single_count(text: str) -> int:
    return _positive(text, "a positive integer")


def _positive(text: str, expected: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")
    return int(text)


def path(text: str) -> Path:
    try:
        return names.path("the path", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def folder(text: str) -> Path:
    """One that may not exist yet."""
    if not text or (os.path.lexists(found := path(text)) and not found.is_dir()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return found.absolute()


def existing_folder(text: str) -> Path:
    if not (found := folder(text)).exists():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return found


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def dtype(text: str) -> torch.dtype:
    try:
        return names.dtype("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected {', '.join(DTYPES)}, got {text!r}") from error


def model_names() -> str:
    return f"{', '.join(models.table())}, or all"


def model_list(text: str) -> list[models.Model]:
    chosen = comma_list(names.word)(text)
    if unknown := [name for name in chosen if name not in (*models.table(), "all")]:
        raise argparse.ArgumentTypeError(f"expected {model_names()}, got {unknown[0]!r}")
    return [models.table()[name] for name in (models.table() if "all" in chosen else chosen)]


def usable_gpus() -> list[torch.device]:
    """Those with kernels, which an integrated one may lack. If none has any, all, so that `target_of` says why."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return list(filter(is_supported, gpus)) or gpus
