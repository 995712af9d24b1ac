"""The experts' operators in plain torch, sharing nothing with the kernels."""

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


def positions_and_starts(
    topk_ids: Tensor, num_experts: int, block_size: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """What `return_positions` adds, read off the three lists."""
    sorted_token_ids, expert_ids, _ = moe_align(topk_ids, num_experts, block_size, expert_map)
    (places,) = (sorted_token_ids < topk_ids.numel()).nonzero(as_tuple=True)
    positions = places.new_full((topk_ids.numel(),), -1)
    positions[sorted_token_ids[places]] = places
    starts = (expert_ids[expert_ids >= 0] + 1).bincount(minlength=num_experts + 1).cumsum(0) * block_size
    return positions.view(topk_ids.shape).int(), starts.int()


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    block_size: int,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its results but `moe_buf`, from Python's lists."""
    (rows, k), weights = topk_ids.shape, topk_weights.tolist()
    tokens = len(weights) if num_local_tokens is None else min(max(int(num_local_tokens), 0), len(weights))
    local = range(num_experts) if expert_mask is None else expert_mask.nonzero().flatten().tolist()
    runs: dict[int, list[tuple[int, float]]] = {expert: [] for expert in local}
    for token, picks in enumerate(topk_ids[:tokens].tolist()):
        for slot, expert in enumerate(picks):
            runs.get(expert, []).append((slot << 24 | token, weights[token][slot]))

    padding, entries, labels = (k << 24 | rows, 0.0), [], list[int]()
    for label, run in enumerate(runs.values()):
        entries += run + [padding] * (-len(run) % block_size)
        labels += [label] * (len(entries) // block_size - len(labels))
    totals, blocks = (
        [len(entries), tokens],
        -(-(rows * k + num_experts * block_size - min(k, num_experts)) // block_size),
    )
    entries += [padding] * (blocks * block_size - len(entries))
    return (
        topk_ids.new_tensor([entry[0] for entry in entries], dtype=torch.int32),
        topk_weights.new_tensor([entry[1] for entry in entries]),
        topk_ids.new_tensor(labels + [-1] * (blocks - len(labels)), dtype=torch.int32),
        topk_ids.new_tensor(totals, dtype=torch.int32),
    )


def moe_sum(
    input: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    positions: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Rounds each product to float32, and adds them in order and then the addend. The kernels give the same bits."""
    shape = input.shape[:-1] if positions is None else positions.shape
    counts = torch.ones(shape, dtype=torch.bool, device=input.device)
    if positions is not None:
        counts = (positions.long() >= 0) & (positions.long() < len(input))
        gathered = input.new_zeros(*shape, input.shape[-1])
        gathered[counts] = input[positions.long()[counts]]
        input = gathered
    if topk_ids is not None:
        counts &= experts_of(topk_ids, 65536 if expert_map is None else len(expert_map), expert_map).reshape(shape) >= 0
    total = input.new_zeros(*shape[:-1], input.shape[-1], dtype=torch.float32)
    for j, slot in enumerate(input.detach().unbind(-2)):
        term = slot if weights is None else slot.float() * weights.detach().reshape(shape)[..., j, None].float()
        total = total.add(term).where(counts[..., j, None], total)
    if addend is not None:
        total += addend.detach().reshape(total.shape)
    return total.to(dtype or input.dtype)
