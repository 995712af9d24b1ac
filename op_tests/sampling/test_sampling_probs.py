"""sampling_probs."""

import pytest
import torch
from support import INF, NAN, randn
from vocab_support import FILTERS, ORDERS, assert_follows, assert_identical, checked_probs, hard_rows, random_edits

from aiter_lite import mask_logits, sample, sampling_probs

pytestmark = pytest.mark.contract


def test_an_example(device):
    logits = torch.tensor([[1.0, 4, 0, 3, 4], [0, 0, NAN, 0, 0]], device=device).log()
    for options, expected in [
        ({}, [1 / 12, 1 / 3, 0, 1 / 4, 1 / 3]),
        ({"top_k": 3, "temperature": 0.5}, [0, 16 / 41, 0, 9 / 41, 16 / 41]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
    ]:
        assert sampling_probs(logits, **options).tolist() == [pytest.approx(expected, rel=2e-6, abs=0), [0] * 5]


def test_small_probabilities_are_not_rounded_away(device):
    logits = torch.tensor([0.0, -40, -70, -INF], device=device)
    for options in ({}, {"top_k": 3}):
        torch.testing.assert_close(checked_probs(logits, **options), logits.exp(), rtol=1e-4, atol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("vocab", [1, 5, 1000, pytest.param(33001, marks=pytest.mark.large)])
def test_hard_rows(device, vocab):
    logits = hard_rows(vocab, torch.float32, device)
    for number, filters in enumerate(FILTERS):
        options = filters | {"temperature": [1.0, 0.6, 1.7, 1e-38][number % 4], "order": ORDERS[number % 3]}
        probs, copy = checked_probs(logits, **options), logits.clone()
        assert_identical([sampling_probs(copy, out=copy, **options)], [probs])


@pytest.mark.parametrize("order", ORDERS)
def test_it_keeps_what_mask_logits_keeps_and_has_samples_logprobs(device, order):
    logits = randn(3, 5001, device=device) * 2
    for filters in FILTERS[::2] + FILTERS[3::10]:
        options = filters | {"temperature": 0.8, "order": order}
        probs, (tokens, logprobs) = sampling_probs(logits, **options), sample(logits, seed=1, **options)
        assert torch.equal(probs > 0, mask_logits(logits, **options) > -INF)
        torch.testing.assert_close(probs.gather(1, tokens[:, None])[:, 0].log(), logprobs, rtol=4e-6, atol=4e-6)


def test_edits_in_place(device):
    logits, edits = randn(3, 9001, device=device), random_edits(3, 9001, device)
    for filters in ({}, {"top_p": 0.9}):
        copy = logits.clone()
        expected = checked_probs(logits, **filters, **edits)
        assert_identical([sampling_probs(copy, out=copy, **filters, **edits)], [expected])


@pytest.mark.parametrize("filters", [{}, {"top_k": 40, "top_p": 0.5, "order": "sglang"}], ids=str)
def test_draws_with_edits_follow_it(device, filters):
    draws, row = 10000, randn(1, 300, device=device)
    options = random_edits(1, 300, device) | filters | {"temperature": 1.5}
    zeros = torch.zeros(draws, dtype=torch.int32, device=device)
    tokens, _ = sample(row.expand(draws, -1), seed=1, slots=zeros, bitmask_rows=zeros, **options)
    assert_follows(tokens, checked_probs(row, **options)[0])
