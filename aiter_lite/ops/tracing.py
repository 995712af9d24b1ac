"""The `torch.ops.aiter_lite` ops, which stand for native calls in a traced graph. Eager calls never use them.

An op writes into tensors that its caller made, and returns nothing, so tracing needs no rule for shapes. When the
graph runs, the op replays the eager call, which picks the module and checks the tensors. Sizes so stay symbolic.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling, is_exporting

from aiter_lite.ops import arguments

_library = torch.library.Library("aiter_lite", "DEF")


def is_traced(tensor: object) -> bool:
    """Whether a call on this tensor is being recorded. torch's `is_compiling` would also hold on other threads."""
    return is_dynamo_compiling() or (type(tensor) is FakeTensor and is_exporting())


def define(name: str, parameters: str, replay: Callable[..., None]) -> Callable[..., None]:
    """The op to put in a graph. It decomposes into an opaque one, which runs `replay`."""
    # Without exact strides, a compiler could lay an output out in a way that the module refuses.
    opaque = _declare(f"{name}_opaque", parameters, torch.Tag.needs_exact_strides)
    _library.impl(opaque, replay, "CompositeExplicitAutograd")
    _library.impl(opaque, lambda *_: None, "Meta")
    op: Callable[..., None] = _declare(name, parameters)
    _library.impl(op, functools.partial(_decompose, opaque), "CompositeImplicitAutograd")
    return op


def operands(names: Mapping[str, str], tensors: Mapping[str, Tensor], roles: Sequence[str]) -> list[Tensor | None]:
    """The tensor of each role, if it has one, checked as far as the dispatcher needs."""
    # A single meta tensor would send the call to the kernel that does nothing.
    arguments.same_device({role: names.get(role, role) for role in tensors}, tensors)
    return [tensors.get(role) for role in roles]


def pack(names: Mapping[str, str]) -> str:
    """The caller's names for its arguments, in a form that a graph can hold."""
    return ";".join([f"{role}={name}" for role, name in names.items()])


@functools.cache
def unpack(names: str) -> Mapping[str, str]:
    return dict(pair.split("=") for pair in names.split(";"))


def _declare(name: str, parameters: str, *tags: torch.Tag) -> Any:
    _library.define(f"{name}({parameters}) -> ()", tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.aiter_lite, name).default


def _decompose(opaque: Any, *given: Any) -> None:
    """Hides the call from autograd, and has it write to stand-ins, which are then copied to its outputs.

    Left to write in place, Inductor loses a view's symbolic offset, and drops a later clone of a graph's input. It
    removes the copy to an output that the graph allocates.
    """
    passed = [value.detach() if isinstance(value, Tensor) else value for value in given]
    outputs = {}
    for place, value in enumerate(given):
        if isinstance(value, FunctionalTensor) and opaque._schema.arguments[place].is_write:
            outputs[place], passed[place] = passed[place], value.new_empty(value.shape)
    opaque(*passed)
    for place, output in outputs.items():
        output.copy_(passed[place])
