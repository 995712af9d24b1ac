"""MaskLogitsProcessor against transformers' warpers."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from patch_support import TOKENS, VOCAB, make_model, transformers
from support import INF, NAN, needs_gpu, randn, refuses

from aiter_lite.integrations.transformers import MaskLogitsProcessor

NO_WARPERS = dict.fromkeys(["temperature", "top_k", "top_p", "min_p"])
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def warped(scores, temperature, top_k, top_p, min_p, least=1):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or scores.shape[-1], min_tokens_to_keep=least),
        transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=least),
        transformers.MinPLogitsWarper(min_p, min_tokens_to_keep=least),
    ]
    return transformers.LogitsProcessorList(warpers)(None, scores)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.5, 0.7, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    least=st.sampled_from([1, 1, 2, 7, 400]),
)
def test_it_keeps_what_the_warpers_keep(device, seed, temperature, top_k, top_p, min_p, least):
    scores = randn(3, 300, seed=seed, device=device) * 2
    before = scores.clone()
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "min_tokens_to_keep": least}
    got = MaskLogitsProcessor(temperature=temperature, **filters)(None, scores)
    assert torch.equal(scores, before)
    # A token within 1e-5 of top_p's limit may fall on either side.
    fewest = warped(scores, temperature, top_k, top_p * (1 - 2e-5) if top_p < 1 else 1.0, min_p, least)
    most = warped(scores, temperature, top_k, min(top_p + 2e-5, 1.0), min_p, least)
    assert ((got == fewest) | (got == most)).all()


def test_ties_and_nan():
    scores = torch.tensor([[1.0, NAN, 1.0, 1.0]])
    assert MaskLogitsProcessor(top_k=2)(None, scores).tolist() == [[1.0, -INF, 1.0, -INF]]


def kept(scores):
    assert not (scores.isnan() | scores.isposinf()).any()
    return scores[0].isfinite().nonzero().flatten().tolist()


@every_dtype
@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-4, 1e8, 3e38])
def test_the_best_token_stays_at_any_temperature(device, dtype, temperature):
    scores = torch.tensor([[8, 9, 12, -3]], dtype=dtype, device=device)
    for row in (scores, scores - 20):
        assert kept(MaskLogitsProcessor(temperature=temperature, top_k=1)(None, row)) == [2]


def true_probabilities(row, temperature, top_k):
    """In exact arithmetic up to the exponential."""
    ranked = sorted((i for i, x in enumerate(row) if x > -INF), key=lambda i: -row[i])[: top_k or None]
    values = {i: Fraction(min(row[i], torch.finfo(torch.float32).max)) for i in ranked}
    gaps = {i: (x - values[ranked[0]]) / Fraction(temperature) for i, x in values.items()}
    weights = torch.tensor([math.exp(max(gaps.get(i, -999), -999)) for i in range(len(row))], dtype=torch.float64)
    return weights / weights.sum()


@every_dtype
@pytest.mark.parametrize("least", [1, 2])
def test_the_softmax_is_the_true_one(device, dtype, least):
    info = torch.finfo(dtype)
    close = torch.tensor([0, 2, 4, 6], dtype=torch.float64) * info.eps
    rows = [
        *(size * (1 + close) for size in (12, -12, info.max / 2, -info.max / 2)),
        close * info.tiny * 4,  # subnormal, and apart by more than the division's rounding
        *map(torch.tensor, ([NAN, 9, -INF, 12], [3, INF, NAN, INF], [-info.max, 1, info.max, 0])),
    ]
    scores = torch.stack(rows).to(device, dtype)
    for temperature, top_k in itertools.product([5e-324, 1e-44, 1e-40, 1e-6, 0.01, 0.7, 1, 3, 1e30, 3e38], [0, 2]):
        processor = MaskLogitsProcessor(temperature=temperature, top_k=top_k, min_tokens_to_keep=least)
        got = processor(None, scores)
        assert got.dtype == (dtype if temperature == 1 else torch.float32)
        expected = torch.stack([true_probabilities(row, temperature, top_k) for row in scores.tolist()])
        torch.testing.assert_close(got.cpu().double().softmax(-1), expected, rtol=1e-3, atol=1e-30)


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.4}])
def test_scores_whose_quotients_underflow_keep_their_ranks(device, filters):
    scores = torch.tensor([[1e-9, 4e-9, 2e-9, 3e-9]], device=device)
    assert kept(MaskLogitsProcessor(temperature=3e38, **filters)(None, scores)) == [1, 3]


@pytest.mark.parametrize("temperature", [1e-40, 0.7, 1.0, 1e30])
@pytest.mark.parametrize("least", [1, 3])
def test_a_forbidden_token_never_comes_back(device, temperature, least):
    processor = MaskLogitsProcessor(temperature=temperature, min_tokens_to_keep=least)
    assert kept(processor(None, torch.tensor([[NAN, -INF, 5, -INF]], device=device))) == [2]
    assert kept(processor(None, torch.tensor([[NAN, -INF, -INF, -INF]], device=device))) == []


@pytest.mark.parametrize("temperature", [1e-40, 1.0])
@pytest.mark.parametrize("filters", [{"top_p": 0.5}, {"top_k": 1}, {"min_p": 0.5}])
def test_beam_sampling_keeps_two_tokens(device, temperature, filters):
    processor = MaskLogitsProcessor(temperature=temperature, min_tokens_to_keep=2, **filters)
    assert kept(processor(None, torch.tensor([[0.0, 20, 1, -3]], device=device))) == [1, 2]


def test_scores_that_need_gradients_and_float64():
    processor = MaskLogitsProcessor(temperature=0.5, top_k=1)
    got = processor(None, torch.tensor([[1.0, 2.0]], requires_grad=True))
    assert (got.tolist(), got.requires_grad) == ([[-INF, 4.0]], False)
    with refuses(TypeError, "scores must have dtype torch.float32, torch.float16 or torch.bfloat16, got torch.float64"):
        processor(None, torch.ones(1, 2, dtype=torch.float64))


def generate(model, **options):
    tokens = TOKENS.to(model.device)
    torch.manual_seed(1)
    options |= {"do_sample": True, "max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)


@pytest.mark.parametrize(("beams", "top_p"), [(1, 0.9), (2, 0.01)])
def test_generate_draws_the_same_tokens(device, beams, top_p):
    model, options = make_model("mixtral", device), {"temperature": 0.7, "top_k": 20, "top_p": top_p, "min_p": 0.05}
    expected = generate(model, num_beams=beams, **options)
    processor = MaskLogitsProcessor(min_tokens_to_keep=beams, **options)
    got = generate(model, num_beams=beams, logits_processor=[processor], **NO_WARPERS)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.scores, expected.scores)


def test_generates_own_warpers_run_unless_they_are_turned_off():
    model, processors = make_model("mixtral"), [MaskLogitsProcessor()]
    assert generate(model, logits_processor=processors).scores[0].isfinite().sum(-1).tolist() == [50, 50]
    model.generation_config.update(do_sample=True, temperature=0.1, top_k=3, top_p=0.5, min_p=0.5)
    output = generate(model, logits_processor=processors, output_logits=True, **NO_WARPERS)
    assert output.scores[0].isfinite().sum(-1).tolist() == [VOCAB, VOCAB]
    assert torch.equal(output.scores[0], output.logits[0])


@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be above 0, got 0: to be greedy, pass do_sample=False"),
        ({"temperature": NAN}, ValueError, "temperature must be finite in float32, got nan"),
        ({"top_k": 1.5}, TypeError, "top_k must be an integer, got float"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1, got 1.5"),
        ({"top_p": torch.ones(2)}, TypeError, "top_p must be a number, got Tensor"),
        ({"min_p": -0.1}, ValueError, "min_p must be from 0 to 1, got -0.1"),
        ({"min_tokens_to_keep": 0}, ValueError, f"min_tokens_to_keep must be from 1 to {2**63 - 1}, got 0"),
    ],
)
def test_bad_options_are_refused_at_once(options, exception, message):
    with refuses(exception, message):
        MaskLogitsProcessor(**options)


@needs_gpu
@pytest.mark.parametrize("least", [1, 7])
def test_a_cuda_graph_replays_it(least):
    processor = MaskLogitsProcessor(temperature=0.5, top_k=5, min_tokens_to_keep=least)
    scores = torch.zeros(3, 300, device="cuda")
    processor(None, scores)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = processor(None, scores)
    scores.copy_(randn(3, 300))
    graph.replay()
    assert torch.equal(got, warped(scores, 0.5, 5, 1.0, 0.0, least))
