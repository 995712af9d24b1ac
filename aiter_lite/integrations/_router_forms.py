"""transformers' routers, restated around a gate. Each form returns what its routers do, in the same dtypes.

A form reads the router's tensors and options on every call, so nothing goes stale when they are moved or replaced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Route = Callable[..., tuple[Tensor, Tensor]]
Outputs = tuple[Tensor, ...]
Gate = Callable[..., tuple[Tensor, Tensor, Tensor]]  # `in_two_steps` without its first argument
Form = Callable[[Gate, Any, Tensor], Outputs]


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
    logits = linear(hidden, weight, linear_bias)
    return logits, *route(logits, router.top_k, index_dtype=torch.int64, **options)


def mixtral(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    return gate(router, _rows(hidden), renormalize=True)


def qwen3(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = gate(router, _rows(hidden), renormalize=bool(router.norm_topk_prob))
    return logits, weights.type_as(logits), ids


def qwen3_5(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = mixtral(gate, router, hidden)
    return logits, weights.type_as(logits), ids


def gpt_oss(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = gate(router, hidden, router.bias, renormalize=True)
    return logits, weights.type_as(logits), ids


def granite(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = gate(router, hidden, renormalize=True)
    return logits.float(), weights.type_as(hidden), ids


def granite_ids_first(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    return granite(gate, router, hidden)[::-1]


def llama4(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = gate(router, hidden, router.bias, score="sigmoid")
    return torch.zeros_like(logits).scatter_(-1, ids, weights.type_as(logits)), logits


def deepseek_v2(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    grouped = router.topk_method == "group_limited_greedy"
    return gate(
        router,
        _rows(hidden),
        upcast=True,
        scale=router.routed_scaling_factor,
        num_groups=router.num_group if grouped else 1,
        topk_groups=router.topk_group if grouped else 1,
    )


def deepseek_v3(gate: Gate, router: Any, hidden: Tensor) -> Outputs:
    logits, weights, ids = gate(
        router,
        _rows(hidden),
        upcast=True,
        score="sigmoid",
        bias=router.e_score_correction_bias,
        renormalize=bool(router.norm_topk_prob),
        scale=router.routed_scaling_factor,
        num_groups=router.num_group,
        topk_groups=router.topk_group,
    )
    return logits, weights.type_as(logits), ids  # autocast makes the logits 16 bits wide


def _rows(hidden: Tensor) -> Tensor:
    return hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1])


# Each model's folder in transformers, its router's class, and the forms that this has had in different releases.
ROUTERS: list[tuple[str, str, *tuple[Form, ...]]] = [
    ("mixtral", "MixtralTopKRouter", mixtral),
    ("minimax", "MiniMaxTopKRouter", mixtral),
    ("olmoe", "OlmoeTopKRouter", qwen3),
    ("flex_olmo", "FlexOlmoTopKRouter", qwen3),
    ("qwen2_moe", "Qwen2MoeTopKRouter", qwen3),
    ("qwen3_moe", "Qwen3MoeTopKRouter", qwen3),
    ("qwen3_next", "Qwen3NextTopKRouter", qwen3),
    ("qwen3_5_moe", "Qwen3_5MoeTopKRouter", qwen3_5),
    ("qwen3_vl_moe", "Qwen3VLMoeTextTopKRouter", qwen3_5),
    ("qwen4_moe", "Qwen4MoeTextTopKRouter", qwen3),
    ("qwen4_exp", "Qwen4ExpTextTopKRouter", qwen3),
    ("gpt_oss", "GptOssTopKRouter", gpt_oss),
    ("granitemoe", "GraniteMoeTopKRouter", granite, granite_ids_first),
    ("granitemoehybrid", "GraniteMoeHybridTopKRouter", granite, granite_ids_first),
    ("granitemoeshared", "GraniteMoeSharedTopKRouter", granite, granite_ids_first),
    ("granitemoe_swa", "GraniteMoeSWATopKRouter", granite, granite_ids_first),
    ("llama4", "Llama4Router", llama4),
    ("deepseek_v2", "DeepseekV2TopkRouter", deepseek_v2),
    ("deepseek_v3", "DeepseekV3TopkRouter", deepseek_v3),
    ("deepseek_v32", "DeepseekV32TopkRouter", deepseek_v3),
    ("dots1", "Dots1TopkRouter", deepseek_v3),
    ("exaone_moe", "ExaoneMoeTopkRouter", deepseek_v3),
    ("glm4_moe", "Glm4MoeTopkRouter", deepseek_v3),
    ("glm4_moe_lite", "Glm4MoeLiteTopkRouter", deepseek_v3),
    ("glm4v_moe", "Glm4vMoeTextTopkRouter", deepseek_v3),
    ("glm5_next", "Glm5NextTextTopkRouter", deepseek_v3),
    ("glm_moe_dsa", "GlmMoeDsaTopkRouter", deepseek_v3),
    ("kimi_linear", "KimiLinearTopkRouter", deepseek_v3),
    ("mimo_v2_flash", "MiMoV2FlashTopkRouter", deepseek_v3),
    ("nemotron_h", "NemotronHTopkRouter", deepseek_v3),
    ("solar_open", "SolarOpenTopkRouter", deepseek_v3),
]
_BY_CLASS = {(f"transformers.models.{model}.modeling_{model}", name): forms for model, name, *forms in ROUTERS}


def forms_of(module: torch.nn.Module) -> list[Form]:
    """Empty for a subclass or a namesake in remote code, whose maths may be anything."""
    return _BY_CLASS.get((type(module).__module__, type(module).__qualname__), [])
