"""The options of the vocabulary's operators, and their checks. Engines call these outside their graphs, so each check
starts with a quick test for the usual values."""

import enum
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from aiter_lite.core import arguments
from aiter_lite.core.arguments import LARGEST_FLOAT32, LARGEST_INT64

MAX_COLUMNS = 2**24
MAX_DRAFTS = 256
LARGEST_SEED = 2**64 - 1
ORDERS = {"transformers": 0, "vllm": 1, "sglang": 2}  # as in kernels/sampling/batch.h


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
    order: int = 0
    slots: Tensor | None = None
    seed: int | Tensor = 0  # a number from 2^63 on is less 2^64
    offset: int | Tensor = 0
    entropy: Tensor | None = None  # stands in for a negative seed. Without it, a seed counts with all 64 bits
    report: int = 0


def count_columns(name: str, logits: object) -> int:
    shape = arguments.float_tensor(name, logits).shape
    if not shape or not 1 <= shape[-1] <= MAX_COLUMNS:
        raise ValueError(f"{name} must have a last dimension of 1 to {MAX_COLUMNS}, got shape {list(shape)}")
    return shape[-1]


def real_option(name: str, value: Any, most: float = 1.0, least: float = 0.0) -> float | Tensor:
    if least <= value <= most if type(value) is float else _is_plain_tensor(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, numbers.Real):
        return _per_row(name, value, "a number")
    if not least <= (number := arguments.finite(name, value)) <= most:
        raise ValueError(f"{name} must be {'from 0 to 1' if most == 1 else 'at least 0'}, got {value}")
    return number


def integer_option(name: str, value: Any, least: int = -LARGEST_INT64 - 1, most: int = LARGEST_INT64) -> int | Tensor:
    if least <= value <= most if type(value) is int else _is_plain_tensor(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, numbers.Integral):
        return _per_row(name, value, "an integer")
    return arguments.integer(name, value, least, most)


def filter_options(temperature: Any, top_k: Any, top_p: Any, min_p: Any, order: Any, slots: Any) -> tuple[Any, ...]:
    """The first six of Options."""
    return (
        real_option("temperature", temperature, LARGEST_FLOAT32),
        0 if top_k is None else integer_option("top_k", top_k),
        1.0 if top_p is None else real_option("top_p", top_p),
        0.0 if min_p is None else real_option("min_p", min_p),
        ORDERS[order if type(order) is str and order in ORDERS else arguments.one_of("order", order, ORDERS)],
        slots if slots is None or _is_plain_tensor(slots) else arguments.tensor("slots", slots),
    )


def random_options(
    seed: Any, offset: Any, generator: Any, logits: Tensor, temperature: float | Tensor, name: str = "logits"
) -> tuple[int | Tensor, int | Tensor, Tensor | None]:
    """The seed, offset and entropy. That is drawn on the device, so that each replay of a CUDA graph gets its own."""
    seed = -1 if seed is None else integer_option("seed", seed, -1, LARGEST_SEED)
    offset = integer_option("offset", offset, 0)
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
        if generator.device.type != logits.device.type:
            raise ValueError(f"generator must be on the device of {name}, {logits.device}, got {generator.device}")
    if isinstance(seed, Tensor):
        is_seeded = seed.dtype is torch.uint64
    else:
        is_seeded, seed = seed >= 0, seed - 2**64 if seed > LARGEST_INT64 else seed
    if is_seeded or not (isinstance(temperature, Tensor) or temperature > 0):
        return seed, offset, None
    return seed, offset, torch.randint(LARGEST_INT64, (1,), generator=generator, device=logits.device)


def _is_plain_tensor(value: object) -> bool:
    """Of all that `arguments.tensor` refuses, a module would accept only a negated view."""
    return type(value) is Tensor and (is_dynamo_compiling() or not value.is_neg())


def _per_row(name: str, value: object, number: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be {number} or a tensor with one for each row, got {type(value).__name__}")
    return arguments.tensor(name, value)
