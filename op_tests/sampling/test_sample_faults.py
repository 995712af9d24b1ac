"""Kinds of fault that have been reported against other samplers."""

import pytest
import torch
from support import INF, NAN, needs_gpu, randn
from vocab_support import assert_follows, assert_identical, checked_mask, checked_sample, checked_topk, sampled

from aiter_lite import mask_logits, sample, token_logprobs, top_k_sampling, topk, verify

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("k", [50, 1024, 2048])
def test_a_full_candidate_buffer_drops_no_winner(device, k):
    ramp = (1 + torch.arange(65536, device=device) * 2.0**-20).repeat(33, 1)
    assert topk(ramp, k)[1].tolist() == [list(range(65535, 65535 - k, -1))] * 33
    assert topk(torch.ones_like(ramp), k)[1].tolist() == [list(range(k))] * 33


@pytest.mark.parametrize("vocab", [7, 1001, 49155])
def test_index_0_is_no_filler(device, vocab):
    logits = randn(4, vocab, device=device) - 9
    logits[:, 0] = -1
    _, indices = checked_topk(logits, min(vocab, 50))
    assert (indices == 0).sum(1).tolist() == [1] * 4
    checked_sample(logits, top_k=50)


@pytest.mark.parametrize("vocab", [1000, 5000])
@pytest.mark.parametrize(
    "options", [{"top_k": 50}, {"top_p": 0.9}, {"temperature": 0}, {"raw_logprobs": True}], ids=str
)
def test_no_valid_token(device, vocab, options):
    logits = torch.tensor([NAN, -INF, -INF], device=device)[:, None].repeat(1, vocab)
    logits[2, 777] = -3e38
    tokens, logprobs = sampled(logits, **options)
    assert (tokens.tolist(), logprobs.tolist()) == ([0, 0, 777], [-INF, -INF, 0.0])
    assert [result.flatten().tolist() for result in top_k_sampling(logits)] == [[0.0, 0.0, 1.0], [0, 0, 777]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_mixed_per_row_k(device, dtype):
    rows, vocab = 512 if device.type == "cuda" else 12, 131072
    logits, seeds = randn(rows, vocab, device=device), torch.arange(rows, device=device)
    cycle = [1, 50, vocab, 0, -1, 2**30]
    top_k = torch.tensor(cycle, dtype=dtype, device=device)[seeds % 6]
    tokens, logprobs = checked_sample(logits, top_k=top_k, seed=seeds)
    masked = checked_mask(logits, top_k=top_k)
    for row in range(rows):
        k = cycle[row % 6]
        alone = *sample(logits[row], top_k=k, seed=row), mask_logits(logits[row], top_k=k)
        assert_identical(alone, (tokens[row], logprobs[row], masked[row]))


@needs_gpu
def test_more_than_2_to_the_31_logits():
    logits = torch.zeros(14136, 151936, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 10
    expected = [0] * 14135 + [151935]
    assert topk(logits, 1)[1].flatten().tolist() == sample(logits, top_k=1)[0].tolist() == expected
    last = torch.tensor(expected, device="cuda")
    assert token_logprobs(logits, last)[2].tolist() == [151936] * 14135 + [1]
    drafts = torch.zeros(len(logits) // 2, 1, dtype=torch.int32, device="cuda")
    assert verify(logits.view(-1, 2, 151936), drafts, temperature=0)[0].flatten().tolist() == expected
    assert mask_logits(logits, top_k=1, out=logits)[-1, -2:].tolist() == [-INF, 10]


def test_tokens_follow_their_seeds(device):
    logits, seeds = torch.zeros(4, 30000, device=device), torch.tensor([1111, 2222, 3333, 4444], device=device)
    tokens, order = sample(logits, seed=seeds)[0], [2, 0, 3, 1]
    assert len(tokens.unique()) == 4
    assert torch.equal(sample(logits, seed=seeds[order])[0], tokens[order])


def test_each_call_draws_afresh(device):
    logits = torch.zeros(1, 1024, device=device)
    torch.manual_seed(0)
    assert_follows(torch.cat([sample(logits)[0] for _ in range(1000)]), logits[0].softmax(0))


@needs_gpu
@pytest.mark.parametrize("seed", [None, -1])
def test_each_replay_draws_afresh(seed):
    logits = torch.zeros(1, 1024, device="cuda")
    seed = seed and torch.tensor([seed], device="cuda")
    torch.manual_seed(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        token, _ = sample(logits, seed=seed)
    assert_follows(torch.cat([graph.replay() or token.clone() for _ in range(1000)]), logits[0].softmax(0))


@needs_gpu
def test_overlapping_streams_share_nothing():
    calls = 5000
    inputs = [randn(8, 151936, device="cuda", seed=seed) for seed in range(2)]
    top_k = torch.tensor([50, 0] * 4, device="cuda")
    expected = [checked_sample(logits, top_k=top_k, top_p=0.9) for logits in inputs]
    tokens = torch.empty(2, calls, 8, dtype=torch.int64, device="cuda")
    logprobs = torch.empty(2, calls, 8, device="cuda")
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for call in range(calls):
        for side, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if call % 500 == 0:
                    torch.cuda._sleep(40_000_000)  # lets calls queue up, so that they do overlap
                sample(inputs[side], top_k=top_k, top_p=0.9, seed=7, out=(tokens[side, call], logprobs[side, call]))
    torch.cuda.synchronize()
    for side, wanted in enumerate(expected):
        assert_identical((tokens[side], logprobs[side]), (result.expand(calls, -1) for result in wanted))
