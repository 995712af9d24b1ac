"""The cases of the vocabulary's operators."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.core import arguments, registry
from aiter_lite.core.arguments import FLOAT_DTYPES
from aiter_lite.core.fields import Option
from aiter_lite.core.key import Key
from aiter_lite.core.target import Target
from aiter_lite.harness.case import Case, Flags, Grid, Makers, Tensors
from aiter_lite.harness.inputs import CPU, MAX_LOGITS, hard_rows, laid_out, normal, poisoned, read_logits, repeat_rows
from aiter_lite.harness.timing import Call
from aiter_lite.ops.sampling import reference, rivals
from aiter_lite.ops.sampling.declaration import TOPK, VocabKey
from aiter_lite.ops.sampling.options import MAX_COLUMNS, Options, count_columns

HARD_BATCH = 48  # all of hard_rows
HARD_VOCAB = 33000  # enough for the largest cluster, and for more chunks than the list of candidates holds
SHORT_VOCAB, VOCAB = 1001, 151936
SEED, OFFSET = 7, 2**40 + 3
FILTERING = ("sample", "mask_logits")
STANDARD_SHAPES = [(1, 151936, 20), (15, 155136, 50), (120, 151936, 20)]  # batch, vocabulary, k
LOGITS_CHECKED_AT_ONCE = 2**22  # the float64 reference needs some 100 bytes for each

# What takes each of a GPU's paths: a few candidates, a full list of them, more than it holds, and the histograms.
FILTERS: list[dict[str, Any]] = [
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 700},
    {"top_k": 2000, "min_p": 0.1},
    {"top_p": 0.9},
]
PATHS: dict[str, list[dict[str, Any]]] = {
    "topk": [{"k": 40}, {"k": 700, "largest": False}, {"k": 2000}],
    "sample": [{}, *FILTERS, {"temperature": 0.7, "raw_logprobs": True}],
    "mask_logits": [{}, *FILTERS],
}

_hard_rows = functools.lru_cache(4)(hard_rows)  # a dtype's cases share four sizes


class VocabCase(Case):
    key: VocabKey
    tokens: Annotated[int, Option("rows of a vocabulary's logits", "batch")] = 1
    vocab: Annotated[int, Option("columns of those logits")] = VOCAB
    topk: Annotated[int, Option(least=0)] = 20
    top_p: Annotated[float, Option("of sample and mask_logits; 1 for none", most=1)] = 0.9
    per_row: Annotated[bool, Option("pass their options as tensors, not numbers")] = False
    path: dict[str, Any] | None = None  # a hard case's options. With none, each row has its own, from all of FILTERS

    SHOWCASE: ClassVar[dict[str, Flags]] = {"sample": {"batch": [1, 120], "topk": [20]}}
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [
        (op, {"batch": [batch], "topk": [k]})
        for op, batch, k in [
            ("topk", 1, 20),
            ("sample", 1, 20),
            ("sample", 64, 20),
            ("sample", 1, 0),
            ("mask_logits", 1, 20),
        ]
    ]

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        dtype, rows = self.key.dtype, torch.arange(self.tokens, device=device)
        if self.hard:  # from the first row that is not flat, for the sake of small batches
            logits = laid_out(repeat_rows(_hard_rows(self.vocab, dtype), self.tokens, first=4), self.layout)
        elif self.logits is None:
            logits = normal(self.tokens, self.vocab, dtype=dtype, device=device, seed=seed)
        else:
            logits = repeat_rows(self.logits.to(device, dtype), self.tokens, first=seed * self.tokens)
        if self.hard and not self.path:
            off = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
            options = {
                n: repeat_rows(torch.tensor([(off | each)[n] for each in [*FILTERS, {}]]), self.tokens) for n in off
            }
            draw = {"temperature": (rows + 1) % 4 * 0.5, "seed": 2**63 - 1 - rows, "offset": rows * 2**40}
        elif self.per_row:  # the same filters as the numbers, so that times compare
            ones = torch.ones(self.tokens, device=device)
            options = {"top_k": torch.full_like(rows, self.topk, dtype=torch.int32), "top_p": ones * self.top_p}
            draw = {"temperature": ones, "seed": SEED + rows, "offset": rows}
        else:
            return {"logits": logits}
        return {"logits": logits} | options | (draw if self.op == "sample" else {})

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        made, dtype = functools.partial(poisoned, self.tokens, device=device), self.key.dtype
        if self.op == "topk":
            return [made(self.keywords({})["k"], dtype=each) for each in (dtype, torch.int64)]
        if self.op == "mask_logits":
            return [made(self.vocab, dtype=dtype, gap=0 if self.layout == "packed" else 3)]
        return [made(dtype=torch.int64), made(dtype=torch.float32)]

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        """Of the public function."""
        k = min(self.topk, self.vocab)
        usual = {"topk": {"k": k}, "top_k_sampling": {"top_k": k}}.get(self.op, {"top_k": k, "top_p": self.top_p})
        draw = {"seed": SEED, "offset": OFFSET} if self.op == "sample" else {}
        per_row = {name: tensor for name, tensor in inputs.items() if name != "logits"}
        return {**draw, **(usual if self.path is None else self.path), **per_row}

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Callable[..., Any]:
        out = {"out": tuple(outputs) if self.op == "sample" else outputs[0]} if self.op in FILTERING else {}
        return functools.partial(getattr(aiter_lite, self.op), **self.keywords(inputs), **out)

    def run(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        logits, options, call = inputs["logits"], self.keywords(inputs), self.bind(inputs, outputs)
        if self.op == "topk" and self.hard:  # through the operator, so that its outputs are poisoned
            TOPK.run({}, (logits.dtype,), logits, *outputs, *Options(top_k=options["k"]), int("largest" in options))
            return
        if self.op == "top_k_sampling":
            call = functools.partial(call, generator=torch.Generator(logits.device).manual_seed(SEED))
        results: Any = call(logits)
        if self.op == "topk":
            outputs[0][:], outputs[1][:] = results
        elif self.op == "top_k_sampling":
            outputs[1][:, None], outputs[0][:, None] = results

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        given, step = self.keywords(inputs) | inputs, max(1, LOGITS_CHECKED_AT_ONCE // self.vocab)
        if self.op == "sample":
            uniforms = reference.uniforms(given.pop("seed"), given.pop("offset"), self.tokens)
            given["uniforms"] = uniforms.to(outputs[0].device)
        for first in range(0, self.tokens, step):
            part = {
                n: value[first : first + step] if isinstance(value, Tensor) else value for n, value in given.items()
            }
            try:
                self._verify_rows(part, *(output[first : first + step] for output in outputs))
            except AssertionError as error:
                raise AssertionError(f"counting from row {first}, {error}") from error

    def _verify_rows(self, given: dict[str, Any], *outputs: Tensor) -> None:
        draw = {name: given.pop(name) for name in given.keys() & {"uniforms", "raw_logprobs"}}
        if self.op == "topk":
            reference.check_topk(given["logits"], *outputs, largest=given.get("largest", True))
        elif self.op == "mask_logits":
            reference.Distribution(**given).check_mask(outputs[0])
        else:
            logprobs = outputs[1] if self.op == "sample" else outputs[1].double().log()
            reference.Distribution(**given).check_sample(outputs[0], logprobs, **draw)

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        return {"torch": rivals.plain_torch(self.op, self.topk, self.top_p, inputs)}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return {"flashinfer": functools.partial(rivals.flashinfer, self.op, self.topk, self.top_p, inputs)}

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[Key]:
        return [registry.key_of(op, {"dtype": dtype}, str) for dtype in FLOAT_DTYPES]

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        if op == "top_k_sampling":
            return [cls(op, key, HARD_BATCH, hard=True, vocab=SHORT_VOCAB, path={"top_k": 50})]
        first, *_, last = cases = [
            cls(op, key, HARD_BATCH, hard=True, vocab=HARD_VOCAB, path=path) for path in PATHS[op]
        ]
        unaligned = (last if op == "topk" else first).replace(tokens=10, vocab=HARD_VOCAB + 1, layout="unaligned")
        return [
            *cases,
            unaligned,
            first.replace(vocab=SHORT_VOCAB, layout="strided"),
            first.replace(tokens=5, vocab=VOCAB),
        ]

    def resized(self, tokens: int) -> list[Self]:
        """Per-row options take every path in one call, but `topk` has none."""
        paths = PATHS["topk"][::2] if self.op == "topk" else [self.path] * (self.op != "top_k_sampling")
        return [self.replace(tokens=tokens, path=path) for path in paths]

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        filters: Grid = {"top_p": [0.9], "per_row": [False]} if op in FILTERING else {"top_p": 1.0}
        usual: Grid = {"dtype": [torch.float32], **filters, "batch": [1, 15, 120], "vocab": [VOCAB], "logits": None}
        usual["topk"] = lambda chosen: min(20, chosen["vocab"])
        shapes: list[Grid] = [{}]
        if "logits" in flags:
            rows = _real_rows(flags["logits"][0])
            shapes = [{"logits": rows, "dtype": [rows.dtype], "batch": [len(rows)], "vocab": rows.shape[1]}]
        elif not flags.keys() & {"batch", "vocab", "topk"}:
            shapes = [{"batch": [batch], "vocab": [vocab], "topk": [k]} for batch, vocab, k in STANDARD_SHAPES]
        others: list[Grid] = [{"per_row": [True]}, {"topk": [0]}] if op == "sample" and "topk" not in flags else []
        return [usual | shape | other for other in [{}, *others] for shape in shapes]

    @classmethod
    def implied(cls, flags: Flags) -> list[str]:
        return list(PATHS)

    def fitted(self) -> Self:
        least = 0 if self.op in FILTERING else 1
        arguments.integer("--topk", self.topk, least, self.vocab, f" for {self.op} with a vocabulary of {self.vocab}")
        return self

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "vocab", MAX_COLUMNS
        yield "tokens", MAX_LOGITS // self.vocab

    @property
    def can_be_captured(self) -> bool:
        return self.op != "top_k_sampling"  # which has sample's kernel, and a generator that a graph cannot hold

    def called_with(self) -> dict[str, object]:
        shape = {"batch": self.tokens, "vocab": self.vocab}
        if self.hard:
            return {**shape, **(self.path or {"per_row": True}), "layout": self.layout}
        return {**shape, "topk": self.topk, "top_p": None if self.op == "topk" else self.top_p, "per_row": self.per_row}


def _real_rows(path: Any) -> Tensor:
    logits, name = read_logits(path, "vocab_logits"), f"the logits in {path}"
    vocab = count_columns(name, logits)
    if not logits.numel():
        raise ValueError(f"{name} must have at least one row, got shape {list(logits.shape)}")
    return logits.reshape(-1, vocab)
