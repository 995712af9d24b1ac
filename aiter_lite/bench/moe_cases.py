"""Shares the flags out among the MoE operators, and refuses those that would have no effect."""

import argparse

from aiter_lite.bench import align_case, gate_cases, routing_cases, sum_case
from aiter_lite.bench.measure import Case

ROUTERS = [*routing_cases.OPERATORS, *gate_cases.OPERATORS]
OPERATORS = [*ROUTERS, "moe_align", "moe_sum"]
# The operators that each flag applies to. A model settles all of these.
USERS = {
    "op": OPERATORS,
    "topk": OPERATORS,
    "num_experts": [*ROUTERS, "moe_align"],
    "dtype": [*ROUTERS, "moe_sum"],
    "renormalize": ROUTERS,
    "logits": ROUTERS,
    "num_groups": gate_cases.GROUPED,
    "topk_groups": gate_cases.GROUPED,
    "block_size": ["moe_align"],
    "hidden_size": ["moe_sum"],
}


def choose(flags: argparse.Namespace) -> list[Case]:
    given = {_spelling(flags, name): users for name, users in USERS.items() if getattr(flags, name) is not None}
    if flags.model:
        if given:
            raise ValueError(f"{', '.join(given)} cannot go with --model, which settles all but --num-tokens")
        return [*gate_cases.of_models(flags)]
    operators = flags.op or list(routing_cases.OPERATORS)
    for flag, users in given.items():
        if not set(users) & set(operators):
            raise ValueError(f"{flag} applies to --op {', '.join(users)}, not to {', '.join(operators)}")
    cases: list[Case] = []
    if set(operators) & set(routing_cases.OPERATORS):
        cases += routing_cases.choose(flags)
    if gates := [op for op in operators if op in gate_cases.OPERATORS]:
        cases += gate_cases.choose(gates, flags)
    if "moe_align" in operators:
        cases += align_case.choose(flags)
    if "moe_sum" in operators:
        cases += sum_case.choose(flags)
    return cases


def _spelling(flags: argparse.Namespace, name: str) -> str:
    return f"--{'no-' if getattr(flags, name) is False else ''}{name.replace('_', '-')}"
