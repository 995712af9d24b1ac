"""From a shape to a module: the capability table's rows become a Spec, which the JIT builds."""

from dataclasses import replace
from typing import NamedTuple

import torch

from aiter_lite import capability, jit
from aiter_lite.target import Target

Rows = list[capability.Row]  # by ascending `most_rows`. A shape's `spec` takes the table's, unless it is given others

LARGEST_K_BUILT_TWICE = 24
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SHORT_NAMES = {dtype: short for short, dtype in DTYPES.items()}


class Arg(NamedTuple):
    """An argument of a module's entry point, for templates/common/args.j2."""

    name: str
    kind: str = "tensor"


def _args(text: str) -> list[Arg]:
    return [Arg(*word.split(":")) for word in text.split()]


_ROUTED = (
    "weights ids sources padding bias scale:float zero_padded_weights:bool num_valid hash_table token_ids "
    "softcap:float shared_weight:float"
)
_ALIGNED = "expert_map sorted_ids block_experts padded_total kept num_experts:int block_size:int any_length:bool"
ARGS = {
    "route": _args(f"logits {_ROUTED}"),
    "moe_align": _args(f"ids {_ALIGNED} weights"),
    "moe_sum": _args("input output ids expert_map num_experts:int"),
    "sample": _args(
        "logits values ids temperature:float_or_tensor top_k:int_or_tensor top_p:float_or_tensor "
        "min_p:float_or_tensor seed:int_or_tensor offset:int_or_tensor entropy:int_or_tensor variant:int"
    ),
    "gate": _args(f"hidden {_ROUTED} weight linear_bias logits scratch"),
    "route_and_align": _args(f"logits {_ROUTED} {_ALIGNED} given:bool"),
}


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.").lower()


class Routing(NamedTuple):
    """All that a module_topk or module_gate is specialised for. Everything else is a run-time value."""

    dtype: torch.dtype
    num_experts: int
    k: int
    score: str
    renormalize: bool = False
    bias: torch.dtype | None = None
    num_shared: int = 0
    num_groups: int = 1
    topk_groups: int = 1
    capped: bool = False
    hashed: bool = False
    counted: bool = False  # by num_valid
    # Whose conventions hold. Shared experts have logits and no ids for "aiter", both for "route", and only ids for
    # "sglang". That one also adds a softmax's bias to the logits, and ranks groups by their best two without a bias.
    dialect: str = "aiter"

    @property
    def module(self) -> str:
        plain = self.score in ("softmax", "sigmoid") and not (self.num_groups > 1 or self.capped or self.hashed)
        return "module_topk" if plain and not (self.shared_ids or self.bias_on_logits) else "module_gate"

    def without_idle_groups(self) -> "Routing":
        """Groups need no code if all are kept, or if a table makes the picks."""
        idle = self.hashed or self.topk_groups == self.num_groups
        return self._replace(num_groups=1, topk_groups=1) if idle else self

    def query(self) -> capability.Query:
        computed = self.bias is not None or self.capped or self.score == "identity"
        # Lanes are shared out among a power of two of groups.
        width = self.num_experts // self.num_groups << (self.num_groups - 1).bit_length()
        keys = "computed" if computed else dtype_name(self.dtype)
        return capability.Query("route", keys, width, self.k, self.num_groups, self.hashed)

    def variants(self, target: Target) -> Rows:
        return self.query().variants(target)

    @property
    def label(self) -> str:
        return f"{self.score}-{dtype_name(self.dtype)}-e{self.num_experts}-k{self.k}"

    def spec(self, target: Target, rows: Rows | None = None) -> jit.Spec:
        variants = self._with_any_layout(target, rows or self.variants(target))
        constants = self.constants() | {"variants": variants, "kernel_name": "topk_{symbol}", "args": ARGS["route"]}
        return jit.Spec(self.module, target, self.label, constants, self.options())

    def constants(self) -> dict[str, object]:
        """For templates/routing/op.j2."""
        return self._asdict() | {
            "dtype": dtype_name(self.dtype),
            "bias": dtype_name(self.bias),
            "shared_logits": 0 if self.dialect == "sglang" else self.num_shared,
            "shared_ids": self.shared_ids,
            "bias_on_logits": self.bias_on_logits,
            "groups_by_pair": self.groups_by_pair,
        }

    def options(self) -> dict[str, object]:
        """What shapes.parse turns back into this module. Manifests hold these names, and leave out these defaults."""
        operators = {"aiter": "topk_gating" if self.num_shared else "route", "sglang": "moe_fused_gate"}
        grouped = self.num_groups > 1
        optional = {
            "bias": self.bias and SHORT_NAMES[self.bias],
            "num_groups": grouped and self.num_groups,
            "topk_groups": grouped and self.topk_groups,
            "num_shared_experts": self.num_shared,
            "softcap": self.capped,
            "hash_table": self.hashed,
            "num_valid": self.counted,
        }
        return {
            "op": operators.get(self.dialect, "route"),
            "dtype": SHORT_NAMES[self.dtype],
            "num_experts": self.num_experts,
            "topk": self.k,
            "score": self.score,
            "renormalize": self.renormalize,
        } | {name: value for name, value in optional.items() if value}

    def _with_any_layout(self, target: Target, rows: Rows) -> Rows:
        """The table's rows, behind a copy of the first that takes any layout.

        A second kernel for packed rows saves some 0.04 us on Hopper. Elsewhere, or if large, one serves both.
        """
        first = rows[0]
        if not first.lanes:
            return [first, *rows]
        if self.k > LARGEST_K_BUILT_TWICE or target.arch != "sm_90":
            rows = [replace(row, any_layout=row.symbol == first.symbol) for row in rows]
        return [replace(first, any_layout=True), *rows]

    @property
    def shared_ids(self) -> int:
        return 0 if self.dialect == "aiter" else self.num_shared

    @property
    def bias_on_logits(self) -> bool:
        return self.dialect == "sglang" and self.score == "softmax" and self.bias is not None

    @property
    def groups_by_pair(self) -> bool:
        return 1 < self.num_groups < self.num_experts and (self.dialect == "sglang" or self.bias is not None)


class Aligning(NamedTuple):
    """All that a module_align is specialised for. Every size is a run-time value."""

    operator: str  # "moe_align" or "moe_sum"
    dtype: torch.dtype | None = None  # of the sum
    num_experts: int = 1  # only chooses among the table's rows

    def query(self) -> capability.Query:
        return capability.Query(self.operator, dtype_name(self.dtype), self.num_experts)

    def spec(self, target: Target, rows: Rows | None = None) -> jit.Spec:
        dtype, variants = dtype_name(self.dtype), rows or self.query().variants(target)
        constants = {"operator": self.operator, "dtype": dtype, "variants": variants, "kernel_name": "moe_{symbol}"}
        constants["args"] = ARGS[self.operator]
        label = f"{self.operator}-{dtype}".removesuffix("-none")
        return jit.Spec("module_align", target, label, constants, self.options())

    def options(self) -> dict[str, object]:
        if self.dtype is None:
            return {"op": self.operator, "num_experts": self.num_experts}
        return {"op": self.operator, "dtype": SHORT_NAMES[self.dtype]}


class Sampling(NamedTuple):
    """All that a module_sample is specialised for. The vocabulary's size and k are run-time values."""

    operator: str  # "topk", "sample" or "mask_logits"
    dtype: torch.dtype

    def query(self) -> capability.Query:
        return capability.Query("module_sample", dtype_name(self.dtype))

    def spec(self, target: Target, rows: Rows | None = None) -> jit.Spec:
        dtype, variants = dtype_name(self.dtype), rows or self.query().variants(target)
        kernel_name = f"vocab_{self.operator}"
        constants = {"operator": self.operator, "dtype": dtype, "variants": variants, "kernel_name": kernel_name}
        constants["args"] = ARGS["sample"]
        return jit.Spec("module_sample", target, f"{self.operator}-{dtype}", constants, self.options())

    def options(self) -> dict[str, object]:
        return {"op": self.operator, "dtype": SHORT_NAMES[self.dtype]}


class Fusing(NamedTuple):
    """All that a module_fused is specialised for. The hidden size and the block size are run-time values."""

    operator: str  # "gate" or "route_and_align"
    routing: Routing
    hidden: torch.dtype | None = None  # the dtypes that the gate multiplies
    weight: torch.dtype | None = None

    def query(self) -> capability.Query:
        router, shared = self.routing.query(), self.routing.num_shared
        dtype = "mixed" if self.hidden != self.weight else dtype_name(self.hidden) if self.hidden else router.dtype
        sizes = (router.num_experts + shared, router.k + shared)
        return capability.Query(self.operator, dtype, *sizes, router.groups, router.hashed)

    def variants(self, target: Target) -> Rows:
        """The rows of one launch, if there are any."""
        rows = self.query().variants(target)
        return [row for row in rows if row.kernel != "apart" and (row.cluster == 1 or target.has_clusters)]

    def most_rows(self, target: Target) -> int:
        """Above so many rows the operator takes its two `steps`."""
        return max((row.most_rows or 0 for row in self.variants(target)), default=0)

    def steps(self) -> list["Shape"]:
        if self.operator == "gate":
            return [self.routing]
        return [self.routing, Aligning("moe_align", None, self.routing.num_experts + self.routing.num_shared)]

    def spec(self, target: Target, rows: Rows | None = None) -> jit.Spec:
        variants = rows or self.variants(target)
        constants = self.routing.constants() | {
            "operator": self.operator,
            "picker": self.routing.query().listed(target)[0].kernel,
            "hidden": dtype_name(self.hidden),
            "weight": dtype_name(self.weight),
            "variants": variants,
            "kernel_name": self.operator + "_{symbol}",
            "args": ARGS[self.operator],
        }
        return jit.Spec("module_fused", target, f"{self.operator}-{self.routing.label}", constants, self.options())

    def options(self) -> dict[str, object]:
        options = self.routing.options() | {"op": self.operator}
        if self.hidden is None or self.weight is None:
            return options
        optional = {"weight_dtype": (self.weight, self.hidden), "logits_dtype": (self.routing.dtype, torch.float32)}
        given = {name: SHORT_NAMES[dtype] for name, (dtype, default) in optional.items() if dtype != default}
        return options | {"dtype": SHORT_NAMES[self.hidden]} | given


Shape = Routing | Aligning | Sampling | Fusing


def modules_of(shape: Shape, target: Target) -> list[Shape]:
    """Those that its first call loads."""
    if not isinstance(shape, Fusing):
        return [shape]
    return [*shape.steps(), shape] if shape.most_rows(target) else shape.steps()
