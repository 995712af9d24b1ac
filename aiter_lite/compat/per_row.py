"""What the adapters of `ragged_topk` share: sizes passed beside a tensor, draft rows' lengths, and a second output."""

from typing import Any

import torch
from torch import SymInt, Tensor

from aiter_lite.core import arguments, tracers
from aiter_lite.core.arguments import INTEGERS, LARGEST_INT64
from aiter_lite.core.fields import Names
from aiter_lite.core.overlap import overlaps_itself, share_memory
from aiter_lite.ops.sparse.declaration import check_scores

MOST_DRAFT_ROWS = 1 << 16


def scores_in_use(logits: Tensor, rows_name: str, rows: int, stride0: int, stride1: int) -> Tensor:
    """The first so many rows of the logits, which must have those strides."""
    check_scores("logits", logits)
    check_stride("logits", logits, 0, stride0)
    check_stride("logits", logits, 1, stride1)
    if _equals(rows, logits.shape[0]):
        return logits
    return logits[: arguments.integer(rows_name, rows, 0, logits.shape[0], " (the rows of logits)")]


def check_stride(name: str, scores: Tensor, dim: int, stride: int) -> None:
    """Other strides than its own could lead outside the tensor. One that is never taken may be any."""
    if not _equals(stride, own := scores.stride(dim)):
        stride = arguments.integer(f"stride{dim}", stride, 0, LARGEST_INT64)
        if stride != own and scores.shape[dim] > 1 and scores.numel():
            raise ValueError(f"stride{dim} must be {name}.stride({dim}), {own}, got {stride}")


def first_rows(name: str, value: Tensor, rows: int) -> Tensor:
    """Without the rows beyond so many. Too few are left for the call to refuse."""
    shape = arguments.tensor(name, value).shape
    return value[:rows] if shape and shape[0] > rows else value


def flattened(name: str, lengths: Tensor) -> Tensor:
    return lengths.flatten() if arguments.tensor(name, lengths).ndim == 2 else lengths


def check_integers(name: str, value: Tensor) -> None:
    """For a tensor that torch's ops get first, since they would convert it."""
    if arguments.tensor(name, value).dtype not in INTEGERS:
        raise TypeError(f"{name} must have dtype {arguments.either(INTEGERS)}, got {value.dtype}")


def draft_lengths(name: str, lengths: Tensor, next_n: int, rows: int) -> Tensor:
    """Each request has `next_n` rows. Its last has the request's length, and each earlier one a column less."""
    if arguments.tensor(name, lengths).ndim == 2 and lengths.shape[1] == 1:
        lengths = lengths[:, 0]
    if next_n == 1:
        return first_rows(name, lengths, rows)
    if rows % next_n:
        raise ValueError(f"next_n must divide the number of rows, {rows}, got {next_n}")
    check_integers(name, lengths)
    requests = rows // next_n
    if lengths.ndim != 1 or lengths.shape[0] < requests:
        raise ValueError(f"{name} must have shape [{requests}], a length for each request, got {list(lengths.shape)}")
    lengths = first_rows(name, lengths, requests)
    if lengths.dtype == torch.int64:  # the least would wrap around. The sum widens an int32
        lengths = lengths.clamp(min=0)
    return (lengths[:, None] + torch.arange(1 - next_n, 1, device=lengths.device)).flatten()


def check_second_output(names: Names, name: str, output: Tensor, dtype: torch.dtype, **others: Tensor | None) -> None:
    """It is written after `out`, so what would stop that is refused first. `others` are the call's tensors by role."""
    given = {role: value for role, value in others.items() if value is not None}
    arguments.same_device(names, given | {name: output})
    if output.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {output.dtype}")
    if output.shape != (shape := given["out"].shape):
        raise ValueError(f"{name} must have the shape of {names['out']}, {list(shape)}, got {list(output.shape)}")
    if tracers.is_traced(output) or output.ndim != 2 or not output.numel():
        return
    if overlaps_itself(output) or (shape[1] > 1 and output.stride(1) != 1):
        raise ValueError(f"{name} must have contiguous rows that do not overlap, got strides {output.stride()}")
    for role, value in given.items():
        if share_memory(output, value):
            raise ValueError(f"{name} must have memory of its own, got that of {names.get(role, role)}")


def _equals(value: Any, size: int) -> bool:
    """Unlike `arguments.integer`, it leaves a traced size symbolic."""
    return (type(value) is int or isinstance(value, SymInt)) and bool(value == size)
