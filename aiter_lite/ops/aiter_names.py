"""Routing under aiter's names and argument order, so that `import aiter_lite as aiter` works."""

from torch import Tensor

from aiter_lite.ops import arguments, cupy_arrays, module_gate, module_topk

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


def topk_sigmoid(topk_weights: Tensor, topk_indices: Tensor, gating_output: Tensor) -> None:
    """Llama 4's router: writes the ids of each row's k largest logits, and their sigmoids.

    k is the last dimension of `topk_indices`. Otherwise as `route`.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_sigmoid, gating_output, locals())
    module_topk.run(_NAMES, "sigmoid", gating_output, topk_weights, topk_indices)


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """Writes the ids of each row's k largest logits, and their softmax scores, renormalised if `need_renorm`.

    k is the last dimension of `topk_indices`, and `token_expert_indices[t, j]` becomes `j * T + t`. The last
    `num_shared_experts` columns of the logits take no part in routing: their sigmoids follow the k weights in a
    `topk_weights` that is so much wider. `shared_expert_scoring_func` is "" or "sigmoid", which mean the same.
    """
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_softmax, gating_output, locals())
    if type(num_shared_experts) is not int or num_shared_experts:
        num_shared_experts = module_topk.count_shared("gating_output", gating_output, num_shared_experts)
    if shared_expert_scoring_func != "":
        arguments.one_of("shared_expert_scoring_func", shared_expert_scoring_func, ("", "sigmoid"))
    module_topk.run(
        _NAMES,
        "softmax",
        gating_output,
        topk_weights,
        topk_indices,
        renormalize=need_renorm,
        sources=token_expert_indices,
        num_shared=num_shared_experts,
    )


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
    """`route` with any score and no groups, in place. k and shared experts are as for `topk_softmax`."""
    if not isinstance(gating_output, Tensor) and cupy_arrays.is_array(gating_output):
        return cupy_arrays.call(topk_gating, gating_output, locals())
    if type(num_shared_experts) is not int or num_shared_experts:
        num_shared_experts = module_topk.count_shared("gating_output", gating_output, num_shared_experts)
    module_topk.run(
        _NAMES,
        score_func,
        gating_output,
        topk_weights,
        topk_indices,
        renormalize=need_renorm,
        bias=correction_bias,
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
        num_shared=num_shared_experts,
    )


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
    module_topk.run(
        _GROUPED_NAMES,
        "softmax" if arguments.flag("is_softmax", is_softmax) else "sigmoid",
        gating_output,
        topk_weights,
        topk_ids,
        renormalize=need_renorm,
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
        gate=module_gate.gate(_GROUPED_NAMES, "aiter", num_expert_group, topk_group),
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
    module_topk.run(
        _GROUPED_NAMES,
        "sigmoid",
        gating_output,
        topk_weights,
        topk_ids,
        renormalize=need_renorm,
        bias=arguments.tensor("correction_bias", correction_bias),
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
        gate=module_gate.gate(_GROUPED_NAMES, "aiter", num_expert_group, topk_group),
    )
