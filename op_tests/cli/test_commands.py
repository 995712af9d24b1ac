"""`aiter-lite info`, `list`, `explain` and `clean`."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from cache_support import (
    ANSWER,
    CALL,
    CPU,
    IDLE_LOCKS,
    SUM_SPEC,
    command,
    entries,
    snapshot,
    stalled_builder,
)
from support import ROOT, checked, fork_python, needs_gpu, output_of, randn

from aiter_lite import jit, route
from aiter_lite.core import settings, tuned
from aiter_lite.ops.experts.declaration import AlignKey

QWEN = "explain --op topk_softmax --dtype bf16 --num-experts 128 --topk 8 --renormalize"
pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("name", ["tune", "prebuild", "info", "list", "explain", "clean"])
def test_help(name):
    done = command(f"{name} --help")
    assert (done.code, "--json" in done.out, "Exits with" in done.out) == (0, True, True)


def test_looking_at_a_cache_does_not_make_it(cache):
    assert [command(words).code for words in ("info", "list", QWEN, "clean")] == [0, 0, 0, 0]
    assert not cache.exists()


def test_info(cache):
    library = jit.build(SUM_SPEC)
    facts = command("info --json").json
    assert (facts["devices"][0]["arch"], len(facts["devices"])) == (CPU.arch, 1 + torch.cuda.device_count())
    assert facts["host_compiler"] == json.loads(library.with_name("manifest.json").read_text())["compilers"]
    size = sum(path.stat().st_size for path in library.parent.iterdir())
    counts = {"modules": 1, "stale": 0, "stale_versions": [], "damaged": 0, "unknown": 0}
    assert facts["cache"] == {"path": str(cache), "exists": True, "writable": True, "bytes": size, **counts}
    assert f"{cache} (1 module, " in command("info").out


def test_info_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "none")
    monkeypatch.setenv("AITER_LITE_PREBUILT", str(tmp_path / "absent"))
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", None)
    done = command("info")
    assert done.code == 0
    assert all(
        part in done.out for part in ("apt install g++", "pip install cupy-cuda1", "absent, which does not exist")
    )


@pytest.fixture
def mixed(cache, tmp_path, monkeypatch):
    """An entry of each status."""
    with monkeypatch.context() as patch:
        patch.setattr(settings, "KERNELS", shutil.copytree(settings.KERNELS, tmp_path / "kernels"))
        with (settings.KERNELS / "common/base.h").open("a") as header:
            header.write("// another version\n")
        stale = jit.build(SUM_SPEC)
    (damaged := jit.build(AlignKey(1).spec(CPU))).write_bytes(b"")
    return {"ok": jit.build(SUM_SPEC).parent, "stale": stale.parent, "damaged": damaged.parent}


def test_list_and_clean_stale(cache, mixed):
    done = command("list --json")
    assert done.code == 1
    assert {module["status"]: module["path"] for module in done.json["modules"]} == {
        status: str(path) for status, path in mixed.items()
    }
    before = snapshot(cache)
    assert f"would remove {mixed['stale']}\n" in command("clean --stale --dry-run").out
    assert snapshot(cache) == before
    assert command("clean --stale").out.startswith("Removed 2 folders")
    assert entries(cache) == [mixed["ok"]]
    done = command("list")
    assert (done.code, done.out.endswith("  --op moe_sum --dtype fp32\n")) == (0, True)


def test_an_entry_of_the_first_format_is_stale_and_can_be_cleaned(cache):
    (old := cache / f"module_topk-softmax-float32-e4-k2-sm_90-{'0' * 20}").mkdir(parents=True)
    for name in ("module_topk.so", "device.cu", "device.cubin", "launcher.cpp", "manifest.json"):
        (old / name).write_text('{"format": 1}')
    (cache / "locks").mkdir()
    (cache / "locks" / ("1" * 20)).touch()
    assert [module["status"] for module in command("list --json").json["modules"]] == ["stale"]
    assert command("clean --json").json["removed"] == [str(old)]
    assert list(cache.rglob("*")) == [cache / "locks"]


def test_clean_removes_only_what_the_cache_made(cache, tmp_path, monkeypatch):
    entry, shipped = jit.build(SUM_SPEC).parent, tmp_path / "shipped"
    monkeypatch.setenv("AITER_LITE_PREBUILT", str(shipped))
    outside = shutil.copytree(entry, shipped / entry.name)
    (cache / f"{entry.name[:-4]}0000").symlink_to(outside)
    shutil.copytree(entry, cache / f"{entry.name}.backup")
    annotated = shutil.copytree(entry, cache / f"{entry.name[:-4]}1111")
    for name in ("README.md", "locks/mine", "module_notes", f"{annotated.name}/notes.txt", f"{entry.name[:-4]}2222"):
        (cache / name).write_text("mine")
    others = {path for path in tmp_path.rglob("*") if not path.is_relative_to(entry)}
    done = command("clean")
    assert done.code == 0
    assert f"kept {annotated}: the cache did not make notes.txt in it" in done.out
    assert set(tmp_path.rglob("*")) == others


@pytest.mark.parametrize("name", ["list", "clean"])
def test_a_folder_that_is_not_there(tmp_path, name):
    done = command(f"{name} --cache", tmp_path / "typo")
    assert (done.code, "typo' is not a folder" in done.err) == (2, True)


def test_a_loaded_module_outlives_clean(cache):
    checked(randn(3, 4), 2)
    assert command("clean").code == 0
    checked(randn(50, 4), 2)
    assert not entries(cache)


@pytest.mark.slow
@pytest.mark.parametrize("prelude", ["", IDLE_LOCKS], ids=["locks", "idle locks"])
def test_clean_beside_a_build(cache, tmp_path, prelude):
    with stalled_builder(tmp_path, "-c", f"{prelude}{CALL}") as builder:
        for words in ("clean --dry-run", "clean"):
            assert ("a process is building it" in command(words).out) == (not prelude)
        (tmp_path / "go").touch()
        assert output_of(builder) == ANSWER
    assert len(entries(cache)) == 1


@pytest.mark.slow
def test_clean_after_a_killed_build(cache, tmp_path):
    with stalled_builder(tmp_path, "-c", CALL):
        assert len(entries(cache)) == 1
    assert command("clean --stale").out.startswith("Removed 1 folder")
    assert list(cache.rglob("*")) == [cache / "locks"]


@pytest.mark.slow
def test_processes_build_and_load_while_clean_keeps_running():
    script = "import torch, aiter_lite; from aiter_lite.core import dispatch\n"
    script += f"for _ in range(8): dispatch.loaded.clear(); {CALL}"
    workers, removed = [fork_python("-c", script) for _ in range(2)], 0
    while any(worker.poll() is None for worker in workers):
        done = command("clean --json")
        assert (done.code, command("list").code) == (0, 0)
        removed += len(done.json["removed"])
    assert [output_of(worker) for worker in workers] == [ANSWER * 8] * 2
    assert removed


def test_explain_cites_the_tables_rows_and_the_source(monkeypatch):
    monkeypatch.setattr(tuned, "files", list)
    (module,) = command(f"{QWEN} --arch sm_90 --json --source").json["modules"]
    table = tomllib.loads(Path(module["table"]).read_text())["route"]
    *packed, strided = module["kernels"]
    assert [each["least_rows"] for each in packed] == [1, *(each["most_rows"] + 1 for each in packed[:-1])]
    assert (packed[-1]["most_rows"], strided["strided"]) == (None, True)
    for kernel in module["kernels"]:
        assert (
            table[kernel["row"] - 1].items() >= {name: kernel[name] for name in ("kernel", "lanes", "threads")}.items()
        )
        assert f"\n{kernel['symbol']}(const routing::Batch" in module["sources"]["device.cu"]
    assert "kernels/routing/gpu_teams.h" in module["headers"]
    assert all((ROOT / file).is_file() for file in module["templates"] + module["headers"])
    text = command(f"{QWEN} --arch sm_90 --num-tokens {packed[1]['least_rows']}").out
    assert [f"routing.toml, row {each['row']} " in text for each in packed[1:]] == [True, False]


def test_explain_finds_a_built_module():
    words = f"explain --op moe_sum --dtype fp32 --arch {CPU.arch}"
    assert "built:    no\n" in command(words).out
    assert f"built:    {jit.build(SUM_SPEC).parent}\n" in command(words).out


@needs_gpu
def test_explain_names_the_kernel_that_runs():
    for tokens in (1, 16384):
        logits = randn(tokens, 128, dtype=torch.bfloat16, device="cuda")
        route(logits, 8, renormalize=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            route(logits, 8, renormalize=True)
            torch.cuda.synchronize()
        kernels = command(f"{QWEN} --json --num-tokens {tokens}").json["modules"][0]["kernels"]
        assert [event.name for event in profile.events() if event.name.startswith("topk_")] == [kernels[0]["symbol"]]


def test_a_command_starts_without_dynamo():
    """Importing it takes as long as torch itself."""
    script = "import sys; from aiter_lite import cli; cli.main(['list']); print('torch._dynamo' in sys.modules)"
    assert output_of(fork_python("-c", script)).splitlines()[-1] == "False"
