"""Reads what a model calls from its Hugging Face config.json, with the help of configs/families.toml."""

import functools
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from aiter_lite.core import arguments, inputs, names, registry, settings
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.core.models import Model
from aiter_lite.ops.routing.declaration import RouteKey

# The keys that families use for one thing, by our name for it.
KEYS = {
    "num_experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    "topk": ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_k"),
    "score": ("scoring_func", "moe_router_activation_func"),
    "renormalize": ("norm_topk_prob", "moe_renormalize"),
    "num_groups": ("n_group", "num_expert_group"),
    "topk_groups": ("topk_group",),
    "shared": ("n_shared_experts", "num_shared_experts"),
}
TEXT_MODELS = ("text_config", "llm_config", "language_config")  # where a multimodal model nests it
_OF_EXPERTS = re.compile("expert|(^|_)moe($|_)")  # in a key
_BY_HAND = "Spell its router with --op route and its samplers with --op sample,mask_logits,topk, or record a run"

Config = dict[str, Any]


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
    heeds: list[str] = field(default_factory=list)
    may_be_dense: bool = False


@functools.cache
def families() -> dict[str, Family]:
    entries = tomllib.loads((settings.CONFIGS / "families.toml").read_text(encoding="utf-8"))["family"]
    return {name: Family(**entry) for entry in entries for name in entry["types"]}


def read(path: Path, dtypes: Sequence[torch.dtype] = ()) -> list[Model]:
    """The model in each way that it may be served: transformers and the engines differ in the keys that they heed.

    Takes the file or its folder, and any dtypes to replace the file's. Raises ValueError with the file and the cause.
    """
    file = path / "config.json" if path.is_dir() else path
    try:
        levels = _levels(inputs.json_object(inputs.read(file)))
        found = _models(str(file), levels)
        dtypes = dtypes or _activations(levels)
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from error
    vocab = levels[0].get("vocab_size")  # only `tune` cares
    vocab = vocab if type(vocab) is int and vocab > 0 else None
    return [
        replace(each, vocab=vocab, dtype=dtype, activations=dtype) for each in dict.fromkeys(found) for dtype in dtypes
    ]


def _levels(outer: Config) -> list[Config]:
    """The text model's config, and then any around it."""
    for key in TEXT_MODELS:
        if not isinstance(outer.get(key), dict | None):
            raise ValueError(f'"{key}" must be an object, got {type(outer[key]).__name__}')
    return [*filter(None, map(outer.get, TEXT_MODELS)), outer]


def _activations(levels: list[Config]) -> list[torch.dtype]:
    given = [(key, level[key]) for level in levels for key in ("dtype", "torch_dtype") if level.get(key) is not None]
    try:
        dtypes = [names.dtype(f'"{key}"', value) for key, value in given]
    except ValueError as error:
        raise ValueError(f"{error}. Pass the activations' with --dtype") from error
    if not dtypes:  # loaders then go by the weights
        return [torch.bfloat16, torch.float16, torch.float32]
    # Engines serve a float32 checkpoint in 16 bits, and transformers as it is.
    return list(dict.fromkeys([*(torch.bfloat16 if dtype == torch.float32 else dtype for dtype in dtypes), *dtypes]))


def _models(name: str, levels: list[Config]) -> list[Model]:
    types = [str(level["model_type"]) for level in levels if level.get("model_type")]
    if not types:
        raise ValueError('not a model\'s config: it has no "model_type"')
    family = next(filter(None, (families().get(each.removesuffix("_text")) for each in types)), None)
    if not _has_experts(levels[-1], family):
        if len(levels) == 1 and not any("vocab" in key for key, _ in _items(levels[0])):
            raise ValueError(f'not a language model: this "{types[0]}" model has no experts and no "vocab_size"')
        return [Model(name)]
    if not family:
        known = ", ".join(sorted(families()))
        raise ValueError(f'the family "{types[0]}" is unknown, and seems to have experts. {_BY_HAND}. Known: {known}')
    config = next((level for level in levels if _key(level, "num_experts")), levels[0])
    return [_model(name, family, each) for each in (config, *_as_transformers_reads(family, config))]


def _has_experts(config: Config, family: Family | None) -> bool:
    """In doubt it has, since a folder that lacks the routers would look complete."""
    items = [(key, value) for key, value in _items(config) if value is not None]
    if counts := [value for key, value in items if key in KEYS["num_experts"]]:
        return any(count not in ((0,) if family else (0, 1)) for count in counts)
    if family and not family.may_be_dense:
        return True
    kinds = str([value for key, value in items if key in ("model_type", "architectures")])
    return "moe" in kinds.lower() or any(value and _OF_EXPERTS.search(key) for key, value in items)


def _items(config: Config) -> Iterator[tuple[str, Any]]:
    """At any depth."""
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _items(value)


def _as_transformers_reads(family: Family, config: Config) -> list[Config]:
    """Without the keys that its router passes over. Empty if it cannot run the model."""
    ignored = {"topk_method", *KEYS["score"], *(KEYS["renormalize"] if isinstance(family.renormalize, str) else ())}
    if "topk_method" in family.heeds:
        method = config.get("topk_method", "greedy")
        if method == "greedy":
            ignored |= {*KEYS["num_groups"], *KEYS["topk_groups"]}
        elif method != "group_limited_greedy":
            return []
    return [{key: value for key, value in config.items() if key in family.heeds or key not in ignored}]


def _key(config: Config, ours: str) -> str | None:
    """The file's key for one of KEYS."""
    keys = [key for key in KEYS[ours] if config.get(key) is not None]
    if other := next((key for key in keys[1:] if config[key] != config[keys[0]]), None):
        raise ValueError(f'"{keys[0]}" and "{other}" stand for one thing, but differ. {_BY_HAND}')
    return keys[0] if keys else None


def _model(name: str, family: Family, config: Config) -> Model:
    """As engines read it, which heed every key."""
    found = {ours: key for ours in KEYS if (key := _key(config, ours))}
    values = {ours: config[key] for ours, key in found.items()}
    for ours in ("num_experts", "topk"):
        if ours not in values:
            raise ValueError(f"it has none of the keys {', '.join(KEYS[ours])}")

    def spell(ours: str) -> str:
        return f'"{found.get(ours, KEYS[ours][0])}"' if ours in KEYS else ours

    options: Config = {"op": "route", "dtype": "fp32", "score": family.score}
    options |= {ours: values[ours] for ours in ("num_experts", "topk", "score") if ours in values}
    if any(key in config for key in KEYS["renormalize"]):
        # To the model's code a null is false, and "false" is true or an error.
        options["renormalize"] = arguments.flag(spell("renormalize"), values.get("renormalize", False))
    else:
        options["renormalize"] = family.renormalize in (True, "always")
    if family.groups:
        options["num_groups"] = values.get("num_groups", family.groups[0])
        options["topk_groups"] = 1 if options["num_groups"] == 1 else values.get("topk_groups", family.groups[1])
    routing = registry.parse(options, spell)
    assert isinstance(routing, RouteKey)
    shared = values.get("shared", 0) if family.shared == "fused" else 0
    return Model(
        name,
        num_experts=routing.num_experts,
        k=routing.k,
        score=routing.score,
        dtype=routing.dtype,
        num_groups=routing.num_groups,
        topk_groups=routing.topk_groups,
        bias=family.bias or config.get("topk_method") == "noaux_tc",
        renormalize=routing.renormalize,
        fused_shared=arguments.integer(spell("shared"), shared, 0, MAX_EXPERTS - routing.num_experts),
        gated_shared=family.shared == "gated",
        hashed=family.hashed,
    )
