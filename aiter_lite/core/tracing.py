"""The `torch.ops.aiter_lite` ops, which stand for native calls in a traced graph. Untraced calls never use them.

An op writes into tensors that its caller made, and returns nothing, so tracing needs no rule for shapes. When the
graph runs, the op replays the eager call, which picks the module and checks the tensors. Sizes so stay symbolic.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from aiter_lite.core import writes
from aiter_lite.core.args import Arg
from aiter_lite.core.arguments import signed
from aiter_lite.core.fields import Names, Record
from aiter_lite.core.overlap import Layout

_library = torch.library.Library("aiter_lite", "DEF")
_TYPES = {"bool": "bool", "int": "SymInt", "float": "float", "str": "str", "dtype": "ScalarType"}


class Op:
    """An operator's op. It decomposes into an opaque one, which runs `replay(names, signature, args)`.

    Its parameters are the caller's names, the fields of the key, and the arguments. A schema has no type for "a number
    or a tensor", so such an argument gets a place for either.
    """

    def __init__(self, name: str, key: type[Record], args: Sequence[Arg], replay: Callable[..., None], masks: bool):
        self._args, self._replay = args, replay
        self._defaults = tuple(field.default for field in key.fields().values())
        parameters = ["str names"]
        for field in key.fields().values():
            kind = _TYPES[getattr(field.kind, "__name__", "")]
            parameters.append(f"{kind}{'?' * (type(None) in field.types)} key_{field.name}")
        for place, arg in enumerate(args):
            if arg.kind == "tensor":
                parameters.append(f"Tensor{f'(a{place}!)' * arg.written}{'?' * arg.optional} {arg.name}")
            else:
                parameters.append(f"{_TYPES[arg.kind.removesuffix('_or_tensor')]} {arg.name}")
                parameters += [f"Tensor? {arg.name}_tensor"] * arg.kind.endswith("_or_tensor")
        opaque = _declare_opaque(f"{name}_opaque", ", ".join(parameters), self._run)
        self._op = _declare(name, ", ".join(parameters))
        masked = 1 + len(self._defaults) if masks else None
        decompose = functools.partial(_decompose, opaque, masked, {arg.name for arg in args if arg.added_to})
        _library.impl(self._op, decompose, "CompositeImplicitAutograd")

    def call(self, names: Names, signature: tuple[Any, ...], args: tuple[Any, ...]) -> None:
        values: list[Any] = []
        for place, arg in enumerate(self._args):
            value = args[place] if place < len(args) else arg.absent
            if arg.kind.endswith("_or_tensor"):
                values += [0, value] if isinstance(value, Tensor) else [value, None]
            else:
                values.append(value)
        packed = ";".join([f"{role}={name}" for role, name in names.items()])
        self._op(packed, *signature, *self._defaults[len(signature) :], *values)

    def _run(self, names: str, *given: Any) -> None:
        values, args = iter(given[len(self._defaults) :]), []
        for arg, value in zip(self._args, values, strict=False):
            per_row = next(values) if arg.kind.endswith("_or_tensor") else None
            args.append(value if per_row is None else per_row)
        self._replay(_unpack(names), given[: len(self._defaults)], tuple(args))


@functools.cache
def _unpack(names: str) -> Names:
    return dict(pair.split("=", 1) for pair in names.split(";") if pair)


def _declare(name: str, parameters: str, *tags: torch.Tag) -> Any:
    _library.define(f"{name}({parameters}) -> ()", tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.aiter_lite, name).default


def _declare_opaque(name: str, parameters: str, run: Callable[..., None]) -> Any:
    # Without exact strides, a compiler could lay an output out in a way that the module refuses.
    op = _declare(name, parameters, torch.Tag.needs_exact_strides)
    _library.impl(op, run, "CompositeExplicitAutograd")
    _library.impl(op, lambda *_: None, "Meta")
    return op


def _decompose(opaque: Any, masked: int | None, counters: set[str], *given: Any) -> None:
    """Has the call write to stand-ins, which are then copied or added to its outputs. Autograd sees only a change.

    Left to write in place, Inductor loses a view's symbolic offset, and drops a later clone of a graph's input. It
    removes the copy to an output that the graph allocates.
    """
    passed = [value.detach() if isinstance(value, Tensor) else value for value in given]
    parameters = opaque._schema.arguments
    written = [place for place, value in enumerate(given) if value is not None and parameters[place].is_write]
    replaced = {place: passed[place] for place in written if isinstance(given[place], FunctionalTensor)}
    for place, output in replaced.items():
        _check_not_expanded(parameters[place].name, output)
        is_counted = parameters[place].name in counters
        passed[place] = output.new_zeros(output.shape) if is_counted else output.new_empty(output.shape)
    # The module will see only the stand-ins. An output may lie in an input, which is read before the copy.
    for first, second in itertools.combinations(replaced, 2):
        if replaced[first].untyped_storage() is replaced[second].untyped_storage():
            names = parameters[first].name, parameters[second].name
            _check_apart_op(passed[first], *names, _layout_of(replaced[first]), _layout_of(replaced[second]))
    opaque(*passed)
    for place, output in replaced.items():
        if parameters[place].name in counters:
            signed(output).add_(signed(passed[place]))
        else:
            output.copy_(passed[place])
    for place in written:
        if given[place].requires_grad:
            writes.replace_history(given[place], None if masked is None else given[masked])


def _check_not_expanded(name: str, output: Tensor) -> None:
    """As torch's own ops do. It looks at constants only, since comparing symbols would add guards."""
    sizes = [size if type(size) is int else 2 for size in output.shape]
    stepped = [stride for size, stride in zip(sizes, output.stride(), strict=True) if size > 1 and type(stride) is int]
    if 0 in stepped and 0 not in sizes:
        raise ValueError(f"{name} must have elements that do not overlap, got strides {output.stride()}")


def _layout_of(tensor: Tensor) -> list[Any]:
    return [tensor.storage_offset(), tensor.itemsize, *tensor.shape, *tensor.stride()]


def _check_apart(stand_in: Tensor, first: str, second: str, *given: list[int]) -> None:
    """Runs with the graph, whose sizes may change. It claims to write the stand-in, or it would be dropped."""
    own, other = (
        Layout(offset * itemsize, itemsize, rest[: len(rest) // 2], rest[len(rest) // 2 :])
        for offset, itemsize, *rest in given
    )
    if own.overlaps(other):
        raise ValueError(f"{first} must have memory of its own, got that of {second}")


_check_apart_op = _declare_opaque(
    "check_apart", "Tensor(a!) stand_in, str first, str second, SymInt[] layout, SymInt[] other_layout", _check_apart
)
