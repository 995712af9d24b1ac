"""What every router in a comparison is given besides the logits: one layer's options, and outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aiter_lite.bench.logits import MOST_LOGITS
from aiter_lite.dispatch import Routing

TABLE_ROWS = 129280  # of a hash table: DeepSeek-V4's vocabulary
MOST_HASHED_K = MOST_LOGITS // TABLE_ROWS


@dataclass(frozen=True)
class Layer:
    routing: Routing
    scale: float = 1.0
    bias: Tensor | None = None
    hash_table: Tensor | None = None
    token_ids: Tensor | None = None

    @classmethod
    def seeded(cls, routing: Routing, scale: float, tokens: int, device: torch.device) -> "Layer":
        generator, experts = torch.Generator().manual_seed(1), routing.num_experts
        if routing.bias is not None:
            return cls(routing, scale, (torch.randn(experts, generator=generator) * 0.1).to(device, routing.bias))
        if not routing.hashed:
            return cls(routing, scale)
        # Each row is a run of one shuffle, so its experts are distinct.
        runs = torch.randperm(experts, generator=generator).int().repeat(2).unfold(0, routing.k, 1)
        table = runs[torch.randint(experts, (TABLE_ROWS,), generator=generator)]
        token_ids = torch.randint(TABLE_ROWS, (tokens,), generator=generator, dtype=torch.int32)
        return cls(routing, scale, None, table.contiguous().to(device), token_ids.to(device))

    def options(self) -> dict[str, Any]:
        """The keywords of `route`, and of its reference."""
        fixed = {name: getattr(self.routing, name) for name in ("score", "renormalize", "num_groups", "topk_groups")}
        return fixed | {name: value for name, value in vars(self).items() if name != "routing"}


@dataclass(frozen=True)
class Outputs:
    weights: Tensor
    ids: Tensor
    token_expert_indices: Tensor

    @classmethod
    def poisoned(cls, tokens: int, k: int, device: torch.device) -> "Outputs":
        ids = torch.full((tokens, k), -7, dtype=torch.int32, device=device)
        return cls(torch.full((tokens, k), torch.nan, device=device), ids, ids.clone())
