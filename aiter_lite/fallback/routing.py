"""module_topk and module_gate in torch: the arguments of kernels/routing/call.h, and the maths of scores.h."""

import math

import torch
from torch import Tensor

from aiter_lite.dispatch import Routing
from aiter_lite.fallback.checks import Call
from aiter_lite.fallback.steps import BELOW_ANY_KEY, flat, keys_of, look_up, without_nan, write
from aiter_lite.native import INDEX_DTYPES, LARGEST_FLOAT32

SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def route(
    shape: Routing,
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    sources: Tensor | None,
    padding: Tensor | None,
    bias: Tensor | None,
    scale: float,
    zero_padded_weights: bool,
    num_valid: Tensor | None = None,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
    cap: float = 0.0,
    shared_weight: float = 0.0,
) -> None:
    call = Call(
        logits=logits,
        weights=weights,
        ids=ids,
        sources=sources,
        padding=padding,
        bias=bias,
        num_valid=num_valid,
        hash_table=hash_table,
        token_ids=token_ids,
    )
    _check(call, shape)
    rows, experts, device = call.rows, shape.num_experts, logits.device
    if not rows:
        return

    x = flat(logits, rows, -1).float().contiguous()
    if shape.capped:
        x = _soft_cap(x, cap)
    scores, merits = _scores_and_merits(shape, x[:, :experts], bias)
    if hash_table is None or token_ids is None:
        picks = _best(shape, merits)
    else:
        picks = look_up(hash_table, flat(token_ids, rows), experts)
    picked = _weights(shape, scores.gather(1, picks.clamp(min=0)).masked_fill(picks < 0, 0.0), scale)

    if shared := shape.num_shared:
        own = x.new_full((rows, shared), shared_weight) if shape.dialect == "sglang" else _sigmoid(x[:, experts:])
        picked = torch.cat([picked, own], 1)
        if shape.shared_ids:
            picks = torch.cat([picks, torch.arange(experts, experts + shared, device=device).expand(rows, -1)], 1)

    tokens = torch.arange(rows, device=device)[:, None]
    padded = torch.zeros_like(tokens, dtype=torch.bool) if padding is None else flat(padding, rows, 1)
    if num_valid is not None:
        padded = padded | (tokens >= flat(num_valid, 1))
    write(
        (weights, picked.masked_fill(padded, 0.0) if zero_padded_weights else picked),
        (ids, picks.masked_fill(padded, -1)),
        (sources, torch.arange(shape.k, device=device) * rows + tokens),
    )


def _scores_and_merits(shape: Routing, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """An expert's merit is what it is ranked by."""
    if bias is not None and shape.bias_on_logits:
        x, bias = x + bias.float(), None
    scores = _SCORES[shape.score](x)
    return scores, without_nan(x if bias is None else x.where(x.isnan(), scores + bias.float()))


def _best(shape: Routing, merits: Tensor) -> Tensor:
    keys = keys_of(merits)
    if shape.num_groups > 1:
        merits, keys = (each.unflatten(1, (shape.num_groups, -1)) for each in (merits, keys))
        group_keys = keys_of(_sum(merits.gather(2, keys.topk(2 if shape.groups_by_pair else 1).indices)).squeeze(2))
        dropped = group_keys < group_keys.topk(shape.topk_groups).values[:, -1:]
        keys = keys.masked_fill(dropped[:, :, None], BELOW_ANY_KEY).flatten(1)
    return keys.topk(shape.k).indices


def _weights(shape: Routing, scores: Tensor, scale: float) -> Tensor:
    if shape.score != "identity":
        return ((_normalized(scores) if shape.renormalize else scores) * scale).clamp(-LARGEST_FLOAT32, LARGEST_FLOAT32)
    if shape.renormalize:
        total = _sum(scores)
        scores = scores / total.where(total > 0, 1.0)
    return scores * scale


def _sum(terms: Tensor) -> Tensor:
    """Of the last dimension, in a fixed tree. The order of torch's sum may change with the batch size."""
    while (count := terms.shape[-1]) > 1:
        if count % 2:
            terms = torch.constant_pad_nd(terms, (0, 1))
        half = terms.shape[-1] // 2  # `chunk` fails on torch's lazy device
        terms = terms[..., :half] + terms[..., half:]
    return terms


def _normalized(scores: Tensor) -> Tensor:
    total = _sum(scores)
    return (scores / total).masked_fill(total < SMALLEST_NORMAL, 0.0)


def _softmax(x: Tensor) -> Tensor:
    x = without_nan(x).clamp(max=LARGEST_FLOAT32)
    return _normalized((x - x.amax(1, keepdim=True).clamp(min=-LARGEST_FLOAT32)).exp())


def _sigmoid(x: Tensor) -> Tensor:
    """torch's own may round a value differently by its place in the tensor, which would break ties."""
    return 1 / (1 + (-without_nan(x)).exp())


def _sqrt_softplus(x: Tensor) -> Tensor:
    x = without_nan(x).clamp(max=LARGEST_FLOAT32)
    # Far below 0 the softplus is e^x, which underflows long before its root does.
    return torch.where(x < -20, (x / 2).exp(), (x.clamp(min=0) + (-x.abs()).exp().log1p()).sqrt())


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    ratio = x / cap  # may underflow, where the cap changes nothing
    return torch.where((x > -math.inf) & (ratio.abs() > 2**-12), cap * ratio.tanh(), x)


_SCORES = {"softmax": _softmax, "sigmoid": _sigmoid, "sqrtsoftplus": _sqrt_softplus, "identity": torch.detach}


def _check(call: Call, shape: Routing) -> None:
    given, k = call.tensors, shape.k
    call.check_dtype("weights", torch.float32)
    call.check_output_rows("weights", k + shape.num_shared)
    call.check_dtype("ids", *INDEX_DTYPES)
    call.check_output_rows("ids", k + shape.shared_ids)
    if "sources" in given:
        call.check_dtype("sources", torch.int32)
        call.check_output_rows("sources", k)
        call.require(call.rows * k <= 2**31, "sources", "have at most 2^31 elements, which int32 can number")
    if "padding" in given:
        call.check_dtype("padding", torch.bool)
        call.check_per_row("padding", "flag")
    if "bias" in given:
        rule = f"have shape [{shape.num_experts}], a value for each expert"
        call.require(given["bias"].shape == (shape.num_experts,), "bias", rule)
    if "num_valid" in given:
        call.check_dtype("num_valid", torch.int32, torch.int64)
        call.require(given["num_valid"].numel() == 1, "num_valid", "have one element")
    if "hash_table" in given:
        call.check_dtype("hash_table", *INDEX_DTYPES)
        rule = f"have shape [V, {k}], a row of k experts for each token"
        call.require(given["hash_table"].shape[1:] == (k,), "hash_table", rule)
        call.require(len(given["hash_table"]) <= 2**31, "hash_table", "have at most 2^31 rows")
        call.check_dtype("token_ids", *INDEX_DTYPES)
        call.check_per_row("token_ids", "token")
