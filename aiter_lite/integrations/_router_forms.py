"""transformers' routers, restated around a gate. Each form returns what its routers do, in the same dtypes.

A form reads the router's tensors and options on every call, so nothing goes stale when they are moved or replaced.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

Route = Callable[..., tuple[Tensor, Tensor]]
Outputs = tuple[Tensor, ...]
Gate = Callable[..., tuple[Tensor, Tensor, Tensor]]  # `in_two_steps` without its first argument
Form = Callable[..., Outputs]  # takes `Operators`, the router, and its arguments by transformers' names

_SCORES = {"Sigmoid": "sigmoid", "SqrtSoftplusActivation": "sqrtsoftplus"}  # by the class of an activation


class Operators(NamedTuple):
    gate: Gate  # projects with the router's `weight`
    route: Route  # for a router whose logits take other steps, or come from a child that may have hooks


def in_two_steps(
    route: Route,
    router: Any,
    hidden: Tensor,
    linear_bias: Tensor | None = None,
    upcast: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The router's own projection, in float32 if `upcast`, and then `route`. Returns (logits, weights, ids)."""
    weight = router.weight
    if upcast:
        hidden, weight = hidden.float(), weight.float()
        linear_bias = None if linear_bias is None else linear_bias.float()
    logits = linear(hidden, weight, linear_bias)
    return logits, *route(logits, router.top_k, index_dtype=torch.int64, **options)


def mixtral(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    return ops.gate(router, _rows(hidden), renormalize=True)


def qwen3(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, _rows(hidden), renormalize=bool(router.norm_topk_prob))
    return logits, weights.type_as(logits), ids


def qwen3_5(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = mixtral(ops, router, hidden)
    return logits, weights.type_as(logits), ids


def gpt_oss(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, hidden, router.bias, renormalize=True)
    return logits, weights.type_as(logits), ids


def granite(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, hidden, renormalize=True)
    return logits.float(), weights.type_as(hidden), ids


def granite_ids_first(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    return granite(ops, router, hidden)[::-1]


def llama4(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, hidden, router.bias, score="sigmoid")
    return torch.zeros_like(logits).scatter_(-1, ids, weights.type_as(logits)), logits


def deepseek_v2(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    grouped = router.topk_method == "group_limited_greedy"
    return ops.gate(
        router,
        _rows(hidden),
        upcast=True,
        scale=router.routed_scaling_factor,
        num_groups=router.num_group if grouped else 1,
        topk_groups=router.topk_group if grouped else 1,
    )


def deepseek_v3(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(
        router,
        _rows(hidden),
        upcast=True,
        score="sigmoid",
        bias=router.e_score_correction_bias,
        renormalize=bool(router.norm_topk_prob),
        scale=getattr(router, "routed_scaling_factor", 1.0),  # Beam's block applies it
        num_groups=router.num_group or 1,
        topk_groups=router.topk_group or 1,
    )
    return logits, weights.type_as(logits), ids  # autocast makes the logits 16 bits wide


def minicpm5(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    with _no_autocast(hidden):
        return deepseek_v3(ops, router, hidden)


def deepseek_v4(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, _rows(hidden), bias=router.e_score_correction_bias, **_v4_options(router))
    return logits, weights.type_as(logits), ids


def deepseek_v4_hash(ops: Operators, router: Any, hidden: Tensor, input_ids: Tensor) -> Outputs:
    logits = linear(_rows(hidden), router.weight)
    table = {"hash_table": router.tid2eid, "token_ids": input_ids.reshape(-1)}
    weights, ids = _pick(ops, logits, router.top_k, **table, **_v4_options(router))
    return logits, weights.type_as(logits), ids


def inkling2(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    bias = router.e_score_correction_bias
    logits, weights, ids = ops.gate(router, _rows(hidden), upcast=True, bias=bias, **_v4_options(router))
    return logits, weights.type_as(logits), ids


def jamba(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, hidden)
    return logits, weights.type_as(hidden), ids


def cohere2(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    score = router.expert_selection_fn
    renormalize = score == "softmax" or bool(router.norm_topk_prob)
    logits, weights, ids = ops.gate(router, hidden, score=score, renormalize=renormalize)
    return logits, weights.type_as(hidden), ids


def lara(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, _rows(hidden), upcast=True, renormalize=bool(router.norm_topk_prob))
    return logits, weights.type_as(hidden), ids


def flint(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    with _no_autocast(hidden):
        return ops.gate(router, _rows(hidden), upcast=True, score="sigmoid", renormalize=bool(router.norm_topk_prob))


def privacy_filter(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = ops.gate(router, hidden, router.bias, upcast=True, renormalize=True, scale=1 / router.top_k)
    return logits, weights.type_as(logits), ids


def mistral4(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    return _mistral(ops, router, hidden, renormalize=bool(router.norm_topk_prob))


def mistral_large4(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    return _mistral(ops, router, hidden, upcast=True, renormalize=True)


def ernie(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    statics = router.moe_statics
    # accelerate fetches an offloaded bias only for a call of the module that holds it, which adds it to its input.
    bias = statics(0.0) if "_hf_hook" in vars(statics) else statics.e_score_correction_bias[0]
    with _no_autocast(hidden):
        logits, weights, ids = ops.gate(router, hidden, upcast=True, bias=bias, renormalize=True)
    return logits, weights.type_as(hidden), ids


def hy_v3(ops: Operators, router: Any, hidden: Tensor, e_score_correction_bias: Tensor) -> Outputs:
    options = _biased_sigmoid(e_score_correction_bias, router.router_scaling_factor)
    logits, weights, ids = ops.gate(router, _rows(hidden), upcast=True, **options)
    return logits, weights.type_as(logits), ids


def minimax_m2(ops: Operators, router: Any, hidden: Tensor, e_score_correction_bias: Tensor) -> Outputs:
    dtype = router.weight.dtype
    upcast = dtype == torch.float32
    rows = _rows(hidden if upcast else hidden.to(dtype))
    return ops.gate(router, rows, upcast=upcast, **_biased_sigmoid(e_score_correction_bias))


def minimax_m3(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    return minimax_m2(ops, router, hidden, router.e_score_correction_bias)


def lfm2(ops: Operators, router: Any, hidden: Tensor, expert_bias: Tensor | None = None) -> Outputs:
    options = _biased_sigmoid(expert_bias if router.use_expert_bias else None, router.routed_scaling_factor)
    logits, weights, ids = ops.gate(router, hidden, **options | {"renormalize": bool(router.norm_topk_prob)})
    return logits, weights.type_as(logits), ids


def laguna(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits = linear(_rows(hidden), router.weight).float()
    if (cap := router.router_logit_softcapping) > 0:  # here, since it returns the capped logits
        logits = (logits / cap).tanh() * cap
    weights, ids = _pick(ops, logits, router.top_k, **_biased_sigmoid(router.e_score_correction_bias))
    return logits, weights.type_as(hidden), ids


def muse_spark(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits = linear(_rows(hidden).float(), router.weight.float()) * router.output_multiplier
    options = _biased_sigmoid(router.e_score_correction_bias, router.routed_scaling_factor)
    weights, ids = _pick(ops, logits, router.top_k, **options)
    return logits, weights.type_as(logits), ids


def afmoe(ops: Operators, router: Any, hidden: Tensor, expert_bias: Tensor) -> Outputs:
    logits = router.gate(_rows(hidden)).float()
    return logits, *_pick(ops, logits, router.top_k, **_biased_sigmoid(expert_bias, router.route_scale))


def ergo(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits = router.linear(_rows(hidden))
    options = _biased_sigmoid(router.e_score_correction_bias, router.routed_scaling_factor)
    weights, ids = _pick(ops, logits, router.top_k, **options)
    return logits, weights.type_as(hidden).float(), ids


def hunyuan(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits = router.wg(_rows(hidden.float() if router.wg.weight.dtype == torch.float32 else hidden))
    weights, ids = _pick(ops, logits, router.top_k, renormalize=True)
    return logits, weights.type_as(logits), ids


def longcat(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits = linear(_rows(hidden).float(), router.classifier.weight.float())
    bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    weights, ids = _pick(ops, logits, router.top_k, bias=bias, scale=scale)
    return logits, weights.type_as(logits), ids


def longcat_without_logits(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    return longcat(ops, router, hidden)[1:]


def gemma4(ops: Operators, router: Any, hidden: Tensor) -> Outputs:
    logits = router.proj(router.norm(hidden) * router.scale * router.scalar_root_size)
    weights, ids = _pick(ops, logits, router.config.top_k_experts, renormalize=True)
    return logits.softmax(-1, dtype=torch.float32), weights * router.per_expert_scale[ids], ids


def _mistral(ops: Operators, router: Any, hidden: Tensor, **options: Any) -> Outputs:
    if router.topk_group != router.num_group:
        # It ranks a group by its two best scores, as `route` does with a bias.
        bias = hidden.new_zeros(router.num_experts, dtype=torch.float32)
        options |= {"bias": bias, "num_groups": router.num_group, "topk_groups": router.topk_group}
    logits, weights, ids = ops.gate(router, _rows(hidden), scale=router.routed_scaling_factor, **options)
    return logits, weights.type_as(logits), ids


def _v4_options(router: Any) -> dict[str, Any]:
    score = type(router.score_fn).__name__
    return {"score": _SCORES.get(score, score), "renormalize": True, "scale": router.routed_scaling_factor}


def _biased_sigmoid(bias: Tensor | None, scale: float = 1.0) -> dict[str, Any]:
    return {"score": "sigmoid", "bias": bias, "renormalize": True, "scale": scale}


def _pick(ops: Operators, logits: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
    return ops.route(logits, k, index_dtype=torch.int64, **options)


def _no_autocast(hidden: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = hidden.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


def _rows(hidden: Tensor) -> Tensor:
    return hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1])
