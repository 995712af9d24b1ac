import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import platforms
import pytest
import torch
from support import (
    DTYPES,
    assert_same_bits,
    checked,
    hard_logits,
    output_of,
    randn,
    random_bits,
    refuses,
    routed,
    start_python,
)
from vocab_support import FILTERS, assert_identical, checked_mask, checked_sample, checked_topk, hard_rows

from aiter_lite import jit, moe_sum
from aiter_lite.core.target import CPU_MACHINES, Target, cpu_archs
from aiter_lite.jit import host
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.experts.declaration import SumKey
from aiter_lite.ops.routing.declaration import RouteKey
from aiter_lite.ops.sampling.declaration import SampleKey


def check_every_path():
    for dtype, (experts, k) in zip(DTYPES, [(100, 6), (70, 20), (130, 65)], strict=True):
        logits = hard_logits(experts, dtype)
        checked(logits, k)
        checked(logits, k, score="sigmoid", bias=randn(experts, dtype=dtype), renormalize=True)
    logits, gate = hard_logits(97, torch.float16), {"score": "sqrtsoftplus", "softcap": 9.0, "num_shared_experts": 1}
    checked(logits, 5, bias=randn(96), num_groups=6, topk_groups=2, **gate)
    for dtype in (torch.float16, torch.bfloat16):
        slots, output = random_bits(20, 2, 1001, dtype=dtype), torch.empty(20, 1001, dtype=dtype)
        for options in ({}, {"weights": randn(20, 2), "addend": slots[:, 0].float()}):
            moe_sum(slots, output, **options)
            expected = reference_align.moe_sum(slots, **options)
            torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
        slots, weights = randn(3, 4, 16, dtype=dtype), randn(3, 4)  # in float32, a fused product would show
        expected = reference_align.moe_sum(slots, weights=weights, dtype=torch.float32)
        assert torch.equal(moe_sum(slots, torch.empty(3, 16), weights=weights), expected)


def check_vocabulary_paths(dtypes):
    """Each operator in one of the dtypes, on rows that end in a part of a vector."""
    x, to_sample, to_mask = (hard_rows(5003, dtype) for dtype in dtypes)
    for k in (1, 50, 1025):
        checked_topk(x, k, largest=k != 50)
    for filters in FILTERS:
        checked_sample(to_sample, temperature=0.7, raw_logprobs="min_p" in filters, **filters)
        checked_mask(to_mask, **filters)


@pytest.fixture(params=[arch for arch in CPU_MACHINES if arch != cpu_archs()[-1]])
def other_cpu(request, monkeypatch):
    platforms.ALL[request.param].take_over(monkeypatch)


@pytest.mark.sweep
@pytest.mark.usefixtures("other_cpu")
def test_other_cpus():
    check_every_path()


@pytest.mark.sweep
@pytest.mark.usefixtures("other_cpu")
@pytest.mark.parametrize("turn", [0, *(pytest.param(turn, marks=pytest.mark.slow) for turn in (1, 2))])
def test_the_vocabulary_operators_on_other_cpus(turn):
    check_vocabulary_paths(DTYPES[turn:] + DTYPES[:turn])


@pytest.mark.usefixtures("other_cpu")
@pytest.mark.parametrize("other_cpu", ["armv8-a"], indirect=True)
def test_arm_modules_see_the_callers_aliasing_and_alignment():
    slots = randn(4, 1, 8, dtype=torch.float16)
    with refuses(ValueError, "must have memory of its own"):
        moe_sum(slots, slots[:, 0])
    odd = torch.frombuffer(bytearray(65), dtype=torch.float16, offset=1).view(4, 8)
    with refuses(ValueError, "must start at a multiple of its item size"):
        moe_sum(slots, odd)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu")
@pytest.mark.parametrize(
    ("shape", "instructions"),
    [
        (RouteKey(torch.float32, 100, 6, "softmax"), "scvtf fmaxnm fminnm fmla trn1"),
        (RouteKey(torch.float16, 96, 5, "sqrtsoftplus"), "smax smin fsqrt"),
        (SumKey(torch.bfloat16), "uxtl fadd xtn"),
        (SampleKey(torch.float16), "uxtl fcmgt fmla fcvtzs"),
    ],
)
def test_arm_modules_use_neon(shape, instructions):
    """GCC turns some portable vector code into a lane at a time, which no result would show."""
    listing = host.run(["aarch64-linux-gnu-objdump", "-d", jit.build(shape.spec(Target("cpu", "armv8-a")))], None)
    assert set(instructions.split()) <= set(re.findall(r"(\w+)\tv\d+\.(?:4s|2d|4h),", listing))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++-22"), reason="needs clang-22")
@pytest.mark.usefixtures("cache")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++-22")
    check_every_path()
    check_vocabulary_paths(DTYPES)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++-22"), reason="needs clang-22")
@pytest.mark.usefixtures("cache")
def test_clang_on_arm(monkeypatch):
    replace(platforms.ALL["armv8-a"], loaded={}).take_over(monkeypatch)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")  # where CXX builds Arm's modules
    monkeypatch.setenv("CXX", "clang++-22 --target=aarch64-linux-gnu")
    check_every_path()
    check_vocabulary_paths(DTYPES)


@pytest.mark.sweep
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("call", ["route(x, 8)", "sample(x, top_p=0.9, seed=1)"])
def test_torchs_thread_count_is_used_and_changes_no_bit(call, threads):
    script = f"""
import os, torch, aiter_lite
torch.set_num_threads(1)
logits = torch.randn(5001, 128)
run = lambda x: aiter_lite.{call}
alone = run(logits)
torch.set_num_threads({threads})
before = len(os.listdir("/proc/self/task"))
run(logits[:16])
small = len(os.listdir("/proc/self/task"))
together = run(logits)
print(small - before, len(os.listdir("/proc/self/task")) - before, all(map(torch.equal, alone, together)))
"""
    assert output_of(start_python("-c", script)).split() == ["0", str(threads - 1), "True"]


def vocabulary_results(logits):
    return [
        *checked_topk(logits, 50),
        *checked_sample(logits, top_k=50, top_p=0.9),
        *checked_sample(logits, top_p=0.9),
        checked_mask(logits, top_k=2000, top_p=0.9),
    ]


def test_the_thread_count_changes_no_bit_of_the_vocabulary_operators():
    logits, own, results = hard_rows(20011, torch.float32), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(vocabulary_results(logits))
    finally:
        torch.set_num_threads(own)
    assert_identical(*results)


def test_flush_to_zero_changes_nothing():
    logits = torch.tensor([[1e-40, 2e-40, 3e-40, 4e-40]]).repeat(100_000, 1)
    expected = checked(logits, 2)
    torch.set_flush_denormal(True)
    try:
        flushed = routed(logits, 2)
        assert logits[0, 0] * 1 == 0  # the caller's setting is back
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(flushed, expected)


def test_callers_on_many_threads():
    inputs = [randn(2000, 128, dtype=torch.bfloat16, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda logits: routed(logits, 8), inputs))
    for logits, result in zip(inputs, results, strict=True):
        assert_same_bits(result, checked(logits, 8))


def test_callers_of_the_vocabulary_operators_on_many_threads():
    inputs = [randn(8, 20011, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(vocabulary_results, inputs))
    for logits, result in zip(inputs, results, strict=True):
        assert_identical(result, vocabulary_results(logits))
