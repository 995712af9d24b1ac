"""Reads a model's router from its Hugging Face config.json, with the help of configs/families.toml."""

import functools
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from aiter_lite import inputs, settings, shapes
from aiter_lite.dispatch import Routing
from aiter_lite.models import Model
from aiter_lite.ops import arguments
from aiter_lite.ops.module_gate import MOST_EXPERTS

# The keys that families use for one thing, by our name for it. The first that is there counts.
KEYS = {
    "num_experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    "topk": ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_k"),
    "score": ("scoring_func",),
    "renormalize": ("norm_topk_prob", "moe_renormalize"),
    "num_groups": ("n_group", "num_expert_group"),
    "topk_groups": ("topk_group",),
    "shared": ("n_shared_experts", "num_shared_experts"),
    "dtype": ("dtype", "torch_dtype"),
}
TEXT_MODELS = ("text_config", "llm_config", "language_config")  # where a multimodal model nests it


@dataclass(frozen=True)
class Family:
    """One entry of the table, whose header explains the fields."""

    types: list[str]
    score: str
    renormalize: bool | str
    bias: bool = False
    groups: list[int] | None = None
    shared: str | None = None
    hashed: bool = False


@functools.cache
def families() -> dict[str, Family]:
    entries = tomllib.loads((settings.CONFIGS / "families.toml").read_text(encoding="utf-8"))["family"]
    return {name: Family(**entry) for entry in entries for name in entry["types"]}


def read(path: Path) -> Model:
    """Takes the file or its folder. Raises ValueError with the file and the cause."""
    file = path / "config.json" if path.is_dir() else path
    try:
        return _model(str(file), inputs.json_object(inputs.read(file)))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from error


def _model(name: str, outer: dict[str, Any]) -> Model:
    levels = [outer]
    for key in TEXT_MODELS:
        if isinstance(nested := outer.get(key), dict):
            levels.append(nested)
        elif nested is not None:
            raise ValueError(f'"{key}" must be an object, got {type(nested).__name__}')
    config = {key: value for level in levels for key, value in level.items() if value is not None}
    found = {ours: key for ours, keys in KEYS.items() for key in reversed(keys) if key in config}
    values = {ours: config[key] for ours, key in found.items()}
    family = _family(levels)
    for ours in ("num_experts", "topk"):
        if ours not in values:
            raise ValueError(f"it has none of the keys {', '.join(KEYS[ours])}")
    if values["num_experts"] == 0:
        raise ValueError(f'not an MoE: "{found["num_experts"]}" is 0. For its samplers, use --op')

    def spell(ours: str) -> str:
        return f'"{found.get(ours, KEYS[ours][0])}"' if ours in KEYS else ours

    routing = _routing(family, config, values, spell)
    # Engines serve a float32 checkpoint in 16 bits, and float32 is always built.
    activations = torch.float16 if values.get("dtype") == "float16" else torch.bfloat16
    shared = values.get("shared", 0) if family.shared == "fused" else 0
    return Model(
        name,
        num_experts=routing.num_experts,
        k=routing.k,
        score=routing.score,
        dtype=activations,
        num_groups=routing.num_groups,
        topk_groups=routing.topk_groups,
        bias=family.bias or config.get("topk_method") == "noaux_tc",
        renormalize=routing.renormalize,
        fused_shared=arguments.integer(spell("shared"), shared, 0, MOST_EXPERTS - routing.num_experts),
        gated_shared=family.shared == "gated",
        hashed=family.hashed,
        activations=activations,
    )


def _family(levels: list[dict[str, Any]]) -> Family:
    """The text model's type counts before that of a model around it."""
    types = [str(level["model_type"]) for level in reversed(levels) if level.get("model_type")]
    if not types:
        raise ValueError('not a model\'s config: it has no "model_type"')
    if not _has_experts(levels[0]):
        raise ValueError(f'not an MoE: this "{types[0]}" model has no experts. For its samplers, use --op')
    for name in types:
        if family := families().get(name.removesuffix("_text")):
            return family
    raise ValueError(
        f'the family "{types[0]}" is unknown. Spell its router with --op route, or record a run. '
        f"Known: {', '.join(sorted(families()))}"
    )


def _has_experts(config: dict[str, Any]) -> bool:
    """By the keys alone, so that it also tells for an unknown family."""
    return any(
        _has_experts(value) if isinstance(value, dict) else key.endswith(("experts", "experts_per_tok")) and value
        for key, value in config.items()
    )


def _routing(family: Family, config: dict[str, Any], values: dict[str, Any], spell: Callable[[str], str]) -> Routing:
    options = {"op": "route", "dtype": "fp32", "score": family.score}
    options |= {name: values[name] for name in ("num_experts", "topk", "score") if name in values}
    fixed = isinstance(family.renormalize, str)
    steps = {"renormalize": family.renormalize == "always" if fixed else values.get("renormalize", family.renormalize)}
    if family.groups and config.get("topk_method") != "greedy":
        steps["num_groups"] = values.get("num_groups", family.groups[0])
        steps["topk_groups"] = 1 if steps["num_groups"] == 1 else values.get("topk_groups", family.groups[1])
    routing = shapes.parse(options | steps, spell)
    assert isinstance(routing, Routing)
    return routing
