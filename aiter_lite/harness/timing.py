"""Timers. Each returns the median microseconds a call."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Call = Callable[[Tensor], object]
Timer = Callable[[Call, Sequence[Tensor]], float]

GRAPH_CALLS = 40  # at least
ENGINE_CALLS = 32
REPEATS = 15
HOST_CALLS = 500
CPU_SECONDS = 0.5  # a slow CPU call is repeated only while it fits in this
GPU_SECONDS = 2.0  # and a slow graph, in this
AMD_CACHE_BYTES = 2**28  # an MI300's last cache, which lies behind the L2 that torch reports


def is_amd(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is not None


def cache_bytes(device: torch.device) -> int:
    """Of a GPU's last cache. A CPU's is not counted."""
    if device.type != "cuda":
        return 0
    return AMD_CACHE_BYTES if is_amd(device) else int(torch.cuda.get_device_properties(device).L2_cache_size)


def device_us(call: Call, inputs: Sequence[Tensor]) -> float:
    """Time on the inputs' device, for calls that cycle through them."""
    for logits in inputs[:3]:
        call(logits)
    if not inputs[0].is_cuda:
        return _wall_us(call, inputs)
    with torch.cuda.device(inputs[0].device):
        return _graph_us(call, inputs)


def engine_us(call: Call, inputs: Sequence[Tensor], *, are_weights: bool = False) -> float:
    """What a call adds to a GPU's time when it runs once a layer, and not in a chain of its own kind.

    The experts' weights have then pushed its code out of every cache, and its neighbours let it overlap neither.
    Its input has just been written, unless that is a weight.
    """
    device, inputs = inputs[0].device, inputs[:ENGINE_CALLS]
    weights, sums = _layer_weights(device)
    written = torch.empty_like(sums if are_weights else inputs[0])

    def layer(input: Tensor) -> Tensor:
        torch.sum(weights, 1, out=sums)
        torch.mul(sums if are_weights else input, 1, out=written)
        return input if are_weights else written

    with torch.cuda.device(device):
        sequence = list(itertools.islice(itertools.cycle(inputs), ENGINE_CALLS))
        graphs = _captured(lambda input: call(layer(input)), sequence), _captured(layer, sequence)
        return _median_us(lambda: _replay_us(graphs[0]) - _replay_us(graphs[1])) / ENGINE_CALLS


def host_us(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Time for Python to issue each of the GPU calls. They take turns, so that a busy host slows all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(REPEATS):
        for call, times in zip(calls, samples, strict=True):
            torch.cuda.synchronize(device)
            started = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            times.append((time.perf_counter() - started) * 1e6 / HOST_CALLS)
    return [statistics.median(times) for times in samples]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: once a process has used more than a few streams, every replayed kernel takes longer."""
    return torch.cuda.Stream(device)


@functools.cache
def _layer_weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """Twice as much as the cache holds, and a sum for each row."""
    weights = torch.zeros(2 * cache_bytes(device) // 2**14, 2**12, device=device)
    return weights, weights.sum(1)


def _graph_us(call: Call, inputs: Sequence[Tensor]) -> float:
    # Whole rounds, so that no input comes back early when one replay follows another.
    sequence = list(inputs) * -(-GRAPH_CALLS // len(inputs))
    return _median_us(functools.partial(_replay_us, _captured(call, sequence))) / len(sequence)


def _captured(call: Call, sequence: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(sequence[0].device)
    with torch.cuda.stream(stream):  # which a capture that fails would leave current
        # A stream's first call may make what cannot be made in a capture: a peer's scratch, or a hipBLASLt handle.
        call(sequence[0])
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            for input in sequence:
                call(input)
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is launched
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1e3)


def _median_us(timed: Callable[[], float]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + GPU_SECONDS
    while len(times) < REPEATS and (len(times) < 3 or time.perf_counter() < deadline):
        times.append(timed())
    return float(statistics.median(times))


def _wall_us(call: Call, inputs: Sequence[Tensor]) -> float:
    times: list[float] = []
    while len(times) < REPEATS * len(inputs) and (len(times) < 5 or sum(times) < CPU_SECONDS):
        logits = inputs[len(times) % len(inputs)]
        started = time.perf_counter()
        call(logits)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6
