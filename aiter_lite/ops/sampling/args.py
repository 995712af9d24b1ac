"""The arguments of the vocabulary's native calls. `check` mirrors kernels/sampling/call.h and call_options.h."""

import ctypes
import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from aiter_lite.core.args import Args, Out
from aiter_lite.core.arguments import FLOAT_DTYPES, INTEGERS, LARGEST_INT64
from aiter_lite.core.key import Key
from aiter_lite.core.overlap import overlaps_itself
from aiter_lite.ops.sampling.edits import MAX_BIASES

REALS = (*FLOAT_DTYPES, torch.float64)


@dataclasses.dataclass
class Extent:
    """The length that some tensors share: that of the rows, or whatever the first of them has."""

    noun: str
    source: str = ""
    count: int = LARGEST_INT64

    def take_from(self, role: str, tensor: Tensor) -> None:
        if not self.source:
            self.source, self.count = role, tensor.shape[0]

    def __str__(self) -> str:
        return f"each {self.noun} of {{{self.source}.name}} {{{self.source}.shape}}"


class VocabArgs(Args):
    logits: Tensor

    def check_values(self, extent: Extent, dtypes: tuple[torch.dtype, ...], *roles: str) -> None:
        """Each that is a tensor is a scalar, [S] or [S, 1]."""
        for role in filter(self.tensors.__contains__, roles):
            self.check_dtype(role, *dtypes)
            if (tensor := self.tensors[role]).dim():
                extent.take_from(role, tensor)
                fits = tensor.shape in ((extent.count,), (extent.count, 1))
                self.require(fits, role, f"have shape [{extent.count}], a value for {extent}")

    def check_matrix(self, role: str, extent: Extent, columns: int = 0, reason: str = "") -> None:
        """Without a `reason` for so many columns, any number will do."""
        self.require((tensor := self.tensors[role]).dim() == 2, role, "have two dimensions")
        extent.take_from(role, tensor)
        shape = [extent.count, columns if reason else tensor.shape[1]]
        self.check_shape(role, shape, reason if tensor.shape[0] == extent.count else f"a row for {extent}")

    def check_shape(self, role: str, shape: list[int], meaning: str) -> None:
        self.require(list(self.tensors[role].shape) == shape, role, f"have shape {shape}, {meaning}")

    def check_ranked(self, columns: int) -> None:
        self.check_per_row("values", "row", columns)
        self.check_dtype("ids", torch.int64)
        self.check_per_row("ids", "row", columns)

    def check_writable(self, *roles: str, but: str = "") -> None:
        for role in filter(self.tensors.__contains__, roles):
            self.check_apart(role, but)
            self.require(not overlaps_itself(self.tensors[role]), role, "have elements that do not overlap", "strides")


class TopkArgs(VocabArgs):
    logits: Tensor
    values: Out
    ids: Out
    top_k: int
    negate: bool  # rank the smallest first

    def check(self, key: Key) -> None:
        super().check(key)
        self.check_dtype_of_input("values")
        self.check_ranked(self.top_k)
        self.check_writable("values", "ids")


class LogprobArgs(VocabArgs):
    logits: Tensor
    values: Out
    ids: Out
    ranks: Out
    tokens: Tensor
    top_k: int
    temperature: float | Tensor

    def check(self, key: Key) -> None:
        super().check(key)
        rows = Extent("row", "logits", self.rows)
        self.check_values(rows, INTEGERS, "tokens")
        self.check_values(rows, REALS, "temperature")
        self.check_dtype("values", torch.float32)
        self.check_ranked(1 + self.top_k)
        self.check_dtype("ranks", torch.int64)
        self.check_per_row("ranks", "rank")
        self.check_writable("values", "ids", "ranks")


class SampleArgs(VocabArgs):
    """The outputs, Options and Edits. `values` holds the logprobs, the masked logits or the probabilities."""

    logits: Tensor
    values: Out | None
    ids: Out | None
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor
    order: int
    slots: Tensor | None
    seed: int | Tensor
    offset: int | Tensor
    entropy: Tensor | None
    report: int
    bitmask: Tensor | None
    bitmask_rows: Tensor | None
    bias_ids: Tensor | None
    bias_values: Tensor | None
    bias_lengths: Tensor | None
    bias_starts: Tensor | None
    counts: Tensor | None
    prompt_mask: Tensor | None
    repetition: float | Tensor
    frequency: float | Tensor
    presence: float | Tensor
    penalty_rows: Tensor | None

    @classmethod
    def of_call(cls, values: tuple[Any, ...]) -> Self:
        """Numbers are rounded to float32, so that the host agrees with the device on which are 0 or 1."""
        return super().of_call(tuple(ctypes.c_float(each).value if type(each) is float else each for each in values))

    def check(self, key: Key) -> None:
        super().check(key)
        columns = self.logits.shape[-1]
        if self.ids is not None:
            return self.check_draw(columns)
        self.check_options(columns, Extent("row", "logits", self.rows))
        if key.operator.masks:
            self.check_dtype_of_input("values")
        else:
            self.check_dtype("values", torch.float32)
        self.check_per_row("values", "row", columns)
        own, given = (_layout(self.tensors[role]) for role in ("values", "logits"))
        self.check_writable("values", but="logits" if own == given else "")

    def check_draw(self, columns: int) -> None:
        """`sample`'s checks, for rows of so many columns. The logits may be a shard of those."""
        self.check_options(columns, Extent("row", "logits", self.rows))
        self.check_dtype("ids", *INTEGERS)
        self.check_per_row("ids", "token")
        if self.values is not None:
            self.check_dtype("values", torch.float32)
            self.check_per_row("values", "value")
        self.check_writable("values", "ids")

    def check_options(self, columns: int, requests: Extent, has_own_offsets: bool = False) -> None:
        """Only verify has more rows than requests."""
        rows, slots = Extent("row", "logits", self.rows), requests if self.slots is None else Extent("slot")
        self.check_values(requests, INTEGERS, "slots")
        self.check_values(slots, REALS, "temperature")
        self.check_values(slots, INTEGERS, "top_k")
        self.check_values(slots, REALS, "top_p", "min_p")
        self.check_values(slots, (*INTEGERS, torch.uint64), "seed")
        self.check_values(rows if has_own_offsets else requests, INTEGERS, "offset")
        self._check_words("bitmask", rows if self.bitmask_rows is None else Extent("row"))
        self.check_values(rows, INTEGERS, "bitmask_rows")
        self._check_bias(slots)
        penalties = slots if self.penalty_rows is None else Extent("row")
        self.check_values(requests, INTEGERS, "penalty_rows")
        self._check_words("counts", penalties, columns, "a column for each token")
        self._check_words("prompt_mask", penalties, (columns + 31) // 32, "a word for each 32 tokens")
        self.check_values(penalties, REALS, "repetition", "frequency", "presence")

    def _check_words(self, role: str, extent: Extent, columns: int = 0, reason: str = "") -> None:
        if role in self.tensors:
            self.check_dtype(role, torch.int32)
            self.check_matrix(role, extent, columns, reason)

    def _check_bias(self, slots: Extent) -> None:
        self.check_values(slots, INTEGERS, "bias_lengths", "bias_starts")
        if (ids := self.bias_ids) is None:
            return
        self.check_dtype("bias_ids", *INTEGERS)
        self.check_dtype("bias_values", torch.float32)
        if self.bias_starts is None:
            self.check_matrix("bias_ids", slots)
            self.require(ids.shape[1] <= MAX_BIASES, "bias_ids", f"have at most {MAX_BIASES} columns")
            self.check_matrix("bias_values", slots, ids.shape[1], "that of {bias_ids.name}")
        else:
            self.require(self.bias_starts.dim() > 0, "bias_starts", "have one dimension")
            self.require(ids.dim() == 1, "bias_ids", "have one dimension with {bias_starts.name}")
            same = self.tensors["bias_values"].shape == ids.shape
            self.require(same, "bias_values", "have the shape of {bias_ids.name}, {bias_ids.shape}")


class VerifyArgs(SampleArgs):
    """`values` holds the counts."""

    draft_tokens: Tensor
    draft_probs: Tensor | None
    row_starts: Tensor | None
    max_drafts: int

    def check(self, key: Key) -> None:
        Args.check(self, key)
        columns, requests = self.logits.shape[-1], self._check_drafts()
        if self.draft_probs is not None:
            self.check_dtype("draft_probs", torch.float32)
            shape = [requests.count, self.max_drafts, columns]
            self.check_shape("draft_probs", shape, "a row for each of {draft_tokens.name}")
        self.check_options(columns, requests, self.has_own_offsets)
        self.check_dtype("values", torch.int32)
        self.check_dtype("ids", *INTEGERS)
        self.check_shape("ids", [requests.count, self.max_drafts + 1], "a token more than each request's drafts")
        self.check_shape("values", [requests.count], "a count for each request")
        self.check_writable("values", "ids")

    @property
    def has_own_offsets(self) -> bool:
        """One for each flat row."""
        return self.row_starts is not None and isinstance(self.offset, Tensor) and self.offset.dim() > 0

    def _check_drafts(self) -> Extent:
        """Returns the requests."""
        self.check_dtype("draft_tokens", *INTEGERS)
        count, columns, drafts = self.logits.shape[0], self.logits.shape[-1], self.max_drafts
        if self.row_starts is None:
            self.check_shape("logits", [count, drafts + 1, columns], "a row more than the drafts")
            self.check_shape("draft_tokens", [count, drafts], "the drafts for {logits.name} {logits.shape}")
            return Extent("request", "logits", count)
        self.check_shape("logits", [self.rows, columns], "with {row_starts.name}")
        self.check_shape("row_starts", [max(self.row_starts.numel(), 1)], "one more than the requests")
        self.check_shape("draft_tokens", [self.rows], "a token for each row of {logits.name} {logits.shape}")
        self.check_dtype("row_starts", *INTEGERS)
        return Extent("request", "row_starts", len(self.row_starts) - 1)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.squeeze().stride()
