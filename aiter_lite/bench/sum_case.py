"""`moe_sum` on one shape, beside `torch.sum` and vLLM, and the shapes that the flags ask for."""

import argparse
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import reference, reference_align
from aiter_lite.bench import vllm_library
from aiter_lite.bench.logits import INPUT_SETS
from aiter_lite.bench.timing import Call, is_amd
from aiter_lite.dispatch import SHORT_NAMES, Aligning
from aiter_lite.ops import arguments, module_gate

K, HIDDEN_SIZE, TOKENS = 8, 7168, [1, 64, 1024, 4096]
MOST_ELEMENTS = 2**30  # in one input
CYCLED_BYTES = 2**28  # more than a cache holds, so further inputs would add nothing
AMD_CYCLED_BYTES = 2**30  # an MI300's last cache holds all of the above
HELP = f"By default --topk {K}, a hidden size of {HIDDEN_SIZE}, bf16, and {','.join(map(str, TOKENS))} tokens."


@dataclass(frozen=True)
class SumCase:
    dtype: torch.dtype
    k: int
    hidden_size: int
    tokens: int

    real = None

    def __post_init__(self) -> None:
        context = f" for moe_sum with --topk {self.k}"
        arguments.integer("--topk", self.k, 1, module_gate.MOST_EXPERTS, " for moe_sum")
        arguments.integer("--hidden-size", self.hidden_size, 1, MOST_ELEMENTS // self.k, context)
        most = MOST_ELEMENTS // (self.k * self.hidden_size)
        arguments.integer("--num-tokens", self.tokens, 1, most, f"{context} and --hidden-size {self.hidden_size}")

    @property
    def module(self) -> Aligning:
        return Aligning("moe_sum", self.dtype)

    @property
    def bytes_moved(self) -> int:
        return self.tokens * (self.k + 1) * self.hidden_size * self.dtype.itemsize

    def built_for(self) -> dict[str, object]:
        return {"op": "moe_sum", "dtype": SHORT_NAMES[self.dtype]}

    def called_with(self) -> dict[str, object]:
        return {"topk": self.k, "hidden_size": self.hidden_size, "num_tokens": self.tokens}

    def inputs(self, device: torch.device) -> list[Tensor]:
        generator, shape = torch.Generator(device).manual_seed(0), (self.tokens, self.k, self.hidden_size)
        sets = min(INPUT_SETS, -(-(AMD_CYCLED_BYTES if is_amd(device) else CYCLED_BYTES) // self.bytes_moved))
        return [torch.randn(shape, generator=generator, dtype=self.dtype, device=device) for _ in range(sets)]

    def check(self, input: Tensor) -> None:
        output, expected = self._poisoned(input.device), reference_align.moe_sum(input)
        aiter_lite.moe_sum(input, output)
        reference.require(output == expected, "sums differ", output, expected)

    def calls(self, device: torch.device) -> dict[str, Call]:
        output = self._poisoned(device)
        return {
            "aiter_lite": lambda input: aiter_lite.moe_sum(input, output),
            "torch": lambda input: torch.sum(input, dim=1, out=output),
        }

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        return {"vllm": functools.partial(self._vllm, device)}

    def _poisoned(self, device: torch.device) -> Tensor:
        return torch.full((self.tokens, self.hidden_size), torch.nan, dtype=self.dtype, device=device)

    def _vllm(self, device: torch.device) -> Call:
        operators, output = vllm_library.operators(), self._poisoned(device)
        return lambda input: operators.moe_sum(input, output, None, None)


def choose(flags: argparse.Namespace) -> list[SumCase]:
    sizes = flags.topk or [K], flags.hidden_size or [HIDDEN_SIZE], flags.num_tokens or TOKENS
    return [SumCase(*shape) for shape in itertools.product(flags.dtype or [torch.bfloat16], *sizes)]
