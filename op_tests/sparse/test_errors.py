"""Bad arguments of `ragged_topk` are named, and nothing is written."""

import pytest
import torch
from support import is_untouched, poisoned, randn, refuses

from aiter_lite import ragged_topk

I32 = torch.int32
ROW, TABLE = torch.zeros(3, dtype=I32), torch.zeros(3, 4, dtype=I32)
REFUSALS = [
    ({"scores": [[1.0]]}, TypeError, "scores must be a"),
    ({"scores": torch.zeros(9)}, ValueError, "scores must have shape [R, L] with L up to 2^24, got [9]"),
    ({"scores": torch.zeros(3, 9).double()}, TypeError, "scores must have dtype"),
    ({"k": 0}, ValueError, "k must be"),
    ({"k": 2.0}, TypeError, "k must be"),
    ({"lengths": [1, 2, 3]}, TypeError, "lengths must be a"),
    ({"lengths": ROW.float()}, TypeError, "lengths must have dtype torch.int32 or torch.int64"),
    ({"starts": ROW[:2]}, ValueError, "starts must have"),
    ({"offsets": TABLE}, ValueError, "offsets must have"),
    ({"lengths": ROW, "ends": ROW}, ValueError, "lengths and ends both say where a row ends"),
    ({"offsets": ROW, "page_table": TABLE}, ValueError, "offsets and page_table both say"),
    ({"page_size": 64}, ValueError, "page_size needs a page_table"),
    ({"table_rows": ROW}, ValueError, "table_rows needs a page_table"),
    ({"page_table": TABLE, "page_size": 0}, ValueError, "page_size must be"),
    ({"page_table": ROW}, ValueError, "page_table must have two dimensions"),
    ({"page_table": TABLE.short()}, TypeError, "page_table must have dtype"),
    ({"out": TABLE[:, :2].long()}, TypeError, "out must have dtype torch.int32"),
    ({"out": TABLE}, ValueError, "out must have shape"),
    ({"out": torch.zeros(2, 3, dtype=I32).T}, ValueError, "out must have"),
]


@pytest.mark.parametrize(("changes", "exception", "message"), REFUSALS)
def test_a_bad_argument_is_named(place, changes, exception, message):
    out = poisoned(3, 2, dtype=I32, device=place)
    changes = {name: value.to(place) if isinstance(value, torch.Tensor) else value for name, value in changes.items()}
    with refuses(exception, message):
        ragged_topk(**{"scores": randn(3, 9, device=place), "k": 2, "out": out} | changes)
    assert is_untouched(out)


def test_too_long_a_row_is_refused(place):
    with refuses(ValueError, "L up to 2^24, got [1, 16777217]"):
        ragged_topk(torch.zeros(1, 1, device=place).expand(1, 2**24 + 1), 1)


def test_out_shares_no_memory(place):
    scores, out = randn(3, 9, device=place), poisoned(3, 2, dtype=I32, device=place)
    with refuses(ValueError, "out must have memory of its own, got that of lengths"):
        ragged_topk(scores, 2, out[:, 0], out=out)
    with refuses(ValueError, "out must have memory of its own, got that of scores"):
        ragged_topk(scores, 2, out=scores.view(I32)[:, :2])
    assert is_untouched(out)
