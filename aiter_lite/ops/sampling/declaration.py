"""The keys, arguments and declarations of the vocabulary's operators. Its size and k are run-time values."""

import torch
from torch import Tensor

from aiter_lite.core import arguments
from aiter_lite.core.args import Args, Out
from aiter_lite.core.choices import Choice, Tunables
from aiter_lite.core.fields import Dtype, Names
from aiter_lite.core.key import Key
from aiter_lite.core.names import dtype_name
from aiter_lite.core.operator import Alias, Operator, Values
from aiter_lite.core.overlap import overlaps_itself
from aiter_lite.ops.sampling.options import OPTION_DTYPES, count_columns


class VocabKey(Key):
    dtype: Dtype

    @property
    def module(self) -> str:
        return "module_sample"

    @property
    def label(self) -> str:
        return f"{self.operator.name}-{dtype_name(self.dtype)}"

    def constants(self) -> dict[str, object]:
        return super().constants() | {"kernel_name": f"vocab_{self.operator.name}"}


class TopkKey(VocabKey): ...


class SampleKey(VocabKey): ...


class MaskKey(VocabKey): ...


class VocabArgs(Args):
    logits: Tensor
    values: Out
    ids: Out | None
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor
    seed: int | Tensor
    offset: int | Tensor
    entropy: int | Tensor
    variant: int  # whether topk ranks the smallest first, or sample's Report

    def check(self, key: VocabKey) -> None:
        super().check(key)
        for role, dtypes in OPTION_DTYPES.items():
            if role in self.tensors:
                self.check_dtype(role, *dtypes)
                self.check_per_row(role, "value")
        if isinstance(key, SampleKey):
            self.check_dtype("ids", torch.int64)
            self.check_per_row("ids", "token")
            self.check_dtype("values", torch.float32)
            self.check_per_row("values", "value")
            self._check_writable("values")
            self._check_writable("ids")
        elif isinstance(key, MaskKey):
            self.check_dtype_of_input("values")
            self.check_per_row("values", "row", self.logits.shape[-1])
            layout, own = ((t.storage_offset(), t.shape, t.squeeze().stride()) for t in (self.logits, self.values))
            self._check_writable("values", but="logits" if own == layout else "")

    def _check_writable(self, role: str, but: str = "") -> None:
        if self.rows:
            self.check_apart(role, but)
            self.require(not overlaps_itself(self.tensors[role]), role, "have elements that do not overlap", "strides")


def _guard(names: Names, signature: Values, values: Values) -> Values:
    count_columns(names.get("logits", "logits"), values[0])
    return (values[0].dtype,)


def _guard_topk(names: Names, signature: Values, values: Values) -> Values:
    """Its module trusts the outputs, which `topk` makes."""
    args, name = VocabArgs.of_call(values), names.get("logits", "logits")
    k = arguments.integer("k", args.top_k, 1, count_columns(name, args.logits), f" (the last dimension of {name})")
    for output, dtype in ((values[1], args.logits.dtype), (values[2], torch.int64)):
        if (output.shape, output.dtype) != ((*args.leading, k), dtype):
            raise ValueError(
                f"{name} must have the rows and dtype that this graph was traced with, got shape "
                f"{list(args.logits.shape)} in {args.logits.dtype} for results {list(output.shape)} in {output.dtype}"
            )
    return (args.logits.dtype,)


# The three share their kernels' rows, and `sample` stands for all when they are tuned.
_TUNABLES = Tunables(
    [4, 15, 30, 66, 132, 264],
    lambda *_: [Choice("chunks", cluster=cluster) for cluster in (1, 2, 4, 8)],
    timed_with={"vocab": 151936},
    for_model=lambda model: map(SampleKey, reversed(model.dtypes)),
    representative=lambda keys: max(keys, key=lambda key: isinstance(key, SampleKey)),
)


def _declare(name: str, key: type[VocabKey], *aliases: Alias, masks: bool = False) -> Operator:
    return Operator(
        name=name,
        family="sampling",
        table="module_sample",
        key=key,
        args=VocabArgs,
        guard=_guard_topk if key is TopkKey else _guard,
        portable=f"aiter_lite.ops.sampling.portable:{name}",
        cases="aiter_lite.ops.sampling.cases:VocabCase",
        for_model=lambda model: map(key, model.dtypes),
        tunables=_TUNABLES,
        aliases=list(aliases),
        masks=masks,
    )


TOPK = _declare("topk", TopkKey)
SAMPLE = _declare("sample", SampleKey, Alias("top_k_sampling"))
MASK_LOGITS = _declare("mask_logits", MaskKey, masks=True)
