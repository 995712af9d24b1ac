"""What the functions that call `sample`'s modules share: their outputs, and options by the row's number."""

from typing import Any

import torch
from torch import Tensor

from aiter_lite.core import arguments
from aiter_lite.ops.sampling.edits import EDIT_NAMES, Edits
from aiter_lite.ops.sampling.options import Options

SAMPLE_NAMES = {"ids": "out[0]", "values": "out[1]"} | EDIT_NAMES
_ROLES = Options._fields + Edits._fields
_MATRICES = ("bitmask", "bias_ids", "bias_values", "counts", "prompt_mask")


def sample_outputs(logits: Tensor, out: object) -> tuple[Tensor, Any]:
    """New tensors for the tokens and their logprobs, or the pair that the caller gave."""
    if out is None:
        shape, device = logits.shape, logits.device
        size: Any = shape[0] if len(shape) == 2 else shape[:-1]  # torch parses a number more quickly
        tokens = torch.empty(size, dtype=torch.int64, device=device)
        return tokens, torch.empty(size, dtype=torch.float32, device=device)
    tokens, logprobs = arguments.parts("out", out, ("tokens", "logprobs"))
    return arguments.tensor("out[0]", tokens), None if logprobs is None else arguments.tensor("out[1]", logprobs)


def by_row_number(given: tuple[Any, ...], logits: Tensor) -> tuple[Any, ...]:
    """Options and Edits, with the logits' leading dimensions flattened in each tensor that has them."""
    if logits.dim() <= 2:
        return given
    leading = logits.shape[:-1]
    return tuple([flattened(value, leading, int(_ROLES[place] in _MATRICES)) for place, value in enumerate(given)])


def flattened(value: Any, leading: tuple[int, ...], own_dims: int = 0) -> Any:
    """Modules index an option by the row's number. So if it has these leading dimensions, they become one."""
    if not isinstance(value, Tensor) or value.shape[: len(leading)] != leading:
        return value
    rest = value.shape[len(leading) :]
    return value.flatten(0, len(leading) - 1) if len(rest) == own_dims or rest == (1,) else value
