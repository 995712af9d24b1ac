"""What an entry of a tuned table is for: its arch and its query, in one spelling however they were typed."""

from typing import Any

from aiter_lite import names
from aiter_lite.native import MOST_EXPERTS
from aiter_lite.target import target_named

_DEFAULTS = {"num_experts": 1, "k": 1, "groups": 1, "hashed": False}  # of a capability.Query
# For each list of the capability table: the fields that its queries have, and its words that stand for a dtype.
_MODULES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "route": (tuple(_DEFAULTS), ("computed",)),
    "gate": (tuple(_DEFAULTS), ("mixed",)),
    "route_and_align": (tuple(_DEFAULTS), ("computed",)),
    "moe_align": (("num_experts",), ()),
    "moe_sum": ((), ()),
    "module_sample": ((), ()),
}

Subject = tuple[str, dict[str, Any]]


def plain(query: dict[str, Any]) -> dict[str, Any]:
    """Defaults are left out, so that a new field outdates no file."""
    # All sizes in one of these ranges share a module, which lets a model's prebuild serve a rank with fewer.
    if query["module"] == "moe_align":
        query = query | {"num_experts": 256 if query.get("num_experts", 1) <= 256 else MOST_EXPERTS}
    return {name: value for name, value in query.items() if (name, value) not in _DEFAULTS.items()}


def subject(arch: str, query: dict[str, Any]) -> Subject:
    """Raises ValueError, with the field to blame, where no call could ask for it."""
    target = target_named(arch)
    if target.backend == "cpu":
        raise ValueError(f"only GPUs are tuned, and {arch!r} is a CPU")
    module = names.word(query.get("module"))
    if module not in _MODULES:
        raise ValueError(f'"module" must be one of {", ".join(_MODULES)}, got {query.get("module")!r}')
    fields, words = _MODULES[module]
    given = {name: value for name, value in plain(query | {"module": ""}).items() if name not in ("module", "dtype")}
    if unknown := [name for name in given if name not in fields]:
        raise ValueError(f'a query of {module} has no "{unknown[0]}", only {", ".join(["module", "dtype", *fields])}')
    values = {name: _value(name, value) for name, value in given.items()}
    _check_fit(module, **_DEFAULTS | values)
    if module != "moe_align":
        dtype = names.dtype_word('"dtype"', query.get("dtype"), words)
    elif (dtype := names.word(query.get("dtype"))) != "none":
        raise ValueError(f'"dtype" must be "none" for moe_align, got {query["dtype"]!r}')
    return target.arch, plain({"module": module, "dtype": dtype, **values})


def _value(name: str, value: Any) -> int:
    if name == "hashed":
        return names.switch('"hashed"', value)
    # A fused operator's sizes count shared experts too, and groups round a router's up.
    if not (isinstance(value, (int, float)) and 1 <= value <= 3 * MOST_EXPERTS and value == int(value)):
        raise ValueError(f'"{name}" must be a count of experts or groups, got {value!r}')
    return int(value)


def _check_fit(module: str, num_experts: int, k: int, groups: int, hashed: int) -> None:
    if max(k, groups) > num_experts:
        raise ValueError(f'"k" and "groups" must be at most "num_experts", which is {num_experts}')
    if hashed and groups > 1:
        raise ValueError('a hashed router has no "groups"')
    if module == "route" and num_experts % (rounded := 1 << (groups - 1).bit_length()):
        raise ValueError(f'"num_experts" must be {rounded} times the size of a group, as if there were so many groups')
