"""The routing cases that the flags ask for."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aiter_lite import reference
from aiter_lite.bench import routing_contenders as contenders
from aiter_lite.bench.flags import SHORT_NAMES
from aiter_lite.bench.logits import MOST_LOGITS, random_inputs, read_logits, repeat_rows
from aiter_lite.bench.routing_contenders import Outputs
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Routing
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
    "With none of --num-experts, --topk and --dtype a standard set of shapes is run; with some, the others default to "
    f"128, 8 and bf16. --num-tokens defaults to {','.join(map(str, TOKENS))}."
)


@dataclass(frozen=True)
class RoutingCase:
    module: Routing
    tokens: int
    real: Tensor | None = field(default=None, compare=False)  # [layers, tokens, E]

    def __post_init__(self) -> None:
        experts = arguments.integer("--num-experts", self.module.num_experts, 1, module_gate.MOST_EXPERTS)
        module_topk.check_k("--topk", self.module.k, experts)
        arguments.integer("--num-tokens", self.tokens, 1, MOST_LOGITS // experts, f" with {experts} experts")

    def built_for(self) -> dict[str, object]:
        dtype, experts, k, score, renormalize, *_ = self.module
        names = {"op": f"topk_{score}", "dtype": SHORT_NAMES[dtype]}
        return {**names, "num_experts": experts, "topk": k, "renormalize": renormalize}

    def called_with(self) -> dict[str, object]:
        return {"num_tokens": self.tokens}

    def inputs(self, device: torch.device) -> list[Tensor]:
        if self.real is None:
            return random_inputs(self.tokens, self.module.num_experts, self.module.dtype, device)
        return [repeat_rows(layer.to(device, self.module.dtype), self.tokens) for layer in self.real]

    def check(self, logits: Tensor) -> None:
        routing, out = self.module, self._outputs(logits.device)
        contenders.ours(routing, out)(logits)
        reference.check(logits, out.weights, out.ids, score=routing.score, renormalize=routing.renormalize)
        if routing.score == "softmax":
            expected = torch.arange(out.ids.numel(), device=logits.device).view(routing.k, -1).T
            if (out.token_expert_indices != expected).any():
                raise AssertionError("token_expert_indices differ")

    def calls(self, device: torch.device) -> dict[str, Call]:
        ours = contenders.ours(self.module, self._outputs(device))
        return {"aiter_lite": ours, "torch": contenders.unfused_torch(self.module)}

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        out = self._outputs(device)
        return {name: functools.partial(make, self.module, out) for name, make in contenders.PEERS.items()}

    def _outputs(self, device: torch.device) -> Outputs:
        return Outputs.poisoned(self.tokens, self.module.k, device)


def choose(flags: argparse.Namespace) -> list[RoutingCase]:
    if flags.logits:
        return _real_cases([OPERATORS[op] for op in flags.op or ["topk_softmax"]], flags)
    return _random_cases([OPERATORS[op] for op in flags.op or OPERATORS], flags)


def _random_cases(scores: Sequence[str], flags: argparse.Namespace) -> list[RoutingCase]:
    if flags.num_experts or flags.topk or flags.dtype:
        routings = _routings(scores, flags, flags.num_experts or [128], torch.bfloat16)
    else:
        routings = [routing for routing in STANDARD_ROUTINGS if routing.score in scores]
        routings = [routing._replace(renormalize=_renormalizes(routing.score, flags)) for routing in routings]
    return [RoutingCase(routing, tokens) for routing in routings for tokens in flags.num_tokens or TOKENS]


def _real_cases(scores: Sequence[str], flags: argparse.Namespace) -> list[RoutingCase]:
    """Each layer of the file is one input. Its rows are cut or repeated to reach --num-tokens."""
    if flags.num_experts:
        raise ValueError("--num-experts cannot go with --logits, whose last dimension gives it")
    logits, name = read_logits(flags.logits, "router_logits"), f"the logits in {flags.logits}"
    module_topk.count_experts(name, logits)
    if logits.ndim < 2 or not logits.numel():
        raise ValueError(f"{name} must have shape [..., tokens, experts], got {list(logits.shape)}")
    rows, experts = logits.shape[-2:]
    layers, routings = logits.reshape(-1, rows, experts), _routings(scores, flags, [experts], logits.dtype)
    return [RoutingCase(routing, tokens, layers) for routing in routings for tokens in flags.num_tokens or [rows]]


def _routings(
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
