"""`verify`, for speculative decoding."""

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.ops.sampling.call import SAMPLE_NAMES, flattened
from aiter_lite.ops.sampling.declaration import VERIFY
from aiter_lite.ops.sampling.edits import Edits, LogitBias, Penalties, checked_edits
from aiter_lite.ops.sampling.options import MAX_DRAFTS, count_columns, filter_options, random_options

_NO_EDITS = Edits()


def verify(
    logits: Tensor,
    draft_tokens: Tensor,
    *,
    draft_probs: Tensor | None = None,
    row_starts: Tensor | None = None,
    max_drafts: int | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    order: str = "transformers",
    slots: Tensor | None = None,
    bitmask: Tensor | None = None,
    bitmask_rows: Tensor | None = None,
    logit_bias: LogitBias | None = None,
    penalties: Penalties | None = None,
) -> tuple[Tensor, Tensor]:
    """Checks each request's n drafts, and returns int64 tokens [B, n + 1] and int32 counts [B].

    The tokens are the accepted drafts, one more token, and then -1. The counts say how many are not -1.
    Without `draft_probs`, a draft is accepted if it is the token that `sample` draws for its row.

    Args:
        logits: [B, n + 1, V], where row j follows j drafts. It draws with `offset + j`, and its penalties count them.
        draft_tokens: [B, n], int32 or int64, with n up to 256. One out of range ends its request's drafts.
        draft_probs: float32 [B, n, V], the q that the drafts were drawn from. Draft d is then accepted with
            probability min(1, p(d) / q(d)), and after a rejection the token comes from max(p - q, 0).
        row_starts: [B + 1], where each request's rows begin in flat inputs. `logits` is then [R, V], `draft_tokens`
            [R] is the token that each row follows, and an `offset` tensor [R] gives each row's own.
        max_drafts: n, for flat inputs. A request's further rows are ignored.
        out: a (tokens, counts) pair to write to and return. The tokens may be int32.
        bitmask_rows: has an entry for each row of the logits. Without it, so has `bitmask`.

    The other arguments are those of `sample`, for each request.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(verify, logits, locals())
    count_columns("logits", logits)
    arguments.tensor("draft_tokens", draft_tokens)
    if row_starts is None:
        requests, n = _dense_sizes(logits, draft_probs, max_drafts)
    else:
        requests, n = _flat_sizes(logits, draft_probs, max_drafts, row_starts)
    if out is None:
        tokens = torch.empty(requests, n + 1, dtype=torch.int64, device=logits.device)
        counts = torch.empty(requests, dtype=torch.int32, device=logits.device)
    else:
        tokens, counts = arguments.output_tensors(out, ("tokens", "counts"))
    filters = filter_options(temperature, top_k, top_p, min_p, order, slots)
    if row_starts is None:
        bitmask, bitmask_rows = flattened(bitmask, logits.shape[:2], 1), flattened(bitmask_rows, logits.shape[:2])
    edits = checked_edits(bitmask, bitmask_rows, logit_bias, penalties)
    options = (*filters, *random_options(seed, offset, generator, logits, filters[0]), 0, *(edits or _NO_EDITS))
    drafts = draft_tokens, draft_probs, row_starts, n
    VERIFY.run(SAMPLE_NAMES, (logits.dtype, edits is not None), logits, counts, tokens, *options, *drafts)
    return tokens, counts


def _dense_sizes(logits: Tensor, draft_probs: object, max_drafts: object) -> tuple[int, int]:
    if logits.dim() != 3 or not 1 <= logits.shape[1] <= MAX_DRAFTS + 1:
        raise ValueError(
            f"logits must have shape [B, n + 1, V] with n up to {MAX_DRAFTS}, or come with row_starts, "
            f"got {list(logits.shape)}"
        )
    if draft_probs is not None:
        arguments.tensor("draft_probs", draft_probs)
    n = logits.shape[1] - 1
    if max_drafts is not None and arguments.integer("max_drafts", max_drafts, 0, MAX_DRAFTS) != n:
        raise ValueError(f"max_drafts must be None or {n} for logits {list(logits.shape)}, got {max_drafts}")
    return logits.shape[0], n


def _flat_sizes(logits: Tensor, draft_probs: object, max_drafts: object, row_starts: Tensor) -> tuple[int, int]:
    if draft_probs is not None:
        raise ValueError("draft_probs must be None with row_starts: pass logits [B, n + 1, V] to use it")
    if max_drafts is None:
        raise ValueError("max_drafts must be given with row_starts, got None")
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape [R, V] with row_starts, got {list(logits.shape)}")
    if arguments.tensor("row_starts", row_starts).dim() != 1 or row_starts.shape[0] < 1:
        raise ValueError(f"row_starts must have shape [B + 1], got {list(row_starts.shape)}")
    return row_starts.shape[0] - 1, arguments.integer("max_drafts", max_drafts, 0, MAX_DRAFTS)
