"""The least time that a call could take: a launch, or moving its bytes as fast as a copy does."""

import functools
from typing import TypedDict

import torch

from aiter_lite.core import registry
from aiter_lite.harness import timing

COPY_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than the caches hold


class Floor(TypedDict):
    us: float
    launch_us: float
    bytes: int
    copy_gb_per_s: float
    cached: bool  # the bytes set the floor, but the inputs fit in the cache, which is faster than the copy


def of(bytes_moved: int, cycled_bytes: int, device: torch.device) -> Floor:
    launch, rate = launch_us(device), copy_gb_per_s(device)
    moving = bytes_moved / rate / 1e3
    cached = moving > launch and cycled_bytes <= timing.cache_bytes(device)
    return Floor(us=max(launch, moving), launch_us=launch, bytes=bytes_moved, copy_gb_per_s=rate, cached=cached)


@functools.cache
def launch_us(device: torch.device) -> float:
    """Of our emptiest kernel. Torch has no dependent launch."""
    calls = filter(None, (operator.case.emptiest(device) for operator in registry.operators()))
    return min(timing.device_us(call, [input]) for call, input in calls)


@functools.cache
def copy_gb_per_s(device: torch.device) -> float:
    source = torch.ones(COPY_BYTES[device.type] // 4, device=device)
    target = torch.empty_like(source)
    # A graph gives `copy_` to the copy engine, which is slower than a kernel that moves the same bytes.
    copies: list[timing.Call] = [target.copy_, functools.partial(torch.neg, out=target)]
    return 2 * source.nbytes / min(timing.device_us(copy, [source]) for copy in copies) / 1e3
