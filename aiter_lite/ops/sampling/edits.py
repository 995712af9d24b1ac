"""What a sampler may change in a row before it filters it: a grammar's mask, a bias and penalties."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import LARGEST_FLOAT32, SMALLEST_NORMAL
from aiter_lite.ops.sampling.options import MAX_COLUMNS, real_option

MAX_BIASES = 1024  # of a row


class LogitBias(NamedTuple):
    """Adds `values` to the logits of `token_ids`. A value of -inf forbids its token.

    A row has up to 1024 entries. Ids out of range are skipped, and a repeated id takes its last value.

    Args:
        token_ids: [S, N] integers, or [N] with `starts`.
        values: float32, of the same shape.
        lengths: [S], how many entries count. The default is all, or with `starts` those before the next start.
        starts: [S], where each one's entries begin in the flat tensors.
    """

    token_ids: Tensor
    values: Tensor
    lengths: Tensor | None = None
    starts: Tensor | None = None


class Penalties(NamedTuple):
    """Penalises the tokens that a request has seen. Each strength is a number, or an [S] tensor.

    Args:
        counts: int32 [S, V], how often each token was generated.
        prompt_mask: the prompt's tokens, as from `pack_tokens`.
        repetition: divides the positive logits of the tokens in either, and multiplies their other ones.
        frequency: is subtracted for each time that a token was generated.
        presence: is subtracted if it was generated at all.
        rows: [B], indexes these five in place of `slots`. One out of range means no penalty.
    """

    counts: Tensor | None = None
    prompt_mask: Tensor | None = None
    repetition: float | Tensor = 1.0
    frequency: float | Tensor = 0.0
    presence: float | Tensor = 0.0
    rows: Tensor | None = None


class Edits(NamedTuple):
    """The checked edits of a call, as they follow its Options."""

    bitmask: Tensor | None = None
    bitmask_rows: Tensor | None = None
    bias_ids: Tensor | None = None
    bias_values: Tensor | None = None
    bias_lengths: Tensor | None = None
    bias_starts: Tensor | None = None
    counts: Tensor | None = None
    prompt_mask: Tensor | None = None
    repetition: float | Tensor = 1.0
    frequency: float | Tensor = 0.0
    presence: float | Tensor = 0.0
    penalty_rows: Tensor | None = None


EDIT_NAMES = dict(
    zip(
        Edits._fields[2:],
        [f"logit_bias.{name}" for name in LogitBias._fields] + [f"penalties.{name}" for name in Penalties._fields],
        strict=True,
    )
)


def pack_tokens(token_ids: Tensor, vocab_size: int) -> Tensor:
    """For ids [..., N], the int32 mask [..., ceil(vocab_size / 32)] in which bit t % 32 of word t // 32 marks token t.

    Ids out of range are skipped, so rows may be padded with -1.
    """
    if not isinstance(token_ids, Tensor) and cupy_arrays.is_array(token_ids):
        return cupy_arrays.call(pack_tokens, token_ids, locals())
    arguments.columns("token_ids", arguments.id_tensor("token_ids", token_ids))
    vocab_size = arguments.integer("vocab_size", vocab_size, 1, MAX_COLUMNS)
    ids = (token_ids.view(torch.int32) if token_ids.dtype == torch.uint32 else token_ids).long()
    ids = ids.masked_fill(ids >= vocab_size, -1).clamp(min=-1).sort().values
    # Once each id counts once, adding the bits sets them.
    is_new = ids != torch.constant_pad_nd(ids, (1, 0), -1)[..., :-1]
    bits = is_new.int() << (ids & 31).int()
    if vocab_size <= 32:  # on a GPU, Inductor 2.11 adds stray lanes to a scatter into one element
        return bits.sum(-1, keepdim=True, dtype=torch.int32)
    mask = bits.new_zeros((*ids.shape[:-1], (vocab_size + 31) // 32))
    return mask.scatter_add_(-1, ids.clamp(min=0) >> 5, bits)


def checked_edits(bitmask: Any, bitmask_rows: Any, logit_bias: Any, penalties: Any) -> Edits | None:
    """None if there are none. The module checks the tensors' dtypes and shapes."""
    if bitmask is None and bitmask_rows is not None:
        raise ValueError("bitmask must be given with bitmask_rows, got None")
    if bitmask is None and logit_bias is None and penalties is None:
        return None
    masks = _optional("bitmask", bitmask), _optional("bitmask_rows", bitmask_rows)
    return Edits(*masks, *_checked_bias(logit_bias), *_checked_penalties(penalties))


def _checked_bias(bias: Any) -> tuple[Any, ...]:
    if bias is None:
        return None, None, None, None
    if not isinstance(bias, LogitBias):
        raise TypeError(f"logit_bias must be a LogitBias, got {type(bias).__name__}")
    return (
        arguments.tensor("logit_bias.token_ids", bias.token_ids),
        arguments.tensor("logit_bias.values", bias.values),
        _optional("logit_bias.lengths", bias.lengths),
        _optional("logit_bias.starts", bias.starts),
    )


def _checked_penalties(penalties: Any) -> tuple[Any, ...]:
    if penalties is None:
        return ()
    if not isinstance(penalties, Penalties):
        raise TypeError(f"penalties must be a Penalties, got {type(penalties).__name__}")
    repetition = real_option("penalties.repetition", penalties.repetition, LARGEST_FLOAT32, -LARGEST_FLOAT32)
    if not isinstance(repetition, Tensor) and repetition < SMALLEST_NORMAL:
        raise ValueError(f"penalties.repetition must be above 0 in float32, got {penalties.repetition}")
    return (
        _optional("penalties.counts", penalties.counts),
        _optional("penalties.prompt_mask", penalties.prompt_mask),
        repetition,
        real_option("penalties.frequency", penalties.frequency, LARGEST_FLOAT32, -LARGEST_FLOAT32),
        real_option("penalties.presence", penalties.presence, LARGEST_FLOAT32, -LARGEST_FLOAT32),
        _optional("penalties.rows", penalties.rows),
    )


def _optional(name: str, value: object) -> Tensor | None:
    return None if value is None else arguments.tensor(name, value)
