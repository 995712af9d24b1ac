"""Checks of the vocabulary's operators, in plain torch and float64, sharing nothing with the kernels or the torch form.

Each takes the operator's inputs, its results and its own keyword arguments, and raises AssertionError at a difference.
"""

from typing import Any

import torch
from torch import Tensor

from aiter_lite.harness.compare import require
from aiter_lite.ops.sampling import reference_distribution
from aiter_lite.ops.sampling.reference_distribution import Distribution, bits_of, exponents_of, is_logprob, ranked
from aiter_lite.ops.sampling.reference_rows import INF, LARGEST, Rows, as_rows, clamped, philox, uniforms
from aiter_lite.ops.sampling.reference_verify import check_verify

__all__ = [
    "Distribution",
    "check_mask",
    "check_probs",
    "check_sample",
    "check_token_logprobs",
    "check_topk",
    "check_verify",
    "edited",
    "philox",
    "ranked",
    "uniforms",
]


def edited(logits: Tensor, **options: Any) -> Tensor:
    """A float32 copy with the edits of these options, and -inf throughout where a slot is out of range."""
    return Rows(logits, options).edited().reshape(logits.shape)


def check_topk(x: Tensor, values: Tensor, indices: Tensor, *, largest: bool = True) -> None:
    """The indices must match exactly, and the values have x's own bits."""
    expected = _best(x if largest else -x, indices.shape[-1]).reshape(indices.shape)
    require(indices == expected, "indices differ", indices, expected)
    expected_values = bits_of(x).gather(-1, expected)
    require(bits_of(values) == expected_values, "values differ", bits_of(values), expected_values)


def check_sample(
    logits: Tensor, tokens: Tensor, logprobs: Tensor | None, *, raw_logprobs: bool = False, **options: Any
) -> None:
    """A seeded row must have the very token of its random number, up to rounding, and any other a possible one."""
    rows = Rows(logits, options)
    distribution = Distribution(rows.edited(), **rows.filters())
    distribution.check_sample(tokens, logprobs, uniforms=rows.uniforms(), raw_logprobs=raw_logprobs, untouched=logits)


def check_probs(logits: Tensor, probs: Tensor, **options: Any) -> None:
    rows = Rows(logits, options)
    Distribution(rows.edited(), **rows.filters()).check_probs(probs)


def check_mask(logits: Tensor, masked: Tensor, **options: Any) -> None:
    rows = Rows(logits, options)
    Distribution(rows.with_slots(), **rows.filters()).check_mask(masked)


def check_token_logprobs(
    logits: Tensor, tokens: Tensor, ids: Tensor, logprobs: Tensor, ranks: Tensor, temperature: float | Tensor = 1.0
) -> None:
    x, ids, logprobs = as_rows(logits).float().nan_to_num(-INF, INF, -INF), as_rows(ids), as_rows(logprobs)
    tokens, ranks, n = tokens.reshape(-1, 1).long().expand(len(x), 1), ranks.reshape(-1, 1), ids.shape[1] - 1
    expected = torch.cat([tokens, _best(logits, n)], 1) if n else tokens
    require(ids == expected, "ids differ", ids, expected)

    columns = ids.clamp(0, x.shape[1] - 1)
    expected = (x >= x.gather(1, columns[:, :1])).sum(1, keepdim=True).where(columns[:, :1] == tokens, 0)
    require(ranks == expected, "ranks differ", ranks, expected)

    exponents = exponents_of(x, clamped(temperature, 1, 0, LARGEST, x.device))
    own, total = exponents.gather(1, columns).where(columns == ids, -INF), exponents.exp().sum(1, keepdim=True)
    require(is_logprob(logprobs, own, total, total), "logprobs differ", logprobs, own - total.log())


def _best(x: Tensor, count: int) -> Tensor:
    return reference_distribution.ranked(x)[1][:, :count]  # through its module, where tests put a cache
