"""aiter's `topk_softmax` against the reference."""

import pytest
import torch
from support import DTYPES, hard_logits, poisoned, randn, token_expert_indices

import aiter_lite as aiter
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract


def topk_softmax(logits, k, renormalize, shared=0):
    leading, device = logits.shape[:-1], logits.device
    weights = poisoned(*leading, k + shared, dtype=torch.float32, device=device)
    ids, sources = (poisoned(*leading, k, dtype=torch.int32, device=device) for _ in range(2))
    assert aiter.topk_softmax(weights, ids, sources, logits, renormalize, shared) is None
    assert sources.view(-1, k).tolist() == token_expert_indices(leading.numel(), k)
    return weights, ids


@pytest.mark.sweep
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("experts", "k"), [(8, 2), (128, 8), (256, 8), (512, 10)])
def test_matches_the_reference(device, dtype, experts, k, renormalize):
    logits = hard_logits(experts, dtype, device)
    reference.check(logits, *topk_softmax(logits, k, renormalize), renormalize=renormalize)


@pytest.mark.parametrize(("renormalize", "expected"), [(False, [0.4, 0.3]), (True, [4 / 7, 3 / 7])])
def test_an_example(device, renormalize, expected):
    weights, ids = topk_softmax(torch.tensor([[2.0, 4.0, 1.0, 3.0]], device=device).log(), 2, renormalize)
    assert ids.tolist() == [[1, 3]]
    assert weights[0].tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("tokens", [(5000,), (5, 3), (3, 5)])
def test_tokens_are_numbered_in_logical_order(device, tokens):
    logits = randn(*reversed(tokens), 128, dtype=torch.bfloat16, device=device).transpose(0, -2)
    reference.check(logits, *topk_softmax(logits, 8, True), renormalize=True)


@pytest.mark.parametrize(("experts", "k", "shared"), [(128, 8, 1), (8, 2, 8), (60, 4, 40), (1500, 3, 2)])
def test_shared_experts_follow_the_picks(device, experts, k, shared):
    logits = hard_logits(experts + shared, torch.bfloat16, device).repeat(30, 1)
    weights, ids = topk_softmax(logits, k, True, shared)
    reference.check(logits[:, :experts], weights[:, :k], ids, renormalize=True)
    expected = logits[:, experts:].double().sigmoid().nan_to_num(0.0)
    torch.testing.assert_close(weights[:, k:].double(), expected, rtol=2e-5, atol=1e-36)
