"""`moe_align` on one shape, beside plain torch and the peers, and the shapes that the flags ask for."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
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
MOST_PAIRWISE_IDS = 64  # that SGLang gives its Triton kernel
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

    @property
    def bytes_moved(self) -> int:
        return 4 * (self.tokens * self.k + self._blocks * (self.block_size + 1) + 1)

    def built_for(self) -> dict[str, object]:
        return {"op": "moe_align", "num_experts": self.experts}

    def called_with(self) -> dict[str, object]:
        return {"topk": self.k, "block_size": self.block_size, "num_tokens": self.tokens}

    def inputs(self, device: torch.device) -> list[Tensor]:
        """The picks of random logits, so a row's ids are distinct."""
        return [x.topk(self.k).indices.int() for x in random_inputs(self.tokens, self.experts, torch.float32, device)]

    def check(self, ids: Tensor) -> None:
        self.compare(ids, self._ours(ids.device)(ids))

    def compare(self, ids: Tensor, results: Sequence[Tensor]) -> None:
        expected = reference_align.moe_align(ids, self.experts, self.block_size)
        names = "sorted_token_ids", "expert_ids", "num_tokens_post_pad"
        for name, *pair in zip(names, results, expected, strict=True):
            got, wanted = (values.view(self._blocks if len(values) > 1 else 1, -1) for values in pair)
            reference.require(got == wanted, f"{name} differ", got, wanted)

    def calls(self, device: torch.device) -> dict[str, Call]:
        return {"aiter_lite": self._ours(device), "torch": self._torch(device)}

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        """SGLang has two more kernels for few ids."""
        makers = {"vllm": self._vllm, "sglang": self._sglang}
        if self.tokens * self.k <= MOST_PAIRWISE_IDS:
            makers["sglang_small"] = self._sglang_small
        if self.tokens == 1:
            makers["sglang_single"] = self._sglang_single
        return {name: functools.partial(make, device) for name, make in makers.items()}

    def outputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        return self._poisoned(self._blocks * self.block_size, device)

    @property
    def _blocks(self) -> int:
        return -(-(self.tokens * self.k + self.experts * (self.block_size - 1)) // self.block_size)

    def _poisoned(self, length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        full = functools.partial(torch.full, fill_value=-7, dtype=torch.int32, device=device)
        return full((length,)), full((-(-length // self.block_size),)), full((1,))

    def _ours(self, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
        experts, block_size, out = self.experts, self.block_size, self.outputs(device)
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

    def _peer_length(self, experts: int) -> int:
        """Their buffers are shorter than ours when there are fewer ids than experts."""
        count = self.tokens * self.k
        return count + min(count, experts) * (self.block_size - 1)

    def _vllm(self, device: torch.device) -> Call:
        operators, experts, block_size = vllm_library.operators(), self.experts, self.block_size
        out = self._poisoned(self._peer_length(experts), device)
        return lambda ids: operators.moe_align_block_size(ids, experts, block_size, *out, None, None)

    def _sglang(self, device: torch.device) -> Call:
        from sglang.kernels.ops.moe.moe_align import moe_align_block_size

        buckets, block_size = self.experts + 1, self.block_size  # one is for the id -1
        # It pads four ids at a time, so the buffer is rounded up.
        length = -(-self._peer_length(buckets) // 4) * 4
        out, sums = self._poisoned(length, device), torch.zeros(buckets + 1, dtype=torch.int32, device=device)
        return lambda ids: moe_align_block_size(ids, buckets, block_size, *out, sums, True)

    def _sglang_small(self, device: torch.device) -> Call:
        from sglang.kernels.ops.moe.moe_align_small_numel import moe_align_small_numel

        buckets, block_size = self.experts + 1, self.block_size
        out = self._poisoned(self._peer_length(buckets), device)
        return lambda ids: moe_align_small_numel(ids, buckets, block_size, *out)

    def _sglang_single(self, device: torch.device) -> Call:
        from sglang.kernels.ops.moe.moe_align_single_token import moe_align_single_token

        return lambda ids: moe_align_single_token(ids, self.block_size)


def choose(flags: argparse.Namespace) -> list[AlignCase]:
    pairs = [(experts, k) for experts in flags.num_experts or [EXPERTS] for k in flags.topk or [min(K, experts)]]
    # A sweep may cross a large k with a small E. If nothing else is left, AlignCase reports it.
    pairs = [(experts, k) for experts, k in pairs if k <= experts] or pairs
    shapes = itertools.product(pairs, flags.block_size or [BLOCK_SIZE], flags.num_tokens or TOKENS)
    return [AlignCase(experts, k, block_size, tokens) for (experts, k), block_size, tokens in shapes]
