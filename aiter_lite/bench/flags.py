"""The flags that choose what to measure, and their parsers. A flag that is not given is None."""

import argparse
import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

import torch

from aiter_lite.dispatch import dtype_name
from aiter_lite.target import target_of

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SHORT_NAMES = {dtype: short for short, dtype in DTYPES.items()}


def add_op(parser: argparse.ArgumentParser, operators: Collection[str]) -> None:
    def operator(text: str) -> str:
        if text not in operators:
            raise argparse.ArgumentTypeError(f"expected {', '.join(operators)}, got {text!r}")
        return text

    parser.add_argument("--op", type=_comma_list(operator), metavar="OP,...", help=", ".join(operators))


def add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--topk", type=_comma_list(_k), metavar="K,...", help="picks from each row")
    # Spelt out, since --top-p would make these abbreviations of --topk ambiguous.
    parser.add_argument("--t", "--to", "--top", dest="topk", type=_comma_list(_k), help=argparse.SUPPRESS)
    parser.add_argument("--dtype", type=_comma_list(_dtype), metavar="D,...", help="fp32, fp16 or bf16")
    parser.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )


def add_routing(parser: argparse.ArgumentParser, description: str) -> list[argparse.Action]:
    """aiter's flags."""
    add, counts = parser.add_argument_group("routing", description).add_argument, _comma_list(_count)
    return [
        add("--num-tokens", type=counts, metavar="T,...", help="rows of logits"),
        add("--num-experts", type=counts, metavar="E,...", help="columns of logits"),
        add(
            "--renormalize",
            action=argparse.BooleanOptionalAction,
            help="whether softmax weights are renormalised (default: they are)",
        ),
    ]


def add_vocab(parser: argparse.ArgumentParser, description: str) -> list[argparse.Action]:
    add, counts = parser.add_argument_group("vocabulary", description).add_argument, _comma_list(_count)
    return [
        add("--batch", type=counts, metavar="B,...", help="rows of logits"),
        add("--vocab", type=counts, metavar="V,...", help="columns of logits"),
        add("--top-p", type=_comma_list(_share), metavar="P,...", help="of sample and mask_logits; 1 for none"),
        add("--per-row", action="store_true", default=None, help="pass their options as tensors, not numbers"),
    ]


def _comma_list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected positive integers separated by commas, got {text!r}")
    return int(text)


def _k(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected numbers from 0 to 1 separated by commas, got {text!r}")


def _dtype(text: str) -> torch.dtype:
    for short, dtype in DTYPES.items():
        if text in (short, dtype_name(dtype)):
            return dtype
    raise argparse.ArgumentTypeError(f"expected {', '.join(DTYPES)}, got {text!r}")


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"torch sees {torch.cuda.device_count()} GPUs, so there is no {text}")
        target_of(device, "it")
    except (RuntimeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return device
