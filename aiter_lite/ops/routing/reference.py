"""Routing in plain torch and float64, sharing nothing with the kernels, and a check of results against it."""

from typing import NamedTuple

import torch
from torch import Tensor

from aiter_lite.harness.compare import require

RELATIVE_TOLERANCE = 2e-5  # float32 rounds x - max by 4e-6 at a score of 1e-30, and scaling it for exp2 as much again
CAP_ROUNDING = 2**-22  # of a capped logit, relatively
SMALLEST_ACCURATE_SCORE = 1e-30
SMALLEST_NORMAL, LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
INF = float("inf")


class Scored(NamedTuple):
    """Each is [..., E]."""

    scores: Tensor
    keys: Tensor
    key_errors: Tensor  # how far float32 may be from each key
    drift: Tensor  # the relative error that a cap adds to each score


def check(
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    num_groups: int = 1,
    topk_groups: int = 1,
    softcap: float = 0.0,
    num_shared_experts: int = 0,
    hash_table: Tensor | None = None,
    token_ids: Tensor | None = None,
    shared_weight: float | None = None,
) -> None:
    """Raises AssertionError unless `weights` and `ids` are the routing of `logits`.

    Ids must match exactly. The one exception needs keys that are computed, by a cap or from a score and a bias: two
    experts or groups with different inputs may change places if their keys differ by no more than their rounding.
    """
    x = logits.detach().double()
    if softcap:
        x = torch.where(x > -INF, softcap * (x / softcap).tanh(), x)
    ids = ids.view(torch.int32).long() if ids.dtype == torch.uint32 else ids.long()
    experts, k = x.shape[-1] - num_shared_experts * (shared_weight is None), ids.shape[-1] - num_shared_experts
    if num_shared_experts:
        _check_shared(x, weights[..., k:], ids[..., k:], experts, bool(softcap), shared_weight)
    x, weights, ids = x[..., :experts], weights[..., :k], ids[..., :k]

    bias = None if bias is None else bias.detach()
    scored = _score(x, score, bias, bool(softcap))
    if hash_table is None or token_ids is None:
        _check_ranking(scored, bias, ids, num_groups, topk_groups)
    else:
        expected = _look_up(hash_table, token_ids, experts).reshape(ids.shape)
        require(ids == expected, "ids differ", ids, expected)

    picked, drift = (
        values.gather(-1, ids.clamp(min=0)).where(ids >= 0, 0.0) for values in (scored.scores, scored.drift)
    )
    check_weights = _check_passed_weights if score == "identity" else _check_weights
    check_weights(weights, picked, RELATIVE_TOLERANCE + 2 * drift.amax(-1, keepdim=True), renormalize, scale)


def placed(ids: Tensor, replicas: Tensor, counts: Tensor, num_physical: int) -> tuple[Tensor, Tensor]:
    """What a placement makes of the routed experts' ids, and adds to its load."""
    picks, table = ids.long().reshape(-1, ids.shape[-1]), replicas.long()
    own_counts = counts.long()[picks]
    usable = (picks >= 0) & (own_counts >= 1) & (own_counts <= table.shape[1])
    found = table[picks, torch.arange(len(picks), device=ids.device)[:, None] % own_counts.where(usable, 1)]
    usable &= (found >= 0) & (found < num_physical)
    return found.where(usable, -1).view(ids.shape), found[usable].bincount(minlength=num_physical)


def _without_nan(values: Tensor) -> Tensor:
    return values.nan_to_num(-INF, INF, -INF)


def _score(x: Tensor, score: str, bias: Tensor | None, capped: bool) -> Scored:
    logits = _without_nan(x)
    finite = logits.clamp(max=LARGEST)
    logit_errors = drift = logits.abs().nan_to_num(posinf=0.0) * (CAP_ROUNDING if capped else 0.0)
    if score == "softmax":
        scores = finite.softmax(-1).nan_to_num(0.0)
        drift = drift + (scores * drift).sum(-1, keepdim=True)
    elif score == "sigmoid":
        scores = finite.sigmoid()
    elif score == "sqrtsoftplus":
        scores = torch.logaddexp(finite, torch.zeros_like(finite)).sqrt()
    else:
        scores, drift = x, torch.full_like(x, CAP_ROUNDING if capped else 0.0)
    if bias is None:
        return Scored(scores, logits + 0.0, logit_errors, drift)

    # Keys are float32, and those that round to the same value tie.
    keys = _without_nan(scores.float() + bias.float()).double().masked_fill(x.isnan(), -INF) + 0.0
    if score == "identity" and not capped:
        return Scored(scores, keys, logit_errors, drift)
    # A float32 score's error grows with its exponent, and adding the bias rounds once more.
    sizes = scores.abs().nan_to_num(0.0, 0.0)
    errors = sizes * (2**-22 * (2 - sizes.clamp(1e-300, 1).log()) + drift)
    return Scored(scores, keys, errors + keys.abs().nan_to_num(posinf=0.0) * 2**-23 + SMALLEST_NORMAL, drift)


def _look_up(hash_table: Tensor, token_ids: Tensor, experts: int) -> Tensor:
    tokens, table = token_ids.long().flatten(), hash_table.long()
    known = (tokens >= 0) & (tokens < len(table))
    ids = table.new_full((len(tokens), table.shape[1]), -1)
    ids[known] = table[tokens[known]]
    return ids.where((ids >= 0) & (ids < experts), -1)


def _ranked(keys: Tensor) -> Tensor:
    return keys.sort(dim=-1, descending=True, stable=True).indices


def _check_ranking(scored: Scored, bias: Tensor | None, ids: Tensor, num_groups: int, topk_groups: int) -> None:
    keys, errors = scored.keys, scored.key_errors
    experts, k = keys.shape[-1], ids.shape[-1]
    size, order = experts // num_groups, _ranked(keys)
    require((ids >= 0) & (ids < experts), "ids are out of range", ids, order[..., :k])
    require(ids.sort(-1).values.diff(dim=-1) != 0, "ids repeat", ids, order[..., :k])

    best = keys.unflatten(-1, (num_groups, size)).topk(min(size, 1 if bias is None else 2))
    group_keys = best.values[..., 0] if bias is None else _without_nan(best.values.float().sum(-1)).double() + 0.0
    group_errors = 2 * errors.unflatten(-1, (num_groups, size)).gather(-1, best.indices).sum(-1)

    def picks_with(group_keys: Tensor) -> tuple[Tensor, Tensor]:
        kept = _ranked(group_keys).argsort() < topk_groups
        eligible = kept.repeat_interleave(size, -1)
        return order.gather(-1, _ranked(eligible.gather(-1, order).int())[..., :k]), eligible

    expected, eligible = picks_with(group_keys)
    if torch.equal(ids, expected):
        return
    # Rounding may have helped the groups that were picked from, and hurt the others that should have been.
    got, wanted = (torch.zeros_like(group_keys).scatter(-1, picks // size, 1.0) for picks in (ids, expected))
    inputs = scored.scores.unflatten(-1, (num_groups, size)).gather(-1, best.indices).sum(-1)
    helped = _with_lower_twins(got > 0, group_keys, inputs)
    expected, eligible = picks_with(group_keys + group_errors * torch.where(helped, 1.0, -wanted))
    require(eligible.gather(-1, ids), "ids differ in their groups", ids, expected)
    # A dropped twin does not count, so each gets a value of its own. Nor is a NaN logit the twin of -inf.
    values = (keys if bias is None else scored.scores.where(keys > -INF, torch.nan)).where(eligible, torch.nan)
    twins_in_order = _follow_their_twins(values, keys.new_zeros(experts) if bias is None else bias, ids)
    require(twins_in_order, "ids differ in a tie", ids, expected)
    slack = errors.gather(-1, ids) + errors.gather(-1, expected)
    by_rounding = (slack > 0) & ((keys.gather(-1, ids) - keys.gather(-1, expected)).abs() <= slack)
    require((ids == expected) | by_rounding, "ids differ", ids, expected)


def _with_lower_twins(marked: Tensor, keys: Tensor, scores: Tensor) -> Tensor:
    """Also marks the lower groups of a row with the same key and scores, which no rounding sets apart."""
    numbers = torch.arange(keys.numel(), device=keys.device)
    traits = torch.stack([(numbers // keys.shape[-1]).double(), keys.flatten(), scores.flatten()], dim=1).nan_to_num()
    kinds = traits.unique(dim=0, return_inverse=True)[1]
    highest = torch.full_like(kinds, -1).scatter_reduce(0, kinds, numbers.where(marked.flatten(), -1), "amax")
    return (numbers <= highest[kinds]).view_as(marked)


def _check_weights(weights: Tensor, picked: Tensor, tolerance: Tensor, renormalize: bool, scale: float) -> None:
    total = picked.sum(-1, keepdim=True) if renormalize else torch.ones_like(picked)
    factor = scale / total.where(total > 0, 1.0)
    expected = (picked * factor).clamp(-LARGEST, LARGEST)
    # A score below the promised range may be lost.
    tiny = picked < SMALLEST_ACCURATE_SCORE
    allowed = torch.where(tiny, (SMALLEST_ACCURATE_SCORE * factor.abs()).clamp(max=abs(scale) * 1.001), 0.0)
    allowed += tolerance * expected.abs() + SMALLEST_NORMAL
    require(weights.isfinite() & ((weights.double() - expected).abs() <= allowed), "weights differ", weights, expected)
    if renormalize:
        sums = weights.double().sum(-1, keepdim=True)
        underflowed = (sums == 0) & tiny.all(-1, keepdim=True)
        whole = (sums - scale).abs() <= RELATIVE_TOLERANCE * abs(scale) + weights.shape[-1] * SMALLEST_NORMAL
        require(whole | underflowed, "weights differ in their sum", weights, expected)


def _check_passed_weights(weights: Tensor, picked: Tensor, tolerance: Tensor, renormalize: bool, scale: float) -> None:
    """Identity scores have either sign, and need not be finite. A sum that overflows excuses its row."""
    excused = torch.zeros_like(picked, dtype=torch.bool)
    if renormalize:
        total, size = picked.sum(-1, keepdim=True), picked.abs().nan_to_num(0.0, 0.0).sum(-1, keepdim=True)
        cancelled = total.abs() < 10 * tolerance * size
        # Such a sum may come out as anything, but the whole row must have been divided by it.
        largest = picked.abs().argmax(-1, keepdim=True)
        used = (picked * scale / weights).gather(-1, largest)
        excused = excused | (size > LARGEST) | (cancelled & (used == 0))
        tolerance = tolerance * (size / total.abs()).nan_to_num(0.0).clamp(min=1.0).where(~cancelled, 1.0)
        picked = picked / torch.where(cancelled & (used > 0), used, total.where(total > 0, 1.0))
    expected = (picked.float() * scale).double()
    same = (weights == expected) | (weights.isnan() & expected.isnan())
    near = expected.isfinite() & ((weights - expected).abs() <= tolerance * expected.abs() + SMALLEST_NORMAL)
    require(same | near | excused, "weights differ", weights, expected)


def _check_shared(x: Tensor, weights: Tensor, ids: Tensor, experts: int, capped: bool, weight: float | None) -> None:
    columns = torch.arange(experts, experts + ids.shape[-1], device=ids.device).expand_as(ids)
    require(ids == columns, "shared ids differ", ids, columns)
    if weight is not None:
        return require(weights == weight, "shared weights differ", weights, torch.full_like(weights, weight))
    shared = _score(x[..., experts:], "sigmoid", None, capped)
    _check_weights(weights, shared.scores, RELATIVE_TOLERANCE + shared.drift, False, 1.0)


def _follow_their_twins(scores: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    """Whether each pick comes after the lower ids with the same score and bias, which no rounding sets apart."""
    by_bias = bias.argsort(stable=True)
    order = by_bias[scores[..., by_bias].argsort(dim=-1, stable=True)]
    twins = (scores.gather(-1, order).diff(dim=-1) == 0) & (bias[order].diff(dim=-1) == 0)
    k = ids.shape[-1]
    ranks = torch.full_like(order, k).scatter(-1, ids, torch.arange(k, device=ids.device).expand_as(ids))
    return ~twins | (ranks.gather(-1, order).diff(dim=-1) >= 0)
