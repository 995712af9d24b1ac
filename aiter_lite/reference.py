"""Routing in plain torch and float64, sharing nothing with the kernels, and a check of results against it."""

import torch
from torch import Tensor

RELATIVE_TOLERANCE = 2e-5  # float32 rounds x - max by 4e-6 at a score of 1e-30, and scaling it for exp2 as much again
SMALLEST_ACCURATE_SCORE = 1e-30
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def scores_and_keys(logits: Tensor, score: str, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    inf = float("inf")
    x = logits.detach().double().nan_to_num(-inf, inf, -inf)
    finite = x.clamp(max=torch.finfo(torch.float32).max)
    scores = finite.sigmoid() if score == "sigmoid" else finite.softmax(-1).nan_to_num(0.0)
    if bias is None:
        return scores, x + 0.0
    # Keys are float32, and those that round to the same value tie.
    return scores, (scores.float() + bias.detach().float()).nan_to_num(-inf, inf, -inf).double() + 0.0


def check(
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> None:
    """Raises AssertionError unless `weights` and `ids` are the routing of `logits`.

    Ids must match exactly. The one exception needs a bias: two experts with different inputs may change places if
    their keys differ by no more than the rounding of their scores.
    """
    scores, keys = scores_and_keys(logits, score, bias)
    ids = ids.long()
    expected_ids = keys.sort(dim=-1, descending=True, stable=True).indices[..., : ids.shape[-1]]
    wrong = ids != expected_ids
    if bias is not None and wrong.any():
        require((ids >= 0) & (ids < keys.shape[-1]), "ids are out of range", ids, expected_ids)
        require(ids.sort(-1).values.diff(dim=-1) != 0, "ids repeat", ids, expected_ids)
        require(_follow_their_twins(scores, bias.detach(), ids), "ids differ in a tie", ids, expected_ids)
        wrong &= ~_differ_by_rounding(scores, keys, ids, expected_ids)
    require(~wrong, "ids differ", ids, expected_ids)

    picked = scores.gather(-1, ids)
    total = picked.sum(-1, keepdim=True) if renormalize else torch.ones_like(picked)
    factor = scale / total.where(total > 0, 1.0)
    expected = picked * factor
    # A score below the promised range may be lost.
    tiny = picked < SMALLEST_ACCURATE_SCORE
    allowed = torch.where(tiny, (SMALLEST_ACCURATE_SCORE * factor.abs()).clamp(max=abs(scale) * 1.001), 0.0)
    allowed += RELATIVE_TOLERANCE * expected.abs() + SMALLEST_NORMAL
    require(weights.isfinite() & ((weights.double() - expected).abs() <= allowed), "weights differ", weights, expected)
    if renormalize:
        sums = weights.double().sum(-1, keepdim=True)
        underflowed = (sums == 0) & tiny.all(-1, keepdim=True)
        whole = (sums - scale).abs() <= RELATIVE_TOLERANCE * abs(scale) + ids.shape[-1] * SMALLEST_NORMAL
        require(whole | underflowed, "weights differ in their sum", weights, expected)


def _differ_by_rounding(scores: Tensor, keys: Tensor, ids: Tensor, other_ids: Tensor) -> Tensor:
    # A float32 score's error grows with its exponent, and adding the bias rounds once more.
    error = scores * 2**-22 * (2 - scores.clamp(min=1e-300).log()) + keys.abs().nan_to_num(posinf=0.0) * 2**-23
    slack = error.gather(-1, ids) + error.gather(-1, other_ids) + SMALLEST_NORMAL
    return (keys.gather(-1, ids) - keys.gather(-1, other_ids)).abs() <= slack


def _follow_their_twins(scores: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    """Whether each pick comes after the lower ids with the same score and bias, which no rounding sets apart."""
    by_bias = bias.argsort(stable=True)
    order = by_bias[scores[..., by_bias].argsort(dim=-1, stable=True)]
    twins = (scores.gather(-1, order).diff(dim=-1) == 0) & (bias[order].diff(dim=-1) == 0)
    k = ids.shape[-1]
    ranks = torch.full_like(order, k).scatter(-1, ids, torch.arange(k, device=ids.device).expand_as(ids))
    return ~twins | (ranks.gather(-1, order).diff(dim=-1) >= 0)


def require(holds: Tensor, problem: str, got: Tensor, expected: Tensor) -> None:
    if holds.all():
        return
    bad_rows = (~holds).any(-1).reshape(-1).nonzero().flatten()
    row = int(bad_rows[0])
    got_row, expected_row = (values.reshape(-1, values.shape[-1])[row, :64].tolist() for values in (got, expected))
    raise AssertionError(f"{problem} in {len(bad_rows)} rows. Row {row}: got {got_row}, expected {expected_row}")
