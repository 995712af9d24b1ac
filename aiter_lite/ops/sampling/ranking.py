"""`topk` and `token_logprobs`."""

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import LARGEST_FLOAT32
from aiter_lite.ops.sampling.call import flattened
from aiter_lite.ops.sampling.declaration import TOKEN_LOGPROBS, TOPK
from aiter_lite.ops.sampling.options import count_columns, real_option

_TOPK_NAMES = {"logits": "x", "values": "out[0]", "ids": "out[1]"}
_LOGPROB_NAMES = {"ids": "out[0]", "values": "out[1]", "ranks": "out[2]"}


def topk(x: Tensor, k: int, *, largest: bool = True, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """The k largest (or smallest) values of each row of x, sorted, and their int64 indices, both [..., k].

    Ties go to the lower index, and NaN ranks last. `out` is a (values, indices) pair to write to and return.
    """
    if not isinstance(x, Tensor) and cupy_arrays.is_array(x):
        return cupy_arrays.call(topk, x, locals())
    k = arguments.integer("k", k, 1, count_columns("x", x), " (the last dimension of x)")
    negate = largest is not True and not arguments.flag("largest", largest)
    if out is None:
        shape, device = (*x.shape[:-1], k), x.device
        values = torch.empty(*shape, dtype=x.dtype, device=device)
        indices = torch.empty(*shape, dtype=torch.int64, device=device)
    else:
        values, indices = arguments.output_tensors(out, ("values", "indices"))
    TOPK.run(_TOPK_NAMES, (x.dtype,), x, values, indices, k, negate)
    return values, indices


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    n: int = 0,
    *,
    temperature: float | Tensor = 1.0,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The logprobs of each row's token and of its n best, under softmax(logits / temperature), and the token's rank.

    Returns int64 ids and float32 logprobs, both [..., 1 + n], and int64 ranks, [...]. The ids are the row's token, then
    the n best in order, which may repeat it. A rank counts the logits that are at least the token's. A token out of
    range gets -inf and rank 0.

    Args:
        logits: [..., V] in float32, float16 or bfloat16, with any strides.
        tokens: [...], int32 or int64.
        n: from 0 to V.
        temperature: a number, or a tensor with one for each row. 0 counts as 1.
        out: an (ids, logprobs, ranks) tuple to write to and return.
    """
    if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
        return cupy_arrays.call(token_logprobs, logits, locals())
    n = arguments.integer("n", n, 0, count_columns("logits", logits), " (the last dimension of logits)")
    tokens, temperature = arguments.tensor("tokens", tokens), real_option("temperature", temperature, LARGEST_FLOAT32)
    leading, device = logits.shape[:-1], logits.device
    if len(leading) > 1:
        tokens, temperature = flattened(tokens, leading), flattened(temperature, leading)
    if out is None:
        ids = torch.empty(*leading, 1 + n, dtype=torch.int64, device=device)
        logprobs = torch.empty(*leading, 1 + n, dtype=torch.float32, device=device)
        ranks = torch.empty(leading, dtype=torch.int64, device=device)
    else:
        ids, logprobs, ranks = arguments.output_tensors(out, ("ids", "logprobs", "ranks"))
    TOKEN_LOGPROBS.run(_LOGPROB_NAMES, (logits.dtype,), logits, logprobs, ids, ranks, tokens, n, temperature)
    return ids, logprobs, ranks
