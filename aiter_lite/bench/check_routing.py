"""The routers' cases in `aiter-lite check`: one for each entry point, and those that reach the rest of the table."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import capability, reference
from aiter_lite.bench import routing_contenders
from aiter_lite.bench.hard_inputs import hard_logits, randint, randn
from aiter_lite.bench.routing_layer import Layer, Outputs
from aiter_lite.bench.trial import Layout, Tensors, around_thresholds, edges, laid_out, poisoned
from aiter_lite.compat import sglang
from aiter_lite.dispatch import Routing
from aiter_lite.ops.module_gate import MOST_EXPERTS
from aiter_lite.target import Target

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOKENS = 117  # all of hard_logits, and no multiple of a block's rows
SCALE, SOFTCAP, TABLE_ROWS = 2.5, 3.0, 50

ENTRY_POINTS = [
    ("topk_softmax", Routing(BF16, 128, 8, "softmax", renormalize=True)),
    ("topk_sigmoid", Routing(FP16, 16, 1, "sigmoid")),
    ("topk_gating", Routing(FP32, 256, 6, "sqrtsoftplus", renormalize=True, bias=FP32)),
    ("grouped_topk", Routing(BF16, 160, 6, "softmax", num_groups=8, topk_groups=3)),
    ("biased_grouped_topk", Routing(FP32, 256, 8, "sigmoid", renormalize=True, bias=FP32, num_groups=8, topk_groups=4)),
    ("sglang.topk_softmax", Routing(FP32, 24, 4, "softmax", renormalize=True, bias=FP32, dialect="sglang")),
    ("route", Routing(BF16, 64, 6, "sqrtsoftplus", renormalize=True, hashed=True)),
    ("route", Routing(FP16, 61, 4, "softmax", num_shared=1, capped=True, counted=True, dialect="route")),
]
# One for each of the table's `dtypes`.
KINDS = [
    Routing(BF16, 1, 1, "softmax", renormalize=True),
    Routing(FP16, 1, 1, "sigmoid"),
    Routing(FP32, 1, 1, "softmax"),
    Routing(BF16, 1, 1, "identity", bias=FP32),
]


@dataclass(frozen=True)
class RoutingCheck:
    op: str
    module: Routing
    tokens: int = TOKENS
    layout: Layout = "packed"

    def called_with(self) -> dict[str, object]:
        return {"num_tokens": self.tokens, "layout": self.layout}

    def inputs(self) -> Tensors:
        routing, rows = self.module, torch.arange(self.tokens)
        hard = hard_logits(routing.num_experts + routing.num_shared, routing.dtype)
        inputs = {"logits": laid_out(hard[rows % len(hard)], self.layout)}
        if routing.bias is not None:  # in coarse steps, so that keys tie
            inputs["bias"] = laid_out((randn(routing.num_experts, seed=2).round() / 8).to(routing.bias), self.layout)
        if routing.hashed:  # some of both are out of range
            inputs["hash_table"] = randint(-1, routing.num_experts + 1, TABLE_ROWS, routing.k).int()
            inputs["token_ids"] = randint(-1, TABLE_ROWS + 1, self.tokens)
        if routing.counted:
            inputs |= {"is_padding": rows % 7 == 3, "num_valid": torch.tensor([self.tokens * 9 // 10 + 1])}
        return inputs

    def outputs(self) -> list[Tensor]:
        shape, packed = (self.tokens, self.module.k + self.module.num_shared), self.layout == "packed"
        dtypes = [FP32, torch.int32 if packed else torch.int64] + [torch.int32] * (self.op == "topk_softmax")
        return [poisoned(*shape, dtype=dtype, gap=0 if packed else 3) for dtype in dtypes]

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        routing, logits, (weights, ids, *_) = self.module, inputs["logits"], outputs
        if self.op == "route":
            aiter_lite.route(k=routing.k, out=(weights, ids), **self.keywords(inputs))
        elif self.op == "sglang.topk_softmax":
            sglang.topk_softmax(weights, ids, logits, routing.renormalize, 0.0, inputs["bias"])
        else:
            layer = Layer(routing, SCALE, inputs.get("bias"))
            routing_contenders.ours(self.op, layer, Outputs(weights, ids, outputs[-1]))(logits)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        inputs, (weights, ids, *_) = dict(inputs), outputs
        if self.op == "topk_softmax":
            expected = torch.arange(ids.numel()).view(self.module.k, -1).T
            reference.require(outputs[2] == expected, "token_expert_indices differ", outputs[2], expected)
        if self.op == "sglang.topk_softmax":
            inputs = {"logits": inputs["logits"] + inputs["bias"]}
        if self.module.counted:
            padding = inputs.pop("is_padding") | (torch.arange(self.tokens) >= inputs.pop("num_valid"))
            for got, wanted in ((ids, -1), (weights, 0)):
                reference.require(
                    (got == wanted) | ~padding[:, None], "padding differs", got, got.new_full(got.shape, wanted)
                )
            inputs["logits"], weights, ids = (values[~padding] for values in (inputs["logits"], weights, ids))
        reference.check(weights=weights, ids=ids, **self.keywords(inputs))

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        """Of `route`, and of its reference."""
        routing = self.module
        return {name: getattr(routing, name) for name in ("score", "renormalize", "num_groups", "topk_groups")} | {
            "scale": 1.0 if self.op.endswith(("topk_softmax", "topk_sigmoid")) else SCALE,
            "softcap": SOFTCAP if routing.capped else 0.0,
            "num_shared_experts": routing.num_shared,
            **inputs,
        }


def cases(target: Target) -> Iterator[RoutingCheck]:
    for op, routing in [*ENTRY_POINTS, *(("route", routing) for routing in _rest_of_the_table(target))]:
        for tokens in dict.fromkeys([TOKENS, 1, *around_thresholds(routing.variants(target))]):
            yield RoutingCheck(op, routing, tokens)
        yield RoutingCheck(op, routing, layout="unaligned")
        yield RoutingCheck(op, routing, layout="strided")


def _rest_of_the_table(target: Target) -> Iterator[Routing]:
    """Each is a module to build, so the one that reaches the most new kernels is taken first."""
    reach = {routing: _kernels(routing, target) for routing in candidates("route", target)}
    left = set().union(*reach.values()).difference(*(_kernels(routing, target) for _, routing in ENTRY_POINTS))
    while left:
        # Among equals, one that fills its lanes, with a k and groups like a model's.
        best = max(reach, key=lambda each: (len(reach[each] & left), -abs(each.k - 8), -abs(each.num_experts - 1024)))
        left -= reach[best]
        yield best


def _kernels(routing: Routing, target: Target) -> set[object]:
    """Its rows of the table, and their kernels, which have other code for keys of 16 bits."""
    short_keys = routing.dtype != FP32 and routing.bias is None and not routing.capped
    return {kernel for row in routing.variants(target) for kernel in (row.line, (row.symbol, short_keys))}


def candidates(module: str, target: Target) -> Iterator[Routing]:
    """Routers on both sides of every condition in that list of the table."""
    rows = [row for row in capability.table()[module] if row.backend == target.backend]
    widths = edges((row.experts for row in rows), 128, MOST_EXPERTS)
    ks = edges((row.k for row in rows), 8, MOST_EXPERTS)
    counts = edges((row.groups for row in rows), 1, MOST_EXPERTS)
    for groups, width, k, kind in itertools.product(counts, widths, ks, KINDS):
        # The table sees the groups rounded up to a power of two.
        size, kept = width >> (groups - 1).bit_length(), (groups + 1) // 2
        if k <= size * kept:
            routing = kind._replace(num_experts=size * groups, k=k, num_groups=groups, topk_groups=kept)
            yield from [routing, routing._replace(hashed=True)] if groups == 1 else [routing]
