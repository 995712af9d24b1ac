import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DTYPES, assert_same_bits, checked, hard_logits, output_of, randn, routed, start_python

from aiter_lite import target
from aiter_lite.ops import module_topk


def check_every_path():
    for dtype, (experts, k) in zip(DTYPES, [(100, 6), (70, 20), (130, 65)], strict=True):
        logits = hard_logits(experts, dtype)
        checked(logits, k)
        checked(logits, k, score="sigmoid", bias=randn(experts, dtype=dtype), renormalize=True)


@pytest.mark.parametrize("arch", target.cpu_archs()[:-1])
def test_older_levels(monkeypatch, arch):
    monkeypatch.setattr(target, "cpu_archs", lambda: (arch,))
    monkeypatch.setattr(module_topk, "_loaded", {})
    check_every_path()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setenv("AITER_LITE_CACHE", str(tmp_path))
    monkeypatch.setattr(module_topk, "_loaded", {})
    check_every_path()


@pytest.mark.parametrize("threads", [1, 3])
def test_torchs_thread_count_is_used_and_changes_no_bit(threads):
    script = f"""
import os, torch, aiter_lite
torch.set_num_threads(1)
logits = torch.randn(5001, 128)
alone = aiter_lite.route(logits, 8)
torch.set_num_threads({threads})
before = len(os.listdir("/proc/self/task"))
aiter_lite.route(logits[:16], 8)
small = len(os.listdir("/proc/self/task"))
together = aiter_lite.route(logits, 8)
print(small - before, len(os.listdir("/proc/self/task")) - before, all(map(torch.equal, alone, together)))
"""
    assert output_of(start_python("-c", script)).split() == ["0", str(threads - 1), "True"]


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
