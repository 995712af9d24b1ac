"""Every MoE family of the installed transformers: its config, and a small random block whose output is its routing."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from support import randn

transformers = pytest.importorskip("transformers")

from aiter_lite.layer import config_routing  # noqa: E402

EXPERTS, K, HIDDEN, VOCAB = 16, 3, 32, 40
ZERO_EXPERTS = 4  # LongCat's, of the 16


def _find_types():
    """The folder of each `model_type` whose config counts experts. It reads the sources, as importing them is slow."""
    found = {}
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/configuration_*.py")):
        text = file.read_text(encoding="utf-8")
        for body in text.split("\nclass ")[1:] if "experts" in text else ():
            if re.search(r"^    (\w*num_(local_)?experts|n_routed_experts)\b ?[:=]", body, re.MULTILINE):
                typed = [re.search(r'^    model_type = "(.+)"', each, re.MULTILINE) for each in (body, text)]
                found[(typed[0] or typed[1])[1]] = file.parent.name
    return found


FOLDERS = _find_types()
BORROWED = {"param2moe": "glm4_moe", "sarvam_moe": "glm4_moe", "sarvam_mla": "deepseek_v3"}  # these have only a config
_BLOCKS = {
    "dbrx": "DbrxFFN",
    "dots3_note_text": "Dots3NoteTextMoE",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextSparseMoeBlock",
    "qwen3_omni_moe_talker_text": "Qwen3OmniMoeTalkerTextSparseMoeBlock",
    "gemma4_text": "Gemma4TextRouter",  # which has no block
    "diffusion_gemma_text": "DiffusionGemmaTextRouter",
    "jetmoe": "JetMoeMoE",
}
_SIZES = {
    **dict.fromkeys(config_routing.KEYS["num_experts"], EXPERTS),
    **dict.fromkeys(config_routing.KEYS["k"], K),
    **dict.fromkeys(["hidden_size", "d_model"], HIDDEN),
    "vocab_size": VOCAB,
    "enable_moe_block": True,
    "zero_expert_num": ZERO_EXPERTS,
}


def source_of(model_type, part):
    folder = FOLDERS[BORROWED.get(model_type, model_type) if part == "modeling" else model_type]
    return importlib.import_module(f"transformers.models.{folder}.{part}_{folder}")


def default_config(model_type):
    if model_type not in FOLDERS:
        pytest.skip("this version of transformers lacks it")
    classes = vars(source_of(model_type, "configuration")).values()
    return next(each for each in classes if inspect.isclass(each) and vars(each).get("model_type") == model_type)()


def small_config(model_type, **changes):
    """It takes those of the changes that its class has, under whatever name."""
    config = default_config(model_type)
    for part in filter(None, (config, getattr(config, "ffn_config", None))):
        widths = {name: 8 for name in vars(part) if re.search("intermediate_size|ffn_hidden|expert_dim$", name)}
        for name, value in (widths | _SIZES | changes).items():
            if hasattr(part, name) and not (name in widths and isinstance(getattr(part, name), list)):
                setattr(part, name, value)
        if getattr(part, "n_shared_experts", 0) is None:
            part.n_shared_experts = 1
    if hasattr(config, "zero_expert_num"):
        config.n_routed_experts -= ZERO_EXPERTS
    if model_type == "qwen3_omni_moe_talker_text":
        config.shared_expert_intermediate_size = 8  # which its class does not declare
    return config


def small_block(model_type, config, layer=3):
    """Layer 3 is sparse in every family, and is DeepSeek-V4's first with no hash table."""
    module = source_of(model_type, "modeling")
    holder = r"^class (\w+)\(nn.Module\):\n(?:(?: .*)?\n)*?        self\.experts = "
    kind = getattr(module, _BLOCKS.get(model_type) or re.search(holder, inspect.getsource(module), re.MULTILINE)[1])
    more = {"layer_idx": layer, "intermediate_size": 8}
    config._experts_implementation = "eager"
    block = kind(config, **{name: more[name] for name in inspect.signature(kind).parameters if name in more})
    for seed, (name, tensor) in enumerate(block.state_dict().items()):
        if name.endswith("tid2eid"):
            tensor.copy_(randn(VOCAB, EXPERTS).topk(K).indices)
        else:
            tensor.copy_(randn(*tensor.shape, seed=seed) * (0.05 if name.endswith("bias") else 0.2))
    return block.eval().requires_grad_(False)


def router_of(block):
    return next((getattr(block, name) for name in ("gate", "router") if hasattr(block, name)), block)


def learned(block):
    """Its bias or its hash table, as options."""
    for name, tensor in block.state_dict().items():
        if name.endswith(("correction_bias", "expert_bias")):
            return {"bias": tensor.flatten()}
        if name.endswith("tid2eid"):
            return {"hash_table": tensor}
    return {}


def run(block, hidden):
    """Returns its output, and the router's arguments and outputs."""
    calls, more = [], {}
    if getattr(block, "is_hash", False):
        more["input_ids"] = token_ids(hidden)
    with router_of(block).register_forward_hook(lambda _, *call: calls.append(call)):
        output = block(hidden if router_of(block) is block else hidden[None], **more)
    return output[0] if isinstance(output, tuple) else output, *calls[0]


def token_ids(hidden):
    return torch.arange(len(hidden), device=hidden.device) % VOCAB
