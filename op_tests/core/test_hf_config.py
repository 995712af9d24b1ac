"""Reading a model's router from its config.json."""

import importlib
import json

import pytest
import torch
from adapter_support import assert_same_routing, by_id, small_bias
from cache_support import chosen, command, refusal
from support import randn

from aiter_lite import hf_config, inputs, route
from aiter_lite.dispatch import Fusing
from aiter_lite.integrations._router_forms import ROUTERS
from aiter_lite.models import Dense
from aiter_lite.ops import loading
from aiter_lite.target import Target

QWEN = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
QWEN |= {"torch_dtype": "bfloat16"}
LLAMA = {"model_type": "llama", "vocab_size": 32000, "dtype": "bfloat16"}
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1}
DEEPSEEK |= {"n_group": 8, "topk_group": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "dtype": "bfloat16"}


@pytest.fixture
def file(cache, tmp_path):
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (json.dumps(QWEN), "qwen3"),
        ("\ufeff" + json.dumps(QWEN, indent=2).replace("\n", "\r\n"), "qwen3"),
        (json.dumps({"model_type": "some_vl", "dtype": None, "text_config": QWEN, "vision_config": {}}), "qwen3"),
        (json.dumps(QWEN | {"text_config": None, "n_routed_experts": None}), "qwen3"),
        (json.dumps(DEEPSEEK), "deepseek-v3"),
        (
            json.dumps(
                {
                    "model_type": "vl",
                    "language_config": DEEPSEEK | {"model_type": "deepseek_v2", "norm_topk_prob": True},
                }
            ),
            "deepseek-v3",
        ),
        (json.dumps(DEEPSEEK | {"model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1}), "kimi-k2"),
    ],
    ids=["plain", "Windows", "nested", "nulls", "deepseek", "a bias by its method", "kimi"],
)
def test_a_config_or_its_folder_builds_what_the_tables_model_does(file, text, name):
    file.write_bytes(text.encode())
    assert chosen("--config", file) == chosen("--config", file.parent) == chosen("--model", name)


def shapes_of(file, config):
    file.write_text(json.dumps(config))
    return {shape for model in hf_config.read(file) for shape in model.shapes()}


@pytest.mark.parametrize(
    ("dtype", "activations"),
    [
        *((spelling, {torch.float16}) for spelling in ("float16", "torch.float16", "half", "FP16")),
        ("float32", {torch.bfloat16, torch.float32}),
        (None, {torch.bfloat16, torch.float16, torch.float32}),
    ],
)
def test_the_activations_dtype(file, dtype, activations):
    config = {"model_type": "vl", "torch_dtype": dtype, "text_config": QWEN | {"torch_dtype": None}}
    assert {shape.hidden for shape in shapes_of(file, config) if getattr(shape, "hidden", None)} == activations


def test_the_flag_replaces_any_dtype(file):
    file.write_text(json.dumps(QWEN | {"torch_dtype": "auto"}))
    assert chosen("--dtype fp16 --config", file) == chosen("--model qwen3 --dtype fp16")


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        {"model_type": "gemma3", "dtype": "bfloat16", "text_config": {"model_type": "gemma3_text"}},
        LLAMA | {"model_type": "gemma4_text", "enable_moe_block": False, "num_experts": None},
        LLAMA | {"model_type": "granitemoehybrid", "num_local_experts": 0, "num_experts_per_tok": 0},
        LLAMA | {"model_type": "nemotron_h"},
        LLAMA | {"num_experts": 1, "moe_topk": 1},
    ],
)
def test_a_dense_model_gets_the_samplers_that_an_moe_model_does(file, config):
    assert shapes_of(file, config) == {shape for shape in shapes_of(file, QWEN) if "sample" in shape.query().module}


def test_prebuild_says_that_it_took_a_model_for_dense(file):
    file.write_text(json.dumps(LLAMA))
    assert hf_config.read(file) == [Dense(str(file), vocab=32000)]
    assert chosen("--config", file) == chosen("--op sample,mask_logits,topk --dtype bf16,fp32")
    assert (
        command("prebuild --check --config", file).err == f"{file} has no experts, so only its samplers are chosen.\n"
    )


@pytest.mark.parametrize(
    ("change", "field", "engines", "transformers"),
    [
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "renormalize", True, False),
        ({"model_type": "deepseek_v2", "topk_method": "greedy"}, "num_groups", 8, 1),
        ({"model_type": "deepseek_v4", "norm_topk_prob": False}, "renormalize", False, True),
        ({"model_type": "qwen3_5_moe", "norm_topk_prob": False}, "renormalize", False, True),
        ({"scoring_func": "softmax"}, "score", "softmax", "sigmoid"),
        ({"norm_topk_prob": None}, "renormalize", False, False),
    ],
)
def test_both_routers_are_built_where_engines_and_transformers_differ(file, change, field, engines, transformers):
    file.write_text(json.dumps(DEEPSEEK | {"topk_method": "group_limited_greedy"} | change))
    assert {getattr(model, field) for model in hf_config.read(file)} == {engines, transformers}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "not valid JSON"),
        ('{\n"model_type": "mixtral"\n"x": 1}', "not valid JSON (Expecting ',' delimiter: line 3, column 1)"),
        ("[]", "not a JSON object"),
        ({}, 'not a model\'s config: it has no "model_type"'),
        ({"model_type": "vit"}, 'not a language model: this "vit" model has no experts and no "vocab_size"'),
        (QWEN | {"torch_dtype": "float8_e4m3fn"}, "\"torch_dtype\" must be fp32, fp16 or bf16, got 'float8_e4m3fn'"),
        (LLAMA | {"dtype": "auto"}, '"dtype" must be'),
        (LLAMA | {"model_type": "mixtral"}, "it has none of the keys n_routed_experts"),
        *(
            (LLAMA | sign, 'the family "llama" is unknown, and seems to have experts')
            for sign in [
                {"moe_topk": [8, 8]},
                {"num_experts": [64, 64]},
                {"expert_count": 8},
                {"thinker_config": {"text_config": {"n_experts": 8}}},
                {"architectures": ["LlamaMoEForCausalLM"]},
            ]
        ),
        (QWEN | {"num_local_experts": 64}, '"num_experts" and "num_local_experts" stand for one thing, but differ'),
        (QWEN | {"model_type": "novel_moe"}, 'the family "novel_moe" is unknown'),
        ({"model_type": "dbrx", "ffn_config": {"moe_num_experts": 16}}, 'the family "dbrx" is unknown'),
        (QWEN | {"text_config": "qwen"}, '"text_config" must be an object, got str'),
        (QWEN | {"num_experts_per_tok": None}, "it has none of the keys num_experts_per_tok"),
        (QWEN | {"num_experts": "128"}, '"num_experts" must be an integer, got str'),
        (QWEN | {"num_experts": 10**9}, '"num_experts" must be from 1 to 65536'),
        (QWEN | {"num_experts_per_tok": 129}, '"num_experts_per_tok" must be from 1 to 128'),
        (QWEN | {"norm_topk_prob": "false"}, '"norm_topk_prob" must be True or False'),
        (DEEPSEEK | {"n_group": 7}, '"n_group" must divide the 256 experts'),
        (DEEPSEEK | {"scoring_func": "tanh"}, '"scoring_func" must be'),
        (DEEPSEEK | {"n_shared_experts": -1}, '"n_shared_experts" must be from 0'),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(file, cache, config, cause):
    file.write_text(config if isinstance(config, str) else json.dumps(config))
    assert f"{file}: {cause}" in refusal("--model mixtral --config", file)
    assert not cache.exists()


def test_a_folder_with_no_config_and_a_file_of_weights(file):
    assert f"{file}: cannot be read (No such file" in refusal("--config", file.parent)
    with file.open("wb") as weights:
        weights.truncate(inputs.MOST_BYTES * 64)
    assert f"{file}: larger than the limit of 16 MB" in refusal("--config", file)


@pytest.mark.slow
@pytest.mark.parametrize("flipped", [False, True], ids=["default", "flipped"])
@pytest.mark.parametrize("family", sorted(hf_config.families().keys() - {"kimi_k2", "llama4"}))
def test_each_family_routes_as_transformers_does(file, family, flipped):
    """On one shape, so that few modules are built. `flipped` turns norm_topk_prob and the groups the other way."""
    transformers = pytest.importorskip("transformers")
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
    transformers = pytest.importorskip("transformers")
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    from aiter_lite.integrations import transformers as integration

    config_class = type(transformers.AutoConfig.for_model(family).get_text_config())
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    sizes = dict.fromkeys(hf_config.KEYS["num_experts"], 32) | dict.fromkeys(hf_config.KEYS["topk"], 4)
    saved = json.loads(config_class().to_json_string())
    saved = {key: sizes.get(key, value) for key, value in saved.items()} | {"dtype": "bfloat16"}
    loaded = []
    monkeypatch.setattr(loading, "target_of", lambda *_: Target("cuda", "sm_90"))
    monkeypatch.setattr(loading, "load", lambda shape, *_: loaded.append(shape) or (lambda *_: True))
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
        built = [shape.options() for model in hf_config.read(file) for shape in model.shapes()]
        assert any(isinstance(shape, Fusing) for shape in loaded)
        assert [shape.options() for shape in loaded if shape.options() not in built] == []
        loaded.clear()


def test_llama4s_nested_config(file):
    pytest.importorskip("transformers").Llama4Config(dtype=torch.bfloat16).save_pretrained(file.parent)
    assert chosen("--config", file) == chosen("--model llama4-scout")
