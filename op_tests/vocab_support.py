"""What the tests of the vocabulary operators share."""

import torch

import aiter_lite
from aiter_lite.core import capability
from aiter_lite.harness.inputs import hard_rows  # noqa: F401
from aiter_lite.ops.sampling.declaration import TOPK
from aiter_lite.ops.sampling.options import Options
from aiter_lite.ops.sampling.reference import Distribution, check_topk, philox, uniforms  # noqa: F401

POISON_BYTE = 0x5A
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.05},
    {"top_k": 64, "min_p": 0.3},
    {"top_k": 65, "top_p": 0.8},
    {"top_k": 1024, "top_p": 0.5},
    {"top_k": 1025},
    {"top_k": 4000, "top_p": 0.97},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"top_p": 0.99999},
    {"min_p": 0.01},
    {"top_p": 0.6, "min_p": 0.2},
]
# Filters that take each of the GPU's paths.
PATHS = [{"top_k": 40, "top_p": 0.9}, {"top_k": 700}, {"top_p": 0.9}, {"top_k": 2000, "min_p": 0.1}]
# Row counts that meet each way of sharing a row among a GPU's blocks.
BATCH_SIZES = [row.most_rows or 999 for row in capability.table(TOPK) if row.backend == "cuda"]


def framed(*shape, dtype, device):
    """A view into the middle of a poisoned buffer, and a check that nothing around it was written."""
    buffer = torch.empty([size + 2 for size in shape], dtype=dtype, device=device)
    buffer.view(torch.uint8).fill_(POISON_BYTE)
    view = buffer[(slice(1, -1),) * len(shape)]

    def result():
        written = view.clone()
        view.copy_(buffer.flatten()[0].clone())
        assert (buffer.view(torch.uint8) == POISON_BYTE).all()
        return written

    return view, result


def checked_topk(x, k, largest=True):
    """Through the module, since `topk` makes its own outputs."""
    (values, get_values), (ids, get_ids) = (
        framed(*x.shape[:-1], k, dtype=dtype, device=x.device) for dtype in (x.dtype, torch.int64)
    )
    TOPK.run({}, (x.dtype,), x, values, ids, *Options(top_k=k), int(not largest))
    result = get_values(), get_ids()
    check_topk(x, *result, largest=largest)
    return result


def sampled(logits, **options):
    (tokens, get_tokens), (logprobs, get_logprobs) = (
        framed(*logits.shape[:-1], dtype=dtype, device=logits.device) for dtype in (torch.int64, torch.float32)
    )
    aiter_lite.sample(logits, out=(tokens, logprobs), **options)
    return get_tokens(), get_logprobs()


def checked_sample(logits, seed=7, offset=0, raw_logprobs=False, **filters):
    """Compares the very token with the reference's, for the same random number."""
    result = sampled(logits, seed=seed, offset=offset, raw_logprobs=raw_logprobs, **filters)
    shares = uniforms(seed, offset, result[0].numel()).to(logits.device)
    Distribution(logits, **filters).check_sample(*result, uniforms=shares, raw_logprobs=raw_logprobs)
    return result


def checked_mask(logits, **filters):
    out, result = framed(*logits.shape, dtype=logits.dtype, device=logits.device)
    assert aiter_lite.mask_logits(logits, out=out, **filters) is out
    masked = result()
    Distribution(logits, **filters).check_mask(masked)
    return masked


def every_result(logits, seeds):
    results = [*aiter_lite.topk(logits, 30), *aiter_lite.topk(logits, 600), *aiter_lite.topk(logits, 1600)]
    for filters in PATHS:
        results += [*aiter_lite.sample(logits, seed=seeds, raw_logprobs="min_p" in filters, **filters)]
        results.append(aiter_lite.mask_logits(logits, **filters))
    return results


def assert_identical(got, expected):
    for left, right in zip(got, expected, strict=True):
        assert torch.equal(*(side.flatten().contiguous().view(torch.uint8) for side in (left, right)))


def assert_follows(tokens, probabilities):
    """A chi-square test at the level of one in a million, with the rare tokens pooled."""
    counts = torch.bincount(tokens.cpu().flatten(), minlength=len(probabilities)).double()
    expected = probabilities.double().cpu() * tokens.numel()
    assert counts[expected == 0].sum() == 0
    # Rare neighbours share a cell, so that cells expect about twenty draws.
    cells = ((expected.cumsum(0) - expected) / 20).long().clamp(max=max(0, tokens.numel() // 20 - 1))
    counts, expected = (torch.bincount(cells, weights=values) for values in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert len(expected) > 1
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2) > 1e-6
