"""`Router.from_config` on configs as checkpoints have them. test_transformers_families.py has transformers' own."""

import json
import subprocess
import sys

import pytest
import torch
from adapter_support import assert_same_routing, by_id, small_bias
from support import randn

from aiter_lite import Router
from aiter_lite.core import registry
from aiter_lite.layer import hf_config
from aiter_lite.ops.routing.declaration import RouteKey

pytestmark = pytest.mark.filterwarnings("error:.*config asks for")

BIAS, TABLE = small_bias(8, "cpu"), torch.tensor([[0, 1], [5, 2]])
QWEN = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 2}
DEEPSEEK |= {"n_group": 4, "topk_group": 2}
V4 = {"model_type": "deepseek_v4", "n_routed_experts": 8, "num_experts_per_tok": 2}
LING = {"model_type": "bailing_moe", "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
LING_2 = LING | {"moe_router_enable_expert_bias": True, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
STEP = {"model_type": "step3p5", "moe_num_experts": 8, "moe_top_k": 2, "moe_router_scaling_factor": 3.0}
STEP |= {"moe_router_activation": "sigmoid", "norm_expert_weight": True, "use_moe_router_bias": True}
M3 = {"num_local_experts": 8, "num_experts_per_tok": 2, "scoring_func": "sigmoid", "use_routing_bias": True}
GEMMA = {"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
HUNYUAN = {"model_type": "hunyuan_v1_moe", "num_experts": 8, "moe_topk": [2, 2], "n_group": None}
MOE = {"num_experts": 8, "num_experts_per_tok": 2}
MISTRAL = {"dim": 64, "n_layers": 2, "vocab_size": 100}
SIGMOID = {"score": "sigmoid", "bias": BIAS, "renormalize": True}
GROUPS = {"num_groups": 4, "topk_groups": 2}

# A config, and the options of its router beside 8 experts and 2 picks.
CHECKPOINTS = {
    "Ling 1": (LING, {"renormalize": True}),
    "Ling 2": (LING_2 | {"score_function": "sigmoid"}, SIGMOID | GROUPS | {"scale": 2.5}),
    "Ling 2, with no score": (LING_2, SIGMOID | GROUPS | {"scale": 2.5}),
    "Step 3": ({"model_type": "step3_text", "moe_num_experts": 8, "moe_top_k": 2}, {}),
    "Step 3.7": ({"model_type": "step3p7", "text_config": STEP}, SIGMOID | {"scale": 3.0}),
    "MiniMax-M3": ({"model_type": "minimax_m3_vl", "text_config": M3}, SIGMOID | {"scale": 2.0}),
    "MiniMax-M3 around M2's type": (
        {"model_type": "minimax_m3_vl", "text_config": M3 | {"model_type": "minimax_m2"}},
        SIGMOID | {"scale": 2.0},
    ),
    "Kimi K2.5": (
        {"model_type": "kimi_k25", "text_config": DEEPSEEK | {"model_type": "kimi_k2", "n_group": 1}},
        SIGMOID | {"scale": 2.5},
    ),
    "ERNIE 4.5 VL": (
        {"model_type": "ernie4_5_moe_vl", "moe_num_experts": [8, 8], "moe_k": 2},
        {"bias": BIAS, "renormalize": True},
    ),
    "Gemma 4": ({"model_type": "gemma4", "text_config": GEMMA}, {"renormalize": True, "scale": 1.0}),
    "Hunyuan": (HUNYUAN, {"renormalize": True}),
    "Mixtral's params": (MISTRAL | {"moe": MOE}, {"renormalize": True}),
    "Mistral Large's params": (
        MISTRAL | {"moe": MOE | {"routed_scale": 1.5, "num_expert_groups": 1, "num_expert_groups_per_tok": 1}},
        {"renormalize": True, "scale": 1.5},
    ),
    "DeepSeek-VL2, which transformers cannot run": (
        DEEPSEEK | {"model_type": "deepseek_v2", "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        SIGMOID | GROUPS | {"renormalize": False},
    ),
    "dots1": (DEEPSEEK | {"model_type": "dots1", "scoring_func": "noaux_tc", "norm_topk_prob": True}, SIGMOID | GROUPS),
    "MiMo's nulls": (
        DEEPSEEK | dict.fromkeys(["n_group", "topk_group", "routed_scaling_factor"]) | {"model_type": "mimo_v2_flash"},
        SIGMOID,
    ),
    "another family's scale": (QWEN | {"routed_scaling_factor": 2.5}, {"renormalize": True}),
}


@pytest.mark.parametrize(("config", "expected"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpoints_router_and_its_prebuild(tmp_path, config, expected):
    (tmp_path / ("params.json" if "dim" in config else "config.json")).write_text(json.dumps(config))
    options = {"scale": 1.0} if config.get("model_type") == "gemma4" else {"bias": expected.get("bias")}
    router = Router.from_config(tmp_path, **options)
    assert repr(router) == repr(Router(8, 2, **expected))
    scoring = (router.score, router.renormalize, getattr(router.bias, "dtype", None))
    key = RouteKey(torch.bfloat16, 8, 2, *scoring, 0, router.num_groups, router.topk_groups)
    assert key in [each for model in hf_config.read(tmp_path) for each in registry.for_model(model)]


def test_it_routes(device):
    logits = randn(50, 8, device=device)
    weights, ids = logits.softmax(-1).topk(2)
    expected = by_id(weights / weights.sum(-1, keepdim=True), ids)
    assert_same_routing(by_id(*Router.from_config(QWEN)(logits)), expected)


def test_every_way_to_pass_a_config(tmp_path, monkeypatch):
    class Config:
        def to_dict(self):
            return QWEN

    (file := tmp_path / "config.json").write_text(json.dumps(QWEN), encoding="utf-16")
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL))
    monkeypatch.setenv("HOME", str(tmp_path))
    routers = {repr(Router.from_config(each)) for each in (QWEN, Config(), file, str(file), tmp_path, "~")}
    assert routers == {repr(Router(8, 2, renormalize=True))}


@pytest.mark.slow
def test_it_does_not_import_transformers():
    code = f"import sys, aiter_lite; aiter_lite.Router.from_config({QWEN}); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_options_replace_the_configs():
    options = {"renormalize": False, "scale": 2.0, "index_dtype": torch.int64, "num_shared_experts": 1}
    assert repr(Router.from_config(QWEN, k=3, **options)) == repr(Router(8, 3, **options))
    assert Router.from_config(HUNYUAN | {"moe_topk": [2, 4]}, k=4).k == 4
    with pytest.raises(TypeError, match="top_k"):
        Router.from_config(QWEN, top_k=3)


def test_a_layer_of_deepseek_v4_takes_its_table_or_its_bias():
    common = {"score": "sqrtsoftplus", "renormalize": True, "scale": 1.5}
    for options in ({"bias": BIAS, "hash_table": None}, {"hash_table": TABLE}):
        assert repr(Router.from_config(V4, **options)) == repr(Router(8, 2, **common, **options))


@pytest.mark.parametrize(
    ("config", "options", "count"),
    [
        (DEEPSEEK, {}, None),
        (DEEPSEEK, {"shared_weight": None}, None),
        (DEEPSEEK, {"shared_weight": 1.0}, 2),
        (DEEPSEEK, {"shared_weight": 1.0, "num_shared_experts": 1}, 1),
        (V4, {"shared_weight": 0.0}, 1),
        (MISTRAL | {"moe": MOE | {"num_shared_experts": 3}}, {"shared_weight": 1.0}, 3),
    ],
)
def test_shared_experts_are_counted_only_for_a_shared_weight(config, options, count):
    found = hf_config.router_arguments(config, options | {"bias": BIAS})
    assert found.get("num_shared_experts") == count
    assert options.items() <= found.items()


def test_a_key_that_transformers_passes_over_is_named():
    config = DEEPSEEK | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "norm_topk_prob": True}
    with pytest.warns(UserWarning, match="asks for renormalize=True, which engines heed") as caught:
        assert not Router.from_config(config).renormalize
    assert [each.filename for each in caught] == [__file__]
    assert Router.from_config(config, renormalize=True).renormalize


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model_type": "llama", "vocab_size": 100}, {}, "the model is dense"),
        (GEMMA | {"enable_moe_block": False}, {}, "the model is dense"),
        (MISTRAL, {}, "the model is dense"),
        (MISTRAL | {"moe_args": MOE}, {}, "is unknown, and seems to have experts"),
        (
            MISTRAL | {"moe": MOE | {"use_load_balancing_bias": True}},
            {},
            '"use_load_balancing_bias" is True',
        ),
        (QWEN | {"model_type": "novel_moe"}, {}, 'the family "novel_moe" is unknown'),
        (QWEN | {"num_experts": "8"}, {}, '"num_experts" must be an integer'),
        (QWEN, {"shared_weight": 1.0}, "shared_weight needs num_shared_experts"),
        (DEEPSEEK, {}, r"learned bias, .* with shape \[8\]"),
        (DEEPSEEK, {"bias": None}, "learned bias"),
        (DEEPSEEK, {"bias": BIAS[:4]}, r"bias must have shape \[8\]"),
        (DEEPSEEK | {"routed_scaling_factor": "2.5"}, {"bias": BIAS}, '"routed_scaling_factor" must be a number'),
        (DEEPSEEK | {"routed_scaling_factor": None}, {"bias": BIAS}, '"routed_scaling_factor" must be a number'),
        (V4, {}, "either hash_table, in a hash layer, or bias, in any other: got neither"),
        (V4, {"bias": BIAS, "hash_table": TABLE}, "got both"),
        (GEMMA, {}, "per_expert_scale"),
        (QWEN | {"model_type": "muse_spark_text"}, {"bias": BIAS}, '"output_multiplier"'),
        (DEEPSEEK | {"model_type": "mistral4"}, {}, r"pass bias=torch.zeros\(8\)"),
        (HUNYUAN | {"moe_topk": [2, 4]}, {}, '"moe_topk" differs between the layers'),
        ({"model_type": "dbrx", "ffn_config": {"moe_normalize_expert_weights": 2}}, {}, "moe_normalize_expert_weights"),
        ("deepseek-ai/DeepSeek-V3", {}, "deepseek-ai/DeepSeek-V3: cannot be read"),
    ],
)
def test_a_refusal_names_the_cause(config, options, cause):
    with pytest.raises(ValueError, match=cause):
        Router.from_config(config, **options)


@pytest.mark.parametrize("config", [None, 8, [QWEN], torch.nn.Linear(1, 1)])
def test_what_is_no_config(config):
    with pytest.raises(TypeError, match="config must be a transformers config, a dict or a path"):
        Router.from_config(config)
