"""Shares the flags out among the MoE operators, and refuses those that would have no effect."""

import argparse

from aiter_lite.bench import align_case, fused_cases, model_cases, routing_cases, sum_case
from aiter_lite.bench.measure import Case

ROUTERS = [*routing_cases.OPERATORS, *model_cases.OPERATORS]
OPERATORS = [*ROUTERS, "moe_align", "moe_sum", *fused_cases.OPERATORS]
# The operators that each flag applies to. A model settles all but those of FUSED_FLAGS.
USERS = {
    "op": OPERATORS,
    "topk": OPERATORS,
    "num_experts": [*ROUTERS, "moe_align", *fused_cases.OPERATORS],
    "dtype": [*ROUTERS, "moe_sum", *fused_cases.OPERATORS],
    "renormalize": [*ROUTERS, *fused_cases.OPERATORS],
    "logits": ROUTERS,
    "num_groups": model_cases.GROUPED,
    "topk_groups": model_cases.GROUPED,
    "block_size": ["moe_align", "route_and_align"],
    "hidden_size": ["moe_sum", "gate"],
}
FUSED_FLAGS = ["--op", "--block-size", "--hidden-size"]


def choose(flags: argparse.Namespace) -> list[Case]:
    given = {_spelling(flags, name): users for name, users in USERS.items() if getattr(flags, name) is not None}
    operators = flags.op or list(routing_cases.OPERATORS)
    fused = [op for op in operators if op in fused_cases.OPERATORS]
    if flags.model:
        if settled := [flag for flag in given if fused != operators or flag not in FUSED_FLAGS]:
            raise ValueError(
                f"{', '.join(settled)} cannot go with --model, which takes only --num-tokens, "
                "and --op gate or route_and_align with their sizes"
            )
        if not fused:
            return [*model_cases.of_models(flags.model, flags.num_tokens or routing_cases.TOKENS)]
    for flag, users in given.items():
        if not set(users) & set(operators):
            raise ValueError(f"{flag} applies to --op {', '.join(users)}, not to {', '.join(operators)}")
    cases: list[Case] = []
    if set(operators) & set(routing_cases.OPERATORS):
        cases += routing_cases.choose(flags)
    if specific := [op for op in operators if op in model_cases.OPERATORS]:
        cases += model_cases.choose(specific, flags)
    if "moe_align" in operators:
        cases += align_case.choose(flags)
    if "moe_sum" in operators:
        cases += sum_case.choose(flags)
    for op in fused:
        cases += fused_cases.choose(op, flags)
    return cases


def _spelling(flags: argparse.Namespace, name: str) -> str:
    return f"--{'no-' if getattr(flags, name) is False else ''}{name.replace('_', '-')}"
