"""The cases of the fused operators. Their routing is judged as `route`'s is."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.core import arguments, capability, registry
from aiter_lite.core.arguments import FLOAT_DTYPES
from aiter_lite.core.target import Target
from aiter_lite.harness import timing
from aiter_lite.harness.case import Flags, Grid, Makers, Tensors
from aiter_lite.harness.compare import require_equal
from aiter_lite.harness.inputs import CPU, INPUT_SETS, MAX_LOGITS, normal, poisoned, randint, randn
from aiter_lite.harness.measure import behind_gemm, chain
from aiter_lite.harness.timing import Call
from aiter_lite.ops.experts.cases import AlignCase, BlockSize, HiddenSize
from aiter_lite.ops.experts.declaration import AlignKey
from aiter_lite.ops.fused import reference
from aiter_lite.ops.fused.declaration import ROUTE_AND_ALIGN, FusedKey, ProjectingKey, RouteAndAlignKey
from aiter_lite.ops.fused.steps import MIN_COLUMNS, TABLE_WEIGHTS
from aiter_lite.ops.routing.cases import (
    BF16,
    FP16,
    FP32,
    GROUPED,
    PLACED,
    PLAIN,
    SCALE,
    RouteCase,
    candidates,
    grid_of,
    placement_tables,
)

CACHES_OF_WEIGHTS = 2.5
MIN_WEIGHTS, MAX_WEIGHTS = 2**13, 2**26  # in a matrix. With fewer, no graph of a sane length outgrows the cache


class FusedCase(RouteCase):
    key: FusedKey

    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = []
    FOLLOWS_GEMM: ClassVar[bool] = False

    @property
    def router(self) -> RouteCase:
        return RouteCase("route", self.key.router, self.tokens, self.hard, scale=self.scale)

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        plain = RouteCase.grids("route", {})[0] | {"num_experts": [128, 256]}
        routers = list(map(grid_of, flags.get("model", []))) or [plain]
        return [
            {n: v for n, v in grid.items() if n not in ("logits", "placement", "num_tokens")} | cls.GRID
            for grid in routers
        ]

    @classmethod
    def implied(cls, flags: Flags) -> list[str]:
        return []


class GateCase(FusedCase):
    """Its inputs are weights: each layer of a model has its own, and the experts push them out of the cache."""

    key: ProjectingKey
    hidden_size: HiddenSize = 2072  # whole runs of 8, which fill neither the last slice nor a step

    GRID: ClassVar[Grid] = {"hidden_size": [2048], "num_tokens": [1, 4, 16, 64]}
    USUAL_KEYS: ClassVar[int] = 3
    CYCLES_WEIGHTS: ClassVar[bool] = True

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        key, depth, inputs = self.key, self.hidden_size, self.router.inputs(device)
        columns = inputs.pop("logits").shape[-1]
        weight = normal(columns, depth, dtype=key.weight, device=device, seed=seed + 4) * depth**-0.5
        hidden = normal(self.tokens, depth, dtype=key.hidden, device=device, seed=3)
        linear_bias = {"linear_bias": randn(columns, dtype=key.weight, seed=5)} if self.hard else {}
        return {"weight": weight, "hidden": hidden} | linear_bias | inputs

    def cycled(self, device: torch.device) -> list[Tensor]:
        like = self.inputs(device)["weight"]
        needed = math.ceil(CACHES_OF_WEIGHTS * timing.cache_bytes(device) / max(like.nbytes, MIN_WEIGHTS))
        return list(
            normal(max(INPUT_SETS, needed), *like.shape, dtype=like.dtype, device=device).mul_(self.hidden_size**-0.5)
        )

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return [*super().outputs(device), poisoned(self.tokens, self.key.columns, dtype=self.key.dtype, device=device)]

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Callable[..., Any]:
        options = self.keywords(inputs)
        options.update(logits_dtype=self.key.dtype, linear_bias=inputs.get("linear_bias"))
        return functools.partial(aiter_lite.gate, inputs["hidden"], k=self.key.k, out=tuple(outputs[:2]), **options)

    def run(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        if self.key.placed:
            inputs["load"].zero_()
        outputs[2].copy_(self.bind(inputs, outputs)(inputs["weight"], return_logits=True)[2])

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        reference.check_logits(inputs["hidden"], inputs["weight"], outputs[2], inputs.get("linear_bias"))
        self.router.verify(inputs | {"logits": outputs[2]}, outputs[:2])
        if not self.hard:  # the timed call does not return its logits, and must still give route's bits
            routed = aiter_lite.route(outputs[2], self.key.k, **self.keywords(inputs))
            for results in outputs, self.bind(inputs, self.outputs(outputs[0].device))(inputs["weight"]):
                for name, got, wanted in zip(("weights", "ids"), results, routed, strict=False):
                    require_equal(f"route's {name}", got, wanted)

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        """They route logits in `linear`'s own dtype."""
        calls = {"two_calls": self.router.bind(inputs, outputs), **self.router.rivals(inputs, outputs)}
        return behind_gemm(calls, inputs["hidden"])

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return self._behind_each_gemm(self.router.peers(inputs, outputs), inputs["hidden"])

    def _behind_each_gemm(self, makers: Makers, hidden: Tensor) -> Makers:
        """Behind `linear`, and behind SGLang's GEMM for few tokens."""

        def behind_linear(make: Callable[[], Call]) -> Call:
            return behind_gemm({"peer": make()}, hidden)["peer"]

        def behind_sglang(make: Callable[[], Call]) -> Call:
            from sglang.kernels.ops.gemm.tiny_gemm import tiny_gemm_bf16

            return chain(functools.partial(tiny_gemm_bf16, hidden, out_dtype=FP32), make())

        return {
            prefix + name: functools.partial(behind, make)
            for prefix, behind in (("", behind_linear), ("sglang_gemm+", behind_sglang))
            for name, make in makers.items()
        }

    def bytes_moved(self, inputs: Tensors, outputs: list[Tensor]) -> int:
        return super().bytes_moved(inputs, outputs[:2])

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[FusedKey]:
        usual = [(PLAIN.replace(dtype=FP32), FP16, FP16), (GROUPED, BF16, BF16), (PLAIN, BF16, FP32)]
        products = [*((dtype, dtype) for dtype in FLOAT_DTYPES), (BF16, FP32)]
        operator = registry.aliases()[op][0]
        kind: Any = operator.key
        others = (kind.around(key, *dtypes) for key in candidates(operator, target) for dtypes in products)
        return _reaching_every_row([kind.around(*each) for each in usual[: cls.USUAL_KEYS]], others, target)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        return [cls(op, key, tokens, hard=True, scale=SCALE) for tokens in (3, 1)]

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        grids = super().grids(op, flags)
        if "model" in flags:  # whose dtype is that of its logits
            return [grid | {"dtype": BF16} for grid in grids]
        large = grids[0] | {"num_experts": [256], "hidden_size": [7168]}
        return grids if flags.keys() & {"num_experts", "hidden_size"} else [*grids, large]

    def check_limits(self) -> None:
        experts = self.key.num_experts
        least, context = -(-MIN_WEIGHTS // experts), f" for gate with {experts} experts"
        arguments.integer("--hidden-size", self.hidden_size, least, MAX_WEIGHTS // experts, context)
        super().check_limits()

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "hidden_size", MAX_WEIGHTS // self.key.num_experts
        yield "tokens", MAX_LOGITS // max(self.hidden_size, self.key.num_experts)

    @property
    def rows_per_token(self) -> float:
        return max(max(self.key.query().num_experts, MIN_COLUMNS) * self.hidden_size / TABLE_WEIGHTS, 1)

    def built_for(self) -> dict[str, object]:
        return super().built_for() | {"hidden_size": self.hidden_size}


class RouteAndAlignCase(FusedCase):
    block_size: BlockSize = 64

    GRID: ClassVar[Grid] = {"block_size": [64], "num_tokens": [1, 16, 64]}

    @property
    def aligner(self) -> AlignCase:
        experts = len(placement_tables(self.key.num_experts, CPU)["load"]) if self.key.placed else self.key.num_experts
        experts, k = (size + self.key.num_shared for size in (experts, self.key.k))
        return AlignCase("moe_align", AlignKey(experts), self.tokens, topk=k, block_size=self.block_size)

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        """Odd hard batches get a map, which skips some experts and joins others."""
        experts, mapped = self.aligner.key.num_experts, self.hard and self.tokens % 2
        return super().inputs(device, seed) | ({"expert_map": randint(-1, experts, experts)} if mapped else {})

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return super().outputs(device) + self.aligner.outputs(device)

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        options: dict[str, Any] = self.keywords(inputs) | {
            "expert_map": inputs.get("expert_map"),
            "out": tuple(outputs),
        }
        return functools.partial(aiter_lite.route_and_align, k=self.key.k, block_size=self.block_size, **options)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        self.router.verify(inputs, outputs[:2])
        mapping = {name: inputs[name] for name in inputs.keys() & {"expert_map"}}
        self.aligner.verify({"topk_ids": outputs[1]} | mapping, outputs[2:])

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        router, aligner, lists = self.router, self.aligner, outputs[2:]
        return {
            "two_calls": _paired(router.bind(inputs, outputs), outputs[1], aligner.bind({}, lists)),
            "torch": _paired(router.rivals(inputs, outputs)["torch"], outputs[1], aligner.rivals({}, lists)["torch"]),
        }

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        """Each peer's router with each peer's align."""

        def pair(make_router: Callable[[], Call], make_align: Callable[[], Call]) -> Call:
            return _paired(make_router(), outputs[1], make_align())

        return {
            f"{router}+{align}": functools.partial(pair, make_router, make_align)
            for router, make_router in self.router.peers(inputs, outputs).items()
            for align, make_align in self.aligner.peers({}, outputs[2:]).items()
        }

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[FusedKey]:
        others = map(RouteAndAlignKey.around, candidates(ROUTE_AND_ALIGN, target))
        return _reaching_every_row([RouteAndAlignKey.around(key) for key in (PLAIN, GROUPED, PLACED)], others, target)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        return [cls(op, key, tokens, hard=True, scale=SCALE, block_size=16) for tokens in (3, 1)]

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "block_size", MAX_LOGITS // self.key.num_experts
        yield from super().limits()


class GateAndAlignCase(GateCase):
    """Its outputs are the gate's, and then the three lists."""

    block_size: BlockSize = 64

    GRID: ClassVar[Grid] = {"hidden_size": [2048], "block_size": [64], "num_tokens": [1, 4, 16, 64]}
    USUAL_KEYS: ClassVar[int] = 1

    @property
    def behind(self) -> RouteAndAlignCase:
        """What follows the product."""
        key = RouteAndAlignKey.around(self.key.router)
        return RouteAndAlignCase(
            "route_and_align", key, self.tokens, self.hard, scale=self.scale, block_size=self.block_size
        )

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return super().outputs(device) + self.behind.aligner.outputs(device)

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Callable[..., Any]:
        return functools.partial(super().bind(inputs, outputs), block_size=self.block_size, out=_routed(outputs))

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        super().verify(inputs, outputs)
        self.behind.aligner.verify({"topk_ids": outputs[1]}, outputs[3:])

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        """The two calls are `gate` and `moe_align`."""
        calls = behind_gemm({"torch": self.behind.rivals(inputs, _routed(outputs))["torch"]}, inputs["hidden"])
        align = self.behind.aligner.bind({}, outputs[3:])
        return {"two_calls": _paired(super().bind(inputs, outputs), outputs[1], align)} | calls

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return self._behind_each_gemm(self.behind.peers(inputs, _routed(outputs)), inputs["hidden"])

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "block_size", MAX_LOGITS // self.key.num_experts
        yield from super().limits()


def _routed(outputs: list[Tensor]) -> list[Tensor]:
    """Without the logits."""
    return outputs[:2] + outputs[3:]


def _paired(router: Call, ids: Tensor, align: Call) -> Call:
    """A router either returns its weights and ids, or writes them."""
    return chain(lambda logits: picks[1] if isinstance(picks := router(logits), tuple | list) else ids, align)


def _reaching_every_row(usual: list[FusedKey], others: Iterable[FusedKey], target: Target) -> Iterator[FusedKey]:
    yield from usual
    reached = {0} | {row.number for key in usual for row in capability.rows(key, target)}
    for key in others:
        if new := {row.number for row in capability.rows(key, target)} - reached:
            reached |= new
            yield key
