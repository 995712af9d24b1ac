"""The key, arguments and declaration of `moe_sorting`, which is `moe_align` in aiter's layout."""

from typing import Any

import torch
from torch import Tensor

from aiter_lite.core import arguments, tracers
from aiter_lite.core.args import Contiguous, Out
from aiter_lite.core.arguments import FLOAT_DTYPES, LARGEST_INT32
from aiter_lite.core.fields import Names
from aiter_lite.core.operator import Operator, Values
from aiter_lite.ops.experts.declaration import MOE_ALIGN, AlignKey, AlignQuery, SortsIds, count_blocks

MAX_PACKED_TOKENS, MAX_PACKED_SLOTS = 2**24 - 1, 127  # that an int32 of `moe_sorting` can hold


class SortingKey(AlignKey):
    @property
    def label(self) -> str:
        return "moe_sorting"

    def constants(self) -> dict[str, object]:
        return super().constants() | {"kernel_name": "moe_sorting_{symbol}"}


class SortingArgs(SortsIds):
    """`check_routes` has passed its inputs."""

    weights: Contiguous
    expert_mask: Contiguous | None
    num_tokens: Tensor | None
    sorted_ids: Out
    sorted_weights: Out
    block_experts: Out
    totals: Out  # the length in use, and the number of tokens
    zeroed: Out
    num_experts: int
    block_size: int

    def check(self, key: SortingKey) -> None:
        super().check(key)
        blocks = self._most_blocks(self.num_experts, self.block_size)
        self._check_output("sorted_ids", blocks * self.block_size, or_longer=True)
        self._check_output("sorted_weights", self.sorted_ids.numel(), dtypes=[torch.float32])
        self._check_output("block_experts", blocks, or_longer=True)
        self._check_output("totals", 2)
        self._check_output("zeroed", self.zeroed.numel(), dtypes=FLOAT_DTYPES)


def check_routes(
    names: Names, ids: Any, weights: Any, expert_mask: Any, num_tokens: Any, num_experts: Any, block_size: Any
) -> tuple[int, int]:
    """The inputs of `moe_sorting`. Returns the checked `num_experts` and `block_size`."""
    shape = arguments.id_tensor("topk_ids", ids).shape
    # A graph checks T when it runs, so as to put no bound on a symbolic size.
    if (
        len(shape) != 2
        or not 1 <= shape[1] <= MAX_PACKED_SLOTS
        or (not tracers.is_traced(ids) and shape[0] > MAX_PACKED_TOKENS)
    ):
        raise ValueError(
            f"topk_ids must have shape [T, k] with T below 2^24 and k from 1 to {MAX_PACKED_SLOTS}, got {list(shape)}"
        )
    arguments.integer(names.get("block_size", "block_size"), block_size, 1, LARGEST_INT32)
    num_experts, block_size, _ = count_blocks(ids, num_experts, block_size)
    own = _of_dtype("topk_weights", weights, torch.float32).shape
    if own != shape and (num_tokens is None or own[1:] != shape[1:] or own[0] > shape[0]):
        raise ValueError(f"topk_weights must have the shape of topk_ids, {list(shape)}, got {list(own)}")
    name = names.get("expert_mask", "expert_mask")
    if expert_mask is not None and _of_dtype(name, expert_mask, torch.int32).shape != (num_experts,):
        raise ValueError(f"{name} must have shape [{num_experts}], got {list(expert_mask.shape)}")
    if num_tokens is not None and _of_dtype("num_local_tokens", num_tokens, torch.int32).numel() != 1:
        raise ValueError(f"num_local_tokens must have one element, got shape {list(num_tokens.shape)}")
    return num_experts, block_size


def _of_dtype(name: str, value: Any, dtype: torch.dtype) -> Tensor:
    if (tensor := arguments.tensor(name, value)).dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
    return tensor


def _guard_sorting(names: Names, signature: Values, values: Values) -> Values:
    check_routes(names, *values[:4], *values[-2:])
    return signature


MOE_SORTING = Operator(
    name="moe_sorting",
    family="experts",
    key=SortingKey,
    query=AlignQuery,
    table="moe_align",
    args=SortingArgs,
    guard=_guard_sorting,
    portable="aiter_lite.ops.experts.portable:moe_sorting",
    cases="aiter_lite.ops.experts.cases_sorting:SortingCase",
    for_model=lambda model: [],  # no plugin calls it
    tunables=MOE_ALIGN.tunables._replace(for_model=lambda model: []),
)
