"""The cases of `ragged_topk`."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

from aiter_lite.core.arguments import FLOAT_DTYPES
from aiter_lite.core.fields import Option
from aiter_lite.core.target import Target
from aiter_lite.harness.case import Case, Flags, Grid, Makers, Tensors
from aiter_lite.harness.compare import require_equal
from aiter_lite.harness.inputs import CPU, INF, MAX_LOGITS, hard_rows, laid_out, normal, poisoned, randint, repeat_rows
from aiter_lite.harness.timing import Call
from aiter_lite.ops.sparse import reference, rivals
from aiter_lite.ops.sparse.declaration import MAX_COLUMNS, RaggedKey
from aiter_lite.ops.sparse.functions import ragged_topk

SHORT_ROW = 1000
# A timed row's scores, from normal ones.
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "crowded": lambda x: 1 + x * 2.0**-16,
    "rounded": lambda x: x.round(),
    "constant": torch.ones_like,
    "rising": lambda x: x + torch.linspace(0, 30, x.shape[1], device=x.device),
}
LENGTHS = ("long", "short", "mixed")

_hard_rows = functools.lru_cache(2)(hard_rows)


class RaggedCase(Case):
    key: RaggedKey
    topk: Annotated[int, Option()] = 2048
    context: Annotated[int, Option("columns of sparse attention's scores")] = 8192
    lengths: Annotated[
        str, Option("of those rows: 3/4 to all of the columns, 1000, or one in eight long", choices=LENGTHS)
    ] = "long"
    scores: Annotated[str, Option("how those are spread", choices=tuple(SCORES))] = "normal"
    page_size: Annotated[int, Option("of a page table to look the positions up in, or 0 for none", least=0)] = 0

    GRID: ClassVar[Grid] = {
        "dtype": [torch.float32],
        "lengths": ["long"],
        "scores": ["normal"],
        "page_size": [0],
        "topk": [512, 2048],
        "context": [8192, 32768, 131072],
        "num_tokens": [1, 16, 128, 2048],
    }
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [
        ("ragged_topk", {"topk": [2048], "context": [131072], "num_tokens": [1]})
    ]
    PEERS_FILL_QUEUE = True

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        if self.hard:
            return self._hard_inputs()
        lengths = self._timed_lengths().to(device)
        scores = SCORES[self.scores](normal(self.tokens, self.context, device=device, seed=seed)).to(self.key.dtype)
        scores.masked_fill_(torch.arange(self.context, device=device) >= lengths[:, None], -INF)
        found = {"scores": scores, "lengths": lengths}
        if self.page_size:
            pages = self.tokens, -(-self.context // self.page_size)
            found["page_table"] = randint(0, MAX_COLUMNS // self.page_size + 1, *pages, device=device).int()
        return found

    def _timed_lengths(self) -> Tensor:
        long = torch.linspace(self.context, self.context * 0.75, self.tokens).int()
        is_long = torch.arange(self.tokens) % 8 < {"long": 8, "mixed": 1, "short": 0}[self.lengths]
        return long.where(is_long, min(SHORT_ROW, self.context))

    def _hard_inputs(self) -> Tensors:
        """Decode through a page table, or prefill with starts and offsets. A few numbers are out of range."""
        columns, k = self.context, self.topk

        def cycle(*values: int) -> Tensor:
            return repeat_rows(torch.tensor(values, dtype=torch.int32), self.tokens)

        scores = laid_out(repeat_rows(_hard_rows(columns, self.key.dtype), self.tokens, first=4), self.layout)
        odd = [k + 1, -1, k, columns + 9, 0, k - 1]
        bounds = cycle(*(bound for each in odd for bound in (columns, columns - 3, columns // 3, each)), columns // 2)
        if not self.page_size:
            starts = cycle(0, 1, 0, 6, columns // 4, -2, 3)
            return {"scores": scores, "starts": starts, "ends": bounds, "offsets": cycle(0, 70000, -5)}
        table = randint(-9, 9999, 5, columns // self.page_size).int()
        return {"scores": scores, "lengths": bounds, "page_table": table, "table_rows": cycle(*[4, 3, 2, 1, 0] * 4, 5)}

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return [poisoned(self.tokens, self.topk, dtype=torch.int32, gap=3 * self.hard, device=device)]

    def _keywords(self, inputs: Tensors) -> dict[str, Any]:
        tensors = {name: tensor for name, tensor in inputs.items() if name != "scores"}
        return tensors | {"k": self.topk, "page_size": self.page_size or 1}

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        return functools.partial(ragged_topk, **self._keywords(inputs), out=outputs[0])

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        require_equal("positions", outputs[0], reference.ragged_topk(inputs["scores"], **self._keywords(inputs)))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        return {"torch": rivals.by_torch(self.topk, self.context, inputs.get("page_table"), self.page_size)}

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        return rivals.peers(inputs["lengths"], outputs[0], self.context, inputs.get("page_table"), self.page_size or 1)

    def bytes_moved(self, inputs: Tensors, outputs: list[Tensor]) -> int:
        lengths = self._timed_lengths()
        return int(lengths[lengths > self.topk].sum()) * self.key.dtype.itemsize + outputs[0].nbytes

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[RaggedKey]:
        return map(RaggedKey, FLOAT_DTYPES)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        """With one level of chunks or none, with two, with too large a k for any, and in other layouts."""
        case = cls(op, key, 48, hard=True, topk=512, context=33000)
        return [
            case.replace(page_size=64),
            case.replace(topk=2048, context=70001, tokens=14),
            case.replace(topk=3000),
            case.replace(context=5001, layout="unaligned"),
            case.replace(topk=70, context=9000, page_size=3, layout="strided"),
        ]

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "context", MAX_COLUMNS
        yield "topk", MAX_COLUMNS
        yield "tokens", MAX_LOGITS // max(self.context, self.topk)

    def called_with(self) -> dict[str, object]:
        unused = ("lengths", "scores") if self.hard else ()
        return {name: value for name, value in super().called_with().items() if name not in unused}
