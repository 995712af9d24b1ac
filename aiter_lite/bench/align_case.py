"""`moe_align` on one shape, beside plain torch and vLLM, and the shapes that the flags ask for."""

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
from aiter_lite.bench.logits import MOST_LOGITS, random_inputs
from aiter_lite.bench.routing_cases import TOKENS, check_shape
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Aligning
from aiter_lite.ops import arguments

EXPERTS, K, BLOCK_SIZE = 256, 8, 64
HELP = f"By default {EXPERTS} experts, --topk {K}, blocks of {BLOCK_SIZE}, and {','.join(map(str, TOKENS))} tokens."


@dataclass(frozen=True)
class AlignCase:
    experts: int
    k: int
    block_size: int
    tokens: int

    real = None

    def __post_init__(self) -> None:
        check_shape(self.experts, self.k, self.tokens)
        most = MOST_LOGITS // self.experts
        arguments.integer("--block-size", self.block_size, 1, most, f" with {self.experts} experts")

    @property
    def module(self) -> Aligning:
        return Aligning("moe_align", None, self.experts)

    def built_for(self) -> dict[str, object]:
        return {"op": "moe_align", "num_experts": self.experts}

    def called_with(self) -> dict[str, object]:
        return {"topk": self.k, "block_size": self.block_size, "num_tokens": self.tokens}

    def inputs(self, device: torch.device) -> list[Tensor]:
        """The picks of random logits, so a row's ids are distinct."""
        return [x.topk(self.k).indices.int() for x in random_inputs(self.tokens, self.experts, torch.float32, device)]

    def check(self, ids: Tensor) -> None:
        results = self._ours(ids.device)(ids)
        expected = reference_align.moe_align(ids, self.experts, self.block_size)
        names = "sorted_token_ids", "expert_ids", "num_tokens_post_pad"
        for name, *pair in zip(names, results, expected, strict=True):
            got, wanted = (values.view(self._blocks if len(values) > 1 else 1, -1) for values in pair)
            reference.require(got == wanted, f"{name} differ", got, wanted)

    def calls(self, device: torch.device) -> dict[str, Call]:
        return {"aiter_lite": self._ours(device), "torch": self._torch(device)}

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        return {"vllm": functools.partial(self._vllm, device)}

    @property
    def _longest(self) -> int:
        return self.tokens * self.k + self.experts * (self.block_size - 1)

    @property
    def _blocks(self) -> int:
        return -(-self._longest // self.block_size)

    def _poisoned(self, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        full = functools.partial(torch.full, fill_value=-7, dtype=torch.int32, device=device)
        return full((length,)), full((-(-length // self.block_size),)), full((1,))

    def _ours(self, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
        experts, block_size = self.experts, self.block_size
        out = self._poisoned(self._blocks * block_size, device)
        return lambda ids: aiter_lite.moe_align(ids, experts, block_size, out=out)

    def _torch(self, device: torch.device) -> Call:
        """Unlike the reference it never waits for the GPU, so a graph can hold it."""
        count, length = self.tokens * self.k, self._blocks * self.block_size
        places, block_starts = torch.arange(count, device=device), torch.arange(0, length, self.block_size).to(device)
        bounds = torch.arange(self.experts + 1, dtype=torch.int32, device=device)

        def align(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            experts, positions = ids.flatten().sort(stable=True)
            counts = torch.searchsorted(experts, bounds).diff()
            padding = -counts % self.block_size
            ends, shifts = (counts + padding).cumsum(0), padding.cumsum(0) - padding
            ordered = ids.new_full((length,), count).scatter_(0, places + shifts[experts], positions.int())
            owners = torch.searchsorted(ends, block_starts, right=True, out_int32=True)
            return ordered, owners.masked_fill_(owners == self.experts, -1), ends[-1:].int()

        return align

    def _vllm(self, device: torch.device) -> Call:
        operators, experts, block_size = vllm_library.operators(), self.experts, self.block_size
        # Its buffers are shorter than ours when there are fewer ids than experts.
        count = self.tokens * self.k
        out = self._poisoned(min(self._longest, count * block_size) if count < experts else self._longest, device)
        return lambda ids: operators.moe_align_block_size(ids, experts, block_size, *out, None, None)


def choose(flags: argparse.Namespace) -> list[AlignCase]:
    pairs = [(experts, k) for experts in flags.num_experts or [EXPERTS] for k in flags.topk or [min(K, experts)]]
    # A sweep may cross a large k with a small E. If nothing else is left, AlignCase reports it.
    pairs = [(experts, k) for experts, k in pairs if k <= experts] or pairs
    shapes = itertools.product(pairs, flags.block_size or [BLOCK_SIZE], flags.num_tokens or TOKENS)
    return [AlignCase(experts, k, block_size, tokens) for (experts, k), block_size, tokens in shapes]
