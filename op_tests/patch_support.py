"""Small random models of transformers, and a comparison of their routers' outputs."""

import copy
from typing import NamedTuple

import pytest
import torch
from adapter_support import assert_same_routing, by_id
from support import randint, randn

transformers = pytest.importorskip("transformers")

from aiter_lite.integrations import transformers as integration  # noqa: E402
from aiter_lite.integrations._router_classes import ROUTERS  # noqa: E402

HIDDEN, EXPERTS, K, VOCAB = 32, 8, 2, 64
# A family takes those that its config has.
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_experts_per_tok": K,
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse", "sparse"],
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "index_topk": 64,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "index_n_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["head_dim", "v_head_dim", "index_head_dim", "kv_lora_rank", "q_lora_rank"], 16),
    **dict.fromkeys(["linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"], 16),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 16),
    "shared_intermediate_size": 16,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
PARTICULAR = {
    **dict.fromkeys(["qwen4_moe", "qwen4_exp"], HYBRID | INDEXER | {"indexer_compress_ratio": 4}),
    "glm5_next": HYBRID | {"qk_rope_head_dim": 0},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": HYBRID,
    "qwen3_5_moe": HYBRID,
    "kimi_linear": HYBRID,
    "llama4": {"num_experts_per_tok": 1},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "glm4_moe": {"n_group": 1, "topk_group": 1},
    "granitemoehybrid": {"layer_types": ["attention", "attention"], "mamba_n_heads": 2},
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "nemotron_h": {"layers_block_type": ["attention", "moe", "moe"]},
}
# The families that are tried as whole models. test_transformers_families.py tries a block of every one.
ONE_OF_EACH_FORM = ["mixtral", "olmoe", "qwen3_5_moe", "gpt_oss", "granitemoe", "llama4", "deepseek_v2", "deepseek_v3"]
WHOLE = [
    *ONE_OF_EACH_FORM,
    *("minimax", "flex_olmo", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe", "qwen4_moe", "qwen4_exp"),
    *("granitemoehybrid", "granitemoeshared", "granitemoe_swa", "deepseek_v32", "dots1", "exaone_moe", "glm4_moe"),
    *("glm4_moe_lite", "glm4v_moe", "glm5_next", "glm_moe_dsa", "kimi_linear", "mimo_v2_flash", "nemotron_h"),
    "solar_open",
]
CLASSES = {family: name for family, name, *_ in ROUTERS if family in WHOLE}
TOKENS = randint(0, VOCAB, 2, 6)


def default_config(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    return transformers.AutoConfig.for_model(family).get_text_config()


def make_model(family, device="cpu", experts="eager", **options):
    config_class = type(default_config(family))
    sizes = {name: value for name, value in SMALL.items() if name in config_class.__dataclass_fields__}
    config = config_class(**copy.deepcopy(sizes | PARTICULAR.get(family, {}) | options))
    has_head = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    builder = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    torch.manual_seed(0)
    model = builder.from_config(config, experts_implementation=experts, attn_implementation="eager").eval()
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.ndim > 1 or name.endswith(("correction_bias", "router.bias")):
            tensor.copy_(randn(*tensor.shape, seed=seed) * 0.2)  # large enough for the experts to matter
    return model.to(device)


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__ in CLASSES.values()]


def split(outputs):
    """A router's logits, weights and ids, in whatever order it gives them."""
    if len(outputs) == 2:
        return outputs[1], *outputs[0].topk(1)
    return outputs if outputs[0].is_floating_point() else outputs[::-1]


def assert_same_outputs(got, expected):
    """Apart from rows in which 16-bit scores may tie."""
    assert [(x.dtype, x.shape, x.device) for x in got] == [(x.dtype, x.shape, x.device) for x in expected]
    (logits, *routing), (own_logits, *own_routing) = split(got), split(expected)
    rounding = 1e-5 * logits.is_cuda  # there `gate` may sum in another order
    torch.testing.assert_close(logits, own_logits, rtol=0, atol=rounding)
    untied = logits.sort().values.diff().ne(0).all(-1)
    assert untied.float().mean() > 0.8
    routing, own_routing = ([x[untied] for x in by_id(*pair)] for pair in (routing, own_routing))
    assert_same_routing(routing, own_routing, rtol=max(2e-5, torch.finfo(routing[0].dtype).eps))


class Launch(NamedTuple):
    operator: str
    input: torch.Tensor


@pytest.fixture(name="launches")
def record_launches(monkeypatch):
    """Each call that reaches `route` or `gate`."""
    calls = []

    def spy(operator):
        return lambda x, *more, **options: calls.append(Launch(operator.__name__, x)) or operator(x, *more, **options)

    for operator in (integration.route, integration.gate):
        monkeypatch.setattr(integration, operator.__name__, spy(operator))
    return calls
