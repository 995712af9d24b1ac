"""`route`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.ops.routing import call, placement
from aiter_lite.ops.routing.declaration import check_k, count_experts, shared_have_logits
from aiter_lite.ops.routing.placement import Placement

NAMES = {"weights": "out[0]", "ids": "out[1]", "padding": "is_padding", **placement.NAMES} | {
    name: name
    for name in ("logits", "k", "bias", "num_groups", "topk_groups", "num_valid", "softcap", "hash_table", "token_ids")
}


def route(
    logits: Tensor,
    k: int,
    *,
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
    shared_weight: float | None = None,
    placement: Placement | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks each token's k best experts, and returns their float32 weights and their ids, both [..., k].

    Results descend by key, ties go to the lower id, and a NaN logit ranks as -inf, whatever its bias.

    Args:
        logits: [..., E] in float32, float16 or bfloat16, with any strides.
        k: from 1 to E.
        score: "softmax", "sigmoid", "sqrtsoftplus" or "identity". The picked scores are the weights.
        bias: [E]. With it the key is score + bias, else the logit. It never enters a weight.
        renormalize: divide a row's weights by their sum, where that is positive.
        scale: multiplies the weights last.
        num_groups: splits the experts into equal runs. A group's key is the sum of its two best keys with a bias,
            else its best key.
        topk_groups: only experts of so many best groups can be picked.
        is_padding: bool, [...]. Rows where it is set get ids -1 and weights 0.
        index_dtype: torch.int32, torch.uint32 or torch.int64. The default also takes `out` ids of the others.
        out: a (weights, ids) pair to write to and return.
        num_valid: one int32 or int64 on the logits' device. Rows from that number on are padding.
        softcap: c > 0 first replaces the logits x with c * tanh(x / c).
        num_shared_experts: so many last columns of the logits take no part in routing. Their sigmoids, neither
            renormalised nor scaled, and their column numbers follow the k picks in results that are so much wider.
        hash_table: [V, k] integers. A token's ids are its row, in place of its best keys.
        token_ids: [...] integers, each row's place in `hash_table`. Out of range, as for an expert there, gives id -1
            and weight 0.
        shared_weight: with it the shared experts have no logits, as in DeepSeek's models. Ids from E on follow the
            picks, each with this weight, unscaled.
        placement: turns the ids into those of physical experts, and counts their load.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(route, logits, locals())
    # The guards, here and below, only spare ordinary values the cost of the full checks.
    shared, extras = num_shared_experts, None
    if not (
        type(num_groups) is type(topk_groups) is type(shared) is int
        and type(softcap) is float
        and num_groups == topk_groups == 1
        and shared == softcap == 0
        and num_valid is hash_table is token_ids is None
        and shared_weight is None
        and placement is None
    ):
        options = (num_groups, topk_groups, num_valid, hash_table, token_ids, softcap, shared_weight, placement)
        extras = call.extras(NAMES, "route", *options)
        if type(shared) is not int or shared or shared_weight is not None:
            shared = call.count_shared("logits", logits, shared, shared_weight is not None)
    return route_with(logits, k, score, bias, renormalize, scale, is_padding, index_dtype, out, shared, extras)


def route_with(
    logits: Tensor,
    k: int,
    score: str,
    bias: Tensor | None,
    renormalize: bool,
    scale: float,
    is_padding: Tensor | None,
    index_dtype: torch.dtype,
    out: tuple[Tensor, Tensor] | None,
    shared: int,
    extras: call.Extras | None,
) -> tuple[Tensor, Tensor]:
    if type(k) is not int or k < 1 or out is None:
        shared_logits = shared if shared and extras and shared_have_logits(extras.fields) else 0
        k = check_k("k", k, count_experts("logits", logits, shared_logits))
    if type(scale) is not float or scale != 1.0:
        scale = arguments.finite("scale", scale)
    weights, ids = outputs(logits, k + shared, index_dtype, out)
    call.run(NAMES, score, logits, weights, ids, k, renormalize, None, bias, is_padding, scale, True, shared, extras)
    return weights, ids


def outputs(rows: Tensor, width: int, index_dtype: torch.dtype, out: Sequence[Tensor] | None) -> tuple[Tensor, Tensor]:
    """The caller's weights and ids, or new ones for each of the rows."""
    if index_dtype is not torch.int32:
        arguments.one_of("index_dtype", index_dtype, arguments.INDEX_DTYPES)
    if out is None:
        return call.empty_outputs(rows, width, index_dtype)
    weights, ids = out if type(out) is tuple and len(out) == 2 else arguments.parts("out", out, ("weights", "ids"))
    if index_dtype is not torch.int32 and arguments.tensor("out[1]", ids).dtype != index_dtype:
        raise TypeError(f"out[1] must have dtype {index_dtype}, the index_dtype, got {ids.dtype}")
    return weights, ids
