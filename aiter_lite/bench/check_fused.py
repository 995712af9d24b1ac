"""The cases of `gate` and `route_and_align` in `aiter-lite check`. Their routing is judged as `route`'s is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import aiter_lite
from aiter_lite import reference_gate
from aiter_lite.bench.check_align import BLOCK_SIZE, AlignCheck
from aiter_lite.bench.check_routing import BF16, FP16, FP32, RoutingCheck, candidates
from aiter_lite.bench.hard_inputs import randint, randn
from aiter_lite.bench.trial import Tensors, around_thresholds, poisoned
from aiter_lite.dispatch import DTYPES, Aligning, Fusing, Routing
from aiter_lite.target import Target

OPERATORS = ("gate", "route_and_align")
HIDDEN_SIZE = 2072  # whole runs of 8, which fill neither the last slice nor a step
_PLAIN = Routing(BF16, 128, 8, "softmax", renormalize=True)
_GROUPED = Routing(FP32, 256, 8, "sigmoid", renormalize=True, bias=FP32, num_groups=8, topk_groups=4)
SHAPES = [
    Fusing("gate", _PLAIN._replace(dtype=FP32), FP16, FP16),
    Fusing("gate", _GROUPED, BF16, BF16),
    Fusing("gate", _PLAIN, BF16, FP32),
    Fusing("route_and_align", _PLAIN),
    Fusing("route_and_align", _GROUPED),
]


@dataclass(frozen=True)
class _FusedCheck:
    module: Fusing
    tokens: int = 3

    @property
    def op(self) -> str:
        return self.module.operator

    @property
    def router(self) -> RoutingCheck:
        return RoutingCheck("route", self.module.routing, self.tokens)

    def called_with(self) -> dict[str, object]:
        return {"num_tokens": self.tokens}


class GateCheck(_FusedCheck):
    def inputs(self) -> Tensors:
        shape, inputs = self.module, self.router.inputs()
        assert shape.hidden
        assert shape.weight
        columns = inputs.pop("logits").shape[-1]
        return inputs | {
            "hidden": randn(self.tokens, HIDDEN_SIZE, dtype=shape.hidden, seed=3),
            "weight": randn(columns, HIDDEN_SIZE, dtype=shape.weight, seed=4) / 32,
            "linear_bias": randn(columns, dtype=shape.weight, seed=5),
        }

    def outputs(self) -> list[Tensor]:
        routing = self.module.routing
        logits = poisoned(self.tokens, routing.num_experts + routing.num_shared, dtype=routing.dtype)
        return [*self.router.outputs(), logits]

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        routing, (weights, ids, logits) = self.module.routing, outputs
        options: dict[str, Any] = self.router.keywords(inputs) | {"k": routing.k, "logits_dtype": routing.dtype}
        logits.copy_(aiter_lite.gate(return_logits=True, out=(weights, ids), **options)[2])

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        inputs = dict(inputs, logits=outputs[2])
        reference_gate.check_logits(inputs.pop("hidden"), inputs.pop("weight"), outputs[2], inputs.pop("linear_bias"))
        self.router.verify(inputs, outputs[:2])


class RouteAndAlignCheck(_FusedCheck):
    @property
    def aligner(self) -> AlignCheck:
        routing = self.module.routing
        module = Aligning("moe_align", None, routing.num_experts + routing.num_shared)
        return AlignCheck(module, self.tokens * (routing.k + routing.num_shared))

    def inputs(self) -> Tensors:
        """Odd batches get a map, which skips some experts and joins others."""
        experts = self.aligner.module.num_experts
        return self.router.inputs() | ({"expert_map": randint(-1, experts, experts)} if self.tokens % 2 else {})

    def outputs(self) -> list[Tensor]:
        return self.router.outputs() + self.aligner.outputs()

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        options: dict[str, Any] = self.router.keywords(inputs) | {"out": outputs}
        aiter_lite.route_and_align(k=self.module.routing.k, block_size=BLOCK_SIZE, **options)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        inputs = dict(inputs)
        mapping = {"expert_map": inputs.pop("expert_map")} if "expert_map" in inputs else {}
        self.router.verify(inputs, outputs[:2])
        self.aligner.verify({"topk_ids": outputs[1]} | mapping, outputs[2:])


def case_of(shape: Fusing, tokens: int) -> GateCheck | RouteAndAlignCheck:
    return (GateCheck if shape.operator == "gate" else RouteAndAlignCheck)(shape, tokens)


def cases(target: Target) -> Iterator[GateCheck | RouteAndAlignCheck]:
    for shape in [*SHAPES, *_rest_of_the_table(target)]:
        for tokens in dict.fromkeys([3, 1, *around_thresholds(shape.query().variants(target))]):
            yield case_of(shape, tokens)


def _rest_of_the_table(target: Target) -> Iterator[Fusing]:
    """A shape for each row that SHAPES miss."""
    reached = {row.line for shape in SHAPES for row in shape.query().variants(target)}
    products = [*((dtype, dtype) for dtype in DTYPES.values()), (BF16, FP32)]
    gates = (Fusing("gate", routing, *dtypes) for routing in candidates("gate", target) for dtypes in products)
    aligners = (Fusing("route_and_align", routing) for routing in candidates("route_and_align", target))
    for shape in [*gates, *aligners]:
        if new := {row.line for row in shape.query().variants(target) if row.line} - reached:
            reached |= new
            yield shape
