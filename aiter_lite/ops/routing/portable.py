"""`route` in plain torch, with the maths of kernels/routing/scores.h."""

import math

import torch
from torch import Tensor

from aiter_lite.backends.portable import BELOW_ANY_KEY, flat, keys_of, look_up, without_nan, write
from aiter_lite.core.arguments import LARGEST_FLOAT32, SMALLEST_NORMAL
from aiter_lite.ops.routing.declaration import RouteArgs, RouteKey
from aiter_lite.ops.routing.placement import Placement


def route(key: RouteKey, args: RouteArgs) -> None:
    rows, experts, device = args.rows, key.num_experts, args.logits.device
    if not rows:
        return
    x = flat(args.logits, rows, -1).float().contiguous()
    if key.capped:
        x = _soft_cap(x, args.softcap)
    scores, values = _scores_and_rank_values(key, x[:, :experts], args.bias)
    if args.hash_table is None or args.token_ids is None:
        picks = _best(key, values)
    else:
        picks = look_up(args.hash_table, flat(args.token_ids, rows), experts)
    picked = _weights(key, scores.gather(1, picks.clamp(min=0)).masked_fill(picks < 0, 0.0), args.scale)
    tokens = torch.arange(rows, device=device)[:, None]
    padded = torch.zeros_like(tokens, dtype=torch.bool) if args.padding is None else flat(args.padding, rows, 1)
    if args.num_valid is not None:
        padded = padded | (tokens >= flat(args.num_valid, 1))
    if key.placed:
        picks, experts = place(args.placement, picks.masked_fill(padded, -1), tokens), args.num_physical
    if shared := key.num_shared:
        own = _sigmoid(x[:, key.num_experts :]) if key.shared_logits else x.new_full((rows, shared), args.shared_weight)
        picked = torch.cat([picked, own], 1)
        if key.shared_ids:
            picks = torch.cat([picks, torch.arange(experts, experts + shared, device=device).expand(rows, -1)], 1)
    write(
        (args.weights, picked.masked_fill(padded, 0.0) if args.zero_padded_weights else picked),
        (args.ids, picks.masked_fill(padded, -1)),
        (args.sources, torch.arange(key.k, device=device) * rows + tokens),
    )


def results(key: RouteKey, logits: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """The weights and int64 ids of a router that has no more than a bias and groups, on any device."""
    scores, values = _scores_and_rank_values(key, logits.float().reshape(-1, key.num_experts), bias)
    ids, shape = _best(key, values), (*logits.shape[:-1], key.k)
    return _weights(key, scores.gather(1, ids), scale).view(shape), ids.view(shape)


def place(placement: Placement, picks: Tensor, tokens: Tensor) -> Tensor:
    """The physical experts, whose load it counts."""
    replicas, counts, num_physical, load, record = placement
    width = replicas.shape[1]
    counts = look_up(counts[:, None], picks.flatten(), width + 1).view_as(picks)
    places = (picks * width + tokens % counts.clamp(min=1)).masked_fill(counts < 1, -1)
    placed = look_up(flat(replicas, -1, 1), places.flatten(), num_physical)[:, 0]
    if load is not None:
        counted = placed >= 0 if record is None else (placed >= 0) & flat(record, 1)
        write((load, flat(load, -1).long().index_add(0, placed.clamp(min=0), counted.long())))
    return placed.view_as(picks)


def _scores_and_rank_values(key: RouteKey, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The second is what experts are ranked by."""
    if bias is not None and key.bias_on_logits:
        x, bias = x + bias.float(), None
    scores = _SCORES[key.score](x)
    return scores, without_nan(x if bias is None else x.where(x.isnan(), scores + bias.float()))


def _best(key: RouteKey, values: Tensor) -> Tensor:
    keys = keys_of(values)
    if key.num_groups > 1:
        values, keys = (each.unflatten(1, (key.num_groups, -1)) for each in (values, keys))
        group_keys = keys_of(_sum(values.gather(2, keys.topk(2 if key.groups_by_pair else 1).indices)).squeeze(2))
        dropped = group_keys < group_keys.topk(key.topk_groups).values[:, -1:]
        keys = keys.masked_fill(dropped[:, :, None], BELOW_ANY_KEY).flatten(1)
    return keys.topk(key.k).indices


def _weights(key: RouteKey, scores: Tensor, scale: float) -> Tensor:
    if key.score != "identity":
        return ((_normalized(scores) if key.renormalize else scores) * scale).clamp(-LARGEST_FLOAT32, LARGEST_FLOAT32)
    if key.renormalize:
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
