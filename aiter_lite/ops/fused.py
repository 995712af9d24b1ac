"""`gate` and `route_and_align`: the router in one launch with the step before it, or after it."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from aiter_lite.ops import arguments, cupy_arrays, module_align, module_fused, module_gate, module_topk, routing
from aiter_lite.ops.module_fused import Routed
from aiter_lite.ops.module_gate import MOST_EXPERTS

_RESULTS = ("weights", "ids", "sorted_token_ids", "expert_ids", "num_tokens_post_pad")


@overload
def gate(
    hidden: Tensor, weight: Tensor, k: int, *, return_logits: Literal[False] = False, **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def gate(
    hidden: Tensor, weight: Tensor, k: int, *, return_logits: Literal[True], **options: Any
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def gate(hidden: Tensor, weight: Tensor, k: int, *, return_logits: bool, **options: Any) -> tuple[Tensor, ...]: ...
def gate(  # type: ignore[misc]  # the overloads leave the options unlisted
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    return_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    score: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    num_groups: int = 1,
    topk_groups: int = 1,
    is_padding: Tensor | None = None,
    index_dtype: torch.dtype = torch.int32,
    out: tuple[Tensor, Tensor] | None = None,
    num_valid: Tensor | None = None,
    softcap: float = 0.0,
    num_shared_experts: int = 0,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Routes by the logits `hidden @ weight.T + linear_bias`, summed in float32. Returns (weights, ids).

    For few tokens on a GPU that is one launch; otherwise it is torch's GEMM and then `route`. The last bits of the
    logits may differ between the two, and more if torch is allowed TF32, which only its GEMM uses.
    The results are always exactly `route`'s for the logits.

    Args:
        hidden: [..., H] in float32, float16 or bfloat16.
        weight: [E, H], in any of the three. Shared experts have its last rows.
        k: from 1 to E.
        linear_bias: [E], added to the logits. `bias` is the router's, as for `route`.
        return_logits: return (weights, ids, logits).
        logits_dtype: the logits are rounded to it before they are routed, as a model's own GEMM may do.

    The other options are `route`'s.
    """
    if not isinstance(hidden, Tensor) and cupy_arrays.is_array(hidden):
        return cupy_arrays.call(gate, hidden, locals(), has_scratch=True)
    columns = module_fused.check_projection(hidden, weight, linear_bias)
    if logits_dtype is not torch.float32:
        arguments.one_of("logits_dtype", logits_dtype, arguments.FLOAT_DTYPES)
    shared = arguments.integer("num_shared_experts", num_shared_experts, 0, min(max(columns - 1, 0), MOST_EXPERTS))
    if not 1 <= columns - shared <= MOST_EXPERTS:
        raise ValueError(f"weight must have a row for each of 1 to {MOST_EXPERTS} experts, got {list(weight.shape)}")
    k = module_topk.check_k("k", k, columns - shared)
    steps = module_gate.gate(routing.NAMES, "route", num_groups, topk_groups, num_valid, hash_table, token_ids, softcap)
    weights, ids = routing.outputs(hidden, k + shared, index_dtype, out)
    routed = Routed.checked(weights, ids, is_padding, bias, score, k, renormalize, scale, shared, steps)
    logits = None
    if return_logits is not False and arguments.flag("return_logits", return_logits):
        logits = module_fused.empty_logits(hidden, columns, logits_dtype)
    module_fused.gate(hidden, weight, linear_bias, logits, logits_dtype, routed)
    return (weights, ids) if logits is None else (weights, ids, logits)


def route_and_align(
    logits: Tensor,
    k: int,
    block_size: int,
    *,
    expert_map: Tensor | None = None,
    score: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    num_groups: int = 1,
    topk_groups: int = 1,
    is_padding: Tensor | None = None,
    index_dtype: torch.dtype = torch.int32,
    out: tuple[Tensor, Tensor, Tensor, Tensor, Tensor] | None = None,
    num_valid: Tensor | None = None,
    softcap: float = 0.0,
    num_shared_experts: int = 0,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`route`, and then `moe_align` of its ids, bit for bit. For few tokens on a GPU that is one launch.

    Returns (weights, ids, sorted_token_ids, expert_ids, num_tokens_post_pad). Every column of the logits is an expert
    to align, shared ones included.

    Args:
        block_size: as for `moe_align`.
        expert_map: as for `moe_align`. The ids that are returned are not mapped.
        out: five tensors to write to and return.

    The other arguments are `route`'s.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(route_and_align, logits, locals())
    shared = num_shared_experts
    if type(shared) is not int or shared:
        shared = module_topk.count_shared("logits", logits, shared)
    columns = module_topk.count_experts("logits", logits)
    k = module_topk.check_k("k", k, columns - shared)
    steps = module_gate.gate(routing.NAMES, "route", num_groups, topk_groups, num_valid, hash_table, token_ids, softcap)
    given = None if out is None else arguments.parts("out", out, _RESULTS)
    weights, ids = routing.outputs(logits, k + shared, index_dtype, given and given[:2])
    routed = Routed.checked(weights, ids, is_padding, bias, score, k, renormalize, scale, shared, steps)
    _, block_size, blocks = module_align.count_blocks(ids, columns, block_size, "the ids")
    sorted_ids, expert_ids, total = given[2:] if given else module_align.empty_outputs(ids, blocks, block_size)
    is_given = out is not None  # torch 2.11 cannot trace bool() of a tuple
    module_fused.route_and_align(logits, expert_map, sorted_ids, expert_ids, total, block_size, routed, is_given)
    return weights, ids, sorted_ids, expert_ids, total
