"""aiter's `topk_sigmoid` against the reference."""

import math

import pytest
import torch
from support import DTYPES, hard_logits, poisoned

import aiter_lite as aiter
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract


def topk_sigmoid(logits, k):
    weights, ids = (
        poisoned(len(logits), k, dtype=dtype, device=logits.device) for dtype in (torch.float32, torch.int32)
    )
    assert aiter.topk_sigmoid(weights, ids, logits) is None
    return weights, ids


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("experts", "k"), [(16, 1), (128, 1), (64, 4), (256, 8)])
def test_matches_the_reference(device, dtype, experts, k):
    logits = hard_logits(experts, dtype, device)
    reference.check(logits, *topk_sigmoid(logits, k), score="sigmoid")


def test_an_example(device):
    weights, ids = topk_sigmoid(torch.tensor([[0.0, math.log(3), -math.log(3), -9.0]], device=device), 3)
    assert ids.tolist() == [[1, 0, 2]]
    assert weights[0].tolist() == pytest.approx([0.75, 0.5, 0.25], rel=1e-6)


def test_logits_keep_their_order_where_the_scores_saturate(device):
    weights, ids = topk_sigmoid(torch.tensor([[20.0, 40.0, 30.0, 50.0]], device=device), 3)
    assert ids.tolist() == [[3, 1, 2]]
    assert weights.tolist() == [[1.0, 1.0, 1.0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_ranked_and_scored(device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(device)
    logits = torch.stack([values, values.roll(1), values.flip(0), values.roll(2**15)], dim=1)
    reference.check(logits, *topk_sigmoid(logits, 4), score="sigmoid")
