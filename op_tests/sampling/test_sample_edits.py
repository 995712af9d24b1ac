"""A grammar's bitmask, a bias and penalties."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INF, NAN, randint, randn, random_bits
from vocab_support import (
    LONG_FOR_GPUS,
    ORDERS,
    PATHS,
    assert_identical,
    checked_probs,
    checked_sample,
    hard_rows,
    random_edits,
    sampled,
)

from aiter_lite import LogitBias, Penalties, pack_tokens, sample
from aiter_lite.ops.sampling.reference import edited

pytestmark = pytest.mark.contract


def assert_edits_give(logits, expected, **edits):
    """The probabilities and a draw have the bits of `expected` with no edits, which the reference must give too."""
    expected = torch.as_tensor(expected, dtype=torch.float32, device=logits.device)
    assert torch.equal(edited(logits, **edits), expected)
    assert_identical([checked_probs(logits, **edits)], [checked_probs(expected)])
    assert_identical(checked_sample(logits, **edits), sampled(expected, seed=7))


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_prompt_is_not_counted_as_output(device):
    prompt, counts = pack_tokens(int32([[0, 3]], device), 4), int32([[0, 2, 0, 0]], device)
    logits = torch.tensor([[2.0, 2, 2, -2]], device=device)
    assert_edits_give(logits, [[1, -0.25, 2, -4]], penalties=Penalties(counts, prompt, 2, 0.5, 0.25))
    assert_edits_give(logits, [[2, -0.25, 2, -2]], penalties=Penalties(counts, None, 2, 0.5, 0.25))
    assert_edits_give(logits, [[1, 2, 2, -4]], penalties=Penalties(None, prompt, 2, 0.5, 0.25))


def test_penalties_may_favour_repeats(device):
    penalties = Penalties(int32([[1, 0, 3, 1]], device), repetition=0.5, frequency=-0.25, presence=-1)
    assert_edits_give(torch.tensor([[1.0, 1, -2, 0]], device=device), [[3.25, 1, 0.75, 1.25]], penalties=penalties)


def test_each_order_of_edits(device):
    logits, bias = torch.tensor([[1.0, 1, 0]], device=device), torch.tensor([[3.0, -3]], device=device)
    edits = {
        "logit_bias": LogitBias(int32([[0, 1]], device), bias),
        "penalties": Penalties(int32([[1, 3, 0]], device), None, 2, 0.5, 0.25),
    }
    for order, expected in zip(ORDERS, ([1.25, -5.75, 0], [1.25, -5.75, 0], [3.125, -4.5, 0]), strict=True):
        assert_edits_give(logits, [expected], order=order, **edits)


def test_penalty_rows_stand_in_for_slots(device):
    """There are three slots and two rows of penalties."""
    counts, strength = int32([[1, 0], [0, 1]], device), torch.tensor([1.0, 2.0], device=device)
    assert_edits_give(
        torch.zeros(4, 2, device=device),
        [[0.5, -2], [-0.75, 0], [1, 0], [1, 0]],
        slots=int32([1, 0, 2, 2], device),
        logit_bias=LogitBias(int32([[0]] * 3, device), torch.tensor([[0.25], [0.5], [1]], device=device)),
        penalties=Penalties(counts, presence=strength, rows=torch.tensor([1, 0, 2, -1], device=device)),
    )


def test_strengths_in_tensors_are_clamped(device):
    counts = int32([[1, 1, 0]] * 4, device)
    logits = torch.tensor([[2.0**-126, -1, 0]] * 4, device=device)
    repetition = torch.tensor([NAN, 0, -5, 2], device=device)
    penalties = Penalties(counts, None, repetition, *torch.full((2, 4), NAN, device=device))
    tiny = 2.0**-126
    assert_edits_give(logits, [[tiny, -1, 0], [1, -tiny, 0], [1, -tiny, 0], [tiny / 2, -2, 0]], penalties=penalties)
    huge = torch.tensor([INF, -INF, 3e38, -3e38], device=device)
    checked_probs(logits, penalties=Penalties(counts * 2, None, huge.flip(0), huge, huge.roll(1)))


def test_a_bias_skips_and_repeats(device):
    ids = torch.tensor([[1, 4, 1, -1, 2**32, 2], [0, 1, 0, 0, 3, 3], [2, 2, 2, 2, 2, 2]], device=device)
    values = torch.tensor([[9, 9, 2, 9, 9, -INF], [-INF, 1, 3, NAN, NAN, NAN], [1, 2, 3, 4, 5, 6]], device=device)
    logits = torch.ones(3, 4, device=device)
    expected = [[1, 3, -INF, 1], [4, 2, 1, 1], [1, 1, 1, 1]]
    assert_edits_give(logits, expected, logit_bias=LogitBias(ids, values, int32([99, 3, 0], device)))
    expected = [[1, 3, -INF, 1], [-INF, 2, 1, -INF], [1, 1, 7, 1]]
    assert_edits_give(logits, expected, logit_bias=LogitBias(ids, values))
    assert_edits_give(logits, logits, logit_bias=LogitBias(ids[:, :0], values[:, :0]))


def test_no_bias_lifts_a_forbidden_token(device):
    logits = torch.tensor([[-INF, NAN, INF, 0, 1, 2]], device=device)
    bias = LogitBias(int32([[0, 1, 2, 3]], device), torch.tensor([[INF, 5, -INF, INF]], device=device))
    assert_edits_give(logits, [[-INF] * 4 + [1, 2]], logit_bias=bias, bitmask=int32([[0b110111]], device))


def test_a_flat_bias(device):
    ids, values = int32([0, 1, 2, 0, 1], device), torch.tensor([1.0, 2, 3, 4, 5], device=device)
    logits, starts = torch.zeros(4, 3, device=device), int32([0, 2, 2, 3], device)
    expected = [[1, 2, 0], [0, 0, 0], [0, 0, 3], [4, 5, 0]]
    assert_edits_give(logits, expected, logit_bias=LogitBias(ids, values, starts=starts))
    bias = LogitBias(ids, values, int32([1, 4, 9, 2], device), int32([4, 0, 3, 5], device))
    assert_edits_give(logits, [[0, 5, 0], [4, 2, 3], [4, 5, 0], [0, 0, 0]], logit_bias=bias)


def test_a_flat_bias_ends_after_1024_entries(device):
    logits, ids = torch.zeros(2, 1500, device=device), torch.arange(1500, device=device)
    values, starts = torch.ones(1500, device=device), int32([0, 1400], device)
    expected = torch.stack([ids < 1024, ids >= 1400])
    for lengths in (None, int32([1500, 1500], device)):
        assert_edits_give(logits, expected, logit_bias=LogitBias(ids, values, lengths, starts))


@pytest.mark.parametrize("vocab", [3001, pytest.param(70000, marks=pytest.mark.large)])
def test_1024_biases(device, vocab):
    """Spread out, side by side, all the same, and colliding in a table of 4096."""
    entry = torch.arange(1024, device=device)
    colliding = (entry % 17 * 4096 + entry // 17 % 40) % vocab
    ids = torch.stack([randint(0, vocab, 1024, device=device), vocab - 1 - entry, entry * 0 + 2048, colliding])
    logits, values = randn(4, vocab, device=device), randn(4, 1024, device=device, seed=1) * 3
    expected = logits.clone()
    for row, (own_ids, own_values) in enumerate(zip(ids.tolist(), values.tolist(), strict=True)):
        last = dict(zip(own_ids, own_values, strict=True))
        expected[row, list(last)] += torch.tensor(list(last.values()), device=device)
    assert_edits_give(logits, expected, logit_bias=LogitBias(ids, values))
    checked_sample(logits, logit_bias=LogitBias(ids, values), top_k=50, top_p=0.9)


def test_a_mask_narrower_than_the_logits(device):
    logits = torch.arange(70.0, device=device)[None]
    for options in ({"temperature": 0}, {}, {"top_p": 0.9}):
        assert checked_sample(logits, bitmask=int32([[8, 0]], device), **options)[0].tolist() == [3]
    assert checked_sample(logits, bitmask=int32([[-1, -1]], device), temperature=0)[0].tolist() == [63]
    for empty in ([[]], [[0, 0, 0]], [[0, 0, -64, -1]]):
        tokens, logprobs = checked_sample(logits, bitmask=int32(empty, device))
        assert (tokens.item(), logprobs.item()) == (0, -INF)


def test_bitmask_rows_name_a_mask_or_none(device):
    masks, logits = int32([[0b001, -1], [0b110, -1]], device), torch.zeros(5, 3, device=device)
    rows = torch.tensor([1, 0, 2, -1, 2**32], device=device)
    assert_edits_give(logits, [[-INF, 0, 0], [0, -INF, -INF]] + [[0, 0, 0]] * 3, bitmask=masks, bitmask_rows=rows)
    assert_edits_give(logits, logits, bitmask=masks[:0], bitmask_rows=rows)


@pytest.mark.parametrize("words", [1, 128, 129, 282, 400])
def test_masks_of_any_width(device, words):
    logits, masks = randn(2, 9001, device=device), randint(-(2**31), 2**31, 2, words, device=device).int()
    checked_probs(logits, bitmask=masks)
    checked_sample(logits, bitmask=masks, top_p=0.9)


@pytest.mark.large
def test_an_allow_list_across_a_large_vocabulary(device):
    allowed = torch.arange(1024, device=device)[None] * 148 + 77
    logits = randn(1, 151936, device=device) + 30
    logits[0, allowed] -= 30
    for filters in PATHS:
        assert checked_sample(logits, bitmask=pack_tokens(allowed, 151936), **filters)[0] in allowed


def test_raw_logprobs_are_of_the_untouched_logits(device):
    logits, edits = randn(3, 2500, device=device) * 2, random_edits(3, 2500, device)
    for filters in PATHS:
        tokens, logprobs = checked_sample(logits, raw_logprobs=True, temperature=0.5, **filters, **edits)
        assert torch.equal(tokens, sample(logits, seed=7, temperature=0.5, **filters, **edits)[0])
        expected = logits.double().log_softmax(1).gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(logprobs.double(), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("vocab", [1001, pytest.param(20000, marks=LONG_FOR_GPUS)])
def test_the_same_bits_edited_here_or_beforehand(device, order, vocab):
    logits = hard_rows(vocab, torch.float32, device)
    edits = random_edits(len(logits), vocab, device)
    beforehand = edited(logits, order=order, **edits)
    for filters in [*PATHS, {"temperature": 0}, {"top_k": 30, "top_p": 0.8, "min_p": 0.1, "temperature": 0.7}]:
        expected = sampled(beforehand, seed=7, order=order, **filters)
        assert_identical(checked_sample(logits, order=order, **filters, **edits), expected)


@pytest.mark.parametrize("vocab", [1001, 9000])
def test_the_same_bits_for_a_float32_copy(device, vocab):
    logits, edits = (randn(3, vocab, device=device) * 3).bfloat16(), random_edits(3, vocab, device)
    for options in [filters | more for filters in PATHS for more in ({}, edits)]:
        assert_identical(checked_sample(logits, **options), sampled(logits.float(), seed=7, **options))


def test_neutral_edits_change_no_bit(device):
    logits = hard_rows(3001, torch.float32, device)[::2]
    rows = len(logits)
    counts, prompt = random_bits(rows, 3001, dtype=torch.int32, device=device), int32([[-1] * 94] * rows, device)
    ids, zeros = randint(0, 3001, rows, 9, device=device), torch.zeros(rows, device=device)
    neutral = [
        {"bitmask": prompt, "logit_bias": LogitBias(ids, ids * 0.0), "penalties": Penalties(counts, prompt)},
        {
            "logit_bias": LogitBias(ids, ids * 1.0, zeros.long()),
            "penalties": Penalties(counts, prompt, zeros + 1, zeros, zeros),
        },
        {"penalties": Penalties(repetition=2, frequency=1, presence=1)},
    ]
    for filters in PATHS:
        expected = sampled(logits, seed=7, **filters)
        for edits in neutral:
            assert_identical(sampled(logits, seed=7, **filters, **edits), expected)


def test_strengths_give_the_same_bits_as_numbers_and_in_tensors(device):
    logits, (counts, prompt, *_) = randn(3, 2000, device=device), random_edits(3, 2000, device)["penalties"]
    strengths = [1.3, 0.1, 0.7]
    expected = checked_sample(logits, penalties=Penalties(counts, prompt, *strengths))
    for shape, dtype in [((), torch.float32), ((3,), torch.float64), ((3, 1), torch.float32)]:
        tensors = [torch.full(shape, strength, dtype=dtype, device=device) for strength in strengths]
        assert_identical(sampled(logits, seed=7, penalties=Penalties(counts, prompt, *tensors)), expected)


@settings(max_examples=40)
@given(st.data())
def test_any_edits(device, data):
    vocab, seed = data.draw(st.integers(1, 5000)), data.draw(st.integers(0, 2**64 - 1))
    plain = randn(2, vocab, seed=seed % 99) * data.draw(st.floats(0, 8))
    logits = torch.cat([random_bits(1, vocab, dtype=torch.float32, seed=seed % 99), plain]).to(device)
    slots = data.draw(st.none() | st.lists(st.integers(-1, 5), min_size=3, max_size=3))
    edits = random_edits(5 if slots else 3, vocab, device, masks=3, seed=seed % 99)
    options = {name: edits[name] for name in data.draw(st.sets(st.sampled_from(list(edits)), min_size=1))} | {
        "slots": slots and int32(slots, device),
        "order": data.draw(st.sampled_from(ORDERS)),
        "temperature": data.draw(st.sampled_from([1, 0]) | st.floats(2**-6, 16, width=32)),
        "top_k": data.draw(st.none() | st.integers(-1, vocab + 1)),
        "top_p": data.draw(st.none() | st.floats(0, 1, width=32)),
        "min_p": data.draw(st.none() | st.floats(0, 1, width=32)),
    }
    checked_sample(logits, seed=seed, raw_logprobs=data.draw(st.booleans()), **options)
    checked_probs(logits, **options)
