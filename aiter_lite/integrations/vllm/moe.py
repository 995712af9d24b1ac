"""vLLM's MoE layer: the gate's projection, the router with its placement, and align."""

from typing import Any

import torch
from torch import Tensor

from aiter_lite import Placement
from aiter_lite.integrations.engine import hooks, moe_layer, report
from aiter_lite.integrations.engine.hooks import DeclinedError
from aiter_lite.integrations.engine.moe_layer import Layer

_GATES = ("GateLinear", "ReplicatedLinear")
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_KNOWN_OPTIONS = frozenset(
    [
        *("top_k", "global_num_experts", "scoring_func", "renormalize", "e_score_correction_bias"),
        *("routed_scaling_factor", "num_expert_group", "topk_group", "eplb_state", "skip_padding"),
    ]
)


def take_gate(self: Any) -> None:
    """Before a runner's forward, since LoRA may wrap the gate until then. Other models project in a compiled graph."""
    layer, gate = Layer.of(self.router), self.gate
    if layer.has_gate:
        return
    from vllm import envs

    if gate is None:
        raise DeclinedError("this model projects outside its MoE runner")
    if type(gate).__name__ not in _GATES or type(gate.quant_method).__name__ != "UnquantizedLinearMethod":
        raise DeclinedError("it is quantised, or is no plain linear layer")
    if gate.skip_bias_add or envs.VLLM_BATCH_INVARIANT:
        raise DeclinedError("it holds its bias back, or VLLM_BATCH_INVARIANT is set")
    layer.take_gate(gate, _padding)


def select_experts(
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    topk_indices_dtype: torch.dtype | None = None,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A router that is declined here still reaches the hooks on its operators. Only those read `input_ids`."""
    from vllm._aiter_ops import rocm_aiter_ops

    if type(self).__name__ not in _ROUTERS:
        raise DeclinedError(f"the router is a {type(self).__name__}")
    if rocm_aiter_ops.is_fused_moe_enabled() or getattr(self, "_hash_indices_table", None) is not None:
        raise DeclinedError("AITER or a hash table routes")
    hooks.require_defaults(self, _KNOWN_OPTIONS)
    padding = _padding(len(router_logits))
    options = {
        "k": self.top_k,
        "score": self.scoring_func,
        "renormalize": bool(self.renormalize),
        "bias": getattr(self, "e_score_correction_bias", None),
        "scale": getattr(self, "routed_scaling_factor", 1.0),
        **_groups(self, router_logits.shape[-1]),
        "index_dtype": topk_indices_dtype or torch.int32,
        "is_padding": padding,
        "placement": _placement(self, padding),
    }
    weights, ids = Layer.of(self).route(router_logits, hidden_states.dtype, options)
    if options["placement"]:
        report.served("placement")
    if self.capture_fn is not None:
        self.capture_fn(ids)
    return weights, ids


def align(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> Any:
    """Ours are always padded. The other forms reach the hook on the operator."""
    maps_afterwards = expert_map is not None and not ignore_invalid_experts
    if maps_afterwards or return_scatter_idx or not moe_layer.are_our_picks(topk_ids):
        return NotImplemented
    return moe_layer.aligned(topk_ids, num_experts, block_size, expert_map)


def skip_align(
    topk_ids: Tensor,
    config: dict[str, Any],
    num_tokens: int,
    top_k_num: int,
    global_num_experts: int,
    expert_map: Tensor | None,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    block_shape: list[int] | None = None,
    ignore_invalid_experts: bool = False,
    weights_host_resident: bool = False,
) -> Any:
    """For a few tokens vLLM gives each pick a block, and spends a launch on writing their total: a constant."""
    from vllm.platforms import current_platform

    is_sparse = 4 * num_tokens * top_k_num <= global_num_experts
    if not is_sparse or expert_map is not None or use_int8_w8a16 or use_int4_w4a16 or weights_host_resident:
        return NotImplemented
    if num_tokens > 1 and current_platform.is_integrated_gpu(topk_ids.device.index or 0):
        return NotImplemented
    return None, topk_ids.view(-1), moe_layer.constant(topk_ids.numel() * config["BLOCK_SIZE_M"], topk_ids.device)


def _padding(tokens: int) -> Tensor | None:
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    mask: Tensor | None = get_moe_padding_mask(tokens)
    return mask


def _groups(router: Any, num_experts: int) -> dict[str, int]:
    if not hasattr(router, "num_expert_group"):
        return {}
    if num_experts <= router.num_expert_group or num_experts % router.num_expert_group:
        raise DeclinedError("the groups do not divide the experts")  # vLLM then drops them, and some other options
    return {"num_groups": router.num_expert_group, "topk_groups": router.topk_group}


def _placement(router: Any, padding: Tensor | None) -> Placement | None:
    if (state := router.eplb_state) is None:
        return None
    if padding is None or router.capture_fn is not None:
        # Without a mask, padded rows must keep valid ids and yet add no load. A capture wants the logical ids.
        report.declined("placement", "padding is not masked, or routed experts are captured")
        raise DeclinedError("vLLM places the experts")
    router._validate_eplb_state()
    load = state.expert_load_view
    return Placement(
        state.logical_to_physical_map, state.logical_replica_count, len(load), load, state.should_record_tensor
    )
