"""Sampling under aiter's names and argument order, so that `import aiter_lite as aiter` works."""

import math

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import LARGEST_FLOAT32, LARGEST_INT64
from aiter_lite.core.fields import Names
from aiter_lite.ops.sampling.call import by_row_number
from aiter_lite.ops.sampling.declaration import MASK_LOGITS, SAMPLE
from aiter_lite.ops.sampling.options import ORDERS, Options, count_columns, random_options, real_option

LEAST_TEMPERATURE = 1e-5  # aiter's kernels raise a lower one to this
LARGEST_EPS = 1e-5  # as a share of the noise's mean. Beyond it, eps is no mere guard against dividing by 0
BEST_MASS = 2.0**38  # so that the sum of 2^24 tokens fits an int64

_NAMES = {"logits": "input", "ids": "out"}
_RANDOM_NAMES = _NAMES | {"temperature": "temperatures"}
_PROBS_NAMES = {"logits": "probs", "top_k": "maybe_top_k_arr", "top_p": "maybe_top_p_arr"}
_GREEDY = Options(temperature=0.0)


def greedy_sample(out: Tensor, input: Tensor) -> None:
    """Writes the index of each row's first largest logit to `out`, which is int32 or int64."""
    if not isinstance(input, Tensor) and cupy_arrays.is_array(input):
        return cupy_arrays.call(greedy_sample, input, locals())
    count_columns("input", input)
    SAMPLE.run(_NAMES, (input.dtype, False), input, None, arguments.tensor("out", out), *_GREEDY)


def random_sample(
    out: Tensor,
    input: Tensor,
    temperatures: Tensor,
    lambd: float = 1.0,
    generator: torch.Generator | None = None,
    eps: float = 1e-10,
) -> None:
    """Writes a draw from each row's softmax(input / temperature) to `out`. A temperature acts as at least 1e-5.

    `lambd` is the rate of aiter's exponential noise, and `eps` keeps that above 0. Any positive rate gives the same
    distribution, which is drawn from exactly. So an `eps` that would distort it, above 1e-5 / `lambd`, is refused.
    """
    if not isinstance(input, Tensor) and cupy_arrays.is_array(input):
        return cupy_arrays.call(random_sample, input, locals(), has_scratch=True)
    _check_noise(lambd, eps)
    _draw(_RANDOM_NAMES, out, input, _floored("temperatures", temperatures), generator)


def mixed_sample(
    out: Tensor,
    input: Tensor,
    temperature: Tensor,
    lambd: float = 1.0,
    generator: torch.Generator | None = None,
    eps: float = 1e-10,
) -> None:
    """`greedy_sample` for the rows whose temperature is 0, and `random_sample` for the rest."""
    if not isinstance(input, Tensor) and cupy_arrays.is_array(input):
        return cupy_arrays.call(mixed_sample, input, locals(), has_scratch=True)
    _check_noise(lambd, eps)
    _draw(_NAMES, out, input, _floored("temperature", temperature).masked_fill(temperature == 0, 0), generator)


def top_k_renorm_probs(probs: Tensor, maybe_top_k_arr: Tensor | None, top_k_val: int) -> Tensor:
    """Keeps each row's k largest probabilities and all that tie with them, and scales them to sum to 1, in float32.

    `probs` is [B, V]. k is the row's entry in `maybe_top_k_arr`, or else `top_k_val`. 0 or less keeps all.
    """
    if not isinstance(probs, Tensor) and cupy_arrays.is_array(probs):
        return cupy_arrays.call(top_k_renorm_probs, probs, locals(), has_scratch=True)
    probs = _checked_probs(probs)
    kept = probs.where(_is_among_best(probs, _top_k(maybe_top_k_arr, top_k_val)), 0).clamp_(0, LARGEST_FLOAT32)
    best = kept.amax(-1, keepdim=True)
    kept = _divided(kept, best.masked_fill(best == 0, 1))
    # The bits of a sum of floats would depend on the batch's size.
    total = (kept * BEST_MASS).long().sum(-1, keepdim=True).float() / BEST_MASS
    return _divided(kept, total.clamp(min=1))


def top_p_sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None,
    maybe_top_p_arr: Tensor | None,
    top_p_val: float,
    deterministic: bool = False,
) -> Tensor:
    """`top_k_top_p_sampling_from_probs` with no top-k."""
    return top_k_top_p_sampling_from_probs(probs, indices, None, 0, maybe_top_p_arr, top_p_val, deterministic)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None,
    maybe_top_k_arr: Tensor | None,
    top_k_val: int,
    maybe_top_p_arr: Tensor | None,
    top_p_val: float,
    deterministic: bool = False,
) -> Tensor:
    """Draws an int32 token for each row of `probs`, [B, V], or for each row that `indices` names.

    A token can be drawn if the likelier ones are fewer than k, and hold less than p of the whole row's mass. So ties
    stay together. k and p are the arrays' entries for that row of `probs`, or else the numbers. The draw depends only
    on the state of torch's default generator, whatever `deterministic` is.
    """
    if not isinstance(probs, Tensor) and cupy_arrays.is_array(probs):
        return cupy_arrays.call(top_k_top_p_sampling_from_probs, probs, locals(), has_scratch=True)
    probs = _checked_probs(probs)
    top_k, top_p = _top_k(maybe_top_k_arr, top_k_val), _top_p(maybe_top_p_arr, top_p_val)
    arguments.flag("deterministic", deterministic)
    if indices is not None:
        _check_indices(indices, probs)
    # The logarithms say how many tokens stay, but not which: distinct probabilities may share one.
    logits = probs.log()
    if isinstance(top_p, Tensor) or top_p < 1:
        top_k = (_masked(logits, Options(top_k=top_k, top_p=top_p, order=ORDERS["sglang"])) > -math.inf).sum(-1)
    logits = logits.where(_is_among_best(probs, top_k), -math.inf)
    if indices is not None:
        rows = indices.clamp(0, probs.shape[0] - 1)
        logits = logits[rows].masked_fill_((rows != indices).unsqueeze(-1), -math.inf)
    tokens = torch.empty(logits.shape[0], dtype=torch.int32, device=logits.device)
    _draw(_PROBS_NAMES, tokens, logits, 1.0, None)
    return tokens


def _draw(names: Names, out: Tensor, logits: Tensor, temperature: float | Tensor, generator: object) -> None:
    count_columns(names["logits"], logits)
    arguments.tensor("out", out)
    seed, _, entropy = random_options(None, 0, generator, logits, temperature, names["logits"])
    options = Options(temperature=temperature, seed=seed, entropy=entropy)
    SAMPLE.run(names, (logits.dtype, False), logits, None, out, *by_row_number(options, logits))


def _floored(name: str, temperature: Tensor) -> Tensor:
    if not arguments.tensor(name, temperature).is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {temperature.dtype}")
    temperature = temperature.detach().float()
    return temperature.where(temperature > LEAST_TEMPERATURE, LEAST_TEMPERATURE)


def _check_noise(lambd: float, eps: float) -> None:
    if (rate := arguments.finite("lambd", lambd)) <= 0:
        raise ValueError(f"lambd must be above 0, got {lambd}")
    if not 0 <= arguments.finite("eps", eps) <= LARGEST_EPS / rate:
        raise ValueError(f"eps must be from 0 to {LARGEST_EPS} / lambd, since the draw is exact, got {eps}")


def _checked_probs(probs: Tensor) -> Tensor:
    count_columns("probs", probs)
    if probs.dim() != 2:
        raise ValueError(f"probs must have shape [B, V], got {list(probs.shape)}")
    return probs.detach().float()


def _check_indices(indices: Tensor, probs: Tensor) -> None:
    arguments.same_device({}, {"probs": probs, "indices": indices})
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must have dtype torch.int32 or torch.int64, got {indices.dtype}")
    if indices.dim() != 1:
        raise ValueError(f"indices must have one dimension, got shape {list(indices.shape)}")
    if probs.shape[0] == 0 and indices.shape[0] > 0:
        raise ValueError(f"indices must be empty, since probs has no rows, got shape {list(indices.shape)}")


def _top_k(array: Tensor | None, number: int) -> int | Tensor:
    if array is not None:
        return arguments.tensor("maybe_top_k_arr", array)
    return arguments.integer("top_k_val", number, -LARGEST_INT64, LARGEST_INT64)


def _top_p(array: Tensor | None, number: float) -> float | Tensor:
    if array is not None:
        return arguments.tensor("maybe_top_p_arr", array)
    return real_option("top_p_val", arguments.finite("top_p_val", number))


def _divided(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Rounded correctly. Inductor's GPU kernels only approximate a quotient of float32s."""
    if dividend.is_cuda and torch.compiler.is_compiling():
        return (dividend.double() / divisor).float()
    return dividend.div_(divisor)


def _masked(values: Tensor, options: Options) -> Tensor:
    masked = torch.empty(*values.shape, dtype=values.dtype, device=values.device)
    MASK_LOGITS.run(_PROBS_NAMES, (values.dtype,), values, masked, None, *options)
    return masked


def _is_among_best(probs: Tensor, top_k: int | Tensor) -> Tensor:
    """Whether each is at least its row's k-th largest. With top-k alone, the kernel only ranks what it is given."""
    best = _masked(probs, Options(top_k=top_k))
    return probs >= best.nan_to_num_(posinf=math.inf, neginf=math.inf).amin(-1, keepdim=True)
