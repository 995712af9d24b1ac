"""The check that the other tests lean on accepts a worked example and catches each kind of error in it."""

import pytest
import torch
from support import NAN

from aiter_lite import reference

LOGITS = torch.tensor([[2.0, 1e-20, 4.0, 2.0, 0.0]]).log()
WEIGHTS, IDS = [0.5, 0.25, 0.25, 1.25e-21], [2, 0, 3, 1]


@pytest.mark.parametrize("bias", [None, torch.zeros(5)])
@pytest.mark.parametrize(
    ("weights", "ids", "problem"),
    [
        (WEIGHTS, [2, 3, 0, 1], "ids differ"),
        (WEIGHTS, [2, 0, 3, 4], "ids differ"),
        (WEIGHTS, [2, 0, 0, 1], "ids (differ|repeat)"),
        (WEIGHTS, [2, 0, 3, 5], "ids (differ|are out of range)"),
        ([0.50002, *WEIGHTS[1:]], IDS, "weights differ"),
        ([*WEIGHTS[:3], 0.0], IDS, "weights differ"),
        ([*WEIGHTS[:3], NAN], IDS, "weights differ"),
    ],
)
def test_errors_are_caught(bias, weights, ids, problem):
    reference.check(LOGITS, torch.tensor([WEIGHTS]), torch.tensor([IDS]), bias=bias)
    with pytest.raises(AssertionError, match=problem):
        reference.check(LOGITS, torch.tensor([weights]), torch.tensor([ids]), bias=bias)


@pytest.mark.parametrize("weights", [[1000.0, 1000.0], [0.1, 0.1], [2.0, -1.0]])
def test_renormalised_weights_are_bounded_below_the_accurate_range(weights):
    logits, ids = torch.tensor([[-80.0, -81.0]]), torch.tensor([[0, 1]])
    with pytest.raises(AssertionError, match="weights differ"):
        reference.check(logits, torch.tensor([weights]), ids, score="sigmoid", renormalize=True)


def test_only_rounding_may_reorder_biased_keys():
    def pick_the_lower_key(gap):
        bias = torch.tensor([7.0, 7.0 + gap])
        reference.check(torch.zeros(1, 2), torch.tensor([[0.5]]), torch.tensor([[0]]), score="sigmoid", bias=bias)

    pick_the_lower_key(2**-21)
    with pytest.raises(AssertionError, match="ids differ"):
        pick_the_lower_key(2**-18)
