"""What a config.json chooses, against what transformers' own routers do with it."""

import importlib
import json

import pytest
import torch
from adapter_support import assert_same_routing, by_id, small_bias
from cache_support import chosen
from support import randn

from aiter_lite import route
from aiter_lite.backends import native
from aiter_lite.core import dispatch, registry
from aiter_lite.core.target import Target
from aiter_lite.integrations._router_forms import ROUTERS
from aiter_lite.layer import hf_config
from aiter_lite.ops.fused.declaration import GateKey

transformers = pytest.importorskip("transformers")


@pytest.fixture
def file(cache, tmp_path):
    return tmp_path / "config.json"


@pytest.mark.slow
@pytest.mark.parametrize("flipped", [False, True], ids=["default", "flipped"])
@pytest.mark.parametrize("family", sorted(hf_config.families().keys() - {"kimi_k2", "llama4"}))
def test_each_family_routes_as_transformers_does(file, family, flipped):
    """On one shape, so that few modules are built. `flipped` turns norm_topk_prob and the groups the other way."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    config = transformers.CONFIG_MAPPING[family]().get_text_config()
    changes = dict.fromkeys(hf_config.KEYS["num_experts"], 32) | dict.fromkeys(hf_config.KEYS["topk"], 4)
    changes |= {"hidden_size": 16, "routed_scaling_factor": 1.0}
    if flipped:
        changes |= {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
        changes["norm_topk_prob"] = not getattr(config, "norm_topk_prob", False)
    for key, value in changes.items():
        if hasattr(config, key):
            setattr(config, key, value)
    file.write_text(config.to_json_string())
    model = hf_config.read(file)[-1]

    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    routers = [value for name, value in vars(module).items() if name.lower().endswith("topkrouter")]
    if not routers:
        pytest.skip("this version of transformers has no class for its router")
    router, bias = routers[0](config).requires_grad_(False), small_bias(32, "cpu")
    for seed, (name, values) in enumerate(router.state_dict().items()):
        values.copy_(bias if name.endswith("correction_bias") else randn(*values.shape, seed=seed) / 4)
    logits, *expected = router(randn(200, 16, seed=9), *([bias] if family == "minimax_m2" else []))
    if not logits.is_floating_point():  # in transformers 5.17, Granite's routers return the ids first
        logits, *expected = reversed([logits, *expected])
    options = {name: getattr(model, name) for name in ("score", "renormalize", "num_groups", "topk_groups")}
    got = route(logits, model.k, bias=bias if model.bias else None, **options)
    assert model.num_experts == 32
    assert_same_routing(by_id(*got), by_id(*expected))


# Keys on which transformers, the engines and a family's defaults may disagree.
TWISTS = [
    {},
    {"norm_topk_prob": True, "topk_method": "greedy", "n_group": 4, "topk_group": 2, "dtype": "float16"},
    {"norm_topk_prob": False, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1, "dtype": "float32"},
    {"scoring_func": "sqrtsoftplus"},
]
QUICK = ("deepseek_v2", "deepseek_v3", "qwen3_moe")


@pytest.mark.parametrize(
    ("family", "router_class"),
    [pytest.param(*each[:2], marks=[] if each[0] in QUICK else pytest.mark.slow) for each in ROUTERS],
)
def test_a_config_chooses_the_modules_that_its_patched_router_loads(file, monkeypatch, family, router_class):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    from aiter_lite.integrations import transformers as integration

    config_class = type(transformers.AutoConfig.for_model(family).get_text_config())
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    sizes = dict.fromkeys(hf_config.KEYS["num_experts"], 32) | dict.fromkeys(hf_config.KEYS["topk"], 4)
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
