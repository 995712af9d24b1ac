"""The keys, arguments and declarations of the fused operators. Hidden and block sizes are run-time values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from aiter_lite import jit
from aiter_lite.core import arguments, capability
from aiter_lite.core.args import Args, Out
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.core.capability import Row
from aiter_lite.core.choices import Tunables
from aiter_lite.core.fields import Names, Option
from aiter_lite.core.key import Key
from aiter_lite.core.models import Model
from aiter_lite.core.names import SHORT_NAMES, dtype_name
from aiter_lite.core.operator import Alias, Operator, Values
from aiter_lite.core.target import Target
from aiter_lite.ops.experts.declaration import Aligned, AlignKey, count_blocks
from aiter_lite.ops.fused import steps
from aiter_lite.ops.routing.declaration import RouteArgs, Routed, RouteKey, RouterQuery, guard, key_of

TEAM_LANES = 32  # of the gate's router, which hold up to 1024 experts


class GateQuery(RouterQuery):
    dtype: Annotated[torch.dtype | str, Option(choices=("mixed",))]  # of both factors


class FusedKey(RouteKey):
    @classmethod
    def around(cls, router: RouteKey, *dtypes: torch.dtype) -> Self:
        fields: list[Any] = list(vars(router.replace(dialect="route")).values())
        return cls(*fields, *dtypes)

    @property
    def router(self) -> RouteKey:
        return RouteKey(**{name: getattr(self, name) for name in RouteKey.fields()})

    def options(self) -> dict[str, Any]:
        return self.router.options() | {"op": self.operator.name}

    def query(self) -> RouterQuery:
        own, shared = super().query(), self.num_shared
        return RouterQuery(own.dtype, own.num_experts + shared, own.k + shared, own.groups, own.hashed)

    @property
    def module(self) -> str:
        return "module_fused"

    @property
    def label(self) -> str:
        return f"{self.operator.name}-{super().label}"

    @property
    def aligner(self) -> AlignKey:
        """Any of its modules takes any number of experts, and a placement tends to add some."""
        return AlignKey(min(self.num_experts + self.num_shared + self.placed, MAX_EXPERTS))

    def spec(self, target: Target, rows: list[Row] | None = None) -> jit.Spec:
        rows = rows or self.variants(target)
        spec, (launches, picker) = Key.spec(self, target, rows), self.launches(target, rows)
        own = {"launches": launches, "picker": picker, "kernel_name": self.operator.name + "_{symbol}"}
        return replace(spec, constants={**spec.constants, **own})

    def launches(self, target: Target, rows: list[Row]) -> tuple[list[Row], str]:
        """The kernels that serve those rows of the table, and how they pick: as the router's first team does."""
        return rows, next((row.kernel for row in capability.listed(self.router, target) if row.lanes), "")


class ProjectingKey(FusedKey):
    dtype: Annotated[torch.dtype, Option("of gate's logits (default: fp32)", "logits_dtype")]
    hidden: Annotated[torch.dtype, Option(name="dtype")] = torch.bfloat16
    weight: Annotated[torch.dtype, Option("of gate's weight (default: --dtype)", "weight_dtype")] = torch.bfloat16

    @classmethod
    def parse(cls, options: Mapping[str, Any], names: Names) -> Self:
        return super().parse({"weight_dtype": options["dtype"], **options}, names)

    def options(self) -> dict[str, Any]:
        optional = {"weight_dtype": (self.weight, self.hidden), "logits_dtype": (self.dtype, torch.float32)}
        given = {name: SHORT_NAMES[dtype] for name, (dtype, default) in optional.items() if dtype != default}
        return super().options() | {"dtype": SHORT_NAMES[self.hidden]} | given

    def query(self) -> RouterQuery:
        return GateQuery.of(vars(super().query()) | {"dtype": self.hidden if self.hidden == self.weight else "mixed"})


class GateKey(ProjectingKey):
    def steps(self) -> list[Key]:
        return [self.router]

    def gemm(self, target: Target) -> Row:
        """The row of its first launch. The crossover is Python's, and so no part of a module."""
        return replace(capability.listed(self, target)[0], most_rows=None)

    def launches(self, target: Target, rows: list[Row]) -> tuple[list[Row], str]:
        gemm, first, wave = self.gemm(target), capability.listed(self.router, target)[0], target.wave_size
        if target.backend == "cpu":
            return [gemm], ""
        if first.kernel == "spread" and not self.shared_logits:
            return [gemm, replace(gemm, kernel="spread", threads=first.threads)], "spread"
        picker, threads = super().launches(target, rows)[1], min(-(-self.columns // wave) * wave, gemm.threads or wave)
        return [gemm, replace(gemm, kernel=picker, lanes=TEAM_LANES, threads=threads)], picker

    def spec(self, target: Target, rows: list[Row] | None = None) -> jit.Spec:
        """On a CPU all routers share it."""
        spec, dtypes = super().spec(target, rows), map(dtype_name, (self.hidden, self.weight, self.dtype))
        return replace(spec, label="-".join(["gate", *dtypes])) if target.backend == "cpu" else spec


class GateAndAlignKey(ProjectingKey):
    @property
    def gate(self) -> GateKey:
        return GateKey(**vars(self))

    def steps(self) -> list[Key]:
        return [self.gate, self.aligner]

    def variants(self, target: Target) -> list[Row]:
        """Past the gate's own crossover, the logits are torch's with a block size too."""
        return capability.cut(super().variants(target), self.gate.max_rows(target))

    def launches(self, target: Target, rows: list[Row]) -> tuple[list[Row], str]:
        return super().launches(target, [self.gate.gemm(target), *rows])


class RouteAndAlignKey(FusedKey):
    def steps(self) -> list[Key]:
        return [self.router, self.aligner]


class _Hidden(Args):
    hidden: Tensor


class _Projected(Routed, _Hidden):  # the last base's fields come first
    weight: Tensor
    linear_bias: Tensor | None
    logits: Out | None


class GateArgs(_Projected):
    scratch: Tensor | None  # for partial sums. `steps` makes it


class GateAndAlignArgs(Aligned, _Projected):
    given: bool
    scratch: Tensor | None


class RouteAndAlignArgs(Aligned, RouteArgs):
    given: bool  # whether the outputs are the caller's, and so need checks


def check_projection(hidden: Any, weight: Any, linear_bias: Any) -> int:
    """Returns the number of logits for a token."""
    depth = arguments.columns("hidden", arguments.float_tensor("hidden", hidden))
    shape = arguments.float_tensor("weight", weight).shape
    if len(shape) != 2 or shape[1] != depth:
        raise ValueError(f"weight must have shape [E, {depth}], as hidden has {depth} columns, got {list(shape)}")
    if linear_bias is not None and arguments.float_tensor("linear_bias", linear_bias).shape != shape[:1]:
        raise ValueError(
            f"linear_bias must have shape [{shape[0]}], a value for each row of weight, got {list(linear_bias.shape)}"
        )
    return shape[0]


def _guard_gate(names: Names, signature: Values, values: Values) -> Values:
    args, key = _Projected.of_call(values[: len(_Projected.declared())]), GateKey(*signature)
    columns, logits = check_projection(args.hidden, args.weight, args.linear_bias), args.logits
    shape = (*args.hidden.shape[:-1], columns)
    if logits is not None and not (logits.shape == shape and logits.dtype == key.dtype and logits.is_contiguous()):
        raise ValueError(f"the logits must be contiguous, with shape {list(shape)} and dtype {key.dtype}")
    routed = guard(names, signature[:-2], values, key.dtype, columns - key.shared_logits)
    return *routed, args.hidden.dtype, args.weight.dtype


def _guard_align(names: Names, signature: Values, values: Values) -> Values:
    args = RouteAndAlignArgs.of_call(values)
    _check_aligned(args, RouteKey(*signature), "logits", args.logits, -1)
    return guard(names, signature, values)


def _guard_gate_and_align(names: Names, signature: Values, values: Values) -> Values:
    args, guarded = GateAndAlignArgs.of_call(values), _guard_gate(names, signature, values)
    _check_aligned(args, GateKey(*signature), "weight", args.weight, 0)
    return guarded


def _check_aligned(
    args: RouteAndAlignArgs | GateAndAlignArgs, key: RouteKey, name: str, tensor: Tensor, dim: int
) -> None:
    """The lists were sized for the experts that the tensor had along that dimension, or for a placement's."""
    count_blocks(args.ids, args.num_experts, args.block_size, "the ids")
    arguments.columns(name, tensor)
    columns = key.columns if key.placed else args.num_experts - key.num_shared + key.shared_logits
    if tensor.shape[dim] != columns:
        shape = f"[..., {columns}]" if dim else f"[{columns}, H]"
        raise ValueError(f"{name} must have shape {shape}, got {list(tensor.shape)}")


def _gates_of(model: Model) -> list[GateKey]:
    """Only for the model's own router, since these modules are large."""
    if not model.num_experts:
        return []
    own, usual = key_of(model).replace(dtype=torch.float32), model.activations
    # What transformers calls once a whole model is cast. Its routers with a bias keep float32 logits.
    cast = own.replace(bias=usual) if model.bias else own.replace(dtype=usual)
    return [*(GateKey.around(*form) for form in _engine_gates(model)), GateKey.around(cast, usual, usual)]


def _engine_routers(model: Model) -> list[RouteKey]:
    """Those that the engines' plugins fuse: the model's own, and SGLang's with a slot for the shared expert."""
    if not model.num_experts:
        return []
    own = key_of(model)
    shared = own.replace(dtype=torch.float32, num_shared=1, weighted=True)
    return [own.replace(dtype=dtype) for dtype in model.dtypes] + [shared] * (model.bias and model.fused_shared == 1)


def _engine_gates(model: Model) -> list[tuple[RouteKey, torch.dtype, torch.dtype]]:
    """Each router, with the dtypes of its hidden states and weight."""
    usual = model.activations
    return [
        (router, usual, weight)
        for router in _engine_routers(model)
        for weight in dict.fromkeys([usual] if router.num_shared else [usual, router.dtype])
    ]


_TUNABLES = Tunables(
    [1, 2, 4, 8, 12, 16, 24, 32, 48], representative=lambda keys: keys[0].replace(counted=False, placed=False)
)

GATE = Operator(
    name="gate",
    family="fused",
    key=GateKey,
    query=GateQuery,
    args=GateArgs,
    guard=_guard_gate,
    compose=steps.gate,
    cases="aiter_lite.ops.fused.cases:GateCase",
    for_model=_gates_of,
    tunables=_TUNABLES._replace(timed_with={"hidden_size": 7168}),
    aliases=[Alias("gate", None, {"dialect": "route", "logits_dtype": torch.float32}, needs=("dtype",))],
)
ROUTE_AND_ALIGN = Operator(
    name="route_and_align",
    family="fused",
    key=RouteAndAlignKey,
    query=RouterQuery,
    args=RouteAndAlignArgs,
    guard=_guard_align,
    compose=steps.route_and_align,
    cases="aiter_lite.ops.fused.cases:RouteAndAlignCase",
    for_model=lambda model: map(RouteAndAlignKey.around, _engine_routers(model)),
    tunables=_TUNABLES,
    aliases=[Alias("route_and_align", None, {"dialect": "route"})],
)
GATE_AND_ALIGN = Operator(
    name="gate_and_align",  # `gate` with a block size
    family="fused",
    key=GateAndAlignKey,
    query=GateQuery,
    args=GateAndAlignArgs,
    guard=_guard_gate_and_align,
    compose=steps.gate_and_align,
    cases="aiter_lite.ops.fused.cases:GateAndAlignCase",
    for_model=lambda model: [GateAndAlignKey.around(*form) for form in _engine_gates(model)],
    tunables=GATE.tunables,
    aliases=[GATE.aliases[0]._replace(name="gate_and_align")],
)
