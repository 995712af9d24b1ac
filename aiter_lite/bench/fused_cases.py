"""`gate` and `route_and_align` on one shape, beside the two calls that each replaces, and the shapes asked for."""

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import reference, reference_gate
from aiter_lite.bench import align_case, model_cases, routing_cases, timing
from aiter_lite.bench import routing_contenders as contenders
from aiter_lite.bench.align_case import AlignCase
from aiter_lite.bench.logits import INPUT_SETS, MOST_LOGITS
from aiter_lite.bench.routing_cases import RoutingCase
from aiter_lite.bench.routing_layer import Outputs
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Fusing
from aiter_lite.ops import arguments

OPERATORS = ["gate", "route_and_align"]
TOKENS = {"gate": [1, 4, 16, 64], "route_and_align": [1, 16, 64]}
EXPERTS, HIDDEN_SIZE, LARGE_GATE = [128, 256], 2048, (256, 7168)
CACHES_OF_WEIGHTS = 2.5
FEWEST_WEIGHTS, MOST_WEIGHTS = 2**13, 2**26  # in a matrix. With fewer, no graph of a sane length outgrows the cache


def behind_gemm(routers: dict[str, Call], hidden: Tensor) -> dict[str, Call]:
    """Calls that take a weight: `linear` alone, and with each router after it."""
    gemm = functools.partial(torch.nn.functional.linear, hidden)
    return {"gemm": gemm} | {name: _chain(gemm, router) for name, router in routers.items()}


def _chain(first: Callable[[Tensor], Tensor], second: Call) -> Call:
    return lambda input: second(first(input))


@dataclass(frozen=True)
class GateCase:
    """Its inputs are weights: each layer of a model has its own, and the experts push them out of the cache."""

    router: RoutingCase  # whose dtype is that of the hidden states and the weights
    hidden_size: int

    real = None

    def __post_init__(self) -> None:
        experts, context = self.router.routing.num_experts, f" for gate with {self.router.routing.num_experts} experts"
        least, most = -(-FEWEST_WEIGHTS // experts), MOST_WEIGHTS // experts
        arguments.integer("--hidden-size", self.hidden_size, least, most, context)
        context = f" for gate with --hidden-size {self.hidden_size}"
        arguments.integer("--num-tokens", self.router.tokens, 1, MOST_LOGITS // self.hidden_size, context)

    @property
    def module(self) -> Fusing:
        routing = self.router.module
        return Fusing("gate", routing._replace(dtype=torch.float32, dialect="route"), routing.dtype, routing.dtype)

    @property
    def bytes_moved(self) -> int:
        routing, tokens = self.router.routing, self.router.tokens
        operands = (tokens + routing.num_experts) * self.hidden_size * routing.dtype.itemsize
        return self.router.bytes_moved - tokens * routing.num_experts * routing.dtype.itemsize + operands

    def built_for(self) -> dict[str, object]:
        return self.router.built_for() | {"op": "gate", "hidden_size": self.hidden_size}

    def called_with(self) -> dict[str, object]:
        return self.router.called_with()

    def inputs(self, device: torch.device) -> list[Tensor]:
        shape, dtype = (self.router.routing.num_experts, self.hidden_size), self.router.routing.dtype
        needed = math.ceil(CACHES_OF_WEIGHTS * timing.cache_bytes(device) / (math.prod(shape) * dtype.itemsize))
        weights = torch.empty(max(INPUT_SETS, needed), *shape, dtype=dtype, device=device)
        return list(weights.normal_(std=self.hidden_size**-0.5, generator=torch.Generator(device).manual_seed(0)))

    def check(self, weight: Tensor) -> None:
        hidden, k = self._hidden(weight.device), self.router.routing.k
        options = self.router.arguments(weight.device)[0].options()
        weights, ids, logits = aiter_lite.gate(hidden, weight, k, return_logits=True, **options)
        reference_gate.check_logits(hidden, weight, logits)
        reference.check(logits, weights, ids, **options)
        routed = aiter_lite.route(logits, k, **options)
        for results in (weights, ids), self._ours(weight.device)(weight):
            for name, got, wanted in zip(("weights", "ids"), results, routed, strict=True):
                reference.require(got == wanted, f"{name} differ from route's", got, wanted)

    def calls(self, device: torch.device) -> dict[str, Call]:
        routers = self.router.calls(device)
        apart = behind_gemm({"two_calls": routers["aiter_lite"], "torch": routers["torch"]}, self._hidden(device))
        return {"aiter_lite": self._ours(device)} | apart

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        def after_gemm(make: Callable[[], Call]) -> Call:
            return behind_gemm({"peer": make()}, self._hidden(device))["peer"]

        return {name: functools.partial(after_gemm, make) for name, make in self.router.peers(device).items()}

    def _hidden(self, device: torch.device) -> Tensor:
        hidden = torch.empty(self.router.tokens, self.hidden_size, dtype=self.router.routing.dtype, device=device)
        return hidden.normal_(generator=torch.Generator(device).manual_seed(1))

    def _ours(self, device: torch.device) -> Callable[[Tensor], tuple[Tensor, ...]]:
        (layer, out), hidden = self.router.arguments(device), self._hidden(device)
        options = layer.options() | {"out": (out.weights, out.ids)}
        return functools.partial(aiter_lite.gate, hidden, k=layer.routing.k, **options)


@dataclass(frozen=True)
class RouteAndAlignCase:
    router: RoutingCase
    align: AlignCase

    real = None

    @property
    def module(self) -> Fusing:
        return Fusing("route_and_align", self.router.module._replace(dialect="route"))

    @property
    def bytes_moved(self) -> int:
        return self.router.bytes_moved + self.align.bytes_moved - 4 * self.align.tokens * self.align.k  # ids read

    def built_for(self) -> dict[str, object]:
        return self.router.built_for() | {"op": "route_and_align"}

    def called_with(self) -> dict[str, object]:
        return {"block_size": self.align.block_size} | self.router.called_with()

    def inputs(self, device: torch.device) -> list[Tensor]:
        return self.router.inputs(device)

    def check(self, logits: Tensor) -> None:
        weights, ids, *aligned = self._ours(logits.device)(logits)
        reference.check(logits, weights, ids, **self.router.arguments(logits.device)[0].options())
        self.align.compare(ids, aligned)

    def calls(self, device: torch.device) -> dict[str, Call]:
        (layer, out), aligns = self.router.arguments(device), self.align.calls(device)
        return {
            "aiter_lite": self._ours(device),
            "two_calls": _paired(contenders.ours("route", layer, out), out, aligns["aiter_lite"]),
            "torch": _paired(contenders.unfused_torch(layer), out, aligns["torch"]),
        }

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        """Each peer's router with each peer's align."""
        layer, out = self.router.arguments(device)

        def pair(make_router: Callable[[], Call], make_align: Callable[[], Call]) -> Call:
            return _paired(make_router(), out, make_align())

        return {
            f"{router}+{align}": functools.partial(pair, make_router, make_align)
            for router, make_router in contenders.peers(layer, out).items()
            for align, make_align in self.align.peers(device).items()
        }

    def _ours(self, device: torch.device) -> Callable[[Tensor], tuple[Tensor, ...]]:
        layer, out = self.router.arguments(device)
        options: dict[str, Any] = layer.options() | {"out": (out.weights, out.ids, *self.align.outputs(device))}
        return functools.partial(
            aiter_lite.route_and_align, k=self.align.k, block_size=self.align.block_size, **options
        )


def _paired(router: Call, out: Outputs, align: Call) -> Call:
    """A router either returns its weights and ids, or writes them to `out`."""
    return _chain(lambda logits: picks[1] if isinstance(picks := router(logits), tuple | list) else out.ids, align)


def choose(op: str, flags: argparse.Namespace) -> list[GateCase | RouteAndAlignCase]:
    counts = flags.num_tokens or TOKENS[op]
    if flags.model:
        routers = model_cases.of_models(flags.model, counts)
    else:
        routings = routing_cases.routings_of(["softmax"], flags, flags.num_experts or EXPERTS, torch.bfloat16)
        routers = [RoutingCase("route", routing, tokens) for routing in routings for tokens in counts]
    if op == "route_and_align":
        return [
            RouteAndAlignCase(router, AlignCase(router.routing.num_experts, router.routing.k, size, router.tokens))
            for size, router in itertools.product(flags.block_size or [align_case.BLOCK_SIZE], routers)
        ]
    if flags.model:  # whose dtype is that of its logits
        routers = [replace(router, routing=router.routing._replace(dtype=torch.bfloat16)) for router in routers]
    shapes = [(router, size) for size in flags.hidden_size or [HIDDEN_SIZE] for router in routers]
    if not (flags.model or flags.num_experts or flags.hidden_size):
        shapes += [(router, LARGE_GATE[1]) for router in routers if router.routing.num_experts == LARGE_GATE[0]]
    return [GateCase(*shape) for shape in shapes]
