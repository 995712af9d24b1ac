"""Gives a fused call to its one launch, or to its two steps for the sizes and layouts that this does not serve."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from aiter_lite.core import arguments
from aiter_lite.core.args import Args
from aiter_lite.core.dispatch import Module
from aiter_lite.core.key import Key

# Above so many values of the weight, the gate's `most_rows` shrinks in proportion. Few experts count as MIN_COLUMNS,
# since they leave most of the GPU idle.
TABLE_WEIGHTS, MIN_COLUMNS = 2**20, 128
_SCRATCH_BYTES = 64  # for each logit: a tagged partial sum for each slice, as in kernels/fused/jobs.h
# For so few rows a CPU widens the weight in pieces of so many values, which stay in its cache.
_FEW_ROWS, _PIECE = 8, 2**18
_NOT_TENSORS = {type(None), bool, int, float}  # quicker to ask than isinstance


def gate(key: Any, max_rows: int, one_launch: Module | None, route: Module) -> Module:
    count = len(key.operator.args.declared()) - 1  # without the scratch memory, which a graph passes as None

    def run(*args: Any) -> None:
        args = args[:count]
        hidden, weight = args[0], args[-3]
        columns, depth = weight.shape
        rows, weights = depth and hidden.numel() // depth, max(columns, MIN_COLUMNS) * depth
        if one_launch and 0 < rows * max(weights, TABLE_WEIGHTS) <= max_rows * TABLE_WEIGHTS:
            scratch = torch.empty(rows * (columns + 1) * _SCRATCH_BYTES, dtype=torch.uint8, device=hidden.device)
            if one_launch(*args, scratch):
                return
        _check_together(key, args)
        _, *routed, _, linear_bias, logits = args
        logits = empty_logits(hidden, columns, key.dtype) if logits is None else logits
        _project(hidden, weight, linear_bias, logits)
        try:
            route(logits, *routed)
        except Exception as error:
            raise arguments.reword(error, {"logits": "the logits"}, {"logits": logits}) from None

    return run


def route_and_align(key: Any, max_rows: int, one_launch: Module | None, route: Module, align: Module) -> Module:
    split = len(key.router.operator.args.declared())

    def run(*args: Any) -> None:
        (logits, weights, ids), aligned, given = args[:3], args[split:-1], args[-1]
        rows = logits.numel() // logits.shape[-1]
        if one_launch and 0 < rows <= max_rows and one_launch(*args):
            return
        if given or aligned[0] is not None:
            _check_together(key, args)
        if given and ids.numel() == rows * (key.k + key.num_shared):  # or else routing refuses them
            align(ids, *aligned, weights)  # only checks, so that a refusal comes before anything is written
        route(*args[:split])
        align(ids.contiguous(), *aligned)

    return run


def empty_logits(hidden: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(*hidden.shape[:-1], columns, dtype=dtype, device=hidden.device)


def _check_together(key: Key, values: tuple[Any, ...]) -> None:
    """What one launch checks and neither of two steps can: all is on one device, and no output lies in an input."""
    tensors = [value for value in values if type(value) not in _NOT_TENSORS]
    if len({each.device for each in tensors}) > 1 or not _have_separate_storages(tensors):
        args = key.operator.args.of_call(values)
        Args.check(args, key)
        for role in ("sorted_ids", "block_experts", "padded_total", "weights", "ids"):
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


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    """torch's GEMM. Every call has an `out`, which keeps autocast away."""
    rows, columns, out = _detached(hidden), _detached(weight).t(), logits
    bias = None if bias is None else _detached(bias)
    if rows.ndim != 2:
        out = logits.view(-1, len(weight))
        rows = rows.reshape(len(out), weight.shape[1])
    if hidden.dtype == weight.dtype == out.dtype and (bias is None or bias.dtype == out.dtype):
        torch.mm(rows, columns, out=out) if bias is None else torch.addmm(bias, rows, columns, out=out)
        return
    sums = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if hidden.dtype == weight.dtype != sums.dtype and _has_widening_gemm(hidden):
        torch.mm(rows, columns, sums.dtype, out=sums)
    elif weight.is_cpu and weight.dtype != sums.dtype and weight.numel() > _PIECE and len(rows) <= _FEW_ROWS:
        rows, width = rows.float(), max(_PIECE // len(columns), 1)
        for piece, its_sums in zip(columns.split(width, 1), sums.split(width, 1), strict=True):
            torch.mm(rows, piece.float(), out=its_sums)
    else:
        torch.mm(rows.float(), columns.float(), out=sums)
    if bias is not None:
        torch.add(sums, bias, out=out)
    elif sums is not out:
        out.copy_(sums)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _has_widening_gemm(hidden: Tensor) -> bool:
    """torch multiplies 16-bit floats into float32 on NVIDIA's GPUs, but bfloat16 only from sm_80 on."""
    return hidden.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(hidden.device)[0] >= 8
