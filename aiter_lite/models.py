"""The table of models, configs/models.toml, and the modules that serving a model calls."""

import functools
import tomllib
from dataclasses import dataclass

import torch

from aiter_lite import names, settings
from aiter_lite.dispatch import Aligning, Fusing, Routing, Sampling, Shape


@dataclass(frozen=True)
class Dense:
    """A model with no experts, which calls only the samplers."""

    name: str
    vocab: int | None = None
    activations: torch.dtype = torch.bfloat16

    def shapes(self) -> list[Shape]:
        return _samplers(self.activations)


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

    def shapes(self) -> list[Shape]:
        """What engines call. Some of them are one module."""
        dtypes = _dtypes(self.activations)
        return [
            *self._routers(dtypes),
            *self._fused(dtypes),
            *_samplers(self.activations),
            # With expert parallelism a rank aligns fewer experts.
            *(Aligning("moe_align", None, n) for n in (self.num_experts + (self.fused_shared or self.gated_shared), 1)),
            *(Aligning("moe_sum", dtype) for dtype in dtypes),
        ]

    def _routers(self, dtypes: list[torch.dtype]) -> list[Routing]:
        own = self.routing()
        with_num_valid, without = [own], []
        if self.bias:
            without.append(own._replace(bias=self.activations))  # cast with the rest of the model
        if self.hashed:
            with_num_valid.append(own._replace(bias=None, hashed=True).without_idle_groups())
        if self.gated_shared:
            with_num_valid.append(own._replace(num_shared=1, dialect="route"))
            without.append(own._replace(num_shared=1, dialect="aiter"))
        # SGLang's gate would be another model's if it added a softmax's bias, or ranked groups without one.
        if self.fused_shared and (self.score != "softmax" if self.bias else self.num_groups == 1):
            with_num_valid.append(own._replace(num_shared=self.fused_shared, dialect="sglang"))
        kinds = [*with_num_valid, *(router._replace(counted=True) for router in with_num_valid), *without]
        routers = [router._replace(dtype=dtype) for router in kinds for dtype in dtypes]
        if self.bias and self.score != "sqrtsoftplus":
            routers.append(own._replace(dtype=torch.float32, score="identity"))  # vLLM's grouped_topk, given scores
        return routers

    def _fused(self, dtypes: list[torch.dtype]) -> list[Fusing]:
        """Only for the model's own router, since these modules are large."""
        own = self.routing()._replace(dtype=torch.float32, dialect="route").without_idle_groups()
        # What transformers calls once a whole model is cast. Its routers with a bias keep float32 logits.
        cast = own._replace(bias=self.activations) if self.bias else own._replace(dtype=self.activations)
        return [
            *(Fusing("gate", own, self.activations, weight) for weight in dtypes),
            Fusing("gate", cast, self.activations, self.activations),
            *(Fusing("route_and_align", own._replace(dtype=dtype)) for dtype in dtypes),
        ]


def _dtypes(activations: torch.dtype) -> list[torch.dtype]:
    return list(dict.fromkeys([activations, torch.float32]))  # engines differ in what they cast


def _samplers(activations: torch.dtype) -> list[Shape]:
    return [Sampling(name, dtype) for name in ("sample", "mask_logits", "topk") for dtype in _dtypes(activations)]


@functools.cache
def table() -> dict[str, Model]:
    entries = tomllib.loads((settings.CONFIGS / "models.toml").read_text(encoding="utf-8"))
    return {
        name: Model(name, **entry | {"dtype": names.dtype(f"the dtype of {name} in models.toml", entry["dtype"])})
        for name, entry in entries.items()
    }
