"""`topk`, `sample`, `mask_logits` and `top_k_sampling`."""

import math
import numbers

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import LARGEST_INT64
from aiter_lite.ops.sampling.declaration import MASK_LOGITS, SAMPLE, TOPK
from aiter_lite.ops.sampling.options import (
    Options,
    Report,
    count_columns,
    draw_options,
    entropy,
    integer_option,
    real_option,
)

_TOPK_NAMES = {"logits": "x"}
SAMPLE_NAMES = {"ids": "out[0]", "values": "out[1]"}
_MASK_NAMES = {"values": "out"}
# Made once, since each would cost a few percent of a call.
_AFTER_TOP_K, _LOGPROB, _RAW_LOGPROB = Options()[2:], Report.LOGPROB.value, Report.RAW_LOGPROB.value


def topk(x: Tensor, k: int, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The k largest (or smallest) values of each row of x, sorted, and their int64 indices, both [..., k].

    Ties go to the lower index, and NaN ranks last.
    """
    if not isinstance(x, Tensor) and cupy_arrays.is_array(x):
        return cupy_arrays.call(topk, x, locals())
    k = arguments.integer("k", k, 1, count_columns("x", x), " (the last dimension of x)")
    negate = largest is not True and not arguments.flag("largest", largest)
    shape = (*x.shape[:-1], k)
    values = torch.empty(*shape, dtype=x.dtype, device=x.device)
    indices = torch.empty(*shape, dtype=torch.int64, device=x.device)
    TOPK.run(_TOPK_NAMES, (x.dtype,), x, values, indices, 1.0, k, *_AFTER_TOP_K, int(negate))
    return values, indices


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    raw_logprobs: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws a token from each row, and returns the int64 tokens and their float32 logprobs, both [...].

    Each numeric option is a number, or a tensor with one for each row. The filters apply in the order below, and
    the best token always stays. A row with nothing above -inf gives token 0 and logprob -inf.

    Args:
        logits: [..., V] in float32, float16 or bfloat16, with any strides.
        temperature: divides the logits. 0 takes the first largest.
        top_k: keeps exactly so many tokens. 0 or less keeps all.
        top_p: keeps the fewest best tokens whose probabilities reach it.
        min_p: keeps the tokens that are at least this many times as likely as the best.
        seed: with `offset`, fixes the draw. Where it is None, -1 or negative in a tensor, `generator` does.
        offset: counts the draws made with one seed.
        generator: on the device of the logits. The default is torch's.
        raw_logprobs: give the logprob under softmax(logits), rather than under the distribution drawn from.
        out: a (tokens, logprobs) pair to write to and return.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(sample, logits, locals())
    count_columns("logits", logits)
    tokens, logprobs = sample_outputs(logits, out)
    raw = raw_logprobs is not False and arguments.flag("raw_logprobs", raw_logprobs)
    temperature, top_k, top_p, min_p, seed, offset = draw_options(temperature, top_k, top_p, min_p, seed, offset)
    options = (temperature, top_k, top_p, min_p, seed, offset, entropy(generator, logits.device, temperature, seed))
    SAMPLE.run(SAMPLE_NAMES, (logits.dtype,), logits, logprobs, tokens, *options, _RAW_LOGPROB if raw else _LOGPROB)
    return tokens, logprobs


def mask_logits(
    logits: Tensor,
    *,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """The logits of the tokens that `sample` keeps with these filters, and -inf for the rest and for NaN.

    `out` has the shape and dtype of the logits, and may be the logits themselves.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(mask_logits, logits, locals())
    count_columns("logits", logits)
    filters = integer_option("top_k", top_k), real_option("top_p", top_p), real_option("min_p", min_p)
    if out is None:
        out = torch.empty(*logits.shape, dtype=logits.dtype, device=logits.device)
    MASK_LOGITS.run(_MASK_NAMES, (logits.dtype,), logits, arguments.tensor("out", out), None, 1.0, *filters, 0, 0, 0, 0)
    return out


def top_k_sampling(
    logits: Tensor,
    top_k: int = 50,
    filter_value: float = -math.inf,
    min_tokens_to_keep: int = 1,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """mojo_opset's operator: one draw from the softmax of each row's max(top_k, min_tokens_to_keep) best logits.

    Returns the drawn token's float32 probability under that softmax, and the int64 token, both [..., 1].
    `filter_value` changes no result.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(top_k_sampling, logits, locals())
    count_columns("logits", logits)
    least = arguments.integer("min_tokens_to_keep", min_tokens_to_keep, 0, LARGEST_INT64)
    k = max(arguments.integer("top_k", top_k, -LARGEST_INT64, LARGEST_INT64), least)
    if k < 1:
        raise ValueError(f"top_k or min_tokens_to_keep must be at least 1, got {top_k} and {min_tokens_to_keep}")
    if not isinstance(filter_value, numbers.Real):
        raise TypeError(f"filter_value must be a number, got {type(filter_value).__name__}")
    options = Options(top_k=k, seed=-1, entropy=entropy(generator, logits.device, temperature=1.0, seed=-1))
    tokens, probabilities = sample_outputs(logits, None)
    SAMPLE.run(SAMPLE_NAMES, (logits.dtype,), logits, probabilities, tokens, *options, Report.PROBABILITY.value)
    return probabilities.unsqueeze(-1), tokens.unsqueeze(-1)


def sample_outputs(logits: Tensor, out: object) -> tuple[Tensor, Tensor]:
    """New tensors for the tokens and their logprobs, or the pair that the caller gave."""
    if out is None:
        shape, device = logits.shape[:-1], logits.device
        tokens = torch.empty(shape, dtype=torch.int64, device=device)
        return tokens, torch.empty(shape, dtype=torch.float32, device=device)
    tokens, logprobs = arguments.parts("out", out, ("tokens", "logprobs"))
    return arguments.tensor("out[0]", tokens), arguments.tensor("out[1]", logprobs)
