"""`aiter-lite bench` and the sweeps. Nothing here asserts a speed."""

import json
import sys

import pytest
import torch
from cache_support import command
from safetensors.torch import save_file
from support import needs_gpu, output_of, randn, start_python

import aiter_lite
from aiter_lite import cli
from aiter_lite.cli import output, sweep
from aiter_lite.core import registry
from aiter_lite.harness import measure, vllm_library

SMALL = ["--num-tokens", "3", "--num-experts", "8", "--topk", "2"]


@pytest.fixture(autouse=True)
def no_peers(monkeypatch):
    def absent():
        raise ModuleNotFoundError("not here")

    monkeypatch.setattr(vllm_library, "operators", absent)
    monkeypatch.setitem(sys.modules, "sglang.kernels.ops.moe.moe_fused_gate", None)


@pytest.fixture
def no_cold_build(monkeypatch):
    monkeypatch.setattr(measure, "_cold_build", lambda key, target: (1.0, 1000))


def bench_json(capsys, *flags):
    assert cli.main(["bench", "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)["results"]


def test_a_mismatch_fails_the_sweep(monkeypatch, capsys):
    right = aiter_lite.topk_sigmoid
    monkeypatch.setattr(aiter_lite, "topk_sigmoid", lambda weights, ids, logits: right(weights, ids, -logits))
    assert sweep(["topk_sigmoid"], SMALL) == 1
    assert "MISMATCH in topk_sigmoid bf16 8 2 no 3: ids differ in 3 rows" in capsys.readouterr().out


def test_json(device, capsys):
    (result,) = bench_json(capsys, *SMALL, "--op", "topk_softmax", "--no-renormalize", "--device", device)
    assert (result["op"], result["num_tokens"], result["renormalize"], result["mismatch"]) == (
        "topk_softmax",
        3,
        False,
        None,
    )
    assert list(result) == [
        *["op", "dtype", "num_experts", "topk", "renormalize", "num_tokens", "mismatch", "device_us"],
        *["behind_gemm_us", "host_us", "build_seconds", "module_bytes", "peers_not_run", "floor"],
    ]
    assert set(result["device_us"]) == {"aiter_lite", "torch"}
    assert set(result["peers_not_run"]) == {"vllm", "sglang"}
    assert min(result["build_seconds"], result["module_bytes"], *result["device_us"].values()) > 0
    on_gpu = device.type == "cuda"
    assert (result["floor"] is not None) == on_gpu
    assert set(result["behind_gemm_us"]) == ({"gemm", "aiter_lite", "torch"} if on_gpu else set())
    assert set(result["host_us"]) == ({"aiter_lite", "torch.sigmoid"} if on_gpu else set())


def test_the_module_runs_and_names_the_peers_it_lacks():
    text = output_of(start_python("-m", "aiter_lite", "bench", *SMALL, "--op", "topk_sigmoid", "--device", "cpu"))
    assert "Cold build" in text
    assert "vllm was not run" in text


@pytest.mark.usefixtures("no_cold_build")
@pytest.mark.parametrize("tensors", [["router_logits", "vocab_logits"], ["any name"]])
def test_real_logits(device, tmp_path, capsys, tensors):
    path = tmp_path / "logits.safetensors"
    save_file({name: randn(3, 10, 32 + i, dtype=torch.float16) for i, name in enumerate(tensors)}, path)
    (result,) = bench_json(capsys, "--logits", path, "--device", device)
    assert [result[key] for key in ("dtype", "num_tokens", "num_experts", "topk", "mismatch")] == [
        "fp16",
        10,
        32,
        8,
        None,
    ]


def error_of(*flags):
    done = command("bench", *flags)
    assert (done.code, done.out) == (2, "")
    return done.err.partition("error:")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-tokens 1,x", "expected positive integers separated by commas, got 'x'"),
        ("--topk 0", "--topk must be from 1 to 128"),
        ("--topk -1", "expected positive integers"),
        ("--dtype int8", "expected fp32, fp16, bf16, got 'int8'"),
        ("--op gemm", f"expected {', '.join(registry.aliases())}, got 'gemm'"),
        ("--num-experts 8 --topk 9", "--topk must be from 1 to 8"),
        ("--num-experts 70000", "--num-experts must be from 1 to 65536"),
        ("--num-tokens 99999999999", "--num-tokens must be from 1 to"),
        ("--device cuda:99", "there is no cuda:99"),
        ("--device meta", "must be on the CPU or a GPU"),
        ("--logits missing.safetensors", "cannot read missing.safetensors"),
    ],
)
def test_bad_flags(flags, message):
    assert message in error_of(*flags.split())


@pytest.mark.parametrize("flag", ["--t", "--to", "--top", "--h", "--b", "--num-e", "--num-t"])
def test_an_abbreviated_flag_is_refused(flag):
    assert f"unrecognized arguments: {flag} 2" in error_of(flag, 2)


def test_a_cell_is_never_wrapped_or_taken_for_markup(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    texts = ["[bold]a[/bold]", "[/b]", ":smile:", "int32[3, 8]", " ".join(["word"] * 100)]
    assert output.table([{"[red]name": text} for text in texts], left=True).splitlines() == ["[red]name", *texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,2,3\n", "as a safetensors file"),
        ({"a": torch.zeros(2, 2), "b": torch.zeros(2, 2)}, "must hold a tensor named router_logits"),
        ({"router_logits": torch.zeros(2, 2).long()}, "got torch.int64"),
        ({"router_logits": torch.zeros(8)}, "must have shape [..., tokens, experts], got [8]"),
        ({"router_logits": torch.zeros(0, 8)}, "must have shape [..., tokens, experts], got [0, 8]"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "logits.safetensors"
    path.write_bytes(content) if isinstance(content, bytes) else save_file(content, path)
    error = error_of("--logits", path)
    assert str(path) in error
    assert message in error


def test_in_engine_needs_a_gpu():
    done = command("bench --op moe_sum --in-engine --device cpu")
    assert (done.code, done.out) == (2, "")
    assert "--in-engine needs a GPU, got cpu" in done.err


@needs_gpu
@pytest.mark.parametrize("op", ["moe_align", "gate"])
def test_in_engine_on_a_gpu(op):
    (result,) = command(f"bench --op {op} --num-tokens 4 --in-engine --quick --json").json["results"]
    assert (result["in_engine"], result["mismatch"], result["floor"]) == (True, None, None)
    assert {"aiter_lite", "torch"} <= result["device_us"].keys()
