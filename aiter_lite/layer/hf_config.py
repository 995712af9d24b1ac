"""What a model's config means for `Router.from_config`, and for `prebuild --config`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from aiter_lite.core import names
from aiter_lite.core.models import Model
from aiter_lite.layer import config_files, config_routing
from aiter_lite.layer.config_files import Config
from aiter_lite.layer.config_routing import Routing, UnreadableRouterError
from aiter_lite.layer.families import Family

_ARGUMENTS = ("num_experts", "k", "score", "renormalize", "scale", "num_groups", "topk_groups", "softcap")
_BY_HAND = "Spell its router with --op route and its samplers with --op sample,mask_logits,topk, or record a run"


def router_arguments(config: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `Router` for a config object, a mapping or a path. `options` replace the config's."""
    file = config_files.file_at(Path(config).expanduser()) if isinstance(config, str | os.PathLike) else None
    given = {} if file else _as_mapping(config)
    try:
        levels = config_files.levels(config_files.load(file) if file else given)
        if not (family := config_routing.family_of(levels)):
            raise ValueError("the model is dense, so it has no router")
        own, engines = config_routing.readings(family, levels, options)
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{file or 'config'}: {error}") from error
    _require_learned(family, own, options)
    _require_plain_logits_and_weights(family, own, options)
    found = {name: getattr(own, name) for name in _ARGUMENTS}
    if options.get("shared_weight") is not None and "num_shared_experts" not in options:
        if not own.shared:
            raise ValueError(
                f'shared_weight needs num_shared_experts, as this "{family.name}" config counts no shared experts'
            )
        found["num_shared_experts"] = own.shared
    for name in _ARGUMENTS:
        if name not in options and found[name] != (other := getattr(engines, name)):
            warnings.warn(
                f'This "{family.name}" config asks for {name}={other!r}, which engines heed and transformers does not. '
                f"The router has transformers' {name}={found[name]!r}: pass {name} to choose",
                stacklevel=3,
            )
    return found | dict(options)


def _as_mapping(config: Any) -> Config:
    if isinstance(config, Mapping):
        return config
    if isinstance(config, type) or not hasattr(config, "to_dict"):
        raise TypeError(f"config must be a transformers config, a dict or a path, got {type(config).__name__}")
    return dict(config.to_dict())


def _require_learned(family: Family, routing: Routing, options: Mapping[str, Any]) -> None:
    """A router without them would run, and pick other experts."""
    has_bias, has_table = (options.get(name) is not None for name in ("bias", "hash_table"))
    if family.hashed:
        if has_bias == has_table:
            raise ValueError(
                f'a "{family.name}" router needs either hash_table, in a hash layer, or bias, in any other: '
                f"got {'both' if has_bias else 'neither'}"
            )
    elif routing.bias and not has_bias:
        if family.groups_by_pair:
            raise ValueError(
                f'"{family.name}" ranks groups by their two best scores, as route does with a bias: '
                f"pass bias=torch.zeros({routing.num_experts}), on the logits' device"
            )
        raise ValueError(
            f'"{family.name}" picks its experts with a learned bias, which is not in the config: '
            f"pass the layer's as bias, with shape [{routing.num_experts}]"
        )


def _require_plain_logits_and_weights(family: Family, routing: Routing, options: Mapping[str, Any]) -> None:
    """`route` lacks these factors, but each can be folded into a weight matrix. The caller must show that it knows."""
    if family.expert_scale and "scale" not in options:
        raise ValueError(
            f'"{family.name}" multiplies each weight by its expert\'s {family.expert_scale}, and a Router does not. '
            "Apply that yourself, or fold it into the experts' down projections, and pass scale=1.0"
        )
    if routing.logit_scale != 1:
        raise ValueError(
            f'"{family.name}" multiplies its logits by "output_multiplier", and a Router does not. '
            "Apply that yourself, or fold it into the router's weight, and pass a config in which it is 1"
        )


def read(path: Path, dtypes: Sequence[torch.dtype] = ()) -> list[Model]:
    """The model in each way that it may be served: transformers and the engines differ in the keys that they heed.

    Takes the file or its folder, and any dtypes to replace the file's. Raises ValueError with the file and the cause.
    """
    file = config_files.file_at(path)
    try:
        levels = config_files.levels(config_files.load(file))
        found = _models(str(file), levels)
        if talker := config_files.section(levels[-1], "talker_config"):  # Qwen3-Omni speaks with experts of its own
            found += _moe_models(str(file), config_files.levels({"model_type": "talker", **talker}))
        dtypes = dtypes or _activations(levels)
    except UnreadableRouterError as error:
        raise ValueError(f"{file}: {error}. {_BY_HAND}") from error
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from error
    vocab = levels[0].get("vocab_size")  # only `tune` cares
    vocab = vocab if type(vocab) is int and vocab > 0 else None
    has_indexer = any(key == "index_topk" and value for key, value in config_routing.items(levels[-1]))
    found = [replace(each, vocab=vocab, sparse_attention=each.sparse_attention or has_indexer) for each in found]
    return [replace(each, dtype=dtype, activations=dtype) for each in dict.fromkeys(found) for dtype in dtypes]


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
    if found := _moe_models(name, levels):
        return found
    if len(levels) == 1 and not any("vocab" in key for key, _ in config_routing.items(levels[0])):
        kind = levels[0]["model_type"]
        raise ValueError(f'not a language model: this "{kind}" model has no experts and no "vocab_size"')
    return [Model(name)]


def _moe_models(name: str, levels: list[Config]) -> list[Model]:
    if not (family := config_routing.family_of(levels)):
        return []
    own, engines = config_routing.readings(family, levels)
    return [
        Model(
            name,
            num_experts=routing.num_experts,
            k=routing.k,
            score=routing.score,
            num_groups=routing.num_groups,
            topk_groups=routing.topk_groups,
            bias=routing.bias,
            renormalize=routing.renormalize,
            fused_shared=routing.shared,
            gated_shared=family.gated_shared,
            hashed=family.hashed,
            capped=capped,
            sparse_attention=family.sparse_attention,
        )
        for routing in (engines, own)
        for capped in (bool(routing.softcap), False)  # a patched router caps the logits itself, as it returns them
    ]
