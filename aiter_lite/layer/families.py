"""The families of MoE models, from configs/families.toml."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass

from aiter_lite.core import settings


@dataclass(frozen=True)
class Family:
    """One type of the table, whose header explains the fields."""

    name: str
    num_experts: int = 0  # 0 for no default, as for k
    k: int = 0
    score: str = "softmax"
    renormalize: bool = False
    scale: float = 1.0
    num_groups: int = 1
    topk_groups: int = 1
    softcap: float = 0.0
    bias: bool = False
    shared: int = 0
    zero_experts: int = 0
    logit_scale: float = 1.0
    heeds: Sequence[str] = ()
    scale_keys: Sequence[str] = ()
    biased_score: str = ""
    softmax_of_picks: bool = False
    groups_by_pair: bool = False
    expert_scale: str = ""
    gated_shared: bool = False
    hashed: bool = False
    sparse_attention: bool = False
    switch: str = ""
    least_experts: int = 1
    may_be_dense: bool = False
    refused: str = ""


@functools.cache
def table() -> dict[str, Family]:
    found = {}
    for kind in tomllib.loads((settings.CONFIGS / "families.toml").read_text(encoding="utf-8"))["family"]:
        for name, own in kind.pop("types").items():
            found[name] = Family(name, **kind | own)
    return found


def named(model_type: str) -> Family | None:
    return table().get(model_type.removesuffix("_text"))
