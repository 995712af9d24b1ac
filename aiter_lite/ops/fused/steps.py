"""Gives a fused call to its own module, or to its two steps for the sizes and layouts that this does not serve."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, UntypedStorage

from aiter_lite.core import arguments
from aiter_lite.core.args import Args
from aiter_lite.core.dispatch import Module
from aiter_lite.core.key import Key
from aiter_lite.core.target import Target
from aiter_lite.ops.fused import projection

# Above so many values of the weight, a GPU's `most_rows` for the gate shrinks in proportion. Few experts count as
# MIN_COLUMNS, since they leave most of it idle.
TABLE_WEIGHTS, MIN_COLUMNS = 2**20, 128
_NOT_TENSORS = {type(None), bool, int, float}  # quicker to ask than isinstance


def gate(key: Any, target: Target | None, max_rows: int, module: Module | None, route: Module) -> Module:
    """A GPU's module projects and routes. A CPU's only projects, so that all routers share it."""
    count = len(key.operator.args.declared()) - 1  # without the scratch memory, which a graph passes as None
    on_cpu = target is not None and target.backend == "cpu"

    def in_module(hidden: Tensor, routed: list[Any], weight: Tensor, *rest: Any) -> None:
        """Another layout is copied, since torch's GEMM would give a row other bits."""
        assert module
        if module(hidden, *routed, weight, *rest):
            return
        if not module(projection.packed(hidden), *routed, projection.packed(weight), *rest):
            raise RuntimeError("gate's module did not take its inputs, even packed")

    def run(*args: Any) -> None:
        hidden, *routed, weight, linear_bias, logits = args = args[:count]
        if not on_cpu and (rows := few_rows(hidden, weight, max_rows)):
            return in_module(hidden, routed, weight, linear_bias, logits, projection.scratch(rows, weight))
        logits = projection.empty_logits(hidden, weight.shape[0], key.dtype) if logits is None else logits
        if on_cpu and 0 < hidden.numel() <= max_rows * weight.shape[1]:
            in_module(hidden, routed, weight, linear_bias, logits)
        else:
            _check_together(key, args)
            projection.in_torch(hidden, weight, linear_bias, logits)
        try:
            route(logits, *routed)
        except Exception as error:
            raise arguments.reword(error, {"logits": "the logits"}, {"logits": logits}) from None

    return run


def route_and_align(
    key: Any, target: Target | None, max_rows: int, module: Module | None, route: Module, align: Module
) -> Module:
    in_two_steps = _then_align(key, len(key.router.operator.args.declared()), route, align)

    def run(*args: Any) -> None:
        rows = args[0].numel() // args[0].shape[-1]
        if not (module and 0 < rows <= max_rows and module(*args)):
            in_two_steps(args)

    return run


def gate_and_align(
    key: Any, target: Target | None, max_rows: int, module: Module | None, gate: Module, align: Module
) -> Module:
    count, split = len(key.operator.args.declared()) - 1, len(key.gate.operator.args.declared()) - 1
    in_two_steps = _then_align(key, split, gate, align)

    def run(*args: Any) -> None:
        args, weight = args[:count], args[split - 3]
        rows = few_rows(args[0], weight, max_rows)
        if not (module and rows and module(*args, projection.scratch(rows, weight))):
            in_two_steps(args)

    return run


def few_rows(hidden: Tensor, weight: Tensor, max_rows: int) -> int:
    """Their number, or 0 past a GPU's crossover."""
    columns, depth = weight.shape
    rows, weights = depth and hidden.numel() // depth, max(max(columns, MIN_COLUMNS) * depth, TABLE_WEIGHTS)
    return rows if rows * weights <= max_rows * TABLE_WEIGHTS else 0


def _then_align(key: Any, split: int, first: Module, align: Module) -> Callable[[tuple[Any, ...]], None]:
    """The first step takes the arguments before `split`."""

    def run(args: tuple[Any, ...]) -> None:
        (input, weights, ids), aligned, given = args[:3], args[split:-1], args[-1]
        if given or aligned[0] is not None:
            _check_together(key, args)
            if ids.numel() == input.shape[:-1].numel() * (key.k + key.num_shared):  # or else routing refuses them
                align(ids, *aligned, weights)  # only checks, so that a refusal comes before anything is written
        first(*args[:split])
        align(ids.contiguous(), *aligned)

    return run


def _check_together(key: Key, values: tuple[Any, ...]) -> None:
    """What one module checks and neither of two steps can: all is on one device, and no output lies in an input."""
    tensors = [value for value in values if type(value) not in _NOT_TENSORS]
    if len({each.device for each in tensors}) > 1 or not _have_separate_storages(tensors):
        args = key.operator.args.of_call(values)
        Args.check(args, key)
        for role in ("sorted_ids", "block_experts", "padded_total", "weights", "ids", "load"):
            if role in args.tensors and args.tensors[role].numel():
                args.check_apart(role)


def _have_separate_storages(tensors: list[Tensor]) -> bool:
    storages = set(map(Tensor.untyped_storage, tensors))
    if len(storages) < len(tensors):
        return False
    # One that cannot be resized may borrow another's memory, as those of CuPy's and NumPy's arrays do.
    if all(map(UntypedStorage.resizable, storages)) or not (tensors[0].is_cpu or tensors[0].is_cuda):
        return True
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    return all(start + size <= next_start for (start, size), (next_start, _) in pairwise(spans))
