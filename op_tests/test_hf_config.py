"""Reading a model's router from its config.json."""

import importlib
import json

import pytest
import torch
from adapter_support import assert_same_routing, by_id, small_bias
from cache_support import chosen, refusal
from support import randn

from aiter_lite import hf_config, inputs, route

QWEN = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1}
DEEPSEEK |= {"n_group": 8, "topk_group": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


@pytest.fixture
def file(cache, tmp_path):
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (json.dumps(QWEN), "qwen3"),
        ("\ufeff" + json.dumps(QWEN, indent=2).replace("\n", "\r\n"), "qwen3"),
        (json.dumps({"model_type": "some_vl", "dtype": None, "text_config": QWEN, "vision_config": {}}), "qwen3"),
        (json.dumps(QWEN | {"text_config": None, "n_routed_experts": None, "torch_dtype": "float32"}), "qwen3"),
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


def test_the_activations_dtype(file):
    file.write_text(json.dumps({"model_type": "vl", "torch_dtype": "float16", "text_config": QWEN}))
    assert {options.get("dtype") for options in chosen("--config", file)} == {"fp16", "fp32", None}
    assert chosen("--config", file) == chosen("--model qwen3 --dtype fp16")
    assert chosen("--dtype bf16 --config", file) == chosen("--model qwen3")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "not valid JSON"),
        ('{\n"model_type": "mixtral"\n"x": 1}', "not valid JSON (Expecting ',' delimiter: line 3, column 1)"),
        ("[]", "not a JSON object"),
        ({}, 'not a model\'s config: it has no "model_type"'),
        ({"model_type": "llama", "vocab_size": 32000}, 'not an MoE: this "llama" model has no experts'),
        (QWEN | {"num_experts": 0}, 'not an MoE: "num_experts" is 0'),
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
    if flipped and family != "deepseek_v2":  # vLLM and SGLang honour its norm_topk_prob, and transformers does not
        changes["norm_topk_prob"] = not getattr(config, "norm_topk_prob", False)
    for key, value in changes.items():
        if hasattr(config, key):
            setattr(config, key, value)
    file.write_text(config.to_json_string())
    model = hf_config.read(file)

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


def test_llama4s_nested_config(file):
    pytest.importorskip("transformers").Llama4Config(dtype=torch.bfloat16).save_pretrained(file.parent)
    assert chosen("--config", file) == chosen("--model llama4-scout")
