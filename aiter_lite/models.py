"""The table of models, configs/models.toml: the shapes to benchmark and prebuild."""

import functools
import tomllib
from dataclasses import dataclass

import torch

from aiter_lite import settings
from aiter_lite.dispatch import Routing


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

    def routing(self) -> Routing:
        """The module that `route` loads for this model."""
        bias = torch.float32 if self.bias else None
        plain = Routing(self.dtype, self.num_experts, self.k, self.score, self.renormalize, bias)
        return plain._replace(num_groups=self.num_groups, topk_groups=self.topk_groups)


@functools.cache
def table() -> dict[str, Model]:
    entries = tomllib.loads((settings.CONFIGS / "models.toml").read_text(encoding="utf-8"))
    return {name: Model(name, **entry | {"dtype": getattr(torch, entry["dtype"])}) for name, entry in entries.items()}
