"""For each kind of shape: the sizes to measure, the call that is timed, and the case that is checked."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.bench import (
    check_align,
    check_fused,
    check_routing,
    check_vocab,
    sum_case,
    vocab_cases,
    vocab_contenders,
)
from aiter_lite.bench.hard_inputs import randint
from aiter_lite.bench.logits import INPUT_SETS, MOST_LOGITS, random_inputs
from aiter_lite.bench.routing_layer import Layer
from aiter_lite.bench.timing import GRAPH_CALLS, Call
from aiter_lite.bench.trial import Case
from aiter_lite.dispatch import Aligning, Fusing, Routing, Sampling, Shape
from aiter_lite.models import Dense, Model
from aiter_lite.ops import arguments, module_align, module_fused, module_sample, module_topk

BLOCK_SIZE, MOST_IDS, MOST_WEIGHTS = 64, 2**24, 2**25

Timed = tuple[Call, list[Tensor]]  # with the inputs that it cycles through


class Workload(NamedTuple):
    shape: Shape
    operators: ModuleType  # the file of ops/ that loads it
    sizes: list[int]  # by default
    largest: int
    timed: Callable[[int, torch.device], Timed]
    hard: Callable[[int], Case]  # of that size
    cases: list[Case]  # the first is what every candidate must pass
    called_with: dict[str, int]


def of_model(model: Model | Dense) -> list[Shape]:
    """Its own routers and the rest of its layer. `Model.shapes` also has every form that an engine may ask for."""
    samplers: list[Shape] = [Sampling("sample", dtype) for dtype in (torch.float32, model.activations)]
    if isinstance(model, Dense):
        return samplers
    router = model.routing().without_idle_groups()
    hashed = [router._replace(bias=None, hashed=True).without_idle_groups()] * model.hashed
    around = [Aligning("moe_align", None, model.num_experts), Aligning("moe_sum", model.activations)]
    return [router, *hashed, *around, *samplers]


def of_shape(shape: Shape, vocab: int, hidden_size: int) -> Workload:
    if isinstance(shape, Routing):
        # These do not change the query, and `route` cannot ask for every dialect.
        return _route(shape._replace(num_shared=0, counted=False, dialect="aiter"))
    if isinstance(shape, Fusing):
        return _fused(shape._replace(routing=shape.routing._replace(counted=False)), hidden_size)
    if isinstance(shape, Sampling):
        return _sample(shape, vocab)
    return _align(shape) if shape.dtype is None else _sum(shape, shape.dtype, hidden_size)


def _options(shape: Routing, tokens: int, device: torch.device) -> dict[str, Any]:
    return Layer.seeded(shape._replace(bias=None), 1.0, tokens, device).options() | {
        "k": shape.k,
        "bias": Layer.seeded(shape._replace(hashed=False), 1.0, tokens, device).bias,
        "softcap": check_routing.SOFTCAP * shape.capped,
        "num_shared_experts": shape.num_shared,
    }


def _route(shape: Routing) -> Workload:
    def timed(tokens: int, device: torch.device) -> Timed:
        inputs = random_inputs(tokens, shape.num_experts, shape.dtype, device)
        out = module_topk.empty_outputs(inputs[0], shape.k)
        return functools.partial(aiter_lite.route, out=out, **_options(shape, tokens, device)), inputs

    hard = functools.partial(check_routing.RoutingCheck, "route", shape)
    sizes = [1, 4, 16, 128, 512, 1024, 2048, 4096, 8192, 16384]  # on an H100 one token wants another pdl than 16
    cases: list[Case] = [hard(), hard(layout="strided")]
    return Workload(shape, module_topk, sizes, MOST_LOGITS // shape.num_experts, timed, hard, cases, {})


def _fused(shape: Fusing, hidden_size: int) -> Workload:
    columns, called_with = shape.query().num_experts, {}
    if shape.hidden:
        called_with["hidden_size"] = arguments.integer("--hidden-size", hidden_size, 1, MOST_WEIGHTS // columns)

    def timed(tokens: int, device: torch.device) -> Timed:
        options = _options(shape.routing, tokens, device)
        if not (shape.hidden and shape.weight):
            call = functools.partial(aiter_lite.route_and_align, block_size=BLOCK_SIZE, **options)
            return call, random_inputs(tokens, columns, shape.routing.dtype, device)
        # Each layer has its own weight, which the experts push out of the cache.
        hidden = random_inputs(tokens, hidden_size, shape.hidden, device)[0] * hidden_size**-0.5
        weights = random_inputs(columns, hidden_size, shape.weight, device)
        weights += [weights[number % INPUT_SETS].clone() for number in range(GRAPH_CALLS - INPUT_SETS)]
        return functools.partial(aiter_lite.gate, hidden, logits_dtype=shape.routing.dtype, **options), weights

    hard = functools.partial(check_fused.case_of, shape)
    return Workload(shape, module_fused, [1, 2, 4, 8, 12, 16, 24, 32, 48], MOST_IDS, timed, hard, [], called_with)


def _align(shape: Aligning) -> Workload:
    def timed(count: int, device: torch.device) -> Timed:
        inputs = [randint(0, shape.num_experts, count, 1, seed=seed).int().to(device) for seed in range(INPUT_SETS)]
        call = functools.partial(aiter_lite.moe_align, num_experts=shape.num_experts, block_size=BLOCK_SIZE)
        return functools.partial(call, out=call(inputs[0])), inputs

    hard = functools.partial(check_align.AlignCheck, shape)
    sizes = [128, 1024, 4096, 8192, 16384, 32768, 65536, 131072]
    return Workload(shape, module_align, sizes, MOST_IDS, timed, hard, [hard(ids="mapped"), hard(ids="equal")], {})


def _sum(shape: Aligning, dtype: torch.dtype, hidden_size: int) -> Workload:
    case = functools.partial(sum_case.SumCase, dtype, sum_case.K, hidden_size)
    case(1)  # refuses a size that is too large

    def timed(tokens: int, device: torch.device) -> Timed:
        return case(tokens).calls(device)["aiter_lite"], case(tokens).inputs(device)

    hard = functools.partial(check_align.SumCheck, dtype)
    largest = sum_case.MOST_ELEMENTS // (sum_case.K * hidden_size)
    cases: list[Case] = [hard(skips=True), hard(layout="strided")]
    return Workload(shape, module_align, [16, 128, 1024], largest, timed, hard, cases, {"hidden_size": hidden_size})


def _sample(shape: Sampling, vocab: int) -> Workload:
    def case(batch: int) -> vocab_cases.VocabCase:
        k, top_p = min(vocab_cases.K, vocab), vocab_cases.TOP_P
        return vocab_cases.VocabCase(vocab_contenders.Request(shape.operator, shape.dtype, batch, vocab, k, top_p))

    def timed(batch: int, device: torch.device) -> Timed:
        return vocab_contenders.ours(case(batch).request, device), case(batch).inputs(device)

    case(1)  # refuses a size that is too large
    options = {"k": 40} if shape.operator == "topk" else {}  # else each row has its own, and all paths are taken
    hard = functools.partial(check_vocab.VocabCheck, shape.operator, shape.dtype, options)
    sizes = [4, 15, 30, 66, 132, 264]
    return Workload(shape, module_sample, sizes, MOST_LOGITS // vocab, timed, hard, [hard()], {"vocab": vocab})
