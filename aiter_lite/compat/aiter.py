"""Routing under aiter's names and argument order, so that `import aiter_lite as aiter` works."""

from collections.abc import Mapping

from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import check_k, count_experts

_NAMES = {
    "logits": "gating_output",
    "weights": "topk_weights",
    "ids": "topk_indices",
    "sources": "token_expert_indices",
    "renormalize": "need_renorm",
    "bias": "correction_bias",
    "score": "score_func",
}
_GROUPED_NAMES = _NAMES | {"ids": "topk_ids", "num_groups": "num_expert_group", "topk_groups": "topk_group"}
_HIP_NAMES = _GROUPED_NAMES | {"topk_groups": "topk_grp"}
_FUSED_NAMES = _GROUPED_NAMES | {"logits": "input", "bias": "bias", "k": "topk"}


def topk_sigmoid(topk_weights: Tensor, topk_indices: Tensor, gating_output: Tensor) -> None:
    """Llama 4's router: writes the ids of each row's k largest logits, and their sigmoids.

    k is the last dimension of `topk_indices`. Otherwise as `route`.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_sigmoid, gating_output, locals())
    call.run(_NAMES, "sigmoid", gating_output, topk_weights, topk_indices, spare_columns=True)


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "sigmoid",
) -> None:
    """Writes the ids of each row's k largest logits, and their softmax scores, renormalised if `need_renorm`.

    k is the last dimension of `topk_indices`, and `token_expert_indices[t, j]` becomes `j * T + t`. The last
    `num_shared_experts` columns of the logits take no part in routing: their sigmoids follow the k weights, unless
    `shared_expert_scoring_func` is "". Further columns of `topk_weights` stay as they are.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_softmax, gating_output, locals())
    if type(num_shared_experts) is not int or num_shared_experts:
        num_shared_experts = call.count_shared("gating_output", gating_output, num_shared_experts)
    if shared_expert_scoring_func != "sigmoid":
        arguments.one_of("shared_expert_scoring_func", shared_expert_scoring_func, ("", "sigmoid"))
        if num_shared_experts:
            gating_output, num_shared_experts = gating_output[..., :-num_shared_experts], 0
    logits, weights, ids, sources = gating_output, topk_weights, topk_indices, token_expert_indices
    shared = num_shared_experts  # keywords would cost a hundredth of the call
    call.run(
        _NAMES, "softmax", logits, weights, ids, None, need_renorm, sources, None, None, 1.0, False, shared, None, True
    )


def topk_softmax_asm(
    topk_weights: Tensor, topk_indices: Tensor, token_expert_indices: Tensor, gating_output: Tensor, need_renorm: bool
) -> None:
    """`topk_softmax`, under the name of aiter's second kernel for it. The outputs may have spare rows."""
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_softmax_asm, gating_output, locals())
    weights, ids, sources = (
        own_rows(each, gating_output) for each in (topk_weights, topk_indices, token_expert_indices)
    )
    topk_softmax(weights, ids, sources, gating_output, need_renorm)


def topk_gating(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    """`route` with any score and no groups, in place. An empty bias is none. The rest is as for `topk_softmax`."""
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_gating, gating_output, locals())
    if type(num_shared_experts) is not int or num_shared_experts:
        num_shared_experts = call.count_shared("gating_output", gating_output, num_shared_experts)
    if isinstance(correction_bias, Tensor) and not correction_bias.numel():
        correction_bias = None
    scale = routed_scaling_factor
    if type(scale) is not float or scale != 1.0:
        scale = arguments.finite("routed_scaling_factor", scale)
    call.run(
        _NAMES,
        score_func,
        gating_output,
        topk_weights,
        topk_indices,
        renormalize=need_renorm,
        bias=correction_bias,
        scale=scale,
        num_shared=num_shared_experts,
        spare_columns=True,
    )


topk_softplus = topk_gating


def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    """DeepSeek-V2's router, in place: picks among the `topk_group` groups that have the largest logits.

    The scores are softmax, or else sigmoid. k is the last dimension of `topk_ids`.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(grouped_topk, gating_output, locals())
    call.run(
        _GROUPED_NAMES,
        "softmax" if arguments.flag("is_softmax", is_softmax) else "sigmoid",
        gating_output,
        topk_weights,
        topk_ids,
        renormalize=need_renorm,
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
        extras=call.extras(_GROUPED_NAMES, "aiter", num_expert_group, topk_group),
        spare_columns=True,
    )


def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """DeepSeek-V3's router, in place: experts rank by sigmoid + bias, and groups by the sum of their best two.

    k is the last dimension of `topk_ids`.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(biased_grouped_topk, gating_output, locals())
    options = (num_expert_group, topk_group, need_renorm, routed_scaling_factor)
    _route_by_bias(_GROUPED_NAMES, gating_output, correction_bias, topk_weights, topk_ids, *options)


def biased_grouped_topk_hip(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_grp: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """`biased_grouped_topk`, under the name of aiter's kernel for few tokens."""
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(biased_grouped_topk_hip, gating_output, locals())
    options = (num_expert_group, topk_grp, need_renorm, routed_scaling_factor)
    _route_by_bias(_HIP_NAMES, gating_output, correction_bias, topk_weights, topk_ids, *options)


def moe_fused_gate(
    input: Tensor,
    bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    n_share_experts_fusion: int,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`biased_grouped_topk` that always renormalises, and returns its two outputs. Shared experts are refused."""
    if not isinstance(input, Tensor) and cupy_arrays.is_array(input):
        return cupy_arrays.call(moe_fused_gate, input, locals())
    arguments.lacking({"n_share_experts_fusion": n_share_experts_fusion}, {"n_share_experts_fusion": 0})
    k = check_k("topk", topk, count_experts("input", input))
    options = (num_expert_group, topk_group, True, routed_scaling_factor, k)
    _route_by_bias(_FUSED_NAMES, input, bias, topk_weights, topk_ids, *options)
    return topk_weights, topk_ids


def own_rows(output: Tensor, logits: Tensor) -> Tensor:
    """Without the rows that it has beyond those of [T, E] logits. Anything else is left for the call to check."""
    are_matrices = isinstance(output, Tensor) and isinstance(logits, Tensor) and output.ndim == logits.ndim == 2
    return output[: len(logits)] if are_matrices and output.shape[0] > logits.shape[0] else output


def _route_by_bias(
    names: Mapping[str, str],
    logits: Tensor,
    bias: Tensor,
    weights: Tensor,
    ids: Tensor,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    scale: float,
    k: int | None = None,
) -> None:
    call.run(
        names,
        "sigmoid",
        logits,
        weights,
        ids,
        k,
        renormalize,
        bias=arguments.tensor(names["bias"], bias),
        scale=arguments.finite("routed_scaling_factor", scale),
        extras=call.extras(names, "aiter", num_groups, topk_groups),
        spare_columns=True,
    )
