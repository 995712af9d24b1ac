"""token_logprobs."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INF, NAN, randint, randn, random_bits
from vocab_support import LONG_FOR_GPUS, assert_identical, checked_logprobs, hard_rows, zipf_rows

from aiter_lite import token_logprobs

pytestmark = pytest.mark.contract


def test_the_token_comes_first_and_may_be_repeated(device):
    logits = torch.tensor([[1.0, 5, 3, 4]] * 2, device=device)
    ids, logprobs, ranks = token_logprobs(logits, torch.tensor([0, 3], device=device), 2)
    assert (ids.tolist(), ranks.tolist()) == ([[0, 1, 3], [3, 1, 3]], [4, 2])
    assert (ids.dtype, logprobs.dtype, ranks.dtype) == (torch.int64, torch.float32, torch.int64)
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, ids), rtol=2e-6, atol=2e-6)


def test_ties_count_towards_the_rank_and_nan_is_last(device):
    logits = torch.tensor([[0.0, NAN, -0.0, -INF, 0.0]] * 3 + [[NAN, -INF, NAN, NAN, NAN]], device=device)
    ids, logprobs, ranks = checked_logprobs(logits, torch.tensor([2, 1, 3, 2], device=device), 4)
    assert (ids[0].tolist(), ids[3].tolist(), ranks.tolist()) == ([2, 0, 2, 4, 1], [2, 0, 1, 2, 3], [3, 5, 5, 5])
    assert logprobs[1].tolist() == pytest.approx([-INF, *[-math.log(3)] * 3, -INF])
    assert logprobs[3].tolist() == [-INF] * 5


@pytest.mark.parametrize("n", [0, 2])
def test_a_token_out_of_range(device, n):
    for dtype, wild in [(torch.int64, [-1, 9000, 2**32, -(2**63)]), (torch.int32, [-1, 9000, 2**31 - 1, -(2**31)])]:
        tokens = torch.tensor(wild, dtype=dtype, device=device)
        ids, logprobs, ranks = checked_logprobs(randn(4, 9000, device=device), tokens, n)
        assert (ids[:, 0].tolist(), logprobs[:, 0].tolist(), ranks.tolist()) == (wild, [-INF] * 4, [0] * 4)


def test_temperatures(device):
    logits, tokens = randn(6, 3000, device=device), randint(0, 3000, 6, device=device)
    temperatures = torch.tensor([0.5, 0, NAN, -1, 1e-38, INF], device=device)
    results, plain = checked_logprobs(logits, tokens, 3, temperatures), checked_logprobs(logits, tokens, 3)
    assert_identical([result[1:4] for result in results], [result[1:4] for result in plain])
    assert_identical(token_logprobs(logits, tokens, 3, temperature=0), plain)
    assert_identical(token_logprobs(logits, tokens[:, None], 3, temperature=temperatures[:, None]), results)
    assert_identical(token_logprobs(logits[0], tokens[0], 3, temperature=0.5), [result[0] for result in results])


@pytest.mark.sweep
@pytest.mark.parametrize("vocab", [1, 5, 1537, pytest.param(33001, marks=pytest.mark.large)])
def test_hard_rows(device, vocab):
    logits = hard_rows(vocab, torch.float32, device)
    for n in sorted({min(n, vocab) for n in (0, 1, 5, 20, 65, 1024, 1025, 3000)}):
        tokens = randint(0, vocab, len(logits), device=device, seed=n)
        checked_logprobs(logits, tokens, n, [1.0, 0.6][n % 2])


@pytest.mark.parametrize("vocab", [9001, *(pytest.param(vocab, marks=LONG_FOR_GPUS) for vocab in (151936, 248320))])
def test_a_logprob_has_the_same_bits_for_any_n(device, vocab):
    logits = zipf_rows(vocab, [1, 100], device=device)
    tokens = torch.stack([logits[0].argmax(), logits[1].argmin()])
    ids, logprobs, ranks = checked_logprobs(logits, tokens, 2100)
    assert_identical([logprobs[0, 0]], [logprobs[0, 1]])
    for n in (0, 5, 200):
        assert_identical(checked_logprobs(logits, tokens, n), (ids[:, : n + 1], logprobs[:, : n + 1], ranks))


@settings(max_examples=30)
@given(st.data())
def test_any_values(device, data):
    vocab, seed = data.draw(st.integers(1, 9000)), data.draw(st.integers(0, 999))
    plain = (randn(2, vocab, seed=seed) * data.draw(st.floats(0, 8))).bfloat16().float()
    logits = torch.cat([random_bits(1, vocab, dtype=torch.float32, seed=seed), plain]).to(device)
    n = data.draw(st.integers(0, min(vocab, 20)) | st.integers(0, vocab))
    temperature = data.draw(st.just(1) | st.floats(2**-6, 16, width=32))
    checked_logprobs(logits, randint(-1, vocab + 1, 3, device=device, seed=seed), n, temperature)
