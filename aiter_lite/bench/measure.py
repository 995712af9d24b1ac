"""Checks a case against the reference and times it."""

import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from aiter_lite import jit, reference
from aiter_lite.bench import contenders, timing
from aiter_lite.bench.cases import DTYPES, Case
from aiter_lite.bench.contenders import Call, Outputs
from aiter_lite.dispatch import Routing
from aiter_lite.target import Target, target_of

HIDDEN_SIZE = 2048  # of the gate's GEMM


@dataclass
class Result:
    """Times are microseconds a call, by contender. The fields are the keys of `aiter-lite bench --json`."""

    op: str
    dtype: str
    num_experts: int
    topk: int
    renormalize: bool
    num_tokens: int
    mismatch: str | None
    device_us: dict[str, float] = field(default_factory=dict)
    behind_gemm_us: dict[str, float] = field(default_factory=dict)  # "gemm" is the GEMM alone
    host_us: dict[str, float] = field(default_factory=dict)  # "torch.sigmoid" is the yardstick
    build_seconds: float | None = None
    module_bytes: int | None = None
    peers_not_run: dict[str, str] = field(default_factory=dict)


def check_and_time(case: Case, device: torch.device, *, thorough: bool) -> Result:
    """Our time and torch's. If `thorough`, also the peers', and the GEMM, host and build times."""
    routing, inputs = case.routing, case.inputs(device)
    dtype = next(name for name, value in DTYPES.items() if value == routing.dtype)
    # Real layers differ in their ties, so each is checked.
    mismatch = _mismatch(routing, inputs if case.real is not None else inputs[:1])
    result = Result(
        f"topk_{routing.score}", dtype, routing.num_experts, routing.k, routing.renormalize, case.tokens, mismatch
    )

    out = Outputs.poisoned(case.tokens, routing.k, device)
    calls = {"aiter_lite": contenders.ours(routing, out), "torch": contenders.unfused_torch(routing)}
    if thorough:
        calls |= _peers(routing, out, inputs[0], result.peers_not_run)
        result.build_seconds, result.module_bytes = _cold_build(routing, target_of(device))
    result.device_us = {name: timing.device_us(call, inputs) for name, call in calls.items()}
    if thorough and device.type == "cuda":
        result.behind_gemm_us = _behind_gemm(calls, inputs[0])
        result.host_us = _host(calls, inputs[0])
    return result


def _mismatch(routing: Routing, inputs: list[Tensor]) -> str | None:
    for logits in inputs:
        out = Outputs.poisoned(len(logits), routing.k, logits.device)
        contenders.ours(routing, out)(logits)
        try:
            reference.check(logits, out.weights, out.ids, score=routing.score, renormalize=routing.renormalize)
        except AssertionError as error:
            return str(error)
        if routing.score == "softmax":
            expected = torch.arange(out.ids.numel(), device=logits.device).view(routing.k, -1).T
            if (out.token_expert_indices != expected).any():
                return "token_expert_indices differ"
    return None


def _peers(routing: Routing, out: Outputs, logits: Tensor, not_run: dict[str, str]) -> dict[str, Call]:
    calls = {}
    for name, make in contenders.PEERS.items():
        if not logits.is_cuda:
            not_run[name] = "it needs a GPU"
            continue
        try:
            # What a peer prints while it compiles must stay out of the JSON.
            with torch.cuda.device(logits.device), contextlib.redirect_stdout(sys.stderr):
                call = make(routing, out)
                call(logits)
        except Exception as error:  # absent, of another version, or without this shape
            not_run[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            calls[name] = call
    return calls


@functools.cache
def _cold_build(routing: Routing, target: Target) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as empty_cache:
        started = time.perf_counter()
        library = jit.build(routing.spec(target), Path(empty_cache))
        return time.perf_counter() - started, library.stat().st_size


def _behind_gemm(calls: dict[str, Call], like: Tensor) -> dict[str, float]:
    tokens, experts = like.shape
    hidden = like.new_empty(tokens, HIDDEN_SIZE).normal_()
    weight = like.new_empty(experts, HIDDEN_SIZE).normal_(std=HIDDEN_SIZE**-0.5)

    def timed(router: Call) -> float:
        return timing.device_us(lambda rows: router(torch.nn.functional.linear(rows, weight)), [hidden])

    return {"gemm": timed(lambda logits: None)} | {name: timed(call) for name, call in calls.items()}


def _host(calls: dict[str, Call], logits: Tensor) -> dict[str, float]:
    scores = torch.empty_like(logits)
    routers = {name: call for name, call in calls.items() if name != "torch"}  # its many launches fill the GPU's queue
    routers["torch.sigmoid"] = lambda x: torch.sigmoid(x, out=scores)
    issued: list[Callable[[], object]] = [functools.partial(call, logits) for call in routers.values()]
    return dict(zip(routers, timing.host_us(issued, logits.device), strict=True))
