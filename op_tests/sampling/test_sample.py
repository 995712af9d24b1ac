"""sample and top_k_sampling."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, INF, NAN, randn, random_bits
from vocab_support import FILTERS, ORDERS, assert_follows, assert_identical, checked_sample, framed, hard_rows, sampled

from aiter_lite import mask_logits, sample, top_k_sampling

pytestmark = pytest.mark.contract


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [1, 5, 1000, pytest.param(33001, marks=pytest.mark.large)])
def test_hard_rows(device, dtype, vocab):
    logits = hard_rows(vocab, dtype, device)
    for number, filters in enumerate(FILTERS):
        temperature = [1.0, 0.6, 1.7][number % 3]
        checked_sample(logits, offset=number, temperature=temperature, raw_logprobs=number % 5 == 2, **filters)


@pytest.mark.parametrize(
    ("vocab", "dtype"), [(151936, torch.float32), (248320, torch.bfloat16), (2**20, torch.float32)]
)
def test_large_vocabularies(device, vocab, dtype):
    logits = (randn(3, vocab) * torch.tensor([[1.0], [3.0], [0.0]])).to(device, dtype)
    for filters in ({"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"top_k": 5000}, {"raw_logprobs": True}):
        checked_sample(logits, **filters)


@pytest.mark.parametrize("temperature", [1e-44, 1e-38, 1e-6, 1e6, 3e38])
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}, {"top_k": 7, "top_p": 0.9}], ids=str)
def test_extreme_temperatures(device, temperature, filters):
    checked_sample(hard_rows(3001, torch.float32, device), temperature=temperature, **filters)


def test_a_temperature_that_rounds_to_0_is_greedy(device):
    logits = torch.tensor([[0.0, 3.0, 1.0, 3.0], [1.0, 1.0, 5.0, 0.0]], device=device)
    assert checked_sample(logits, temperature=1e-50, raw_logprobs=True)[0].tolist() == [1, 2]
    assert mask_logits(logits, temperature=1e-50).isfinite().nonzero().tolist() == [[0, 1], [1, 2]]


def test_a_drawn_token_never_has_the_logprob_of_failure(device):
    logits = torch.tensor([[-3e38, 3e38]] * 200, device=device)
    tokens, logprobs = sample(logits, temperature=3e38, seed=1, raw_logprobs=True)
    assert set(zip(tokens.tolist(), logprobs.tolist(), strict=True)) == {(0, torch.finfo().min), (1, 0.0)}


def test_greedy_takes_the_first_largest(device):
    logits = torch.tensor([[1.0, 3.0, NAN, 3.0], [0.0, INF, 5.0, INF]], device=device)
    tokens, logprobs = sample(logits, temperature=0, top_k=3, top_p=0.1)
    assert (tokens.tolist(), logprobs.tolist()) == ([1, 1], [0.0, 0.0])
    raw = sample(logits, temperature=0, raw_logprobs=True)[1]
    assert raw.tolist() == pytest.approx([-math.log(2 + math.exp(-2)), -math.log(2)], rel=1e-6)


@pytest.mark.parametrize("float_dtype", [*DTYPES, torch.float64], ids=str)
def test_a_mixed_batch_gives_each_row_what_it_gets_alone(device, float_dtype):
    logits = randn(len(FILTERS), 33001, device=device) * 2
    rows = torch.arange(len(FILTERS), device=device)
    options = {
        "temperature": (rows % 4 * 0.5).to(float_dtype),
        "top_k": torch.tensor([filters.get("top_k", 0) for filters in FILTERS], dtype=torch.int32, device=device),
        "top_p": torch.tensor([filters.get("top_p", 1) for filters in FILTERS], dtype=float_dtype, device=device),
        "min_p": torch.tensor([filters.get("min_p", 0) for filters in FILTERS], dtype=float_dtype, device=device),
        "seed": 2**63 - 1 - rows,
        "offset": rows * 2**40,
    }
    tokens, logprobs = checked_sample(logits, **options)
    for row in range(len(logits)):
        alone = sample(logits[row], **{name: values[row].item() for name, values in options.items()})
        assert_identical(alone, (tokens[row], logprobs[row]))


def test_values_in_tensors_are_clamped(device):
    logits = randn(4, 2000, device=device)
    for name, given_values, meant in [
        ("temperature", [NAN, -1, -INF, INF], [1, 0, 0, torch.finfo().max]),
        ("top_p", [NAN, -1, 2, INF], [1.0, 0, 1, 1]),
        ("min_p", [NAN, -1, 2, INF], [0.0, 0, 1, 1]),
        ("top_k", [-(2**63), 2**63 - 1, 2**32 + 1, 2001], [0, 0, 0, 0]),
        ("offset", [-1, -(2**63), 0, 1], [0, 0, 0, 1]),
    ]:
        wild, tame = (torch.tensor(values, device=device) for values in (given_values, meant))
        assert_identical(sampled(logits, seed=7, **{name: wild}), checked_sample(logits, **{name: tame}))


@pytest.mark.parametrize("filters", FILTERS[1:], ids=str)
def test_a_filtered_draw_depends_only_on_the_tokens_kept(device, filters):
    """Masked rows with a top-k that removes nothing more take the most general path, and so tie the paths together."""
    logits = hard_rows(9001, torch.float32, device)
    logits[:, 4000] = -INF
    masked = mask_logits(logits, **filters)
    assert_identical(sampled(masked, seed=3, top_k=9000), sampled(logits, seed=3, **filters))


def test_neutral_options_are_as_absent_ones(device):
    logits, ones = randn(3, 5001, device=device), torch.ones(3, device=device)
    expected = checked_sample(logits)
    for options in [
        {"top_k": None, "top_p": None, "min_p": None, "order": "vllm"},
        {"top_k": 5001, "top_p": 1 - 1e-9, "min_p": 1e-50, "order": "sglang"},
        {"temperature": ones, "top_k": -ones.long(), "top_p": ones, "min_p": ones * 0, "offset": ones.int() * 0},
        {"slots": torch.arange(3, device=device)},
    ]:
        assert_identical(sampled(logits, seed=7, **options), expected)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1)], ids=str)
def test_an_option_tensor_may_be_a_scalar_or_a_column(device, shape):
    """A scalar seed is one for all rows, which then draw independently, as they do with a number."""
    logits, seeds = randn(3, 2000, device=device), torch.tensor([9, 9, 9], device=device) if shape else 9
    numbers = {"temperature": 0.7, "top_k": 300, "top_p": 0.9, "min_p": 0.03, "offset": 4}
    tensors = {name: torch.full(shape, number, device=device) for name, number in (numbers | {"seed": 9}).items()}
    assert_identical(checked_sample(logits, **tensors), sampled(logits, seed=seeds, **numbers))


def test_out_may_hold_int32_tokens_and_no_logprobs(device):
    logits = randn(3, 2000, device=device)
    for filters in ({}, {"top_p": 0.9}, {"temperature": 0}):
        tokens, written = framed(3, dtype=torch.int32, device=device)
        result = sample(logits, seed=7, raw_logprobs=True, out=(tokens, None), **filters)
        assert result[0] is tokens
        assert result[1] is None
        assert written().tolist() == checked_sample(logits, **filters)[0].tolist()


def test_seeds_count_with_all_64_bits(device):
    numbers = [0, 5, 2**32 + 5, 2**63 - 1, 2**63, 2**63 + 5, 2**64 - 1]
    logits, seeds = torch.zeros(7, 5000, device=device), torch.tensor(numbers, dtype=torch.uint64, device=device)
    tokens = checked_sample(logits, seed=seeds)[0].tolist()
    assert len(set(tokens)) == 7
    assert [sample(logits[0], seed=number)[0].item() for number in numbers] == tokens
    assert sample(logits[:4], seed=seeds[:4].view(torch.int64))[0].tolist() == tokens[:4]
    assert sample(logits[:2], seed=torch.tensor([0, 5], dtype=torch.int32, device=device))[0].tolist() == tokens[:2]


def test_unfiltered_draws_reach_every_part_of_a_long_row(device):
    row = randn(9001, device=device) + torch.linspace(0, 12, 9001, device=device).sin() * 2
    row[3000:5200] = -INF
    assert_follows(sample(row.expand(2500, -1), seed=1, temperature=1.2)[0], (row.double() / 1.2).softmax(0))


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 30, "temperature": 0.7},
        {"top_k": 40, "top_p": 0.8},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"top_k": 1100},
    ],
    ids=str,
)
@pytest.mark.parametrize("randomness", ["one seed", "seeds", "offsets", "generator"])
def test_draws_follow_the_distribution(device, filters, randomness):
    draws, row = 20000, randn(1200, device=device)
    counting = torch.arange(draws, device=device)
    options = {
        "one seed": {"seed": 1},
        "seeds": {"seed": counting},
        "offsets": {"seed": counting * 0, "offset": counting},
        "generator": {"generator": torch.Generator(device).manual_seed(0)},
    }[randomness]
    tokens, _ = sample(row.expand(draws, -1), **filters, **options)

    ordered, order = (row.double() / filters.get("temperature", 1)).sort(descending=True)
    shares = ordered[: filters.get("top_k")].softmax(0)
    shares = shares[
        (shares.cumsum(0) - shares < filters.get("top_p", 2)) & (shares >= filters.get("min_p", 0) * shares[0])
    ]
    assert_follows(tokens, torch.zeros_like(ordered).scatter(0, order[: len(shares)], shares / shares.sum()))


def test_unseeded_rows_follow_the_generator_and_seeded_ones_do_not(device):
    logits, seeds = torch.zeros(64, 5000, device=device), torch.tensor([5, -1] * 32, device=device)
    generator = torch.Generator(device).manual_seed(1)
    first, second = (sample(logits, seed=seeds, generator=generator)[0] for _ in range(2))
    assert len({*first[::2].tolist(), *second[::2].tolist()}) == 1
    assert len({*first[1::2].tolist(), *second[1::2].tolist()}) > 55
    torch.manual_seed(1)
    assert torch.equal(sample(logits, seed=seeds)[0], first)


def test_a_call_that_is_plainly_seeded_or_greedy_leaves_the_generator_alone(device):
    generator, seeds = torch.Generator(device).manual_seed(1), torch.tensor([1, -1], device=device).view(torch.uint64)
    state = generator.get_state()
    for options in ({"seed": 0}, {"seed": 2**64 - 1}, {"seed": seeds}, {"temperature": 0}):
        sample(randn(2, 50, device=device), generator=generator, **options)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize(("top_k", "least", "kept"), [(2, 1, 2), (2, 3, 3), (0, 2, 2), (50, 1, 5), (1, 2**40, 5)])
def test_top_k_sampling(device, top_k, least, kept):
    weights = torch.tensor([2.0, 5.0, 1.0, 4.0, 3.0], device=device)
    generator = torch.Generator(device).manual_seed(0)
    probabilities, tokens = top_k_sampling(weights.log().expand(50, 100, 5), top_k, 0.0, least, generator=generator)
    assert probabilities.shape == tokens.shape == (50, 100, 1)
    weights = weights.where(weights > 5 - kept, 0)
    torch.testing.assert_close(probabilities, weights[tokens] / weights.sum(), rtol=2e-6, atol=0)
    assert_follows(tokens, weights / weights.sum())


@settings(max_examples=60)
@given(st.data())
def test_any_values(device, data):
    dtype, vocab = data.draw(st.sampled_from(DTYPES)), data.draw(st.integers(1, 9000))
    seed = data.draw(st.integers(0, 2**63 - 1))
    plain = randn(2, vocab, seed=seed % 99) * data.draw(st.floats(0, 8))
    logits = torch.cat([random_bits(1, vocab, dtype=dtype, seed=seed % 99), plain.to(dtype)]).to(device)
    checked_sample(
        logits,
        seed=seed,
        temperature=data.draw(st.just(0) | st.floats(2**-6, 16, width=32)),
        top_k=data.draw(st.just(0) | st.integers(-1, vocab + 1)),
        top_p=data.draw(st.just(1) | st.floats(0, 1, width=32)),
        min_p=data.draw(st.just(0) | st.floats(0, 1, width=32)),
        raw_logprobs=data.draw(st.booleans()),
        order=data.draw(st.sampled_from(ORDERS)),
    )
