"""Checks of Python arguments, and the wording of the errors that native code raises about tensors."""

import numbers
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, strided
from torch.compiler import is_dynamo_compiling

from aiter_lite.native import FLOAT_DTYPES as FLOAT_DTYPES
from aiter_lite.native import INDEX_DTYPES as INDEX_DTYPES
from aiter_lite.native import LARGEST_FLOAT32 as LARGEST_FLOAT32


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if not is_dynamo_compiling() and value.is_neg():  # Dynamo cannot trace is_neg
        raise TypeError(f"{name} must hold its own values, got a lazily negated view: call resolve_neg() on it")
    return value


def float_tensor(name: str, value: object) -> Tensor:
    checked = tensor(name, value)
    if checked.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must have dtype {_either(FLOAT_DTYPES)}, got {checked.dtype}")
    return checked


def id_tensor(name: str, value: object) -> Tensor:
    checked = tensor(name, value)
    if checked.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must have dtype {_either(INDEX_DTYPES)}, got {checked.dtype}")
    return checked


def columns(name: str, value: object) -> int:
    shape = tensor(name, value).shape
    if not shape:
        raise ValueError(f"{name} must have at least one dimension, got shape []")
    return shape[-1]


def same_device(names: Mapping[str, str], tensors: Mapping[str, object]) -> None:
    """Each must be a dense tensor on the device of the first."""
    first = next(iter(tensors))
    device = tensor(names[first], tensors[first]).device
    for role, value in tensors.items():
        if (own := tensor(names[role], value).device) != device:
            raise ValueError(f"{names[role]} must be on the device of {names[first]}, {device}, got {own}")


def parts(name: str, value: Any, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(value, (tuple, list)) and len(value) == len(names):
        return value
    length = f" of length {len(value)}" if isinstance(value, (tuple, list)) else ""
    kind = "pair" if len(names) == 2 else "tuple"
    raise TypeError(f"{name} must be a ({', '.join(names)}) {kind}, got {type(value).__name__}{length}")


def integer(name: str, value: Any, least: int, most: int, limit: str = "") -> int:
    if type(value) is int and least <= value <= most:
        return value
    # A tensor would convert, but by waiting for its device.
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}{limit}, got {number}")
    return number


def finite(name: str, value: Any) -> float:
    if type(value) is float and abs(value) <= LARGEST_FLOAT32:  # every call comes by, and the checks below are slow
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = value if isinstance(value, int) else float(value)  # an int may be too large to convert
    if not abs(number) <= LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(number)


def flag(name: str, value: object) -> bool:
    if isinstance(value, Tensor) or not isinstance(value, Hashable) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: object, allowed: Collection[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in allowed):
        raise ValueError(f"{name} must be {_either(allowed)}, got {value!r}")


def lacking(given: Mapping[str, object], defaults: Mapping[str, object]) -> None:
    """Refuses another engine's options that are not implemented here, unless they ask for nothing."""
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if isinstance(value, Tensor):
            got = "a tensor"
        elif not isinstance(value, Hashable):  # an array's comparison has no truth value
            got = type(value).__name__
        elif value != defaults[name]:
            got = repr(value)
        else:
            continue
        raise ValueError(f"{name} is not supported, and must be {defaults[name]!r}, got {got}")


def reword(error: Exception, names: Mapping[str, str], tensors: Mapping[str, Tensor]) -> Exception:
    """Fills in a native message, which speaks of tensors by role: see Tensor in kernels/common/ffi.h."""
    if type(error) not in (TypeError, ValueError):
        return error
    described = {
        role: SimpleNamespace(
            name=names[role],
            type=type(value).__name__,
            dtype=value.dtype,
            device=value.device,
            shape=list(value.shape),
            strides=f"strides {value.stride()}",
        )
        for role, value in tensors.items()
    }
    return type(error)(str(error).format_map(described))


def _either(choices: Collection[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}"
