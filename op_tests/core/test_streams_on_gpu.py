"""Streams, threads, graphs, dependent launch and memory, on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import platforms
import pytest
import torch
from support import (
    DTYPES,
    assert_same_bits,
    checked,
    hard_logits,
    needs_gpu,
    output_of,
    randn,
    routed,
    start_python,
)

from aiter_lite import moe_align, moe_sum, route
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference

pytestmark = needs_gpu
LONG_SLEEP = 2_000_000_000  # GPU cycles


def test_a_call_queues_on_the_current_stream_and_does_not_wait():
    wanted, logits = randn(64, 128, device="cuda"), torch.zeros(64, 128, device="cuda")
    expected = checked(wanted, 8)
    out = route(logits, 8)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(LONG_SLEEP)
        logits.copy_(wanted)
        route(logits, 8, out=out)
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(out, expected)


def test_a_new_thread_needs_no_context():
    logits = randn(64, 128, device="cuda")
    out = route(logits * 0, 8)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(route, logits, 8, out=out).result()
    reference.check(logits, *out)


@pytest.mark.parametrize("experts", [128, 2000])
def test_overlapping_streams_on_two_threads(experts):
    inputs = [randn(300, experts, device="cuda", seed=seed) for seed in range(2)]
    expected = [checked(logits, 8) for logits in inputs]

    def repeat(logits):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [route(logits, 8) for _ in range(300)]

    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(repeat, inputs))
    torch.cuda.synchronize()
    for results, wanted in zip(runs, expected, strict=True):
        for result in results:
            assert_same_bits(result, wanted)


def test_the_first_call_ever_can_be_captured(tmp_path):
    script = """
import torch, aiter_lite
from aiter_lite.ops.routing import reference
logits, graph = torch.zeros(64, 128, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = aiter_lite.route(logits, 8)
for _ in range(3):
    logits.normal_()
    graph.replay()
    reference.check(logits, *out)
print("replayed")
"""
    assert output_of(start_python("-c", script, AITER_LITE_CACHE=tmp_path)) == "replayed\n"


@pytest.mark.parametrize(
    ("tokens", "experts", "groups"),
    [(1, 256, 1), (1024, 256, 1), (4096, 256, 1), (1, 2048, 1), (1, 256, 8), (4096, 256, 8)],
)
def test_nothing_is_read_before_the_previous_kernel_ends(tokens, experts, groups):
    """A slow router that lets its successor start early writes the one-hot bias that the next one reads."""
    steps, replays = 100, 100
    logits, bias = torch.zeros(tokens, experts, device="cuda"), torch.zeros(experts, 1, device="cuda")
    hot = torch.empty(steps, experts, 1024, device="cuda")
    writer_ids = torch.empty(experts, 1, dtype=torch.int32, device="cuda")
    weights = torch.empty(tokens, 1, device="cuda")
    ids = torch.empty(steps, tokens, 1, dtype=torch.int32, device="cuda")

    def run_steps():
        for step in range(steps):
            route(hot[step], 1, score="sigmoid", out=(bias, writer_ids))
            route(logits, 1, score="sigmoid", bias=bias[:, 0], num_groups=groups, out=(weights, ids[step]))

    run_steps()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_steps()
    order = torch.arange(steps, device="cuda")
    for replay in range(replays):
        winners = (order * 37 + replay) % experts
        hot.fill_(-200)[order, winners, 0] = 200
        graph.replay() if replay % 10 else run_steps()
        assert (ids == winners[:, None, None]).all()


@pytest.mark.parametrize("experts", [256, 2000])
def test_no_memory_beyond_the_outputs(experts):
    logits = randn(5, 1000, 2 * experts, device="cuda")[..., ::2].transpose(0, 1)
    out = route(logits, 8)
    torch.cuda.reset_peak_memory_stats()
    route(logits, 8, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    with torch.cuda.device(0):
        checked(randn(64, 128, device="cuda:1"), 8)
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "experts"), [(1, 256), (30, 256), (1, 1500)])
def test_the_code_for_older_archs_gives_the_same_bits(monkeypatch, arch, dtype, tokens, experts):
    logits = hard_logits(experts, dtype, "cuda").repeat(tokens, 1)
    expected = checked(logits, 8)
    platforms.ALL[f"as-sm_{arch}"].take_over(monkeypatch)
    assert_same_bits(routed(logits, 8), expected)


GATE = {"score": "sigmoid", "renormalize": True, "num_groups": 8, "topk_groups": 4}


def moe_layer(logits, bias, slots):
    """The hash router, align and sum each read what the kernel before them wrote."""
    rows, output = torch.arange(len(logits), device="cuda").flip(0), torch.empty_like(slots[:, 0])
    weights, picks = route(logits, 8, bias=bias, **GATE)
    _, ids = route(logits, 8, hash_table=picks, token_ids=rows)
    aligned = moe_align(ids, 256, 16)
    moe_sum(slots, output, aligned[0][: ids.numel()].view_as(ids))
    return weights, picks, *aligned, output


@pytest.mark.parametrize("tokens", [1, 300, 9000])
def test_a_graph_of_gate_hash_align_and_sum(tokens):
    logits, bias = randn(tokens, 256, device="cuda"), randn(256, device="cuda")
    slots = randn(tokens, 8, 64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights, picks, *aligned, output = moe_layer(logits, bias, slots)
    for _ in range(30):
        logits.normal_()
        graph.replay()
        reference.check(logits, weights, picks, bias=bias, **GATE)
        assert all(map(torch.equal, aligned, reference_align.moe_align(picks.flip(0), 256, 16)))
        # As ids, a tenth of the largest batch's positions are too large, and which they are changes each time.
        assert torch.equal(output, reference_align.moe_sum(slots, aligned[0][: picks.numel()]))


@pytest.mark.parametrize("arch", [75, 80])
def test_the_older_archs_gate_align_and_sum_give_the_same_bits(monkeypatch, arch):
    logits, bias = hard_logits(256, torch.float32, "cuda").repeat(30, 1), randn(256, device="cuda") * 0.1
    slots = randn(len(logits), 8, 64, dtype=torch.bfloat16, device="cuda")
    expected = [moe_layer(logits[:tokens], bias, slots[:tokens]) for tokens in (150, None)]
    platforms.ALL[f"as-sm_{arch}"].take_over(monkeypatch)
    for tokens, wanted in zip((150, None), expected, strict=True):
        assert all(map(torch.equal, moe_layer(logits[:tokens], bias, slots[:tokens]), wanted))
