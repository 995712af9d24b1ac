"""What only a GPU can show of the experts' operators: graph replays, and very large inputs."""

import pytest
import torch
from support import needs_gpu, randint, randn

from aiter_lite import moe_align, moe_sum
from aiter_lite.ops.experts import reference

pytestmark = needs_gpu
POISON = 77.0


def captured(function):
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function()
    return graph, results


def test_a_graph_combines_by_the_positions_that_it_has_just_written():
    topk_ids, weights = torch.zeros(33, 8, dtype=torch.int32, device="cuda"), randn(33, 8, device="cuda")
    rows, residual = (randn(count, 512, dtype=torch.bfloat16, device="cuda") for count in (1024, 33))

    def layer():
        positions = moe_align(topk_ids, 16, 8, return_positions=True)[3]
        return moe_sum(rows, residual, weights=weights, positions=positions, addend=residual)

    graph, output = captured(layer)
    for seed in range(20):
        topk_ids.copy_(randint(-1, 17, 33, 8, seed=seed))
        positions, _ = reference.positions_and_starts(topk_ids, 16, 8)
        expected = reference.moe_sum(rows, weights=weights, positions=positions, addend=residual)
        graph.replay()
        assert torch.equal(output, expected)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    input = torch.zeros(2**16 + 1, 8, 4096, dtype=torch.bfloat16, device="cuda")
    input[-1, :, -1] = 1
    output = torch.full_like(input[:, 0], POISON)
    for weights, total in [(None, 8), (torch.full_like(input[..., 0], 2), 16)]:
        moe_sum(input, output, weights=weights)
        assert (output[-1, -1].item(), output.count_nonzero().item()) == (total, 1)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [4096, 4097])
def test_positions_past_2_to_the_31_elements(columns):
    last = 2**20 + 1  # and so past 2^32 too
    input = torch.empty(last + 1, columns, dtype=torch.bfloat16, device="cuda")
    input[0], input[last] = 2, 3
    positions = torch.tensor([[last, last], [last + 1, 0]], dtype=torch.int32, device="cuda")
    weights = torch.tensor([[0.25, 0.5], [9, 1]], device="cuda")
    assert moe_sum(input, weights=weights, positions=positions).tolist() == [[2.25] * columns, [2] * columns]
