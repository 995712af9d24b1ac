"""Rows that reach each way of finding a token: a GPU's tiles, segments, clusters, shortlists and histograms."""

import pytest
import torch
from support import INF, NAN, randn
from vocab_support import (
    LONG_FOR_GPUS,
    ORDERS,
    assert_identical,
    checked_logprobs,
    checked_mask,
    checked_probs,
    checked_sample,
    checked_verify,
    random_edits,
    sampled,
    zipf_rows,
)

from aiter_lite.ops.sampling.reference import uniforms

pytestmark = pytest.mark.contract
NUCLEI = [1, 30, 100, 700, 4000]
# One block, a cluster with a ragged end, and then one, two and several tiles to a segment.
VOCABS = [5000, 9001, *(pytest.param(vocab, marks=LONG_FOR_GPUS) for vocab in (151936, 163844, 400003))]
LOWEST_OFFSET, HIGHEST_OFFSET = 13061623, 25266344  # whose numbers for seed 7 are next to 0 and to 1


@pytest.mark.parametrize("vocab", VOCABS)
def test_nuclei_of_each_size(device, vocab):
    logits = zipf_rows(vocab, NUCLEI, device=device)
    for offset, filters in enumerate([{"top_p": 0.94}, {"min_p": 0.15}, {"top_p": 0.9, "min_p": 0.3}, {}]):
        checked_sample(logits, offset=offset, raw_logprobs=offset == 1, **filters)
    kept = (checked_mask(logits, top_p=0.94) > -INF).sum(1).tolist()
    assert all(0.9 * head <= count <= head for count, head in zip(kept, NUCLEI, strict=True))
    checked_probs(logits, top_p=0.94, temperature=0.8)


@pytest.mark.parametrize("order", ORDERS)
def test_nuclei_of_each_size_with_every_filter_and_edit(device, order):
    logits, edits = zipf_rows(12000, NUCLEI, device=device), random_edits(len(NUCLEI), 12000, device)
    for top_k in (0, 60, 2000):
        checked_sample(logits, order=order, top_k=top_k, top_p=0.8, min_p=0.002, **edits)
        checked_probs(logits, order=order, top_k=top_k, top_p=0.8, min_p=0.002)


@pytest.mark.parametrize("vocab", VOCABS[:4])
def test_a_nucleus_within_one_tile(device, vocab):
    logits = zipf_rows(vocab, NUCLEI[1:4], device=device).sort().values
    for rows in (logits, logits.flip(1)):
        checked_sample(rows, top_p=0.94)
        checked_sample(rows, min_p=0.15)


@pytest.mark.parametrize("vocab", VOCABS[:4])
def test_stretches_with_nothing_to_draw(device, vocab):
    logits, third = randn(6, vocab, device=device), vocab // 3
    logits[0, :-third], logits[1, third:], logits[2, 100:-100] = -INF, NAN, -3e38
    logits[3, [third, vocab - 1]] = INF
    logits[4, : 2 * third] -= 200  # which underflow beside the others
    logits[5, :third], logits[5, third : 2 * third] = NAN, -INF
    for options in ({}, {"offset": 1, "temperature": 40.0}, {"top_p": 0.3}, {"temperature": 0, "raw_logprobs": True}):
        checked_sample(logits, **options)
    checked_probs(logits)
    checked_logprobs(logits, torch.full((6,), third, device=device), 3)


@pytest.mark.parametrize("vocab", VOCABS)
def test_greedy_takes_the_first_of_ties_that_lie_apart(device, vocab):
    firsts = [0, 1023, 1024, 2048, vocab // 2, vocab - 1]
    logits = -randn(len(firsts), vocab, device=device).abs() - 1
    for row, first in enumerate(firsts):
        logits[row, first :: vocab // 19], logits[row, first] = 0.0, -0.0
    for options in ({"temperature": 0}, {"temperature": logits[:, 0] * 0}, {"top_k": 1}, {"top_p": 0}):
        assert sampled(logits, **options)[0].tolist() == firsts


@pytest.mark.parametrize("distance", [2**power for power in range(13, 19)])
def test_greedy_takes_the_first_of_ties_that_one_wave_reads(device, distance):
    """A wave comes back after some power of two of tokens, which depends on its size and the cluster's."""
    logits = torch.zeros(1, distance + 100, device=device)
    logits[0, 0], logits[0, 5::distance] = -INF, 9
    for columns in (logits, logits[:, :-1]):
        assert sampled(columns, temperature=logits[:, 1])[0].tolist() == [5]


@pytest.mark.large
@pytest.mark.gpu_threshold
@pytest.mark.parametrize("rows", [8, 16, 31, 67, 133])
def test_greedy_breaks_ties_alike_in_any_batch(device, rows):
    logits = randn(rows, 151936, device=device).clamp(max=3).bfloat16()
    firsts = (logits == 3).int().cumsum(1).eq(0).sum(1)
    for temperature in (0, torch.zeros(rows, device=device)):
        assert torch.equal(sampled(logits, temperature=temperature)[0], firsts)


@pytest.mark.parametrize("vocab", VOCABS[:4])
def test_the_extreme_random_numbers_draw_the_first_and_the_last_token(device, vocab):
    offsets, seeds = torch.tensor([LOWEST_OFFSET, HIGHEST_OFFSET], device=device), torch.full((2,), 7, device=device)
    assert uniforms(seeds, offsets, 2).tolist() == pytest.approx([0, 1], abs=1e-7)
    logits = torch.full((2, vocab), -INF, device=device)
    allowed = torch.arange(1500, vocab - 1500, vocab // 50, device=device)
    logits[:, allowed] = randn(len(allowed), device=device)
    assert checked_sample(logits, seed=seeds, offset=offsets)[0].tolist() == allowed[[0, -1]].tolist()
    for filters in ({"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 9}):
        kept = (checked_mask(logits[0], **filters) > -INF).sum()
        best_first = logits[0].argsort(descending=True)
        tokens, _ = checked_sample(logits, seed=seeds, offset=offsets, **filters)
        assert tokens.tolist() == [best_first[0], best_first[kept - 1]]


@pytest.mark.parametrize("head", NUCLEI[1:])
def test_all_operators_cut_top_p_at_the_same_token(device, head):
    """Each row's top-p is a few roundings from a token's running probability, where either side would be right."""
    row, rows, last = zipf_rows(9001, [head], device=device)[0], 16, head // 2
    running = row.double().softmax(0).sort(descending=True).values.cumsum(0)
    steps = torch.tensor([-400, -16, -8, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 16, 400], device=device)
    logits, options = row.expand(rows, -1), {"top_p": (running[last] + steps * 2.0**-24).float()}
    kept, probs = checked_mask(logits, **options) > -INF, checked_probs(logits, **options)
    assert set(kept.sum(1).tolist()) == {last + 1, last + 2}
    assert torch.equal(probs > 0, kept)

    draw = {"seed": torch.full((rows,), 7, device=device), "offset": HIGHEST_OFFSET} | options
    tokens, logprobs = checked_sample(logits, **draw)
    assert torch.equal(tokens, logits.where(kept, INF).argmin(1))
    assert torch.equal(checked_verify(logits[:, None], tokens[:, None][:, :0], **draw)[0][:, 0], tokens)
    assert_identical(sampled(logits.T.contiguous().T, **draw), (tokens, logprobs))
    alone = draw | {"seed": 7, "top_p": options["top_p"][7].item()}
    assert_identical(sampled(logits[7:8], **alone), (tokens[7], logprobs[7]))
