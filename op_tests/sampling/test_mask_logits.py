"""mask_logits and vLLM's apply_top_k_top_p."""

import pytest
import torch
from support import DTYPES, INF, NAN, randn
from vocab_support import FILTERS, ORDERS, assert_identical, checked_mask, hard_rows

from aiter_lite import mask_logits
from aiter_lite.compat import vllm

pytestmark = pytest.mark.contract


def kept(logits, **filters):
    return (mask_logits(logits, **filters) > -INF).nonzero().flatten().tolist()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [1, 5, 1000, pytest.param(33001, marks=pytest.mark.large)])
def test_hard_rows(device, dtype, vocab):
    logits = hard_rows(vocab, dtype, device)
    for filters in FILTERS:
        masked, copy = checked_mask(logits, **filters), logits.clone()
        assert_identical([mask_logits(copy, out=copy, **filters)], [masked])


@pytest.mark.parametrize("padding", [0, 2000])
def test_the_filters_apply_in_order(device, padding):
    logits = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15] + [0.0] * padding, device=device).log()
    assert kept(logits, top_k=3) == [1, 3, 4]
    assert kept(logits, top_p=0.75) == [1, 3, 4]
    assert kept(logits, top_k=3, top_p=0.75) == [1, 3]  # 0.7 of the 0.85 that top-k left
    assert kept(logits, min_p=0.3) == [1, 3, 4]
    assert kept(logits, top_p=0.75, min_p=0.3) == [1, 3, 4]  # min-p first would leave two
    assert kept(logits, top_p=0) == kept(logits, min_p=1) == [1]


@pytest.mark.parametrize("padding", [0, 2000])
def test_what_top_p_is_a_share_of_in_each_order(device, padding):
    logits = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15] + [0.0] * padding, device=device).log()
    for filters, counts in [
        ({"top_k": 3, "top_p": 0.75}, [2, 2, 3]),
        ({"top_p": 0.75, "min_p": 0.3}, [3, 2, 3]),
        ({"top_k": 4, "top_p": 0.45, "min_p": 0.3}, [2, 1, 2]),
        ({"top_k": 2, "top_p": 0.75}, [2, 2, 2]),  # the whole row's share is never reached
    ]:
        assert [len(kept(logits, order=order, **filters)) for order in ORDERS] == counts


@pytest.mark.sweep
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("temperature", [0.6, 1.7])
def test_hard_rows_in_each_order(device, order, temperature):
    logits = hard_rows(3001, torch.float32, device)
    for top_k, min_p in [(0, 0.05), (40, 0), (40, 0.2), (1500, 0.01)]:
        checked_mask(logits, order=order, temperature=temperature, top_k=top_k, top_p=0.7, min_p=min_p)


def test_temperature_moves_the_cut_but_scales_nothing(device):
    logits = torch.tensor([1.0, 3.0, 2.0, 3.0], device=device)
    for temperature, expected in [(0, [-INF, 3, -INF, -INF]), (0.5, [-INF, 3, -INF, 3]), (4, [1, 3, 2, 3])]:
        assert mask_logits(logits, temperature=temperature, min_p=0.3).tolist() == expected


@pytest.mark.parametrize("vocab", [10, 40000])
def test_ties_are_cut_exactly(device, vocab):
    logits = torch.zeros(vocab, device=device)
    for tenths in range(1, 11):
        first = list(range(vocab * tenths // 10))
        assert kept(logits, top_p=tenths / 10) == kept(logits, top_k=len(first)) == first
    assert len(kept(logits, min_p=1)) == vocab


def test_tokens_too_unlikely_to_be_drawn_can_still_be_kept(device):
    logits = torch.tensor([0.0, -60.0, -200.0, NAN], device=device)
    assert kept(logits) == kept(logits, top_k=3) == [0, 1, 2]
    assert kept(logits, min_p=1e-30) == [0, 1]


def test_vllms_signature_masks_in_place(device):
    logits = randn(4, 5000, device=device)
    k = torch.tensor([5, 5000, 50, 5000], dtype=torch.int32, device=device)
    p = torch.tensor([1.0, 0.5, 0.9, 1.0], device=device)
    for arguments, filters in [
        ((k, p), {"top_k": k, "top_p": p}),
        ((k, None), {"top_k": k}),
        ((None, p), {"top_p": p}),
    ]:
        copy = logits.clone()
        assert vllm.apply_top_k_top_p(copy, *arguments, has_topp_only_rows=False) is copy
        assert_identical([copy], [checked_mask(logits, **filters)])
    logits[0, 0] = NAN
    assert vllm.apply_top_k_top_p(logits, None, None) is logits
    assert logits[0, 0].isnan()
