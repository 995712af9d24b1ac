"""The keys, arguments and declarations of `gate` and `route_and_align`. Hidden and block sizes are run-time values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from aiter_lite import jit
from aiter_lite.core import arguments, capability
from aiter_lite.core.args import Args, Out
from aiter_lite.core.capability import Row
from aiter_lite.core.choices import Tunables
from aiter_lite.core.fields import Names, Option
from aiter_lite.core.key import Key
from aiter_lite.core.models import Model
from aiter_lite.core.names import SHORT_NAMES
from aiter_lite.core.operator import Alias, Operator, Values
from aiter_lite.core.target import Target
from aiter_lite.ops.experts.declaration import Aligned, AlignKey, count_blocks
from aiter_lite.ops.fused import steps
from aiter_lite.ops.routing.declaration import RouteArgs, Routed, RouteKey, RouterQuery, guard, key_of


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

    def spec(self, target: Target, rows: list[Row] | None = None) -> jit.Spec:
        """It picks as the router does for one row, and leaves other layouts to its steps."""
        spec, picker = Key.spec(self, target, rows), capability.listed(self.router, target)[0].kernel
        return replace(
            spec, constants={**spec.constants, "picker": picker, "kernel_name": self.operator.name + "_{symbol}"}
        )


class GateKey(FusedKey):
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

    def steps(self) -> list[Key]:
        return [self.router]


class RouteAndAlignKey(FusedKey):
    def steps(self) -> list[Key]:
        return [self.router, AlignKey(self.num_experts + self.num_shared)]


class _Hidden(Args):
    hidden: Tensor


class GateArgs(Routed, _Hidden):  # the last base's fields come first
    weight: Tensor
    linear_bias: Tensor | None
    logits: Out | None
    scratch: Tensor | None  # for partial sums. `steps.gate` makes it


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
    args, key = GateArgs.of_call(values), GateKey(*signature)
    columns, logits = check_projection(args.hidden, args.weight, args.linear_bias), args.logits
    shape = (*args.hidden.shape[:-1], columns)
    if logits is not None and not (logits.shape == shape and logits.dtype == key.dtype and logits.is_contiguous()):
        raise ValueError(f"the logits must be contiguous, with shape {list(shape)} and dtype {key.dtype}")
    routed = guard(names, signature[:-2], values, key.dtype, columns - key.num_shared)
    return *routed, args.hidden.dtype, args.weight.dtype


def _guard_align(names: Names, signature: Values, values: Values) -> Values:
    args = RouteAndAlignArgs.of_call(values)
    count_blocks(args.ids, args.num_experts, args.block_size, "the ids")
    if arguments.columns("logits", args.logits) != args.num_experts:
        raise ValueError(f"logits must have shape [..., {args.num_experts}], got {list(args.logits.shape)}")
    return guard(names, signature, values)


def _gates_of(model: Model) -> list[GateKey]:
    """Only for the model's own router, since these modules are large."""
    if not model.num_experts:
        return []
    own, usual = key_of(model).replace(dtype=torch.float32), model.activations
    # What transformers calls once a whole model is cast. Its routers with a bias keep float32 logits.
    cast = own.replace(bias=usual) if model.bias else own.replace(dtype=usual)
    return [*(GateKey.around(own, usual, weight) for weight in model.dtypes), GateKey.around(cast, usual, usual)]


def _aligners_of(model: Model) -> list[RouteAndAlignKey]:
    return [RouteAndAlignKey.around(key_of(model).replace(dtype=dtype)) for dtype in model.dtypes if model.num_experts]


_TUNABLES = Tunables([1, 2, 4, 8, 12, 16, 24, 32, 48], representative=lambda keys: keys[0].replace(counted=False))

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
    for_model=_aligners_of,
    tunables=_TUNABLES,
    aliases=[Alias("route_and_align", None, {"dialect": "route"})],
)
