"""A row's grammar mask, bias and penalties in plain torch, with the roundings of kernels/sampling/edits.h."""

import math

import torch
from torch import Tensor

from aiter_lite.backends.portable import in_range, without_nan
from aiter_lite.ops.sampling.edits import MAX_BIASES
from aiter_lite.ops.sampling.options import ORDERS
from aiter_lite.ops.sampling.portable_rows import Rows, integers, rows_of


def edited(x: Tensor, rows: Rows, earlier_drafts: Tensor | None = None) -> Tensor:
    """Takes float32 [rows, V], and the tokens [rows, n] that count besides `counts`, padded with -1."""
    args, columns = rows.args, x.shape[1]
    bias, (penalty, seen) = _bias(rows, columns), _penalties(rows, columns, earlier_drafts)
    first, last = (-penalty, bias) if args.order == ORDERS["sglang"] else (bias, -penalty)
    x, repetition = x + first, rows.real("repetition")
    x = without_nan(torch.where(x > 0, x / repetition, x * repetition).where(seen, x) + last)
    if args.bitmask is None:
        return x
    mask_row = rows.row if args.bitmask_rows is None else integers(args.bitmask_rows, rows.row)
    has_mask = in_range(mask_row, len(args.bitmask)) >= 0
    return x.masked_fill(has_mask & ~_unpacked(args.bitmask, mask_row, columns), -math.inf)


def _penalties(rows: Rows, columns: int, earlier_drafts: Tensor | None) -> tuple[Tensor, Tensor]:
    """What frequency and presence subtract, and the tokens that repetition applies to."""
    args, entry = rows.args, rows.penalty_row
    counts = torch.zeros_like(entry) if args.counts is None else rows_of(args.counts, entry).long()
    if earlier_drafts is not None:
        counts = counts.expand(-1, columns).scatter_add(1, earlier_drafts.clamp(min=0), (earlier_drafts >= 0).long())
    counts = counts.masked_fill(entry < 0, 0)
    seen = counts > 0
    penalty = rows.real("frequency") * counts.float() + rows.real("presence") * seen
    if args.prompt_mask is not None:
        seen = seen | (_unpacked(args.prompt_mask, entry, columns) & (entry >= 0))
    return penalty, seen


def _bias(rows: Rows, columns: int) -> Tensor | float:
    args, slot = rows.args, rows.slot
    if args.bias_ids is None or args.bias_values is None or not args.bias_ids.numel():
        return 0.0
    end = args.bias_ids.shape[-1]
    places = torch.arange(min(end, MAX_BIASES), device=slot.device)
    length = integers(end if args.bias_lengths is None else args.bias_lengths, slot)
    if (starts := args.bias_starts) is None:
        ids, values = rows_of(args.bias_ids, slot), rows_of(args.bias_values, slot)
    else:
        first = in_range(integers(starts, slot), end)
        if args.bias_lengths is None:
            length = (integers(starts, slot + 1).clamp(0, end) - first).where(slot + 1 < len(starts), length)
        length = length.minimum(end - first).masked_fill(first < 0, 0)
        ids, values = (rows_of(each, first + places).view(len(slot), -1) for each in (args.bias_ids, args.bias_values))
    # A scatter may take any of a repeated id's values. So all but the last go to a spare column, as do skipped ones.
    ids, order = (in_range(ids, columns).masked_fill(places >= length, -1) * MAX_BIASES + places).sort()
    ids = ids // MAX_BIASES
    ids = ids.masked_fill(ids == torch.constant_pad_nd(ids[:, 1:], (0, 1), -1), -1)
    return values.new_zeros(len(slot), 1 + columns).scatter_(1, ids + 1, values.gather(1, order))[:, 1:]


def _unpacked(masks: Tensor, entries: Tensor, columns: int) -> Tensor:
    """A flag for each token. Those past the last word are not set."""
    words = rows_of(masks[:, : (columns + 31) // 32], entries)
    words = torch.cat([words, words.new_zeros(len(words), (columns + 31) // 32 - words.shape[1])], 1)
    bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1
    return bits.flatten(1)[:, :columns] != 0
