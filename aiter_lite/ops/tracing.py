"""The `torch.ops.aiter_lite` ops, which stand for native calls in a traced graph. Eager calls never use them.

An op writes into tensors that its caller made, and returns nothing, so tracing needs no rule for shapes. When the
graph runs, the op replays the eager call, which picks the module and checks the tensors. Sizes so stay symbolic.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from aiter_lite.ops import arguments, writes
from aiter_lite.ops.tracers import is_traced as is_traced
from aiter_lite.overlap import Layout

_library = torch.library.Library("aiter_lite", "DEF")


def define(
    name: str, parameters: str, replay: Callable[..., None], masked: Callable[..., Tensor | None] = lambda *_: None
) -> Callable[..., None]:
    """The op to put in a graph. It decomposes into an opaque one, which runs `replay`.

    `masked` picks from the op's arguments what `writes.announce` takes under that name.
    """
    # Without exact strides, a compiler could lay an output out in a way that the module refuses.
    opaque = _declare(f"{name}_opaque", parameters, torch.Tag.needs_exact_strides)
    _library.impl(opaque, replay, "CompositeExplicitAutograd")
    _library.impl(opaque, lambda *_: None, "Meta")
    op: Callable[..., None] = _declare(name, parameters)
    _library.impl(op, functools.partial(_decompose, opaque, masked), "CompositeImplicitAutograd")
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


def _decompose(opaque: Any, masked: Callable[..., Tensor | None], *given: Any) -> None:
    """Has the call write to stand-ins, which are then copied to its outputs. Autograd sees only that they change.

    Left to write in place, Inductor loses a view's symbolic offset, and drops a later clone of a graph's input. It
    removes the copy to an output that the graph allocates.
    """
    passed = [value.detach() if isinstance(value, Tensor) else value for value in given]
    parameters = opaque._schema.arguments
    written = [place for place, value in enumerate(given) if value is not None and parameters[place].is_write]
    replaced = {place: passed[place] for place in written if isinstance(given[place], FunctionalTensor)}
    _check_apart({parameters[place].name: output for place, output in replaced.items()})
    for place, output in replaced.items():
        passed[place] = output.new_empty(output.shape)
    opaque(*passed)
    for place, output in replaced.items():
        output.copy_(passed[place])
    for place in written:
        if given[place].requires_grad:
            writes.replace_history(given[place], masked(*given))


def _check_apart(outputs: Mapping[str, Tensor]) -> None:
    """The module will see only the stand-ins. An output may lie in an input, which is read before the copy."""
    layouts = {name: layout for name, output in outputs.items() if (layout := _traced_layout(output))}
    for name, layout in layouts.items():
        if layout.overlaps_itself():
            raise ValueError(f"{name} must have elements that do not overlap, got strides {tuple(layout.strides)}")
    for first, second in itertools.combinations(layouts, 2):
        in_one_storage = outputs[first].untyped_storage() is outputs[second].untyped_storage()
        if in_one_storage and layouts[first].overlaps(layouts[second]):
            raise ValueError(f"{first} must have memory of its own, got that of {second}")


def _traced_layout(tensor: Tensor) -> Layout | None:
    """With the sizes that are being traced, if it has any. Comparing symbols would tie the graph to those sizes."""
    given = (tensor.storage_offset(), *tensor.shape, *tensor.stride())
    offset, *sizes = numbers = [size.node.hint if isinstance(size, torch.SymInt) else size for size in given]
    if None in numbers:
        return None
    return Layout(offset * tensor.itemsize, tensor.itemsize, sizes[: tensor.ndim], sizes[tensor.ndim :])
