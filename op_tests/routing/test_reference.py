"""The check that the other tests lean on accepts a worked example and catches each kind of error in it."""

import math

import pytest
import torch
from support import INF, NAN

from aiter_lite.ops.routing import reference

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


GROUPS = {"score": "sigmoid", "num_groups": 2, "topk_groups": 1}
HASHED = {"score": "identity", "hash_table": torch.tensor([[3, 9]]), "token_ids": torch.tensor([0])}
CAPPED = 2 * math.tanh(1)
# Logits, options, the right weights and ids, and wrong ones.
STEPS = {
    "the best group": ([0, -INF, 0, 0], GROUPS, [0.5, 0], [0, 1], [0.5, 0.5], [0, 2]),
    "a group's best two": ([0, -INF, 0, 0], GROUPS | {"bias": torch.zeros(4)}, [0.5, 0.5], [2, 3], [0.5, 0], [0, 1]),
    "a tie of groups": ([0, 0, 0, 0], GROUPS | {"bias": torch.zeros(4)}, [0.5, 0.5], [0, 1], [0.5, 0.5], [2, 3]),
    "the cap": ([2, 0], {"score": "identity", "softcap": 2.0}, [CAPPED, 0], [0, 1], [CAPPED * 1.0001, 0], [0, 1]),
    "a tie at the cap": ([90, 99], {"softcap": 1.0}, [0.5, 0.5], [0, 1], [0.5, 0.5], [1, 0]),
    "a hashed id": ([1, 2, 3, 4], HASHED, [4, 0], [3, -1], [4, 3], [3, 2]),
    "a hashed weight": ([1, 2, 3, 4], HASHED, [4, 0], [3, -1], [4, 1], [3, -1]),
    "a shared id": ([5, 0], {"num_shared_experts": 1}, [1, 0.5], [0, 1], [1, 0.5], [0, 0]),
    "a shared weight": ([5, 0], {"num_shared_experts": 1, "scale": 2.0}, [2, 0.5], [0, 1], [2, 1], [0, 1]),
    "a sum of zero": ([2, -2], {"score": "identity", "renormalize": True}, [2, -2], [0, 1], [123, NAN], [0, 1]),
    "a negative sum": ([1, -3], {"score": "identity", "renormalize": True}, [1, -3], [0, 1], [-0.5, 1.5], [0, 1]),
}


@pytest.mark.parametrize("step", STEPS)
def test_an_error_in_each_step_is_caught(step):
    logits, options, weights, ids, wrong_weights, wrong_ids = STEPS[step]

    def check(weights, ids):
        reference.check(torch.tensor([logits]).float(), torch.tensor([weights]).float(), torch.tensor([ids]), **options)

    check(weights, ids)
    with pytest.raises(AssertionError, match="differ"):
        check(wrong_weights, wrong_ids)
