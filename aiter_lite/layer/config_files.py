"""Opens a model's config, and finds the language model in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiter_lite.core import inputs

Config = Mapping[str, Any]

TEXT_MODELS = ("text_config", "llm_config", "language_config", "thinker_config")  # where a multimodal model nests it
_FILES = ("config.json", "params.json")
# Forms of Mistral's router that no engine implements, so that what they compute is not known.
_USUAL_MISTRAL = {"renorm_strategy": "WEIGHTS", "use_load_balancing_bias": False}


def file_at(path: Path) -> Path:
    """The path itself, or the config in that folder."""
    if not path.is_dir():
        return path
    return next((path / name for name in _FILES if (path / name).exists()), path / _FILES[0])


def load(file: Path) -> Config:
    return inputs.json_object(inputs.read(file))


def levels(outer: Config) -> list[Config]:
    """The language model's config, with its experts' keys at the top, and then those around it."""
    if inner := next(filter(None, [section(outer, key) for key in TEXT_MODELS]), None):
        return [*levels(inner), outer]
    if "dim" in outer and "n_layers" in outer and outer.get("model_type") in (None, "transformer"):
        return [_of_mistral(outer)]
    return [{**section(outer, "ffn_config"), **outer} if outer.get("model_type") == "dbrx" else outer]


def section(config: Config, key: str) -> Config:
    """Empty if there is none."""
    if not isinstance(found := config.get(key), Mapping | None):
        raise ValueError(f'"{key}" must be an object, got {type(found).__name__}')
    return found or {}


def _of_mistral(params: Config) -> Config:
    moe = section(params, "moe")
    for key, usual in _USUAL_MISTRAL.items():
        if moe.get(key) not in (None, usual):
            raise ValueError(f'a router whose "{key}" is {moe[key]!r} is unknown: only {usual!r} is known')
    return {**params, **moe, "model_type": "params.json" if moe else "transformer"}
