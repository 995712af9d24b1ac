"""What `moe_align` is timed beside: plain torch, and the peers that are installed."""

import torch
from torch import Tensor

from aiter_lite.harness import vllm_library
from aiter_lite.harness.case import Makers
from aiter_lite.harness.inputs import poisoned
from aiter_lite.harness.timing import Call

MAX_PAIRWISE_IDS = 64  # that SGLang gives its Triton kernel


def lists(length: int, block_size: int, device: torch.device) -> list[Tensor]:
    return [poisoned(size, dtype=torch.int32, device=device) for size in (length, -(-length // block_size), 1)]


def torch_align(count: int, num_experts: int, block_size: int, like: Tensor) -> Call:
    """Unlike the reference it never waits for the GPU, so a graph can hold it."""
    length, device = len(like), like.device
    places, block_starts = torch.arange(count, device=device), torch.arange(0, length, block_size).to(device)
    bounds = torch.arange(num_experts + 1, dtype=torch.int32, device=device)

    def align(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        experts, positions = ids.flatten().sort(stable=True)
        counts = torch.searchsorted(experts, bounds).diff()
        padding = -counts % block_size
        ends, shifts = (counts + padding).cumsum(0), padding.cumsum(0) - padding
        ordered = ids.new_full((length,), count).scatter_(0, places + shifts[experts], positions.int())
        owners = torch.searchsorted(ends, block_starts, right=True, out_int32=True)
        return ordered, owners.masked_fill_(owners == num_experts, -1), ends[-1:].int()

    return align


def align_peers(tokens: int, k: int, experts: int, block_size: int, device: torch.device) -> Makers:
    count, buckets = tokens * k, experts + 1  # SGLang has one for the id -1

    def length(runs: int) -> int:
        """Their buffers are shorter than ours when there are fewer ids than experts."""
        return count + min(count, runs) * (block_size - 1)

    def vllm() -> Call:
        operators, out = vllm_library.operators(), lists(length(experts), block_size, device)
        return lambda ids: operators.moe_align_block_size(ids, experts, block_size, *out, None, None)

    def sglang() -> Call:
        from sglang.kernels.ops.moe.moe_align import moe_align_block_size

        out = lists(-(-length(buckets) // 4) * 4, block_size, device)  # it pads four ids at a time
        sums = torch.zeros(buckets + 1, dtype=torch.int32, device=device)
        return lambda ids: moe_align_block_size(ids, buckets, block_size, *out, sums, True)

    def sglang_small() -> Call:
        from sglang.kernels.ops.moe.moe_align_small_numel import moe_align_small_numel

        out = lists(length(buckets), block_size, device)
        return lambda ids: moe_align_small_numel(ids, buckets, block_size, *out)

    def sglang_single() -> Call:
        from sglang.kernels.ops.moe.moe_align_single_token import moe_align_single_token

        return lambda ids: moe_align_single_token(ids, block_size)

    peers = [vllm, sglang] + [sglang_small] * (count <= MAX_PAIRWISE_IDS) + [sglang_single] * (tokens == 1)
    return {make.__name__: make for make in peers}
