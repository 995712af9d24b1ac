"""What the cases of the vocabulary's operators share, and those of `topk` and `token_logprobs`."""

import abc
import functools
from collections.abc import Iterable, Iterator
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
from aiter_lite.harness.inputs import CPU, MAX_LOGITS, laid_out, normal, peaked, poisoned, read_logits, repeat_rows
from aiter_lite.harness.timing import Call
from aiter_lite.ops.sampling import reference, rivals, rivals_peers
from aiter_lite.ops.sampling.cases_inputs import HARD_BATCH, cycle, hard_vocab_rows, keywords_of
from aiter_lite.ops.sampling.declaration import VocabKey
from aiter_lite.ops.sampling.options import MAX_COLUMNS, count_columns

HARD_VOCAB = 33000  # enough for clusters of 8, and for more chunks than the list of candidates holds
SHORT_VOCAB, VOCAB = 1001, 151936  # the second also for clusters of 16
STANDARD_SHAPES = [(1, 151936, 20), (15, 155136, 50), (120, 151936, 20)]  # batch, vocabulary, k
LOGITS_CHECKED_AT_ONCE = 2**22  # the float64 reference needs some 100 bytes for each

Logprobs = Annotated[int, Option("the n of token_logprobs, which then also follows sample", least=0)]


class VocabCase(Case):
    key: VocabKey
    tokens: Annotated[int, Option("rows of a vocabulary's logits, or requests for verify", "batch")] = 1
    vocab: Annotated[int, Option("columns of those logits")] = VOCAB
    peaked: Annotated[bool, Option("logits with a few likely tokens, like a model's, not normal ones")] = False
    path: dict[str, Any] | None = None  # a hard case's keyword arguments, apart from its tensors

    PEERS_FILL_QUEUE = True

    @abc.abstractmethod
    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        """`verify`, for some rows from `first` on."""

    def rows(self, count: int, device: torch.device, seed: int) -> Tensor:
        dtype = self.key.dtype
        if self.hard:  # from the first row that is not flat, for the sake of small batches
            return repeat_rows(hard_vocab_rows(self.vocab, dtype), count, first=4)
        if self.logits is not None:
            return repeat_rows(self.logits.to(device, dtype), count, first=seed * count)
        return (peaked if self.peaked else normal)(count, self.vocab, dtype=dtype, device=device, seed=seed)

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        return {"logits": laid_out(self.rows(self.tokens, device, seed), self.layout)}

    def numbers(self) -> dict[str, Any]:
        """The keyword arguments of a timed call, where tensors do not replace them."""
        return {}

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        """Of the public function."""
        return ((self.path or {}) if self.hard else self.numbers()) | keywords_of(inputs)

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        out = tuple(outputs) if len(outputs) > 1 else outputs[0]
        return functools.partial(getattr(aiter_lite, self.op), **self.keywords(inputs), out=out)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        step = max(1, LOGITS_CHECKED_AT_ONCE * self.tokens // inputs["logits"].numel())
        if any(len(tensor) != self.tokens for tensor in inputs.values()):  # which cannot be cut by row
            return self.check(inputs, outputs, 0)
        for first in range(0, self.tokens, step):
            part = slice(first, first + step)
            try:
                self.check({name: each[part] for name, each in inputs.items()}, [each[part] for each in outputs], first)
            except AssertionError as error:
                raise AssertionError(f"counting from row {first}, {error}") from error

    def request(self, inputs: Tensors) -> rivals.Request:
        return rivals.Request(inputs, **{n: value for n, value in vars(self).items() if n in rivals.Request._fields})

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        return {"torch": getattr(rivals.PlainTorch(self.request(inputs)), self.op)}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return rivals_peers.makers(self.op, self.request(inputs))

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[Key]:
        plain = [{"dtype": dtype} for dtype in FLOAT_DTYPES]
        # Edits work on float32 copies, so one narrow dtype stands for both.
        edited = [{"dtype": dtype, "edits": True} for dtype in (torch.float32, torch.bfloat16)]
        return [registry.key_of(op, values, str) for values in plain + edited * ("edits" in registry.takes(op))]

    @classmethod
    def hard_case(cls, op: str, key: Any, **fields: Any) -> Self:
        return cls(op, key, HARD_BATCH, hard=True, vocab=HARD_VOCAB, **fields)

    def in_other_shapes(self) -> list[Self]:
        return [
            self.replace(tokens=10, vocab=HARD_VOCAB + 1, layout="unaligned"),
            self.replace(vocab=SHORT_VOCAB, layout="strided"),
            self.replace(tokens=5, vocab=VOCAB),
        ]

    @classmethod
    def own_grid(cls, op: str) -> Grid:
        """The operator's options, apart from its sizes."""
        return {}

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        usual: Grid = {"dtype": [torch.float32], **cls.own_grid(op), "peaked": [False], "batch": [1, 15, 120]}
        usual |= {"vocab": [VOCAB], "logits": None}
        if "topk" in cls.fields():
            usual["topk"] = lambda chosen: min(20, chosen["vocab"])
        if "logits" in flags:
            rows = _real_rows(flags["logits"][0])
            shape = {"dtype": [rows.dtype], "batch": [len(rows)], "vocab": rows.shape[1], "peaked": False}
            return [usual | shape | {"logits": rows}]
        if flags.keys() & {"batch", "vocab", "topk"}:
            return [usual]
        shapes = [{"batch": [batch], "vocab": [vocab], "topk": [k]} for batch, vocab, k in STANDARD_SHAPES]
        return [{name: shape.get(name, entry) for name, entry in usual.items()} for shape in shapes]

    @classmethod
    def implied(cls, flags: Flags) -> list[str]:
        return ["topk", "sample", "mask_logits"]

    def fit(self, name: str, least: int) -> None:
        """Of an option that counts tokens."""
        where = f" for {self.op} with a vocabulary of {self.vocab}"
        arguments.integer(f"--{name}", getattr(self, name), least, self.vocab, where)

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "vocab", MAX_COLUMNS
        yield "tokens", MAX_LOGITS // self.vocab

    def usual_values(self) -> dict[str, object]:
        """Those of a timed case that are reported even at their defaults."""
        return {}

    def called_with(self) -> dict[str, object]:
        shape = {"batch": self.tokens, "vocab": self.vocab}
        if self.hard:
            return shape | (self.path or {}) | self.options() | {"layout": self.layout}
        return shape | self.usual_values() | self.options()


class TopkCase(VocabCase):
    topk: Annotated[int, Option(least=0)] = 20

    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("topk", {"batch": [1], "topk": [20]})]
    # A few candidates, a selection that one block sorts, and one that several do.
    PATHS: ClassVar[list[dict[str, Any]]] = [{"k": 40}, {"k": 700, "largest": False}, {"k": 4500}]

    def numbers(self) -> dict[str, Any]:
        return {"k": self.topk}

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        k = self.keywords({})["k"]
        return [poisoned(self.tokens, k, dtype=dtype, device=device) for dtype in (self.key.dtype, torch.int64)]

    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        reference.check_topk(inputs["logits"], *outputs, largest=self.keywords({}).get("largest", True))

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        first, *_, last = cases = [cls.hard_case(op, key, path=path) for path in cls.PATHS]
        return [*cases, last.in_other_shapes()[0], *first.in_other_shapes()[1:]]

    def resized(self, tokens: int) -> list[Self]:
        return [self.replace(tokens=tokens, path=path) for path in self.PATHS[::2]]

    def fitted(self) -> Self:
        self.fit("topk", 1)
        return self

    def usual_values(self) -> dict[str, object]:
        return {"topk": self.topk, "top_p": None, "per_row": False}


class LogprobCase(VocabCase):
    logprobs: Logprobs = 5

    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("token_logprobs", {"batch": [1]})]

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        logits = super().inputs(device, seed)["logits"]
        tokens = logits.argmax(-1)
        if not self.hard:
            return {"logits": logits, "tokens": tokens}
        tokens[1::2] = cycle([5, self.vocab - 1, -1, self.vocab // 2, self.vocab], self.tokens // 2)
        return {"logits": logits, "tokens": tokens, "temperature": cycle([1.0, 0.5, 0.0], self.tokens)}

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        return {"n": self.logprobs} | super().keywords(inputs)

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return logprob_outputs(self.tokens, self.logprobs, device)

    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        ids, logprobs, ranks = outputs
        temperature = inputs.get("temperature", 1.0)
        reference.check_token_logprobs(inputs["logits"], inputs["tokens"], ids, logprobs, ranks, temperature)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        first, *_ = cases = [cls.hard_case(op, key, logprobs=n) for n in (20, 0, 2000)]
        return [*cases, *first.in_other_shapes()]

    @classmethod
    def own_grid(cls, op: str) -> Grid:
        return {"logprobs": [5]}

    def fitted(self) -> Self:
        self.fit("logprobs", 0)
        return self

    def usual_values(self) -> dict[str, object]:
        return {"logprobs": self.logprobs}


def logprob_outputs(rows: int, n: int, device: torch.device) -> list[Tensor]:
    made = functools.partial(poisoned, rows, device=device)
    return [made(1 + n, dtype=torch.int64), made(1 + n, dtype=torch.float32), made(dtype=torch.int64)]


def _real_rows(path: Any) -> Tensor:
    logits, name = read_logits(path, "vocab_logits"), f"the logits in {path}"
    vocab = count_columns(name, logits)
    if not logits.numel():
        raise ValueError(f"{name} must have at least one row, got shape {list(logits.shape)}")
    return logits.reshape(-1, vocab)
