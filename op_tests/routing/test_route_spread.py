"""Routers whose few rows get a thread for each expert on Hopper, and other kernels with the same bits from then on."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_right_at_every_batch_size, assert_same_bits, checked, hard_logits, randint, randn, routed

pytestmark = pytest.mark.contract
FP32, BF16 = torch.float32, torch.bfloat16
GROUPS = {"num_groups": 8, "topk_groups": 4}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "experts", "k", "biased", "options"),
    [
        (FP32, 256, 8, True, {"score": "sigmoid", "renormalize": True, **GROUPS}),
        (FP32, 256, 10, False, {"renormalize": True, "num_groups": 8, "topk_groups": 1}),
        (FP32, 128, 8, False, {}),
        (FP32, 161, 8, True, {"renormalize": True, "num_shared_experts": 2}),
        (BF16, 384, 6, True, {"score": "sqrtsoftplus", "softcap": 3.0}),
        (FP32, 481, 10, False, {"score": "identity", "renormalize": True}),
    ],
    ids=str,
)
def test_each_kind_on_hard_rows(device, dtype, experts, k, biased, options):
    logits = hard_logits(experts + options.get("num_shared_experts", 0), dtype, device)
    bias = randn(experts, device=device).round() / 8 if biased else None
    assert_right_at_every_batch_size(logits, k, bias=bias, **options)


@settings(max_examples=20)
@given(levels=st.integers(1, 200), seed=st.integers(0, 99))
def test_any_number_of_tied_candidates(device, levels, seed):
    """From a few, past a wave's worth, to all of the kept groups."""
    logits = randint(0, levels, 3, 256, device=device, seed=seed).float() / 64
    options = {"score": "sigmoid", "bias": torch.zeros(256, device=device), "renormalize": True, **GROUPS}
    assert_same_bits(checked(logits, 8, **options), [part[:3] for part in routed(logits.repeat(100, 1), 8, **options)])
