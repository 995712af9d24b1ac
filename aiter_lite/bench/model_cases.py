"""The cases of the model-specific routers that the flags ask for: by model, or by operator."""

import argparse
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from aiter_lite import models
from aiter_lite.bench.routing_cases import TOKENS, RoutingCase, real_layers
from aiter_lite.dispatch import Routing

# The model whose shape each has by default.
OPERATORS = {
    "topk_gating": "deepseek-v4-flash",
    "grouped_topk": "deepseek-v3",
    "biased_grouped_topk": "deepseek-v3",
    "hash_routing": "deepseek-v4-flash",
}
GROUPED = ["grouped_topk", "biased_grouped_topk"]
HELP = (
    "What the flags leave open is as in deepseek-v3 for grouped_topk and biased_grouped_topk, and as in "
    "deepseek-v4-flash for topk_gating and hash_routing."
)


def of_models(chosen: Sequence[models.Model], counts: Sequence[int]) -> list[RoutingCase]:
    return [
        RoutingCase("route", model.routing(), tokens, scale=model.scale, model=model.name)
        for model in chosen
        for tokens in counts
    ]


def choose(operators: Sequence[str], flags: argparse.Namespace) -> list[RoutingCase]:
    real = real_layers(flags) if flags.logits else None
    return [
        RoutingCase(op, routing, tokens, real, models.table()[OPERATORS[op]].scale)
        for op in operators
        for routing in _routings(op, flags, real)
        for tokens in flags.num_tokens or (TOKENS if real is None else [real.shape[1]])
    ]


def _default(op: str) -> Routing:
    routing = models.table()[OPERATORS[op]].routing()
    if op == "hash_routing":
        return routing._replace(bias=None, hashed=True)
    return routing._replace(score="softmax", bias=None) if op == "grouped_topk" else routing


def _routings(op: str, flags: argparse.Namespace, real: Tensor | None) -> list[Routing]:
    default = _default(op)._replace(renormalize=flags.renormalize is not False)
    dtypes: list[torch.dtype] = flags.dtype or [default.dtype if real is None else real.dtype]
    counts = flags.num_experts or [default.num_experts if real is None else real.shape[2]]
    groups = [(1, 1)]
    if op in GROUPED:
        totals = flags.num_groups or [default.num_groups]
        groups = [(total, best) for total in totals for best in flags.topk_groups or [max(1, total // 2)]]
    routings = [
        default._replace(dtype=dtype, num_experts=experts, k=k, num_groups=total, topk_groups=best)
        for dtype, experts, (total, best) in itertools.product(dtypes, counts, groups)
        for k in flags.topk or [min(default.k, max(1, experts // total * best))]
    ]
    # A sweep may cross values that do not go together. If nothing else is left, RoutingCase reports it.
    return [routing for routing in routings if _fits(routing)] or routings


def _fits(routing: Routing) -> bool:
    size, left_over = divmod(routing.num_experts, routing.num_groups)
    return not left_over and routing.topk_groups <= routing.num_groups and routing.k <= size * routing.topk_groups
