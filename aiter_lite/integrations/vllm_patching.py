"""Puts an operator in the place of one of vLLM's, which stays behind it for the calls that ours refuses."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from aiter_lite.core import target
from aiter_lite.core.dispatch import NEVER_FALL_BACK

Operator = Callable[..., Any]

logger = logging.getLogger("vllm.plugins.aiter_lite")  # vLLM sets up only the loggers under its own


def patch(replacements: Mapping[str, Operator], module: ModuleType) -> None:
    """Replaces each function, or `Class.method`, of the module that has its replacement's signature."""
    for path, ours in replacements.items():
        label = f"{module.__name__}.{path}"
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        theirs = getattr(owner, name, None)
        found, expected = _signature(theirs), _signature(ours)
        if theirs is None or found != expected:
            logger.warning("aiter_lite leaves %s in place: it expects %s, and found %s", label, expected, found)
            continue
        operator = _with_fallback(label, ours, theirs)
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(operator) if is_static else operator)
        if owner is module:
            _rebind(name, theirs, operator)


def _signature(function: Any) -> str:
    """The parameters' names, kinds and defaults."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "no Python function"
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _rebind(name: str, theirs: Operator, operator: Operator) -> None:
    """Reaches the modules that have already imported the function by name."""
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is theirs:
            setattr(module, name, operator)


def _refuse_other_devices(given: Iterable[object]) -> None:
    """Ours would run in plain torch there, where vLLM's backend has operators of its own."""
    for each in given:
        if isinstance(each, torch.Tensor):
            if not each.is_cuda and each.device.type not in NEVER_FALL_BACK:
                raise ValueError(f"it has no kernels for {each.device.type} devices")
            return


def _with_fallback(label: str, ours: Operator, theirs: Operator) -> Operator:
    """Ours refuses a call before it writes anything, or declines it without a warning by returning NotImplemented.

    A BuildError is not caught: it may strike one rank alone, which would then pick other tokens than the rest.
    """
    served = warned = False
    is_supported = torch.compiler.assume_constant_result(target.is_supported)

    # Without their __dict__, where torch.compile notes a function for Dynamo to trace in place of this one.
    @functools.wraps(theirs, updated=())
    def operator(*args: Any, **kwargs: Any) -> Any:
        nonlocal served, warned
        tracing = torch.compiler.is_dynamo_compiling()
        if tracing:  # ours would refuse the device only when the graph runs
            tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
            if not is_supported(tensors[0].device):
                return theirs(*args, **kwargs)
        try:
            _refuse_other_devices((*args, *kwargs.values()))
            if (result := ours(*args, **kwargs)) is not NotImplemented:
                if not tracing and not served:  # logging would break the graph
                    served = True
                    logger.info("aiter_lite serves %s", label)
                return result
        except (AttributeError, TypeError, ValueError) as refusal:  # the first is from a sampler with other fields
            if not tracing and not warned:
                warned = True
                logger.warning("aiter_lite passes calls like this one on to %s: %s", label, str(refusal))
        return theirs(*args, **kwargs)

    return operator
