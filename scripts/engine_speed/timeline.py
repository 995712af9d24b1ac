"""Splits the GPU's time in some decode steps among their kernels."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType

KINDS = ("gate", "routing", "align", "sum", "sampler", "other")
SAMPLER = "the sampler"  # the name of a `record_function` around it
# A fused launch counts as its first step, except for the second launch of a gate, which routes.
_NAMES = {
    "gate": r"^gate(_and_align)?_(tensor|scalar)",
    "routing": r"^(gate|route_and_align|topk)_|topkGating|route_warp|_router_triton",
    "align": r"moe_align|count_and_sort",
    "sum": r"moe_sum",
}
_GEMM = re.compile("gemm|gemv|nvjet|splitk|memset", re.IGNORECASE)
_IDLE_US = 3  # after a longer gap the GPU was waiting for the host


class Kernel(NamedTuple):
    kind: str
    name: str
    us: float  # in a step
    launches: float


def profiled(step: Callable[[], object], steps: int) -> list[Kernel]:
    """A kernel's time runs from the end of the one before, so that its launch counts and any overlap counts once."""
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    on_gpu = sorted((each for each in profile.events() if each.device_type == DeviceType.CUDA), key=_end)
    samplers = [each.time_range for each in on_gpu if each.name == SAMPLER]
    events = [each for each in on_gpu if not each.is_user_annotation and "Memcpy" not in each.name]

    kinds, leads_to_router = [], False
    for event in reversed(events):
        kind = next((kind for kind, name in _NAMES.items() if re.search(name, event.name)), "other")
        if any(span.start <= event.time_range.start < span.end for span in samplers):
            kind = "sampler"
        elif leads_to_router and _GEMM.search(event.name):
            kind = "gate"
        leads_to_router = kind in ("gate", "routing")
        kinds.append(kind)

    times, last_end = defaultdict(list), -torch.inf
    for event, kind in zip(events, reversed(kinds), strict=True):
        start = event.time_range.start
        times[kind, event.name].append(_end(event) - (last_end if start - last_end < _IDLE_US else start))
        last_end = _end(event)
    found = [Kernel(*key, sum(each) / len(samplers), len(each) / len(samplers)) for key, each in times.items()]
    return sorted(found, key=lambda each: (KINDS.index(each.kind), -each.us))


def _end(event: torch.autograd.profiler_util.FunctionEvent) -> float:
    return event.time_range.end
