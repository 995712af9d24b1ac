"""`moe_align` and `moe_sum` in plain torch, sharing nothing with the kernels."""

import torch
from torch import Tensor


def experts_of(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> Tensor:
    """Each id's expert after the map, or -1 where it is skipped."""

    def valid(ids: Tensor) -> Tensor:
        return ids.where((ids >= 0) & (ids < num_experts), -1)

    experts = valid(topk_ids.long())
    return experts if expert_map is None else valid(expert_map.long())[experts].where(experts >= 0, -1)


def moe_align(
    topk_ids: Tensor, num_experts: int, block_size: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    experts, device = experts_of(topk_ids, num_experts, expert_map).flatten(), topk_ids.device
    blocks = -(-(len(experts) + num_experts * (block_size - 1)) // block_size)
    ordered, positions = experts.sort(stable=True)
    ordered, positions = ordered[ordered >= 0], positions[ordered >= 0]
    counts = ordered.bincount(minlength=num_experts)
    padding = -counts % block_size

    sorted_token_ids = torch.full((blocks * block_size,), len(experts), device=device)
    sorted_token_ids[torch.arange(len(ordered), device=device) + (padding.cumsum(0) - padding)[ordered]] = positions
    used = torch.repeat_interleave((counts + padding) // block_size)
    expert_ids = torch.cat([used, used.new_full((blocks - len(used),), -1)])
    return sorted_token_ids.int(), expert_ids.int(), (counts + padding).sum()[None].int()


def moe_sum(input: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None) -> Tensor:
    """Adds the slots in order and in float32, so the kernels must give the same bits."""
    total = input.new_zeros(*input.shape[:-2], input.shape[-1], dtype=torch.float32)
    if topk_ids is not None:
        experts = experts_of(topk_ids, 65536 if expert_map is None else len(expert_map), expert_map)
        input = input.where(experts.reshape(*input.shape[:-1], 1) >= 0, 0.0)
    for slot in input.detach().unbind(-2):
        total += slot
    return total.to(input.dtype)
