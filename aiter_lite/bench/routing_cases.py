"""A router on one shape, and the cases of topk_softmax and topk_sigmoid that the flags ask for."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aiter_lite import reference
from aiter_lite.bench import routing_contenders as contenders
from aiter_lite.bench.logits import MOST_LOGITS, random_inputs, read_logits, repeat_rows
from aiter_lite.bench.routing_layer import MOST_HASHED_K, Layer, Outputs
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import SHORT_NAMES, Routing
from aiter_lite.ops import arguments, module_gate, module_topk

OPERATORS = {"topk_softmax": "softmax", "topk_sigmoid": "sigmoid"}
TOKENS = [1, 64, 1024, 16384]
STANDARD_ROUTINGS = [
    Routing(torch.bfloat16, 128, 1, "sigmoid"),
    Routing(torch.bfloat16, 128, 8, "softmax", renormalize=True),
    Routing(torch.bfloat16, 256, 8, "softmax", renormalize=True),
    Routing(torch.float32, 256, 8, "softmax", renormalize=True),
    Routing(torch.bfloat16, 512, 10, "softmax", renormalize=True),
]
HELP = (
    "With none of --num-experts, --topk and --dtype, topk_softmax and topk_sigmoid run a standard set of shapes; with "
    f"some, the others default to 128, 8 and bf16. --num-tokens defaults to {','.join(map(str, TOKENS))}."
)
_FLAG_NAMES = {"k": "--topk", "num_groups": "--num-groups", "topk_groups": "--topk-groups"}


@dataclass(frozen=True)
class RoutingCase:
    op: str
    routing: Routing
    tokens: int
    real: Tensor | None = field(default=None, compare=False)  # [layers, tokens, E]
    scale: float = 1.0
    model: str | None = None

    def __post_init__(self) -> None:
        routing = self.routing
        check_shape(routing.num_experts, routing.k, self.tokens)
        gate = module_gate.gate(_FLAG_NAMES, routing.dialect, routing.num_groups, routing.topk_groups)
        module_gate.check_groups(_FLAG_NAMES, gate, routing.num_experts, routing.k)
        if routing.hashed:
            arguments.integer("--topk", routing.k, 1, MOST_HASHED_K, f" for {self.op}")

    @property
    def module(self) -> Routing:
        return self.routing.without_idle_groups()

    @property
    def bytes_moved(self) -> int:
        dtype, experts, k, _, _, bias, *_ = self.routing
        # A table names the few logits that are read.
        read = 4 + k * (4 + dtype.itemsize) if self.routing.hashed else experts * dtype.itemsize
        written = k * (12 if self.op == "topk_softmax" else 8)
        return self.tokens * (read + written) + (experts * bias.itemsize if bias else 0)

    def built_for(self) -> dict[str, object]:
        dtype, experts, k, score, renormalize, bias, *_ = self.routing
        names = {"op": self.op, "dtype": SHORT_NAMES[dtype]}
        plain: dict[str, object] = {**names, "num_experts": experts, "topk": k, "renormalize": renormalize}
        if self._plain:
            return plain
        groups = {"num_groups": self.routing.num_groups, "topk_groups": self.routing.topk_groups}
        return {**({"model": self.model} if self.model else {}), **plain, "score": score, "bias": bool(bias), **groups}

    def called_with(self) -> dict[str, object]:
        return {**({} if self._plain else {"scale": self.scale}), "num_tokens": self.tokens}

    def inputs(self, device: torch.device) -> list[Tensor]:
        if self.real is None:
            return random_inputs(self.tokens, self.routing.num_experts, self.routing.dtype, device)
        return [repeat_rows(layer.to(device, self.routing.dtype), self.tokens) for layer in self.real]

    def check(self, logits: Tensor) -> None:
        layer, out = self.arguments(logits.device)
        contenders.ours(self.op, layer, out)(logits)
        reference.check(logits, out.weights, out.ids, **layer.options())
        if self.op == "topk_softmax":
            expected = torch.arange(out.ids.numel(), device=logits.device).view(self.routing.k, -1).T
            if (out.token_expert_indices != expected).any():
                raise AssertionError("token_expert_indices differ")

    def calls(self, device: torch.device) -> dict[str, Call]:
        layer, out = self.arguments(device)
        return {"aiter_lite": contenders.ours(self.op, layer, out), "torch": contenders.unfused_torch(layer)}

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        return contenders.peers(*self.arguments(device))

    def arguments(self, device: torch.device) -> tuple[Layer, Outputs]:
        layer = Layer.seeded(self.routing, self.scale, self.tokens, device)
        return layer, Outputs.poisoned(self.tokens, self.routing.k, device)

    @property
    def _plain(self) -> bool:
        return self.op in OPERATORS or (self.op == "route" and not self.model)


def check_shape(experts: int, k: int, tokens: int) -> None:
    arguments.integer("--num-experts", experts, 1, module_gate.MOST_EXPERTS)
    module_topk.check_k("--topk", k, experts)
    arguments.integer("--num-tokens", tokens, 1, MOST_LOGITS // experts, f" with {experts} experts")


def choose(flags: argparse.Namespace) -> list[RoutingCase]:
    operators = flags.op or (["topk_softmax"] if flags.logits else OPERATORS)
    scores = [OPERATORS[op] for op in operators if op in OPERATORS]
    return _real_cases(scores, flags) if flags.logits else _random_cases(scores, flags)


def _random_cases(scores: Sequence[str], flags: argparse.Namespace) -> list[RoutingCase]:
    if flags.num_experts or flags.topk or flags.dtype:
        routings = routings_of(scores, flags, flags.num_experts or [128], torch.bfloat16)
    else:
        routings = [routing for routing in STANDARD_ROUTINGS if routing.score in scores]
        routings = [routing._replace(renormalize=_renormalizes(routing.score, flags)) for routing in routings]
    return _cases(routings, flags.num_tokens or TOKENS)


def _real_cases(scores: Sequence[str], flags: argparse.Namespace) -> list[RoutingCase]:
    layers = real_layers(flags)
    _, rows, experts = layers.shape
    return _cases(routings_of(scores, flags, [experts], layers.dtype), flags.num_tokens or [rows], layers)


def _cases(routings: list[Routing], counts: list[int], real: Tensor | None = None) -> list[RoutingCase]:
    return [RoutingCase(f"topk_{routing.score}", routing, tokens, real) for routing in routings for tokens in counts]


def real_layers(flags: argparse.Namespace) -> Tensor:
    """[layers, tokens, E]. Each layer is one input, whose rows are cut or repeated to reach --num-tokens."""
    if flags.num_experts:
        raise ValueError("--num-experts cannot go with --logits, whose last dimension gives it")
    logits, name = read_logits(flags.logits, "router_logits"), f"the logits in {flags.logits}"
    module_topk.count_experts(name, logits)
    if logits.ndim < 2 or not logits.numel():
        raise ValueError(f"{name} must have shape [..., tokens, experts], got {list(logits.shape)}")
    return logits.reshape(-1, *logits.shape[-2:])


def routings_of(
    scores: Sequence[str], flags: argparse.Namespace, experts: list[int], dtype: torch.dtype
) -> list[Routing]:
    routings = [
        Routing(dtype, num_experts, k, score, _renormalizes(score, flags))
        for score, dtype, num_experts in itertools.product(scores, flags.dtype or [dtype], experts)
        for k in flags.topk or [min(8, num_experts)]
    ]
    # A sweep may cross a large k with a small E. If nothing else is left, RoutingCase reports it.
    return [routing for routing in routings if routing.k <= routing.num_experts] or routings


def _renormalizes(score: str, flags: argparse.Namespace) -> bool:
    return score == "softmax" and flags.renormalize is not False
