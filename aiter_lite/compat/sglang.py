"""SGLang's signatures, as of its version 1.0.1.

Its softmax differs from all the others: the bias is added to the logits, after the cap, and so enters the weights.
"""

from torch import Tensor

from aiter_lite.compat.sglang_topk import (
    fast_topk,
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
    plan_topk_v2,
    topk_transform_packed_v2,
    topk_transform_paged,
    topk_transform_paged_v2,
    topk_transform_ragged_v2,
)
from aiter_lite.core import arguments, writes
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import count_experts

__all__ = [
    "fast_topk",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "moe_fused_gate",
    "plan_topk_v2",
    "topk_sigmoid",
    "topk_softmax",
    "topk_transform_packed_v2",
    "topk_transform_paged",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
]

_NAMES = {
    "logits": "gating_output",
    "weights": "topk_weights",
    "ids": "topk_ids",
    "bias": "correction_bias",
    "softcap": "moe_softcapping",
}
_FUSED_NAMES = _NAMES | {
    "logits": "scores",
    "bias": "bias",
    "k": "topk less num_fused_shared_experts",
    "num_groups": "num_expert_group",
    "topk_groups": "topk_group",
    "num_valid": "num_token_non_padded",
}
_DEFAULTS_OF_LACKING = {
    "bias_alt": None,
    "input_ids": None,
    "bias_alt_token_id": None,
    "dp_real_rows": None,
    "renormalize_epsilon": 0.0,
    "packed_out": None,
    "sqrtsoftplus_log1p": False,
}


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: Tensor | None = None,
) -> None:
    """Writes the k largest of softmax(cap * tanh(x / cap) + bias). k is the last dimension of `topk_ids`."""
    extras = call.extras(_NAMES, "sglang", softcap=moe_softcapping)
    call.run(
        _NAMES, "softmax", gating_output, topk_weights, topk_ids, None, renormalize, bias=correction_bias, extras=extras
    )


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    num_fused_shared_experts: int = 0,
) -> None:
    """`route` with sigmoid scores, in place. The scale multiplies them only with `renormalize`.

    A shared expert takes the last column of the outputs, with id E. Its weight is 1 with `renormalize`, and else the
    sum of the others over the scale.
    """
    factor, shared = routed_scaling_factor, num_fused_shared_experts
    if not (type(factor) is float and type(shared) is int and factor == 1.0 and shared == 0):  # the checks are slow
        factor = arguments.finite("routed_scaling_factor", factor)
        shared = arguments.integer("num_fused_shared_experts", shared, 0, 1)
        renormalize = arguments.flag("renormalize", renormalize)
    k, extras, scale = None, None, factor if renormalize is True else 1.0
    if shared:
        most = count_experts("gating_output", gating_output) + 1
        width = arguments.columns("topk_ids", topk_ids)
        k = arguments.integer("the last dimension of topk_ids", width, 2, most, " (the shared expert included)") - 1
        extras = call.extras(_NAMES, "sglang", shared_weight=1.0 if renormalize else _inverse(factor))
    logits, bias = gating_output, correction_bias
    call.run(
        _NAMES,
        "sigmoid",
        logits,
        topk_weights,
        topk_ids,
        k,
        renormalize,
        None,
        bias,
        None,
        scale,
        False,
        shared,
        extras,
    )
    if shared and not renormalize:
        weights = topk_weights.detach()
        with writes.permitted(weights):
            weights[..., -1].mul_(weights[..., :-1].sum(-1))


def moe_fused_gate(
    scores: Tensor,
    bias: Tensor | None,
    topk: int,
    scoring_func: str = "sigmoid",
    num_fused_shared_experts: int = 0,
    renormalize: bool = True,
    routed_scaling_factor: float | None = 1.0,
    apply_routed_scaling_factor_on_output: bool = False,
    moe_softcapping: float = 0.0,
    num_expert_group: int = 1,
    topk_group: int = 1,
    *,
    num_token_non_padded: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor]:
    """Returns float32 weights and int32 ids, both [..., topk]. `scores` holds logits.

    The last `num_fused_shared_experts` of the `topk` slots have ids from E on. Their weight is 1 if the routed ones
    are scaled, and else 1 / `routed_scaling_factor`. A group's key is always the sum of its two best. The cap acts
    on softmax alone. SGLang's further options are refused, unless they have their default values.
    """
    if others:
        arguments.lacking(others, _DEFAULTS_OF_LACKING)
    num_experts = count_experts("scores", scores)
    shared = arguments.integer("num_fused_shared_experts", num_fused_shared_experts, 0, arguments.MAX_EXPERTS)
    topk = arguments.integer("topk", topk, shared + 1, shared + num_experts, " (shared experts included)")
    score = scoring_func.lower() if isinstance(scoring_func, str) else scoring_func
    arguments.one_of("scoring_func", score, ("sigmoid", "sqrtsoftplus", "softmax"))

    factor = 1.0 if routed_scaling_factor is None else arguments.finite("routed_scaling_factor", routed_scaling_factor)
    scale, shared_weight = factor, 1.0
    if not arguments.flag("apply_routed_scaling_factor_on_output", apply_routed_scaling_factor_on_output):
        scale, shared_weight = 1.0, _inverse(factor) if shared else 0.0

    if type(num_expert_group) is int and num_expert_group in (0, 1):  # SGLang then ignores topk_group
        num_expert_group = topk_group = 1
    groups, cap = (num_expert_group, topk_group), moe_softcapping
    extras = call.extras(_FUSED_NAMES, "sglang", *groups, num_token_non_padded, None, None, cap, shared_weight)
    weights, ids = call.empty_outputs(scores, topk)
    k = topk - shared
    call.run(_FUSED_NAMES, score, scores, weights, ids, k, renormalize, None, bias, None, scale, True, shared, extras)
    return weights, ids


def _inverse(factor: float) -> float:
    if abs(factor) * arguments.LARGEST_FLOAT32 < 1:
        raise ValueError(f"routed_scaling_factor must have an inverse, the shared experts' weight, got {factor}")
    return 1 / factor
