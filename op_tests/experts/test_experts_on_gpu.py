"""What only a GPU can show of the experts' operators: graph replays, and very large inputs."""

import pytest
import torch
from support import needs_gpu, randint, randn

from aiter_lite import moe_align, moe_sorting, moe_sum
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


def test_a_graph_sorts_as_many_tokens_as_each_replay_has():
    topk_ids, weights = randint(-1, 256, 2048, 6, device="cuda").int(), randn(2048, 6, device="cuda")
    mask, count = randint(0, 2, 256, device="cuda").int(), torch.tensor([2048], dtype=torch.int32, device="cuda")
    graph, (*lists, moe_buf) = captured(lambda: moe_sorting(topk_ids, weights, 256, 7168, torch.half, 32, mask, count))
    for tokens in (1000, 0, 2048):
        count.fill_(tokens)
        moe_buf.fill_(POISON)
        graph.replay()
        assert all(map(torch.equal, lists, reference.moe_sorting(topk_ids, weights, 256, 32, mask, count)))
        assert moe_buf.count_nonzero() == 0


@pytest.mark.slow
def test_a_moe_buf_of_more_than_2_to_the_31_elements():
    output = torch.full((2**18 + 1, 8192), POISON, dtype=torch.bfloat16, device="cuda")
    topk_ids = torch.zeros(len(output), 1, dtype=torch.int32, device="cuda")
    assert moe_sorting(topk_ids, topk_ids.float(), 1, 8192, output.dtype, 1, output=output)[0][-1] == 2**18
    assert not output.any()


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    input = torch.zeros(2**16 + 1, 8, 4096, dtype=torch.bfloat16, device="cuda")
    input[-1, :, -1] = 1
    output = torch.full_like(input[:, 0], POISON)
    for weights, total in [(None, 8), (torch.full_like(input[..., 0], 2), 16)]:
        moe_sum(input, output, weights=weights)
        assert (output[-1, -1].item(), output.count_nonzero().item()) == (total, 1)
