"""Checks of Python arguments, and the wording of the errors that native code raises about tensors.

`tensor`, `float_tensor`, `id_tensor`, `integer`, `finite`, `flag` and `one_of` take the name to blame and the value,
and return it checked.
"""

import numbers
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import SymInt, Tensor, strided
from torch._subclasses.fake_tensor import is_fake
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from aiter_lite.core.tracers import is_traced, refuse_unsupported

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
INDEX_DTYPES = (torch.int32, torch.uint32, torch.int64)
LARGEST_FLOAT32, LARGEST_INT32, LARGEST_INT64 = torch.finfo(torch.float32).max, 2**31 - 1, 2**63 - 1
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny  # a device may take a smaller float32 for 0
MAX_EXPERTS = 65536
ORDINARY = (Tensor, Parameter)

T = TypeVar("T")


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if is_dynamo_compiling():  # it cannot trace the rest, which the graph checks when it runs
        return value
    if value.is_neg():
        raise TypeError(f"{name} must hold its own values, got a lazily negated view: call resolve_neg() on it")
    if type(value) not in ORDINARY and not is_traced(value) and _lacks_memory(value):
        raise ValueError(f"{name} must have memory, got a {type(value).__name__} with none")
    return value


def float_tensor(name: str, value: object) -> Tensor:
    checked = tensor(name, value)
    if checked.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must have dtype {either(FLOAT_DTYPES)}, got {checked.dtype}")
    return checked


def id_tensor(name: str, value: object) -> Tensor:
    checked = tensor(name, value)
    if checked.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must have dtype {either(INDEX_DTYPES)}, got {checked.dtype}")
    return checked


def signed(integers: Tensor) -> Tensor:
    """torch can do little with uint32. From 2^31 on, an id becomes negative, and is out of range either way."""
    return integers.view(torch.int32) if integers.dtype == torch.uint32 else integers


def columns(name: str, value: object) -> int:
    shape = tensor(name, value).shape
    if not shape:
        raise ValueError(f"{name} must have at least one dimension, got shape []")
    return shape[-1]


def same_device(names: Mapping[str, str], tensors: Mapping[str, object]) -> None:
    """Each must be a dense tensor on the device of the first."""
    named = [(names.get(role, role), value) for role, value in tensors.items()]
    device = tensor(*named[0]).device
    for name, value in named:
        if (own := tensor(name, value).device) != device:
            raise ValueError(f"{name} must be on the device of {named[0][0]}, {device}, got {own}")


def parts(name: str, value: Any, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(value, (tuple, list)) and len(value) == len(names):
        return value
    length = f" of length {len(value)}" if isinstance(value, (tuple, list)) else ""
    kind = "pair" if len(names) == 2 else "tuple"
    raise TypeError(f"{name} must be a ({', '.join(names)}) {kind}, got {type(value).__name__}{length}")


def output_tensors(out: object, names: Sequence[str]) -> list[Tensor]:
    return [tensor(f"out[{place}]", part) for place, part in enumerate(parts("out", out, names))]


def integer(name: str, value: Any, least: int, most: int, limit: str = "") -> int:
    if type(value) is int and least <= value <= most:
        return value
    # A tensor would convert, but by waiting for its device.
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, SymInt)):
        if isinstance(value, Tensor) and not is_dynamo_compiling():
            refuse_unsupported()  # torch.jit.trace makes a tensor of each size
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


def one_of(name: str, value: object, allowed: Collection[T]) -> T:
    """Returns the choice itself, since a str enum that equals it would render as its name."""
    for choice in allowed:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise ValueError(f"{name} must be {either(allowed)}, got {value!r}")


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
    text = str(error)
    for role, value in tensors.items():
        facts: dict[str, object] = {
            "name": names.get(role, role),
            "type": type(value).__name__,
            "shape": list(value.shape),
        }
        facts |= {"dtype": value.dtype, "device": value.device, "strides": f"strides {value.stride()}"}
        for fact, said in facts.items():
            text = text.replace(f"{{{role}.{fact}}}", str(said))
    return error if text == str(error) else type(error)(text)


def _lacks_memory(value: Tensor) -> bool:
    """A module cannot tell: the address of such a tensor's slice is its offset, and so is not null."""
    if is_fake(value):
        return True
    offset = value.storage_offset() * value.itemsize
    return (value.is_cpu or value.is_cuda) and value.numel() > 0 and value.data_ptr() == offset


def either(choices: Collection[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last
