"""`ragged_topk` in plain torch."""

import torch
from torch import Tensor

from aiter_lite.backends.portable import BELOW_ANY_KEY, in_range, keys_of, write
from aiter_lite.core.arguments import LARGEST_INT32
from aiter_lite.ops.sparse.declaration import RaggedArgs, RaggedKey

LOWEST_INT32 = -LARGEST_INT32 - 1


def ragged_topk(key: RaggedKey, args: RaggedArgs) -> None:
    rows, columns = args.scores.shape
    device = args.scores.device

    def numbers(given: Tensor | None, otherwise: int) -> Tensor:
        if given is None:
            return torch.full((rows, 1), otherwise, device=device)
        return given.long().clamp(LOWEST_INT32, LARGEST_INT32)[:, None]

    start, offset, column = numbers(args.starts, 0), numbers(args.offsets, 0), torch.arange(columns, device=device)
    end = numbers(args.ends, columns) if args.lengths is None else start + numbers(args.lengths, 0)
    outside = (column < start) | (column >= end)
    best = keys_of(args.scores.float().contiguous()).masked_fill(outside, BELOW_ANY_KEY).topk(min(args.k, columns))
    winners = best.indices.masked_fill(best.values == BELOW_ANY_KEY, columns).sort().values
    results = winners - start + offset
    is_wild = (start == LOWEST_INT32) | (offset == LOWEST_INT32) | (offset == LARGEST_INT32)
    results = results.masked_fill((winners == columns) | (results > LARGEST_INT32) | is_wild, -1)
    if args.page_table is not None:
        table_rows = torch.arange(rows, device=device) if args.table_rows is None else args.table_rows
        results = _look_up(args.page_table, table_rows, args.page_size, results)
    write((args.out, torch.cat([results, results.new_full((rows, args.k - results.shape[1]), -1)], 1)))


def _look_up(table: Tensor, table_rows: Tensor, page_size: int, positions: Tensor) -> Tensor:
    if not table.numel():
        return torch.full_like(positions, -1)
    row, column = in_range(table_rows, len(table))[:, None], in_range(positions // page_size, table.shape[1])
    pages = in_range(table[row.clamp(min=0), column.clamp(min=0)], 2**31)
    slots = pages * page_size + positions % page_size
    return slots.masked_fill((row < 0) | (column < 0) | (pages < 0) | (slots > LARGEST_INT32), -1)
