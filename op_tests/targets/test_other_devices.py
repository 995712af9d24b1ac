"""Devices with no kernels. `pytest --platform=other-device` holds their torch code to the whole contract."""

import math

import foreign_device
import pytest
import torch
from adapter_support import DEEPSEEK_V3, every_third, hash_inputs, router_outputs, small_bias, vllm_align_outputs
from distributed_support import Ranks, split
from hypothesis import given, settings
from hypothesis import strategies as st
from platforms.backends import OTHER_DEVICE
from support import (
    DTYPES,
    fork_python,
    hard_logits,
    is_untouched,
    output_of,
    poisoned,
    randint,
    randn,
    token_expert_indices,
)
from vocab_support import FILTERS, checked_sample, hard_rows

import aiter_lite
from aiter_lite.compat import sglang, vllm
from aiter_lite.core import target
from aiter_lite.integrations.engine import hooks
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.fused import reference as reference_gate
from aiter_lite.ops.routing import reference
from aiter_lite.ops.routing.declaration import RouteArgs
from aiter_lite.ops.sampling import philox as portable_philox
from aiter_lite.ops.sampling import portable
from aiter_lite.ops.sampling.reference import Distribution, check_topk, philox, uniforms

LOGITS, BIAS = hard_logits(64, torch.bfloat16), small_bias(64, "cpu")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(2, "gloo", tmp_path_factory.mktemp("ranks") / "store") as ranks:
        ranks.first_calls = foreign_device.run(ranks, aiter_lite.route, [(LOGITS, 2)] * 2)
        yield ranks


@pytest.fixture
def on_npu(ranks):
    """Calls a function there, as if here: it writes to its positional arguments, and raises. It may not warn again."""

    def call(function, *arguments, **options):
        (result, written, warnings), _ = foreign_device.run(ranks, function, [arguments] * 2, **options)
        assert not warnings
        for ours, theirs in zip(arguments, written, strict=True):
            if torch.is_tensor(ours):
                ours.copy_(theirs)
        if isinstance(result, Exception):
            raise result
        return result

    return call


def test_the_first_call_warns_and_points_at_its_caller(ranks):
    start = "aiter_lite has no kernels for npu devices, and runs its operators there in plain torch, which is slower: "
    for result, _, ((category, message, file),) in ranks.first_calls:
        reference.check(LOGITS, *result)
        assert (category, file) == (RuntimeWarning, foreign_device.__file__)
        assert message.startswith(start)
        assert "Triton" in message.removeprefix(start)


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.Tensor.double, "lacks"), (torch.Tensor.cpu, "waits"), (torch.nonzero, "waits"), (float, "waits")],
)
def test_the_device_is_as_limited_as_it_claims(on_npu, function, message):
    with pytest.raises(AssertionError, match=message):
        on_npu(function, torch.ones(1))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": True, "softcap": 3.0, "num_shared_experts": 2},
        {"score": "sqrtsoftplus", "bias": BIAS},
        {"score": "identity", "renormalize": True, "num_groups": 4, "topk_groups": 2},
        DEEPSEEK_V3 | {"bias": BIAS},
    ],
    ids=["softmax", "sqrtsoftplus", "identity", "sigmoid"],
)
def test_route(on_npu, options, index_dtype):
    reference.check(LOGITS, *on_npu(aiter_lite.route, LOGITS, 6, index_dtype=index_dtype, **options), **options)


def test_hash_routing_and_padding(on_npu):
    token_ids, table = hash_inputs(len(LOGITS), 64, 4, "cpu", torch.uint32)
    options = {"hash_table": table[:40], "token_ids": token_ids}
    padding = every_third(len(LOGITS), "cpu")
    weights, ids = on_npu(aiter_lite.route, LOGITS, 4, is_padding=padding, num_valid=torch.tensor(70), **options)
    real = ~padding & (torch.arange(len(LOGITS)) < 70)
    reference.check(LOGITS[real], weights[real], ids[real], **options | {"token_ids": token_ids.long()[real]})
    assert (ids[~real] == -1).all()
    assert (weights[~real] == 0).all()


def test_other_engines_routers(on_npu):
    weights, ids, sources = router_outputs(LOGITS, 4)
    on_npu(aiter_lite.topk_softmax, weights, ids, sources, LOGITS, True)
    reference.check(LOGITS, weights, ids, renormalize=True)
    assert sources.tolist() == token_expert_indices(len(LOGITS), 4)

    weights, ids = on_npu(sglang.moe_fused_gate, LOGITS, BIAS, 5, "softmax", 1, routed_scaling_factor=2.0)
    reference.check(LOGITS.float() + BIAS, weights[:, :4], ids[:, :4], renormalize=True)
    assert set(zip(weights[:, 4].tolist(), ids[:, 4].tolist(), strict=True)) == {(0.5, 64)}


@pytest.mark.parametrize("id_dtype", [torch.uint32, torch.int64], ids=str)
def test_align_and_sum(on_npu, id_dtype):
    ids, expert_map = randint(-1, 10, 30, 4).to(id_dtype), randint(-1, 8, 8, seed=1).to(id_dtype)
    expected = reference_align.moe_align(ids, 8, 4, expert_map)
    assert all(map(torch.equal, on_npu(aiter_lite.moe_align, ids, 8, 4, expert_map=expert_map), expected))
    outputs = vllm_align_outputs(ids, 8, 4, whole_blocks=True)
    on_npu(vllm.moe_align_block_size, ids, 8, 4, *outputs, expert_map)
    assert all(map(torch.equal, outputs, expected))

    slots, output = randn(30, 4, 10, dtype=torch.float16), poisoned(30, 10, dtype=torch.float16, device="cpu")
    on_npu(aiter_lite.moe_sum, slots, output, ids, expert_map)
    assert torch.equal(output, reference_align.moe_sum(slots, ids, expert_map))


def test_the_fused_operators(on_npu):
    hidden, weight = randn(5, 24, dtype=torch.bfloat16), randn(64, 24, dtype=torch.bfloat16, seed=1)
    weights, ids, logits = on_npu(aiter_lite.gate, hidden, weight, 4, linear_bias=BIAS, return_logits=True)
    reference_gate.check_logits(hidden, weight, logits, BIAS)
    reference.check(logits, weights, ids)

    expert_map = randint(-1, 8, 64)
    weights, ids, *aligned = on_npu(aiter_lite.route_and_align, LOGITS, 4, 16, expert_map=expert_map)
    reference.check(LOGITS, weights, ids)
    assert all(map(torch.equal, aligned, reference_align.moe_align(ids, 64, 16, expert_map)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_vocabulary_operators(on_npu, dtype):
    logits = hard_rows(300, dtype)
    rows = torch.arange(len(logits))
    check_topk(logits, *on_npu(aiter_lite.topk, logits, 9, largest=False), largest=False)

    filters = {"top_k": rows.int() * 5, "top_p": (1 - rows % 3 / 4).to(dtype), "min_p": 0.01}
    Distribution(logits, **filters).check_mask(on_npu(aiter_lite.mask_logits, logits, **filters))
    on_npu(vllm.apply_top_k_top_p, masked := logits.clone(), rows, None)
    Distribution(logits, top_k=rows).check_mask(masked)

    filters["temperature"] = rows % 4 / 2
    drawn = on_npu(aiter_lite.sample, logits, seed=rows, offset=3, raw_logprobs=True, **filters)
    Distribution(logits, **filters).check_sample(*drawn, uniforms=uniforms(rows, 3, len(rows)), raw_logprobs=True)
    probabilities, tokens = on_npu(aiter_lite.top_k_sampling, logits, 5)
    Distribution(logits, top_k=5).check_sample(tokens, probabilities.double().log())


@pytest.mark.parametrize("options", [{"top_k": 7, "raw_logprobs": True}, {"top_p": 0.9}], ids=str)
def test_sharded_sampling_draws_the_cpu_kernels_tokens(ranks, options):
    logits, sizes = hard_rows(300, torch.float32), [200, 100]
    options = options | {"seed": torch.arange(len(logits))}
    shards = [(shard,) for shard in split(logits, sizes)]
    results = foreign_device.run(ranks, aiter_lite.distributed.sample, shards, shard_sizes=sizes, **options)
    for result, _, warnings in results:
        assert not warnings
        torch.testing.assert_close(result, aiter_lite.sample(logits, **options), rtol=4e-6, atol=4e-6)


def test_a_bad_output_is_refused_before_any_is_written(on_npu):
    weights, ids, _ = router_outputs(LOGITS, 2)
    with pytest.raises(ValueError, match=r"topk_indices must have shape \[\d+, 2\], a row for each row of gating"):
        on_npu(aiter_lite.topk_sigmoid, weights, ids[:1].clone(), LOGITS)
    assert is_untouched(weights)


def test_without_addresses_overlap_is_found_within_a_storage():
    memory, other = torch.empty(8, device="meta"), torch.empty(8, device="meta")
    RouteArgs.of_call((memory[:4], memory[4:], other)).check_apart("weights")
    with pytest.raises(ValueError, match="must have memory of its own"):
        RouteArgs.of_call((memory[:5], memory[4:])).check_apart("weights")


def test_torchs_lazy_device_gives_the_cpus_values():
    """In a process of its own, since that backend cannot be stopped."""
    script = """
import torch, torch._lazy.ts_backend
import aiter_lite as ops
from aiter_lite.harness.inputs import randint, randn

def results(device):
    logits, ids, slots = randn(5, 60, device=device), randint(-1, 9, 5, 3, device=device), randn(5, 3, 7, device=device)
    ops.moe_sum(slots, sums := torch.full((5, 7), torch.nan, device=device), ids, torch.arange(8, device=device))
    return {
        "route": ops.route(logits, 3, renormalize=True),
        "grouped": ops.route(logits, 3, score="sigmoid", bias=logits[0], num_groups=4, topk_groups=2),
        "gate": ops.gate(logits[None], randn(8, 60, device=device, seed=1) / 8, 3, linear_bias=logits[0, :8]),
        "route_and_align": ops.route_and_align(logits, 3, 4, renormalize=True),
        "moe_align": ops.moe_align(ids, 8, 4),
        "moe_sum": sums,
        "topk": ops.topk(logits, 4),
        "mask_logits": ops.mask_logits(logits, top_k=9, top_p=0.8),
        "sample": ops.sample(logits, top_p=0.8, seed=3),
        "top_k_sampling": ops.top_k_sampling(logits, 1),
    }

torch._lazy.ts_backend.init()
lazy = results("lazy")
torch.testing.assert_close(lazy, results("cpu"), rtol=1e-5, atol=1e-7, check_device=False)
print(lazy["route"][0].device.type)
"""
    assert output_of(fork_python("-c", script)) == "lazy\n"


@pytest.mark.parametrize("device_type", ["xpu", "mps", "privateuseone"])
def test_the_integrations_do_not_count_them_as_supported(device_type):
    assert not target.is_supported(torch.device(device_type))


@settings(max_examples=50)
@given(st.lists(st.tuples(*[st.integers(0, 2**63 - 1) | st.just(2**63 - 1)] * 3), min_size=1))
def test_philox(triples):
    expected = [philox(*triple) % 2**64 >> 2 for triple in triples]
    assert portable_philox.philox(*torch.tensor(triples).T).tolist() == expected


def test_a_seed_draws_the_cpu_kernels_token(monkeypatch):
    logits = torch.cat([hard_rows(2000, torch.float32), randn(50, 2000) * 3])
    expected = [aiter_lite.sample(logits, seed=2**62 + 5, offset=2**40, **filters)[0] for filters in FILTERS]
    OTHER_DEVICE.take_over(monkeypatch)
    tokens = [checked_sample(logits, seed=2**62 + 5, offset=2**40, **filters)[0] for filters in FILTERS]
    assert (torch.stack(tokens) != torch.stack(expected)).sum() <= 1  # a draw may fall on a rounding boundary


def test_a_subnormal_temperature_that_the_device_takes_for_0_is_greedy(monkeypatch):
    def flushing(*arguments):
        torch.set_flush_denormal(True)
        try:
            return filtered(*arguments)
        finally:
            torch.set_flush_denormal(False)

    OTHER_DEVICE.take_over(monkeypatch)
    filtered, logits = portable.Filtered, torch.tensor([[0.0, 3.0, 1.0, 2.0], [1.0, 1.0, 5.0, 0.0]])
    monkeypatch.setattr(portable, "Filtered", flushing)
    assert aiter_lite.sample(logits, temperature=1e-40)[0].tolist() == [1, 2]
    assert aiter_lite.mask_logits(logits, temperature=1e-40).isfinite().nonzero().tolist() == [[0, 1], [1, 2]]


@pytest.mark.slow
def test_the_largest_vocabulary_of_equal_tokens(monkeypatch):
    """Its mass is 2^63, which int64 cannot hold."""
    OTHER_DEVICE.take_over(monkeypatch)
    token, logprob = aiter_lite.sample(torch.zeros(2**24), seed=1)
    assert token == philox(1, 0, 0) % 2**64 >> 40
    assert logprob == pytest.approx(-math.log(2**24), rel=2e-6)


def through_the_plugin(logits):
    def theirs(x, k):
        return "vLLM's own"

    return hooks.bind(hooks.Hook(None, "vllm", "topk", aiter_lite.topk), theirs)(theirs, logits, 2)


def test_the_vllm_plugin_leaves_them_to_vllm(on_npu):
    assert on_npu(through_the_plugin, LOGITS) == "vLLM's own"
