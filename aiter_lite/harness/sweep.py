"""The cases that flags ask for: hard ones for `check`, and every combination of some values for `bench`."""

from collections.abc import Iterator, Sequence
from typing import Any

from aiter_lite.core import capability, names, registry
from aiter_lite.core.target import Target
from aiter_lite.harness.case import Case, Flags, Grid

SOURCES = ("model", "logits")  # flags that settle others


def case_type(op: str) -> type[Case]:
    return registry.aliases()[op][0].case


def hard_cases(op: str, target: Target) -> Iterator[Case]:
    for key in dict.fromkeys(case_type(op).keys(op, target)):
        first, *_ = cases = case_type(op).hard_cases(op, key)
        yield from cases
        sizes = [row.most_rows + more for row in capability.rows(key, target) if row.most_rows for more in (0, 1)]
        yield from (case for size in dict.fromkeys(sizes) for case in first.resized(size) if case not in cases)


def options_of(op: str, flags: Flags) -> set[str]:
    """The flags that have an effect on it, beside those."""
    grids = case_type(op).grids(op, flags)
    return {name for grid in grids for name, value in grid.items() if name in SOURCES or _is_default(value)}


def timed_cases(ops: Sequence[str] | None, flags: Flags) -> list[Case]:
    """Passes over values that do not go together, and over a whole operator if one that runs takes all its flags."""
    if not ops and not flags:
        shown = [(op, case_type(op).SHOWCASE.get(op)) for op in registry.aliases()]
        return [case for op, own in shown if own for case in timed_cases([op], own)]
    ops = ops or _implied(flags)
    _refuse_unused(ops, flags)
    cases: list[Case] = []
    misfits: dict[str, Exception] = {}
    for op in ops:
        for options in (each for grid in case_type(op).grids(op, flags) for each in _combinations(grid, flags, {})):
            try:
                cases.append(_case(op, options))
            except ValueError as error:
                misfits.setdefault(op, error)
    served = [options_of(op, {}) for op in {case.op for case in cases}]
    for op, misfit in misfits.items():
        if not any(options_of(op, {}) <= options for options in served):
            raise misfit
    for case in cases:
        case.check_limits()
    return list({repr(case.built_for() | case.called_with()): case for case in cases}.values())


def _implied(flags: Flags) -> list[str]:
    """The first set that has a use for most of the flags."""
    sets = [operator.case.implied(flags) for operator in registry.operators()]
    return max(filter(None, sets), key=lambda ops: len(flags.keys() & _options_of_any(ops, {})))


def _options_of_any(ops: Sequence[str], flags: Flags) -> set[str]:
    return {name for op in ops for name in options_of(op, flags)}


def _refuse_unused(ops: Sequence[str], flags: Flags) -> None:
    def spelt(name: str) -> str:
        return names.flag(f"no_{name}" if flags[name] == [False] else name)

    for name in flags:
        others = [op for op in ops if name not in options_of(op, {})]
        if len(others) == len(ops) or (others and name == "model"):
            takers = [op for op in registry.aliases() if name in options_of(op, {})]
            raise ValueError(f"{spelt(name)} applies to --op {', '.join(takers)}, not to {', '.join(others)}")
    used = _options_of_any(ops, flags)
    if settled := [spelt(name) for name in flags if name not in used]:
        source = next(name for name in SOURCES if name in flags)
        raise ValueError(f"{', '.join(settled)} cannot go with {names.flag(source)}, which settles that")


def _is_default(value: object) -> bool:
    return isinstance(value, list) or callable(value)


def _combinations(grid: Grid, flags: Flags, chosen: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if len(chosen) == len(grid):
        yield chosen
        return
    name, entry = list(grid.items())[len(chosen)]
    values = flags.get(name, [entry(chosen)] if callable(entry) else entry) if _is_default(entry) else [entry]
    for value in values:
        yield from _combinations(grid, flags, chosen | {name: value})


def _case(op: str, options: dict[str, Any]) -> Case:
    kind = case_type(op)
    own = {name: value for name, value in options.items() if name in kind.fields() | kind.option_fields()}
    key = registry.key_of(op, {name: value for name, value in options.items() if name not in own}, names.flag)
    return kind.of({"op": op, "key": key, **own}).fitted()
