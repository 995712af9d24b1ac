"""The `torch.ops.aiter_lite` ops, which stand for native calls in a traced graph. Eager calls never use them.

An op writes into tensors that its caller made, and returns nothing, so tracing needs no rule for shapes. When the
graph runs, the op takes the eager path, which picks the module and checks the tensors. Sizes so stay symbolic.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.compiler import is_dynamo_compiling, is_exporting

from aiter_lite.ops import arguments

_library = torch.library.Library("aiter_lite", "DEF")


def is_traced(tensor: object) -> bool:
    """Whether a call on this tensor is being recorded. torch's `is_compiling` would also hold on other threads."""
    return is_dynamo_compiling() or (type(tensor) is FakeTensor and is_exporting())


def define(schema: str, kernel: Callable[..., None], *tags: torch.Tag) -> Callable[..., None]:
    # Without exact strides, a compiler could lay an output out in a way that the module refuses.
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, lambda *_: None, "Meta")
    op: Callable[..., None] = getattr(torch.ops.aiter_lite, name).default
    return op


def operands(names: Mapping[str, str], tensors: Mapping[str, Tensor], roles: Sequence[str]) -> list[Tensor | None]:
    """The tensor of each role, if it has one, checked as far as the dispatcher needs."""
    # A single meta tensor would send the call to the kernel that does nothing.
    arguments.same_device({role: names.get(role, role) for role in tensors}, tensors)
    # Detaching hides the op from autograd. It also keeps Inductor from rebuilding a sliced output from its base, where
    # it loses a symbolic offset and writes to the wrong place.
    return [tensors[role].detach() if role in tensors else None for role in roles]


def pack(names: Mapping[str, str]) -> str:
    """The caller's names for its arguments, in a form that a graph can hold."""
    return ";".join([f"{role}={name}" for role, name in names.items()])


@functools.cache
def unpack(names: str) -> Mapping[str, str]:
    return dict(pair.split("=") for pair in names.split(";") if pair)
