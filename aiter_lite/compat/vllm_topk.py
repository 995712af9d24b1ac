"""Sparse attention's top-k under vLLM's names, as of its version 0.36. `compat.vllm` exports them."""

from torch import Tensor

from aiter_lite.compat import per_row
from aiter_lite.core import arguments
from aiter_lite.core.arguments import LARGEST_INT64
from aiter_lite.ops.sparse.declaration import check_scores
from aiter_lite.ops.sparse.functions import select

_PER_ROW_NAMES = {
    "scores": "logits",
    "k": "topk_tokens",
    "starts": "cu_seqlen_ks",
    "ends": "cu_seqlen_ke",
    "lengths": "seq_lens",
    "out": "raw_topk_indices",
}
_PERSISTENT_NAMES = {"scores": "logits", "out": "output"}


def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """`ragged_topk` of `logits[r, cu_seqlen_ks[r]:cu_seqlen_ke[r]]`, in place. Indices count from the row's start.

    Only `num_rows` rows are read and written. The strides must be those of `logits`.
    """
    logits = per_row.scores_in_use(logits, "num_rows", num_rows, stride0, stride1)
    rows = logits.shape[0]
    starts = per_row.first_rows("cu_seqlen_ks", cu_seqlen_ks, rows)
    ends = per_row.first_rows("cu_seqlen_ke", cu_seqlen_ke, rows)
    out = per_row.first_rows("raw_topk_indices", raw_topk_indices, rows)
    select(_PER_ROW_NAMES, logits, topk_tokens, None, starts, ends, out=out)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """`top_k_per_row_prefill` from column 0, with `next_n` rows for each of B requests.

    If `seq_lens` is [B, next_n], it has each row's length. If it is [B] or [B, 1], row `b * next_n + j` has
    `seq_lens[b] - next_n + j + 1` columns.
    """
    logits = per_row.scores_in_use(logits, "num_rows", num_rows, stride0, stride1)
    rows, next_n = logits.shape[0], arguments.integer("next_n", next_n, 1, per_row.MOST_DRAFT_ROWS)
    if arguments.tensor("seq_lens", seq_lens).ndim == 2 and seq_lens.shape[1] == next_n:
        lengths = per_row.first_rows("seq_lens", seq_lens.flatten(), rows)
    elif seq_lens.ndim == 2 and 0 < rows <= seq_lens.numel():
        raise ValueError(
            f"seq_lens of shape {list(seq_lens.shape)} could hold the length of each row or of each request: "
            f"pass it as [B, {next_n}] or as [B]"
        )
    else:
        lengths = per_row.draft_lengths("seq_lens", seq_lens, next_n, rows)
    out = per_row.first_rows("raw_topk_indices", raw_topk_indices, rows)
    select(_PER_ROW_NAMES, logits, topk_tokens, lengths, out=out)


def persistent_topk(
    logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor, k: int, max_seq_len: int
) -> None:
    """`ragged_topk` into `output`. `lengths` is [R] or [B, next_n], and is cut to `max_seq_len`.

    `workspace` is neither read nor written.
    """
    check_scores("logits", logits)
    if arguments.integer("max_seq_len", max_seq_len, 0, LARGEST_INT64) < logits.shape[1]:
        logits = logits[:, :max_seq_len]
    cooperative_topk(logits, lengths, output, workspace, k, max_seq_len)


def cooperative_topk(
    logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor, k: int, max_seq_len: int
) -> None:
    """`persistent_topk`, except that `max_seq_len` changes no result."""
    arguments.tensor("workspace", workspace)
    arguments.integer("max_seq_len", max_seq_len, 0, LARGEST_INT64)
    select(_PERSISTENT_NAMES, logits, k, per_row.flattened("lengths", lengths), out=arguments.tensor("output", output))
