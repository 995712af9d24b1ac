"""Gives one module a method of its own, which every copy of the module has bound to itself.

A shallow copy or a replica of `nn.DataParallel` takes over the module's attributes as they are. Left so, it would
compute with the original's weights and options.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

Methods = dict[str, Callable[..., Any]]


def bind(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    _bind_all(module, {name: function, **_COPIERS})


def unbind(module: nn.Module) -> list[str]:
    """Undoes `bind` wherever nothing has replaced the method since, and returns the names that it removed."""
    names = list(_methods(module))
    for name in names:
        delattr(module, name)
    return names


def _methods(module: nn.Module) -> Methods:
    """Those that were bound here: another library's, such as accelerate's hook, are its own affair."""
    return {
        name: value.func
        for name, value in vars(module).items()
        if isinstance(value, partial) and str(getattr(value.func, "__module__", "")).startswith("aiter_lite.")
    }


def _bind_all(module: nn.Module, methods: Methods) -> nn.Module:
    # Unlike a closure or a bound method, a partial also follows its module through a class's own __deepcopy__.
    vars(module).update({name: partial(function, module) for name, function in methods.items()})
    return module


def _replicate(module: Any) -> nn.Module:
    return _bind_all(type(module)._replicate_for_data_parallel(module), _methods(module))


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    methods = _methods(module)
    state = {name: value for name, value in type(module).__getstate__(module).items() if name not in methods}
    return _new, (type(module), methods), state


def _new(kind: type[nn.Module], methods: Methods) -> nn.Module:
    return _bind_all(kind.__new__(kind), methods)


_COPIERS: Methods = {"_replicate_for_data_parallel": _replicate, "__reduce_ex__": _reduce}
