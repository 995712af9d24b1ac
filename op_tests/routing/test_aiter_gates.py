"""aiter's topk_gating, grouped_topk and biased_grouped_topk."""

import pytest
import torch
from adapter_support import DEEPSEEK_V3, router_outputs, small_bias
from support import assert_same_bits, hard_logits, is_untouched, poisoned, randn

import aiter_lite as aiter
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract


def test_topk_gating_defaults_to_renormalised_sqrt_softplus(device):
    logits = hard_logits(16, torch.float32, device)
    weights, ids, _ = router_outputs(logits, 4)
    assert aiter.topk_gating(weights, ids, logits) is None
    reference.check(logits, weights, ids, score="sqrtsoftplus", renormalize=True)


@pytest.mark.parametrize(
    ("score", "experts", "k", "dtype", "renormalize"),
    [
        ("sqrtsoftplus", 256, 6, torch.float32, True),
        ("sigmoid", 16, 4, torch.float32, True),
        ("softmax", 16, 4, torch.bfloat16, False),
    ],
    ids=str,
)
def test_topk_gating(device, score, experts, k, dtype, renormalize):
    logits, bias = hard_logits(experts, dtype, device), small_bias(experts, device)
    weights, ids, _ = router_outputs(logits, k)
    aiter.topk_gating(weights, ids, logits, bias, renormalize, 1.5, score)
    reference.check(logits, weights, ids, score=score, bias=bias, renormalize=renormalize, scale=1.5)


@pytest.mark.parametrize(("score", "shared"), [("sqrtsoftplus", 2), ("sigmoid", 1)])
def test_topk_gating_gives_shared_experts_weights_and_no_ids(device, score, shared):
    logits, bias = hard_logits(16 + shared, torch.float32, device), small_bias(16, device)
    weights, ids, _ = router_outputs(logits, 4 + shared + 1)
    aiter.topk_gating(weights[:, :-1], ids[:, :4], logits, bias, True, 2.5, score, shared)
    assert is_untouched(weights[:, -1])
    assert is_untouched(ids[:, 4:])
    ids[:, 4:-1] = torch.arange(16, 16 + shared, device=device)  # as the reference expects them
    options = {"score": score, "bias": bias, "renormalize": True, "scale": 2.5, "num_shared_experts": shared}
    reference.check(logits, weights[:, :-1], ids[:, :-1], **options)


def test_grouped_topk_defaults_to_unscaled_softmax(device):
    logits = hard_logits(160, torch.float32, device)
    weights, ids, _ = router_outputs(logits, 6)
    assert aiter.grouped_topk(logits, weights, ids, 8, 3, False) is None
    reference.check(logits, weights, ids, num_groups=8, topk_groups=3)


def test_grouped_topk_with_sigmoid(device):
    logits = hard_logits(16, torch.float32, device)
    weights, ids, _ = router_outputs(logits, 4, torch.int64)
    aiter.grouped_topk(logits, weights, ids, 4, 2, True, False, 2.5)
    reference.check(logits, weights, ids, score="sigmoid", num_groups=4, topk_groups=2, renormalize=True, scale=2.5)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
def test_biased_grouped_topk(device, index_dtype):
    logits, bias = hard_logits(256, torch.float32, device), small_bias(256, device)
    weights, ids, _ = router_outputs(logits, 8, index_dtype)
    assert aiter.biased_grouped_topk(logits, bias, weights, ids, 8, 4, True, 2.5) is None
    reference.check(logits, weights, ids, bias=bias, **DEEPSEEK_V3)
    assert_same_bits((weights, ids), aiter.route(logits, 8, bias=bias, **DEEPSEEK_V3))


def test_groups_rank_by_their_best_one_without_a_bias_and_their_best_two_with_one(device):
    logits = torch.tensor([[5.0, -5, -6, -7, 4, -4, -5, -6, 2, 1, -3, -4, 1.5, 0.5, -3, -4]], device=device)
    weights, ids, _ = router_outputs(logits, 4)
    aiter.grouped_topk(logits, weights, ids, 4, 2, True, False)
    assert ids.tolist() == [[0, 4, 5, 1]]
    aiter.biased_grouped_topk(logits, torch.zeros(16, device=device), weights, ids, 4, 2, False)
    assert ids.tolist() == [[8, 12, 9, 13]]
    assert weights[0].tolist() == pytest.approx(torch.tensor([2, 1.5, 1, 0.5]).sigmoid().tolist(), rel=1e-6)


def test_grouped_outputs_may_have_a_row_stride(device):
    logits, bias = randn(9, 256, device=device), small_bias(256, device)
    weights, ids = (poisoned(9, 11, dtype=dtype, device=device) for dtype in (torch.float32, torch.int32))
    aiter.biased_grouped_topk(logits, bias, weights[:, :8], ids[:, 3:], 8, 4, True, 2.5)
    reference.check(logits, weights[:, :8], ids[:, 3:], bias=bias, **DEEPSEEK_V3)
    assert is_untouched(weights[:, 8:])
    assert is_untouched(ids[:, :3])
