"""The cases of `moe_align` and `moe_sum` in `aiter-lite check`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import capability, reference_align
from aiter_lite.bench.hard_inputs import randint, randn, random_bits
from aiter_lite.bench.trial import Layout, Tensors, around_thresholds, edges, laid_out, poisoned
from aiter_lite.dispatch import DTYPES, Aligning, dtype_name
from aiter_lite.ops.module_gate import MOST_EXPERTS
from aiter_lite.reference import require
from aiter_lite.target import Target

BLOCK_SIZE = 16
MANY_IDS, MANY_EXPERTS = 50001, 1100  # on a GPU a block then takes several slices, and several passes
SLOTS, HIDDEN_SIZE = 9, 1032  # one more than a GPU loads at once; and 16-byte vectors that fill no block


@dataclass(frozen=True)
class AlignCheck:
    module: Aligning
    count: int = 2001  # of ids
    ids: str = "random"  # or "mapped", or "equal"

    op = "moe_align"

    def called_with(self) -> dict[str, object]:
        return {"num_ids": self.count, "ids": self.ids}

    def inputs(self) -> Tensors:
        experts = self.module.num_experts
        if self.ids == "equal":
            return {"topk_ids": torch.full((self.count, 1), experts - 1, dtype=torch.int32)}
        ids = _ids(experts, self.count, 1)
        return (
            {"topk_ids": ids, "expert_map": _ids(experts, experts)} if self.ids == "mapped" else {"topk_ids": ids.int()}
        )

    def outputs(self) -> list[Tensor]:
        blocks = -(-(self.count + self.module.num_experts * (BLOCK_SIZE - 1)) // BLOCK_SIZE)
        return [poisoned(length, dtype=torch.int32) for length in (blocks * BLOCK_SIZE, blocks, 1)]

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        out = outputs[0], outputs[1], outputs[2]
        aiter_lite.moe_align(num_experts=self.module.num_experts, block_size=BLOCK_SIZE, out=out, **inputs)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        expected = reference_align.moe_align(num_experts=self.module.num_experts, block_size=BLOCK_SIZE, **inputs)
        widths = {"sorted_token_ids": BLOCK_SIZE, "expert_ids": 1, "num_tokens_post_pad": 1}
        for (name, width), *pair in zip(widths.items(), outputs, expected, strict=True):
            got, wanted = (values.view(-1, width) for values in pair)
            require(got == wanted, f"{name} differ", got, wanted)


@dataclass(frozen=True)
class SumCheck:
    dtype: torch.dtype
    tokens: int = 13
    layout: Layout = "packed"
    skips: bool = False  # some slots, by their ids

    op = "moe_sum"

    @property
    def module(self) -> Aligning:
        return Aligning(self.op, self.dtype)

    def called_with(self) -> dict[str, object]:
        return {"num_tokens": self.tokens, "layout": self.layout, "skips": self.skips}

    def inputs(self) -> Tensors:
        """The tokens take turns: ordinary sums, subnormal ones, those that may overflow, and any bits."""
        shape, limits = (SLOTS, HIDDEN_SIZE), torch.finfo(self.dtype)
        kinds = [(randn(*shape) * size).to(self.dtype) for size in (1.0, limits.tiny / 4, limits.max / 4)]
        hard = torch.stack([*kinds, random_bits(*shape, dtype=self.dtype)])
        inputs = {"input": laid_out(hard[torch.arange(self.tokens) % len(hard)], self.layout)}
        return inputs | (
            {"topk_ids": _ids(8, self.tokens, SLOTS).int(), "expert_map": _ids(8, 8)} if self.skips else {}
        )

    def outputs(self) -> list[Tensor]:
        return [poisoned(self.tokens, HIDDEN_SIZE, dtype=self.dtype, gap=8 if self.layout == "packed" else 3)]

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        aiter_lite.moe_sum(output=outputs[0], **inputs)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        got, wanted = outputs[0], reference_align.moe_sum(**inputs)
        require((got == wanted) | (got.isnan() & wanted.isnan()), "sums differ", got, wanted)


def cases(target: Target) -> Iterator[AlignCheck | SumCheck]:
    ranges = [row.experts for row in capability.table()["moe_align"] if row.backend == target.backend]
    for experts in dict.fromkeys([256, *edges(ranges, MANY_EXPERTS, MOST_EXPERTS)]):
        module = Aligning("moe_align", None, experts)
        yield from (AlignCheck(module, ids=ids) for ids in ("random", "mapped", "equal"))
        for count in [1, MANY_IDS, *around_thresholds(capability.variants("moe_align", target, "none", experts))]:
            yield AlignCheck(module, count)
    for dtype in DTYPES.values():
        yield from [SumCheck(dtype), SumCheck(dtype, skips=True)]
        yield from [SumCheck(dtype, layout="unaligned"), SumCheck(dtype, layout="strided", skips=True)]
        for tokens in around_thresholds(capability.variants("moe_sum", target, dtype_name(dtype))):
            yield SumCheck(dtype, tokens)


def _ids(experts: int, *shape: int) -> Tensor:
    """Some are out of range."""
    spare = experts // 20 + 1
    return randint(-spare, experts + spare, *shape, seed=len(shape))
