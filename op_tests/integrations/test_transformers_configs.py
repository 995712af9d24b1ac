"""What a config.json chooses, against what transformers' own routers do with it."""

import importlib
import json

import pytest
import torch
from cache_support import chosen

from aiter_lite import Router
from aiter_lite.backends import native
from aiter_lite.core import dispatch, registry
from aiter_lite.core.target import Target
from aiter_lite.integrations._router_classes import ROUTERS
from aiter_lite.layer import hf_config
from aiter_lite.layer.config_routing import KEYS
from aiter_lite.ops.fused.declaration import GateKey

transformers = pytest.importorskip("transformers")


@pytest.fixture
def file(cache, tmp_path):
    return tmp_path / "config.json"


# Keys on which transformers, the engines and a family's defaults may disagree.
TWISTS = [
    {},
    {"norm_topk_prob": True, "topk_method": "greedy", "n_group": 4, "topk_group": 2, "dtype": "float16"},
    {"norm_topk_prob": False, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1, "dtype": "float32"},
    {"scoring_func": "sqrtsoftplus"},
]
FAMILIES = ("deepseek_v2", "deepseek_v3", "qwen3_moe")


@pytest.mark.parametrize(("family", "router_class"), [each[:2] for each in ROUTERS if each[0] in FAMILIES])
def test_a_config_chooses_the_modules_that_its_patched_router_loads(file, monkeypatch, family, router_class):
    from aiter_lite.integrations import transformers as integration

    config_class = type(transformers.AutoConfig.for_model(family).get_text_config())
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    sizes = dict.fromkeys(KEYS["num_experts"], 32) | dict.fromkeys(KEYS["k"], 4)
    saved = json.loads(config_class().to_json_string())
    saved = {key: sizes.get(key, value) for key, value in saved.items()} | {"dtype": "bfloat16"}
    loaded = []
    monkeypatch.setattr(dispatch, "target_for", lambda *_: Target("cuda", "sm_90"))
    monkeypatch.setattr(native, "load", lambda shape, *_: loaded.append(shape) or (lambda *_: True))
    monkeypatch.setattr(integration, "_GATED_DEVICES", ("cpu",))
    monkeypatch.setattr(integration, "_loads_gate", integration._loads_gate.__wrapped__)
    for twist in TWISTS:
        file.write_text(json.dumps(saved | {config_class.attribute_map.get(key, key): twist[key] for key in twist}))
        config = config_class.from_pretrained(file.parent)
        router = getattr(module, router_class)(config).eval()
        assert integration.patch(router) == 1
        with torch.no_grad(), monkeypatch.context() as unwritten:
            unwritten.setattr(torch.Tensor, "scatter_", lambda x, *_: x)  # nothing writes the ids
            router.to(config.dtype)(torch.zeros(1, config.hidden_size, dtype=config.dtype))
        built = [shape.options() for model in hf_config.read(file) for shape in registry.for_model(model)]
        assert any(isinstance(shape, GateKey) for shape in loaded)
        assert [shape.options() for shape in loaded if shape.options() not in built] == []
        loaded.clear()


def test_llama4s_nested_config(file):
    transformers.Llama4Config(dtype=torch.bfloat16).save_pretrained(file.parent)
    assert chosen("--config", file) == chosen("--model llama4-scout")


def test_qwen3_omni_gets_its_thinkers_router_and_its_talkers(file):
    thinker = {"text_config": {"num_experts": 32, "num_experts_per_tok": 4}}
    talker = {"text_config": {"num_experts": 16, "num_experts_per_tok": 2}}
    config = transformers.Qwen3OmniMoeConfig(thinker_config=thinker, talker_config=talker)
    config.to_json_file(file)
    assert {(model.num_experts, model.k, model.renormalize) for model in hf_config.read(file)} == {
        (32, 4, True),
        (16, 2, False),
    }
    assert [Router.from_config(each).k for each in (config, config.talker_config)] == [4, 2]
