"""From options, as a manifest or the flags spell them, to the shape of a module. `Shape.options` is the way back."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from aiter_lite import names
from aiter_lite.dispatch import Aligning, Fusing, Routing, Sampling, Shape
from aiter_lite.ops import arguments, module_gate, module_topk
from aiter_lite.ops.module_gate import MOST_EXPERTS


class Operator(NamedTuple):
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()
    score: str = ""  # a router's default
    dialect: str = "aiter"

    @property
    def options(self) -> tuple[str, ...]:
        return ("op", *self.needs, *self.takes)


SIZES = ("dtype", "num_experts", "topk")
GATE_DTYPES = ("weight_dtype", "logits_dtype")
_GROUPS = ("num_groups", "topk_groups")
_PLAIN = ("renormalize", "bias", "num_shared_experts")
_GATE = (*_PLAIN, "score", *_GROUPS, "softcap", "num_valid")
OPERATORS = {
    "route": Operator(SIZES, (*_GATE, "hash_table"), "softmax", "route"),
    "topk_softmax": Operator(SIZES, _PLAIN, "softmax"),
    "topk_sigmoid": Operator(SIZES, ("renormalize", "bias"), "sigmoid"),
    "topk_gating": Operator(SIZES, (*_PLAIN, "score"), "sqrtsoftplus"),
    "grouped_topk": Operator((*SIZES, *_GROUPS), ("renormalize", "score"), "softmax"),
    "biased_grouped_topk": Operator((*SIZES, *_GROUPS), ("renormalize", "bias"), "sigmoid"),
    "moe_fused_gate": Operator(SIZES, _GATE, "sigmoid", "sglang"),
    "gate": Operator(SIZES, (*_GATE, "hash_table", *GATE_DTYPES), "softmax", "route"),
    "route_and_align": Operator(SIZES, (*_GATE, "hash_table"), "softmax", "route"),
    "moe_align": Operator(("num_experts",)),
    "moe_sum": Operator(("dtype",)),
    "topk": Operator(("dtype",)),
    "sample": Operator(("dtype",)),
    "top_k_sampling": Operator(("dtype",)),
    "mask_logits": Operator(("dtype",)),
}


def parse(options: Mapping[str, Any], spell: Callable[[str], str] = '"{}"'.format) -> Shape:
    """Raises ValueError or TypeError, which names an option as `spell` has it."""
    options = {name: _value(name, value, spell) for name, value in options.items()}
    if (op := options.get("op")) is None:
        raise ValueError(f"it has no {spell('op')}")
    arguments.one_of(spell("op"), op, OPERATORS)
    operator = OPERATORS[op]
    if missing := [spell(name) for name in operator.needs if name not in options]:
        raise ValueError(f"{op} needs {' and '.join(missing)}")
    if unknown := [spell(name) for name in options if name not in operator.options]:
        raise ValueError(f"{op} does not take {' or '.join(unknown)}")
    if op == "moe_align":
        return Aligning(op, None, arguments.integer(spell("num_experts"), options["num_experts"], 1, MOST_EXPERTS))
    if op == "moe_sum":
        return Aligning(op, options["dtype"])
    if not operator.score:
        return Sampling("sample" if op == "top_k_sampling" else op, options["dtype"])
    routing = _routing({"bias": torch.float32, **options} if op == "biased_grouped_topk" else options, operator, spell)
    if op == "gate":
        weight, logits = options.get("weight_dtype", options["dtype"]), options.get("logits_dtype", torch.float32)
        return Fusing(op, routing._replace(dtype=logits), routing.dtype, weight)
    return Fusing(op, routing) if op == "route_and_align" else routing


def _value(name: str, value: object, spell: Callable[[str], str]) -> object:
    """Whichever way it is spelt."""
    if name in ("dtype", "bias", *GATE_DTYPES):
        return names.dtype(spell(name), value)
    if name in ("renormalize", "softcap", "hash_table", "num_valid"):
        return names.switch(spell(name), value)
    return names.word(value) if isinstance(value, str) else value


def _routing(options: Mapping[str, Any], operator: Operator, spell: Callable[[str], str]) -> Routing:
    def flag(name: str) -> bool:
        return bool(options.get(name))

    num_experts = arguments.integer(spell("num_experts"), options["num_experts"], 1, MOST_EXPERTS)
    k = module_topk.check_k(spell("topk"), options["topk"], num_experts)
    score = options.get("score", operator.score)
    arguments.one_of(spell("score"), score, module_topk.SCORES)
    spelt = {"k": spell("topk")} | {name: spell(name) for name in _GROUPS}
    if ("num_groups" in options) != ("topk_groups" in options):
        raise ValueError(f"{spelt['num_groups']} and {spelt['topk_groups']} go together")
    gate = module_gate.gate(spelt, operator.dialect, *(options.get(name, 1) for name in _GROUPS))
    module_gate.check_groups(spelt, gate, num_experts, 1 if flag("hash_table") else k)
    return Routing(
        options["dtype"],
        num_experts,
        k,
        score,
        renormalize=flag("renormalize"),
        bias=options.get("bias"),
        num_shared=arguments.integer(
            spell("num_shared_experts"), options.get("num_shared_experts", 0), 0, MOST_EXPERTS
        ),
        num_groups=gate.num_groups,
        topk_groups=gate.topk_groups,
        capped=flag("softcap") and (operator.dialect != "sglang" or score == "softmax"),  # as moe_fused_gate has it
        hashed=flag("hash_table"),
        counted=flag("num_valid"),
        dialect=operator.dialect,
    ).without_idle_groups()
