"""`gate` and `route_and_align`: the router together with the step before it, the step after it, or both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.ops.experts import functions as experts
from aiter_lite.ops.experts.declaration import count_blocks
from aiter_lite.ops.fused.declaration import GATE, GATE_AND_ALIGN, ROUTE_AND_ALIGN, check_projection
from aiter_lite.ops.fused.projection import empty_logits
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import SCORES, check_k, count_experts
from aiter_lite.ops.routing.functions import NAMES, outputs
from aiter_lite.ops.routing.placement import Placement

_ALIGN_NAMES = NAMES | {"sorted_ids": "out[2]", "block_experts": "out[3]", "padded_total": "out[4]"}
_RESULTS = ("weights", "ids", "sorted_token_ids", "expert_ids", "num_tokens_post_pad")
_NO_PLACEMENT = (None, None, 0, None, None)


def gate(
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
    out: tuple[Tensor, ...] | None = None,
    num_valid: Tensor | None = None,
    softcap: float = 0.0,
    num_shared_experts: int = 0,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
    shared_weight: float | None = None,
    placement: Placement | None = None,
    block_size: int | None = None,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Routes by the logits `hidden @ weight.T + linear_bias`, summed in float32. Returns (weights, ids).

    Few tokens get a GEMM of our own, and more get torch's. The last bits of the logits may differ between the two, and
    more if torch is allowed TF32, which only its GEMM uses.
    The results are always exactly `route`'s for the logits.

    Args:
        hidden: [..., H] in float32, float16 or bfloat16.
        weight: [E, H], in any of the three. Without `shared_weight`, shared experts have its last rows.
        k: from 1 to E.
        linear_bias: [E], added to the logits. `bias` is the router's, as for `route`.
        return_logits: return (weights, ids, logits).
        logits_dtype: the logits are rounded to it before they are routed, as a model's own GEMM may do.
        block_size: also align the ids, as `route_and_align` does. Its three lists are then the last results, and
            follow the weights and ids in `out`.
        expert_map: as for `route_and_align`. It needs `block_size`.

    The other options are `route`'s.
    """
    if not isinstance(hidden, Tensor) and cupy_arrays.is_array(hidden):
        return cupy_arrays.call(gate, hidden, locals(), has_scratch=True)
    columns = check_projection(hidden, weight, linear_bias)
    if logits_dtype is not torch.float32:
        arguments.one_of("logits_dtype", logits_dtype, arguments.FLOAT_DTYPES)
    shared = call.check_shared(num_shared_experts, shared_weight is not None, columns)
    num_experts = columns - shared if shared_weight is None else columns
    if not 1 <= num_experts <= MAX_EXPERTS:
        raise ValueError(f"weight must have a row for each of 1 to {MAX_EXPERTS} experts, got {list(weight.shape)}")
    k = check_k("k", k, num_experts)
    options = (num_groups, topk_groups, num_valid, hash_table, token_ids, softcap, shared_weight, placement)
    extras = call.extras(NAMES, "route", *options)
    given = None if out is None or block_size is None else arguments.parts("out", out, _RESULTS)
    weights, ids = _outputs(hidden, k + shared, index_dtype, given[:2] if given else out)
    fields, routed = _routing(weights, ids, is_padding, bias, score, renormalize, scale, shared, extras)
    logits = None
    if return_logits is not False and arguments.flag("return_logits", return_logits):
        logits = empty_logits(hidden, columns, logits_dtype)
    signature = (logits_dtype, num_experts, k, *fields, hidden.dtype, weight.dtype)
    results = (weights, ids) if logits is None else (weights, ids, logits)
    if block_size is None:
        if expert_map is not None:
            raise ValueError("block_size must be passed with expert_map, got None")
        GATE.run(NAMES, signature, hidden, *routed, weight, linear_bias, logits)
        return results
    lists, aligned = _aligning(ids, num_experts, shared, extras, block_size, expert_map, given)
    GATE_AND_ALIGN.run(_ALIGN_NAMES, signature, hidden, *routed, weight, linear_bias, logits, *aligned)
    return *results, *lists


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
    shared_weight: float | None = None,
    placement: Placement | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`route`, and then `moe_align` of its ids, bit for bit. For few tokens on a GPU that is one launch.

    Returns (weights, ids, sorted_token_ids, expert_ids, num_tokens_post_pad). It aligns every expert that an id may
    name: the routed ones, or a placement's physical ones, and then the shared ones.

    Args:
        block_size: as for `moe_align`.
        expert_map: as for `moe_align`. The ids that are returned are not mapped.
        out: five tensors to write to and return. The two lists may be longer than needed.

    The other arguments are `route`'s.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(route_and_align, logits, locals())
    shared = num_shared_experts
    if type(shared) is not int or shared or shared_weight is not None:
        shared = call.count_shared("logits", logits, shared, shared_weight is not None)
    num_experts = count_experts("logits", logits, shared if shared_weight is None else 0)
    k = check_k("k", k, num_experts)
    options = (num_groups, topk_groups, num_valid, hash_table, token_ids, softcap, shared_weight, placement)
    extras = call.extras(NAMES, "route", *options)
    given = None if out is None else arguments.parts("out", out, _RESULTS)
    weights, ids = _outputs(logits, k + shared, index_dtype, given and given[:2])
    fields, routed = _routing(weights, ids, is_padding, bias, score, renormalize, scale, shared, extras)
    lists, aligned = _aligning(ids, num_experts, shared, extras, block_size, expert_map, given)
    ROUTE_AND_ALIGN.run(_ALIGN_NAMES, (logits.dtype, num_experts, k, *fields), logits, *routed, *aligned)
    return weights, ids, *lists


def _outputs(rows: Tensor, width: int, index_dtype: torch.dtype, out: Sequence[Any] | None) -> tuple[Tensor, Tensor]:
    weights, ids = outputs(rows, width, index_dtype, out)
    return (weights, ids) if out is None else (arguments.tensor("out[0]", weights), arguments.tensor("out[1]", ids))


def _aligning(
    ids: Tensor,
    num_experts: int,
    shared: int,
    extras: call.Extras,
    block_size: Any,
    expert_map: Any,
    given: Sequence[Any] | None,
) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Any, ...]]:
    """The three lists, and the arguments from `Aligned` on."""
    count = shared + (extras.placement.num_physical if extras.placement else num_experts)
    if count > MAX_EXPERTS:
        raise ValueError(
            f"at most {MAX_EXPERTS} experts can be aligned, physical and shared ones included, got {count}"
        )
    _, block_size, blocks = count_blocks(ids, count, block_size, "the ids")
    if expert_map is not None:
        arguments.tensor("expert_map", expert_map)
    if given is None:
        lists = experts.empty_outputs(ids, blocks, block_size)
    else:
        experts.check_outputs(_ALIGN_NAMES, lists := (given[2], given[3], given[4]))
    return lists, (expert_map, *lists, None, count, block_size, given is not None)


def _routing(
    weights: Any,
    ids: Any,
    padding: Any,
    bias: Any,
    score: Any,
    renormalize: Any,
    scale: Any,
    shared: int,
    extras: call.Extras,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The router's fields of the key from its score on, and its arguments. It checks types; modules check the rest."""
    if type(score) is not str or score not in SCORES:
        score = arguments.one_of("score", score, SCORES)
    if padding is not None:
        arguments.tensor("is_padding", padding)
    bias_dtype = None if bias is None else arguments.float_tensor("bias", bias).dtype
    renormalize = renormalize if type(renormalize) is bool else arguments.flag("renormalize", renormalize)
    placement = extras.placement or _NO_PLACEMENT
    routed = (weights, ids, None, padding, bias, arguments.finite("scale", scale), True, *extras.args, *placement)
    return (score, renormalize, bias_dtype, shared, *extras.fields), routed
