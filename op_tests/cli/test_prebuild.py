"""`aiter-lite prebuild`: what its flags choose, what it prints, and how it ends."""

import contextlib
import logging
import os
import platform
import pty
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from cache_support import CPU, chosen, command, entries, refusal, snapshot, stalled_builder, wrapped_compiler
from support import ROOT, checked, needs_cupy, randn

from aiter_lite import BuildError, jit
from aiter_lite.core import models
from aiter_lite.core.target import target_of

SUMS = f"prebuild --op moe_sum --dtype fp32,fp16,bf16 --arch {CPU.arch}"
ROUTER = "--op route --dtype bf16 --num-experts 16 --topk 2"
pytestmark = pytest.mark.usefixtures("cache")


def test_a_sweep_builds_what_calls_then_load(cache, monkeypatch, caplog):
    sweep = f"prebuild --op topk_sigmoid --dtype fp16,bf16 --num-experts 128 --topk 1,8 --arch {CPU.arch}"
    with caplog.at_level(logging.INFO, "aiter_lite"):
        done = command(sweep)
    assert (done.code, done.err.count("built in"), caplog.text.count("built ")) == (0, 4, 4)
    assert done.out.startswith(f"4 modules for {CPU.arch}: 4 built. ")
    before = snapshot(cache)
    monkeypatch.setenv("CXX", "none")
    for dtype, k in [(torch.float16, 1), (torch.float16, 8), (torch.bfloat16, 1), (torch.bfloat16, 8)]:
        checked(randn(5, 128, dtype=dtype), k, score="sigmoid")
    again = command(f"{sweep} --json")
    assert (again.code, again.err, again.json["cached"], again.json["built"]) == (0, "", 4, 0)
    assert {module["path"] for module in again.json["modules"]} == set(map(str, entries(cache)))
    assert again.json["bytes"] == sum(path.stat().st_size for path in cache.glob("module*/*"))
    assert snapshot(cache) == before


@needs_cupy
def test_archs_of_both_kinds_with_no_gpu(cache):
    done = command(f"prebuild --op moe_sum --dtype bf16 --arch sm_90,{CPU.arch} --arch sm_75 --json")
    assert [(each["arch"], each["status"]) for each in done.json["modules"]] == [
        (arch, "built") for arch in ("sm_90", CPU.arch, "sm_75")
    ]
    assert len(entries(cache)) == 3


@pytest.mark.parametrize(
    ("arch", "machine", "builder", "elf_machine"),
    [("armv8-a", "aarch64", "x86_64", 183), ("x86-64", "x86_64", "aarch64", 62)],
)
def test_another_kind_of_machine_finds_what_was_built_for_it(cache, monkeypatch, arch, machine, builder, elf_machine):
    if not shutil.which(f"{machine}-linux-gnu-g++"):
        pytest.skip(f"needs {machine}-linux-gnu-g++")
    monkeypatch.setattr(platform, "machine", lambda: builder)
    monkeypatch.setenv("CXX", "none")
    words = f"prebuild --op moe_align --num-experts 8 --arch {arch}"
    assert command(words).code == 0
    (module,) = command("list --json").json["modules"]
    assert (module["status"], module["compilers"].split()[0]) == ("ok", f"{machine}-linux-gnu-g++")
    assert (entries(cache)[0] / "module_align.so").read_bytes()[18] == elf_machine
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert command(f"{words} --check").code == 0


@pytest.mark.parametrize(
    ("arch", "builder", "package"),
    [("armv8-a", "x86_64", "g++-aarch64-linux-gnu"), ("x86-64-v3", "aarch64", "g++-x86-64-linux-gnu")],
)
def test_a_missing_cross_compiler_names_its_package(cache, tmp_path, monkeypatch, arch, builder, package):
    monkeypatch.setattr(platform, "machine", lambda: builder)
    monkeypatch.setenv("PATH", str(tmp_path))
    done = command(f"prebuild --op moe_sum --dtype fp32 --arch {arch}")
    assert (done.code, f"apt install {package})" in done.err, entries(cache)) == (1, True, [])


def test_the_default_arch_is_this_machines():
    done = command("prebuild --check --json --op sample --dtype fp32")
    own = target_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert done.json["modules"][0]["arch"] == own.arch


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        (ROUTER, "renormalize", [False, True]),
        (f"{ROUTER} --renormalize --bias none,bfloat16", "bias", [None, "bf16"]),
        (f"{ROUTER},20 --num-experts 32 --renormalize", "topk", [2, 2, 20]),
        (f"{ROUTER} --op topk_softmax,moe_fused_gate --score softmax --no-renormalize", "op", ["route"]),
        (f"{ROUTER} --op topk_sigmoid --score identity --renormalize", "score", ["identity", "sigmoid"]),
        (f"{ROUTER} --renormalize --num-groups 1,4 --topk-groups 1,2,4", "topk_groups", [None, 1, 2]),
        (
            "--op biased_grouped_topk --dtype fp32 --num-experts 8 --topk 2 --num-groups 2 --topk-groups 1",
            "bias",
            ["fp32"] * 2,
        ),
        ("--op topk,top_k_sampling,sample --dtype fp16 --topk 50", "op", ["topk", "sample"]),
        ("--op sample,token_logprobs,verify,sampling_probs --dtype fp32 --edits", "edits", [True, None, True, True]),
        ("--op sample,verify --dtype fp32", "edits", [None, None]),
        ("--op moe_align --num-experts 8,64,512 --arch sm_90", "num_experts", [8, 512]),
    ],
)
def test_what_a_sweep_chooses(flags, key, expected):
    assert [options.get(key) for options in chosen(flags)] == expected


def test_a_sweeps_dtype_takes_nothing_from_a_model():
    both = chosen("--model qwen3 --op moe_sum --dtype fp16")
    assert [options for options in chosen("--model qwen3") if options not in both] == []


@pytest.mark.parametrize(("arch", "gates", "aligns"), [("sm_90", 3, 2), ("gfx942", 3, 2), (CPU.arch, 2, 0)])
def test_a_model_has_fused_modules_where_they_have_kernels(arch, gates, aligns):
    operators = [options["op"] for options in chosen("--model qwen3 --arch", arch)]
    assert (operators.count("gate"), operators.count("route_and_align")) == (gates, aligns)


def test_all_models_share_their_samplers():
    every = chosen("--model all")
    assert {options.get("num_experts") for options in every} >= {each.num_experts for each in models.table().values()}
    assert [options["dtype"] for options in every if options["op"] == "sample"] == [
        "bf16",
        "fp32",
    ] * 2  # and with edits


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "pass --model, --config, --manifest or --op"),
        ("--model qwen", "expected mixtral, "),
        ("--model /models/qwen", "pass a model's files to --config"),
        ("--model qwen3 --topk 4", "--topk is only for --op route, "),
        ("--op sample --dtype fp32 --softcap", "--softcap is only for --op route, moe_fused_gate"),
        ("--op mask_logits --dtype fp32 --edits", "--edits is only for --op sample, sampling_probs, verify"),
        ("--model qwen3 --edits", "--edits is only for --op sample, "),
        ("--op route --dtype fp32", "route needs --num-experts and --topk"),
        (f"{ROUTER},17", "--topk must be from 1 to 16"),
        (f"{ROUTER} --num-experts 65537", "--num-experts must be from 1 to 65536"),
        (f"{ROUTER} --num-groups 4", "--num-groups and --topk-groups go together"),
        (f"{ROUTER} --num-groups 3 --topk-groups 1", "--num-groups must divide the 16 experts"),
        (f"{ROUTER} --num-groups 16 --topk-groups 1", "--topk must be at most 1"),
        (f"{ROUTER} --jobs 0", "expected a positive integer"),
        (f"{ROUTER} --cache ''", "'' is not a folder"),
        (f"{ROUTER} --cache {__file__}", "is not a folder"),
        (f"{ROUTER} --op biased_grouped_topk --bias none", "--bias cannot be none"),
        *((f"{ROUTER} --arch='{arch}'", f"got {arch!r}") for arch in ("sm_70", "942", "native", "../x", "")),
        (f"{ROUTER} --arch gfx906", "gfx90a, gfx942, "),
        (f"{ROUTER} --arch riscv64", "x86-64-v4, armv8-a; got 'riscv64'"),
    ],
)
def test_bad_flags_build_nothing(cache, flags, cause):
    assert cause in refusal(flags)
    assert not cache.exists()


def test_a_sweep_past_the_limit():
    counts = ",".join(map(str, range(1, 2001)))
    assert "8000000 combinations, and the limit is 4096" in refusal(
        f"--op route --dtype fp32 --topk {counts} --num-experts {counts}"
    )


def test_check_builds_nothing_and_sees_prebuilt_folders(cache, tmp_path, monkeypatch):
    assert command(f"prebuild --op moe_sum --dtype fp16 --arch {CPU.arch} --cache", tmp_path / "shipped").code == 0
    monkeypatch.setenv("AITER_LITE_PREBUILT", str(tmp_path / "shipped"))
    done = command(f"{SUMS} --check")
    assert (done.code, cache.exists()) == (1, False)
    assert f"missing: aiter-lite prebuild --arch {CPU.arch} --op moe_sum --dtype bf16\n" in done.out
    assert "1 cached, 2 missing" in done.out
    assert command(f"prebuild --op moe_sum --dtype fp16 --arch {CPU.arch} --check").code == 0


def test_one_failure_does_not_stop_the_others(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(wrapped_compiler(tmp_path, "case $PWD in *-float16-*) echo its log; exit 3;; esac")))
    done = command(f"{SUMS} --json --jobs 1")
    assert (done.code, len(entries(cache))) == (1, 2)
    assert [module["status"] for module in done.json["modules"]] == ["built", "failed", "built"]
    assert "its log" in done.json["modules"][1]["error"]
    assert "its log" in done.err


def test_a_missing_compiler_is_told_once(monkeypatch):
    monkeypatch.setenv("CXX", "none")
    done = command(SUMS)
    assert (done.code, done.err.count("\n"), "3 failed" in done.out) == (1, 1, True)
    assert "Cannot run the C++ compiler" in done.err


def test_missing_cupy_is_told_before_other_archs_are_built(monkeypatch):
    def build(spec, folder):
        raise BuildError(f"tried {spec.target.arch}")

    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", None)
    monkeypatch.setattr(jit, "build", build)
    done = command(f"prebuild --op moe_sum --dtype fp16,bf16 --arch {CPU.arch},sm_80,sm_90")
    first, *rest = done.err.splitlines()
    assert (done.code, "needs CuPy" in first, "6 failed" in done.out) == (1, True, True)
    assert [CPU.arch in line for line in rest] == [True] * 3


def test_builds_run_side_by_side(tmp_path, monkeypatch):
    (running := tmp_path / "running").mkdir()
    met = f"[ $(ls {running} | wc -l) = 3 ]"
    meet = f"touch {running}/$$; for _ in $(seq 600); do {met} && break; sleep 0.1; done; {met} || exit 1"
    monkeypatch.setenv("CXX", str(wrapped_compiler(tmp_path, meet)))
    assert command(f"{SUMS} --jobs 3").code == 0


@pytest.mark.slow
def test_an_interrupt_leaves_nothing_half_built(cache, tmp_path):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import aiter_lite.__main__"
    with stalled_builder(tmp_path, "-c", script, *SUMS.split(), "--jobs", 1) as builder:
        os.killpg(builder.pid, signal.SIGINT)
        _, stderr = builder.communicate(timeout=60)
        assert (builder.returncode, stderr) == (130, "aiter-lite prebuild: error: interrupted\n")
    assert not entries(cache)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_stdout_stays_clean():
    screen, terminal = pty.openpty()
    words = [sys.executable, "-m", "aiter_lite", *SUMS.split(), "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(words, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
            while chunk := reader.read(4096):
                shown += chunk
        assert process.stdout.read().startswith(b"{")
    assert b"Building" in shown
    assert b"3/3" in shown
