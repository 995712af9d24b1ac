"""Each row's options and random numbers in plain torch, as in kernels/sampling/params.h."""

import enum
import functools

import torch
from torch import Tensor

from aiter_lite.backends.portable import in_range
from aiter_lite.core.arguments import LARGEST_FLOAT32, LARGEST_INT64, SMALLEST_NORMAL
from aiter_lite.ops.sampling.args import SampleArgs
from aiter_lite.ops.sampling.philox import philox

SIGN_BIT = -(2**63)
# What NaN means, and the range.
REALS = {
    "temperature": (1.0, 0.0, LARGEST_FLOAT32),
    "top_p": (1.0, 0.0, 1.0),
    "min_p": (0.0, 0.0, 1.0),
    "repetition": (1.0, SMALLEST_NORMAL, LARGEST_FLOAT32),
    "frequency": (0.0, -LARGEST_FLOAT32, LARGEST_FLOAT32),
    "presence": (0.0, -LARGEST_FLOAT32, LARGEST_FLOAT32),
}
BY_SLOT = ("temperature", "top_k", "top_p", "min_p", "seed", "bias_lengths", "bias_starts")
PENALTIES = ("counts", "prompt_mask", "repetition", "frequency", "presence")


class Purpose(enum.IntEnum):
    """What a row's random number is for."""

    SAMPLE = 0
    ACCEPTANCE = 1
    AFTER_DRAFTS = 2


class Rows:
    """The rows that a call draws from. Each tensor here is [rows, 1].

    Args:
        row: its number among the call's logits, or -1 if there is no such row.
        request: its number in the call. Only for verify do the two differ.
        drafts: how many it follows.
        has_own_offsets: whether `offset` is by row, and so has counted the drafts.
    """

    def __init__(
        self, args: SampleArgs, row: Tensor, request: Tensor, drafts: Tensor, has_own_offsets: bool = False
    ) -> None:
        self.args, self.row, self.request, self.drafts = args, row, request, drafts
        self.has_own_offsets = has_own_offsets

    @classmethod
    def of(cls, args: SampleArgs) -> "Rows":
        row = row_numbers(args.rows, args.logits)
        return cls(args, row, row, torch.zeros_like(row))

    @functools.cached_property
    def slot(self) -> Tensor:
        """-1 where it is out of range."""
        if self.args.slots is None:
            return self.request
        return in_range(integers(self.args.slots, self.request), count_slots(self.args))

    @functools.cached_property
    def penalty_row(self) -> Tensor:
        if self.args.penalty_rows is None:
            return self.slot
        return in_range(integers(self.args.penalty_rows, self.request), _shared_length(self.args, PENALTIES))

    def real(self, role: str) -> Tensor:
        return reals(role, getattr(self.args, role), self.penalty_row if role in PENALTIES else self.slot)

    def random_fraction(self, purpose: Purpose) -> Tensor:
        """In units of 2^-62. Rows that share a seed differ by their request's number."""
        args = self.args
        seed = integers(args.seed, self.slot)
        stream = torch.zeros_like(self.request) if isinstance(args.seed, Tensor) and args.seed.dim() else self.request
        if args.entropy is not None:
            stream = stream.where(seed >= 0, self.request + (self.drafts << 48))
            seed = seed.where(seed >= 0, args.entropy)
        offset = integers(args.offset, self.row if self.has_own_offsets else self.request).clamp(min=0)
        if not self.has_own_offsets:
            offset = ((offset ^ SIGN_BIT) + self.drafts) ^ SIGN_BIT  # the sum may pass 2^63
        return philox(seed, offset, stream + (purpose << 60))


def count_slots(args: SampleArgs) -> int:
    bias = ("bias_ids",) if args.bias_starts is None else ()
    return _shared_length(args, BY_SLOT + bias + (PENALTIES if args.penalty_rows is None else ()))


def _shared_length(args: SampleArgs, roles: tuple[str, ...]) -> int:
    lengths = [len(tensor) for role, tensor in args.tensors.items() if role in roles and tensor.dim()]
    return min(lengths, default=LARGEST_INT64)


def row_numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)[:, None]


def rows_of(table: Tensor, entries: Tensor) -> Tensor:
    """A row for each entry. It means nothing where the entry is out of range."""
    if not len(table):
        return table.new_zeros((entries.numel(), *table.shape[1:]))
    return table.index_select(0, entries.flatten().clamp(0, len(table) - 1))


def integers(option: int | Tensor, entries: Tensor) -> Tensor:
    """Each entry's value in int64, which keeps all the bits of a uint64."""
    if not isinstance(option, Tensor):
        return torch.full_like(entries, option)
    return _values((option.view(torch.int64) if option.dtype == torch.uint64 else option).long(), entries)


def reals(role: str, option: float | Tensor, entries: Tensor) -> Tensor:
    """Each entry's value in float32, brought into range."""
    if not isinstance(option, Tensor):
        return torch.full_like(entries, option, dtype=torch.float32)
    default, least, most = REALS[role]
    return _values(option.float().nan_to_num(default).clamp(least, most), entries)


def _values(option: Tensor, entries: Tensor) -> Tensor:
    return rows_of(option.flatten(), entries).view(entries.shape)
