"""The draw in Triton. Each kernel has a program for each row, and writes its token and logprob, or probability."""

import triton
import triton.language as tl

from aiter_lite.backends.triton_math import INF, LARGEST, at_least, finite, widened, without_nan
from aiter_lite.ops.sampling.triton_filters import has_filter, kept_of, share_of
from aiter_lite.ops.sampling.triton_select import cutoff, exponents, extremes, total_mass, walk, weight_of

# No output's layout gets a variant of these large kernels.
_GIVEN = ["fractions", "out_tokens", "out_tokens_stride", "out", "out_stride", "as_probability"]


@triton.jit(do_not_specialize=_GIVEN)
def draw_from_lists(
    values: tl.tensor,
    tokens: tl.tensor,
    list_stride: tl.tensor,
    counts: tl.tensor,
    floors: tl.tensor,
    nuclei: tl.tensor,
    half_maxima: tl.tensor,
    factors: tl.tensor,
    fractions: tl.tensor,
    out_tokens: tl.tensor,
    out_tokens_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    as_probability: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Best token first, among those that `filter_rows` has listed."""
    row = tl.program_id(0).to(tl.int64)
    first, count = row * list_stride, tl.load(counts + row)
    values, tokens = values + 2 * first, tokens + first
    half_max, factor = tl.load(half_maxima + row), tl.load(factors + row)
    token, logit, mass = tl.full([], 0, tl.int32), tl.full([], -INF, tl.float32), tl.full([], 0, tl.int64)
    if count > 0:
        floor, nucleus = tl.load(floors + row), tl.load(nuclei + row)
        mass, _end = kept_of(values, count, list_stride, floor, nucleus, half_max, factor, TILE)
        drawn = share_of(mass, tl.load(fractions + row))
        logit, place, _through = cutoff(values, count, list_stride, drawn, half_max, factor, True, TILE)
        token = tl.load(tokens + place)
    tl.store(out_tokens + row * out_tokens_stride, token)
    _report(out + row * out_stride, _logprob(logit, half_max, factor, mass), as_probability)


@triton.jit(do_not_specialize=["all_chunks", *_GIVEN])
def draw_by_index(
    logits: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: tl.tensor,
    all_chunks: tl.tensor,
    factors: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    fractions: tl.tensor,
    out_tokens: tl.tensor,
    out_tokens_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    as_probability: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """For the rows that have no filter, or no slot."""
    row = tl.program_id(0).to(tl.int64)
    logits, k, factor = logits + row * stride, tl.load(top_ks + row), tl.load(factors + row)
    if (k == 0) | ~has_filter(k, tl.load(top_ps + row), tl.load(min_ps + row), columns):
        _, top = extremes(maxima + row * maxima_stride, all_chunks, -INF, INF, TILE)
        half_max, none = finite(top) * 0.5, tl.full([], -1, tl.int64)
        token, logit, mass = tl.full([], 0, tl.int32), tl.full([], -INF, tl.float32), none
        if (top > -INF) & (k > 0):
            mass = total_mass(logits, columns, -LARGEST, half_max, factor, TILE)
            drawn = share_of(mass, tl.load(fractions + row))
            token, _through = walk(logits, columns, -LARGEST, top, none, drawn, half_max, factor, True, TILE)
            logit = widened(tl.load(logits + token))
        tl.store(out_tokens + row * out_tokens_stride, token)
        _report(out + row * out_stride, _logprob(logit, half_max, factor, mass), as_probability)


@triton.jit(do_not_specialize=["tokens_stride", "logprobs_stride"])
def write_raw_logprobs(
    logits: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    logprobs: tl.tensor,
    logprobs_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """In place of those of the draw. A logprob of -inf means failure, and stays."""
    row = tl.program_id(0).to(tl.int64)
    logits, logprobs = logits + row * stride, logprobs + row * logprobs_stride
    _, top = extremes(logits, columns, -INF, INF, TILE)
    half_max = finite(top) * 0.5
    mass = total_mass(logits, columns, -LARGEST, half_max, 2.0, TILE)
    logit = without_nan(widened(tl.load(logits + tl.load(tokens + row * tokens_stride))))
    drawn = tl.load(logprobs)
    tl.debug_barrier()
    tl.store(logprobs, tl.where(drawn > -INF, _logprob(logit, half_max, 2.0, mass), drawn))


@triton.jit
def _report(out: tl.tensor, logprob: tl.tensor, as_probability: tl.tensor) -> None:
    tl.store(out, tl.where(as_probability != 0, tl.exp(logprob), logprob))


@triton.jit
def _logprob(logit: tl.tensor, half_max: tl.tensor, factor: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """Only a logit of -inf gets -inf. A search may give either zero for a logit, and neither shows."""
    logprob = at_least(exponents(logit, half_max, factor), -LARGEST) - tl.log(weight_of(mass))
    return tl.where(logit > -INF, tl.where(logprob == 0, 0.0, logprob), logit)
