"""The experts' operators in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from aiter_lite.backends.portable import flat, in_range, look_up, write
from aiter_lite.ops.experts.declaration import AlignArgs, AlignKey, SumArgs, SumKey
from aiter_lite.ops.experts.declaration_sorting import SortingArgs, SortingKey


class _Runs(NamedTuple):
    positions: Tensor  # for each place, or their number where it is padding
    block_experts: Tensor
    block_counts: Tensor
    expert_starts: Tensor


def moe_align(key: AlignKey, args: AlignArgs) -> None:
    if args.weights is not None:
        return
    experts, device = _experts(args.ids, args.expert_map, args.num_experts), args.ids.device
    runs = _sort(experts, args)
    write(
        (args.sorted_ids, runs.positions),
        (args.block_experts, runs.block_experts),
        (args.padded_total, runs.expert_starts[-1]),
        (args.kept, torch.arange(len(experts), device=device).masked_fill(experts < 0, -1)),
        (args.expert_starts, runs.expert_starts),
        (args.block_counts, runs.block_counts),
    )
    if args.places is not None:  # the padding goes to one more entry
        places = torch.arange(len(runs.positions), device=device)
        write((args.places, places.new_full((len(experts) + 1,), -1).scatter(0, runs.positions, places)[:-1]))


def moe_sorting(key: SortingKey, args: SortingArgs) -> None:
    (rows, slots), device = args.ids.shape, args.ids.device
    tokens = torch.full((), len(args.weights), device=device)
    if args.num_tokens is not None:
        tokens = args.num_tokens.reshape(()).long().clamp(0, len(args.weights))
    local = torch.ones(args.num_experts, device=device) if args.expert_mask is None else args.expert_mask
    numbers = ((local != 0).cumsum(0) - 1).masked_fill(local == 0, -1)  # in the experts' own order
    experts = _experts(args.ids, numbers, args.num_experts)
    runs = _sort(experts.masked_fill(torch.arange(len(experts), device=device) >= tokens * slots, -1), args)
    packed = runs.positions % slots * 2**24 + runs.positions // slots
    weights = torch.constant_pad_nd(args.weights.flatten(), (0, len(experts) + 1 - args.weights.numel()))
    write(
        (args.sorted_ids, packed.masked_fill(runs.positions == len(experts), slots * 2**24 + rows)),
        (args.sorted_weights, weights.gather(0, runs.positions)),
        (args.block_experts, runs.block_experts),
        (args.totals, torch.stack([runs.expert_starts[-1], tokens])),
        (args.zeroed, torch.zeros_like(args.zeroed)),
    )


def moe_sum(key: SumKey, args: SumArgs) -> None:
    input, columns = args.input, args.input.shape[-1]
    shape = (*args.leading, args.slots)
    skipped = torch.zeros(shape, dtype=torch.bool, device=input.device)
    if args.ids is not None:
        skipped = _experts(args.ids, args.expert_map, args.num_experts).view(shape) < 0
    if args.positions is not None:
        positions = in_range(args.positions, len(input))
        skipped, positions = skipped | (positions < 0), positions.clamp(min=0)
        input = input if len(input) else input.new_zeros(1, columns)
    total = input.new_zeros(*args.leading, columns, dtype=torch.float32)
    for slot in range(args.slots):  # `unbind` fails on torch's lazy device
        if args.positions is None:
            term = input[..., slot, :].float()
        else:
            term = input.index_select(0, positions[..., slot].flatten()).view(total.shape).float()
        if args.weights is not None:
            term = term * args.weights.reshape(shape)[..., slot, None].float()
        total += term.masked_fill(skipped[..., slot, None], 0.0)
    if args.addend is not None:
        total += args.addend.reshape(total.shape)
    write((args.output, total))


def _sort(experts: Tensor, args: AlignArgs | SortingArgs) -> _Runs:
    count, num_experts, block_size = len(experts), args.num_experts, args.block_size

    def numbers(end: int) -> Tensor:
        return torch.arange(end, device=experts.device)

    # A key is an expert above a position. Skipped ids go to expert E, and so does one more position, the filler.
    keys = torch.constant_pad_nd(experts.masked_fill(experts < 0, num_experts), (0, 1), num_experts)
    keys = (keys * 2**32 + numbers(count + 1)).sort().values
    firsts = torch.searchsorted(keys >> 32, numbers(num_experts + 1))
    lengths = torch.constant_pad_nd(firsts.diff(), (0, 1))
    padded_lengths = (lengths + block_size - 1) // block_size * block_size
    ends = padded_lengths.cumsum(0)
    starts = ends - padded_lengths

    # Each place finds its run, and then its position, so that no shape depends on the ids.
    places, block_starts = numbers(args.sorted_ids.numel()), numbers(args.block_experts.numel()) * block_size
    runs = torch.searchsorted(ends[:-1], places, right=True)
    ranks = places - starts.gather(0, runs)
    found = (firsts.gather(0, runs) + ranks).masked_fill(ranks >= lengths.gather(0, runs), count)
    owners = torch.searchsorted(ends[:-1], block_starts, right=True)
    block_counts = ((starts + lengths).gather(0, owners) - block_starts).clamp(min=0)
    return _Runs(keys.gather(0, found) & (2**32 - 1), in_range(owners, num_experts), block_counts, starts)


def _experts(ids: Tensor, expert_map: Tensor | None, num_experts: int) -> Tensor:
    """Flattened, and -1 for an id that is skipped."""
    ids = flat(ids, -1)
    return in_range(ids, num_experts) if expert_map is None else look_up(expert_map[:, None], ids, num_experts)[:, 0]
