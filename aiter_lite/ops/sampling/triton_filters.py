"""The filters in Triton, by the rules of kernels/sampling/rules.h."""

import triton
import triton.language as tl

from aiter_lite.backends.triton_math import INF, LARGEST, finite
from aiter_lite.ops.sampling.options import ORDERS
from aiter_lite.ops.sampling.triton_select import cutoff, exponents, extremes, key_of, total_mass, value_of
from aiter_lite.ops.sampling.triton_shortlist import gather, keep_best

VLLM, SGLANG = tl.constexpr(ORDERS["vllm"]), tl.constexpr(ORDERS["sglang"])


# It takes seconds to compile, so no caller's size or alignment gets a variant.
@triton.jit(do_not_specialize=["logits", "stride", "columns", "all_chunks", "order", "weighs_unfiltered"])
def filter_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    maxima: tl.tensor,
    chunks: tl.tensor,
    maxima_stride: tl.tensor,
    all_chunks: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    list_stride: tl.tensor,
    factors: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    counts: tl.tensor,
    floors: tl.tensor,
    nuclei: tl.tensor,
    half_maxima: tl.tensor,
    order: tl.tensor,
    weighs_unfiltered: tl.tensor,
    TILE: tl.constexpr,
    STREAM: tl.constexpr,
) -> None:
    """A program for each row, which lists top-k's tokens, or fewer if the other filters need no more.

    It gives their count, min-p's lowest logit, the mass at which top-p ends or else -1, and half the largest logit.
    A row with no filter lists nothing, and on request gives its whole mass. With no slot, its lowest logit is NaN.
    """
    row = tl.program_id(0).to(tl.int64)
    logits, maxima, chunks = logits + row * stride, maxima + row * maxima_stride, chunks + row * maxima_stride
    values, tokens = values + 2 * row * list_stride, tokens + row * list_stride
    k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
    _, top = extremes(maxima, all_chunks, -INF, INF, TILE)
    half_max, factor, lowest = finite(top) * 0.5, tl.load(factors + row), tl.full([], -LARGEST, tl.float32)

    count, floor, nucleus = tl.full([], 0, tl.int32), tl.where(k > 0, lowest, float("nan")), tl.full([], -1, tl.int64)
    if (top > -INF) & (k > 0) & has_filter(k, top_p, min_p, columns):
        if min_p > 0:
            floor = _lowest_reaching(tl.log(min_p), top, half_max, factor)

        # The nucleus is a share of the row's mass or of top-k's, from `counted` up.
        is_of_row, counted = (k == columns) | (order == SGLANG), tl.where(order == VLLM, floor, lowest)
        share = (top_p * 2.0**62).to(tl.int64)
        share -= share >> 24  # float32 may have rounded it up, and 0.3 should keep three of ten equals
        if (top_p < 1) & is_of_row:
            nucleus = share_of(total_mass(logits, columns, counted, half_max, factor, STREAM), share)

        least, last_chunk = lowest, all_chunks
        if k < all_chunks:
            least, last_chunk, _count = cutoff(maxima, all_chunks, None, k - 1, half_max, factor, False, TILE)
        elif nucleus >= 0:  # noqa: SIM102, since Triton would evaluate both sides of an `and`
            if nucleus <= total_mass(maxima, all_chunks, lowest, half_max, factor, TILE):
                least, last_chunk, _mass = cutoff(maxima, all_chunks, None, nucleus, half_max, factor, True, TILE)
        needed = tl.where((top_p == 1) | is_of_row, floor, counted)
        if least < needed:
            least, last_chunk = needed, all_chunks
        count = gather(logits, columns, maxima, all_chunks, least, last_chunk, chunks, values, tokens, False, TILE)
        count = keep_best(values, tokens, count, list_stride, k, TILE)
        if (top_p < 1) & ~is_of_row:
            nucleus = share_of(total_mass(values, count, counted, half_max, factor, TILE), share)
    elif weighs_unfiltered != 0:
        nucleus = total_mass(logits, columns, lowest, half_max, factor, STREAM)

    tl.store(counts + row, count)
    tl.store(floors + row, floor)
    tl.store(nuclei + row, nucleus)
    tl.store(half_maxima + row, half_max)


@triton.jit
def has_filter(k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (k < columns) | (top_p < 1) | (min_p > 0)


@triton.jit
def kept_of(
    values: tl.tensor,
    count: tl.tensor,
    spare: tl.tensor,
    floor: tl.tensor,
    nucleus: tl.tensor,
    half_max: tl.tensor,
    factor: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mass of what stays of a list. And the place where top-p ends it, or -1 if only the floor does."""
    mass, place = total_mass(values, count, floor, half_max, factor, TILE), tl.full([], -1, tl.int32)
    if (nucleus >= 0) & (nucleus <= mass):
        _value, place, mass = cutoff(values, count, spare, nucleus, half_max, factor, True, TILE)
    return mass, place


@triton.jit
def share_of(mass: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """`mass` * `fraction` / 2^62. The product is taken in halves."""
    mass_high, mass_low, high, low = mass >> 31, mass & 0x7FFFFFFF, fraction >> 31, fraction & 0x7FFFFFFF
    return mass_high * high + (mass_high * low >> 31) + (mass_low * high >> 31)


@triton.jit
def _lowest_reaching(exponent: tl.tensor, top: tl.tensor, half_max: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The lowest finite logit with at least that exponent."""
    low, high = key_of(tl.full([], -LARGEST, tl.float32)), key_of(top)
    while low < high:
        step = (high - low) // 256 + 1
        keys = tl.minimum(low + step * tl.arange(1, 257) - 1, high)
        low += step * tl.sum((exponents(value_of(keys), half_max, factor) < exponent).to(tl.int32))
        high = tl.minimum(low + step - 1, high)
    return value_of(high)
