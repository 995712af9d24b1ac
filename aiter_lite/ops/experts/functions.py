"""`moe_align` and `moe_sum`."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.core.fields import Names
from aiter_lite.ops.experts.declaration import MOE_ALIGN, MOE_SUM, check_slots, count_blocks

_NAMES = {"ids": "topk_ids", "sorted_ids": "out[0]", "block_experts": "out[1]", "padded_total": "out[2]"}
_NAMES |= {"places": "out[3]", "expert_starts": "out[4]"}
_SUM_NAMES = {"ids": "topk_ids"}
_LISTS = ("sorted_token_ids", "expert_ids", "num_tokens_post_pad")


@overload
def moe_align(
    topk_ids: Tensor, num_experts: int, block_size: int, *, return_positions: Literal[False] = False, **options: Any
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def moe_align(
    topk_ids: Tensor, num_experts: int, block_size: int, *, return_positions: Literal[True], **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]: ...
@overload
def moe_align(
    topk_ids: Tensor, num_experts: int, block_size: int, *, return_positions: bool, **options: Any
) -> tuple[Tensor, ...]: ...
def moe_align(  # type: ignore[misc]  # the overloads leave the options unlisted
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    *,
    expert_map: Tensor | None = None,
    out: tuple[Tensor, ...] | None = None,
    return_positions: bool = False,
) -> tuple[Tensor, ...]:
    """Sorts the routed positions t * k + j by expert, into whole blocks for the experts' GEMMs.

    Returns three int32 tensors. `sorted_token_ids` has a run for each expert, ascending within it, and padded with
    T * k to a multiple of `block_size`, as is the unused tail. `expert_ids` names each block's expert, or is -1.
    `num_tokens_post_pad` has one element, the length in use.

    Args:
        topk_ids: [..., k] in int32, uint32 or int64. Ids below 0, or from `num_experts` on, are skipped.
        num_experts: E.
        block_size: there are ceil((T * k + E * (block_size - 1)) / block_size) blocks.
        expert_map: [E], applied to the ids first. Those that it maps to -1 are skipped.
        out: a contiguous tensor for each result, to write to and return. The first two may be longer than needed, and
            are padded to their ends.
        return_positions: two more int32 tensors follow. `positions[t, j]` is where t * k + j stands in
            `sorted_token_ids`, or -1 if it is skipped. Expert e's padded run is from `expert_starts[e]` to
            `expert_starts[e + 1]`.
    """
    if not isinstance(topk_ids, Tensor) and cupy_arrays.is_array(topk_ids):
        return cupy_arrays.call(moe_align, topk_ids, locals())
    num_experts, block_size, blocks = count_blocks(topk_ids, num_experts, block_size)
    if return_positions is False or not arguments.flag("return_positions", return_positions):
        if out is None:
            lists = empty_outputs(topk_ids, blocks, block_size)
        else:
            first, second, third = arguments.parts("out", out, _LISTS)
            lists = first, second, third
        align(_NAMES, topk_ids, num_experts, block_size, expert_map, lists)
        return lists
    if out is None:
        lists = empty_outputs(topk_ids, blocks, block_size)
        places, starts = lists[0].new_empty(topk_ids.shape), lists[0].new_empty(num_experts + 1)
    else:
        first, second, third, places, starts = arguments.output_tensors(out, (*_LISTS, "positions", "expert_starts"))
        lists = first, second, third
    align(_NAMES, topk_ids, num_experts, block_size, expert_map, lists, places=places, expert_starts=starts)
    return *lists, places, starts


def moe_sum(
    input: Tensor,
    output: Tensor | None = None,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    positions: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Combines each token's k expert outputs: `addend[t]` plus the sum over j of `weights[t, j] * input[t, j]`.

    The products are taken and added in float32, in order and with the addend last, and the sum is rounded once.
    A slot that is skipped adds nothing whatever its weight, and its row is not read. Returns the output.

    Args:
        input: [..., k, H] in float32, float16 or bfloat16, with any strides. With `positions`, [N, H].
        output: [..., H] in the input's dtype or in float32. Without it, a new one has the input's dtype.
        topk_ids: [..., k]. With it, the slots that `moe_align` would skip are skipped.
        expert_map: [E], as for `moe_align`. It needs `topk_ids`.
        weights: [..., k], in any of the three dtypes. Without them each is 1.
        positions: [..., k] in int32, uint32 or int64, as from `moe_align`. Slot j reads row `positions[t, j]` of the
            input, and is skipped if there is no such row.
        addend: [..., H] in any of the three dtypes, such as a shared expert's output. It may be `output` itself.
    """
    if not isinstance(input, Tensor) and cupy_arrays.is_array(input):
        return cupy_arrays.call(moe_sum, input, locals())
    check_slots(input, positions)
    if output is None:
        leading = input.shape[:-2] if positions is None else positions.shape[:-1]
        output = torch.empty((*leading, input.shape[-1]), dtype=input.dtype, device=input.device)
    else:
        arguments.tensor("output", output)
    if topk_ids is not None:
        arguments.tensor("topk_ids", topk_ids)
    num_experts = MAX_EXPERTS
    if expert_map is not None:
        if topk_ids is None:
            raise ValueError("topk_ids must be passed with expert_map, got None")
        num_experts = arguments.columns("expert_map", expert_map)
        arguments.integer("the length of expert_map", num_experts, 1, MAX_EXPERTS)
    if weights is not None:
        arguments.tensor("weights", weights)
    if addend is not None:
        arguments.tensor("addend", addend)
    MOE_SUM.run(
        _SUM_NAMES, (input.dtype,), input, output, topk_ids, expert_map, num_experts, weights, positions, addend
    )
    return output


def empty_outputs(topk_ids: Tensor, blocks: int, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    device = topk_ids.device
    return (
        torch.empty(blocks * block_size, dtype=torch.int32, device=device),
        torch.empty(blocks, dtype=torch.int32, device=device),
        torch.empty(1, dtype=torch.int32, device=device),
    )


def align(
    names: Names,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    outputs: tuple[Tensor, Tensor, Tensor],
    kept: Tensor | None = None,
    places: Tensor | None = None,
    expert_starts: Tensor | None = None,
    block_counts: Tensor | None = None,
) -> None:
    """For arguments that `count_blocks` has passed."""
    check_outputs(names, outputs)
    if expert_map is not None:
        arguments.tensor("expert_map", expert_map)
    aligned = (expert_map, *outputs, kept, num_experts, block_size)
    MOE_ALIGN.run(names, (num_experts,), topk_ids, *aligned, None, places, expert_starts, block_counts)


def check_outputs(names: Names, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    arguments.tensor(names["sorted_ids"], outputs[0])
    arguments.tensor(names["block_experts"], outputs[1])
    arguments.tensor(names["padded_total"], outputs[2])
