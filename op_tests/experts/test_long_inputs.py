"""Rows that lie past 2^31 elements. Only two are touched, so a CPU commits no memory for the rest."""

import pytest
import torch

from aiter_lite import moe_sum


@pytest.mark.slow
@pytest.mark.parametrize("columns", [4096, 4097])
def test_positions_past_2_to_the_31_elements(device, columns):
    last = 2**19 + 1
    input = torch.empty(last + 1, columns, dtype=torch.bfloat16, device=device)
    input[0], input[last] = 2, 3
    positions = torch.tensor([[last, last], [last + 1, 0]], dtype=torch.int32, device=device)
    weights = torch.tensor([[0.25, 0.5], [9, 1]], device=device)
    assert moe_sum(input, weights=weights, positions=positions).tolist() == [[2.25] * columns, [2] * columns]
