"""The cases of `moe_align` and `moe_sum`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.core import arguments, capability
from aiter_lite.core.arguments import FLOAT_DTYPES, MAX_EXPERTS
from aiter_lite.core.fields import Option
from aiter_lite.core.target import Target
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
Positions = Annotated[bool, Option("moe_align also returns them, and moe_sum finds its rows by them")]


class AlignCase(Case):
    key: AlignKey
    topk: Annotated[int, Option()] = 1  # so that by default its tokens count ids, as `most_rows` does
    block_size: BlockSize = 64
    positions: Positions = False
    ids: str = "random"  # a hard case's may also be "mapped", or "equal"

    GRID: ClassVar[Grid] = {
        "num_experts": [256],
        "topk": lambda chosen: min(8, chosen["num_experts"]),
        "block_size": [64],
        "positions": [False],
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
        shapes = [(self.tokens, self.topk), (self.key.num_experts + 1,)] * self.positions
        further = [poisoned(*shape, dtype=torch.int32, device=device) for shape in shapes]
        return rivals.lists(blocks * self.block_size, self.block_size, device) + further

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        experts, size, mapping = self.key.num_experts, self.block_size, inputs.get("expert_map")
        out, more = tuple(outputs), len(outputs) > 3
        return lambda ids: aiter_lite.moe_align(ids, experts, size, expert_map=mapping, out=out, return_positions=more)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        given = inputs["topk_ids"], self.key.num_experts, self.block_size, inputs.get("expert_map")
        expected = list(reference.moe_align(*given))
        widths = {"sorted_token_ids": self.block_size, "expert_ids": 1, "num_tokens_post_pad": 1}
        if self.positions:
            expected += reference.positions_and_starts(*given)
            widths |= {"positions": self.topk, "expert_starts": 1}
        for (name, width), got, wanted in zip(widths.items(), outputs, expected, strict=True):
            require_equal(name, got.view(-1, width), wanted.view(-1, width))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        sizes = self.tokens * self.topk, self.key.num_experts, self.block_size
        return {"torch": rivals.torch_align(*sizes, outputs[0], self.positions)}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return rivals.align_peers(self.tokens, self.topk, self.key.num_experts, self.block_size, outputs[0].device)

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[AlignKey]:
        ranges = [row.when.get("num_experts") for row in capability.table(MOE_ALIGN) if row.backend == target.backend]
        return map(AlignKey, [256, *edges(ranges, MANY_EXPERTS, MAX_EXPERTS)])

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        case = cls(op, key, 2001, hard=True, block_size=16)
        mapped, sizes = case.replace(ids="mapped"), [*case.resized(1), *case.resized(MANY_IDS)]
        return [mapped, case.replace(ids="equal"), mapped.replace(positions=True), case, *sizes]

    def resized(self, tokens: int) -> list[Self]:
        return [self.replace(tokens=tokens, ids="random")]

    def fitted(self) -> Self:
        arguments.integer("--topk", self.topk, 1, self.key.num_experts, " (the number of experts)")
        return self

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "block_size", MAX_LOGITS // self.key.num_experts
        yield "tokens", MAX_IDS if self.topk == 1 else MAX_LOGITS // self.key.num_experts

    def called_with(self) -> dict[str, object]:
        return _flagged({"num_ids": self.tokens, "ids": self.ids} if self.hard else super().called_with(), self)


class SumCase(Case):
    key: SumKey
    topk: Annotated[int, Option()] = 8
    hidden_size: HiddenSize = 7168
    weights: Annotated[bool, Option("moe_sum multiplies each slot by one")] = False
    positions: Positions = False
    addend: Annotated[bool, Option("moe_sum adds one to each token")] = False
    widened: bool = False  # the output, to float32
    skips: bool = False  # some slots, by their ids

    GRID: ClassVar[Grid] = {
        "dtype": [torch.bfloat16],
        "topk": [8],
        "hidden_size": [7168],
        "weights": [False],
        "positions": [False],
        "addend": [False],
        "num_tokens": [1, 64, 1024, 4096],
    }
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("moe_sum", {"num_tokens": [1, 1024]})]
    SHOWS_BANDWIDTH: ClassVar[bool] = True

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        shape, dtype, count = (self.tokens, self.topk), self.key.dtype, self.tokens * self.topk
        slots = (
            self._hard_slots() if self.hard else normal(*shape, self.hidden_size, dtype=dtype, device=device, seed=seed)
        )
        tensors = {"input": slots.flatten(0, 1) if self.positions else slots}
        if self.weights:
            tensors["weights"] = normal(*shape, device=device, seed=seed + 1)
        if self.positions:  # each row once, as from `moe_align`
            shuffled = normal(count, device=device, seed=seed + 2).argsort().view(shape)
            tensors["positions"] = (_hard_ids(count, count).view(shape) if self.hard else shuffled).int()
        if self.addend:
            tensors["addend"] = normal(self.tokens, self.hidden_size, dtype=dtype, device=device, seed=seed + 3)
        tensors |= {name: laid_out(each, self.layout) for name, each in tensors.items() if each.is_floating_point()}
        return tensors | ({"topk_ids": _hard_ids(8, *shape).int(), "expert_map": _hard_ids(8, 8)} if self.skips else {})

    def _hard_slots(self) -> Tensor:
        """The tokens take turns: ordinary sums, subnormal ones, those that may overflow, and any bits."""
        shape, dtype, limits = (self.topk, self.hidden_size), self.key.dtype, torch.finfo(self.key.dtype)
        kinds = [(randn(*shape) * size).to(dtype) for size in (1.0, limits.tiny / 4, limits.max / 4)]
        return repeat_rows(torch.stack([*kinds, random_bits(*shape, dtype=dtype)]), self.tokens)

    def cycled(self, device: torch.device) -> list[Tensor]:
        size = self.tokens * (self.topk + 1) * self.hidden_size * self.key.dtype.itemsize
        sets = min(INPUT_SETS, -(-(AMD_CYCLED_BYTES if is_amd(device) else CYCLED_BYTES) // size))
        return [self.inputs(device, seed)["input"] for seed in range(sets)]

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        gap = self.hard * (8 if self.layout == "packed" else 3)
        dtype = torch.float32 if self.widened else self.key.dtype
        return [poisoned(self.tokens, self.hidden_size, dtype=dtype, gap=gap, device=device)]

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        output, ids, mapping = outputs[0], inputs.get("topk_ids"), inputs.get("expert_map")
        if options := _options(inputs):
            return lambda input: aiter_lite.moe_sum(input, output, ids, mapping, **options)
        return lambda input: aiter_lite.moe_sum(input, output, ids, mapping)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        require_equal("sums", outputs[0], reference.moe_sum(**inputs, dtype=outputs[0].dtype))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        return {"torch": rivals.torch_sum(outputs[0], **_options(inputs))}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return rivals.sum_peers(outputs[0], self.topk, **_options(inputs))

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[SumKey]:
        return map(SumKey, FLOAT_DTYPES)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        # One more slot than a GPU loads at once, and 16-byte vectors that fill no block.
        case = cls(op, key, 13, hard=True, topk=9, hidden_size=1032, skips=True)
        full = case.replace(weights=True, positions=True, addend=True)
        return [
            case,
            full,
            case.replace(skips=False),
            case.replace(layout="strided"),
            full.replace(layout="strided", widened=True),
            full.replace(positions=False, widened=True),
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
        return _flagged(super().called_with() | ({"skips": self.skips} if self.hard else {}), self)


def _options(inputs: Tensors) -> Tensors:
    return {name: inputs[name] for name in ("weights", "positions", "addend") if name in inputs}


def _flagged(values: dict[str, object], case: Case) -> dict[str, object]:
    """With only those of the case's forms that are on."""
    forms = ("weights", "positions", "addend", "widened")
    on: dict[str, object] = {name: True for name in forms if getattr(case, name, False)}
    return on | {name: value for name, value in values.items() if name not in forms}


def _hard_ids(experts: int, *shape: int) -> Tensor:
    """Some are out of range."""
    spare = experts // 20 + 1
    return randint(-spare, experts + spare, *shape, seed=len(shape))
