"""`topk` against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, INF, NAN, randn, random_bits
from vocab_support import assert_identical, checked_topk, hard_rows

import aiter_lite
from aiter_lite.ops.sampling.reference import check_topk

pytestmark = pytest.mark.contract
MOJO_SHAPES = [
    (15, 155136, [10, 20, 50, 64, 100, 128, 256, 500, 1000]),
    (18, 155136, [100]),
    (120, 151936, [20, 50]),
]


def test_an_example(device):
    x = torch.tensor([1.0, NAN, -0.0, 3.0, 0.0, -INF, 3.0], device=device)
    values, indices = aiter_lite.topk(x, 7)
    assert indices.tolist() == [3, 6, 0, 2, 4, 1, 5]
    assert str(values.tolist()) == "[3.0, 3.0, 1.0, -0.0, 0.0, nan, -inf]"
    assert aiter_lite.topk(x, 7, largest=False)[1].tolist() == [5, 2, 4, 0, 3, 6, 1]


def test_out_may_have_any_strides(device):
    x = randn(3, 2000, device=device)
    values, indices = torch.zeros(5, 3, device=device).T, torch.zeros(3, 10, dtype=torch.int64, device=device)
    aiter_lite.topk(x, 5, out=(values, indices[:, ::2]))
    assert_identical((values, indices[:, ::2]), checked_topk(x, 5))
    assert not indices[:, 1::2].any()


@pytest.mark.parametrize(("batch", "vocab", "ks"), MOJO_SHAPES)
@pytest.mark.large
def test_mojo_opsets_table(device, batch, vocab, ks):
    logits = randn(batch, vocab, device=device)
    expected = logits.topk(max(ks))
    for k in ks:
        values, _ = checked_topk(logits, k)
        assert torch.equal(values, expected.values[:, :k])
        probabilities, tokens = aiter_lite.top_k_sampling(logits, k)
        assert (logits.gather(1, tokens) >= values[:, -1:]).all()
        softmax = (logits.gather(1, tokens).double() - values.double().logsumexp(1, keepdim=True)).exp()
        torch.testing.assert_close(probabilities.double(), softmax, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [1, 3, 33, 1000, 1537, 40001])
def test_hard_rows(device, dtype, vocab):
    x = hard_rows(vocab, dtype, device)
    for k in sorted({min(k, vocab) for k in (1, 20, 65, 100, 101, 128, 129, 256, 257, 1024, 1025, 3000)}):
        checked_topk(x, k, largest=k != 65)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocab", [163841, 248320, 2**20 + 1])
def test_large_vocabularies(device, dtype, vocab):
    x = torch.stack([randn(vocab), torch.arange(vocab) / 7, torch.zeros(vocab)]).to(device, dtype)
    for k in (50, 1000, 2048):
        checked_topk(x, k)


@pytest.mark.parametrize(("rows", "k"), [(1, 2049), (3, 4097), (1, 9001), (3, 5000), (12, 9000)])
@pytest.mark.large
def test_a_long_list_of_few_rows_is_sorted_in_parts(device, rows, k):
    for x in hard_rows(20001, torch.bfloat16 if k % 2 else torch.float32, device).split(rows):
        checked_topk(x, k, largest=rows != 3)


@pytest.mark.slow
@pytest.mark.large
def test_the_longest_row(device):
    x = torch.full((2, 2**24), -INF, device=device)
    x[0, -1], x[0, 5] = 2, 1
    assert aiter_lite.topk(x, 3)[1].tolist() == [[2**24 - 1, 5, 0], [0, 1, 2]]
    assert aiter_lite.sample(x, top_p=0.5)[0].tolist() == [2**24 - 1, 0]
    assert aiter_lite.sample(x[0].fill_(1), top_p=0.5)[1].item() == pytest.approx(-23 * 0.69314718)


@pytest.mark.large
def test_k_may_be_the_whole_row(device):
    checked_topk(hard_rows(5003, torch.float32, device), 5003)
    checked_topk(randn(2, 151936, device=device), 151936)


@settings(max_examples=60)
@given(st.data())
def test_any_values(device, data):
    dtype, vocab = data.draw(st.sampled_from(DTYPES)), data.draw(st.integers(1, 9000))
    x = random_bits(3, vocab, dtype=dtype, seed=data.draw(st.integers(0, 999)))
    x[1] = x[1, torch.arange(vocab) % data.draw(st.integers(1, 5))]
    x = x.to(device)
    k, largest = data.draw(st.integers(1, vocab)), data.draw(st.booleans())
    check_topk(x, *aiter_lite.topk(x, k, largest=largest), largest=largest)


@pytest.mark.parametrize("k", [300, 5000])
def test_many_on_a_few_rows(device, k):
    checked_topk(randn(2, 40001, device=device), k)
