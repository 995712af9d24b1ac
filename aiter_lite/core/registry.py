"""The operators of this package and of others, by their names for `--op`."""

import dataclasses
import functools
import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from aiter_lite.core import arguments, names

if TYPE_CHECKING:
    from aiter_lite.core.key import Key
    from aiter_lite.core.models import Model
    from aiter_lite.core.operator import Alias, Operator

ENTRY_POINTS = "aiter_lite.operators"
# The commands' own flags, and a manifest's own keys.
RESERVED = {"op", "arch", "format", "model", "config", "manifest", "cache", "jobs", "check", "source", "json", "help"}
RESERVED |= {"device", "output", "num_tokens", "logits", "quick", "chart", "from"}

_declared: dict[str, tuple["Operator", "Alias"]] = {}


def add(operator: "Operator") -> None:
    """Refuses a declaration that would otherwise fail far from its cause."""
    if taken := [alias.name for alias in operator.aliases if alias.name in _declared]:
        raise ValueError(f"there is already an operator named {taken[0]}")
    if "operator" in vars(operator.key):
        raise ValueError(f"{operator.name} needs a Key of its own, but {operator.key.operator.name} has that class")
    if bool(operator.portable) == bool(operator.compose):
        raise ValueError(f"{operator.name} needs a `portable` form, or else `compose`")
    kinds = {name: field.kind for each in operators(False) for name, field in each.key.option_fields().items()}
    for name, field in operator.key.fields().items():
        place, option = f"{name} in the key of {operator.name}", field.option
        if field.kind is None:
            raise ValueError(f"{place} must be a bool, an int, a float, a str or a torch.dtype")
        if not option and field.default is dataclasses.MISSING:
            raise ValueError(f"{place} needs an Option, or a manifest could not hold it")
        if option and field.kind is str and not option.choices:
            raise ValueError(f"{place} needs `choices`, since its text goes into C++")
        if option and ((flag := option.name or name) in RESERVED or kinds.get(flag, field.kind) is not field.kind):
            raise ValueError(f"{place} needs another name, since {names.flag(flag)} already means something else")
    _declared.update({alias.name: (operator, alias) for alias in operator.aliases})


def aliases(installed: bool = True) -> dict[str, tuple["Operator", "Alias"]]:
    """With `installed`, also those of packages that nothing has imported yet."""
    if installed:
        _import_packages()
    return _declared


def operators(installed: bool = True) -> list["Operator"]:
    return list(dict.fromkeys(operator for operator, _ in aliases(installed).values()))


def for_model(model: "Model") -> list["Key"]:
    """What engines call to serve it. Some of them are one module."""
    return [key for operator in operators() for key in operator.for_model(model)]


def needs(op: str) -> list[str]:
    operator, alias = aliases()[op]
    required = [name for name, field in operator.key.option_fields().items() if field.default is dataclasses.MISSING]
    return [name for name in (*required, *alias.needs) if name not in alias.defaults]


def takes(op: str) -> list[str]:
    operator, alias = aliases()[op]
    return [name for name in operator.key.option_fields() if alias.takes is None or name in (*needs(op), *alias.takes)]


def parse(options: Mapping[str, Any], spell: Callable[[str], str] = '"{}"'.format) -> "Key":
    """The key of a manifest's line or of flags. Its ValueError or TypeError names an option as `spell` has it."""
    if options.get("op") is None:
        raise ValueError(f"it has no {spell('op')}")
    op = arguments.one_of(spell("op"), names.word(options["op"]), aliases())
    given = {name: value for name, value in options.items() if name != "op"}
    if missing := [spell(name) for name in needs(op) if name not in given]:
        raise ValueError(f"{op} needs {' and '.join(missing)}")
    if unknown := [spell(name) for name in given if name not in takes(op)]:
        raise ValueError(f"{op} does not take {' or '.join(unknown)}")
    fields = aliases()[op][0].key.option_fields()
    return key_of(op, {name: fields[name].parse(spell(name), value) for name, value in given.items()}, spell)


def key_of(op: str, values: Mapping[str, Any], spell: Callable[[str], str]) -> "Key":
    """`parse`, for values that are in their own types."""
    operator, alias = aliases(installed=False)[op]
    return operator.key.parse({**alias.defaults, **values}, operator.key.spelt(spell))


@functools.cache
def _import_packages() -> None:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        before = dict(_declared)
        try:
            entry_point.load()
            for operator in {operator for name, (operator, _) in _declared.items() if name not in before}:
                operator.verify()
        except Exception as error:  # one broken package should not take every command along
            logging.getLogger("aiter_lite").warning("Cannot load the operators of %s: %r", entry_point.value, error)
            for name in _declared.keys() - before.keys():
                del _declared[name]
