"""The reference for `ragged_topk`: a stable sort of each row's window in float64, with Python's integers."""

import torch
from torch import Tensor

INT32 = range(-(2**31), 2**31)


def ragged_topk(
    scores: Tensor,
    k: int,
    lengths: Tensor | None = None,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
) -> Tensor:
    """On the device of the scores."""
    rows, columns = scores.shape
    first, added, entries = _listed(starts, [0] * rows), _listed(offsets, [0] * rows), _listed(table_rows, range(rows))
    last = _listed(ends, [columns] * rows)
    if lengths is not None:
        last = [start + min(length, INT32[-1]) for start, length in zip(first, lengths.tolist(), strict=True)]
    expected = torch.full((rows, k), -1, device=scores.device)
    for row, (start, end, offset, entry) in enumerate(zip(first, last, added, entries, strict=True)):
        if start not in INT32[1:] or offset not in INT32[1:-1]:
            continue
        window = scores[row, max(start, 0) : min(max(end, 0), columns)].double()
        order = window.where(window == window, -torch.inf).add(0.0).sort(descending=True, stable=True).indices
        results = order[:k].sort().values + (max(start, 0) - start + offset)
        results[results > INT32[-1]] = -1
        if page_table is not None:
            results = _slots(page_table[entry : entry + 1] if entry >= 0 else page_table[:0], page_size, results)
        expected[row, : len(results)] = results
    return expected.int()


def _listed(numbers: Tensor | None, otherwise: list[int] | range) -> list[int]:
    return list(otherwise) if numbers is None else numbers.tolist()


def _slots(own_pages: Tensor, page_size: int, positions: Tensor) -> Tensor:
    """`own_pages` is one row of the table, or none."""
    pages = torch.cat([own_pages.flatten().long(), positions.new_tensor([-1])])
    page = pages[(positions // page_size).clamp(-1, len(pages) - 1)]
    slots = page.clamp(0, 2**31) * page_size + positions % page_size
    return slots.where((page >= 0) & (slots <= INT32[-1]), -1)
