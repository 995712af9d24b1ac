"""The table of models, configs/models.toml, and the modules that serving a model calls."""

import functools
import tomllib
from dataclasses import dataclass, replace

import torch

from aiter_lite import settings
from aiter_lite.dispatch import Aligning, Routing, Sampling, Shape


@dataclass(frozen=True)
class Model:
    """One entry of the table, whose header explains the fields."""

    name: str
    num_experts: int
    k: int
    score: str
    dtype: torch.dtype
    num_groups: int = 1
    topk_groups: int = 1
    bias: bool = False
    renormalize: bool = False
    scale: float = 1.0
    vocab: int | None = None
    fused_shared: int = 0
    gated_shared: bool = False
    hashed: bool = False
    activations: torch.dtype = torch.bfloat16

    def routing(self) -> Routing:
        """The module that `route` loads for this model."""
        bias = torch.float32 if self.bias else None
        plain = Routing(self.dtype, self.num_experts, self.k, self.score, self.renormalize, bias)
        return plain._replace(num_groups=self.num_groups, topk_groups=self.topk_groups)

    def served_in(self, activations: torch.dtype) -> "Model":
        """A gate that gives float32 logits to a 16-bit model keeps doing so."""
        return replace(
            self, dtype=activations if self.dtype == self.activations else self.dtype, activations=activations
        )

    def shapes(self) -> list[Shape]:
        """All that an engine calls. Some of them are one module."""
        dtypes = list(dict.fromkeys([self.dtype, self.activations, torch.float32]))  # engines differ in what they cast
        return [
            *self._routers(dtypes),
            *(Sampling(operator, dtype) for operator in ("sample", "mask_logits", "topk") for dtype in dtypes),
            # With expert parallelism a rank aligns fewer experts.
            *(Aligning("moe_align", None, n) for n in (self.num_experts + (self.fused_shared or self.gated_shared), 1)),
            *(Aligning("moe_sum", dtype) for dtype in dtypes),
        ]

    def _routers(self, dtypes: list[torch.dtype]) -> list[Routing]:
        own = self.routing()
        paddable = [own._replace(dtype=dtype) for dtype in dtypes]
        others = []
        if self.bias:
            others.append(own._replace(dtype=self.activations, bias=self.activations))  # as aiter's callers cast it
        if self.bias and self.score != "sqrtsoftplus":
            others.append(own._replace(score="identity"))  # vLLM's grouped_topk, given scores
        if self.hashed:
            paddable.append(own._replace(bias=None, hashed=True).without_idle_groups())
        if self.gated_shared:
            paddable.append(own._replace(num_shared=1, dialect="route"))
            others.append(own._replace(num_shared=1, dialect="aiter"))
        # SGLang's gate would be another model's if it added a softmax's bias, or ranked groups without one.
        if self.fused_shared and (self.score != "softmax" if self.bias else self.num_groups == 1):
            paddable.append(own._replace(num_shared=self.fused_shared, dialect="sglang"))
        return [router._replace(counted=counted) for router in paddable for counted in (False, True)] + others


@functools.cache
def table() -> dict[str, Model]:
    entries = tomllib.loads((settings.CONFIGS / "models.toml").read_text(encoding="utf-8"))
    return {name: Model(name, **entry | {"dtype": getattr(torch, entry["dtype"])}) for name, entry in entries.items()}
