"""`mask_logits` and `sampling_probs` in Triton, once `filter_rows` has listed the tokens of each row with a filter."""

import triton
import triton.language as tl

from aiter_lite.backends.triton_math import INF, widened
from aiter_lite.ops.sampling.options import MAX_COLUMNS
from aiter_lite.ops.sampling.triton_filters import kept_of
from aiter_lite.ops.sampling.triton_select import exponents, load, stays, weight_of

PAST_ANY_TOKEN = tl.constexpr(MAX_COLUMNS)


@triton.jit
def find_last_kept(
    values: tl.tensor,
    tokens: tl.tensor,
    list_stride: tl.tensor,
    counts: tl.tensor,
    floors: tl.tensor,
    nuclei: tl.tensor,
    half_maxima: tl.tensor,
    factors: tl.tensor,
    last_logits: tl.tensor,
    last_tokens: tl.tensor,
    totals: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A program for each row. It gives the last logit and token that `stays` lets through, and the weight of all."""
    row = tl.program_id(0).to(tl.int64)
    first, count, floor = row * list_stride, tl.load(counts + row), tl.load(floors + row)
    values, tokens = values + 2 * first, tokens + first
    token, logit, mass = tl.full([], PAST_ANY_TOKEN, tl.int32), floor, tl.load(nuclei + row)  # if there is no list
    if count > 0:
        half_max, factor = tl.load(half_maxima + row), tl.load(factors + row)
        mass, place = kept_of(values, count, list_stride, floor, mass, half_max, factor, TILE)
        if place < 0:
            place = _worst(values, count, floor, TILE)
        token, logit = tl.load(tokens + place), tl.load(values + place)
    tl.store(last_tokens + row, token)
    tl.store(last_logits + row, logit)
    tl.store(totals + row, weight_of(mass))


@triton.jit(do_not_specialize=["tiles"])
def write_kept(
    logits: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    half_maxima: tl.tensor,
    factors: tl.tensor,
    last_logits: tl.tensor,
    last_tokens: tl.tensor,
    totals: tl.tensor,
    tiles: tl.tensor,
    AS_PROBABILITIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program for each tile of a row."""
    row, tokens = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    stored = tl.load(logits + row * stride + tokens, tokens < columns)
    is_kept = stays(widened(stored), tokens, tl.load(last_logits + row), tl.load(last_tokens + row))
    if AS_PROBABILITIES:
        weights = tl.exp(exponents(widened(stored), tl.load(half_maxima + row), tl.load(factors + row)))
        written = tl.where(is_kept, weights / tl.load(totals + row), 0.0)
    else:
        written = tl.where(is_kept, stored, tl.full([TILE], -INF, tl.float32).to(stored.dtype))
    tl.store(out + row * out_stride + tokens, written, tokens < columns)


@triton.jit
def _worst(values: tl.tensor, count: tl.tensor, floor: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Its place, among those from `floor` up."""
    worst, last = tl.full([TILE], INF, tl.float32), tl.full([TILE], -1, tl.int32)
    for start in range(0, count, TILE):
        places = start + tl.arange(0, TILE)
        x = load(values, places, count)
        is_worse = (x <= worst) & (x >= floor)
        worst, last = tl.where(is_worse, x, worst), tl.where(is_worse, places, last)
    return tl.max(tl.where(worst == tl.min(worst), last, -1))
