"""Routing under aiter's names and argument order, so that `import aiter_lite as aiter` works."""

from torch import Tensor

from aiter_lite.ops import arguments, module_topk

_NAMES = {
    "logits": "gating_output",
    "weights": "topk_weights",
    "ids": "topk_indices",
    "sources": "token_expert_indices",
    "renormalize": "need_renorm",
}


def topk_sigmoid(topk_weights: Tensor, topk_indices: Tensor, gating_output: Tensor) -> None:
    """Llama 4's router: writes the ids of each row's k largest logits, and their sigmoids.

    k is the last dimension of `topk_indices`. Otherwise as `route`.
    """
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
    if type(num_shared_experts) is not int or num_shared_experts:
        most = module_topk.count_experts("gating_output", gating_output) - 1
        num_shared_experts = arguments.integer("num_shared_experts", num_shared_experts, 0, most)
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
