"""`gate` and `route_and_align` with streams, graphs and dependent launch, on a real GPU."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core.test_streams_on_gpu import LONG_SLEEP
from fused_support import takes_its_module
from support import needs_gpu, output_of, poisoned, randint, randn, start_python

from aiter_lite import gate, route, route_and_align
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference

pytestmark = needs_gpu
FP32, BF16 = torch.float32, torch.bfloat16
EXPERTS, K, BLOCK, DEPTH = 128, 8, 16, 4096
# 300 tokens take two steps. float32 takes no tensor cores.
each_batch = pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (17, BF16), (64, BF16), (9, FP32), (300, BF16)])


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """A tuned table may take two steps sooner, and so hide the kernels."""
    monkeypatch.setattr("aiter_lite.core.tuned.files", list)
    monkeypatch.setattr("aiter_lite.core.dispatch.loaded", {})


def whole_numbers(rows, dtype, seed):
    """Sums of their products are exact in any order."""
    return randint(-2, 3, rows, DEPTH, device="cuda", seed=seed).to(dtype)


def weight_of(dtype):
    return whole_numbers(EXPERTS, dtype, seed=1000) / 64


def layer(hidden, weight):
    """The second operator reads what the first wrote."""
    weights, ids, logits = gate(hidden, weight, K, renormalize=True, return_logits=True)
    aligned = gate(hidden, weight, K, renormalize=True, block_size=BLOCK)
    return logits, weights, ids, *route_and_align(logits, K, BLOCK, renormalize=True), *aligned


def verified(hidden, weight, results):
    logits, *routed, sorted_ids, block_experts, total = results[:8]
    assert all(map(torch.equal, results[3:8], results[8:]))
    assert torch.equal(logits.double(), hidden.double() @ weight.double().T)
    reference.check(logits, *routed[:2], renormalize=True)
    reference.check(logits, *routed[2:], renormalize=True)
    expected = reference_align.moe_align(routed[3], EXPERTS, BLOCK)
    assert all(map(torch.equal, (sorted_ids, block_experts, total), expected))
    return results


def test_few_tokens_take_the_fused_modules():
    assert takes_its_module(lambda: layer(whole_numbers(1, BF16, 0), weight_of(BF16)))


@each_batch
def test_a_call_queues_on_the_current_stream_and_does_not_wait(tokens, dtype):
    wanted, weight = whole_numbers(tokens, dtype, 0), weight_of(dtype)
    hidden = torch.zeros_like(wanted)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        layer(hidden, weight)  # so that the modules are loaded, and the allocator has memory for this stream
        torch.cuda._sleep(LONG_SLEEP // 2)
        hidden.copy_(wanted)
        results = layer(hidden, weight)
        assert not stream.query()
    stream.synchronize()
    verified(wanted, weight, results)


@each_batch
def test_each_replay_of_a_graph_reads_its_own_partial_sums(tokens, dtype):
    """The calls of a graph share their scratch memory, with each other and with the next replay."""
    weight, inputs = weight_of(dtype), torch.stack([whole_numbers(tokens, dtype, seed) for seed in range(7)])
    expected = [verified(hidden, weight, layer(hidden, weight)) for hidden in inputs]
    current = inputs[:3].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [layer(hidden, weight) for hidden in current]
    for replay in range(100):
        chosen = [(3 * replay + step) % len(inputs) for step in range(len(current))]
        current.copy_(inputs[chosen])
        for result in results[0]:
            result.copy_(poisoned(1, dtype=result.dtype, device="cuda"))
        graph.replay()
        for got, place in zip(results, chosen, strict=True):
            assert all(map(torch.equal, got, expected[place]))


def test_the_first_call_ever_can_be_captured(tmp_path):
    script = """
import torch, aiter_lite
from aiter_lite.ops.routing import reference
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.fused import reference as reference_gate
hidden, weight = (torch.randn(rows, 512, device="cuda").bfloat16() / 4 for rows in (2, 64))
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    *routed, logits = aiter_lite.gate(hidden, weight, 4, return_logits=True)
    aligned = aiter_lite.route_and_align(logits, 4, 16)[2:]
for _ in range(3):
    hidden.normal_(std=0.25)
    graph.replay()
    reference_gate.check_logits(hidden, weight, logits)
    reference.check(logits, *routed)
    assert all(map(torch.equal, aligned, reference_align.moe_align(routed[1], 64, 16)))
print("replayed")
"""
    assert output_of(start_python("-c", script, AITER_LITE_CACHE=tmp_path)) == "replayed\n"


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (64, BF16), (9, FP32)])
def test_overlapping_streams_on_four_threads(tokens, dtype):
    """Replays queue faster than calls, so the launches of several streams really meet."""
    weight, inputs = weight_of(dtype), [whole_numbers(tokens, dtype, seed) for seed in range(4)]
    expected = [verified(hidden, weight, layer(hidden, weight)) for hidden in inputs]
    graphs, replayed = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, hidden in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            replayed.append([layer(hidden, weight) for _ in range(30)])

    def repeat(graph, hidden):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(100):
                graph.replay()
            return [layer(hidden, weight) for _ in range(100)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        called = list(pool.map(repeat, graphs, inputs))
    torch.cuda.synchronize()
    for first, second, wanted in zip(replayed, called, expected, strict=True):
        assert all(all(map(torch.equal, results, wanted)) for results in first + second)


@pytest.mark.parametrize("tokens", [1, 8, 32])
@pytest.mark.parametrize("written", ["hidden", "weight", "linear_bias", "bias", "logits"])
def test_nothing_is_read_before_the_previous_kernel_ends(tokens, written):
    """A slow router that lets its successor start early writes the one-hot input by which the next call picks."""
    steps, replays, experts = 50, 30, 256
    hot, one_hot = torch.empty(steps, experts, 1024, device="cuda"), torch.zeros(experts, 1, device="cuda")
    writer_ids = torch.empty(experts, 1, dtype=torch.int32, device="cuda")
    eye, zeros = torch.eye(experts, device="cuda"), torch.zeros(tokens, experts, device="cuda")
    rows, wide = one_hot.T.expand(tokens, -1), torch.zeros(experts, 8, device="cuda")
    call = {
        "hidden": functools.partial(gate, rows, eye, 1),
        "weight": functools.partial(gate, torch.ones(tokens, 8, device="cuda"), wide, 1),
        "linear_bias": functools.partial(gate, zeros, eye, 1, linear_bias=one_hot[:, 0]),
        "bias": functools.partial(gate, zeros, eye, 1, bias=one_hot[:, 0]),
        "logits": functools.partial(route_and_align, rows, 1, BLOCK),
    }[written]

    def run_steps():
        ids = []
        for step in range(steps):
            route(hot[step], 1, score="sigmoid", out=(wide[:, :1] if written == "weight" else one_hot, writer_ids))
            ids.append(call(score="sigmoid")[1])
        return torch.stack(ids)

    run_steps()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run_steps()
    order = torch.arange(steps, device="cuda")
    for replay in range(replays):
        winners = (order * 37 + replay) % experts
        hot.fill_(-200)[order, winners, 0] = 200
        graph.replay()
        for ids in [replayed] if replay % 10 else [replayed, run_steps()]:
            assert (ids == winners[:, None, None]).all()


@pytest.mark.parametrize("tokens", [1, 8, 32])
def test_a_chain_of_gates_each_fed_by_the_last(tokens):
    """Each gate's logits are the next one's hidden rows, rotated by a column. Its scratch is reused at once."""
    steps, hidden = 200, randn(tokens, EXPERTS, dtype=BF16, device="cuda")
    rotation = torch.eye(EXPERTS, device="cuda").roll(1, 0).bfloat16()

    def chain():
        logits = hidden
        for _ in range(steps):
            *routed, logits = gate(logits, rotation, K, return_logits=True, logits_dtype=BF16)
        return logits, *routed

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain()
    for _ in range(10):
        hidden.normal_()
        graph.replay()
        for logits, *routed in (replayed, chain()):
            assert torch.equal(logits, hidden.roll(steps, 1))
            reference.check(logits, *routed)


@pytest.mark.parametrize("tokens", [2, 64, 300])
def test_route_and_align_needs_no_memory_beyond_its_outputs(tokens):
    logits = randn(tokens, EXPERTS, device="cuda")
    out = route_and_align(logits, K, BLOCK, renormalize=True)
    torch.cuda.reset_peak_memory_stats()
    route_and_align(logits, K, BLOCK, renormalize=True, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    hidden, weight = whole_numbers(2, BF16, 0).to("cuda:1"), weight_of(BF16).to("cuda:1")
    with torch.cuda.device(0):
        verified(hidden, weight, layer(hidden, weight))
        assert torch.cuda.current_device() == 0
