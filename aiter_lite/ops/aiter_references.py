"""The grouped routers in plain torch, which aiter ships for its users to check the kernels against."""

import math

from torch import Tensor

from aiter_lite.ops import arguments, module_gate, module_topk

_NAMES = {"k": "topk", "num_groups": "num_expert_group", "topk_groups": "topk_group"}


def grouped_topk_torch(
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor]:
    """Returns the float32 weights and the int32 ids that `grouped_topk` writes, without a scale."""
    arguments.one_of("scoring_func", scoring_func, ("softmax", "sigmoid"))
    logits = _checked_logits(gating_output, topk, num_expert_group, topk_group)
    scores = logits.softmax(-1).nan_to_num(0.0) if scoring_func == "softmax" else logits.sigmoid()
    keys = gating_output.float().nan_to_num(-math.inf, math.inf, -math.inf)
    return _pick(scores, keys, topk, renormalize, num_expert_group, topk_group, 1)


def biased_grouped_topk_torch(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 0,
    topk_group: int = 0,
    return_score: bool = False,
) -> tuple[Tensor, ...]:
    """The same for `biased_grouped_topk`. With `return_score`, every expert's sigmoid follows."""
    scores = _checked_logits(gating_output, topk, num_expert_group, topk_group).sigmoid()
    if arguments.float_tensor("correction_bias", correction_bias).shape != scores.shape[-1:]:
        raise ValueError(f"correction_bias must have shape [{scores.shape[-1]}], got {list(correction_bias.shape)}")
    keys = scores + correction_bias.float()
    keys = keys.masked_fill(keys.isnan() | gating_output.isnan(), -math.inf)
    picks = _pick(scores, keys, topk, renormalize, num_expert_group, topk_group, 2)
    return (*picks, scores) if return_score else picks


def _checked_logits(logits: Tensor, k: int, groups: int, best_groups: int) -> Tensor:
    experts = module_topk.count_experts("gating_output", logits)
    gate = module_gate.gate(_NAMES, "aiter", groups, best_groups)
    module_gate.check_groups(_NAMES, gate, experts, module_topk.check_k("topk", k, experts))
    return logits.float().nan_to_num(-math.inf, arguments.LARGEST_FLOAT32, -math.inf)


def _pick(
    scores: Tensor, keys: Tensor, k: int, renormalize: bool, groups: int, best_groups: int, summed: int
) -> tuple[Tensor, Tensor]:
    """A group ranks by the sum of its `summed` best keys."""
    size = keys.shape[-1] // groups
    group_keys = keys.unflatten(-1, (groups, size)).topk(min(summed, size)).values.sum(-1)
    eligible = (_ranked(group_keys).argsort() < best_groups).repeat_interleave(size, -1)
    order = _ranked(keys)
    ids = order.gather(-1, _ranked(eligible.gather(-1, order).int())[..., :k])
    weights = scores.gather(-1, ids)
    if arguments.flag("renormalize", renormalize):
        weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num(0.0)
    return weights, ids.int()


def _ranked(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
