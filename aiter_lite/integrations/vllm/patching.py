"""Installs a hook by replacing an attribute. vLLM can swap whole layers, but has no hook for any of these steps."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from aiter_lite.integrations.engine import hooks, sources
from aiter_lite.integrations.engine.hooks import Function, Hook
from aiter_lite.integrations.vllm import imports


def install(hook: Hook) -> None:
    if sources.file_of(hook.module):
        imports.when_imported(hook.module, functools.partial(_patch, hook))
    else:
        hooks.bind(hook, None)  # which warns


def _patch(hook: Hook, module: ModuleType) -> None:
    class_name, _, name = hook.path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    theirs: Any = getattr(owner, name, None)
    if not (call := hooks.bind(hook, theirs)):
        return

    # Without their __dict__, where torch.compile notes a function for Dynamo to trace in place of this one.
    @functools.wraps(theirs, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return call(theirs, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)
    if owner is module:
        _rebind(name, theirs, patched)


def _rebind(name: str, theirs: Function, patched: Function) -> None:
    """Reaches the modules that have already imported the function by name."""
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is theirs:
            setattr(module, name, patched)
