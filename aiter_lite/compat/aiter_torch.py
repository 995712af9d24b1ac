"""The grouped routers in plain torch, which aiter ships for its users to check the kernels against."""

import math

from torch import Tensor

from aiter_lite.core import arguments
from aiter_lite.ops.routing import portable
from aiter_lite.ops.routing.declaration import RouteKey, check_groups, check_k, count_experts

_NAMES = {"k": "topk", "num_groups": "num_expert_group", "topk_groups": "topk_group"}


def grouped_topk_torch(
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor]:
    """Returns the float32 weights and the int32 ids that `grouped_topk` writes, without a scale."""
    arguments.one_of("scoring_func", scoring_func, ("softmax", "sigmoid"))
    return _route(gating_output, None, topk, scoring_func, renormalize, num_expert_group, topk_group)


def biased_grouped_topk_torch(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    return_score: bool = False,
) -> tuple[Tensor, ...]:
    """The same for `biased_grouped_topk`. With `return_score`, every expert's sigmoid follows."""
    experts = count_experts("gating_output", gating_output)
    if arguments.float_tensor("correction_bias", correction_bias).shape != (experts,):
        raise ValueError(f"correction_bias must have shape [{experts}], got {list(correction_bias.shape)}")
    picks = _route(gating_output, correction_bias, topk, "sigmoid", renormalize, num_expert_group, topk_group)
    return (*picks, gating_output.float().nan_to_num(-math.inf).sigmoid()) if return_score else picks


def _route(
    logits: Tensor, bias: Tensor | None, k: int, score: str, renormalize: bool, groups: int, kept: int
) -> tuple[Tensor, Tensor]:
    experts, bias_dtype = count_experts("gating_output", logits), None if bias is None else bias.dtype
    check_groups(_NAMES, experts, k := check_k("topk", k, experts), groups, kept)
    key = RouteKey(
        logits.dtype, experts, k, score, arguments.flag("renormalize", renormalize), bias_dtype, 0, groups, kept
    )
    weights, ids = portable.results(key, logits, bias)
    return weights, ids.int()
