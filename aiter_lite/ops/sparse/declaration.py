"""The key, arguments and declaration of `ragged_topk`. The lengths and k are run-time values."""

from typing import Any

import torch
from torch import Tensor

from aiter_lite.core import arguments, tracers
from aiter_lite.core.args import Args, Out
from aiter_lite.core.arguments import INTEGERS
from aiter_lite.core.choices import Choice, Tunables
from aiter_lite.core.fields import Dtype, Names
from aiter_lite.core.key import Key
from aiter_lite.core.models import Model
from aiter_lite.core.operator import Operator, Values

MAX_COLUMNS = 1 << 24


class RaggedKey(Key):
    dtype: Dtype

    def constants(self) -> dict[str, object]:
        return super().constants() | {"kernel_name": "ragged_topk"}


class RaggedArgs(Args):
    """`check` mirrors kernels/sparse/call.h."""

    scores: Tensor
    out: Out
    k: int
    lengths: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    offsets: Tensor | None
    page_table: Tensor | None
    page_size: int
    table_rows: Tensor | None

    def check(self, key: Key) -> None:
        super().check(key)
        for role in filter(self.tensors.__contains__, ("lengths", "starts", "ends", "offsets", "table_rows")):
            self.check_dtype(role, *INTEGERS)
            self.check_per_row(role, "value")
        if self.page_table is not None:
            self.check_dtype("page_table", *INTEGERS)
            self.require(self.page_table.dim() == 2, "page_table", "have two dimensions")
        self.check_dtype("out", torch.int32)
        self.check_output_rows("out", self.k)


def check_scores(name: str, scores: Any) -> Tensor:
    shape = arguments.float_tensor(name, scores).shape
    # A graph checks L when it runs, so as to put no bound on a symbolic size.
    if len(shape) != 2 or (not tracers.is_traced(scores) and shape[1] > MAX_COLUMNS):
        raise ValueError(f"{name} must have shape [R, L] with L up to 2^24, got {list(shape)}")
    checked: Tensor = scores
    return checked


def _guard(names: Names, signature: Values, values: Values) -> Values:
    return (check_scores(names.get("scores", "scores"), values[0]).dtype,)


def _for_model(model: Model) -> list[RaggedKey]:
    return [RaggedKey(dtype) for dtype in model.dtypes] * model.sparse_attention


RAGGED_TOPK = Operator(
    name="ragged_topk",
    family="sparse",
    key=RaggedKey,
    args=RaggedArgs,
    guard=_guard,
    portable="aiter_lite.ops.sparse.portable:ragged_topk",
    cases="aiter_lite.ops.sparse.cases:RaggedCase",
    for_model=_for_model,
    tunables=Tunables(
        [7, 16, 32, 66, 132, 264],
        lambda *_: [Choice("select", None, threads, size) for threads in (512, 1024) for size in (1, 2, 4, 8, 16)],
        timed_with={"context": 131072},
        for_model=_for_model,
    ),
)
