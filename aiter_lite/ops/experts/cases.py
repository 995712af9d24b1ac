"""The cases of `moe_align` and `moe_sum`."""

import functools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.core import arguments, capability
from aiter_lite.core.arguments import FLOAT_DTYPES, MAX_EXPERTS
from aiter_lite.core.fields import Option
from aiter_lite.core.target import Target
from aiter_lite.harness import vllm_library
from aiter_lite.harness.case import Case, Flags, Grid, Makers, Tensors, edges
from aiter_lite.harness.compare import require_equal
from aiter_lite.harness.inputs import (
    CPU,
    INPUT_SETS,
    MAX_LOGITS,
    laid_out,
    normal,
    poisoned,
    randint,
    randn,
    random_bits,
    repeat_rows,
)
from aiter_lite.harness.timing import Call, is_amd
from aiter_lite.ops.experts import reference, rivals
from aiter_lite.ops.experts.declaration import MOE_ALIGN, AlignKey, SumKey

MANY_IDS, MANY_EXPERTS = 50001, 1100  # on a GPU a block then takes several slices, and several passes
MAX_IDS, MAX_ELEMENTS = 2**24, 2**30  # in one input
CYCLED_BYTES = 2**28  # more than a cache holds, so further inputs would add nothing
AMD_CYCLED_BYTES = 2**30  # an MI300's last cache holds all of the above

BlockSize = Annotated[int, Option("an expert's run is padded to a multiple of it")]
HiddenSize = Annotated[int, Option("columns of an expert's output, or of gate's input")]


class AlignCase(Case):
    key: AlignKey
    topk: Annotated[int, Option()] = 1  # so that by default its tokens count ids, as `most_rows` does
    block_size: BlockSize = 64
    ids: str = "random"  # a hard case's may also be "mapped", or "equal"

    GRID: ClassVar[Grid] = {
        "num_experts": [256],
        "topk": lambda chosen: min(8, chosen["num_experts"]),
        "block_size": [64],
    }
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("moe_align", {"num_tokens": [1, 1024]})]

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        experts, shape = self.key.num_experts, (self.tokens, self.topk)
        if self.ids == "equal":
            return {"topk_ids": torch.full(shape, experts - 1, dtype=torch.int32)}
        if self.ids == "mapped":
            return {"topk_ids": _hard_ids(experts, *shape), "expert_map": _hard_ids(experts, experts)}
        if self.hard:
            return {"topk_ids": _hard_ids(experts, *shape).int()}
        if self.topk == 1:
            return {"topk_ids": randint(0, experts, *shape, device=device, seed=seed).int()}
        # The picks of random logits, so that a row's ids are distinct.
        return {"topk_ids": normal(self.tokens, experts, device=device, seed=seed).topk(self.topk).indices.int()}

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        blocks = -(-(self.tokens * self.topk + self.key.num_experts * (self.block_size - 1)) // self.block_size)
        return rivals.lists(blocks * self.block_size, self.block_size, device)

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        experts, size, mapping = self.key.num_experts, self.block_size, inputs.get("expert_map")
        out = outputs[0], outputs[1], outputs[2]
        return lambda ids: aiter_lite.moe_align(ids, experts, size, expert_map=mapping, out=out)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        expected = reference.moe_align(num_experts=self.key.num_experts, block_size=self.block_size, **inputs)
        widths = {"sorted_token_ids": self.block_size, "expert_ids": 1, "num_tokens_post_pad": 1}
        for (name, width), got, wanted in zip(widths.items(), outputs, expected, strict=True):
            require_equal(name, got.view(-1, width), wanted.view(-1, width))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        return {"torch": rivals.torch_align(self.tokens * self.topk, self.key.num_experts, self.block_size, outputs[0])}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return rivals.align_peers(self.tokens, self.topk, self.key.num_experts, self.block_size, outputs[0].device)

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[AlignKey]:
        ranges = [row.when.get("num_experts") for row in capability.table(MOE_ALIGN) if row.backend == target.backend]
        return map(AlignKey, [256, *edges(ranges, MANY_EXPERTS, MAX_EXPERTS)])

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        case = cls(op, key, 2001, hard=True, block_size=16)
        return [case.replace(ids="mapped"), case.replace(ids="equal"), case, *case.resized(1), *case.resized(MANY_IDS)]

    def resized(self, tokens: int) -> list[Self]:
        return [self.replace(tokens=tokens, ids="random")]

    def fitted(self) -> Self:
        arguments.integer("--topk", self.topk, 1, self.key.num_experts, " (the number of experts)")
        return self

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "block_size", MAX_LOGITS // self.key.num_experts
        yield "tokens", MAX_IDS if self.topk == 1 else MAX_LOGITS // self.key.num_experts

    def called_with(self) -> dict[str, object]:
        return {"num_ids": self.tokens, "ids": self.ids} if self.hard else super().called_with()


class SumCase(Case):
    key: SumKey
    topk: Annotated[int, Option()] = 8
    hidden_size: HiddenSize = 7168
    skips: bool = False  # some slots, by their ids

    GRID: ClassVar[Grid] = {
        "dtype": [torch.bfloat16],
        "topk": [8],
        "hidden_size": [7168],
        "num_tokens": [1, 64, 1024, 4096],
    }
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("moe_sum", {"num_tokens": [1, 1024]})]
    SHOWS_BANDWIDTH: ClassVar[bool] = True

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        shape, dtype = (self.topk, self.hidden_size), self.key.dtype
        if not self.hard:
            return {"input": normal(self.tokens, *shape, dtype=dtype, device=device, seed=seed)}
        # The tokens take turns: ordinary sums, subnormal ones, those that may overflow, and any bits.
        kinds = [
            (randn(*shape) * size).to(dtype) for size in (1.0, torch.finfo(dtype).tiny / 4, torch.finfo(dtype).max / 4)
        ]
        slots = repeat_rows(torch.stack([*kinds, random_bits(*shape, dtype=dtype)]), self.tokens)
        skipped = {"topk_ids": _hard_ids(8, self.tokens, self.topk).int(), "expert_map": _hard_ids(8, 8)}
        return {"input": laid_out(slots, self.layout)} | (skipped if self.skips else {})

    def cycled(self, device: torch.device) -> list[Tensor]:
        size = self.tokens * (self.topk + 1) * self.hidden_size * self.key.dtype.itemsize
        sets = min(INPUT_SETS, -(-(AMD_CYCLED_BYTES if is_amd(device) else CYCLED_BYTES) // size))
        return [self.inputs(device, seed)["input"] for seed in range(sets)]

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        gap = self.hard * (8 if self.layout == "packed" else 3)
        return [poisoned(self.tokens, self.hidden_size, dtype=self.key.dtype, gap=gap, device=device)]

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        output, ids, mapping = outputs[0], inputs.get("topk_ids"), inputs.get("expert_map")
        return lambda input: aiter_lite.moe_sum(input, output, ids, mapping)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        require_equal("sums", outputs[0], reference.moe_sum(**inputs))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        return {"torch": functools.partial(torch.sum, dim=1, out=outputs[0])}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        def vllm() -> Call:
            operators, output = vllm_library.operators(), outputs[0]
            return lambda input: operators.moe_sum(input, output, None, None)

        return {"vllm": vllm}

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[SumKey]:
        return map(SumKey, FLOAT_DTYPES)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        # One more slot than a GPU loads at once, and 16-byte vectors that fill no block.
        case = cls(op, key, 13, hard=True, topk=9, hidden_size=1032, skips=True)
        return [
            case,
            case.replace(layout="strided"),
            case.replace(skips=False),
            case.replace(layout="unaligned", skips=False),
        ]

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "topk", MAX_EXPERTS
        yield "hidden_size", MAX_ELEMENTS // self.topk
        yield "tokens", MAX_ELEMENTS // (self.topk * self.hidden_size)

    @classmethod
    def emptiest(cls, device: torch.device) -> tuple[Call, Tensor]:
        """A sum of no slots loads nothing, and stores one zero."""
        nothing, zero = (torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in [(1, 0, 1), (1, 1)])
        return lambda input: aiter_lite.moe_sum(input, zero), nothing

    def called_with(self) -> dict[str, object]:
        return super().called_with() | ({"skips": self.skips} if self.hard else {})


def _hard_ids(experts: int, *shape: int) -> Tensor:
    """Some are out of range."""
    spare = experts // 20 + 1
    return randint(-spare, experts + spare, *shape, seed=len(shape))
