"""What to measure: shapes with random logits, from command-line flags, or real logits from a file."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import safetensors
import torch
from torch import Tensor

from aiter_lite.dispatch import Routing, dtype_name
from aiter_lite.ops import arguments, module_topk
from aiter_lite.target import target_of

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
INPUT_SETS = 8  # calls cycle through these, so that large inputs do not stay in the cache
MOST_LOGITS = 2**28  # in one input; the float64 check needs some 50 bytes for each
TOKENS = [1, 64, 1024, 16384]
STANDARD_ROUTINGS = [
    Routing(torch.bfloat16, 128, 1, "sigmoid"),
    Routing(torch.bfloat16, 128, 8, "softmax", renormalize=True),
    Routing(torch.bfloat16, 256, 8, "softmax", renormalize=True),
    Routing(torch.float32, 256, 8, "softmax", renormalize=True),
    Routing(torch.bfloat16, 512, 10, "softmax", renormalize=True),
]


@dataclass(frozen=True)
class Case:
    routing: Routing
    tokens: int
    real: Tensor | None = field(default=None, compare=False)  # [layers, tokens, E]

    def __post_init__(self) -> None:
        experts = arguments.integer("--num-experts", self.routing.num_experts, 1, module_topk.MOST_EXPERTS)
        module_topk.check_k("--topk", self.routing.k, experts)
        arguments.integer("--num-tokens", self.tokens, 1, MOST_LOGITS // experts, f" with {experts} experts")

    def inputs(self, device: torch.device) -> list[Tensor]:
        if self.real is not None:
            rows = torch.arange(self.tokens) % self.real.shape[1]
            return [layer[rows].to(device, self.routing.dtype) for layer in self.real]
        generator = torch.Generator(device).manual_seed(0)
        shape = (self.tokens, self.routing.num_experts)
        return [
            torch.randn(shape, generator=generator, device=device).to(self.routing.dtype) for _ in range(INPUT_SETS)
        ]


def add_shape_flags(parser: argparse.ArgumentParser) -> None:
    """aiter's flags, each a comma list, and the device."""
    counts = comma_list(_count)
    parser.add_argument("--num-tokens", type=counts, metavar="T,...", help="rows of logits")
    parser.add_argument("--num-experts", type=counts, metavar="E,...", help="columns of logits")
    parser.add_argument("--topk", type=counts, metavar="K,...", help="experts picked for each token")
    parser.add_argument("--dtype", type=comma_list(_dtype), metavar="D,...", help="fp32, fp16 or bf16")
    parser.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N (default: %(default)s)",
    )
    parser.add_argument(
        "--renormalize",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether softmax weights are renormalised (default: they are)",
    )


def random_cases(scores: Sequence[str], flags: argparse.Namespace) -> list[Case]:
    """Every combination of the flags' values. With no --num-experts, --topk or --dtype, the standard shapes."""
    if flags.num_experts or flags.topk or flags.dtype:
        routings = _routings(scores, flags, flags.num_experts or [128], torch.bfloat16)
    else:
        routings = [routing for routing in STANDARD_ROUTINGS if routing.score in scores]
        routings = [routing._replace(renormalize=routing.renormalize and flags.renormalize) for routing in routings]
    return [Case(routing, tokens) for routing in routings for tokens in flags.num_tokens or TOKENS]


def real_cases(path: Path, scores: Sequence[str], flags: argparse.Namespace) -> list[Case]:
    """Each layer of the file is one input. Its rows are cut or repeated to reach --num-tokens."""
    if flags.num_experts:
        raise ValueError("--num-experts cannot go with --logits, whose last dimension gives it")
    logits = _read_logits(path)
    routings = _routings(scores, flags, [logits.shape[-1]], logits.dtype)
    return [Case(routing, tokens, logits) for routing in routings for tokens in flags.num_tokens or [logits.shape[1]]]


def comma_list(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _routings(
    scores: Sequence[str], flags: argparse.Namespace, experts: list[int], dtype: torch.dtype
) -> list[Routing]:
    routings = [
        Routing(dtype, num_experts, k, score, score == "softmax" and flags.renormalize)
        for score, dtype, num_experts in itertools.product(scores, flags.dtype or [dtype], experts)
        for k in flags.topk or [min(8, num_experts)]
    ]
    # A sweep may cross a large k with a small E. If nothing else is left, Case reports it.
    return [routing for routing in routings if routing.k <= routing.num_experts] or routings


def _read_logits(path: Path) -> Tensor:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            if "router_logits" not in names and len(names) != 1:
                raise ValueError(
                    f"{path} must hold a tensor named router_logits, or only one tensor; it has {names[:8]}"
                )
            logits: Tensor = file.get_tensor("router_logits" if "router_logits" in names else names[0])
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {path} as a safetensors file: {error}") from error
    module_topk.count_experts(f"the logits in {path}", logits)
    if logits.ndim < 2 or not logits.numel():
        raise ValueError(f"the logits in {path} must have shape [..., tokens, experts], got {list(logits.shape)}")
    return logits.reshape(-1, *logits.shape[-2:])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected positive integers separated by commas, got {text!r}")
    return int(text)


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
