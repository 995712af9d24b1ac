"""What `ragged_topk` is timed beside: plain torch, and the kernels of vLLM 0.36 and SGLang 1.0.1.

Each is given the lengths, and returns its positions in no order.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from aiter_lite.harness import vllm_library
from aiter_lite.harness.case import Makers
from aiter_lite.harness.timing import Call

MAX_COOPERATIVE_ROWS, WORKSPACE_BYTES = 64, 1 << 20  # vLLM's


def by_torch(k: int, columns: int, table: Tensor | None, page_size: int) -> Call:
    """It needs no mask, since a timed row is padded with -inf."""

    def select(scores: Tensor) -> Tensor:
        best = scores.topk(min(k, columns), sorted=False).indices
        return best if table is None else table.gather(1, best // page_size) * page_size + best % page_size

    return select


def peers(lengths: Tensor, out: Tensor, columns: int, table: Tensor | None, page_size: int) -> Makers:
    (rows, k), zeros = out.shape, torch.zeros_like(lengths)

    def sglang_decode() -> Call:
        kernels = _sglang("dsv4.topk")
        plan = kernels.plan_topk_v2(lengths)  # which the engine makes once for all layers
        return lambda x: kernels.topk_transform_paged_v2(x, lengths, table, out, page_size, plan)

    def sglang_prefill() -> Call:
        select = _sglang("dsv4.topk").topk_transform_ragged_v2
        return lambda x: select(x, lengths, out_offsets=zeros, out_indices=out)

    def sglang_fast() -> Call:
        return functools.partial(_sglang("fast_topk").fast_topk, lengths=lengths, topk=k)

    def deepselect() -> Call:
        select = _sglang("deep_select").topk
        return lambda x: select(x, k, end=lengths)

    def vllm_decode() -> Call:
        operators, workspace = vllm_library.operators("_C"), out.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        select = operators.cooperative_topk if rows <= MAX_COOPERATIVE_ROWS else operators.persistent_topk
        return lambda x: select(x, lengths, out, workspace, k, columns)

    def vllm_prefill() -> Call:
        select = vllm_library.operators("_C").top_k_per_row_prefill
        return lambda x: select(x, zeros, lengths, out, rows, *x.stride(), k)

    unpaged = [sglang_prefill, sglang_fast, deepselect, vllm_decode, vllm_prefill]
    return {make.__name__: make for make in [sglang_decode, *unpaged * (table is None)]}


def _sglang(name: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.attention.{name}")
