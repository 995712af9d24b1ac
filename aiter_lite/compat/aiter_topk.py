"""Sparse attention's top-k under aiter's names. Its indices count from column 0, wherever a row starts."""

import math

import torch
from torch import Tensor

from aiter_lite.compat import per_row
from aiter_lite.core import arguments, cupy_arrays, tracers, writes
from aiter_lite.core.arguments import LARGEST_INT64
from aiter_lite.core.fields import Names
from aiter_lite.core.overlap import share_memory
from aiter_lite.ops.sparse.declaration import check_scores
from aiter_lite.ops.sparse.functions import select

_PREFILL_NAMES = {"scores": "logits", "out": "indices", "starts": "rowStarts", "ends": "rowEnds"}
_DECODE_NAMES = {"scores": "logits", "out": "indices", "ends": "seqLens"}
_PLAIN_NAMES = _PREFILL_NAMES | {"scores": "x", "out": "topk_ids", "k": "topk"}
_LACKING = {"row_starts": None, "plane_width": None, "nan_high": False}


def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    values: Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """Writes the columns of the k best of `logits[r, rowStarts[r]:rowEnds[r]]` in ascending order, and then -1.

    Args:
        indices: int32 [R, k].
        values: float32 [R, k], for the logits at those columns, and then -inf.
        numRows: only so many rows are read and written.
        stride0: `logits.stride(0)`.
        stride1: `logits.stride(1)`.
        stable: changes nothing, since every result is what aiter's is with it.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(top_k_per_row_prefill, logits, locals(), has_scratch=values is not None)
    logits = per_row.scores_in_use(logits, "numRows", numRows, stride0, stride1)
    arguments.flag("stable", stable)
    rows = logits.shape[0]
    starts, ends = per_row.first_rows("rowStarts", rowStarts, rows), per_row.first_rows("rowEnds", rowEnds, rows)
    _select_rows(_PREFILL_NAMES, logits, k, starts, ends, indices, values)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
    values: Tensor | None = None,
    max_row_len: int | None = None,
    *,
    row_starts: Tensor | None = None,
    plane_width: int | None = None,
) -> None:
    """`top_k_per_row_prefill` from column 0. Row `b * next_n + j` has `seqLens[b] - next_n + j + 1` columns.

    `max_row_len` is a hint for aiter's own kernels, and changes no result. `row_starts` and `plane_width` are refused.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(top_k_per_row_decode, logits, locals(), has_scratch=values is not None or next_n != 1)
    if row_starts is not None or plane_width is not None:
        arguments.lacking({"row_starts": row_starts, "plane_width": plane_width}, _LACKING)
    logits = per_row.scores_in_use(logits, "numRows", numRows, stride0, stride1)
    next_n = arguments.integer("next_n", next_n, 1, per_row.MOST_DRAFT_ROWS)
    arguments.flag("stable", stable)
    if max_row_len is not None:
        arguments.integer("max_row_len", max_row_len, -LARGEST_INT64, LARGEST_INT64)
    ends = per_row.draft_lengths("seqLens", seqLens, next_n, logits.shape[0])
    _select_rows(_DECODE_NAMES, logits, k, None, ends, indices, values)


def topk_plain(
    x: Tensor,
    topk_ids: Tensor,
    topk_out: Tensor | None,
    topk: int,
    largest: bool = True,
    rowStarts: Tensor | None = None,
    rowEnds: Tensor | None = None,
    stride0: int = -1,
    stride1: int = 1,
    nan_high: bool = False,
) -> None:
    """Writes the columns of the `topk` largest (or smallest) of each row of x, which is [R, L], and their values.

    Args:
        topk_ids: int32 [R, topk], in ascending order, and then -1 if the row is shorter.
        topk_out: [R, topk] in the dtype of x. Beside -1 it gets -inf, or +inf unless `largest`.
        rowStarts: with `rowEnds`, the columns over which each row competes. An empty tensor counts as None.
        stride0: -1, or `x.stride(0)`.
        stride1: 1, or `x.stride(1)`. Either way, x is read by its own strides.

    `nan_high` is refused.
    """
    if not isinstance(x, Tensor) and cupy_arrays.is_array(x):
        return cupy_arrays.call(topk_plain, x, locals(), has_scratch=topk_out is not None or largest is not True)
    arguments.lacking({"nan_high": nan_high}, _LACKING)
    check_scores("x", x)
    largest = arguments.flag("largest", largest)
    for dim, stride, default in ((0, stride0, -1), (1, stride1, 1)):
        if type(stride) is not int or stride != default:
            per_row.check_stride("x", x, dim, stride)
    starts, ends = _unless_empty("rowStarts", rowStarts), _unless_empty("rowEnds", rowEnds)
    if (starts is None) != (ends is None):
        raise ValueError(f"rowStarts and rowEnds go together, got only {'rowStarts' if ends is None else 'rowEnds'}")
    arguments.tensor("topk_ids", topk_ids)
    if topk_out is not None:
        tensors = {"scores": x, "out": topk_ids, "starts": starts, "ends": ends}
        per_row.check_second_output(_PLAIN_NAMES, "topk_out", topk_out, x.dtype, **tensors)
    if not largest and not tracers.is_traced(x) and share_memory(topk_ids, x):  # the selection sees only a copy
        raise ValueError("topk_ids must have memory of its own, got that of x")
    select(_PLAIN_NAMES, x if largest else -x.detach(), topk, None, starts, ends, starts, out=topk_ids)
    if topk_out is not None:
        _write_values(topk_out, x, topk_ids, -math.inf if largest else math.inf)


def _select_rows(
    names: Names, logits: Tensor, k: int, starts: Tensor | None, ends: Tensor, indices: Tensor, values: Tensor | None
) -> None:
    indices = per_row.first_rows("indices", indices, logits.shape[0])
    if values is not None:
        values = per_row.first_rows("values", values, logits.shape[0])
        tensors = {"scores": logits, "out": indices, "starts": starts, "ends": ends}
        per_row.check_second_output(names, "values", values, torch.float32, **tensors)
    select(names, logits, k, None, starts, ends, starts, out=indices)  # adding the start makes a position a column
    if values is not None:
        _write_values(values, logits, indices, -math.inf)


def _write_values(values: Tensor, scores: Tensor, columns: Tensor, padding: float) -> None:
    if scores.shape[1]:
        found = scores.detach().gather(1, columns.long().clamp_(min=0)).masked_fill_(columns < 0, padding)
    else:
        found = scores.new_full((), padding)
    with writes.permitted(values):
        values.detach().copy_(found)
    if values.requires_grad:
        writes.replace_history(values)


def _unless_empty(name: str, bounds: Tensor | None) -> Tensor | None:
    return bounds if bounds is not None and arguments.tensor(name, bounds).numel() else None
