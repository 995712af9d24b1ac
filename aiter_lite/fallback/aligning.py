"""module_align in torch, with the arguments of kernels/experts/call.h."""

import torch
from torch import Tensor

from aiter_lite.fallback.checks import Call
from aiter_lite.fallback.steps import flat, in_range, look_up, write
from aiter_lite.native import INDEX_DTYPES


def moe_align(
    ids: Tensor,
    expert_map: Tensor | None,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_total: Tensor,
    kept: Tensor | None,
    num_experts: int,
    block_size: int,
    any_length: bool,
    weights: Tensor | None = None,
) -> None:
    outputs = {"sorted_ids": sorted_ids, "block_experts": block_experts, "padded_total": padded_total, "kept": kept}
    call = Call(1, ids=ids, expert_map=expert_map, **outputs, weights=weights)
    count = ids.numel()
    blocks = (count + (min(count, num_experts) if any_length else num_experts + 1) * (block_size - 1)) // block_size
    call.check_dtype("ids", *INDEX_DTYPES)
    _check_map(call, num_experts)
    _check_output(call, "sorted_ids", blocks * block_size, any_length)
    _check_output(call, "block_experts", blocks, any_length)
    _check_output(call, "padded_total", 1)
    if kept is not None:
        _check_output(call, "kept", count)
    if weights is not None:
        return

    def numbers(end: int) -> Tensor:
        return torch.arange(end, device=ids.device)

    # A key is an expert above a position. Skipped ids go to expert E, and so does one more position, the filler.
    experts = _experts(ids, expert_map, num_experts)
    keys = torch.constant_pad_nd(experts.masked_fill(experts < 0, num_experts), (0, 1), num_experts)
    keys = (keys * 2**32 + numbers(count + 1)).sort().values
    starts = torch.searchsorted(keys >> 32, numbers(num_experts + 1))
    lengths = torch.constant_pad_nd(starts.diff(), (0, 1))
    padded_lengths = (lengths + block_size - 1) // block_size * block_size
    ends = padded_lengths.cumsum(0)

    # Each place finds its run, and then its position, so that no shape depends on the ids.
    places = numbers(sorted_ids.numel())
    runs = torch.searchsorted(ends[:-1], places, right=True)
    ranks = places - (ends - padded_lengths).gather(0, runs)
    found = (starts.gather(0, runs) + ranks).masked_fill(ranks >= lengths.gather(0, runs), count)
    owners = torch.searchsorted(ends[:-1], numbers(block_experts.numel()) * block_size, right=True)
    write(
        (sorted_ids, keys.gather(0, found) & (2**32 - 1)),
        (block_experts, in_range(owners, num_experts)),
        (padded_total, ends[-1]),
        (kept, numbers(count).masked_fill(experts < 0, -1)),
    )


def moe_sum(input: Tensor, output: Tensor, ids: Tensor | None, expert_map: Tensor | None, num_experts: int) -> None:
    call = Call(2, input=input, output=output, ids=ids, expert_map=expert_map)
    slots, columns = input.shape[-2:]
    call.check_dtype_of_input("output")
    call.check_output_rows("output", columns)
    if ids is not None:
        call.check_dtype("ids", *INDEX_DTYPES)
        call.check_per_row("ids", "row", slots)
        _check_map(call, num_experts)
        input = input.masked_fill(_experts(ids, expert_map, num_experts).view(*call.leading, slots, 1) < 0, 0.0)
    total = input.new_zeros(*call.leading, columns, dtype=torch.float32)
    for slot in range(slots):  # `unbind` fails on torch's lazy device
        total += input[..., slot, :]
    write((output, total))


def _experts(ids: Tensor, expert_map: Tensor | None, num_experts: int) -> Tensor:
    """Flattened, and -1 for an id that is skipped."""
    ids = flat(ids, -1)
    return in_range(ids, num_experts) if expert_map is None else look_up(expert_map[:, None], ids, num_experts)[:, 0]


def _check_map(call: Call, num_experts: int) -> None:
    if "expert_map" in call.tensors:
        call.check_dtype("expert_map", *INDEX_DTYPES)
        rule = f"have shape [{num_experts}], an id for each expert"
        call.require(call.tensors["expert_map"].shape == (num_experts,), "expert_map", rule)


def _check_output(call: Call, role: str, length: int, or_longer: bool = False) -> None:
    output = call.tensors[role]
    call.check_dtype(role, torch.int32)
    if or_longer:
        call.require(length <= output.numel() < 2**31, role, f"have from {length} to 2^31 - 1 elements")
    else:
        call.require(output.numel() == length, role, f"have shape [{length}]")
    if output.numel():
        call.require(output.is_contiguous(), role, "be contiguous", "strides")
        call.check_apart(role)
