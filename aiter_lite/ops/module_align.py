"""The operators around the experts, `moe_align` and `moe_sum`, and their path into module_align."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from aiter_lite.dispatch import Aligning
from aiter_lite.ops import arguments, cupy_arrays, loading, tracers, tracing, writes
from aiter_lite.ops.module_gate import MOST_EXPERTS

LARGEST_INT32 = 2**31 - 1

_INPUT_NAMES = {"ids": "topk_ids", "expert_map": "expert_map"}
_ALIGN_NAMES = _INPUT_NAMES | {"sorted_ids": "out[0]", "block_experts": "out[1]", "padded_total": "out[2]"}
_SUM_NAMES = _INPUT_NAMES | {"input": "input", "output": "output"}
_ALIGN_ROLES = ("ids", "expert_map", "sorted_ids", "block_experts", "padded_total", "kept")
_SUM_ROLES = ("input", "output", "ids", "expert_map")

_loaded: dict[tuple[object, ...], Callable[..., None]] = {}


def moe_align(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    *,
    expert_map: Tensor | None = None,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the routed positions t * k + j by expert, into whole blocks for the experts' GEMMs.

    Returns three int32 tensors. `sorted_token_ids` has a run for each expert, ascending within it, and padded with
    T * k to a multiple of `block_size`, as is the unused tail. `expert_ids` names each block's expert, or is -1.
    `num_tokens_post_pad` has one element, the length in use.

    Args:
        topk_ids: [..., k] in int32, uint32 or int64. Ids below 0, or from `num_experts` on, are skipped.
        num_experts: E.
        block_size: there are ceil((T * k + E * (block_size - 1)) / block_size) blocks.
        expert_map: [E], applied to the ids first. Those that it maps to -1 are skipped.
        out: three contiguous tensors to write to and return.
    """
    if not isinstance(topk_ids, Tensor) and cupy_arrays.is_array(topk_ids):
        return cupy_arrays.call(moe_align, topk_ids, locals())
    num_experts, block_size, blocks = count_blocks(topk_ids, num_experts, block_size)
    if out is None:
        out = empty_outputs(topk_ids, blocks, block_size)
    else:
        first, second, third = arguments.parts("out", out, ("sorted_token_ids", "expert_ids", "num_tokens_post_pad"))
        out = first, second, third
    align(_ALIGN_NAMES, topk_ids, num_experts, block_size, expert_map, out)
    return out


def moe_sum(input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    """Writes the sum of each token's k expert outputs, taken in order and in float32.

    Args:
        input: [..., k, H] in float32, float16 or bfloat16, with any strides.
        output: [..., H] in the same dtype.
        topk_ids: [..., k]. With it, the slots that `moe_align` would skip are left out, and not read.
        expert_map: [E], as for `moe_align`. It needs `topk_ids`.
    """
    if not isinstance(input, Tensor) and cupy_arrays.is_array(input):
        return cupy_arrays.call(moe_sum, input, locals())
    shape = arguments.float_tensor("input", input).shape
    if len(shape) < 2 or shape[-2] > MOST_EXPERTS:
        raise ValueError(f"input must have shape [..., k, H] with k up to {MOST_EXPERTS}, got {list(shape)}")
    arguments.tensor("output", output)
    if topk_ids is not None:
        arguments.tensor("topk_ids", topk_ids)
    num_experts = MOST_EXPERTS
    if expert_map is not None:
        if topk_ids is None:
            raise ValueError("topk_ids must be passed with expert_map, got None")
        num_experts = arguments.columns("expert_map", expert_map)
        arguments.integer("the length of expert_map", num_experts, 1, MOST_EXPERTS)
        expert_map = expert_map.contiguous()
    tensors = (input, output, topk_ids, expert_map)
    if tracers.is_traced(input):
        return _sum_op(*tracing.operands(_SUM_NAMES, _by_role(_SUM_ROLES, tensors), _SUM_ROLES))
    _run(Aligning("moe_sum", input.dtype), _SUM_NAMES, _SUM_ROLES, tensors, num_experts)
    writes.announce((output,))


def empty_outputs(topk_ids: Tensor, blocks: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    device = topk_ids.device
    return (
        torch.empty(blocks * block_size, dtype=torch.int32, device=device),
        torch.empty(blocks, dtype=torch.int32, device=device),
        torch.empty(1, dtype=torch.int32, device=device),
    )


def count_blocks(topk_ids: Any, num_experts: Any, block_size: Any, name: str = "topk_ids") -> tuple[int, int, int]:
    """The checked `num_experts` and `block_size`, and the number of blocks."""
    arguments.columns(name, topk_ids)
    num_experts = arguments.integer("num_experts", num_experts, 1, MOST_EXPERTS)
    block_size = arguments.integer("block_size", block_size, 1, LARGEST_INT32)
    blocks = (topk_ids.numel() + (num_experts + 1) * (block_size - 1)) // block_size  # rounded up
    # A graph checks when it runs, so as to put no bound on a symbolic size.
    if not tracers.is_traced(topk_ids) and blocks * block_size > LARGEST_INT32:
        raise ValueError(
            f"{name} and num_experts * (block_size - 1) of padding must fit {LARGEST_INT32} places, which int32 can "
            f"number, got shape {list(topk_ids.shape)} and {num_experts} * {block_size - 1}"
        )
    return num_experts, block_size, blocks


def align(
    names: Mapping[str, str],
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    outputs: Sequence[Tensor],
    kept: Tensor | None = None,
    any_length: bool = False,
) -> None:
    """For arguments that `count_blocks` has passed. With `any_length`, outputs need only be long enough for any ids."""
    for role, output in zip(_ALIGN_ROLES[2:], outputs, strict=False):
        arguments.tensor(names[role], output)
    if expert_map is not None:
        expert_map = arguments.tensor("expert_map", expert_map).contiguous()
    tensors = (topk_ids.contiguous(), expert_map, *outputs, kept)
    if tracers.is_traced(topk_ids):
        operands = tracing.operands(names, _by_role(_ALIGN_ROLES, tensors), _ALIGN_ROLES)
        return _align_op(tracing.pack(names), num_experts, block_size, any_length, *operands)
    _run(Aligning("moe_align", None, num_experts), names, _ALIGN_ROLES, tensors, num_experts, block_size, any_length)
    writes.announce((*outputs,) if kept is None else (*outputs, kept))


def check_before_routing(
    names: Mapping[str, str],
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    outputs: Sequence[Tensor],
    weights: Tensor,
) -> None:
    """Raises what `align` would, or if it would overwrite the router's weights. Reads and writes nothing."""
    tensors = (topk_ids, expert_map, *outputs, None)
    aligning = Aligning("moe_align", None, num_experts)
    _run(aligning, names, (*_ALIGN_ROLES, "weights"), tensors, num_experts, block_size, False, weights)


def align_after_routing(
    names: Mapping[str, str],
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    outputs: Sequence[Tensor],
) -> None:
    """An eager `align`, for a caller that has checked the types and made the map contiguous."""
    tensors = (topk_ids.contiguous(), expert_map, *outputs, None)
    _run(Aligning("moe_align", None, num_experts), names, _ALIGN_ROLES, tensors, num_experts, block_size, False)
    writes.announce((*outputs,))


def _run(
    aligning: Aligning, names: Mapping[str, str], roles: Sequence[str], tensors: tuple[Any, ...], *others: object
) -> None:
    device = tensors[0].device
    module = _loaded.get((aligning, device))
    if module is None:
        module = _loaded[aligning, device] = loading.load(aligning, device, names[roles[0]])
    try:
        return module(*tensors, *others)
    except Exception as error:
        failure = error
    passed = _by_role(roles, [*tensors, *(other for other in others if isinstance(other, Tensor))])
    arguments.same_device(names, passed)  # a meta tensor fails before it reaches the module's own checks
    raise arguments.reword(failure, names, passed)


def _by_role(roles: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {role: tensor for role, tensor in zip(roles, tensors, strict=True) if tensor is not None}


def _replay_align(names: str, num_experts: int, block_size: int, any_length: bool, *tensors: Any) -> None:
    topk_ids, expert_map, *outputs, kept = tensors
    count_blocks(topk_ids, num_experts, block_size)
    align(tracing.unpack(names), topk_ids, num_experts, block_size, expert_map, outputs, kept, any_length)


_align_op = tracing.define(
    "moe_align",
    "str names, SymInt num_experts, SymInt block_size, bool any_length, Tensor topk_ids, Tensor? expert_map, "
    "Tensor(a!) sorted_ids, Tensor(b!) block_experts, Tensor(c!) padded_total, Tensor(d!)? kept",
    _replay_align,
)
_sum_op = tracing.define("moe_sum", "Tensor slots, Tensor(a!) output, Tensor? topk_ids, Tensor? expert_map", moe_sum)
