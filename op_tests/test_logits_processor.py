"""MaskLogitsProcessor against transformers' warpers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from patch_support import TOKENS, VOCAB, make_model, transformers
from support import INF, NAN, needs_gpu, randn, refuses

from aiter_lite.integrations.transformers import MaskLogitsProcessor

NO_WARPERS = dict.fromkeys(["temperature", "top_k", "top_p", "min_p"])


def warped(scores, temperature, top_k, top_p, min_p):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or scores.shape[-1]),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, scores)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.5, 0.7, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_it_keeps_what_the_warpers_keep(device, seed, temperature, top_k, top_p, min_p):
    scores = randn(3, 300, seed=seed, device=device) * 2
    before = scores.clone()
    got = MaskLogitsProcessor(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)(None, scores)
    assert torch.equal(scores, before)
    # A token within 1e-5 of top_p's limit may fall on either side.
    fewest = warped(scores, temperature, top_k, top_p * (1 - 2e-5) if top_p < 1 else 1.0, min_p)
    most = warped(scores, temperature, top_k, min(top_p + 2e-5, 1.0), min_p)
    assert ((got == fewest) | (got == most)).all()


def test_ties_and_nan():
    scores = torch.tensor([[1.0, NAN, 1.0, 1.0]])
    assert MaskLogitsProcessor(top_k=2)(None, scores).tolist() == [[1.0, -INF, 1.0, -INF]]


def generate(model, **options):
    tokens = TOKENS.to(model.device)
    torch.manual_seed(1)
    options |= {"do_sample": True, "max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)


def test_generate_draws_the_same_tokens(device):
    model, options = make_model("mixtral", device), {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    expected = generate(model, **options)
    got = generate(model, logits_processor=[MaskLogitsProcessor(**options)], **NO_WARPERS)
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
    ],
)
def test_bad_options_are_refused_at_once(options, exception, message):
    with refuses(exception, message):
        MaskLogitsProcessor(**options)


@needs_gpu
def test_a_cuda_graph_replays_it():
    processor, scores = MaskLogitsProcessor(temperature=0.5, top_k=5), torch.zeros(3, 300, device="cuda")
    processor(None, scores)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = processor(None, scores)
    scores.copy_(randn(3, 300))
    graph.replay()
    assert torch.equal(got, warped(scores, 0.5, 5, 1.0, 0.0))
