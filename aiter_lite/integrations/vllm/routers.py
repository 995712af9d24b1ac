"""The signatures of vLLM's inner routers, which only the plugin needs. The public ones are in compat.vllm."""

import torch
from torch import Tensor

from aiter_lite import route
from aiter_lite.core import arguments


def grouped_topk(
    hidden_states: Tensor | None,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The grouped router as a whole, since vLLM's reaches `_custom_ops` only with a bias."""
    arguments.one_of("scoring_func", scoring_func, ("softmax", "sigmoid"))
    return route(
        gating_output,
        topk,
        score=scoring_func,
        bias=e_score_correction_bias,
        renormalize=renormalize,
        scale=routed_scaling_factor,
        num_groups=num_expert_group,
        topk_groups=topk_group,
        is_padding=is_padding,
    )


def dsv4_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    indices_dtype: torch.dtype,
    routed_scaling_factor: float,
    is_padding: Tensor | None = None,
    input_ids: Tensor | None = None,
    bias_vl: Tensor | None = None,
    image_sentinel_lo: int = 0,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V4's shortcut past `_custom_ops`, which always picks 6. Only `bias_vl` needs the token ids."""
    arguments.lacking({"bias_vl": bias_vl}, {"bias_vl": None})
    return route(
        gating_output,
        6,
        score="sqrtsoftplus",
        bias=correction_bias,
        renormalize=True,
        scale=routed_scaling_factor,
        is_padding=is_padding,
        index_dtype=indices_dtype,
    )


def cpu_softmax_topk(router_logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return route(router_logits, top_k, renormalize=renormalize)


def cpu_grouped_topk(
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int,
    topk_group: int,
    scoring_func: str,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    options = (num_expert_group, topk_group, scoring_func, routed_scaling_factor, e_score_correction_bias)
    return grouped_topk(None, gating_output, topk, renormalize, *options)
