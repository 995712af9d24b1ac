"""The vocabulary's operators in Triton. Edits, and `verify`'s handling of drafts, are the portable form's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_lite.backends import triton as backend
from aiter_lite.backends.triton import MAX_PROGRAMS, ceil_div, matrix
from aiter_lite.core.arguments import LARGEST_FLOAT32, SMALLEST_NORMAL
from aiter_lite.core.errors import BuildError
from aiter_lite.ops.sampling import portable
from aiter_lite.ops.sampling.args import SampleArgs, TopkArgs, VerifyArgs
from aiter_lite.ops.sampling.declaration import EditableKey, VocabKey
from aiter_lite.ops.sampling.options import Report
from aiter_lite.ops.sampling.portable_edits import edited
from aiter_lite.ops.sampling.portable_rows import Rows
from aiter_lite.ops.sampling.triton_draws import draw_by_index, draw_from_lists, write_raw_logprobs
from aiter_lite.ops.sampling.triton_filters import filter_rows
from aiter_lite.ops.sampling.triton_launches import RowOptions, Shortlists, per_row, row_options, searching, shortlists
from aiter_lite.ops.sampling.triton_masks import find_last_kept, write_kept
from aiter_lite.ops.sampling.triton_topk import RANKED, list_best, write_sorted

STREAM_WARPS = 16  # of a program that reads a whole row


def topk(key: VocabKey, args: TopkArgs) -> None:
    if not (rows := args.rows):
        return
    logits, k = matrix(args.logits, rows), args.top_k
    bits, parts = torch.int32 if logits.itemsize == 4 else torch.int16, ceil_div(k, RANKED.value)
    with backend.written(rows, args.values.view(bits), args.ids) as (values, ids):
        for batch, lists in shortlists(logits, k, args.negate, parts):
            count = len(lists.logits)
            backend.launch(list_best, count, *lists, k, NEGATE=args.negate, **searching(args.device, k))
            listed = lists.values, lists.tokens, lists.list_stride, k
            outputs = *_strided(values[batch]), *_strided(ids[batch])
            backend.launch(write_sorted, count * parts, *_strided(lists.logits.view(bits)), *listed, *outputs)


def sample(key: EditableKey, args: SampleArgs) -> None:
    if not (rows := args.rows):
        return
    with backend.written(rows, args.ids, args.values) as (tokens, values):
        Filtered(_edited(key, args), args, args.slots).draw_into(tokens, values, args.report == Report.PROBABILITY)
        if args.report == Report.RAW_LOGPROB and values is not None:
            logits, tile = matrix(args.logits, rows), backend.tiling_of(args.device).stream
            for batch in backend.batches(rows, MAX_PROGRAMS):
                given = *_strided(logits[batch]), logits.shape[1], *_strided(tokens[batch]), *_strided(values[batch])
                backend.launch(write_raw_logprobs, batch.stop - batch.start, *given, TILE=tile, warps=STREAM_WARPS)


def mask_logits(key: VocabKey, args: SampleArgs) -> None:
    if args.rows:
        with backend.written(args.rows, args.values) as (out,):
            Filtered(matrix(args.logits, args.rows), args, args.slots).keep_into(out, as_probabilities=False)


def sampling_probs(key: EditableKey, args: SampleArgs) -> None:
    if args.rows:
        with backend.written(args.rows, args.values) as (out,):
            Filtered(_edited(key, args), args, args.slots).keep_into(out, as_probabilities=True)


def verify(key: EditableKey, args: VerifyArgs) -> None:
    portable.verify(key, args, lambda x, rows: Filtered(matrix(x, len(x)), args, rows.slot))


class Filtered(NamedTuple):
    """Rows of edited logits, under the filters of a call."""

    logits: Tensor
    args: SampleArgs
    slots: Tensor | None

    def draw(self, fraction: Tensor) -> Tensor:
        self.draw_into(tokens := torch.empty_like(fraction), given=fraction.contiguous())
        return tokens

    def probabilities(self) -> Tensor:
        self.keep_into(out := self.logits.new_empty(self.logits.shape), as_probabilities=True)
        return out

    def draw_into(
        self, tokens: Tensor, values: Tensor | None = None, as_probability: bool = False, given: Tensor | None = None
    ) -> None:
        """With the `given` fractions, or else those of the call's seeds."""
        values = tokens.new_empty(tokens.shape, dtype=torch.float32) if values is None else values
        has_filter, tile = self._has_filter, backend.tiling_of(tokens.device).stream
        for batch, lists in shortlists(self.logits, self._most_listed):
            count = len(lists.logits)
            fractions = tokens.new_empty(count, dtype=torch.int64) if given is None else given[batch]
            options = row_options(self.args, self.slots, batch, fractions if given is None else None)
            out = fractions, *_strided(tokens[batch]), *_strided(values[batch]), int(as_probability)
            if has_filter is not False:
                listed = self._listed(lists, options)
                backend.launch(draw_from_lists, count, *listed, *out, **self._searching)
            if not has_filter:
                rows = lists.logits, lists.stride, lists.columns, lists.maxima, lists.maxima_stride, lists.all_chunks
                backend.launch(draw_by_index, count, *rows, *options, *out, TILE=tile, warps=STREAM_WARPS)

    def keep_into(self, out: Tensor, as_probabilities: bool) -> None:
        tile, done = backend.tiling_of(out.device).stream, 0
        tiles = ceil_div(out.shape[1], tile)
        try:
            for batch, lists in shortlists(self.logits, self._most_listed):
                options = row_options(self.args, self.slots, batch)
                listed = self._listed(lists, options, weighs_unfiltered=as_probabilities)
                last = per_row(out, count := len(lists.logits), torch.float32, torch.int32, torch.float32)
                backend.launch(find_last_kept, count, *listed, *last, **self._searching)
                rows = lists.logits, lists.stride, lists.columns, *_strided(out[batch])
                given = *rows, listed.half_maxima, listed.factors, *last, tiles
                backend.launch(write_kept, count * tiles, *given, AS_PROBABILITIES=as_probabilities, TILE=tile)
                done = batch.stop
        except BuildError as error:
            if done:  # `out` may be the logits, which no other form must filter again
                raise RuntimeError(f"Only the first {done} rows are written. {error}") from error
            raise

    def _listed(self, lists: Shortlists, options: RowOptions, weighs_unfiltered: bool = False) -> "Listed":
        count, stream = len(lists.logits), backend.tiling_of(lists.logits.device).stream
        counts, floors, nuclei, half_maxima = found = per_row(
            lists.logits, count, torch.int32, torch.float32, torch.int64, torch.float32
        )
        given = *lists, *options, *found, self.args.order, int(weighs_unfiltered)
        backend.launch(filter_rows, count, *given, STREAM=stream, **self._searching)
        return Listed(
            lists.values, lists.tokens, lists.list_stride, counts, floors, nuclei, half_maxima, options.factors
        )

    @property
    def _most_k(self) -> int:
        """As far as the host can tell."""
        temperature, k, columns = self.args.temperature, self.args.top_k, self.logits.shape[1]
        if not isinstance(temperature, Tensor) and temperature == 0:
            return 1
        return min(k, columns) if isinstance(k, int) and k > 0 else columns

    @property
    def _has_filter(self) -> bool | None:
        """None if only the device can tell, for each row."""
        temperature, top_p, min_p = self.args.temperature, self.args.top_p, self.args.min_p
        if self._most_k < self.logits.shape[1] or _within(top_p, 0, 1 - 2**-24) or _within(min_p, SMALLEST_NORMAL, 1):
            return True
        lacks_k = _within(temperature, SMALLEST_NORMAL, LARGEST_FLOAT32) and not isinstance(self.args.top_k, Tensor)
        return False if lacks_k and _within(top_p, 1, 1) and _within(min_p, 0, 0) else None

    @property
    def _most_listed(self) -> int:
        return 1 if self._has_filter is False else self._most_k

    @property
    def _searching(self) -> dict[str, int]:
        return searching(self.logits.device, self._most_listed)


class Listed(NamedTuple):
    """What `filter_rows` leaves."""

    values: Tensor
    tokens: Tensor
    list_stride: int
    counts: Tensor
    floors: Tensor
    nuclei: Tensor
    half_maxima: Tensor
    factors: Tensor


def _within(option: Any, least: float, most: float) -> bool:
    return not isinstance(option, Tensor) and least <= option <= most


def _edited(key: EditableKey, args: SampleArgs) -> Tensor:
    return matrix(edited(portable.scores(args), Rows.of(args)) if key.edits else args.logits, args.rows)


def _strided(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)
