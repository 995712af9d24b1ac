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
from aiter_lite.bench import timing
from aiter_lite.bench.sum_case import SumCase
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Routing, Shape
from aiter_lite.target import Target, target_of

HIDDEN_SIZE = 2048  # of the gate's GEMM
COPY_BYTES = {"cuda": 2**30, "cpu": 2**28}  # far more than the caches hold
MANY_LAUNCHES = {"torch", "flashinfer"}  # they fill the GPU's queue, so their host time cannot be taken


class Case(Protocol):
    """One operator on one shape."""

    @property
    def module(self) -> Shape: ...

    @property
    def real(self) -> Tensor | None:
        """The logits from a file, if the inputs are not random."""

    def built_for(self) -> dict[str, object]:
        """The values that choose the module, by their keys in the JSON."""

    def called_with(self) -> dict[str, object]:
        """The run-time values, likewise."""

    def inputs(self, device: torch.device) -> list[Tensor]: ...

    def check(self, input: Tensor, /) -> None:
        """Raises AssertionError unless our results match the reference."""

    def calls(self, device: torch.device) -> dict[str, Call]:
        """Ours and torch's."""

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


def check_and_time(case: Case, device: torch.device, *, peers: bool, thorough: bool) -> Result:
    """Our time, torch's and the `peers`'. If `thorough`, also the GEMM, host and build times."""
    inputs = case.inputs(device)
    # Real inputs differ in their ties, so each is checked.
    result = Result(case, _mismatch(case, inputs if case.real is not None else inputs[:1]))
    calls = case.calls(device)
    if peers:
        calls |= _peers(case, inputs[0], result.peers_not_run)
    if thorough and not settings.is_frozen():
        result.build_seconds, result.module_bytes = _cold_build(case.module, target_of(device))
    result.device_us = {name: timing.device_us(call, inputs) for name, call in calls.items()}
    if isinstance(case, SumCase):
        ours, copy = case.bytes_moved / result.device_us["aiter_lite"] / 1e3, _copy_gb_per_s(device)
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
        library = jit.build(module.spec(target), Path(empty_cache))
        return time.perf_counter() - started, library.stat().st_size


@functools.cache
def _copy_gb_per_s(device: torch.device) -> float:
    source = torch.ones(COPY_BYTES[device.type] // 4, device=device)
    target = torch.empty_like(source)
    # A graph gives `copy_` to the copy engine, which is slower than a kernel that moves the same bytes.
    copies: list[Call] = [target.copy_, functools.partial(torch.neg, out=target)]
    return 2 * source.nbytes / min(timing.device_us(copy, [source]) for copy in copies) / 1e3


def _behind_gemm(calls: dict[str, Call], like: Tensor) -> dict[str, float]:
    tokens, experts = like.shape
    hidden = like.new_empty(tokens, HIDDEN_SIZE).normal_()
    weight = like.new_empty(experts, HIDDEN_SIZE).normal_(std=HIDDEN_SIZE**-0.5)

    def timed(router: Call) -> float:
        return timing.device_us(lambda rows: router(torch.nn.functional.linear(rows, weight)), [hidden])

    return {"gemm": timed(lambda logits: None)} | {name: timed(call) for name, call in calls.items()}


def _host(calls: dict[str, Call], logits: Tensor) -> dict[str, float]:
    floats = logits if logits.is_floating_point() else logits.float()  # moe_align's input is ids
    scores = torch.empty_like(floats)
    timed = {name: call for name, call in calls.items() if name not in MANY_LAUNCHES}
    timed["torch.sigmoid"] = lambda _: torch.sigmoid(floats, out=scores)
    issued: list[Callable[[], object]] = [functools.partial(call, logits) for call in timed.values()]
    return dict(zip(timed, timing.host_us(issued, logits.device), strict=True))
