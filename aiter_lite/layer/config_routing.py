"""Reads a model's routing from the keys of its config and the defaults of its family."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiter_lite.core import arguments, names
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.layer import families
from aiter_lite.layer.config_files import Config
from aiter_lite.layer.families import Family
from aiter_lite.ops.routing.declaration import SCORES, check_groups, check_k

# The keys that families use for one thing, by our name for it. Each family has its own for the scale.
KEYS = {
    "num_experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    "k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("moe_k", "moe_topk", "moe_top_k", "top_k_experts"),
    ),
    "score": (
        *("scoring_func", "score_func", "score_function"),
        *("moe_router_activation_func", "moe_router_activation", "expert_selection_fn"),
    ),
    "renormalize": (
        *("norm_topk_prob", "moe_renormalize", "route_norm"),
        *("norm_expert_weight", "moe_normalize_expert_weights"),
    ),
    "bias": ("use_expert_bias", "moe_router_enable_expert_bias", "use_moe_router_bias", "use_routing_bias"),
    "num_groups": ("n_group", "num_expert_group", "num_expert_groups"),
    "topk_groups": ("topk_group", "num_expert_groups_per_tok"),
    "shared": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "softcap": ("moe_router_logit_softcapping",),
    "zero_experts": ("zero_expert_num",),
    "logit_scale": ("output_multiplier",),
}
_ENGINES_HEED = ("score", "renormalize", "bias")
_OF_EXPERTS = re.compile("expert|(^|_)moe($|_)")  # in a key


class UnreadableRouterError(ValueError):
    """The config may be sound, but does not give one router that `route` can express."""


@dataclass(frozen=True)
class Routing:
    """As for `Router`, but `bias` says whether there is one. The table of families explains the last two."""

    num_experts: int
    k: int
    score: str
    renormalize: bool
    scale: float
    num_groups: int
    topk_groups: int
    softcap: float
    bias: bool
    shared: int
    logit_scale: float


def family_of(levels: Sequence[Config]) -> Family | None:
    """None for a dense model."""
    types = [str(level["model_type"]) for level in levels if level.get("model_type")]
    if not types:
        raise ValueError('not a model\'s config: it has no "model_type"')
    # From outside in, since a multimodal model's code decides how its language model's keys are read.
    family = next(filter(None, map(families.named, reversed(types))), None)
    if not (_has_experts(levels[0], family) if family and families.named(types[0]) else _seems_sparse(levels[-1])):
        return None
    if not family:
        known = ", ".join(sorted(name for name, each in families.table().items() if not each.refused))
        raise UnreadableRouterError(f'the family "{types[0]}" is unknown, and seems to have experts (known: {known})')
    if family.refused:
        raise UnreadableRouterError(f'route cannot express the family "{family.name}": {family.refused}')
    return family


def readings(family: Family, levels: Sequence[Config], sizes: Config | None = None) -> tuple[Routing, Routing]:
    """The routing of the model's own code, and that of engines, which heed more keys.

    `sizes` has one layer's "num_experts" and "k", for a model whose layers differ.
    """
    config = next((level for level in levels if _present(level, KEYS["num_experts"])), levels[0])
    method = config.get("topk_method", "greedy")
    keys, heeded = _Keys(family, config, sizes or {}), set(family.heeds)
    engines = _routing(keys, heeded.union(_ENGINES_HEED), method == "noaux_tc")
    if "topk_method" in heeded:
        if method == "greedy":
            heeded.remove("groups")
        elif method != "group_limited_greedy":  # which transformers cannot run
            return engines, engines
    return _routing(keys, heeded, False), engines


def items(config: Config) -> Iterator[tuple[str, Any]]:
    """At any depth."""
    for key, value in config.items():
        yield str(key), value
        if isinstance(value, Mapping):
            yield from items(value)


def _has_experts(config: Config, family: Family) -> bool:
    if family.switch and not arguments.flag(f'"{family.switch}"', config.get(family.switch) or False):
        return False
    counts = [config[key] for key in _present(config, KEYS["num_experts"])]
    if family.may_be_dense:
        layers = config.get("layers_block_type") or config.get("hybrid_override_pattern")
        if not (any(layer in ("moe", "E") for layer in layers) if layers else counts):
            return False
    return not counts or any(count not in range(family.least_experts) for count in counts)


def _seems_sparse(config: Config) -> bool:
    """In doubt it does, since a folder that lacks the routers would look complete."""
    found = [(key, value) for key, value in items(config) if value is not None]
    if counts := [value for key, value in found if key in KEYS["num_experts"]]:
        return any(count not in (0, 1) for count in counts)
    kinds = str([value for key, value in found if key in ("model_type", "architectures")])
    return "moe" in kinds.lower() or any(value and _OF_EXPERTS.search(key) for key, value in found)


def _present(config: Config, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if config.get(key) is not None]


@dataclass(frozen=True)
class _Keys:
    family: Family
    config: Config
    sizes: Config

    def get(self, ours: str, null: object, is_heeded: bool = True) -> tuple[str, Any]:
        """The name to blame, and the value. `null` is what a null means, which is seldom the family's default."""
        keys = (self.family.scale_keys if ours == "scale" else KEYS[ours]) if is_heeded else ()
        if not (found := _present(self.config, keys)):
            value = null if any(key in self.config for key in keys) else getattr(self.family, ours)
            return f'"{keys[0]}"' if keys else ours, value
        first, value = found[0], self.config[found[0]]
        if other := next((key for key in found[1:] if self.config[key] != value), None):
            raise UnreadableRouterError(f'"{first}" and "{other}" stand for one thing, but differ')
        if isinstance(value, list) and value and ours in ("num_experts", "k", "shared"):  # by layer or by modality
            if ours in self.sizes:
                return ours, self.sizes[ours]
            if any(each != value[0] for each in value):
                raise UnreadableRouterError(f'"{first}" differs between the layers, so there is no one router')
            value = value[0]
        return f'"{first}"', value

    def size(self, ours: str) -> tuple[str, Any]:
        if not (_present(self.config, KEYS[ours]) or self.get(ours, None)[1]):
            raise ValueError(f"it has none of the keys {', '.join(KEYS[ours])}")
        return self.get(ours, None)


def _routing(keys: _Keys, heeded: Collection[str], has_bias: bool) -> Routing:
    family = keys.family

    def get(ours: str, null: object) -> tuple[str, Any]:
        return keys.get(ours, null, ours in heeded)

    experts = arguments.integer(*keys.size("num_experts"), 1, MAX_EXPERTS)
    experts += arguments.integer(*get("zero_experts", 0), 0, MAX_EXPERTS - experts)
    k_name, k = keys.size("k")
    k = check_k(k_name, k, experts)

    groups_name, groups = keys.get("num_groups", 1, "groups" in heeded)
    kept_name, kept = keys.get("topk_groups", None, "groups" in heeded and groups not in (0, 1))
    if groups in (0, 1):
        groups = kept = 1
    check_groups({"k": k_name, "num_groups": groups_name, "topk_groups": kept_name}, experts, k, groups, kept)
    if groups == kept:
        groups = kept = 1

    # To a model's code a null is false, and "false" is true or an error.
    bias, renormalize = (arguments.flag(*get(ours, False)) for ours in ("bias", "renormalize"))
    score_name, score = get("score", family.score)
    if score == "noaux_tc":  # dots1's configs have the method of picking here
        score = family.score
    if bias and family.biased_score and not _present(keys.config, KEYS["score"]):
        score = family.biased_score
    score = arguments.one_of(score_name, names.word(score) if isinstance(score, str) else score, SCORES)
    return Routing(
        num_experts=experts,
        k=k,
        score=score,
        renormalize=renormalize or (family.softmax_of_picks and score == "softmax"),
        scale=arguments.finite(*keys.get("scale", 1.0 if family.scale == 1 else None)),  # else a null is ambiguous
        num_groups=groups,
        topk_groups=kept,
        softcap=max(arguments.finite(*get("softcap", 0.0)), 0.0),
        bias=bias or has_bias or (family.groups_by_pair and groups > 1),  # with zeros, `route` ranks groups so too
        shared=arguments.integer(*keys.get("shared", 0), 0, MAX_EXPERTS - experts),
        logit_scale=arguments.finite(*get("logit_scale", None)),
    )
