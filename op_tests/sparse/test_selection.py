"""`ragged_topk` picks the best k on any bits, in each way that a row's length and k lead to."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, INF, NAN, randn, random_bits

from aiter_lite import ragged_topk
from aiter_lite.harness.inputs import hard_rows, laid_out
from sparse.sparse_support import checked, selected

pytestmark = pytest.mark.contract
F32, BF16 = torch.float32, torch.bfloat16


def test_an_example(device):
    scores = torch.tensor([[1.0, NAN, -0.0, 3.0, 0.0, -INF, 3.0]], device=device)
    best = [selected(scores, k)[0].tolist() for k in (1, 4, 6, 9)]
    assert best == [[3], [0, 2, 3, 6], [0, 1, 2, 3, 4, 6], [0, 1, 2, 3, 4, 5, 6, -1, -1]]
    assert ragged_topk(scores, 2).dtype == torch.int32


def test_no_rows_and_no_columns(device):
    assert ragged_topk(torch.zeros(0, 9, device=device), 3).shape == (0, 3)
    assert selected(torch.zeros(2, 0, device=device), 3).tolist() == [[-1] * 3] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("columns", "k"), [(37, 5), (4097, 512), (8192, 2048), (20001, 1024), (20001, 9000)])
def test_hard_rows(device, dtype, columns, k):
    checked(hard_rows(columns, dtype, device), k)


@pytest.mark.sweep
@pytest.mark.large
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("k", [1, 512, 2048, 2049])
def test_hard_rows_of_a_long_context(device, dtype, k):
    scores = hard_rows(140001, dtype, device)
    expected = checked(scores, k)
    for rows in (1, 7):  # which get larger clusters
        assert torch.equal(torch.cat([selected(part, k) for part in scores.split(rows)]), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("spread", [2.0**-23, 2.0**-16, 2.0**-9])
@pytest.mark.parametrize("columns", [8000, 70000])
def test_crowded_scores_overflow_nothing(device, columns, spread):
    """All but a few outliers share the leading bits, by which a radix select fills its list of candidates."""
    scores = 1 + randn(2, columns, device=device) * spread
    scores[1, ::301] = randn(len(scores[1, ::301]), device=device) * 1e6
    checked(scores, 2048)


def test_a_sample_that_misleads(device):
    """The 32 evenly spread scores that a GPU looks at first are all far above the rest, or all below."""
    scores = randn(4, 6400, device=device)
    scores[:, 100::200] += torch.tensor([[50.0], [-50.0], [INF], [NAN]], device=device)
    checked(scores, 512)


@pytest.mark.parametrize("layout", ["unaligned", "strided"])
@pytest.mark.parametrize(("dtype", "columns"), [(F32, 3001), (BF16, 40003)], ids=str)
def test_layouts(device, layout, dtype, columns):
    checked(laid_out(randn(3, columns, dtype=dtype, device=device), layout), 512, starts=[0, 1, 6])


def test_transposed_and_expanded_scores(device):
    checked(randn(900, 3, device=device).T, 64)
    checked(randn(1, 900, device=device).expand(3, -1), 64, lengths=[900, 65, 500])
    assert selected(randn(2, 1, device=device).expand(-1, 900), 2).tolist() == [[0, 1]] * 2


@pytest.mark.parametrize(("columns", "k"), [(5000, 512), (40000, 2048), (150000, 512), (150000, 3000)])
def test_each_way_on_a_few_rows(device, columns, k):
    plain = randn(columns)
    checked(torch.stack([plain, plain.round(), 1 + plain.exp() ** 9 * 1e-7]).to(device), k)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize("columns", [2**20 + 1, 2**24])
def test_the_longest_rows(device, columns):
    scores = torch.zeros(3, columns, device=device)
    scores[0], scores[1, -1] = randn(columns, device=device), 1
    for k in (512, 2048, 5000):
        ids = selected(scores, k, lengths=[columns, columns, 1000]).long()
        assert torch.equal(ids[0], (scores[0] >= scores[0].topk(k).values[-1]).nonzero()[:k, 0])
        assert ids[1].tolist() == [*range(k - 1), columns - 1]
        assert ids[2].tolist() == [*range(1000), *[-1] * k][:k]


@settings(max_examples=40)
@given(st.data())
def test_any_values(device, data):
    dtype, columns = data.draw(st.sampled_from(DTYPES)), data.draw(st.integers(1, 12000))
    scores = random_bits(3, columns, dtype=dtype, seed=data.draw(st.integers(0, 999)))
    scores[1] = scores[1, torch.arange(columns) % data.draw(st.integers(1, 5))]
    bounds = st.lists(st.integers(-9, columns + 9), min_size=3, max_size=3)
    starts = [start // 8 for start in data.draw(bounds)]
    checked(scores.to(device), data.draw(st.integers(1, columns + 9)), starts=starts, ends=data.draw(bounds))
