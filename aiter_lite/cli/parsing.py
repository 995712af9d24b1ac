"""Parsers for the values of flags, and the flags that several commands have."""

import argparse
import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch

from aiter_lite.core import models, names, registry
from aiter_lite.core.fields import Field
from aiter_lite.core.target import is_supported, target_of
from aiter_lite.jit.parallel import default_jobs

T = TypeVar("T")

_AMD_NAMES = ("hip", "rocm")  # that an owner may try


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
        raise argparse.ArgumentTypeError(f"expected {', '.join(names.SHORT_NAMES.values())}, got {text!r}") from error


def share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected numbers from 0 to 1 separated by commas, got {text!r}")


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


def any_device(text: str) -> torch.device:
    """Also one of another kind, for which there are no kernels."""
    text = names.word(text)
    if text.partition(":")[0] in ("cpu", "cuda", "meta", *_AMD_NAMES):
        return device_with_kernels(text)
    try:
        return torch.empty(1, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:  # each kind of device has its own way to be absent
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {error}".splitlines()[0]) from error


def device_with_kernels(text: str) -> torch.device:
    text = names.word(text)
    try:
        if text.partition(":")[0] in _AMD_NAMES:
            raise ValueError(f"torch calls AMD's GPUs cuda and cuda:N too, got {text}")
        device = torch.device(text)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"torch sees {torch.cuda.device_count()} GPUs, so there is no {text}")
        if text == "cuda" and not is_supported(device):
            device = usable_gpus()[0]
        target_of(device, "it")
    except (RuntimeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return device


def add_device(parser: argparse.ArgumentParser, parse: Callable[[str], torch.device]) -> None:
    others = "; or any other device of torch" * (parse is any_device)
    parser.add_argument(
        "--device",
        type=parse,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help=f"cpu; cuda:N for a GPU of NVIDIA or AMD; cuda for the first with kernels{others} (default: %(default)s)",
    )


def add_op(add: Callable[..., object], text: str) -> None:
    ops = list(registry.aliases())
    add("--op", type=comma_list(one_of(ops)), action="extend", metavar="OP,...", help=f"{text} {', '.join(ops)}")


def add_in_engine(add: Callable[..., object]) -> None:
    text = "time a call as an engine makes it: once a layer, with cold caches and between other kernels, not in a loop"
    add("--in-engine", action="store_true", help=text)


def add_jobs(parser: argparse.ArgumentParser) -> None:
    text = "builds at once (default: %(default)s)"
    parser.add_argument("-j", "--jobs", type=single_count, default=default_jobs(), metavar="N", help=text)


def add_options(add: Callable[..., object], options: Iterable[tuple[str, Field]]) -> None:
    """A flag for each name, which gives a list. Operators that have the same option share it."""
    sharing: dict[str, list[Field]] = {}
    for name, field in options:
        sharing.setdefault(name, []).append(field)
    for name, (first, *others) in sharing.items():
        marks = [field.option for field in (first, *others) if field.option]
        given: dict[str, Any] = {
            "dest": f"option_{name}",
            "help": next((each.help for each in marks if each.help), None),
        }
        if bool in first.types:
            add(names.flag(name), action=argparse.BooleanOptionalAction, **given)
            continue
        parsers: dict[object, Callable[[str], object]] = {
            torch.dtype: _dtype_or_none if type(None) in first.types else dtype,
            int: count if min(each.least for each in marks) else count_or_zero,
            float: share if marks[0].most == 1 else float,
            str: one_of(list(dict.fromkeys(word for each in marks for word in each.choices))),
        }
        add(names.flag(name), type=comma_list(parsers[first.kind]), action="extend", metavar="X,...", **given)


def given_options(flags: argparse.Namespace) -> dict[str, list[Any]]:
    """Those of `add_options` that are on the command line."""
    given = {n.removeprefix("option_"): v for n, v in vars(flags).items() if n.startswith("option_") and v is not None}
    return {name: value if isinstance(value, list) else [value] for name, value in given.items()}


def _dtype_or_none(text: str) -> torch.dtype | None:
    return None if names.word(text) == "none" else dtype(text)
