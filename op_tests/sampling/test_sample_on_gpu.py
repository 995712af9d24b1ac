"""Graphs, dependent launch, memory and older archs' code for the vocabulary operators, on a real GPU."""

import platforms
import pytest
import torch
from support import DTYPES, needs_gpu, output_of, randn, start_python
from vocab_support import BATCH_SIZES, PATHS, assert_identical, checked_sample, checked_topk, every_result, hard_rows

from aiter_lite import mask_logits, sample, topk

pytestmark = needs_gpu


def test_calls_queue_on_the_current_stream_and_do_not_wait():
    wanted, seeds = randn(4, 40000, device="cuda"), torch.arange(4, device="cuda")
    logits, expected = torch.zeros_like(wanted), every_result(wanted, seeds)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        every_result(logits, seeds)  # fills the stream's pool of memory, since the driver's allocator may wait
        torch.cuda._sleep(2_000_000_000)
        results = every_result(logits.copy_(wanted), seeds)
        assert not stream.query()
    stream.synchronize()
    assert_identical(results, expected)


def test_the_first_call_ever_can_be_captured(tmp_path):
    script = """
import torch, aiter_lite
from aiter_lite.ops.sampling.reference import Distribution
logits, graph = torch.zeros(4, 40000, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = aiter_lite.sample(logits, top_k=50)
for _ in range(3):
    logits.normal_()
    graph.replay()
    Distribution(logits, top_k=50).check_sample(*out)
print("replayed")
"""
    assert output_of(start_python("-c", script, AITER_LITE_CACHE=tmp_path)) == "replayed\n"


@pytest.mark.parametrize("rows", [1, BATCH_SIZES[1], BATCH_SIZES[-2] + 1])
def test_nothing_is_read_before_the_previous_kernel_ends(rows):
    """A slow kernel, which lets its successor start early where it can, writes the logits that the next one reads."""
    steps, vocab = 40, 40000
    sources = randn(steps, rows, vocab, device="cuda")
    masked, results = torch.zeros(rows, vocab, device="cuda"), []
    mask_logits(masked), topk(masked, 1), sample(masked, seed=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for step, logits in enumerate(sources):
            mask_logits(logits, top_p=0.9, out=masked)
            results.append(topk(masked, 1)[1][:, 0] if step % 2 else sample(masked, temperature=0, seed=0)[0])
    for _ in range(50):
        sources.normal_()
        graph.replay()
        assert torch.equal(torch.stack(results), sources.argmax(-1))


@pytest.mark.parametrize("filters", PATHS, ids=str)
def test_no_memory_beyond_the_outputs(filters):
    logits = randn(8, 151936, device="cuda")
    out = sample(logits, seed=1, **filters)
    torch.cuda.reset_peak_memory_stats()
    sample(logits, seed=1, out=out, **filters)
    mask_logits(logits, out=logits, **filters)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_more_rows_than_a_float_can_count():
    winners = torch.arange(2**24 + 3, device="cuda") % 3
    logits = torch.nn.functional.one_hot(winners).bfloat16()
    assert torch.equal(topk(logits, 1)[1][:, 0], winners)


@pytest.mark.parametrize(("arch", "dtype"), [(75, torch.float16), *((80, dtype) for dtype in DTYPES)], ids=str)
def test_the_code_for_archs_without_clusters_gives_the_same_bits(monkeypatch, arch, dtype):
    logits = hard_rows(70001, dtype, "cuda")[:, 1:]
    seeds = torch.arange(len(logits), device="cuda")
    expected = every_result(logits, seeds)
    platforms.ALL[f"as-sm_{arch}"].take_over(monkeypatch)
    checked_topk(logits, 50)
    checked_sample(logits, top_k=50, top_p=0.9)
    assert_identical(every_result(logits, seeds), expected)
