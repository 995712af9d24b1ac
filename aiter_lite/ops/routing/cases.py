"""The routers' cases: one key for each entry point, those that reach the rest of the table, and the timed shapes."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.compat import sglang
from aiter_lite.core import arguments, capability, models
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.core.operator import Operator
from aiter_lite.core.target import Target
from aiter_lite.harness.case import TOKENS, Case, Flags, Grid, Makers, Tensors, edges
from aiter_lite.harness.compare import require, require_equal
from aiter_lite.harness.inputs import (
    CPU,
    MAX_LOGITS,
    hard_logits,
    laid_out,
    normal,
    poisoned,
    randint,
    randn,
    read_logits,
    repeat_rows,
)
from aiter_lite.harness.timing import Call
from aiter_lite.ops.routing import reference, rivals
from aiter_lite.ops.routing.declaration import ROUTE, RouteKey, count_experts, key_of
from aiter_lite.ops.routing.placement import Placement

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
HARD_TOKENS = 117  # all of hard_logits, and no multiple of a block's rows
SCALE, SOFTCAP, SHARED_WEIGHT = 2.5, 3.0, 0.4
HARD_TABLE_ROWS, TABLE_ROWS = 50, 129280  # of a hash table. The second is DeepSeek-V4's vocabulary

PLAIN = RouteKey(BF16, 128, 8, "softmax", renormalize=True)
GROUPED = RouteKey(FP32, 256, 8, "sigmoid", renormalize=True, bias=FP32, num_groups=8, topk_groups=4)
PLACED = RouteKey(BF16, 8, 2, "softmax", True, num_shared=2, dialect="route", weighted=True, placed=True)
_HASHED = RouteKey(BF16, 64, 6, "sqrtsoftplus", renormalize=True, hashed=True)
KEYS = {
    "route": [
        _HASHED,
        RouteKey(FP16, 61, 4, "softmax", num_shared=1, capped=True, counted=True, dialect="route"),
        PLACED,
    ],
    "topk_softmax": [PLAIN],
    "topk_sigmoid": [RouteKey(FP16, 16, 1, "sigmoid")],
    "topk_gating": [RouteKey(FP32, 256, 6, "sqrtsoftplus", renormalize=True, bias=FP32)],
    "grouped_topk": [RouteKey(BF16, 160, 6, "softmax", num_groups=8, topk_groups=3)],
    "biased_grouped_topk": [GROUPED],
    "hash_routing": [_HASHED],
    "moe_fused_gate": [GROUPED.replace(dialect="sglang")],
    "sglang.topk_softmax": [RouteKey(FP32, 24, 4, "softmax", renormalize=True, bias=FP32, dialect="sglang")],
}
# One for each dtype that the table tells apart.
KINDS = [
    RouteKey(BF16, 1, 1, "softmax", renormalize=True),
    RouteKey(FP16, 1, 1, "sigmoid"),
    RouteKey(FP32, 1, 1, "softmax"),
    RouteKey(BF16, 1, 1, "identity", bias=FP32),
]
SHAPE_FLAGS = ("dtype", "num_experts", "topk")
STANDARD_SHAPES = {  # run if none of those flags is given
    "topk_sigmoid": [(BF16, 128, 1)],
    "topk_softmax": [(BF16, 128, 8), (BF16, 256, 8), (FP32, 256, 8), (BF16, 512, 10)],
}
# The model whose shape each has by default.
MODELS = dict.fromkeys(["topk_gating", "hash_routing"], "deepseek-v4-flash")
MODELS |= dict.fromkeys(["grouped_topk", "biased_grouped_topk", "moe_fused_gate"], "deepseek-v3")


class RouteCase(Case):
    key: RouteKey
    scale: float = 1.0
    model: str | None = None

    SHOWCASE: ClassVar[dict[str, Flags]] = {"route": {"model": [models.table()["deepseek-v3"]]}}
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [
        ("topk_softmax", {"num_experts": [128], "num_tokens": [1, 1024]}),
        ("biased_grouped_topk", {"num_tokens": [1, 1024]}),
    ]
    FOLLOWS_GEMM: ClassVar[bool] = True
    UPDATED: ClassVar[tuple[str, ...]] = ("load",)

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        if self.hard:
            return self._hard_inputs()
        key, experts = self.key, self.key.num_experts
        if self.logits is None:
            logits = normal(self.tokens, key.columns, dtype=key.dtype, device=device, seed=seed)
        else:
            logits = repeat_rows(self.logits[seed].to(device, key.dtype), self.tokens)
        inputs = {"logits": logits}
        if key.bias is not None:
            inputs["bias"] = (randn(experts, seed=1) * 0.1).to(device, key.bias)
        if key.hashed:  # each row is a run of one shuffle, so its experts are distinct
            runs = randn(experts, seed=1).argsort().int().repeat(2).unfold(0, key.k, 1)
            inputs["hash_table"] = runs[randint(0, experts, TABLE_ROWS)].contiguous().to(device)
            inputs["token_ids"] = randint(0, TABLE_ROWS, self.tokens, device=device, seed=1).int()
        return inputs | placement_tables(experts, device) if key.placed else inputs

    def _hard_inputs(self) -> Tensors:
        key, rows = self.key, torch.arange(self.tokens)
        logits = repeat_rows(hard_logits(key.columns, key.dtype), self.tokens)
        inputs = {"logits": laid_out(logits, self.layout)}
        if key.bias is not None:  # in coarse steps, so that keys tie
            inputs["bias"] = laid_out((randn(key.num_experts, seed=2).round() / 8).to(key.bias), self.layout)
        if key.hashed:  # some of both are out of range
            inputs["hash_table"] = randint(-1, key.num_experts + 1, HARD_TABLE_ROWS, key.k).int()
            inputs["token_ids"] = randint(-1, HARD_TABLE_ROWS + 1, self.tokens)
        if key.counted:
            inputs |= {"is_padding": rows % 7 == 3, "num_valid": torch.tensor([self.tokens * 9 // 10 + 1])}
        return inputs | placement_tables(key.num_experts, CPU) if key.placed else inputs

    def cycled(self, device: torch.device) -> list[Tensor]:
        """Each layer of a file is one input."""
        if self.logits is None:
            return super().cycled(device)
        return [self.inputs(device, layer)["logits"] for layer in range(len(self.logits))]

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        shape, packed = (self.tokens, self.key.k + self.key.num_shared), self.layout == "packed"
        dtypes = [FP32, torch.int32 if packed else torch.int64] + [torch.int32] * (self.op == "topk_softmax")
        return [poisoned(*shape, dtype=dtype, gap=0 if packed else 3, device=device) for dtype in dtypes]

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        key, scale, (weights, ids, *_), sources = self.key, self.scale, outputs, outputs[-1]
        k, score, renormalize, groups, kept = key.k, key.score, key.renormalize, key.num_groups, key.topk_groups
        bias: Any = inputs.get("bias")
        calls: dict[str, Call] = {
            "topk_sigmoid": lambda x: aiter_lite.topk_sigmoid(weights, ids, x),
            "topk_softmax": lambda x: aiter_lite.topk_softmax(weights, ids, sources, x, renormalize),
            "topk_gating": lambda x: aiter_lite.topk_gating(weights, ids, x, bias, renormalize, scale),
            "grouped_topk": lambda x: aiter_lite.grouped_topk(x, weights, ids, groups, kept, renormalize, True, scale),
            "biased_grouped_topk": lambda x: aiter_lite.biased_grouped_topk(
                x, bias, weights, ids, groups, kept, renormalize, scale
            ),
            "moe_fused_gate": lambda x: sglang.moe_fused_gate(
                x, bias, k, score, 0, renormalize, scale, True, 0.0, groups, kept
            ),
            "sglang.topk_softmax": lambda x: sglang.topk_softmax(weights, ids, x, renormalize, 0.0, bias),
        }
        return calls.get(self.op) or functools.partial(
            aiter_lite.route, k=k, out=(weights, ids), **self.keywords(inputs)
        )

    def run(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        if self.key.placed:
            inputs["load"].zero_()
        results: Any = self.bind(inputs, outputs)(next(iter(inputs.values())))
        if self.op == "moe_fused_gate":
            outputs[0][:], outputs[1][:] = results

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        options, logits, (weights, ids, *_) = self.keywords(inputs), inputs["logits"], outputs
        if self.op == "topk_softmax":
            expected = torch.arange(ids.numel(), device=ids.device).view(self.key.k, -1).T
            require_equal("token_expert_indices", outputs[2], expected)
        if placement := options.pop("placement", None):
            ids = _unplaced(ids, self.key, placement)
        if self.key.bias_on_logits:
            logits = logits + options.pop("bias")
        if self.key.counted:
            padding = options.pop("is_padding") | (torch.arange(self.tokens) >= options.pop("num_valid"))
            for got, wanted in ((ids, -1), (weights, 0)):
                require((got == wanted) | ~padding[:, None], "padding differs", got, got.new_full(got.shape, wanted))
            logits, weights, ids = (values[~padding] for values in (logits, weights, ids))
        reference.check(logits, weights, ids, **options)

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        """Of `route`, and of its reference."""
        options = {name: getattr(self.key, name) for name in ("score", "renormalize", "num_groups", "topk_groups")}
        options |= {
            "scale": self.scale,
            "softcap": SOFTCAP * self.key.capped,
            "num_shared_experts": self.key.num_shared,
        }
        if self.key.weighted:
            options["shared_weight"] = SHARED_WEIGHT
        if self.key.placed:
            options["placement"] = Placement(inputs["replicas"], inputs["counts"], len(inputs["load"]), inputs["load"])
        return options | {
            n: inputs[n] for n in ("bias", "hash_table", "token_ids", "is_padding", "num_valid") if n in inputs
        }

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        """With a placement, the others only route."""
        calls = {"torch": rivals.unfused_torch(self.key, self.scale, inputs)}
        if self.key.placed:
            calls["unplaced"] = self.replace(key=self.key.replace(placed=False)).bind(inputs, outputs)
        return calls

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return rivals.peers(self.key, self.scale, inputs, outputs)

    def bytes_moved(self, inputs: Tensors, outputs: list[Tensor]) -> int:
        if not self.key.hashed:
            return super().bytes_moved(inputs, outputs)
        read = self.tokens * (4 + self.key.k * (4 + self.key.dtype.itemsize))  # the table names the few logits to read
        return read + super().bytes_moved({}, outputs)

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[RouteKey]:
        return [*KEYS[op], *(_rest_of_the_table(target) if op == "route" else ())]

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        first = cls(op, key, HARD_TOKENS, hard=True, scale=1.0 if op.endswith(("softmax", "sigmoid")) else SCALE)
        return [first, first.replace(layout="strided"), first.replace(layout="unaligned"), first.replace(tokens=1)]

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        if "model" in flags:
            return [grid_of(model) | {"placement": [False], "num_tokens": TOKENS} for model in flags["model"]]
        grid: Grid = {"dtype": [BF16], "num_experts": [128], "topk": lambda chosen: min(8, chosen["num_experts"])}
        if op in MODELS:
            grid = _grid_like(models.table()[MODELS[op]], op)
        grid |= {"renormalize": [True], "num_tokens": TOKENS, "logits": None}
        if op == "route":
            grid |= {"model": None, "placement": [False]}
        if "logits" in flags:
            layers = _real_layers(flags["logits"][0])
            _, tokens, experts = layers.shape
            return [grid | {"logits": layers, "dtype": [layers.dtype], "num_experts": experts, "num_tokens": [tokens]}]
        if op not in STANDARD_SHAPES or flags.keys() & SHAPE_FLAGS:
            return [grid]
        return [grid | {"dtype": [dtype], "num_experts": [e], "topk": [k]} for dtype, e, k in STANDARD_SHAPES[op]]

    @classmethod
    def implied(cls, flags: Flags) -> list[str]:
        if flags.keys() & {"model", "logits"}:
            return ["route" if "model" in flags else "topk_softmax"]
        return ["topk_softmax", "topk_sigmoid"] if flags.keys() & SHAPE_FLAGS else list(STANDARD_SHAPES)

    def fitted(self) -> Self:
        """aiter's topk_sigmoid cannot renormalise."""
        return self.replace(key=self.key.replace(renormalize=False)) if self.op == "topk_sigmoid" else self

    def check_limits(self) -> None:
        if self.key.hashed:
            arguments.integer("--topk", self.key.k, 1, MAX_LOGITS // TABLE_ROWS, f" for {self.op}")
        super().check_limits()

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "tokens", MAX_LOGITS // self.key.num_experts

    @property
    def is_plain(self) -> bool:
        return not (self.model or self.op in MODELS)

    def built_for(self) -> dict[str, object]:
        key, options = self.key, super().built_for()
        plain = {name: options[name] for name in ("op", "dtype", "num_experts", "topk", "renormalize")}
        steps = {
            "score": key.score,
            "bias": bool(key.bias),
            "num_groups": key.num_groups,
            "topk_groups": key.topk_groups,
        }
        plain |= {"placement": True} if key.placed else {}
        return plain if self.is_plain else {**({"model": self.model} if self.model else {}), **plain, **steps}

    def called_with(self) -> dict[str, object]:
        return ({} if self.is_plain else {"scale": self.scale}) | super().called_with()


def grid_of(model: models.Model) -> Grid:
    """It settles every option of the router."""
    key = key_of(model)
    options = {name: getattr(key, field.name) for name, field in key.option_fields().items()}
    return options | {"model": model.name, "scale": model.scale}


def _grid_like(model: models.Model, op: str) -> Grid:
    def usual_k(chosen: dict[str, Any]) -> int:
        eligible = chosen["num_experts"] // chosen.get("num_groups", 1) * chosen.get("topk_groups", 1)
        return min(model.k, int(eligible) or 1)

    grid: Grid = {"dtype": [model.dtype], "num_experts": [model.num_experts], "scale": model.scale}
    if model.num_groups > 1:
        grid |= {"num_groups": [model.num_groups], "topk_groups": lambda chosen: max(1, chosen["num_groups"] // 2)}
    return grid | {"topk": usual_k, "bias": None if op in ("grouped_topk", "hash_routing") else FP32}


def placement_tables(experts: int, device: torch.device) -> Tensors:
    """In int64, as vLLM has them. One expert in eight has a second replica, and the first has a third."""
    owners = torch.cat([torch.arange(experts), torch.arange(0, experts, 8), torch.tensor([0])])
    owners, physical = owners[randn(len(owners), seed=3).argsort()].sort(stable=True)
    slots = torch.arange(len(owners)) - torch.searchsorted(owners, owners)
    replicas = torch.full((experts, 3), -1).index_put_((owners, slots), physical)
    tables = {"replicas": replicas, "counts": owners.bincount(), "load": torch.zeros(len(owners), dtype=torch.int32)}
    return {name: table.to(device) for name, table in tables.items()}


def _unplaced(ids: Tensor, key: RouteKey, placement: Placement) -> Tensor:
    """The ids of the experts that the physical ones hold, once their choice and their load have been checked."""
    replicas, counts, physical, load, _ = placement
    owners = torch.arange(physical + key.num_shared + 1, device=ids.device) - physical + key.num_experts
    owners[replicas[replicas >= 0]], owners[-1] = (replicas >= 0).nonzero()[:, 0], -1
    require((ids >= -1) & (ids < len(owners) - 1), "ids are out of range", ids, ids)
    unplaced = owners[ids.long()]
    expected, expected_load = reference.placed(unplaced[:, : key.k], replicas, counts, physical)
    require_equal("replicas", ids[:, : key.k], expected)
    assert load is not None
    require_equal("loads", load, expected_load)
    return unplaced


def _real_layers(path: Any) -> Tensor:
    """[layers, tokens, E]. A layer's rows are cut or repeated to reach --num-tokens."""
    logits, name = read_logits(path, "router_logits"), f"the logits in {path}"
    count_experts(name, logits)
    if logits.ndim < 2 or not logits.numel():
        raise ValueError(f"{name} must have shape [..., tokens, experts], got {list(logits.shape)}")
    return logits.reshape(-1, *logits.shape[-2:])


def _rest_of_the_table(target: Target) -> Iterator[RouteKey]:
    """Each is a module to build, so the one that reaches the most new kernels is taken first."""
    # Of those that reach as many, one that fills its lanes, with a k and groups like a model's.
    keys = sorted(candidates(ROUTE, target), key=lambda key: (abs(key.k - 8), abs(key.num_experts - 1024)))
    reach = [(key, _kernels(key, target)) for key in keys]
    left = {kernel for _, kernels in reach for kernel in kernels}
    left.difference_update(*(_kernels(key, target) for own in KEYS.values() for key in own))
    while left:
        best, kernels = max(reach, key=lambda each: len(each[1] & left))
        left -= kernels
        yield best


def _kernels(key: RouteKey, target: Target) -> set[object]:
    """Its rows of the table, and their kernels, which have other code for keys of 16 bits."""
    short_keys = key.dtype != FP32 and key.bias is None and not key.capped
    return {kernel for row in key.variants(target) for kernel in (row.number, (row.symbol, short_keys))}


def candidates(operator: Operator, target: Target) -> Iterator[RouteKey]:
    """Routers on both sides of every condition in the operator's rows of the table."""
    rows = [row for row in capability.table(operator) if row.backend == target.backend]
    usual = {"groups": 1, "num_experts": 128, "k": 8}
    sizes = [edges((row.when.get(name) for row in rows), size, MAX_EXPERTS) for name, size in usual.items()]
    for (groups, width, k), kind in itertools.product(itertools.product(*sizes), KINDS):
        # The table sees the groups rounded up to a power of two.
        size, kept = width >> (groups - 1).bit_length(), (groups + 1) // 2
        if k <= size * kept:
            key = kind.replace(num_experts=size * groups, k=k, num_groups=groups, topk_groups=kept)
            yield from [key, key.replace(hashed=True)] if groups == 1 else [key]
