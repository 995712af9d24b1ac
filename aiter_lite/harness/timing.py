"""Timers. Each returns the median microseconds a call."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Call = Callable[[Tensor], object]

GRAPH_CALLS = 40  # at least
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


def _graph_us(call: Call, inputs: Sequence[Tensor]) -> float:
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(inputs[0].device)
    # Whole rounds, so that no input comes back early when one replay follows another.
    sequence = list(inputs) * -(-GRAPH_CALLS // len(inputs))
    with torch.cuda.stream(stream):  # which a capture that fails would leave current
        # A stream's first call may make what cannot be made in a capture: a peer's scratch, or a hipBLASLt handle.
        call(inputs[0])
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            for input in sequence:
                call(input)
    times: list[float] = []
    deadline = time.perf_counter() + GPU_SECONDS
    while len(times) < REPEATS and (len(times) < 3 or time.perf_counter() < deadline):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(sequence))
    return float(statistics.median(times))


def _wall_us(call: Call, inputs: Sequence[Tensor]) -> float:
    times: list[float] = []
    while len(times) < REPEATS * len(inputs) and (len(times) < 5 or sum(times) < CPU_SECONDS):
        logits = inputs[len(times) % len(inputs)]
        started = time.perf_counter()
        call(logits)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6
