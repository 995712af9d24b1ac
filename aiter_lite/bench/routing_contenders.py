"""The routers that are timed: ours, unfused torch, and the peers that are installed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.bench import vllm_library
from aiter_lite.bench.routing_layer import Layer, Outputs
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Routing

_TORCH_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1, dtype=torch.float32),
    "sigmoid": lambda logits: logits.float().sigmoid(),
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits.float()).sqrt(),
}


def ours(op: str, layer: Layer, out: Outputs) -> Call:
    """By aiter's name if `op` is one, else through `route`."""
    routing, bias, scale = layer.routing, layer.bias, layer.scale
    weights, ids, sources, renormalize = out.weights, out.ids, out.token_expert_indices, routing.renormalize
    groups, best = routing.num_groups, routing.topk_groups
    if op == "topk_sigmoid":
        return lambda x: aiter_lite.topk_sigmoid(weights, ids, x)
    if op == "topk_softmax":
        return lambda x: aiter_lite.topk_softmax(weights, ids, sources, x, renormalize)
    if op == "topk_gating":
        return lambda x: aiter_lite.topk_gating(weights, ids, x, bias, renormalize, scale)
    if op == "grouped_topk":
        return lambda x: aiter_lite.grouped_topk(x, weights, ids, groups, best, renormalize, True, scale)
    if op == "biased_grouped_topk":
        assert bias is not None
        return lambda x: aiter_lite.biased_grouped_topk(x, bias, weights, ids, groups, best, renormalize, scale)
    # Spelt out, since unpacking `layer.options()` would count in the host time.
    k, score, table, tokens = routing.k, routing.score, layer.hash_table, layer.token_ids
    return lambda x: aiter_lite.route(
        x,
        k,
        score=score,
        bias=bias,
        renormalize=renormalize,
        scale=scale,
        num_groups=groups,
        topk_groups=best,
        hash_table=table,
        token_ids=tokens,
        out=(weights, ids),
    )


def unfused_torch(layer: Layer) -> Call:
    """What models do without a fused router."""
    routing, score = layer.routing, _TORCH_SCORES[layer.routing.score]

    def pick(logits: Tensor) -> tuple[Tensor, Tensor]:
        if layer.hash_table is not None:
            ids = layer.hash_table[layer.token_ids].long()
            return score(logits).gather(-1, ids), ids
        if layer.bias is not None or routing.num_groups > 1:
            scores = score(logits)
            keys = scores if layer.bias is None else scores + layer.bias
            ids = _in_best_groups(keys, routing).topk(routing.k, sorted=False).indices
            return scores.gather(-1, ids), ids
        if routing.score == "softmax":
            return score(logits).topk(routing.k)
        values, ids = logits.topk(routing.k)
        return score(values), ids

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = pick(logits)
        if routing.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights if layer.scale == 1 else weights * layer.scale, ids.int()

    return route


def _in_best_groups(keys: Tensor, routing: Routing) -> Tensor:
    if routing.num_groups == 1:
        return keys
    groups: Tensor = keys.unflatten(-1, (routing.num_groups, -1))
    by_pair = routing.bias is not None and groups.shape[-1] > 1
    group_keys = groups.topk(2).values.sum(-1) if by_pair else groups.amax(-1)
    best = group_keys.topk(routing.topk_groups, sorted=False).indices
    dropped = torch.ones_like(group_keys, dtype=torch.bool).scatter_(-1, best, False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(-2)


def peers(layer: Layer, out: Outputs) -> dict[str, Callable[[], Call]]:
    """vLLM has two operators for a sigmoid with a bias. Each is the faster on some shapes, and one takes groups."""
    routing, names = layer.routing, ["vllm", "sglang"]
    if routing.score == "sigmoid" and layer.bias is not None:
        names = ["vllm_grouped", "sglang"] if routing.num_groups > 1 else list(PEERS)
    return {name: functools.partial(PEERS[name], layer, out) for name in names}


def _refuse_unbiased_groups(layer: Layer) -> None:
    if layer.routing.num_groups > 1 and layer.bias is None:
        raise NotImplementedError("it has no equivalent of groups without a bias")


def _vllm(layer: Layer, out: Outputs) -> Call:
    _refuse_unbiased_groups(layer)
    operators, outputs = vllm_library.operators(), (out.weights, out.ids, out.token_expert_indices)
    renormalize, bias, scale = layer.routing.renormalize, layer.bias, layer.scale
    if layer.routing.score == "softmax":
        return lambda x: operators.topk_softmax(*outputs, x, renormalize, None, None)
    if layer.routing.score == "sigmoid":
        return lambda x: operators.topk_sigmoid(*outputs, x, renormalize, bias, scale, None)
    tokens, table = layer.token_ids, layer.hash_table
    return lambda x: operators.topk_softplus_sqrt(*outputs, x, renormalize, scale, bias, tokens, table, None)


def _vllm_grouped(layer: Layer, out: Outputs) -> Call:
    operators, routing, sigmoid = vllm_library.operators(), layer.routing, 1
    options = routing.num_groups, routing.topk_groups, routing.k, routing.renormalize, layer.scale, layer.bias
    return lambda x: operators.grouped_topk(x, *options, sigmoid, None)


def _sglang(layer: Layer, out: Outputs) -> Call:
    _refuse_unbiased_groups(layer)
    if layer.hash_table is not None:
        raise NotImplementedError("its moe_fused_gate takes no hash table")
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    routing, bias = layer.routing, layer.bias
    if bias is None and routing.score == "sigmoid":  # it needs one
        bias = out.weights.new_zeros(routing.num_experts)
    # No shared experts, the scale applied to the weights, and no cap.
    options = routing.k, routing.score, 0, routing.renormalize, layer.scale, True, 0.0
    groups = routing.num_groups, routing.topk_groups
    return lambda x: moe_fused_gate(x, bias, *options, *groups)


PEERS: dict[str, Callable[[Layer, Outputs], Call]] = {"vllm": _vllm, "vllm_grouped": _vllm_grouped, "sglang": _sglang}
