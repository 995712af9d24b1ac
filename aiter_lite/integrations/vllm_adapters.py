"""The signatures of vLLM 0.35's inner functions, which only the plugin needs. The public ones are in compat.vllm."""

from typing import Any

import torch
from torch import Tensor

from aiter_lite import mask_logits, route, sample
from aiter_lite.compat.vllm import apply_top_k_top_p
from aiter_lite.core import arguments
from aiter_lite.core.arguments import LARGEST_INT64

_warm: set[torch.device] = set()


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


def sample_random(
    self: Any,
    processed_logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping_np: Any,
    pos: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    has_topp_only_rows: bool,
    use_fused_sampler: bool,
) -> Any:
    """The last step of either runner's sampler, after temperature and min-p. Returns the tokens and the logits."""
    if top_k is None and top_p is None:  # there is nothing to select, and vLLM's own draw reads the row just once
        return NotImplemented
    states = self.sampling_states
    # Speculative decoding and watermarking draw a seeded request's tokens from vLLM's own noise in some batches. So
    # all batches must, or its tokens would depend on its neighbours.
    if self.use_fp64_gumbel or states.any_explicit_seed(idx_mapping_np):
        return NotImplemented

    def of_rows(state: Any) -> Tensor:
        values: Tensor = getattr(state, "gpu", state)  # the CPU runner's are plain tensors
        return values[expanded_idx_mapping]

    reads_the_mask = self.return_sampling_mask or self.logprobs_mode.startswith("processed")
    tokens, _ = sample(
        processed_logits,
        temperature=of_rows(states.temperature).sign() if states.any_greedy(idx_mapping_np) else 1.0,
        top_k=0 if top_k is None else top_k,
        top_p=1.0 if top_p is None else top_p,
        # vLLM gives every request a seed, the same on each rank. Here a negative one would mean none.
        seed=of_rows(states.seeds) & LARGEST_INT64,
        offset=pos,
    )
    if _warm_up(tokens.device) and not use_fused_sampler:
        return NotImplemented  # once, so that vLLM compiles its own draw, which a seeded request will need
    return tokens, apply_top_k_top_p(processed_logits, top_k, top_p) if reads_the_mask else processed_logits


def _warm_up(device: torch.device) -> bool:
    """Whether this is the device's first draw, which is vLLM's warm-up. It loads the mask, for seeded requests."""
    if device in _warm:
        return False
    _warm.add(device)
    mask_logits(torch.zeros(1, 1, dtype=torch.float32, device=device))
    return True
