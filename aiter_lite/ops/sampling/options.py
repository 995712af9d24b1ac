"""The options of the vocabulary's operators, and their checks."""

import enum
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aiter_lite.core import arguments
from aiter_lite.core.arguments import FLOAT_DTYPES, LARGEST_FLOAT32, LARGEST_INT64

MAX_COLUMNS = 2**24


class Report(enum.IntEnum):
    """What `sample` writes beside each token, as in kernels/sampling/batch.h."""

    LOGPROB = 0
    RAW_LOGPROB = 1
    PROBABILITY = 2


class Options(NamedTuple):
    """The checked options of a call, as they follow its outputs."""

    temperature: float | Tensor = 1.0
    top_k: int | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    seed: int | Tensor = 0
    offset: int | Tensor = 0
    entropy: int | Tensor = 0


# Of the options that a caller may give as a tensor.
OPTION_DTYPES = {
    name: (*FLOAT_DTYPES, torch.float64) if isinstance(default, float) else (torch.int32, torch.int64)
    for name, default in Options._field_defaults.items()
    if name != "entropy"
}


def count_columns(name: str, logits: object) -> int:
    shape = arguments.float_tensor(name, logits).shape
    if not shape or not 1 <= shape[-1] <= MAX_COLUMNS:
        raise ValueError(f"{name} must have a last dimension of 1 to {MAX_COLUMNS}, got shape {list(shape)}")
    return shape[-1]


def real_option(name: str, value: Any, most: float = 1.0) -> float | Tensor:
    if type(value) is float and 0.0 <= value <= most:  # every call comes by, and the checks below are slow
        return value
    if not isinstance(value, numbers.Real):
        return _per_row(name, value, "a number")
    if not 0 <= (number := arguments.finite(name, value)) <= most:
        raise ValueError(f"{name} must be {'from 0 to 1' if most == 1 else 'at least 0'}, got {value}")
    return number


def integer_option(name: str, value: Any, least: int = -LARGEST_INT64 - 1) -> int | Tensor:
    if type(value) is int and least <= value <= LARGEST_INT64:
        return value
    if not isinstance(value, numbers.Integral):
        return _per_row(name, value, "an integer")
    return arguments.integer(name, value, least, LARGEST_INT64)


def draw_options(
    temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any, offset: Any
) -> tuple[float | Tensor, int | Tensor, float | Tensor, float | Tensor, int | Tensor, int | Tensor]:
    """Those of `sample`, checked: all of Options but the entropy."""
    return (
        real_option("temperature", temperature, LARGEST_FLOAT32),
        integer_option("top_k", top_k),
        real_option("top_p", top_p),
        real_option("min_p", min_p),
        -1 if seed is None else integer_option("seed", seed, -1),
        integer_option("offset", offset, 0),
    )


def entropy(generator: object, device: torch.device, temperature: float | Tensor, seed: int | Tensor) -> int | Tensor:
    """63 bits if a row may need them, drawn on the device so that each replay of a CUDA graph gets new ones."""
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
        if generator.device.type != device.type:
            raise ValueError(f"generator must be on the device of logits, {device}, got {generator.device}")
    needed = (isinstance(temperature, Tensor) or temperature > 0) and (isinstance(seed, Tensor) or seed < 0)
    return torch.randint(LARGEST_INT64, (1,), generator=generator, device=device) if needed else 0


def _per_row(name: str, value: object, number: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be {number} or a tensor with one for each row, got {type(value).__name__}")
    return arguments.tensor(name, value)
