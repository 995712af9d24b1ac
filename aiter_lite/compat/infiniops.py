"""InfiniOps' routing signatures. They write their outputs in place and return None.

A padded row gets ids -1 (all ones in uint32) and keeps the weights of a real row.
"""

from torch import Tensor

from aiter_lite.core import arguments
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import check_k, count_experts

__all__ = ["topk_sigmoid", "topk_softmax", "topksoftmax_infinilm"]

_SOFTMAX_NAMES = {
    "logits": "gating_output",
    "bias": "bias",
    "padding": "is_padding",
    "weights": "topk_weights",
    "ids": "topk_indices",
    "sources": "token_expert_indices",
}
_SIGMOID_NAMES = _SOFTMAX_NAMES | {"bias": "e_score_correction_bias", "ids": "topk_ids"}
_INFINILM_NAMES = {"logits": "input", "k": "topk", "renormalize": "norm", "weights": "values", "ids": "indices"}


def topk_softmax(
    gating_output: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
) -> None:
    """`route` with softmax scores. k is the last dimension of `topk_indices`."""
    logits, sources = gating_output, token_expert_indices
    call.run(
        _SOFTMAX_NAMES, "softmax", logits, topk_weights, topk_indices, None, renormalize, sources, bias, is_padding
    )


def topk_sigmoid(
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    routed_scaling_factor: float,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
) -> None:
    """`route` with sigmoid scores. k is the last dimension of `topk_ids`."""
    call.run(
        _SIGMOID_NAMES,
        "sigmoid",
        gating_output,
        topk_weights,
        topk_ids,
        renormalize=renormalize,
        sources=token_expert_indices,
        bias=e_score_correction_bias,
        padding=is_padding,
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
    )


def topksoftmax_infinilm(input: Tensor, topk: int, norm: bool, values: Tensor, indices: Tensor) -> None:
    """`route(input, topk, renormalize=norm, out=(values, indices))`."""
    if type(topk) is not int or topk < 1:
        topk = check_k("topk", topk, count_experts("input", input))
    call.run(_INFINILM_NAMES, "softmax", input, values, indices, topk, norm)
