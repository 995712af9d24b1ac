"""A model as far as selection goes, and the table of them, configs/models.toml."""

import functools
import tomllib
from dataclasses import dataclass

import torch

from aiter_lite.core import names, settings


@dataclass(frozen=True)
class Model:
    """The header of configs/models.toml explains the fields. A dense model has no experts."""

    name: str
    num_experts: int = 0
    k: int = 0
    score: str = ""
    dtype: torch.dtype = torch.float32
    num_groups: int = 1
    topk_groups: int = 1
    bias: bool = False
    renormalize: bool = False
    scale: float = 1.0
    vocab: int | None = None
    fused_shared: int = 0
    gated_shared: bool = False
    hashed: bool = False
    capped: bool = False
    sparse_attention: bool = False
    activations: torch.dtype = torch.bfloat16

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those in which its tensors may come, since engines differ in what they cast."""
        return list(dict.fromkeys([self.activations, torch.float32]))


@functools.cache
def table() -> dict[str, Model]:
    entries = tomllib.loads((settings.CONFIGS / "models.toml").read_text(encoding="utf-8"))
    return {
        name: Model(name, **entry | {"dtype": names.dtype(f"the dtype of {name} in models.toml", entry["dtype"])})
        for name, entry in entries.items()
    }
