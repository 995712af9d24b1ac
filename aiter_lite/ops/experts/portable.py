"""`moe_align` and `moe_sum` in plain torch."""

import torch
from torch import Tensor

from aiter_lite.backends.portable import flat, in_range, look_up, write
from aiter_lite.ops.experts.declaration import AlignArgs, AlignKey, SumArgs, SumKey


def moe_align(key: AlignKey, args: AlignArgs) -> None:
    if args.weights is not None:
        return
    ids, count, num_experts, block_size = args.ids, args.ids.numel(), args.num_experts, args.block_size

    def numbers(end: int) -> Tensor:
        return torch.arange(end, device=ids.device)

    # A key is an expert above a position. Skipped ids go to expert E, and so does one more position, the filler.
    experts = _experts(ids, args.expert_map, num_experts)
    keys = torch.constant_pad_nd(experts.masked_fill(experts < 0, num_experts), (0, 1), num_experts)
    keys = (keys * 2**32 + numbers(count + 1)).sort().values
    starts = torch.searchsorted(keys >> 32, numbers(num_experts + 1))
    lengths = torch.constant_pad_nd(starts.diff(), (0, 1))
    padded_lengths = (lengths + block_size - 1) // block_size * block_size
    ends = padded_lengths.cumsum(0)

    # Each place finds its run, and then its position, so that no shape depends on the ids.
    places = numbers(args.sorted_ids.numel())
    runs = torch.searchsorted(ends[:-1], places, right=True)
    ranks = places - (ends - padded_lengths).gather(0, runs)
    found = (starts.gather(0, runs) + ranks).masked_fill(ranks >= lengths.gather(0, runs), count)
    owners = torch.searchsorted(ends[:-1], numbers(args.block_experts.numel()) * block_size, right=True)
    write(
        (args.sorted_ids, keys.gather(0, found) & (2**32 - 1)),
        (args.block_experts, in_range(owners, num_experts)),
        (args.padded_total, ends[-1]),
        (args.kept, numbers(count).masked_fill(experts < 0, -1)),
    )


def moe_sum(key: SumKey, args: SumArgs) -> None:
    input, (slots, columns) = args.input, args.input.shape[-2:]
    if args.ids is not None:
        experts = _experts(args.ids, args.expert_map, args.num_experts)
        input = input.masked_fill(experts.view(*args.leading, slots, 1) < 0, 0.0)
    total = input.new_zeros(*args.leading, columns, dtype=torch.float32)
    for slot in range(slots):  # `unbind` fails on torch's lazy device
        total += input[..., slot, :]
    write((args.output, total))


def _experts(ids: Tensor, expert_map: Tensor | None, num_experts: int) -> Tensor:
    """Flattened, and -1 for an id that is skipped."""
    ids = flat(ids, -1)
    return in_range(ids, num_experts) if expert_map is None else look_up(expert_map[:, None], ids, num_experts)[:, 0]
