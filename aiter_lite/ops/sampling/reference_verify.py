"""For the reference: speculative decoding."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from aiter_lite.harness.compare import require
from aiter_lite.ops.sampling.reference_distribution import MASS_TOLERANCE, Distribution
from aiter_lite.ops.sampling.reference_rows import ACCEPTANCE, AFTER_DRAFTS, DRAW, INF, Rows

_RESOLUTION = 2.0**-38  # of a probability that is drawn from


def check_verify(
    logits: Tensor,
    draft_tokens: Tensor,
    tokens: Tensor,
    counts: Tensor,
    *,
    draft_probs: Tensor | None = None,
    row_starts: Tensor | None = None,
    max_drafts: int | None = None,
    **options: Any,
) -> None:
    """Raises AssertionError unless `verify` could return these. With a seed, each verdict and token is the very one."""
    columns, tokens, counts = logits.shape[-1], tokens.long(), counts.long()[:, None]
    first_rows, drafts, has_rows = _requests(logits, draft_tokens, row_starts, max_drafts)
    if tokens.shape != drafts.shape or len(counts) != len(drafts):
        raise AssertionError(f"shapes differ: got {list(tokens.shape)}, expected {list(drafts.shape)}")
    places = torch.arange(drafts.shape[1], device=logits.device)
    longest = ((drafts >= 0).sum(1, keepdim=True) + 1) * has_rows
    require((counts >= has_rows) & (counts <= longest), "counts are out of range", counts, longest)
    expected = drafts.where(places < counts - 1, tokens.clamp(0, columns - 1)).where(places < counts, -1)
    require(tokens == expected, "tokens are not the drafts, one more and -1", tokens, expected)
    requests, steps = (places < counts).nonzero().unbind(1)
    if len(requests) == 0:
        return

    numbers = first_rows[requests] + steps
    rows = Rows(logits[requests, steps] if row_starts is None else logits[numbers], options, requests, numbers)
    drafted = torch.zeros_like(rows.logits, dtype=torch.int64)
    drafted.scatter_add_(1, drafts[requests].clamp(min=0), (places < steps[:, None]).long())
    distribution = Distribution(rows.edited(drafted), **rows.filters())
    offset = options.get("offset")
    own_offsets = row_starts is not None and isinstance(offset, Tensor) and offset.dim() > 0
    token, draft = tokens[requests, steps, None], drafts[requests, steps, None]
    accepted = steps[:, None] < counts[requests] - 1

    def uniforms(purpose: int) -> Tensor:
        return rows.uniforms(purpose, steps, own_offsets)[:, None]

    def check(holds: Tensor, problem: str, wanted: Tensor) -> None:
        by_request = torch.ones_like(tokens, dtype=torch.bool).index_put_((requests, steps), holds[:, 0])
        require(by_request, problem, tokens, tokens.index_put((requests, steps), wanted[:, 0]))

    drawn, wanted = distribution.draws(token, uniforms(DRAW if draft_probs is None else AFTER_DRAFTS))
    if draft_probs is None or drafts.shape[1] == 1:
        check(drawn, "tokens differ", wanted)
        check(accepted | (token != draft), "a draft that was drawn is not accepted", wanted)
        return

    q = draft_probs[requests, steps.clamp(max=drafts.shape[1] - 2)].double().nan_to_num(0, INF, 0).clamp(min=0)
    low, high = distribution.prob_bounds()
    low = (low - _RESOLUTION).clamp(min=0)
    least, most, proposed = (values.gather(1, draft.clamp(min=0)) for values in (low, high, q))
    share = uniforms(ACCEPTANCE)
    may_accept = (most > 0) & ((share * proposed < most) | share.isnan())
    must_accept = (draft >= 0) & (share.nan_to_num(1) * proposed < least)
    check(may_accept.where(accepted, ~must_accept), "verdicts differ", draft.where(~accepted, -1))

    low, high = (low - q).clamp(min=0), (high - q).clamp(min=0)
    recovered, likeliest = _draws_by_index(low, high, token, uniforms(AFTER_DRAFTS))
    may_be_empty = (draft < 0) | (low.sum(1, keepdim=True) == 0)
    right = accepted | (draft >= 0) & recovered | may_be_empty & drawn
    check(right, "the last tokens differ", wanted.where(may_be_empty, likeliest).where(~accepted, draft))


def _requests(
    logits: Tensor, draft_tokens: Tensor, row_starts: Tensor | None, max_drafts: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each one's first row, [B]; its drafts and then -1, [B, n + 1]; and whether it has any row, [B, 1]."""
    given = draft_tokens.tolist()
    if row_starts is None:
        n = logits.shape[1] - 1
        firsts: list[int] = [request * (n + 1) for request in range(len(logits))]
    else:
        n, bounds = max_drafts or 0, row_starts.tolist()
        spans = [(start, min(end, len(logits), start + n + 1)) for start, end in pairwise(bounds)]
        firsts = [start if 0 <= start < end else -1 for start, end in spans]
        given = [given[start + 1 : end] if 0 <= start < end else [] for start, end in spans]
    padded = [own + [-1] * (n + 1 - len(own)) for own in given]
    drafts = torch.tensor(padded, dtype=torch.int64, device=logits.device).reshape(-1, n + 1)
    has_ended = ((drafts < 0) | (drafts >= logits.shape[-1])).cumsum(1) > 0
    first_rows = drafts.new_tensor(firsts)
    return first_rows, drafts.where(~has_ended, -1), first_rows[:, None] >= 0


def _draws_by_index(low: Tensor, high: Tensor, token: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Whether some weights between these bounds give the token at that share of their running sum, and one they do."""
    running = high.cumsum(1)
    own_low, own_high = low.gather(1, token), high.gather(1, token)
    through_low, through_high = low.cumsum(1).gather(1, token), running.gather(1, token)
    after_low, after_high = low.sum(1, keepdim=True) - through_low, running[:, -1:] - through_high
    reached = through_high >= (share - MASS_TOLERANCE) * (through_high + after_low)
    first = through_low - own_low <= (share + MASS_TOLERANCE) * (through_low - own_low + own_high + after_high)
    expected = torch.searchsorted(running, share.nan_to_num(0.5) * running[:, -1:])
    return (own_high > 0) & (reached & first | share.isnan()), expected
