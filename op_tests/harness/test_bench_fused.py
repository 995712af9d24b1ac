"""`gate` and `route_and_align` in `aiter-lite bench`. Nothing here asserts a speed."""

import pytest
import torch

import aiter_lite
from aiter_lite import cli
from aiter_lite.core import dispatch
from aiter_lite.harness import measure, timing
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference
from harness.test_bench import bench_json, error_of
from harness.test_bench_models import cases, peers, peers_of, quickly, shapes  # noqa: F401 (fixtures)
from harness.test_bench_vocab import chosen  # noqa: F401 (a fixture)

# ruff: noqa: F811 (the fixtures are imported)

CPU = torch.device("cpu")
GATE = "--op gate --num-experts 128 --hidden-size 64 --num-tokens 3"
ALIGNED = "--op route_and_align --num-experts 128 --num-tokens 3"
PAIRS = [f"{router}+{align}" for router in ("vllm", "sglang") for align in ("vllm", "sglang", "sglang_small")]


def behind_each_gemm(*peers):
    return [gemm + peer for gemm in ("", "sglang_gemm+") for peer in peers]


def test_default_shapes(cases):
    gates, aligned = cases("--op gate"), cases("--op route_and_align")
    sizes = [(128, 2048), (256, 2048), (256, 7168)]
    assert shapes(gates, "num_experts", "hidden_size", "num_tokens") == [(*s, t) for s in sizes for t in (1, 4, 16, 64)]
    expected = [(experts, 64, tokens) for experts in (128, 256) for tokens in (1, 16, 64)]
    assert shapes(aligned, "num_experts", "block_size", "num_tokens") == expected
    assert set(shapes(gates + aligned, "dtype", "topk", "renormalize")) == {("bf16", 8, True)}


def test_a_model_lends_its_router(cases):
    found = cases("--model deepseek-v3 --op gate,route_and_align --hidden-size 7168 --num-tokens 4")
    expected = [("gate", "bf16", 8, 2.5), ("route_and_align", "fp32", 8, 2.5)]
    assert shapes(found, "op", "dtype", "num_groups", "scale") == expected


@pytest.mark.parametrize(
    ("flags", "others"),
    [
        (GATE, {"gemm", *behind_each_gemm("vllm", "sglang")}),
        (
            "--op gate --model deepseek-v3 --hidden-size 64 --num-tokens 3",
            {"gemm", *behind_each_gemm("vllm_grouped", "sglang")},
        ),
        (ALIGNED, set(PAIRS)),
        (GATE.replace("gate", "gate_and_align"), {"gemm", *behind_each_gemm(*PAIRS)}),
    ],
)
def test_json(device, capsys, flags, others):
    (result,) = bench_json(capsys, *flags.split(), "--device", device)
    assert (result["mismatch"], result["behind_gemm_us"]) == (None, {})
    assert {*result["device_us"], *result["peers_not_run"]} == {"aiter_lite", "two_calls", "torch", *others}


def test_a_placement_is_timed_beside_the_router_alone(device, capsys):
    flags = "--op route --placement --num-experts 8 --topk 2 --num-tokens 3 --quick"
    (result,) = bench_json(capsys, *flags.split(), "--device", device)
    assert (result["placement"], result["mismatch"]) == (True, None)
    assert {"aiter_lite", "unplaced", "torch"} <= set(result["device_us"])


@pytest.mark.parametrize("op", ["gate", "route_and_align"])
def test_a_case_names_the_key_that_its_call_loads(cases, monkeypatch, op):
    (case,), asked = cases(f"--op {op} --num-experts 128 --num-tokens 3"), []
    monkeypatch.setattr(dispatch, "loaded", {})
    monkeypatch.setattr(dispatch, "load", lambda key, *_: asked.append(key) or (lambda *_: None))
    measure.calls_of(case, CPU)["aiter_lite"](case.cycled(CPU)[0])
    assert asked == [case.key]


def test_the_weights_outgrow_the_cache(cases, monkeypatch):
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 10**6)
    weights = cases(GATE)[0].cycled(CPU)
    assert 2.5e6 <= sum(weight.nbytes for weight in weights) < 2.5e6 + weights[0].nbytes
    assert len({weight.data_ptr() for weight in weights}) == len(weights)


def test_gates_rivals_do_the_same_job(cases, peers):
    (case,) = cases(GATE)
    calls, weight = measure.calls_of(case, CPU), case.cycled(CPU)[0]
    reference.check(calls["gemm"](weight), *calls["two_calls"](weight), renormalize=True)
    torch.testing.assert_close(calls["torch"](weight)[0], calls["two_calls"](weight)[0])
    peers_of(case)["sglang"]()(weight)
    assert peers.pop()[:2] == ("moe_fused_gate", "bfloat16[3, 128]")


def test_the_pairs_align_what_they_routed(cases, peers):
    (case,) = cases(f"{ALIGNED} --dtype fp32")
    calls, logits = measure.calls_of(case, CPU), case.cycled(CPU)[0]
    expected = reference_align.moe_align(logits.topk(8).indices.int(), 128, 64)
    for name in "two_calls", "torch":
        torch.testing.assert_close(tuple(calls[name](logits)), tuple(expected))
    peers_of(case)["vllm+sglang_small"]()(logits)
    assert [call[0] for call in peers] == ["topk_softmax", "moe_align_small_numel"]
    assert peers[1][1] == "int32[3, 8]"


def test_plain_routers_are_timed_behind_the_same_gemm(monkeypatch):
    monkeypatch.setattr(timing, "device_us", lambda call, inputs: call(inputs[0]))
    found = measure._behind_gemm({"negated": torch.neg}, torch.zeros(3, 8))
    assert found["gemm"].shape == (3, 8)
    assert torch.equal(found["negated"], -found["gemm"])


@pytest.mark.parametrize(("flags", "part"), [*((GATE, n) for n in range(3)), *((ALIGNED, n) for n in range(5))])
def test_one_wrong_value_is_a_mismatch(monkeypatch, capsys, flags, part):
    op = flags.split()[1]
    right = getattr(aiter_lite, op)

    def wrong(*arguments, **options):
        results = right(*arguments, **options)
        if part < len(results):
            results[part].view(-1)[-1] -= 1
        return results

    monkeypatch.setattr(aiter_lite, op, wrong)
    monkeypatch.setattr(timing, "device_us", lambda call, inputs: 1.0)
    assert cli.main(["bench", *flags.split(), "--quick"]) == 1
    assert f"MISMATCH in {op} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--op gate --hidden-size 63", "--hidden-size must be from 64 to 524288 for gate with 128 experts"),
        ("--op gate --num-tokens 999999", "--num-tokens must be from 1 to 131072 for gate"),
        ("--op gate --block-size 4", "not to gate"),
        ("--op route_and_align --logits any", "not to route_and_align"),
        ("--op route_and_align --num-experts 4 --topk 5", "--topk must be from 1 to 4"),
        ("--model qwen3 --op gate --topk 2", "--topk cannot go with --model"),
        (
            "--model qwen3 --op gate,moe_sum",
            "--model applies to --op route, gate, route_and_align, gate_and_align, not to moe_sum",
        ),
        ("--model qwen3 --hidden-size 64", "--hidden-size applies to --op moe_sum, gate, gate_and_align, not to route"),
    ],
)
def test_bad_flags(flags, message):
    assert message in error_of(*flags.split())
