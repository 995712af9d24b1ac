"""The vocabulary cases that the flags ask for."""

import argparse
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aiter_lite.bench import vocab_contenders as contenders
from aiter_lite.bench.logits import INPUT_SETS, MOST_LOGITS, random_inputs, read_logits, repeat_rows
from aiter_lite.bench.timing import Call
from aiter_lite.bench.vocab_contenders import Request
from aiter_lite.dispatch import SHORT_NAMES, Sampling
from aiter_lite.ops import arguments, module_sample
from aiter_lite.reference_sampling import Distribution, check_topk

OPERATORS = ["topk", "sample", "mask_logits"]
STANDARD_SHAPES = [(1, 151936, 20), (15, 155136, 50), (120, 151936, 20)]  # batch, vocabulary, k
BATCHES, VOCAB, K, TOP_P = [1, 15, 120], 151936, 20, 0.9
LOGITS_CHECKED_AT_ONCE = 2**22  # the float64 reference needs some 100 bytes for each
HELP = (
    "With none of --batch, --vocab and --topk three standard shapes are run; with some, the others default to "
    f"{','.join(map(str, BATCHES))}, {VOCAB} and {K}. --dtype defaults to fp32, and --top-p to {TOP_P}. "
    "--topk 0 turns top-k off in sample and mask_logits, and leaves topk out. "
    "Without --topk, sample is also run with per-row options, and with top-p alone."
)


@dataclass(frozen=True)
class VocabCase:
    request: Request
    real: Tensor | None = field(default=None, compare=False)  # [rows, V]

    def __post_init__(self) -> None:
        request = self.request
        vocab = arguments.integer("--vocab", request.vocab, 1, module_sample.MOST_COLUMNS)
        context = f" with a vocabulary of {vocab}"
        arguments.integer("--topk", request.k, _least_k(request), vocab, f" for {request.op}{context}")
        arguments.integer("--batch", request.batch, 1, MOST_LOGITS // vocab, context)

    @property
    def module(self) -> Sampling:
        return Sampling(self.request.op, self.request.dtype)

    @property
    def bytes_moved(self) -> int:
        op, dtype, batch, vocab, k, *_ = self.request
        written = {"topk": k * (dtype.itemsize + 8), "sample": 12, "mask_logits": vocab * dtype.itemsize}
        return batch * (vocab * dtype.itemsize + written[op])

    def built_for(self) -> dict[str, object]:
        return {"op": self.request.op, "dtype": SHORT_NAMES[self.request.dtype]}

    def called_with(self) -> dict[str, object]:
        request = self.request
        shape = {"batch": request.batch, "vocab": request.vocab, "topk": request.k}
        return {**shape, "top_p": None if request.op == "topk" else request.top_p, "per_row": request.per_row}

    def inputs(self, device: torch.device) -> list[Tensor]:
        request = self.request
        if self.real is None:
            return random_inputs(request.batch, request.vocab, request.dtype, device)
        real = self.real.to(device, request.dtype)
        return [repeat_rows(real, request.batch, first=number * request.batch) for number in range(INPUT_SETS)]

    def check(self, logits: Tensor) -> None:
        request = self.request
        results = contenders.ours(request, logits.device)(logits)
        rows = max(1, LOGITS_CHECKED_AT_ONCE // request.vocab)
        tensors = (logits, results) if isinstance(results, Tensor) else (logits, *results)
        for number, (x, *parts) in enumerate(zip(*(tensor.split(rows) for tensor in tensors), strict=True)):
            try:
                _compare(request, x, parts)
            except AssertionError as error:
                raise AssertionError(f"counting from row {number * rows}, {error}") from error

    def calls(self, device: torch.device) -> dict[str, Call]:
        ours = contenders.ours(self.request, device)
        return {"aiter_lite": ours, "torch": contenders.plain_torch(self.request, device)}

    def peers(self, device: torch.device) -> dict[str, Callable[[], Call]]:
        return {name: functools.partial(make, self.request, device) for name, make in contenders.PEERS.items()}


def choose(flags: argparse.Namespace) -> list[VocabCase]:
    operators = flags.op or OPERATORS
    if operators == ["topk"] and (flags.top_p or flags.per_row):
        raise ValueError(f"{'--top-p' if flags.top_p else '--per-row'} applies to sample and mask_logits, not to topk")
    real = _real_rows(flags) if flags.logits else None
    dtypes = flags.dtype or [torch.float32 if real is None else real.dtype]
    requests = []
    for op, dtype in itertools.product(operators, dtypes):
        plain = [Request(op, dtype, *shape) for shape in _shapes(flags, real)]
        requests += plain if op == "topk" else _with_options(plain, flags)
    requests = list(dict.fromkeys(requests))
    # A sweep may cross k with a vocabulary or an operator that it does not fit. If that is all, VocabCase reports it.
    fitting = [request for request in requests if _least_k(request) <= request.k <= request.vocab]
    return [VocabCase(request, real) for request in fitting or requests]


def _real_rows(flags: argparse.Namespace) -> Tensor:
    if flags.vocab:
        raise ValueError("--vocab cannot go with --logits, whose last dimension gives it")
    logits, name = read_logits(flags.logits, "vocab_logits"), f"the logits in {flags.logits}"
    vocab = module_sample.count_columns(name, logits)
    if not logits.numel():
        raise ValueError(f"{name} must have at least one row, got shape {list(logits.shape)}")
    return logits.reshape(-1, vocab)


def _shapes(flags: argparse.Namespace, real: Tensor | None) -> list[tuple[int, int, int]]:
    if real is None and not (flags.batch or flags.vocab or flags.topk):
        return STANDARD_SHAPES
    batches, vocabs = (BATCHES, [VOCAB]) if real is None else ([len(real)], [real.shape[1]])
    sizes = itertools.product(flags.batch or batches, flags.vocab or vocabs)
    return [(batch, vocab, k) for batch, vocab in sizes for k in flags.topk or [min(K, vocab)]]


def _with_options(plain: list[Request], flags: argparse.Namespace) -> list[Request]:
    asked = [
        request._replace(top_p=top_p, per_row=bool(flags.per_row))
        for top_p in flags.top_p or [TOP_P]
        for request in plain
    ]
    samples = [request for request in asked if request.op == "sample" and not flags.topk]
    per_row = [request._replace(per_row=True) for request in samples]
    return asked + per_row + [request._replace(k=0) for request in samples]


def _least_k(request: Request) -> int:
    return 1 if request.op == "topk" else 0


def _compare(request: Request, logits: Tensor, results: list[Tensor]) -> None:
    if request.op == "topk":
        return check_topk(logits, *results)
    distribution = Distribution(logits, top_k=request.k, top_p=request.top_p)
    return distribution.check_sample(*results) if request.op == "sample" else distribution.check_mask(*results)
