"""The routers that are timed: ours, unfused torch, and the peers that are installed."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.bench.timing import Call
from aiter_lite.dispatch import Routing


@dataclass(frozen=True)
class Outputs:
    weights: Tensor
    ids: Tensor
    token_expert_indices: Tensor

    @classmethod
    def poisoned(cls, tokens: int, k: int, device: torch.device) -> "Outputs":
        ids = torch.full((tokens, k), -7, dtype=torch.int32, device=device)
        return cls(torch.full((tokens, k), torch.nan, device=device), ids, ids.clone())


def ours(routing: Routing, out: Outputs) -> Call:
    weights, ids, sources, renormalize = out.weights, out.ids, out.token_expert_indices, routing.renormalize
    if routing.score == "sigmoid":
        return lambda logits: aiter_lite.topk_sigmoid(weights, ids, logits)
    return lambda logits: aiter_lite.topk_softmax(weights, ids, sources, logits, renormalize)


def unfused_torch(routing: Routing) -> Call:
    """What models do without a fused router."""

    def sigmoid(logits: Tensor) -> tuple[Tensor, Tensor]:
        values, ids = logits.topk(routing.k)
        return values.float().sigmoid(), ids.int()

    def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = logits.softmax(-1, dtype=torch.float32).topk(routing.k)
        return weights / weights.sum(-1, keepdim=True) if routing.renormalize else weights, ids.int()

    return sigmoid if routing.score == "sigmoid" else softmax


@functools.cache
def _vllm_operators() -> Any:
    """Loads vLLM's MoE library alone, from its package or from the import path; importing vLLM takes long."""
    package = importlib.util.find_spec("vllm")
    folders = [*(package.submodule_search_locations or [] if package else []), *sys.path]
    for folder in folders:
        for library in Path(folder).glob("_moe_C*.so"):
            torch.ops.load_library(str(library))
            return torch.ops._moe_C
    raise ModuleNotFoundError("No module named 'vllm'")


def _vllm(routing: Routing, out: Outputs) -> Call:
    operators, outputs = _vllm_operators(), (out.weights, out.ids, out.token_expert_indices)
    if routing.score == "sigmoid":
        return lambda logits: operators.topk_sigmoid(*outputs, logits, routing.renormalize, None, 1.0, None)
    return lambda logits: operators.topk_softmax(*outputs, logits, routing.renormalize, None, None)


def _sglang(routing: Routing, out: Outputs) -> Call:
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    # Its sigmoid needs a bias.
    bias = out.weights.new_zeros(routing.num_experts) if routing.score == "sigmoid" else None
    return lambda logits: moe_fused_gate(logits, bias, routing.k, routing.score, renormalize=routing.renormalize)


PEERS: dict[str, Callable[[Routing, Outputs], Call]] = {"vllm": _vllm, "sglang": _sglang}
