"""A row gives the same bits in any layout and batch, for each of the vocabulary operators."""

import pytest
import torch
from support import DTYPES, backend_of, randn
from vocab_support import (
    BATCH_SIZES,
    PATHS,
    assert_identical,
    checked_mask,
    checked_sample,
    checked_topk,
    every_result,
    hard_rows,
)

from aiter_lite import mask_logits, sample, top_k_sampling, topk

pytestmark = pytest.mark.contract


@pytest.mark.large
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_batch_size(device, dtype):
    logits = hard_rows(70001 if backend_of(device) != "cpu" else 4001, dtype, device).repeat(2, 1)
    seeds = torch.arange(len(logits), device=device)
    checked_topk(logits, 30)
    for filters in PATHS:
        checked_sample(logits, seed=seeds, **filters)
        checked_mask(logits, **filters)
    expected = every_result(logits, seeds)
    assert len(logits) > BATCH_SIZES[-2]
    for size in (1, *BATCH_SIZES[:-1]):
        parts = map(every_result, logits.split(size), seeds.split(size))
        assert_identical(map(torch.cat, zip(*parts, strict=True)), expected)


@pytest.mark.large
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [BATCH_SIZES[0], BATCH_SIZES[-1]])
def test_any_alignment_and_strides(device, dtype, size):
    vocab = 33000 if backend_of(device) != "cpu" else 3000
    rows = hard_rows(vocab, dtype, device)
    for logits in torch.cat([rows, rows]).split(size)[:4]:
        seeds = torch.arange(len(logits), device=device)
        expected = every_result(logits, seeds)
        wide = torch.empty(len(logits), 2 * vocab + 16, dtype=dtype, device=device)
        for columns in [*(slice(start, start + vocab) for start in range(1, 8)), slice(0, 2 * vocab, 2)]:
            view = wide.fill_(1e4)[:, columns].copy_(logits)
            assert_identical(every_result(view, seeds), expected)
            for filters in PATHS[::2]:
                in_place = mask_logits(view.copy_(logits), out=view, **filters)
                assert_identical([in_place], [mask_logits(logits, **filters)])
            assert (wide == 1e4).sum() - (view == 1e4).sum() == wide.numel() - view.numel()
        assert_identical(every_result(logits.T.contiguous().T, seeds.repeat_interleave(3)[::3]), expected)


@pytest.mark.parametrize("columns", [slice(3, 9004), slice(0, None, 2)], ids=["unaligned", "strided"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_few_rows_that_are_not_packed(device, dtype, columns):
    view, seeds = hard_rows(9010, dtype, device)[4:22:6, columns], torch.arange(3, device=device)
    assert_identical(every_result(view, seeds), every_result(view.clone(), seeds))
    checked_sample(view, top_p=0.9)


def test_leading_dimensions(device):
    logits = randn(3, 5, 4, 2001, device=device).permute(2, 0, 1, 3)[:, :, ::2]
    flat, seeds = logits.reshape(-1, 2001), torch.arange(36, device=device)
    assert_identical(every_result(logits, seeds.view(4, 3, 3)), every_result(flat, seeds))
    assert_identical(every_result(logits, seeds), every_result(flat, seeds))
    assert_identical(checked_sample(logits), checked_sample(flat))
    assert [result.shape for result in sample(logits)] == [(4, 3, 3)] * 2
    assert [result.shape for result in topk(logits, 2)] == [(4, 3, 3, 2)] * 2


def test_one_row_and_no_rows(device):
    row, none = randn(100, device=device), torch.empty(0, 100, device=device)
    results = (*sample(row), *topk(row, 3), *top_k_sampling(row))
    assert [result.shape for result in results] == [(), (), (3,), (3,), (1,), (1,)]
    results = (*sample(none, top_k=torch.empty(0, dtype=torch.int32, device=device)), *topk(none, 3), mask_logits(none))
    assert [result.shape for result in results] == [(0,), (0,), (0, 3), (0, 3), (0, 100)]


def test_results_carry_no_gradient(device):
    logits = randn(2, 2000, device=device).requires_grad_()
    assert not any(result.requires_grad for result in every_result(logits, 0))


def test_tens_of_thousands_of_rows(device):
    logits = randn(70000, 37, dtype=torch.bfloat16, device=device)
    checked_topk(logits, 5)
    checked_sample(logits, top_k=9, top_p=0.9)
    checked_mask(logits, top_p=0.8)


@pytest.mark.parametrize("vocab", [4099, 16387], ids=["one block", "a cluster"])
@pytest.mark.parametrize("operator", ["topk", "sample", "mask_logits"])
def test_each_path_on_a_few_rows(device, operator, vocab):
    """Small enough for compute-sanitizer's racecheck. The second row's ties overflow the fast paths."""
    logits = torch.stack([randn(vocab), torch.arange(vocab) == 9]).to(device)
    if operator == "topk":
        for k in (60, 600, 1100):
            checked_topk(logits, k)
    elif operator == "sample":
        for filters in PATHS:
            checked_sample(logits, raw_logprobs="top_k" in filters, **filters)
    else:
        for filters in PATHS[:3]:
            checked_mask(logits, **filters)
