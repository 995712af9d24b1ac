"""Graphs, dependent launch and large batches for `ragged_topk`, on a real GPU."""

import pytest
import torch
from support import needs_gpu, randint, randn

from aiter_lite import ragged_topk
from aiter_lite.core import capability, dispatch
from aiter_lite.harness.inputs import hard_rows, repeat_rows
from aiter_lite.ops.sparse import reference
from aiter_lite.ops.sparse.declaration import RAGGED_TOPK
from sparse.sparse_support import checked, selected

pytestmark = needs_gpu


@pytest.mark.parametrize("rows", [1, 16, 100])
def test_one_graph_serves_any_lengths(rows):
    scores, lengths = randn(rows, 131072, device="cuda"), torch.zeros(rows, dtype=torch.int32, device="cuda")
    options = {"page_table": randint(0, 9999, rows, 2048, device="cuda").int(), "page_size": 64}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ragged_topk(scores, 2048, lengths, **options)
    for step, longest in enumerate([1000, 131072, 2049, 8192, 9000, 40000, 0]):
        lengths.copy_(randint(0, longest + 1, rows, seed=step))[0] = longest
        graph.replay()
        assert torch.equal(out, reference.ragged_topk(scores, 2048, lengths, **options))


@pytest.mark.parametrize("role", ["lengths", "starts", "offsets"])
@pytest.mark.parametrize("rows", [1, 20, 70, 300])
def test_numbers_that_the_previous_kernel_writes_are_heeded(rows, role):
    """The first launch is slow, and lets the second start early, when the numbers are still those of the last step."""
    columns, steps = 20000, 4
    sources, scores = randn(steps, rows, 200000, device="cuda"), randn(rows, columns, device="cuda")
    sources[..., columns:] -= 99
    numbers, results = ragged_topk(sources[0], 1), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for source in sources:
            ragged_topk(source, 1, out=numbers)
            results.append(ragged_topk(scores, 512, **{role: numbers[:, 0]}))
    expected = [reference.ragged_topk(scores, 512, **{role: source.argmax(1)}) for source in sources]
    for _ in range(20):
        graph.replay()
        assert torch.equal(torch.stack(results), torch.stack(expected))


@pytest.mark.parametrize(("columns", "k"), [(8192, 512), (32768, 2048), (70001, 512), (131072, 2048)])
def test_the_same_result_on_every_run_at_any_batch_size(columns, k):
    scores = hard_rows(columns, torch.float32, "cuda")
    expected, target = checked(scores, k), dispatch.target_for(scores.device)
    bounds = [row.most_rows for row in capability.table(RAGGED_TOPK) if row.serves(target) and row.most_rows]
    for rows in [bound + more for bound in [*bounds, 132, 264] for more in (0, 1)]:  # blocks shrink past the last two
        batch, wanted = (repeat_rows(each, rows, first=rows % 7) for each in (scores, expected))
        assert all(torch.equal(selected(batch, k), wanted) for _ in range(5))


def test_no_memory_beyond_the_output():
    out = ragged_topk(scores := randn(8, 131072, device="cuda"), 2048)
    torch.cuda.reset_peak_memory_stats()
    ragged_topk(scores, 2048, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.slow
def test_more_than_2_to_the_31_scores():
    rows, columns = 2**14 + 1, 2**17 + 8
    scores, best = (
        torch.zeros(rows, columns, dtype=torch.bfloat16, device="cuda"),
        torch.arange(rows, device="cuda") * 7,
    )
    scores[range(rows), best + 1] = 1
    assert torch.equal(ragged_topk(scores, 2).long(), torch.stack([best * 0, best + 1], 1))
