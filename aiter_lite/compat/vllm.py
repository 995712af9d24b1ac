"""vLLM's signatures, as of its version 0.35."""

from torch import Tensor

from aiter_lite.compat import infiniops
from aiter_lite.compat.vllm_topk import cooperative_topk, persistent_topk, top_k_per_row_decode, top_k_per_row_prefill
from aiter_lite.core import arguments
from aiter_lite.ops.experts import functions as experts
from aiter_lite.ops.experts.declaration import count_blocks
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import check_k, count_experts
from aiter_lite.ops.sampling.call import by_row_number
from aiter_lite.ops.sampling.declaration import MASK_LOGITS
from aiter_lite.ops.sampling.options import Options, count_columns, integer_option, real_option

__all__ = [
    "apply_top_k_top_p",
    "cooperative_topk",
    "grouped_topk",
    "llama4_routing",
    "moe_align_block_size",
    "moe_sum",
    "persistent_topk",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "topk_hash_softplus_sqrt",
    "topk_sigmoid",
    "topk_softmax",
]

_ROUTER_NAMES = {
    "logits": "gating_output",
    "weights": "topk_weights",
    "ids": "topk_ids",
    "sources": "token_expert_indices",
    "bias": "e_score_correction_bias",
    "padding": "is_padding",
}
_HASH_NAMES = _ROUTER_NAMES | {"ids": "topk_indices", "hash_table": "hash_indices_table", "token_ids": "input_tokens"}
_GROUPED_NAMES = _ROUTER_NAMES | {
    "logits": "scores",
    "k": "topk",
    "bias": "bias",
    "num_groups": "num_expert_group",
    "topk_groups": "topk_group",
}
_ALIGN_NAMES = {
    "ids": "topk_ids",
    "sorted_ids": "sorted_token_ids",
    "block_experts": "experts_ids",
    "padded_total": "num_tokens_post_pad",
    "kept": "scatter_idx",
}
_MASK_NAMES = {"values": "logits", "top_k": "k", "top_p": "p"}


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    """`route` with softmax scores, in place. A padded row gets ids -1 and keeps the weights of a real row."""
    sources, bias = token_expert_indices, e_score_correction_bias
    call.run(
        _ROUTER_NAMES, "softmax", gating_output, topk_weights, topk_ids, None, renormalize, sources, bias, is_padding
    )


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    """`route` with sigmoid scores, in place. A padded row gets ids -1 and keeps the weights of a real row."""
    infiniops.topk_sigmoid(  # the same arguments, in another order
        gating_output,
        e_score_correction_bias,
        is_padding,
        renormalize,
        routed_scaling_factor,
        topk_weights,
        topk_ids,
        token_expert_indices,
    )


def grouped_topk(
    scores: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`route` with groups and a bias. `scoring_func` is 0 to take `scores` as they are, and 1 for their sigmoid."""
    topk = check_k("topk", topk, count_experts("scores", scores))
    weights, ids = call.empty_outputs(scores, topk)
    call.run(
        _GROUPED_NAMES,
        ("identity", "sigmoid")[arguments.integer("scoring_func", scoring_func, 0, 1)],
        scores,
        weights,
        ids,
        topk,
        renormalize,
        bias=arguments.tensor("bias", bias),
        padding=is_padding,
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
        zero_padded_weights=True,
        extras=call.extras(_GROUPED_NAMES, "route", num_expert_group, topk_group),
    )
    return weights, ids


def topk_hash_softplus_sqrt(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    input_tokens: Tensor | None = None,
    hash_indices_table: Tensor | None = None,
    is_padding: Tensor | None = None,
    bias_vl: Tensor | None = None,
    image_sentinel_lo: int = 0,
) -> None:
    """`route` with sqrt-softplus scores, in place. `input_tokens` is read only with `hash_indices_table`.

    vLLM's second bias for image tokens, `bias_vl` and `image_sentinel_lo`, is refused.
    """
    if bias_vl is not None or type(image_sentinel_lo) is not int or image_sentinel_lo:
        given = {"bias_vl": bias_vl, "image_sentinel_lo": image_sentinel_lo}
        arguments.lacking(given, {"bias_vl": None, "image_sentinel_lo": 0})
    extras = None
    if hash_indices_table is not None:
        extras = call.extras(_HASH_NAMES, hash_table=hash_indices_table, token_ids=input_tokens)
    call.run(
        _HASH_NAMES,
        "sqrtsoftplus",
        gating_output,
        topk_weights,
        topk_indices,
        renormalize=renormalize,
        sources=token_expert_indices,
        bias=e_score_correction_bias,
        padding=is_padding,
        scale=arguments.finite("routed_scaling_factor", routed_scaling_factor),
        zero_padded_weights=True,
        extras=extras,
    )


def llama4_routing(hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The sigmoids and ids of the largest logits. As in vLLM, `hidden_states` and `renormalize` are not read."""
    topk = check_k("topk", topk, count_experts("gating_output", gating_output))
    weights, ids = call.empty_outputs(gating_output, topk)
    call.run(_ROUTER_NAMES, "sigmoid", gating_output, weights, ids, topk)
    return weights, ids


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    """`moe_align` into outputs of any length that suffices for any ids, as all of vLLM's sizes do.

    `scatter_idx`, with an int32 for each id, gets that id's position, or -1 if it is skipped.
    """
    num_experts, block_size, _ = count_blocks(topk_ids, num_experts, block_size)
    if scatter_idx is not None:
        arguments.tensor("scatter_idx", scatter_idx)
    outputs = (sorted_token_ids, experts_ids, num_tokens_post_pad)
    experts.align(_ALIGN_NAMES, topk_ids, num_experts, block_size, expert_map, outputs, scatter_idx)


def moe_sum(input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None) -> None:
    """`moe_sum` without weights, into `output`."""
    if output is None:
        raise TypeError("output must be a torch.Tensor, got NoneType")
    experts.moe_sum(input, output, topk_ids, expert_map)


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
    """`mask_logits` in place, with a k and a p for each row. With neither, the logits are returned untouched.

    `has_topp_only_rows` is a hint for vLLM's own kernels, and changes no result.
    """
    count_columns("logits", logits)
    arguments.flag("has_topp_only_rows", has_topp_only_rows)
    if k is not None or p is not None:
        options = Options(
            top_k=0 if k is None else integer_option("k", k),
            top_p=1.0 if p is None else real_option("p", p),
        )
        MASK_LOGITS.run(_MASK_NAMES, (logits.dtype,), logits, logits, None, *by_row_number(options, logits))
    return logits
