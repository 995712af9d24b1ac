"""The steps before the experts' GEMMs, under aiter's names and in its layouts."""

import torch
from torch import Tensor

from aiter_lite.compat.aiter import own_rows
from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import FLOAT_DTYPES, LARGEST_INT32
from aiter_lite.ops.experts.declaration import count_blocks
from aiter_lite.ops.experts.declaration_sorting import MOE_SORTING, check_routes
from aiter_lite.ops.experts.functions import align
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import check_k, count_experts

_TOPK_NAMES = {"logits": "gating_output", "weights": "topk_weights", "ids": "topk_ids", "k": "topk"}
_ALIGN_NAMES = {
    "ids": "topk_ids",
    "sorted_ids": "sorted_token_ids",
    "block_experts": "experts_ids",
    "block_counts": "token_nums",
    "padded_total": "num_tokens_post_pad",
}
_INPUT_NAMES = {"ids": "topk_ids", "weights": "topk_weights", "num_tokens": "num_local_tokens"}
_SORTING_NAMES = _INPUT_NAMES | {"zeroed": "output"}
_FWD_NAMES = _INPUT_NAMES | {
    "expert_mask": "local_expert_mask",
    "sorted_ids": "sorted_token_ids",
    "block_experts": "sorted_expert_ids",
    "totals": "num_valid_ids",
    "zeroed": "moe_buf",
    "block_size": "unit_size",
}
_LACKING = {"return_local_topk_ids": False, "flat": False, "output_aux": False}


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`topk_softmax` that returns (topk_weights, topk_ids), and makes those that are not passed.

    `hidden_states` only has to have a row for each of `gating_output`. Outputs with more rows are cut to as many.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(fused_topk, gating_output, locals())
    k = check_k("topk", topk, count_experts("gating_output", gating_output))
    leading = gating_output.shape[:-1]
    if arguments.tensor("hidden_states", hidden_states).shape[:-1] != leading:
        raise ValueError(
            f"hidden_states must have a row for each row of gating_output {list(gating_output.shape)}, "
            f"got {list(hidden_states.shape)}"
        )
    weights, ids = (
        gating_output.new_empty((*leading, k), dtype=dtype) if given is None else own_rows(given, gating_output)
        for given, dtype in ((topk_weights, torch.float32), (topk_ids, torch.int32))
    )
    call.run(_TOPK_NAMES, "softmax", gating_output, weights, ids, k, renormalize, spare_columns=True)
    return weights, ids


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    token_nums: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """`moe_align` into outputs of any length that suffices for any ids.

    `token_nums`, as long as `experts_ids`, gets the number of tokens in each block and the later ones of its expert.
    """
    if not isinstance(topk_ids, Tensor) and cupy_arrays.is_array(topk_ids):
        return cupy_arrays.call(moe_align_block_size, topk_ids, locals())
    num_experts, block_size, _ = count_blocks(topk_ids, num_experts, block_size)
    outputs, counts = (sorted_token_ids, experts_ids, num_tokens_post_pad), arguments.tensor("token_nums", token_nums)
    align(_ALIGN_NAMES, topk_ids, num_experts, block_size, None, outputs, block_counts=counts)


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`moe_align` in the layout of aiter's GEMMs, with the weights sorted and the output cleared in the same launch.

    Returns (sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids, moe_buf). Slot j of token t stands in
    `sorted_ids` as `j << 24 | t`, and padding as `k << 24 | T` with weight 0. `sorted_expert_ids` names each block's
    expert, or is -1. `num_valid_ids` holds the length in use and the number of tokens. `moe_buf` is all zeros.

    Args:
        topk_ids: [T, k] in int32, uint32 or int64, with T below 2^24 and k from 1 to 127. Ids out of range are skipped.
        topk_weights: [T, k] in float32. With `num_local_tokens` it may end after those tokens' rows.
        model_dim: `moe_buf` is [T, model_dim].
        moebuf_dtype: float32, float16 or bfloat16.
        expert_mask: int32 [E], nonzero for the local experts. The others are skipped, and blocks are labelled with
            their experts' numbers among the local ones.
        num_local_tokens: one int32. Only so many tokens are sorted.
        dispatch_policy: 0, 1 or 2. It chooses among aiter's kernels, and changes no result.
        accumulate: if False, and without `expert_mask`, `moe_buf` is [0, 0].
        output: a contiguous [T, model_dim] to clear and return as `moe_buf`, unless that is [0, 0].

    `return_local_topk_ids`, `flat` and `output_aux` are refused.
    """
    if not isinstance(topk_ids, Tensor) and cupy_arrays.is_array(topk_ids):
        return cupy_arrays.call(moe_sorting, topk_ids, locals())
    arguments.lacking(
        {"return_local_topk_ids": return_local_topk_ids, "flat": flat, "output_aux": output_aux}, _LACKING
    )
    arguments.integer("dispatch_policy", dispatch_policy, 0, 2)
    inputs = (topk_ids, topk_weights, expert_mask, num_local_tokens)
    num_experts, block_size = check_routes(_SORTING_NAMES, *inputs, num_experts, block_size)
    tokens, k = topk_ids.shape
    shape = (tokens, arguments.integer("model_dim", model_dim, 0, LARGEST_INT32))
    dtype = arguments.one_of("moebuf_dtype", moebuf_dtype, FLOAT_DTYPES)
    if output is not None and (arguments.tensor("output", output).shape != shape or output.dtype != dtype):
        raise ValueError(
            f"output must have shape {list(shape)} and dtype {dtype}, got {list(output.shape)} and {output.dtype}"
        )
    if not arguments.flag("accumulate", accumulate) and expert_mask is None:
        shape, output = (0, 0), None
    # aiter's length, which counts on k <= E.
    blocks = (tokens * k + (num_experts + 1) * block_size - min(k, num_experts) - 1) // block_size
    outputs = (
        topk_ids.new_empty(blocks * block_size, dtype=torch.int32),
        topk_ids.new_empty(blocks * block_size, dtype=torch.float32),
        topk_ids.new_empty(blocks, dtype=torch.int32),
        topk_ids.new_empty(2, dtype=torch.int32),
        topk_ids.new_empty(shape, dtype=dtype) if output is None else output,
    )
    MOE_SORTING.run(_SORTING_NAMES, (num_experts,), *inputs, *outputs, num_experts, block_size)
    return outputs


def moe_sorting_fwd(
    topk_ids: Tensor,
    topk_weights: Tensor,
    sorted_token_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    moe_buf: Tensor,
    num_experts: int,
    unit_size: int,
    local_expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
) -> None:
    """`moe_sorting` into contiguous outputs, of any length that suffices for any ids. `unit_size` is the block size."""
    if not isinstance(topk_ids, Tensor) and cupy_arrays.is_array(topk_ids):
        return cupy_arrays.call(moe_sorting_fwd, topk_ids, locals())
    arguments.integer("dispatch_policy", dispatch_policy, 0, 2)
    inputs = (topk_ids, topk_weights, local_expert_mask, num_local_tokens)
    num_experts, unit_size = check_routes(_FWD_NAMES, *inputs, num_experts, unit_size)
    outputs = (
        arguments.tensor("sorted_token_ids", sorted_token_ids),
        arguments.tensor("sorted_weights", sorted_weights),
        arguments.tensor("sorted_expert_ids", sorted_expert_ids),
        arguments.tensor("num_valid_ids", num_valid_ids),
        arguments.tensor("moe_buf", moe_buf),
    )
    MOE_SORTING.run(_FWD_NAMES, (num_experts,), *inputs, *outputs, num_experts, unit_size)
