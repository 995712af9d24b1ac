"""aiter's sampling names, against the rules of its kernels written out in float64."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INF, NAN, is_untouched, poisoned, randn, refuses
from torch._subclasses import FakeTensorMode
from vocab_support import assert_follows, framed

import aiter_lite as aiter

I32, DRAWS = torch.int32, 3000
DRAWING = [aiter.random_sample, aiter.mixed_sample]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def written(operator, logits, *inputs, dtype=I32, **options):
    out, result = framed(*logits.shape[:-1], dtype=dtype, device=logits.device)
    assert operator(out, logits, *inputs, **options) is None
    return result()


def filtered(row, k, p=INF):
    """A token stays if those that are strictly likelier are fewer than k, and sum to less than p."""
    row = row.double().cpu()
    likelier = row > row[:, None]
    kept = row * ((likelier.sum(1) < k) & ((likelier * row).sum(1) < p))
    return kept / kept.sum()


def neighbours(device):
    """Ascending, and a float32 step apart. Most of them share their logarithm with others."""
    row = (torch.tensor(1 / 300).view(I32) + torch.arange(300, dtype=I32)).view(torch.float32).to(device)
    assert len(row.log().unique()) < 100
    return row


@pytest.mark.parametrize(
    ("operator", "parameters"),
    [
        (aiter.greedy_sample, "out input"),
        (aiter.random_sample, "out input temperatures lambd=1.0 generator=None eps=1e-10"),
        (aiter.mixed_sample, "out input temperature lambd=1.0 generator=None eps=1e-10"),
        (aiter.top_k_renorm_probs, "probs maybe_top_k_arr top_k_val"),
        (aiter.top_p_sampling_from_probs, "probs indices maybe_top_p_arr top_p_val deterministic=False"),
        (
            aiter.top_k_top_p_sampling_from_probs,
            "probs indices maybe_top_k_arr top_k_val maybe_top_p_arr top_p_val deterministic=False",
        ),
    ],
)
def test_the_signatures_are_aiters(operator, parameters):
    own = inspect.signature(operator).parameters.values()
    assert [str(each.replace(annotation=each.empty)) for each in own] == parameters.split()


@pytest.mark.parametrize(("dtype", "index_dtype"), [(torch.bfloat16, I32), (torch.float32, torch.int64)], ids=str)
def test_greedy_takes_the_first_largest_and_no_random_number(device, dtype, index_dtype):
    logits = randn(9, 1001, device=device).round().to(dtype)[:, 1:] - 9
    logits[0], logits[1, :5] = -INF, NAN
    state = torch.get_rng_state()
    tokens = written(aiter.greedy_sample, logits, dtype=index_dtype)
    assert tokens.tolist() == [row.index(max(row)) for row in logits.nan_to_num(-INF).tolist()]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("operator", DRAWING)
def test_each_row_follows_its_softmax(device, operator):
    logits, temperatures = randn(2, 50, dtype=torch.bfloat16, device=device), torch.tensor([0.5, 2.0], device=device)
    tokens = written(operator, logits.expand(DRAWS, 2, 50), temperatures.expand(DRAWS, 2), lambd=3.0, eps=1e-6)
    for row in range(2):
        assert_follows(tokens[:, row], (logits[row].double() / temperatures[row]).softmax(-1))


@pytest.mark.parametrize("temperature", [0.0, -0.0, 1e-9, -1.0, NAN])
@pytest.mark.parametrize("operator", DRAWING)
def test_a_low_temperature_acts_as_the_floor_and_only_mixed_is_greedy_at_0(device, operator, temperature):
    row = torch.tensor([-1e-5, 0, -1, 0], device=device)
    tokens = written(operator, row.expand(DRAWS, 4), torch.full((DRAWS,), temperature, device=device))
    if operator is aiter.mixed_sample and temperature == 0:
        assert (tokens == 1).all()
    else:
        assert_follows(tokens, (row.double() / 1e-5).softmax(-1))


@pytest.mark.parametrize("operator", DRAWING)
def test_the_generator_fixes_the_draw_and_advances(device, operator):
    logits, temperatures = randn(40, 50, device=device), torch.ones(40, device=device)
    generator = torch.Generator(device).manual_seed(5)
    first, second = (written(operator, logits, temperatures, 1.0, generator) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(written(operator, logits, temperatures, generator=generator.manual_seed(5)), first)


@settings(max_examples=40)
@given(data=st.data(), vocab=st.integers(1, 70), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_renorm_keeps_the_ties(device, data, vocab, dtype):
    ks = data.draw(st.lists(st.integers(1, vocab + 2), min_size=1, max_size=4))
    probs = (randn(len(ks), vocab, seed=vocab, device=device) * 2).round().softmax(-1).to(dtype)
    before = probs.clone()
    for array, own in [(torch.tensor(ks, device=device), ks), (None, [ks[0]] * len(ks))]:
        result = aiter.top_k_renorm_probs(probs, array, ks[0])
        expected = torch.stack([filtered(row, k) for row, k in zip(probs, own, strict=True)])
        torch.testing.assert_close(result.cpu(), expected.float(), rtol=1e-6, atol=0)
    assert torch.equal(probs, before)


def test_a_renormalised_row_has_the_same_bits_in_any_batch(device):
    probs = randn(5, 70_000, device=device).softmax(-1)
    batch = aiter.top_k_renorm_probs(probs, None, 0)
    torch.testing.assert_close(batch.double(), probs.double() / probs.double().sum(-1, True), rtol=1e-6, atol=0)
    assert torch.equal(torch.cat([aiter.top_k_renorm_probs(row, None, 0) for row in probs.split(1)]), batch)


def test_ranks_come_from_the_probabilities_and_not_their_logarithms(device):
    row, ks = neighbours(device), torch.arange(1, 301, device=device)
    assert torch.equal(aiter.top_k_renorm_probs(row.expand(300, 300), ks, 0) > 0, ks > 300 - ks[:, None])
    for k, p, kept in [(1, 1.0, 1), (2, 0.5, 2), (0, 0.005, 2), (9, 0.015, 5)]:
        tokens = aiter.top_k_top_p_sampling_from_probs(row.expand(200, 300), None, None, k, None, p)
        assert tokens.unique().tolist() == list(range(300 - kept, 300))


@pytest.mark.parametrize(
    ("k", "p", "kept"),
    [
        (3, 0.6, 3),  # as a share of what top-k left, p would keep two
        (2, 0.99, 2),
        (4, 1.0, 6),  # the k-th has two equals
        (8, 0.75, 6),  # and so has the one that reaches p
        (99, 0.5, 2),
    ],
)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_filters_are_joint_and_keep_ties(device, k, p, kept, as_tensors):
    row = torch.tensor([0.08, 0.3, 0.02, 0.08, 0.25, 0, 0.15, 0.08, 0.04], device=device)
    top_k = (torch.full((DRAWS,), k, device=device), 0) if as_tensors else (None, k)
    top_p = (torch.full((DRAWS,), p, device=device), 0) if as_tensors else (None, p)
    tokens = aiter.top_k_top_p_sampling_from_probs(row.expand(DRAWS, 9), None, *top_k, *top_p, deterministic=True)
    assert (tokens.dtype, tokens.shape, len(tokens.unique())) == (I32, (DRAWS,), kept)
    assert_follows(tokens, filtered(row, k, p))
    assert_follows(aiter.top_p_sampling_from_probs(row.expand(DRAWS, 9), None, *top_p), filtered(row, INF, p))


def test_indices_pick_rows_with_their_own_k_and_p(device):
    probs = randn(3, 40, device=device).softmax(-1)
    ks, ps = torch.tensor([30, 4, 40], dtype=I32, device=device), torch.tensor([0.5, 0.9, 0.8], device=device)
    indices = torch.tensor([2, 0, 1, -1, 3], dtype=I32, device=device).repeat(DRAWS // 3)
    joint = aiter.top_k_top_p_sampling_from_probs(probs, indices, ks, 0, ps, 0).view(-1, 5)
    nucleus = aiter.top_p_sampling_from_probs(probs, indices.long(), ps, 0).view(-1, 5)
    for column, row in enumerate([2, 0, 1]):
        assert_follows(joint[:, column], filtered(probs[row], ks[row].item(), ps[row].item()))
        assert_follows(nucleus[:, column], filtered(probs[row], INF, ps[row].item()))
    assert not joint[:, 3:].any()
    assert not nucleus[:, 3:].any()


@pytest.mark.contract
def test_nan_and_negative_probabilities_count_as_0(device):
    probs = torch.tensor([[0, 0, 0], [NAN, NAN, NAN], [NAN, -1, 0.5]], device=device)
    for k in (-1, 0, 1, 2):
        assert aiter.top_k_renorm_probs(probs, None, k).tolist() == [[0, 0, 0], [0, 0, 0], [0, 0, 1]]
        for p in (0.0, 0.9, 1.0):
            assert aiter.top_k_top_p_sampling_from_probs(probs, None, None, k, None, p).tolist() == [0, 0, 2]


def test_no_rows(device):
    probs, none = torch.empty(0, 7, device=device), torch.empty(0, dtype=I32, device=device)
    assert aiter.top_k_renorm_probs(probs, none, 0).shape == (0, 7)
    assert aiter.top_p_sampling_from_probs(probs, none, None, 0.5).shape == (0,)
    assert written(aiter.mixed_sample, probs, none.float()).shape == (0,)


def test_no_call_reads_a_tensor_on_the_host():
    """A fake tensor has no values to wait for."""
    with FakeTensorMode():
        probs, ps = torch.empty(4, 9), torch.empty(4)
        ints = ps.int()
        aiter.greedy_sample(ints, probs)
        for operator in DRAWING:
            operator(ints, probs, ps)
        assert aiter.top_k_renorm_probs(probs, ints, 0).shape == (4, 9)
        assert aiter.top_k_top_p_sampling_from_probs(probs, ints[:3], ints, 0, ps, 0).shape == (3,)


ONES, PROBS = torch.ones(2), torch.full((2, 4), 0.25)
DRAW = {"input": PROBS, "temperatures": ONES}
JOINT = {"probs": PROBS, "top_k_val": 2, "top_p_val": 0.5}
JOINT |= dict.fromkeys(["indices", "maybe_top_k_arr", "maybe_top_p_arr"])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": PROBS.double()}, TypeError, "input must have dtype"),
        ({"input": PROBS[:1], "temperatures": ONES[:1]}, ValueError, "out must have"),
        ({"out": ONES}, TypeError, "out must have dtype torch.int32 or torch.int64"),
        ({"out": None}, TypeError, "out must be a torch.Tensor"),
        ({"temperatures": 1.0}, TypeError, "temperatures must be a torch.Tensor"),
        ({"temperatures": ONES.int()}, TypeError, "temperatures must have a floating-point dtype"),
        (
            {"temperatures": torch.ones(3)},
            ValueError,
            "temperatures must have shape [2], a value for each row of input",
        ),
        ({"lambd": 0.0}, ValueError, "lambd must be above 0, got 0.0"),
        ({"eps": 0.1}, ValueError, "eps must be from 0 to 1e-05 / lambd"),
        ({"eps": 1e-6, "lambd": 100}, ValueError, "eps must be from 0 to 1e-05 / lambd"),
        ({"generator": 3}, TypeError, "generator must be a torch.Generator"),
        ({"input": PROBS.to("meta"), "generator": torch.Generator()}, ValueError, "on the device of input"),
    ],
)
def test_a_bad_draw_is_refused_in_aiters_words(changes, error, message):
    out = poisoned(2, dtype=I32, device="cpu")
    with refuses(error, message):
        aiter.random_sample(**{"out": out} | DRAW | changes)
    assert is_untouched(out)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"probs": PROBS[0]}, ValueError, "probs must have shape [B, V], got [4]"),
        ({"probs": PROBS.int()}, TypeError, "probs must have dtype"),
        ({"indices": ONES}, TypeError, "indices must have dtype torch.int32 or torch.int64"),
        ({"indices": [0]}, TypeError, "indices must be a torch.Tensor"),
        ({"indices": PROBS.int()}, ValueError, "indices must have one dimension"),
        ({"indices": ONES.int().to("meta")}, ValueError, "indices must be on the device of probs"),
        ({"indices": ONES.int(), "probs": PROBS[:0]}, ValueError, "indices must be empty"),
        ({"maybe_top_k_arr": 2}, TypeError, "maybe_top_k_arr must be a torch.Tensor"),
        ({"maybe_top_k_arr": ONES}, TypeError, "maybe_top_k_arr must have dtype"),
        (
            {"maybe_top_p_arr": torch.ones(3)},
            ValueError,
            "maybe_top_p_arr must have shape [2], a value for each row of",
        ),
        ({"top_k_val": 2.5}, TypeError, "top_k_val must be an integer"),
        ({"top_p_val": 1.5}, ValueError, "top_p_val must be from 0 to 1"),
        ({"deterministic": "yes"}, TypeError, "deterministic must be True or False"),
    ],
)
def test_bad_filters_are_refused_in_aiters_words(changes, error, message):
    with refuses(error, message):
        aiter.top_k_top_p_sampling_from_probs(**JOINT | changes)
