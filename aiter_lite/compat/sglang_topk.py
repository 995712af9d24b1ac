"""Sparse attention's top-k under SGLang's names, as of its version 1.0.1. `compat.sglang` exports them.

Row r competes over so many columns as its length, from `row_starts[r]` or 0, and its positions count from there.
"""

import torch
from torch import Tensor

from aiter_lite.compat import per_row
from aiter_lite.core import arguments
from aiter_lite.core.arguments import LARGEST_INT32
from aiter_lite.ops.sparse.declaration import check_scores
from aiter_lite.ops.sparse.functions import select

_FAST_NAMES = {
    "scores": "score",
    "k": "topk",
    "starts": "row_starts",
    "offsets": "topk_indices_offset",
    "page_table": "page_table_size_1",
    "table_rows": "cu_seqlens_q",
}
_PAGED_NAMES = {
    "k": "the last dimension of out_page_indices",
    "lengths": "seq_lens",
    "starts": "row_starts",
    "page_table": "page_tables",
    "table_rows": "row_to_batch",
    "out": "out_page_indices",
}
_RAW_NAMES = _PAGED_NAMES | {"out": "out_raw_indices"}
_RAGGED_NAMES = _PAGED_NAMES | {
    "k": "the last dimension of out_indices",
    "offsets": "out_offsets",
    "out": "out_indices",
}


def fast_topk(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    """`ragged_topk`: int32 [R, topk] positions, which count from each row's start."""
    return select(_FAST_NAMES, score, topk, arguments.tensor("lengths", lengths), row_starts)


def fast_topk_v2(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    """`fast_topk`, under sgl_kernel's name."""
    return fast_topk(score, lengths, topk, row_starts)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """`fast_topk` with position p written as `page_table_size_1[b, p]`, where b is the row's request.

    Request b has the rows from `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and a row of none gets -1. As in SGLang,
    with as many requests as rows and no `row_starts`, each has one row whatever `cu_seqlens_q` holds.
    """
    rows = check_scores("score", score).shape[0]
    arguments.same_device(_FAST_NAMES, {"scores": score, "page_table": page_table_size_1, "table_rows": cu_seqlens_q})
    per_row.check_integers("cu_seqlens_q", cu_seqlens_q)
    if page_table_size_1.ndim != 2:
        raise ValueError(f"page_table_size_1 must have two dimensions, got {list(page_table_size_1.shape)}")
    requests, owners = page_table_size_1.shape[0], None
    if cu_seqlens_q.shape != (requests + 1,):
        raise ValueError(
            f"cu_seqlens_q must have shape [{requests + 1}], one more than the rows of page_table_size_1, "
            f"got {list(cu_seqlens_q.shape)}"
        )
    if row_starts is not None or requests != rows:
        numbers = torch.arange(rows, dtype=cu_seqlens_q.dtype, device=score.device)
        owners = torch.searchsorted(cu_seqlens_q.contiguous(), numbers, right=True) - 1
    lengths = arguments.tensor("lengths", lengths)
    return select(_FAST_NAMES, score, topk, lengths, row_starts, page_table=page_table_size_1, table_rows=owners)


def fast_topk_transform_ragged_fused(
    score: Tensor, lengths: Tensor, topk_indices_offset: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """`fast_topk` with `topk_indices_offset[r]` added to the positions of row r."""
    offsets = arguments.tensor("topk_indices_offset", topk_indices_offset)
    return select(_FAST_NAMES, score, topk, arguments.tensor("lengths", lengths), row_starts, offsets=offsets)


def topk_transform_paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
) -> None:
    """`ragged_topk` through a page table, in place. k is the last dimension of `out_page_indices`.

    `out_raw_indices` gets the positions themselves, in the same order, from a second launch.
    """
    k, out = arguments.columns("out_page_indices", out_page_indices), out_page_indices
    lengths, table = arguments.tensor("seq_lens", seq_lens), arguments.tensor("page_tables", page_tables)
    if out_raw_indices is not None:
        tensors = {"scores": arguments.tensor("scores", scores), "lengths": lengths, "page_table": table, "out": out}
        per_row.check_second_output(_PAGED_NAMES, "out_raw_indices", out_raw_indices, torch.int32, **tensors)
    select(_PAGED_NAMES, scores, k, lengths, page_table=table, page_size=page_size, out=out)
    if out_raw_indices is not None:
        select(_RAW_NAMES, scores, k, lengths, out=out_raw_indices)


def plan_topk_v2(seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None) -> Tensor:
    """Stands in for a plan, which `topk_transform_paged_v2` here does not need: `out` as it is, or else zeros.

    SGLang's own kernels cannot run from it.
    """
    per_row.check_integers("seq_lens", seq_lens)
    if seq_lens.ndim != 1:
        raise ValueError(f"seq_lens must have one dimension, got {list(seq_lens.shape)}")
    arguments.integer("static_threshold", static_threshold, -LARGEST_INT32 - 1, LARGEST_INT32)
    return seq_lens.new_zeros(seq_lens.shape[0] + 1, 2) if out is None else arguments.tensor("out", out)


def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """`topk_transform_paged`. Without `page_tables`, `out_page_indices` gets the positions themselves.

    `metadata` is not read, and the two flags change no result: ties always go to the lower position.
    """
    arguments.tensor("metadata", metadata)
    arguments.flag("deterministic", deterministic)
    arguments.flag("trigger_at_entry", trigger_at_entry)
    if page_tables is not None:
        return topk_transform_paged(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices)
    if out_raw_indices is not None:
        raise ValueError("out_raw_indices needs page_tables, got none")
    arguments.integer("page_size", page_size, 1, LARGEST_INT32)
    k = arguments.columns("out_page_indices", out_page_indices)
    select(_PAGED_NAMES, scores, k, arguments.tensor("seq_lens", seq_lens), out=out_page_indices)


def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """`fast_topk_transform_ragged_fused` into `out_indices`, whose last dimension is k."""
    arguments.flag("deterministic", deterministic)
    k = arguments.columns("out_indices", out_indices)
    lengths, offsets = arguments.tensor("seq_lens", seq_lens), arguments.tensor("out_offsets", out_offsets)
    select(_RAGGED_NAMES, scores, k, lengths, row_starts, offsets=offsets, out=out_indices)


def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """`topk_transform_paged` from each row's start, through row `row_to_batch[r]` of the table, or else row r."""
    arguments.flag("deterministic", deterministic)
    k, table = arguments.columns("out_page_indices", out_page_indices), arguments.tensor("page_tables", page_tables)
    lengths, starts = arguments.tensor("seq_lens", seq_lens), arguments.tensor("row_starts", row_starts)
    select(_PAGED_NAMES, scores, k, lengths, starts, None, None, table, page_size, row_to_batch, out_page_indices)
