"""`moe_align` and `moe_sum`."""

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.core.fields import Names
from aiter_lite.ops.experts.declaration import MOE_ALIGN, MOE_SUM, check_slots, count_blocks

_NAMES = {"ids": "topk_ids", "sorted_ids": "out[0]", "block_experts": "out[1]", "padded_total": "out[2]"}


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
    align(_NAMES, topk_ids, num_experts, block_size, expert_map, out)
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
    check_slots(input)
    arguments.tensor("output", output)
    if topk_ids is not None:
        arguments.tensor("topk_ids", topk_ids)
    num_experts = MAX_EXPERTS
    if expert_map is not None:
        if topk_ids is None:
            raise ValueError("topk_ids must be passed with expert_map, got None")
        num_experts = arguments.columns("expert_map", expert_map)
        arguments.integer("the length of expert_map", num_experts, 1, MAX_EXPERTS)
    MOE_SUM.run(_NAMES, (input.dtype,), input, output, topk_ids, expert_map, num_experts)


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
    any_length: bool = False,
) -> None:
    """For arguments that `count_blocks` has passed."""
    check_outputs(names, outputs)
    if expert_map is not None:
        arguments.tensor("expert_map", expert_map)
    MOE_ALIGN.run(names, (num_experts,), topk_ids, expert_map, *outputs, kept, num_experts, block_size, any_length)


def check_outputs(names: Names, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    arguments.tensor(names["sorted_ids"], outputs[0])
    arguments.tensor(names["block_experts"], outputs[1])
    arguments.tensor(names["padded_total"], outputs[2])
