"""Checks a case against the reference and times it."""

import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypedDict

import torch
from torch import Tensor

from aiter_lite import jit, settings
from aiter_lite.bench import floor, fused_cases, timing
from aiter_lite.bench.floor import Floor
from aiter_lite.bench.sum_case import SumCase
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Routing, Shape, modules_of
from aiter_lite.target import Target, target_of

MANY_LAUNCHES = {"torch", "flashinfer"}  # they fill the GPU's queue, so their host time cannot be taken


class Case(Protocol):
    """One operator on one shape."""

    @property
    def module(self) -> Shape: ...

    @property
    def real(self) -> Tensor | None:
        """The logits from a file, if the inputs are not random."""

    @property
    def bytes_moved(self) -> int:
        """Each input read once, and each output written once."""

    def built_for(self) -> dict[str, object]:
        """The values that choose the module, by their keys in the JSON."""

    def called_with(self) -> dict[str, object]:
        """The run-time values, likewise."""

    def inputs(self, device: torch.device) -> list[Tensor]: ...

    def check(self, input: Tensor, /) -> None:
        """Raises AssertionError unless our results match the reference."""

    def calls(self, device: torch.device) -> dict[str, Call]:
        """Ours, torch's, and any others that are not peers."""

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        """What makes each peer's call, or raises if it cannot."""


class Bandwidth(TypedDict):
    """Of the bytes read plus those written."""

    gb_per_s: float
    copy_gb_per_s: float
    share_of_copy: float


@dataclass
class Result:
    """Times are microseconds a call, by contender. The fields after `case` are keys of `aiter-lite bench --json`."""

    case: Case
    mismatch: str | None
    device_us: dict[str, float] = field(default_factory=dict)
    behind_gemm_us: dict[str, float] = field(default_factory=dict)  # of routers; "gemm" is the GEMM alone
    host_us: dict[str, float] = field(default_factory=dict)  # "torch.sigmoid" is the yardstick
    build_seconds: float | None = None
    module_bytes: int | None = None
    peers_not_run: dict[str, str] = field(default_factory=dict)
    bandwidth: Bandwidth | None = None  # of moe_sum, and a key for no other operator
    floor: Floor | None = None  # on a GPU


def check_and_time(case: Case, device: torch.device, *, peers: bool, thorough: bool) -> Result:
    """Our time and torch's. If `peers`, theirs and the floor. If `thorough`, the GEMM, host and build times."""
    inputs = case.inputs(device)
    # Real inputs differ in their ties, so each is checked.
    result = Result(case, _mismatch(case, inputs if case.real is not None else inputs[:1]))
    calls = case.calls(device)
    if peers:
        calls |= _peers(case, inputs[0], result.peers_not_run)
    if thorough and not settings.is_frozen():
        result.build_seconds, result.module_bytes = _cold_build(case.module, target_of(device))
    result.device_us = {name: timing.device_us(call, inputs) for name, call in calls.items()}
    if peers and device.type == "cuda" and not settings.is_frozen():  # the floor needs a module of its own
        result.floor = floor.of(case.bytes_moved, sum(input.nbytes for input in inputs), device)
    if isinstance(case, SumCase):
        ours, copy = case.bytes_moved / result.device_us["aiter_lite"] / 1e3, floor.copy_gb_per_s(device)
        result.bandwidth = Bandwidth(gb_per_s=ours, copy_gb_per_s=copy, share_of_copy=ours / copy)
    if thorough and device.type == "cuda":
        if isinstance(case.module, Routing):
            result.behind_gemm_us = _behind_gemm(calls, inputs[0])
        result.host_us = _host(calls, inputs[0])
    return result


def _mismatch(case: Case, inputs: list[Tensor]) -> str | None:
    try:
        for logits in inputs:
            case.check(logits)
    except AssertionError as error:
        return str(error)
    return None


def _peers(case: Case, logits: Tensor, not_run: dict[str, str]) -> dict[str, Call]:
    calls = {}
    for name, make in case.peers(logits.device).items():
        if not logits.is_cuda:
            not_run[name] = "it needs a GPU"
            continue
        try:
            # What a peer prints while it compiles must stay out of the JSON.
            with torch.cuda.device(logits.device), contextlib.redirect_stdout(sys.stderr):
                call = make()
                call(logits)
        except Exception as error:  # absent, of another version, or without this shape
            not_run[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            calls[name] = call
    return calls


@functools.cache
def _cold_build(module: Shape, target: Target) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as empty_cache:
        started = time.perf_counter()
        libraries = [jit.build(part.spec(target), Path(empty_cache)) for part in modules_of(module, target)]
        return time.perf_counter() - started, sum(library.stat().st_size for library in libraries)


def _behind_gemm(routers: dict[str, Call], like: Tensor) -> dict[str, float]:
    """With one weight, which stays in the cache."""
    (tokens, experts), size = like.shape, fused_cases.HIDDEN_SIZE
    hidden, weight = like.new_empty(tokens, size).normal_(), like.new_empty(experts, size).normal_(std=size**-0.5)
    return {name: timing.device_us(call, [weight]) for name, call in fused_cases.behind_gemm(routers, hidden).items()}


def _host(calls: dict[str, Call], logits: Tensor) -> dict[str, float]:
    floats = logits if logits.is_floating_point() else logits.float()  # moe_align's input is ids
    scores = torch.empty_like(floats)
    timed = {name: call for name, call in calls.items() if name not in MANY_LAUNCHES}
    timed["torch.sigmoid"] = lambda _: torch.sigmoid(floats, out=scores)
    issued: list[Callable[[], object]] = [functools.partial(call, logits) for call in timed.values()]
    return dict(zip(timed, timing.host_us(issued, logits.device), strict=True))
