"""The plugin against a small stand-in for SGLang. test_inside_sglang.py runs it in SGLang itself."""

import dataclasses
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from engine_support import edited
from plugin_support import THEIRS, entry_points, fresh_report, stand_in, warnings_in  # noqa: F401
from support import randn

from aiter_lite.integrations import sglang as plugin

MOE, SAMPLER = "sglang.srt.layers.moe.moe_runner.triton_utils", "sglang.srt.layers.sampler"
PIPELINE, VOCABULARY = "sglang.srt.sampling.sampling_pipeline", 300
REGISTRY = """
import functools, pkgutil, types
HookType = types.SimpleNamespace(AROUND="around")
class HookRegistry:
    def register(target, hook, kind):
        owner, name = target.rsplit(".", 1)
        theirs = getattr(owner := pkgutil.resolve_name(owner), name)
        setattr(owner, name, lambda *args, **kwargs: hook(theirs, *args, **kwargs))
"""
SETTINGS = """
from types import SimpleNamespace as Bag
settings = Bag(deterministic=Bag(enable_deterministic_inference=False), features=Bag(enable_watermark=False))
get_exec = lambda: settings
"""
SAMPLERS = """
backends, SGLANG_RETURN_ORIGINAL_LOGPROB = {}, False
register_sampler_backend = backends.__setitem__
Sampler._sync_token_ids_across_tp = lambda *_: None
"""
Facts = dataclasses.make_dataclass("Facts", [("all_greedy", bool, False), ("watermark", bool, False)])


@pytest.fixture
def write(tmp_path, monkeypatch):
    with stand_in("sglang", plugin, tmp_path, monkeypatch) as write:
        write("sglang.srt.plugins.hook_registry", REGISTRY)
        write("sglang.srt.runtime_context", SETTINGS)
        write("sglang.srt.sampling.penalties", "_FREQUENCY, _PRESENCE, _REPETITION = 1, 2, 4")
        write(SAMPLER, SAMPLERS, append=True)
        write(PIPELINE, "maybe_detect_nan = apply_grammar_mask = lambda *_: None", append=True)
        yield write


@pytest.fixture
def sampler(write):
    plugin.register()
    return import_module(SAMPLER).backends["flashinfer"]()


def sampling_info(device, top_k, seeds=None, **facts):
    ones = torch.ones(len(top_k), device=device)
    options = {
        "temperatures": ones[:, None] / 2,
        "top_ks": torch.tensor(top_k, device=device),
        "top_ps": ones,
        "min_ps": 0 * ones,
    }
    absent = dict.fromkeys(["sampling_mask_batch_indices", "penalties", "logit_bias"])
    return SimpleNamespace(**options, **absent, sampling_seeds=seeds, facts=Facts(**facts))


def test_the_entry_point_names_register():
    assert entry_points("sglang.srt.plugins") == [plugin.register]


def test_nothing_changes_while_the_switch_is_off(write, monkeypatch):
    monkeypatch.setenv("AITER_LITE_SGLANG", "0")
    plugin.register()
    assert "sglang" not in sys.modules


def test_a_module_that_cannot_be_imported_costs_only_its_own_step(write, caplog):
    write(f"{MOE}.moe_align_block_size", "import some_kernels")
    plugin.register()
    plugin.register()
    (warning,) = warnings_in(caplog)
    assert warning.endswith("moe_align_block_size in place: it cannot be imported: No module named 'some_kernels'")
    combine, total = import_module(f"{MOE}.fused_moe").moe_combine_topk, torch.zeros(1, 4)
    assert (combine(torch.ones(1, 3, 4), total, 2.5), total.sum()) == (THEIRS, 0)
    assert combine(torch.ones(1, 3, 4), total, None).tolist() == [[3] * 4]


def test_ids_that_may_hold_minus_one_are_aligned_by_sglang(sampler):
    align = import_module(f"{MOE}.moe_align_block_size").moe_align_block_size
    assert align(torch.tensor([[0, -1]], dtype=torch.int32), 4, 8) == THEIRS


@pytest.mark.parametrize("state", [{}, {"use_intel_amx_backend": True}, {"skip_bias_add": True}, {"quant_method": 8}])
def test_only_a_plain_product_is_taken_for_a_gate(write, state):
    gate = type("ReplicatedLinear", (), {"__module__": "sglang.srt.layers.linear", "forward": lambda: None, **state})()
    block = SimpleNamespace(gate=gate, topk=SimpleNamespace(topk_config=SimpleNamespace()))
    plugin.moe.take_gates(SimpleNamespace(model=SimpleNamespace(modules=lambda: [block])))
    assert ("forward" in vars(gate)) == (not state)


def test_deterministic_inference_keeps_sglangs_sampler(write):
    plugin.register()
    import_module("sglang.srt.runtime_context").settings.deterministic.enable_deterministic_inference = True
    assert import_module(SAMPLER).backends["pytorch"]().forward(*[None] * 6) == THEIRS


def test_tokens_follow_seeds_and_positions_and_logprobs_the_temperature(sampler, device):
    logits, seeds = randn(1, VOCABULARY, device=device).repeat(32, 1), torch.arange(-16, 16, device=device)
    output, info = SimpleNamespace(next_token_logits=logits), sampling_info(device, [20] * 32, seeds)
    tokens = sampler.forward(output, info, True, [2] + [0] * 31, [None] * 32, seeds * 0)
    assert 6 < len(set(tokens.tolist())) <= len(set(tokens.tolist()) & set(logits[0].topk(20).indices.tolist()))
    expected = (logits[0] * 2).log_softmax(0)
    torch.testing.assert_close(output.next_token_logprobs, expected[tokens])
    torch.testing.assert_close(output.next_token_top_logprobs_val[:2], [expected.topk(2).values, expected[:0]])
    info.sampling_seeds = seeds.flip(0)
    assert torch.equal(sampler.forward(output, info, False, None, None, seeds * 0), tokens.flip(0))
    assert not torch.equal(sampler.forward(output, info, False, None, None, seeds * 0 + 1), tokens.flip(0))


@pytest.mark.parametrize("change", [{}, {"watermark": True}, {"kinds": 8}, {"return_logprob": True}])
def test_penalties_and_a_bias_join_the_draw_unless_something_comes_between(sampler, device, change, caplog):
    def tensor(values):
        return torch.tensor(values, device=device)

    logits, counts, committed = randn(3, VOCABULARY, device=device), torch.zeros(2, VOCABULARY, device=device).int(), []
    logits[:, 1:4], counts[:, 2] = tensor([5.0, 9.0, 4.0]), 2
    strengths = {"repetition": tensor([2.0, 1.0]), "frequency": tensor([0.0, 3.0]), "presence": tensor([1.0, 0.0])}
    pool = SimpleNamespace(live_tables=lambda: SimpleNamespace(counts=counts, **strengths))
    info = sampling_info(device, [1] * 3, watermark=change.get("watermark", False))
    rows = {"rows": tensor([0, 2]), "penalty_indices": tensor([1, 0]), "kinds": change.get("kinds", 7)}
    info.penalties = SimpleNamespace(**rows, pool=pool, commit=committed.append)
    info.logit_bias = SimpleNamespace(rows=tensor([2, 2]), token_ids=tensor([2, 3]), values=tensor([1.5, 1.25]))
    pipeline = import_module(PIPELINE).SamplingPipeline()
    pipeline.sampler, batch = sampler, SimpleNamespace(sampling_info=info, return_logprob="return_logprob" in change)
    tokens = pipeline.sample(SimpleNamespace(next_token_logits=logits), batch)
    assert warnings_in(caplog) == []
    if change:
        assert (tokens, committed) == (THEIRS, [])
        return
    requests = [
        {"frequency_penalty": 3},
        {},
        {"repetition_penalty": 2, "presence_penalty": 1, "logit_bias": {2: 1.5, 3: 1.25}},
    ]
    expected = [
        int(edited(row, each, [], [2, 2], "sglang").argmax()) for row, each in zip(logits.cpu(), requests, strict=True)
    ]
    assert tokens.tolist() == committed[0].tolist() == expected == [1, 2, 2]
