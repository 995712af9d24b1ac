"""Finds out which code a module runs, and whether that calls a router, since other libraries replace `forward`.

It reads the code. To run it could start a collective or need the weights, and would show one device's branch only.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType

from torch import nn


def functions_of(module: nn.Module) -> list[FunctionType]:
    """The module's `forward`, and each function that this wraps."""
    pending: list[object] = [module.forward]
    seen: dict[int, object] = {}
    while pending:
        if id(item := pending.pop()) not in seen:
            seen[id(item)] = item
            pending.extend(_inside(item, module))
    return [item for item in seen.values() if isinstance(item, FunctionType)]


def calls(holder: nn.Module, name: str) -> bool:
    """Whether the holder's `forward` calls its child of that name, and has no path that projects with its weight."""
    uses = {use for function in functions_of(holder) for use in _uses(function.__code__, name)}
    for base in type(holder).__mro__[1:]:
        if "super" in uses and "forward" in vars(base):
            uses = (uses - {"super"}) | _uses(inspect.unwrap(vars(base)["forward"]).__code__, name)
    is_container = type(holder).forward.__module__.startswith("torch.")  # torch's lists and wrappers bypass nothing
    return "weight" not in uses and ("call" in uses or is_container)


def is_hook(function: FunctionType) -> bool:
    """Whether it is accelerate's, which looks up the forward that it wraps at each call."""
    return "_old_forward" in function.__code__.co_names


def _inside(item: object, module: nn.Module) -> Iterator[object]:
    if isinstance(item, MethodType):
        yield item.__func__
    elif isinstance(item, functools.partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, FunctionType):
        if is_hook(item):
            yield vars(module).get("_old_forward")
        yield from (vars(item).get("__wrapped__"), *(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
        for cell in item.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # a variable that was never set
                continue


@functools.lru_cache(maxsize=256)
def _uses(code: CodeType, name: str) -> frozenset[str]:
    """Has "call" for `x.name(...)`, "weight" for the values of `x.name.weight`, and "super" for `super().forward`."""
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # no source, or a lambda in the middle of a statement
        return frozenset()
    uses, described = set(), set()
    for node in ast.walk(tree):  # parents first
        match node:
            case ast.Attribute(attr="dtype" | "device" | "shape"):
                described.add(node.value)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="forward"):
                uses.add("super")
            case ast.Call(func=ast.Attribute(attr=child)) if child == name:
                uses.add("call")
            case ast.Attribute(value=ast.Attribute(attr=child), attr="weight") if (
                child == name and node not in described
            ):
                uses.add("weight")
    return frozenset(uses)
