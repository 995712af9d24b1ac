"""JIT-compiled selection operators for LLM inference, on NVIDIA and AMD GPUs and on CPUs."""

import typing

from aiter_lite import compat, distributed
from aiter_lite.compat.aiter import (
    biased_grouped_topk,
    biased_grouped_topk_hip,
    grouped_topk,
    moe_fused_gate,
    topk_gating,
    topk_sigmoid,
    topk_softmax,
    topk_softmax_asm,
    topk_softplus,
)
from aiter_lite.compat.aiter_moe import fused_topk, moe_align_block_size, moe_sorting, moe_sorting_fwd
from aiter_lite.compat.aiter_sampling import (
    greedy_sample,
    mixed_sample,
    random_sample,
    top_k_renorm_probs,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from aiter_lite.compat.aiter_topk import top_k_per_row_decode, top_k_per_row_prefill, topk_plain
from aiter_lite.compat.aiter_torch import biased_grouped_topk_torch, grouped_topk_torch
from aiter_lite.core import version
from aiter_lite.core.errors import BuildError
from aiter_lite.layer.router import Router
from aiter_lite.ops.experts.functions import moe_align, moe_sum
from aiter_lite.ops.fused.functions import gate, route_and_align
from aiter_lite.ops.routing.functions import route
from aiter_lite.ops.routing.placement import Placement
from aiter_lite.ops.sampling.edits import LogitBias, Penalties, pack_tokens
from aiter_lite.ops.sampling.functions import mask_logits, sample, sampling_probs, top_k_sampling
from aiter_lite.ops.sampling.ranking import token_logprobs, topk
from aiter_lite.ops.sampling.speculative import verify
from aiter_lite.ops.sparse.functions import ragged_topk

if typing.TYPE_CHECKING:
    __version__: str
else:

    def __getattr__(name):
        """The version is found on first use, since that reads files."""
        if name == "__version__":
            return version.version()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "BuildError",
    "LogitBias",
    "Penalties",
    "Placement",
    "Router",
    "biased_grouped_topk",
    "biased_grouped_topk_hip",
    "biased_grouped_topk_torch",
    "compat",
    "distributed",
    "fused_topk",
    "gate",
    "greedy_sample",
    "grouped_topk",
    "grouped_topk_torch",
    "mask_logits",
    "mixed_sample",
    "moe_align",
    "moe_align_block_size",
    "moe_fused_gate",
    "moe_sorting",
    "moe_sorting_fwd",
    "moe_sum",
    "pack_tokens",
    "ragged_topk",
    "random_sample",
    "route",
    "route_and_align",
    "sample",
    "sampling_probs",
    "token_logprobs",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "top_k_renorm_probs",
    "top_k_sampling",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
    "topk",
    "topk_gating",
    "topk_plain",
    "topk_sigmoid",
    "topk_softmax",
    "topk_softmax_asm",
    "topk_softplus",
    "verify",
]
