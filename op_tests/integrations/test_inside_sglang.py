"""SGLang's own router, align, indexer, check of drafts and engine with the plugin. scripts/test-sglang sets them up."""

import json
import pkgutil
from importlib import import_module
from types import SimpleNamespace

import engine_support
import pytest
import torch
from inside_support import DEVICE, in_engine, nothing_is_refused, on_cpu, randn  # noqa: F401
from support import ROOT, start_python

from aiter_lite.integrations import sglang as plugin
from aiter_lite.integrations.engine import sources
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference
from aiter_lite.ops.sparse import reference as reference_sparse

pytestmark = in_engine("sglang")

TOKENS, EXPERTS, VOCABULARY = 9, 256, 100
BIAS = randn(EXPERTS, seed=1) / 4
GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 4}
OUR_GROUPS = {"num_groups": 8, "topk_groups": 4}
BIASED = {"scoring_func": "sigmoid", "correction_bias": BIAS, "routed_scaling_factor": 2.5}
OUR_BIASED = {"score": "sigmoid", "bias": BIAS}
SCALED = {"apply_routed_scaling_factor_on_output": True}


def srt(name):
    return import_module(f"sglang.srt.{name}")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, engine_support.save_model(folder, torch.float32, width=64, experts=16)


@pytest.fixture(scope="module", autouse=True)
def published(model):
    """The settings of a scheduler's process."""
    arguments = srt("server_args").ServerArgs(model_path=str(model[0]), device=DEVICE, attention_backend="triton")
    arguments.resolve_once()
    srt("runtime_context").publish(arguments, role="scheduler")


def test_every_hook_fits():
    assert not any(sources.misfits(plugin.HOOKS).values())
    for hook in set(plugin.HOOKS) - {plugin._FORWARD}:
        assert pkgutil.resolve_name(f"{hook.module}:{hook.path}").__code__.co_name == "wrapper", hook


def config_of(shared=0, **options):
    layout = srt("configs.shared_experts").SharedExpertsConfig(num_fused_shared_experts=shared)
    return srt("layers.moe.topk").TopKConfig(top_k=8 + shared, shared_experts=layout, layer_id=0, **options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"renormalize": False, "routed_scaling_factor": 2.0} | SCALED, {"renormalize": False, "scale": 2.0}),
        (BIASED, OUR_BIASED),
        (BIASED | SCALED | {"scoring_func": "sqrtsoftplus"}, OUR_BIASED | {"score": "sqrtsoftplus", "scale": 2.5}),
        (GROUPS, OUR_GROUPS),
        (GROUPS | BIASED | SCALED, OUR_GROUPS | OUR_BIASED | {"scale": 2.5}),
        (GROUPS | BIASED | {"scoring_func": "softmax"}, OUR_GROUPS | OUR_BIASED),
        (GROUPS | BIASED | {"shared": 1}, OUR_GROUPS | OUR_BIASED | {"num_shared_experts": 1, "shared_weight": 0.4}),
        (BIASED | SCALED | {"shared": 1}, OUR_BIASED | {"scale": 2.5, "num_shared_experts": 1, "shared_weight": 1.0}),
    ],
)
def test_routers(theirs, ours, monkeypatch):
    select, logits = srt("layers.moe.topk").select_experts, randn(TOKENS, EXPERTS)
    weights, ids, passed = select(logits, logits, config_of(**theirs))
    assert (weights.dtype, ids.dtype, passed is logits) == (torch.float32, torch.int32, True)
    reference.check(logits, weights, ids, **{"renormalize": True} | ours)
    if DEVICE == "cuda":  # SGLang's own kernels, whose picks may be unranked
        gate = import_module("sglang.kernels.ops.moe.moe_fused_gate")
        monkeypatch.setattr(gate, "moe_fused_gate", gate.moe_fused_gate.__wrapped__)
        with torch.compiler.set_stance("force_eager"):
            expected = select.__wrapped__(logits, logits, config_of(**theirs))
        dense = [
            logits.new_zeros(TOKENS, EXPERTS + 1).scatter(1, i.long(), w) for w, i in [(weights, ids), expected[:2]]
        ]
        torch.testing.assert_close(*dense, rtol=2e-5, atol=0)


@pytest.mark.parametrize("algorithm", ["static", "dynamic"])
def test_placement_with_padded_rows(algorithm):
    first = torch.arange(EXPERTS, device=DEVICE)
    replicas, counts = torch.stack([first + EXPERTS, first], 1), 1 + first % 2
    kind = srt("eplb.expert_location_dispatch").ExpertLocationDispatchInfo
    info, logits = kind(algorithm, first + EXPERTS, replicas, counts, 2 * EXPERTS, True), randn(TOKENS, EXPERTS)
    given = {
        "num_token_non_padded": torch.tensor(7, dtype=torch.int32, device=DEVICE),
        "expert_location_dispatch_info": info,
    }
    weights, ids, _ = srt("layers.moe.topk").select_experts(logits, logits, config_of(), **given)
    reference.check(logits[:7], weights[:7], logical := ids[:7] % EXPERTS, renormalize=True)
    assert torch.equal(ids[:7], srt("eplb.expert_location_dispatch").topk_ids_logical_to_physical(logical, info))
    assert (ids[7:] == -1).all()


def test_a_recorder_keeps_sglangs_router_even_before_it_records(monkeypatch):
    settings = SimpleNamespace(moe=SimpleNamespace(expert_distribution_recorder_mode="stat"))
    monkeypatch.setattr(srt("runtime_context"), "get_exec", lambda: settings)
    with pytest.raises(plugin.hooks.DeclinedError, match="records the load"):
        plugin.moe.select_experts(logits := randn(TOKENS, EXPERTS), logits, config_of())


def test_align_and_sum():
    moe, config = srt("layers.moe.moe_runner.triton_utils.fused_moe"), config_of()
    for seed in range(2):  # the second time in the router's launch
        logits = randn(TOKENS, EXPERTS, seed=seed)
        ids = srt("layers.moe.topk").select_experts(logits, logits, config).topk_ids
        for got, expected in zip(
            moe.moe_align_block_size(ids, 16, EXPERTS), reference_align.moe_align(ids, EXPERTS, 16), strict=True
        ):
            assert torch.equal(got, expected[: len(got)])
    slots, total = randn(TOKENS, 8, 64), torch.full((TOKENS, 64), torch.nan, device=DEVICE)
    assert moe.moe_combine_topk(slots, total, None) is total
    assert torch.equal(total, reference_align.moe_sum(slots))


@pytest.mark.parametrize("paged", [False, True])
def test_the_indexer(paged):
    scores, lengths = randn(3, 3072), torch.tensor([3000, 40, 700], dtype=torch.int32, device=DEVICE)
    table = randn(3, 48).argsort().int() if paged else None
    out = torch.full((3, 512), 7777, dtype=torch.int32, device=DEVICE)
    import_module("sglang.kernels.ops.attention.dsv4.topk").topk_transform_paged_v2(
        scores, lengths, table, out, 64, out
    )
    pages = {"page_table": table, "page_size": 64} if paged else {}
    assert torch.equal(out, reference_sparse.ragged_topk(scores, 512, lengths, **pages))


def sampling_info(top_k, temperature=1.0):
    module, rows = srt("sampling.sampling_batch_info"), len(top_k)
    info = module.SamplingBatchInfo.greedy(rows, vocab_size=VOCABULARY, device=DEVICE)
    info.top_ks, info.temperatures = (
        torch.tensor(top_k, dtype=torch.int32, device=DEVICE),
        info.temperatures * temperature,
    )
    info.facts = module.SamplingFacts.from_top_ks(min(top_k), max(top_k), need_top_p=False, need_min_p=False)
    return info


def test_a_block_of_drafts():
    logits = randn(3, 4, VOCABULARY)
    best = logits.argmax(2)
    drafts = torch.cat([best[:, :1], best[:, :3]], 1)  # after the last token of the text
    drafts[1, 2] += 1
    drafts[2, 1] = logits[2, 0].argmin()
    check = srt("speculative.dflash_utils").compute_dflash_sampling_correct_drafts_and_bonus
    given = {"candidates": drafts, "next_token_logits": logits.flatten(0, 1), "sampling_info": sampling_info([1, 1, 2])}
    accepted, tokens = check(**given, max_top_k=2)
    assert (accepted.dtype, accepted.tolist(), tokens.dtype) == (torch.int32, [3, 1, 0], torch.int64)
    assert tokens[:2].tolist() == [best[0, 3], best[1, 1]]
    assert tokens[2] in logits[2, 0].topk(2).indices
    assert plugin.sampler.verify(**given) is NotImplemented  # as SGLang calls it to measure its own memory


@pytest.mark.parametrize("named", [None, [4, 9]])
def test_logprobs_and_a_sampling_mask(named, monkeypatch):
    module = srt("layers.sampler")
    monkeypatch.setattr(module, "get_parallel", lambda: SimpleNamespace(tp_group=SimpleNamespace(device_group=None)))
    logits, info = randn(2, VOCABULARY), sampling_info([3, 5], temperature=0.5)
    info.sampling_mask_batch_indices = torch.tensor([1], device=DEVICE)
    output = srt("layers.logits_processor").LogitsProcessorOutput(next_token_logits=logits.clone())
    tokens = module.create_sampler("flashinfer")(
        output, info, True, [0, 2], [None, named], torch.zeros(2, device=DEVICE)
    )

    assert torch.equal(output.next_token_logits, logits)  # which SGLang's own would overwrite
    expected, best = (logits / 0.5).log_softmax(1), logits[1].topk(5).indices
    torch.testing.assert_close(output.next_token_logprobs, expected.gather(1, tokens[:, None]).squeeze(1))
    assert [each.tolist() for each in output.next_token_top_logprobs_idx] == [[], best[:2].tolist()]
    torch.testing.assert_close(output.next_token_top_logprobs_val[1], expected[1, best[:2]])
    if named:
        torch.testing.assert_close(output.next_token_token_ids_logprobs_val[1], expected[1, named])
    mask = output.sampling_mask_output
    assert (mask.statuses.tolist(), mask.lengths.tolist(), mask.token_ids[0, :5].tolist()) == ([0], [5], best.tolist())
    torch.testing.assert_close(mask.selected_logprobs[0], expected[1, tokens[1]] - expected[1, best].logsumexp(0))


@on_cpu
def test_a_whole_engine_agrees_with_transformers(model, tmp_path):
    """SGLang's wheel has no CPU kernels. It then runs the MoE layer in plain torch, which leaves us the sampler."""
    (tmp_path / "sgl_kernel.py").write_text(
        "def __getattr__(name):\n    return getattr(object, name) if '__' in name else None"
    )
    options = json.dumps({"device": "cpu", "attention_backend": "torch_native", "dtype": "float32"})
    variables = {"SGLANG_USE_CPU_ENGINE": 1, "PYTHONPATH": tmp_path}
    results, log = engine_support.results_of(
        start_python(ROOT / "op_tests/sglang_engine.py", model[0], options, **variables)
    )
    assert engine_support.served_steps(log) == {"sampler", "logprobs"}
    assert results["seeded"][0] == results["seeded"][1]
    for batches in ("together", "without_logprobs", "alone"):
        engine_support.assert_greedy_in_transformers(model[1], results[batches], "sglang")
