"""Lengths, starts, offsets and page tables of `ragged_topk`. No number in them is trusted."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INF, NAN, randint, randn

from sparse.sparse_support import checked, selected

pytestmark = pytest.mark.contract
I32_MAX = 2**31 - 1


@pytest.fixture
def scores(device):
    return torch.tensor([[9.0, 1, 5, 7, 3, 8]], device=device).expand(3, -1)


def test_positions_count_from_the_start(scores):
    assert selected(scores, 2, lengths=[6, 3, 1]).tolist() == [[0, 5], [0, 2], [0, -1]]
    assert selected(scores, 2, starts=[1, 1, 5], lengths=[9, 3, 9]).tolist() == [[2, 4], [1, 2], [0, -1]]
    assert selected(scores, 2, starts=[1, -2, 4], ends=[5, 2, 3]).tolist() == [[1, 2], [2, 3], [-1, -1]]


def test_offsets_leave_the_padding(scores):
    found = selected(scores, 2, lengths=[6, 1, 6], offsets=[100, 200, I32_MAX - 2])
    assert found.tolist() == [[100, 105], [200, -1], [I32_MAX - 2, -1]]


def test_a_page_table(scores):
    table = [[7, 4, 1], [2, -1, 0]]
    assert selected(scores, 3, page_table=table, page_size=2).tolist() == [[14, 9, 3], [4, -1, 1], [-1] * 3]
    found = selected(scores, 3, page_table=table, table_rows=[1, -1, 0], lengths=[6, 6, 2])
    assert found.tolist() == [[2, -1, -1], [-1] * 3, [7, 4, -1]]


def test_a_page_table_may_be_empty_or_have_any_strides(scores, device):
    for shape in [(0, 4), (3, 0)]:
        assert (selected(scores, 2, page_table=torch.zeros(shape, dtype=torch.int32, device=device)) == -1).all()
    checked(scores, 3, page_table=randint(0, 99, 12, 6, device=device).T[::2, ::2])


@pytest.mark.parametrize("past_the_end", [NAN, INF])
@pytest.mark.parametrize(("columns", "k"), [(3000, 512), (33001, 2048)])
def test_lengths_around_k_and_out_of_range(device, columns, k, past_the_end):
    lengths = [-1, 0, 1, k - 1, k, k + 1, columns - 1, columns, columns + 1, I32_MAX, -I32_MAX - 1]
    scores = randn(len(lengths), columns)
    scores[torch.arange(columns) >= torch.tensor(lengths)[:, None]] = past_the_end
    checked(scores.to(device), k, lengths=lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("length", [130, 9000])
def test_nothing_beside_a_window_competes(device, dtype, length):
    starts, more = torch.cartesian_prod(torch.arange(4), torch.arange(4)).T
    columns = torch.arange(length + 16)
    scores = randn(16, len(columns), dtype=dtype)
    scores[(columns < starts[:, None]) | (columns >= (starts + length + more)[:, None])] = INF
    scores[range(16), starts], scores[range(16), starts + length + more - 1] = 9, 9
    checked(scores.to(device), 64, starts=starts.to(device), lengths=(length + more).to(device))


def test_a_mixed_batch_through_pages_on_a_few_rows(device):
    table = randint(0, 9999, 2, 625, device=device).int()
    options = {"lengths": [40000, 1000, 0, 8193], "table_rows": [1, 1, 0, 0], "page_size": 64}
    checked(randn(4, 40000, device=device), 512, page_table=table, **options)


@settings(max_examples=60)
@given(st.data())
def test_any_numbers(device, data):
    rows, columns = 4, 40

    def numbers(*shape, usual=columns):
        dtype = data.draw(st.sampled_from([torch.int32, torch.int64]))
        extremes = [I32_MAX, I32_MAX - 9, -I32_MAX, -I32_MAX - 1, 2**30]
        extremes += [2**32 + 3, -(2**32) + 3, 2**63 - 1] * (dtype == torch.int64)
        each, count = st.one_of(*[st.integers(-3, usual + 3)] * 3, st.sampled_from(extremes)), torch.Size(shape).numel()
        drawn = data.draw(st.lists(each, min_size=count, max_size=count))
        return torch.tensor(drawn, dtype=dtype, device=device).view(shape)

    options = {"starts": numbers(rows, usual=9), data.draw(st.sampled_from(["lengths", "ends"])): numbers(rows)}
    if page_size := data.draw(st.sampled_from([0, 1, 7, 64, 2**30, I32_MAX])):
        options |= {"page_table": numbers(3, 5), "page_size": page_size, "table_rows": numbers(rows, usual=1)}
    else:
        options["offsets"] = numbers(rows)
    checked(randn(rows, columns, device=device), data.draw(st.integers(1, 45)), **options)
