"""The keys, arguments and declarations of `moe_align` and `moe_sum`. Every size is a run-time value."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from aiter_lite.core import arguments, tracers
from aiter_lite.core.args import Args, Contiguous, Out
from aiter_lite.core.arguments import FLOAT_DTYPES, INDEX_DTYPES, LARGEST_INT32, MAX_EXPERTS
from aiter_lite.core.choices import THREADS, Choice, Tunables
from aiter_lite.core.fields import Dtype, Names, Option, Record
from aiter_lite.core.key import Key
from aiter_lite.core.models import Model
from aiter_lite.core.names import dtype_name
from aiter_lite.core.operator import Operator, Values
from aiter_lite.core.overlap import start_together
from aiter_lite.core.target import Target

FEW_EXPERTS = 256  # up to so many share a module, and so do all larger numbers


class AlignQuery(Record):
    dtype: Annotated[str, Option(choices=("none",), always=True)] = "none"  # a tuned table's every query has one
    num_experts: Annotated[int, Option(most=3 * MAX_EXPERTS)] = 1

    def checked(self, names: Names) -> Self:
        """One entry for each module, which lets a model's prebuild serve a rank with fewer experts."""
        few = super().checked(names).num_experts <= FEW_EXPERTS
        return self.replace(num_experts=FEW_EXPERTS if few else MAX_EXPERTS)


class _ExpertsKey(Key):
    @property
    def module(self) -> str:
        return "module_align"

    def constants(self) -> dict[str, object]:
        return super().constants() | {"kernel_name": "moe_{symbol}"}


class AlignKey(_ExpertsKey):
    num_experts: Annotated[int, Option(most=MAX_EXPERTS)]  # only chooses among the table's rows

    def query(self) -> AlignQuery:
        return AlignQuery(num_experts=self.num_experts)

    @property
    def label(self) -> str:
        return "moe_align"


class SumKey(_ExpertsKey):
    dtype: Dtype

    @property
    def label(self) -> str:
        return f"moe_sum-{dtype_name(self.dtype)}"


class Aligned(Args):
    """The arguments of the aligning step, but for its ids."""

    expert_map: Contiguous | None
    sorted_ids: Out
    block_experts: Out
    padded_total: Out
    kept: Out | None  # each position, or -1 if it is skipped
    num_experts: int
    block_size: int


class SortsIds(Args):
    ids: Contiguous

    def _most_blocks(self, num_experts: int, block_size: int) -> int:
        """That any ids can fill."""
        count = self.ids.numel()
        return (count + min(count, num_experts) * (block_size - 1)) // block_size

    def _check_output(
        self, role: str, length: int, or_longer: bool = False, dtypes: Collection[torch.dtype] = (torch.int32,)
    ) -> None:
        output = self.tensors[role]
        self.check_dtype(role, *dtypes)
        if or_longer:
            self.require(length <= output.numel() < 2**31, role, f"have from {length} to 2^31 - 1 elements")
        else:
            self.require(output.numel() == length, role, f"have shape [{length}]")
        if output.numel():
            self.require(output.is_contiguous(), role, "be contiguous", "strides")
            self.check_apart(role)


class AlignArgs(Aligned, SortsIds):  # the last base's fields come first
    weights: Tensor | None  # of a router that has yet to run. With them the call is only checked
    places: Out | None  # where each position stands in `sorted_ids`, or -1
    expert_starts: Out | None
    block_counts: Out | None  # how many positions a block and the later ones of its expert hold

    def check(self, key: AlignKey) -> None:
        super().check(key)
        count, size = self.ids.numel(), self.block_size
        blocks = self._most_blocks(self.num_experts, size)
        self.check_dtype("ids", *INDEX_DTYPES)
        _check_map(self)
        self._check_output("sorted_ids", blocks * size, or_longer=True)
        self._check_output("block_experts", blocks, or_longer=True)
        self._check_output("padded_total", 1)
        lengths = {"kept": count, "places": count, "expert_starts": self.num_experts + 1}
        for role, length in (lengths | {"block_counts": self.block_experts.numel()}).items():
            if role in self.tensors:
                self._check_output(role, length)


class SumArgs(Args):
    input: Tensor
    output: Out
    ids: Tensor | None
    expert_map: Contiguous | None
    num_experts: int
    weights: Tensor | None
    positions: Tensor | None
    addend: Tensor | None

    @property
    def leading(self) -> torch.Size:
        return self.input.shape[:-2] if self.positions is None else self.positions.shape[:-1]

    @property
    def slots(self) -> int:
        return self.input.shape[-2] if self.positions is None else self.positions.shape[-1]

    @property
    def _input(self) -> str:
        return "input" if self.positions is None else "positions"

    def check(self, key: SumKey) -> None:
        super().check(key)
        dtype, columns = self.input.dtype, self.input.shape[-1]
        rule = "have the dtype of {input.name}, {input.dtype}" + ", or torch.float32" * (dtype != torch.float32)
        self.require(self.output.dtype in (dtype, torch.float32), "output", rule, "dtype")
        for role, dtypes, width in [
            ("positions", INDEX_DTYPES, self.slots),
            ("output", FLOAT_DTYPES, columns),
            ("ids", INDEX_DTYPES, self.slots),
            ("weights", FLOAT_DTYPES, self.slots),
            ("addend", FLOAT_DTYPES, columns),
        ]:
            if role in self.tensors:
                self.check_dtype(role, *dtypes)
                self.check_per_row(role, "row", width)
        _check_map(self)
        self.check_output_rows("output", columns, but="addend" * self._adds_in_place())

    def _adds_in_place(self) -> bool:
        addend, output = self.addend, self.output
        if addend is None or addend.dtype != output.dtype or not start_together(addend, output):
            return False
        if addend.ndim != output.ndim:
            return addend.is_contiguous() and output.is_contiguous()
        strides = zip(output.shape, output.stride(), addend.stride(), strict=True)
        return all(size == 1 or own == other for size, own, other in strides)


def _check_map(args: AlignArgs | SumArgs) -> None:
    if args.expert_map is not None:
        args.check_dtype("expert_map", *INDEX_DTYPES)
        rule = f"have shape [{args.num_experts}], an id for each expert"
        args.require(args.expert_map.shape == (args.num_experts,), "expert_map", rule)


def count_blocks(topk_ids: Any, num_experts: Any, block_size: Any, name: str = "topk_ids") -> tuple[int, int, int]:
    """The checked `num_experts` and `block_size`, and the number of blocks."""
    arguments.columns(name, topk_ids)
    num_experts = arguments.integer("num_experts", num_experts, 1, MAX_EXPERTS)
    block_size = arguments.integer("block_size", block_size, 1, LARGEST_INT32)
    blocks = (topk_ids.numel() + (num_experts + 1) * (block_size - 1)) // block_size  # rounded up
    # A graph checks when it runs, so as to put no bound on a symbolic size.
    if not tracers.is_traced(topk_ids) and blocks * block_size > LARGEST_INT32:
        raise ValueError(
            f"{name} and num_experts * (block_size - 1) of padding must fit {LARGEST_INT32} places, which int32 can "
            f"number, got shape {list(topk_ids.shape)} and {num_experts} * {block_size - 1}"
        )
    return num_experts, block_size, blocks


def check_slots(input: Tensor, positions: Tensor | None) -> Tensor:
    shape = arguments.float_tensor("input", input).shape
    if positions is None:
        if len(shape) < 2 or shape[-2] > MAX_EXPERTS:
            raise ValueError(f"input must have shape [..., k, H] with k up to {MAX_EXPERTS}, got {list(shape)}")
    elif arguments.columns("positions", positions) > MAX_EXPERTS:
        raise ValueError(f"positions must have shape [..., k] with k up to {MAX_EXPERTS}, got {list(positions.shape)}")
    # A graph checks N when it runs, so as to put no bound on a symbolic size.
    elif len(shape) != 2 or (not tracers.is_traced(input) and shape[0] > LARGEST_INT32):
        raise ValueError(f"with positions, input must have shape [N, H] with N below 2^31, got {list(shape)}")
    return input


def _guard_align(names: Names, signature: Values, values: Values) -> Values:
    args = AlignArgs.of_call(values)
    count_blocks(args.ids, args.num_experts, args.block_size)
    return signature


def _align_kernels(query: AlignQuery, target: Target) -> Iterator[Choice]:
    for threads in (256, 512) if query.num_experts <= FEW_EXPERTS else (512,):
        yield from (Choice("align", None, threads, cluster) for cluster in (1, 2, 4, 8))


def _aligns_of(model: Model) -> list[AlignKey]:
    """With expert parallelism a rank aligns fewer experts."""
    own = model.num_experts + (model.fused_shared or model.gated_shared)
    return [AlignKey(model.num_experts), AlignKey(own), AlignKey(1)] if model.num_experts else []


MOE_ALIGN = Operator(
    name="moe_align",
    family="experts",
    key=AlignKey,
    query=AlignQuery,
    args=AlignArgs,
    guard=_guard_align,
    portable="aiter_lite.ops.experts.portable:moe_align",
    cases="aiter_lite.ops.experts.cases:AlignCase",
    for_model=_aligns_of,
    tunables=Tunables(
        [128, 1024, 4096, 8192, 16384, 32768, 65536, 131072],
        _align_kernels,
        for_model=lambda model: [AlignKey(model.num_experts)] if model.num_experts else [],
        representative=lambda keys: max(keys, key=lambda key: key.num_experts),
    ),
)
MOE_SUM = Operator(
    name="moe_sum",
    family="experts",
    key=SumKey,
    args=SumArgs,
    guard=lambda names, signature, args: (check_slots(args[0], SumArgs.of_call(args).positions).dtype,),
    portable="aiter_lite.ops.experts.portable:moe_sum",
    cases="aiter_lite.ops.experts.cases:SumCase",
    for_model=lambda model: map(SumKey, model.dtypes if model.num_experts else []),
    tunables=Tunables(
        [16, 128, 1024],
        lambda *_: [Choice("sum", None, threads) for threads in THREADS],
        timed_with={"hidden_size": 7168},
        for_model=lambda model: [SumKey(model.activations)] if model.num_experts else [],
    ),
)
