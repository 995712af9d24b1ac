"""`sample`, and the functions that share its filters: `sampling_probs`, `mask_logits` and `top_k_sampling`."""

import math
import numbers

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import LARGEST_INT64
from aiter_lite.ops.sampling.call import SAMPLE_NAMES, by_row_number, sample_outputs
from aiter_lite.ops.sampling.declaration import MASK_LOGITS, SAMPLE, SAMPLING_PROBS
from aiter_lite.ops.sampling.edits import EDIT_NAMES, LogitBias, Penalties, checked_edits
from aiter_lite.ops.sampling.options import Options, Report, count_columns, filter_options, random_options

_ROW_NAMES = {"values": "out"} | EDIT_NAMES
# Made once, since each would cost a few percent of a call.
_LOGPROB, _RAW_LOGPROB, _NO_DRAW = Report.LOGPROB.value, Report.RAW_LOGPROB.value, Options()[6:]


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    raw_logprobs: bool = False,
    out: tuple[Tensor, Tensor | None] | None = None,
    order: str = "transformers",
    slots: Tensor | None = None,
    bitmask: Tensor | None = None,
    bitmask_rows: Tensor | None = None,
    logit_bias: LogitBias | None = None,
    penalties: Penalties | None = None,
) -> tuple[Tensor, Tensor]:
    """Edits and filters each row, draws a token, and returns the int64 tokens and their float32 logprobs, both [...].

    Each numeric option is a number, or a tensor with one for each row. The best token always stays. A row with nothing
    above -inf gives token 0 and logprob -inf. The logits are never written.

    Args:
        logits: [..., V] in float32, float16 or bfloat16, with any strides.
        temperature: divides the edited logits. 0 takes the first largest.
        top_k: keeps exactly so many tokens. None, 0 or less keeps all.
        top_p: keeps the fewest best tokens whose probabilities reach it.
        min_p: keeps the tokens that are at least this many times as likely as the best.
        seed: with `offset`, fixes the draw. Where it is None, -1 or negative in a tensor, `generator` does.
        offset: counts the draws made with one seed.
        generator: on the device of the logits. The default is torch's.
        raw_logprobs: give the logprob under the softmax of the untouched logits, not the distribution drawn from.
        out: a (tokens, logprobs) pair to write to and return. The tokens may be int32, and the logprobs None.
        order: whose order of edits and filters to follow: "transformers", "vllm" or "sglang".
        slots: each row's index into the option tensors, `seed`, `logit_bias` and `penalties`. A row whose slot is out
            of range gives token 0 and logprob -inf.
        bitmask: int32 [M, W]. Bit t % 32 of word t // 32 allows token t, and tokens from 32 W on are forbidden.
        bitmask_rows: each row's index into `bitmask`, or one out of range for no mask. Without it M counts the rows.
        logit_bias: a `LogitBias`.
        penalties: a `Penalties`.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(sample, logits, locals())
    count_columns("logits", logits)
    tokens, logprobs = sample_outputs(logits, out)
    report = _RAW_LOGPROB if raw_logprobs is not False and arguments.flag("raw_logprobs", raw_logprobs) else _LOGPROB
    filters = filter_options(temperature, top_k, top_p, min_p, order, slots)
    edits = checked_edits(bitmask, bitmask_rows, logit_bias, penalties) or ()
    given = (*filters, *random_options(seed, offset, generator, logits, filters[0]), report, *edits)
    SAMPLE.run(SAMPLE_NAMES, (logits.dtype, len(edits) > 0), logits, logprobs, tokens, *by_row_number(given, logits))
    return tokens, logprobs


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    out: Tensor | None = None,
    order: str = "transformers",
    slots: Tensor | None = None,
    bitmask: Tensor | None = None,
    bitmask_rows: Tensor | None = None,
    logit_bias: LogitBias | None = None,
    penalties: Penalties | None = None,
) -> Tensor:
    """The float32 probabilities [..., V] that `sample` draws from with these options. A row that has no token gets 0s.

    `out` may be the logits themselves, if they are float32.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(sampling_probs, logits, locals())
    count_columns("logits", logits)
    edits = checked_edits(bitmask, bitmask_rows, logit_bias, penalties) or ()
    given = by_row_number((*filter_options(temperature, top_k, top_p, min_p, order, slots), *_NO_DRAW, *edits), logits)
    if out is None:
        out = torch.empty(*logits.shape, dtype=torch.float32, device=logits.device)
    SAMPLING_PROBS.run(_ROW_NAMES, (logits.dtype, len(edits) > 0), logits, arguments.tensor("out", out), None, *given)
    return out


def mask_logits(
    logits: Tensor,
    *,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    out: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    order: str = "transformers",
    slots: Tensor | None = None,
) -> Tensor:
    """The logits of the tokens that `sample` keeps with these options, and -inf for the rest and for NaN.

    What stays is not scaled. `out` has the shape and dtype of the logits, and may be the logits themselves.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(mask_logits, logits, locals())
    count_columns("logits", logits)
    given = by_row_number(filter_options(temperature, top_k, top_p, min_p, order, slots), logits)
    if out is None:
        out = torch.empty(*logits.shape, dtype=logits.dtype, device=logits.device)
    MASK_LOGITS.run(_ROW_NAMES, (logits.dtype,), logits, arguments.tensor("out", out), None, *given)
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
    seed, _, entropy = random_options(None, 0, generator, logits, temperature=1.0)
    options = Options(top_k=k, seed=seed, entropy=entropy, report=Report.PROBABILITY.value)
    tokens, probabilities = sample_outputs(logits, None)
    SAMPLE.run(SAMPLE_NAMES, (logits.dtype, False), logits, probabilities, tokens, *options)
    return probabilities.unsqueeze(-1), tokens.unsqueeze(-1)
