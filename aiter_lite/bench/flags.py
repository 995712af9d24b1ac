"""The flags that choose what to measure, and their parsers. A flag that is not given is None."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from aiter_lite import names
from aiter_lite.commands import parsing
from aiter_lite.commands.parsing import comma_list, count
from aiter_lite.target import is_supported, target_of

_AMD_NAMES = ("hip", "rocm")  # that an owner may try


def add_op(parser: argparse.ArgumentParser, operators: Collection[str]) -> None:
    parser.add_argument("--op", type=comma_list(parsing.one_of(operators)), metavar="OP,...", help=", ".join(operators))


def add_shared(parser: argparse.ArgumentParser) -> None:
    ks = comma_list(parsing.count_or_zero)
    parser.add_argument("--topk", type=ks, metavar="K,...", help="picks from each row")
    # Spelt out, since --top-p would make these abbreviations of --topk ambiguous.
    parser.add_argument("--t", "--to", "--top", dest="topk", type=ks, help=argparse.SUPPRESS)
    parser.add_argument("--dtype", type=comma_list(parsing.dtype), metavar="D,...", help="fp32, fp16 or bf16")
    add_device(parser, _device)


def add_device(parser: argparse.ArgumentParser, parse: Callable[[str], torch.device]) -> None:
    parser.add_argument(
        "--device",
        type=parse,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda:N for a GPU of NVIDIA or AMD, or cuda for the first that has kernels (default: %(default)s)",
    )


def add_routing(parser: argparse.ArgumentParser, description: str | None) -> list[argparse.Action]:
    """aiter's flags."""
    add, counts = parser.add_argument_group("routing", description).add_argument, comma_list(count)
    return [
        add("--num-tokens", type=counts, metavar="T,...", help="rows of logits"),
        add("--num-experts", type=counts, metavar="E,...", help="columns of logits"),
        add(
            "--renormalize",
            action=argparse.BooleanOptionalAction,
            help="whether weights are renormalised (default: they are, but never topk_sigmoid's)",
        ),
    ]


def add_model(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    text = f"the routers of {parsing.model_names()}"
    return [parser.add_argument("--model", type=parsing.model_list, metavar="NAME,...", help=text)]


def add_groups(parser: argparse.ArgumentParser, description: str) -> list[argparse.Action]:
    add, counts = parser.add_argument_group("model-specific routing", description).add_argument, comma_list(count)
    return [
        add("--num-groups", type=counts, metavar="G,...", help="equal runs of experts"),
        add("--topk-groups", type=counts, metavar="N,...", help="groups to pick from (default: half of them)"),
    ]


def add_align(parser: argparse.ArgumentParser, description: str) -> list[argparse.Action]:
    add = parser.add_argument_group("moe_align", description).add_argument
    return [add("--block-size", type=comma_list(count), metavar="N,...", help="an expert's run is padded to these")]


def add_sum(parser: argparse.ArgumentParser, description: str) -> list[argparse.Action]:
    add = parser.add_argument_group("moe_sum", description).add_argument
    # Spelt out, since --hidden-size would make this abbreviation of --help ambiguous.
    add("--h", action="help", help=argparse.SUPPRESS)
    text = "columns of an expert's output, or of gate's input"
    return [add("--hidden-size", type=comma_list(count), metavar="H,...", help=text)]


def add_vocab(parser: argparse.ArgumentParser, description: str) -> list[argparse.Action]:
    add, counts = parser.add_argument_group("vocabulary", description).add_argument, comma_list(count)
    # Spelt out, since --block-size would make this abbreviation of --batch ambiguous.
    add("--b", dest="batch", type=counts, help=argparse.SUPPRESS)
    return [
        add("--batch", type=counts, metavar="B,...", help="rows of logits"),
        add("--vocab", type=counts, metavar="V,...", help="columns of logits"),
        add("--top-p", type=comma_list(_share), metavar="P,...", help="of sample and mask_logits; 1 for none"),
        add("--per-row", action="store_true", default=None, help="pass their options as tensors, not numbers"),
    ]


def add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--chart", type=_chart_path, metavar="FILE.svg", help="also draw the device times")
    text = "measure nothing: print a saved --json run as Markdown tables, and draw it if --chart is given"
    add("--from", dest="saved", type=parsing.path, metavar="FILE.json", help=text)


def _chart_path(text: str) -> Path:
    """Tried now, since measuring takes minutes."""
    typed = parsing.path(text)
    try:
        path = Path(os.path.realpath(typed))
        if not typed.name.lower().endswith(".svg"):
            raise ValueError("its name must end in .svg")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError("it is not a writable file")
        tempfile.TemporaryFile(dir=path.parent).close()
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot write {text}: {getattr(error, 'strerror', error)}") from error
    return path


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected numbers from 0 to 1 separated by commas, got {text!r}")


def any_device(text: str) -> torch.device:
    """Also one of another kind, for which there are no kernels."""
    text = names.word(text)
    if text.partition(":")[0] in ("cpu", "cuda", "meta", *_AMD_NAMES):
        return _device(text)
    try:
        return torch.empty(1, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:  # each kind of device has its own way to be absent
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {error}".splitlines()[0]) from error


def _device(text: str) -> torch.device:
    text = names.word(text)
    try:
        if text.partition(":")[0] in _AMD_NAMES:
            raise ValueError(f"torch calls AMD's GPUs cuda and cuda:N too, got {text}")
        device = torch.device(text)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"torch sees {torch.cuda.device_count()} GPUs, so there is no {text}")
        if text == "cuda" and not is_supported(device):
            device = parsing.usable_gpus()[0]
        target_of(device, "it")
    except (RuntimeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return device
