"""SGLang's MoE layer: the gate's projection, the router with its placement, align and the sum."""

from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import Placement
from aiter_lite.integrations.engine import hooks, moe_layer, report
from aiter_lite.integrations.engine.hooks import DeclinedError
from aiter_lite.integrations.engine.moe_layer import Layer

# These return the product with their weight, and no more.
_GATES = (
    "sglang.srt.layers.linear.ReplicatedLinear",
    "sglang.srt.models.deepseek_v2.MoEGate",
    "sglang.srt.models.glm4_moe.Glm4MoeGate",
)
_KNOWN_OPTIONS = frozenset(
    [
        *("top_k", "use_grouped_topk", "topk_group", "num_expert_group", "renormalize", "shared_experts"),
        *("correction_bias", "routed_scaling_factor", "apply_routed_scaling_factor_on_output", "scoring_func"),
        *("output_format", "runner_backend", "routing_method_type", "allow_routed_experts_capture", "layer_id"),
    ]
)


def take_gates(self: Any) -> None:
    """Once a runner's model is loaded, and LoRA has wrapped what it changes."""
    from sglang.srt.runtime_context import get_exec

    if get_exec().deterministic.enable_deterministic_inference:
        raise DeclinedError("deterministic inference needs one GEMM for all batch sizes")
    for block in self.model.modules():
        config = getattr(getattr(block, "topk", None), "topk_config", None)
        gate = getattr(block, "gate", None) or getattr(block, "router", None)
        if config is None or gate is None or Layer.of(config).has_gate:
            continue
        if _is_plain(gate):
            Layer.of(config).take_gate(gate)
        else:
            report.declined("gate", "it is quantised or repacked, or is no plain linear layer")


def select_experts(
    hidden_states: Tensor,
    router_logits: Tensor,
    topk_config: Any,
    layer_id: int | None = None,
    num_token_non_padded: Tensor | None = None,
    expert_location_dispatch_info: Any = None,
) -> Any:
    """A call that is declined here may still reach the hook on SGLang's operator."""
    from sglang.srt.layers.moe import route_quant_handoff, topk
    from sglang.srt.runtime_context import get_exec

    if torch.version.hip:
        raise DeclinedError("SGLang has other conventions for padding and scales on ROCm")
    if topk.routing_simulation_enabled() or topk._resolve_dp_real_rows() is not None:
        raise DeclinedError("routing is simulated, or rows are gathered from data-parallel ranks")
    if route_quant_handoff._handoff.request_x is not None:
        raise DeclinedError("SGLang routes in the launch that quantises")
    if topk.has_per_rank_fused_shared_slots(topk_config.num_shared_topk_slots):
        raise DeclinedError("each rank has shared experts of its own")
    recorder, options = topk.get_global_expert_distribution_recorder(), _options(topk_config)
    load, placement = recorder.get_current_pass_count_buffer(), None
    if expert_location_dispatch_info is not None:
        if "num_shared_experts" in options or topk.get_global_experts_capturer() is not None:
            report.declined("placement", "shared experts have slots, or routed experts are captured")
            raise DeclinedError("SGLang places the experts")
        placement = _placement(expert_location_dispatch_info, load)
    elif get_exec().moe.expert_distribution_recorder_mode is not None:
        # By the setting: `load` is None until the capture, when SGLang's router could no longer compile.
        raise DeclinedError("SGLang records the load")

    options |= {"num_valid": num_token_non_padded, "placement": placement}
    weights, ids = Layer.of(topk_config).route(router_logits, hidden_states.dtype, options)
    if placement:
        report.served("placement")
    topk.capture_routed_experts_if_allowed(topk_config, layer_id, ids)
    if load is None:
        recorder.on_select_experts(topk_ids=ids[:, : options["k"]])
    return topk.StandardTopKOutput(weights, ids, router_logits)


def align(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    ignore_invalid_expert: bool = False,
    return_inactive_prefix_count: bool = False,
    pad_expert_ids: bool = False,
) -> tuple[Tensor, ...]:
    """SGLang gives the ids that are -1 blocks of their own, for which its GEMMs write zeros. Ours would skip them."""
    if return_inactive_prefix_count or not moe_layer.are_our_picks(topk_ids):
        raise DeclinedError("the ids may hold -1, as with expert parallelism")
    return moe_layer.aligned(topk_ids, num_experts, block_size)


def combine(
    intermediate_cache3: Tensor,
    out_hidden_states: Tensor,
    routed_scaling_factor: float | None,
    no_combine: bool = False,
    use_fused_moe_sum_all_reduce: bool = False,
    out_slice: Tensor | None = None,
    _use_intermediate: bool = True,
) -> Tensor:
    if no_combine or use_fused_moe_sum_all_reduce or not _use_intermediate:
        raise DeclinedError("the GEMM writes the sum itself")
    if routed_scaling_factor not in (None, 1):
        raise DeclinedError("SGLang scales it in the same launch")
    return aiter_lite.moe_sum(intermediate_cache3, out_hidden_states)


def _is_plain(gate: Any) -> bool:
    method = getattr(gate, "quant_method", None)
    is_unquantised = method is None or type(method).__name__ == "UnquantizedLinearMethod"
    is_known = f"{type(gate).__module__}.{type(gate).__name__}" in _GATES
    is_repacked = getattr(gate, "use_intel_amx_backend", False)
    return is_known and is_unquantised and not is_repacked and not getattr(gate, "skip_bias_add", False)


def _options(config: Any) -> dict[str, Any]:
    """`route`'s, for the forms on which all of SGLang's kernels agree."""
    hooks.require_defaults(config, _KNOWN_OPTIONS)
    bias, shared, factor = config.correction_bias, config.num_shared_topk_slots, config.routed_scaling_factor or 1.0
    score = "sigmoid" if config.use_grouped_topk and bias is not None else config.scoring_func
    if score == "softmax" and (bias is not None or _wants_raw_logits(config.runner_backend)):
        raise DeclinedError("the softmax has a bias, or is the MoE backend's")
    if shared and not (shared == 1 and bias is not None and config.renormalize):
        raise DeclinedError("its shared experts are drawn at random, or weighed by the others")
    is_scaled = config.apply_routed_scaling_factor_on_output  # or else the sum is, shared experts included
    options = {"k": config.top_k - shared, "score": score, "bias": bias, "renormalize": bool(config.renormalize)}
    options["scale"] = factor if is_scaled else 1.0
    if config.use_grouped_topk:
        options |= {"num_groups": config.num_expert_group, "topk_groups": config.topk_group}
    if shared:
        options |= {"num_shared_experts": shared, "shared_weight": 1.0 if is_scaled else 1 / factor}
    return options


def _wants_raw_logits(backend: Any) -> bool:
    return backend is not None and bool(backend.is_flashinfer_trtllm_routed())


def _placement(info: Any, load: Tensor | None) -> Placement:
    if info.ep_dispatch_algorithm == "static":  # one replica for this rank
        replicas = info.partial_logical_to_rank_dispatch_physical_map[:, None]
        counts = moe_layer.constant(1, replicas.device).expand(len(replicas))
    elif info.ep_dispatch_algorithm == "dynamic":
        replicas, counts = info.partial_logical_to_all_physical_map, info.partial_logical_to_all_physical_map_num_valid
    else:
        report.declined("placement", f"ep_dispatch_algorithm is {info.ep_dispatch_algorithm}")
        raise DeclinedError("SGLang places the experts")
    return Placement(replicas, counts, info.num_physical_experts, load)
