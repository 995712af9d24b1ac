"""What a router is timed beside: unfused torch, and the peers that are installed."""

from collections.abc import Callable

import torch
from torch import Tensor

from aiter_lite.harness import vllm_library
from aiter_lite.harness.case import Makers, Tensors
from aiter_lite.harness.timing import Call
from aiter_lite.ops.routing.declaration import RouteKey

_TORCH_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1, dtype=torch.float32),
    "sigmoid": lambda logits: logits.float().sigmoid(),
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits.float()).sqrt(),
}


def unfused_torch(key: RouteKey, scale: float, inputs: Tensors) -> Call:
    """What models do without a fused router."""
    score, (bias, table, tokens) = _TORCH_SCORES[key.score], map(inputs.get, ("bias", "hash_table", "token_ids"))

    def pick(logits: Tensor) -> tuple[Tensor, Tensor]:
        if table is not None:
            ids = table[tokens].long()
            return score(logits).gather(-1, ids), ids
        if bias is not None or key.num_groups > 1:
            scores = score(logits)
            keys = scores if bias is None else scores + bias
            ids = _in_best_groups(keys, key).topk(key.k, sorted=False).indices
            return scores.gather(-1, ids), ids
        if key.score == "softmax":
            return score(logits).topk(key.k)
        values, ids = logits.topk(key.k)
        return score(values), ids

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = pick(logits)
        if key.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights if scale == 1 else weights * scale, ids.int()

    return route


def _in_best_groups(keys: Tensor, key: RouteKey) -> Tensor:
    if key.num_groups == 1:
        return keys
    groups: Tensor = keys.unflatten(-1, (key.num_groups, -1))
    by_pair = key.bias is not None and groups.shape[-1] > 1
    group_keys = groups.topk(2).values.sum(-1) if by_pair else groups.amax(-1)
    best = group_keys.topk(key.topk_groups, sorted=False).indices
    dropped = torch.ones_like(group_keys, dtype=torch.bool).scatter_(-1, best, False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(-2)


def peers(key: RouteKey, scale: float, inputs: Tensors, outputs: list[Tensor]) -> Makers:
    bias, table, tokens = map(inputs.get, ("bias", "hash_table", "token_ids"))
    k, score, renormalize, groups = key.k, key.score, key.renormalize, (key.num_groups, key.topk_groups)

    def refuse_unbiased_groups() -> None:
        if key.num_groups > 1 and bias is None:
            raise NotImplementedError("it has no equivalent of groups without a bias")

    def vllm() -> Call:
        refuse_unbiased_groups()
        operators, out = vllm_library.operators(), (*outputs[:2], torch.empty_like(outputs[1]))
        if score == "softmax":
            return lambda x: operators.topk_softmax(*out, x, renormalize, None, None)
        if score == "sigmoid":
            return lambda x: operators.topk_sigmoid(*out, x, renormalize, bias, scale, None)
        return lambda x: operators.topk_softplus_sqrt(*out, x, renormalize, scale, bias, tokens, table, None)

    def vllm_grouped() -> Call:
        operators, sigmoid = vllm_library.operators(), 1
        return lambda x: operators.grouped_topk(x, *groups, k, renormalize, scale, bias, sigmoid, None)

    def sglang() -> Call:
        refuse_unbiased_groups()
        if table is not None:
            raise NotImplementedError("its moe_fused_gate takes no hash table")
        from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

        own_bias = (
            outputs[0].new_zeros(key.num_experts) if bias is None and score == "sigmoid" else bias
        )  # it needs one
        # No shared experts, the scale applied to the weights, and no cap.
        return lambda x: moe_fused_gate(x, own_bias, k, score, 0, renormalize, scale, True, 0.0, *groups)

    # vLLM has two operators for a sigmoid with a bias. Each is the faster on some shapes, and one takes groups.
    grouped = score == "sigmoid" and bias is not None
    chosen = [vllm] * (not grouped or key.num_groups == 1) + [vllm_grouped] * grouped + [sglang]
    return {make.__name__: make for make in chosen}
