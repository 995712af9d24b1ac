"""What the experts' operators are timed beside: plain torch, and the peers that are installed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from aiter_lite.harness import vllm_library
from aiter_lite.harness.case import Makers
from aiter_lite.harness.inputs import poisoned
from aiter_lite.harness.timing import Call

MAX_PAIRWISE_IDS = 64  # that SGLang gives its Triton kernel


def lists(length: int, block_size: int, device: torch.device) -> list[Tensor]:
    return [poisoned(size, dtype=torch.int32, device=device) for size in (length, -(-length // block_size), 1)]


def torch_align(
    count: int, num_experts: int, block_size: int, like: Tensor, with_positions: bool = False
) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Unlike the reference it never waits for the GPU, so a graph can hold it."""
    length, device = len(like), like.device
    places, block_starts = torch.arange(count, device=device), torch.arange(0, length, block_size).to(device)
    bounds = torch.arange(num_experts + 1, dtype=torch.int32, device=device)

    def align(ids: Tensor) -> tuple[Tensor, ...]:
        experts, positions = ids.flatten().sort(stable=True)
        counts = torch.searchsorted(experts, bounds).diff()
        padding = -counts % block_size
        ends, shifts = (counts + padding).cumsum(0), padding.cumsum(0) - padding
        targets = places + shifts[experts]
        ordered = ids.new_full((length,), count).scatter_(0, targets, positions.int())
        owners = torch.searchsorted(ends, block_starts, right=True, out_int32=True)
        results = ordered, owners.masked_fill_(owners == num_experts, -1), ends[-1:].int()
        if not with_positions:
            return results
        found = ids.new_empty(count).scatter_(0, positions, targets.int())
        return *results, found.view(ids.shape), torch.constant_pad_nd(ends, (1, 0)).int()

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


def torch_sorting(weights: Tensor, num_experts: int, block_size: int, like: Tensor, cleared: Tensor) -> Call:
    (tokens, k), align = weights.shape, torch_align(weights.numel(), num_experts, block_size, like)

    def sort(ids: Tensor) -> tuple[Tensor, ...]:
        positions, *rest = align(ids)
        packed = (positions % k << 24 | positions // k).masked_fill_(positions == tokens * k, k << 24 | tokens)
        return packed, torch.constant_pad_nd(weights.flatten(), (0, 1))[positions], *rest, cleared.zero_()

    return sort


def torch_sum(
    output: Tensor, weights: Tensor | None = None, positions: Tensor | None = None, addend: Tensor | None = None
) -> Call:
    if weights is None and positions is None and addend is None:
        return functools.partial(torch.sum, dim=1, out=output)

    def combine(input: Tensor) -> Tensor:
        slots = input if positions is None else input[positions]
        if weights is None:
            torch.sum(slots, dim=1, out=output)
        else:
            torch.bmm(weights.to(slots.dtype)[:, None], slots, out=output[:, None])
        return output if addend is None else output.add_(addend)

    return combine


def sum_peers(
    output: Tensor, k: int, weights: Tensor | None = None, positions: Tensor | None = None, addend: Tensor | None = None
) -> Makers:
    """Each peer's kernel for that form, and then torch's addition if the kernel takes no addend."""
    scales = torch.ones(len(output), k, device=output.device) if weights is None else weights

    def then_add(call: Call) -> Call:
        return call if addend is None else lambda input: (call(input), output.add_(addend))

    def vllm() -> Call:
        if positions is None and weights is not None:
            from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

            return then_add(lambda input: moe_fused_mul_sum(input, weights, output))
        operators = vllm_library.operators()
        if positions is None:
            return then_add(lambda input: operators.moe_sum(input, output, None, None))
        return then_add(lambda input: operators.moe_unpermute(input, scales, positions, None, k, output))

    def sglang() -> Call:
        if output.dtype != torch.bfloat16 and (positions is not None or weights is None):
            raise NotImplementedError("it takes only bfloat16")
        if positions is not None:
            from sglang.kernels.ops.moe.moe_finalize_fuse_shared import moe_finalize_fuse_shared

            # As ours does, it overlaps the kernel before it, and reads nothing until that has ended.
            overlaps = output.is_cuda and torch.cuda.get_device_capability(output.device)[0] >= 9
            rows = positions.flatten()
            return lambda input: moe_finalize_fuse_shared(input, rows, scales, addend, k, overlaps, output, False)
        if weights is not None:
            from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum

            return then_add(lambda input: moe_fused_mul_sum(input, weights, output))
        from sglang.kernels.ops.moe.moe_topk_sum import moe_topk_sum

        return then_add(lambda input: moe_topk_sum(input, output))

    return {"vllm": vllm, "sglang": sglang}
