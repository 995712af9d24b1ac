"""Reading a model's router from its config.json."""

import json

import pytest
import torch
from cache_support import chosen, command, refusal

from aiter_lite.core import inputs, registry
from aiter_lite.core.models import Model
from aiter_lite.layer import hf_config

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
    return {shape for model in hf_config.read(file) for shape in registry.for_model(model)}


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
        LLAMA | {"model_type": "nemotron_h", "n_routed_experts": 8, "hybrid_override_pattern": "M-M*-"},
        LLAMA | {"model_type": "jamba", "num_experts": 1, "num_experts_per_tok": 1},
        LLAMA | {"model_type": "doge", "is_moe": False, "num_experts": 16384},
        {"model_type": "aria", "text_config": LLAMA},
        {"dim": 4096, "n_layers": 32, "vocab_size": 32768, "dtype": "bfloat16"},
        LLAMA | {"num_experts": 1, "moe_topk": 1},
    ],
)
def test_a_dense_model_gets_the_samplers_that_an_moe_model_does(file, config):
    assert shapes_of(file, config) == {shape for shape in shapes_of(file, QWEN) if shape.operator.family == "sampling"}


@pytest.mark.parametrize(
    ("config", "has_indexer"),
    [
        (DEEPSEEK, False),
        (DEEPSEEK | {"index_topk": None}, False),
        (DEEPSEEK | {"index_topk": 2048}, True),
        (DEEPSEEK | {"model_type": "deepseek_v32"}, True),
        ({"model_type": "vl", "text_config": LLAMA | {"index_topk": 512}}, True),
    ],
)
def test_a_model_with_an_indexer_gets_ragged_topk(file, config, has_indexer):
    file.write_text(json.dumps(config))
    (module,) = chosen("--op ragged_topk --dtype fp32")
    assert (module in chosen("--config", file)) == has_indexer


def test_prebuild_says_that_it_took_a_model_for_dense(file):
    file.write_text(json.dumps(LLAMA))
    assert hf_config.read(file) == [Model(str(file), dtype=torch.bfloat16, vocab=32000)]
    plain, edited = "--op topk,sample,mask_logits,token_logprobs", "--op sample,verify --edits"
    expected = [each for ops in (plain, edited) for each in chosen(ops, "--dtype", "bf16,fp32")]
    assert sorted(map(str, chosen("--config", file))) == sorted(map(str, expected))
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
        (LLAMA | {"model_type": "dots1"}, "it has none of the keys n_routed_experts"),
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
        ({"model_type": "novel", "ffn_config": {"moe_num_experts": 16}}, 'the family "novel" is unknown'),
        (QWEN | {"model_type": "phimoe"}, 'route cannot express the family "phimoe"'),
        (QWEN | {"num_experts_per_tok": [8, 6]}, '"num_experts_per_tok" differs between the layers'),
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
        weights.truncate(inputs.MAX_BYTES * 64)
    assert f"{file}: larger than the limit of 16 MB" in refusal("--config", file)
