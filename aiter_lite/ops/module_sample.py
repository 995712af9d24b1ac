"""The one path from every vocabulary operator into module_sample: a dict lookup, then a native call."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from aiter_lite.dispatch import Sampling
from aiter_lite.native import LARGEST_FLOAT32
from aiter_lite.native import Options as Options
from aiter_lite.ops import arguments, loading, tracers, tracing, writes

MOST_COLUMNS = 2**24
LARGEST_INT64 = 2**63 - 1

_loaded: dict[tuple[object, ...], Callable[..., None]] = {}


def run(
    names: Mapping[str, str],
    operator: str,
    logits: Tensor,
    values: Tensor,
    ids: Tensor | None,
    options: Options,
    variant: int = 0,
) -> None:
    """Writes the operator's results. `names` holds the caller's name for each argument that has another.

    `variant` is whether topk ranks the smallest first, or sample's Report. The caller has checked the numbers, the
    logits (by `count_columns`) and that the rest are tensors, which the module checks.
    """
    if tracers.is_traced(logits):
        return _trace(names, operator, logits, values, ids, options, variant)
    key = (operator, logits.device, logits.dtype)
    module = _loaded.get(key)
    if module is None:
        sampling = Sampling(operator, logits.dtype)
        module = _loaded[key] = loading.load(sampling, logits.device, names.get("logits", "logits"))
    try:
        module(logits, values, ids, *options, variant)
    except Exception as error:
        failure = error
    else:
        return writes.announce((values,), logits) if ids is None else writes.announce((values, ids))
    tensors = _by_role(logits, values, ids, options)
    names = {role: names.get(role, role) for role in tensors}
    arguments.same_device(names, tensors)  # a meta tensor fails before it reaches the module's own checks
    raise arguments.reword(failure, names, tensors)


def count_columns(name: str, logits: object) -> int:
    shape = arguments.float_tensor(name, logits).shape
    if not shape or not 1 <= shape[-1] <= MOST_COLUMNS:
        raise ValueError(f"{name} must have a last dimension of 1 to {MOST_COLUMNS}, got shape {list(shape)}")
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


def _by_role(logits: Tensor, values: Tensor, ids: Tensor | None, options: Options) -> dict[str, Tensor]:
    passed = zip(_ROLES, (logits, values, ids, *options), strict=True)
    return {role: value for role, value in passed if isinstance(value, Tensor)}


def _trace(
    names: Mapping[str, str],
    operator: str,
    logits: Tensor,
    values: Tensor,
    ids: Tensor | None,
    options: Options,
    variant: int,
) -> None:
    """A schema has no type for "a number or a tensor", so each option gets a place for either."""
    tensors = tracing.operands(names, _by_role(logits, values, ids, options), _ROLES)
    scalars = [0 if isinstance(option, Tensor) else option for option in options]
    _op(tracing.pack(names), operator, variant, *tensors, *scalars)


def _replay(
    names: str, operator: str, variant: int, logits: Tensor, values: Tensor, ids: Tensor | None, *places: Any
) -> None:
    tensors, scalars = places[: len(Options._fields)], places[len(Options._fields) :]
    options = Options(*[scalar if tensor is None else tensor for tensor, scalar in zip(tensors, scalars, strict=True)])
    run(tracing.unpack(names), operator, logits, values, ids, options, variant)


_ROLES = ("logits", "values", "ids", *Options._fields)
_op = tracing.define(
    "select_tokens",
    "str names, str operator_name, int variant, Tensor logits, Tensor(a!) values, Tensor(b!)? ids, "
    "Tensor? temperatures, Tensor? top_ks, Tensor? top_ps, Tensor? min_ps, Tensor? seeds, Tensor? offsets, "
    "Tensor? drawn_entropy, float temperature, SymInt top_k, float top_p, float min_p, SymInt seed, SymInt offset, "
    "int entropy",
    _replay,
    masked=lambda names, operator, variant, logits, *_: logits if operator == "mask_logits" else None,
)
