"""The scripts in examples/, on tiny models."""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from patch_support import VOCAB, make_model, transformers
from support import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

import aiter_lite
from aiter_lite.integrations import transformers as integration

generate, decode_speed = (
    SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name))) for name in ("generate.py", "decode_speed.py")
)
SIZES = {"layers": 2, "hidden": 32, "experts": 8, "top-k": 2, "moe-intermediate": 16, "heads": 2, "kv-heads": 1}
SIZES |= {"head-dim": 16, "vocab": 64, "batch": 2, "tokens": 6, "repeats": 2}
TINY = [f"--{name}={size}" for name, size in SIZES.items()]


@pytest.fixture(autouse=True)
def restore_attention_backends():
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    yield
    torch.backends.cuda.enable_cudnn_sdp(enabled)


def run_generate(folder, family="granitemoe", device="cpu"):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    make_model(family).save_pretrained(folder)
    return generate.main([f"--model={folder}", f"--device={device}", "--prompt=w1 w2 w3", "--tokens=4", "--repeats=1"])


def test_generate(device, tmp_path, capsys):
    assert run_generate(tmp_path, device=device) == 0
    output = capsys.readouterr().out
    assert "Patched 2 routers" in output
    assert "Of 12 routing decisions" in output
    assert len(re.findall(r"patched: [\d.]+ tokens/s.*\nw\d+ w\d+ w\d+ w\d+\n", output)) == 2


def test_generate_fails_on_wrong_routing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(integration, "route", lambda logits, k, **options: aiter_lite.route(-logits, k, **options))
    assert run_generate(tmp_path) == 1
    output = capsys.readouterr().out
    assert "The texts differ after" in output
    assert "12 wrong" in output


def test_generate_fails_with_nothing_to_patch(tmp_path, capsys):
    assert run_generate(tmp_path, "mixtral") == 1
    assert "has no Granite MoE router" in capsys.readouterr().err


def test_generate_tells_ties_from_faults():
    logits = torch.tensor([2.0, 2.0, 2.0, 0.0]).expand(6, 4)
    own = torch.full((6, 2), 0.5, dtype=torch.bfloat16), torch.tensor([0, 1]).expand(6, 2)
    weights, ids = own[0].clone(), torch.tensor([[0, 1], [1, 0], [0, 2], [0, 3], [0, 1], [0, 1]])
    weights[4:, 0] += torch.tensor([2**-8, 2**-6])
    assert generate.compare_routing((logits, weights, ids), (logits, *own)) == [
        "identical",
        "equal logits in another order",
        "another expert with an equal logit",
        "wrong",
        "a weight rounded otherwise",
        "wrong",
    ]


def test_generate_tells_rounded_logits_from_faults():
    def routed(logits):
        values, ids = logits.topk(2)
        return logits, values.softmax(1).bfloat16(), ids

    own = torch.tensor([3.0, 2.0, 2 - 2**-7, 0.0]).repeat(4, 1)
    logits, weights, ids = routed(own + torch.tensor([[0, 0, 0, 2**-7], [0, 0, 2**-6, 0], [0, 0, 0, 0.1], [2**-6] * 4]))
    ids[3, 1] = 2
    assert generate.compare_routing((logits, weights, ids), routed(own)) == [
        "the same picks, from logits rounded otherwise",
        "other picks, from logits rounded otherwise",
        "wrong",
        "wrong",
    ]


def test_decode_speed(device, capsys):
    with torch.cuda.device(device if device.type == "cuda" else -1):
        decode_speed.main([*TINY, f"--device={device}"])
    output = capsys.readouterr().out
    assert "2 routers, batch 2, 6 tokens" in output
    assert len(re.findall(r"patched +[\d.]+ tokens/s", output)) == (4 if device.type == "cuda" else 2)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, [value for value in args if isinstance(value, (int, float))]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("switch", decode_speed.SWITCHES.values(), ids=decode_speed.SWITCHES)
def test_the_static_step_can_be_replayed(device, switch):
    model = decode_speed.build(decode_speed.parse([*TINY, f"--device={device}"])).float()
    switch(model)
    prompt = torch.tensor([[3], [5]], device=device)
    expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6, do_sample=False)[:, -1:]
    decoder, steps = decode_speed.StaticDecoder(model, prompt, 6), []
    assert torch.equal(decoder.decode(decoder.step), expected)

    def state():
        return [x.data_ptr() for layer in decoder.cache.layers for x in (layer.keys, layer.cumulative_length)]

    def recorded_step():
        with Recorder() as recorder:
            decoder.step()
        steps.append(recorder.calls)

    addresses = state()
    assert torch.equal(decoder.decode(recorded_step), expected)
    assert state() == addresses
    assert all(calls == steps[0] for calls in steps)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert {str(function) for function, _ in steps[0] if waits & set(function.tags)} <= {"aten.index.Tensor"}
    assert torch.ops.aten.lift_fresh.default not in dict(steps[0])  # a tensor made on the host
    if device.type == "cuda":
        with torch.cuda.device(device):
            assert torch.equal(decoder.decode(decoder.capture().replay), expected)
