"""`ragged_topk`."""

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import LARGEST_INT32
from aiter_lite.core.fields import Names
from aiter_lite.ops.sparse.declaration import RAGGED_TOPK, check_scores

_NAMES: Names = {}
_OPTIONAL = ("lengths", "starts", "ends", "offsets", "page_table", "table_rows", "out")


def ragged_topk(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The positions of each row's k best scores, in ascending order, and then -1 if it is shorter: int32 [R, k].

    Ties go to the lower position, and NaN counts as -inf. The tensors of numbers are int32 or int64, and all but the
    page table are [R]. A length is cut to the range of an int32. A result outside it is -1, as are all of a row whose
    start or offset is at an end of that range, or beyond it.

    Args:
        scores: [R, L] in float32, float16 or bfloat16, with any strides, and L up to 2^24.
        k: any from 1, also above L.
        lengths: row r competes over so many columns, cut to 0..L. The others may hold any bits.
        starts: its first column, from which its positions count. The default is 0.
        ends: the column after its last, in place of `lengths`. With neither, that is L.
        offsets: a position p is written as `p + offsets[r]`.
        page_table: in place of `offsets`, p is written as
            `page_table[table_rows[r], p // page_size] * page_size + p % page_size`. A row or page outside the table,
            or a negative page, gives -1.
        page_size: the positions in a page.
        table_rows: the row of the table for each row of the scores. The default is r.
        out: a tensor with contiguous rows, to write to and return.
    """
    if not isinstance(scores, Tensor) and cupy_arrays.is_array(scores):
        return cupy_arrays.call(ragged_topk, scores, locals())
    return select(_NAMES, scores, k, lengths, starts, ends, offsets, page_table, page_size, table_rows, out)


def select(
    names: Names,
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`ragged_topk`, for a caller that has other names for its arguments."""
    name = names.get
    check_scores(name("scores", "scores"), scores)
    k = arguments.integer(name("k", "k"), k, 1, LARGEST_INT32)
    page_size = arguments.integer(name("page_size", "page_size"), page_size, 1, LARGEST_INT32)
    for role, value in zip(_OPTIONAL, (lengths, starts, ends, offsets, page_table, table_rows, out), strict=True):
        if value is not None:
            arguments.tensor(name(role, role), value)
    if lengths is not None and ends is not None:
        raise ValueError("lengths and ends both say where a row ends: pass only one")
    if page_table is not None and offsets is not None:
        raise ValueError("offsets and page_table both say what is written for a position: pass only one")
    if page_table is None and (table_rows is not None or page_size != 1):
        unused = "page_size" if table_rows is None else "table_rows"
        raise ValueError(f"{name(unused, unused)} needs a {name('page_table', 'page_table')}, got none")
    if out is None:
        out = torch.empty(scores.shape[0], k, dtype=torch.int32, device=scores.device)
    rest = lengths, starts, ends, offsets, page_table, page_size, table_rows
    RAGGED_TOPK.run(names, (scores.dtype,), scores, out, k, *rest)
    return out
