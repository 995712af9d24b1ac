"""Building and caching, with real compilers and processes."""

import json
import logging
import os
import platform
import re
import shutil
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cache_support import (
    ANSWER,
    CALL,
    IDLE_LOCKS,
    NO_LOCKS,
    ROUTING,
    SPEC,
    entries,
    error_of,
    meeting,
    stalled_builder,
    wrapped_compiler,
)
from support import ROOT, checked, fork_python, hard_logits, output_of, randn, start_python

from aiter_lite import BuildError, jit, route
from aiter_lite.core import settings
from aiter_lite.core.target import Target, target_named
from aiter_lite.jit.cache import entry_name
from aiter_lite.jit.spec import _inline_headers


def test_importing_writes_nothing_and_starts_no_cuda(tmp_path):
    script = """
import gc, os, sys, torch
variables = dict(os.environ)
import aiter_lite
print(torch.cuda.is_initialized(), [name for name in sys.modules if name.startswith(("cupy", "rich"))], os.listdir())
print(torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0), gc.isenabled(), variables == os.environ)
"""
    environment = {"HOME": tmp_path, "XDG_CACHE_HOME": None, "AITER_LITE_CACHE": tmp_path / "cache"}
    environment["AITER_LITE_RECORD"] = tmp_path / "used.jsonl"
    assert output_of(start_python("-c", script, cwd=tmp_path, **environment)) == "False [] []\nFalse True True\n"


def test_a_child_forked_after_the_import_can_use_the_device(device):
    script = f"""
import os, torch, aiter_lite
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
print(aiter_lite.route(torch.tensor([0., 3, 1, 2], device="{device}"), 2)[1].tolist())
"""
    assert output_of(start_python("-c", script)) == "[1, 3]\n"


@pytest.mark.compiles
def test_an_entry_holds_the_module_its_source_and_a_manifest(cache, caplog):
    previous = os.umask(0o027)
    try:
        with caplog.at_level(logging.INFO, "aiter_lite"):
            library = jit.build(SPEC)
    finally:
        os.umask(previous)
    assert entries(cache) == [library.parent]
    assert {path.name for path in library.parent.iterdir()} == {"module_topk.so", "cpu.cpp", "manifest.json"}
    assert _inline_headers(library.with_name("cpu.cpp").read_text(), "cpu.j2", set()) == SPEC.render("cpu")
    assert {stat.S_IMODE(path.stat().st_mode) for path in library.parent.iterdir()} == {0o640, 0o750}
    assert not list((cache / "locks").iterdir())
    assert json.loads(library.with_name("manifest.json").read_text())["compilers"]
    assert stat.S_IMODE(library.parent.stat().st_mode) == 0o750
    assert library.stat().st_size <= 100_000
    assert f"built {library}" in caplog.text


def test_run_time_values_compile_nothing(cache):
    for tokens, scale, index_dtype in [(1, 1.0, torch.int32), (5000, 2.5, torch.int64), (0, 3, torch.uint32)]:
        logits = randn(tokens, 8)[:, ::2]
        checked(logits, 2, index_dtype, scale=scale)
        route(logits, 2, is_padding=logits[:, 0] > 0)
    assert len(entries(cache)) == 1


@pytest.mark.slow
def test_a_new_process_sees_an_edit_that_kept_its_time(cache, tmp_path):
    jit.build(SPEC)
    for name in ("aiter_lite", "kernels", "templates", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    header = tmp_path / "kernels/routing/cpu_tiles.h"
    before = header.stat()
    header.write_text(f"{header.read_text()}#error the edit was compiled\n")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "the edit was compiled" in error_of(fork_python("-c", CALL, cwd=tmp_path))


def test_only_a_header_in_use_changes_the_key(cache, tmp_path, monkeypatch):
    kernels = shutil.copytree(settings.KERNELS, tmp_path / "kernels")
    monkeypatch.setattr(settings, "KERNELS", kernels)
    first = jit.build(SPEC)
    for header, rebuilds in [("routing/gpu_teams.h", False), ("common/keys.h", True)]:
        before = (kernels / header).stat()
        with (kernels / header).open("a") as file:
            file.write("// edited\n")
        os.utime(kernels / header, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (jit.build(SPEC) != first) == rebuilds


@pytest.mark.parametrize(("arch", "count"), [("sm_90", 2), ("gfx942", 2), ("armv8-a", 1), ("x86-64-v3", 1)])
def test_only_a_gpu_modules_name_depends_on_the_machine_that_builds_it(monkeypatch, arch, count):
    names = set()
    for machine in ("x86_64", "aarch64"):
        monkeypatch.setattr(platform, "machine", lambda machine=machine: machine)
        names.add(entry_name(ROUTING.spec(target_named(arch))))
    assert len(names) == count


@pytest.mark.sweep
@pytest.mark.parametrize(
    "damage",
    [
        lambda library: library.write_bytes(library.read_bytes()[:5000]),
        lambda library: library.unlink(),
        lambda library: library.with_name("manifest.json").write_text("[]"),
        lambda library: library.with_name("manifest.json").write_bytes(b"\xff"),
        lambda library: shutil.rmtree(library.parent) or library.parent.write_text("a file"),
    ],
)
def test_a_damaged_entry_is_rebuilt(cache, damage, caplog):
    damage(library := jit.build(SPEC))
    checked(randn(3, 4), 2)
    assert entries(cache) == [library.parent]
    assert f"{library.parent} is damaged" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("copied", [["module_topk.so"], ["module_topk.so", "manifest.json"]])
def test_another_modules_code_is_never_loaded(cache, tmp_path, copied):
    entry, other = jit.build(SPEC).parent, jit.build(ROUTING.replace(k=3).spec(SPEC.target), tmp_path).parent
    for name in copied:
        shutil.copy(other / name, entry / name)
    assert output_of(fork_python("-c", CALL)) == ANSWER
    assert (entry / "module_topk.so").read_bytes() != (other / "module_topk.so").read_bytes()


@pytest.mark.parametrize(
    ("prelude", "processes"),
    [
        pytest.param("", 4, id="locks"),
        pytest.param(NO_LOCKS, 4, id="refused locks"),
        pytest.param("", 16, id="16 with locks", marks=pytest.mark.slow),
        pytest.param(IDLE_LOCKS, 16, id="16 with idle locks", marks=pytest.mark.slow),
    ],
)
def test_racing_processes(cache, tmp_path, prelude, processes):
    log, manifest = tmp_path / "builds", tmp_path / "used.jsonl"
    script = f"{meeting(tmp_path / 'ready', processes)}{prelude}{CALL}"
    compiler = wrapped_compiler(tmp_path, f"echo built >> {log}")
    racers = [fork_python("-c", script, CXX=compiler, AITER_LITE_RECORD=manifest) for _ in range(processes)]
    assert [output_of(racer) for racer in racers] == [ANSWER] * processes
    assert len(entries(cache)) == 1
    assert (len(log.read_text().split()) > 1) == bool(prelude)
    lines = manifest.read_text().splitlines()
    assert len(set(lines) if prelude else lines) == 1


def test_racing_threads(cache, tmp_path, monkeypatch, device):
    log, together = tmp_path / "builds", threading.Barrier(8)
    monkeypatch.setenv("CXX", str(wrapped_compiler(tmp_path, f'case "$*" in *.cpp*) echo built >> {log};; esac')))

    def call(seed):
        logits = randn(30, 4, device=device, seed=seed)
        together.wait()
        checked(logits, 1 + seed % 2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(8)))
    assert len(entries(cache)) == len(log.read_text().split()) == 2


@pytest.mark.slow
def test_a_child_forked_during_a_build_gets_the_module(cache, tmp_path):
    script = f"""
import os, threading, time, torch, aiter_lite
(builder := threading.Thread(target=aiter_lite.route, args=(torch.ones(4), 2))).start()
while not os.path.exists({str(tmp_path / "started")!r}): time.sleep(0.01)
if os.fork():
    open({str(tmp_path / "go")!r}, "w").close()
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
{CALL}
"""
    with stalled_builder(tmp_path, "-c", script) as parent:
        assert output_of(parent) == ANSWER


def test_a_killed_builder_blocks_nobody(cache, tmp_path):
    script = f"""
import os, threading, time, torch, aiter_lite
threading.Thread(target=aiter_lite.route, args=(torch.ones(4), 2)).start()
while not os.path.exists({str(tmp_path / "started")!r}): time.sleep(0.01)
if not os.fork():
    print("forked", flush=True)
time.sleep(600)
"""
    with stalled_builder(tmp_path, "-c", script) as builder:
        assert builder.stdout.readline() == "forked\n"
        builder.kill()  # its compiler and its child live on
        builder.wait()
        assert output_of(fork_python("-c", CALL)) == ANSWER


def test_cxx_may_be_relative_and_cannot_relax_the_maths(cache, tmp_path, monkeypatch):
    wrapped_compiler(tmp_path, "true")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "./compiler -ffast-math")
    checked(hard_logits(4, torch.float32), 2)


def test_a_missing_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"`no-such-compiler` \(No such file.*Install GCC.*set CXX"):
        route(randn(3, 4), 2)
    assert not entries(cache)


def test_cxx_that_is_no_command(cache, monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(BuildError, match=r"CXX is not a command \(No closing quotation\): 'g\+\+"):
        route(randn(3, 4), 2)


def test_a_failing_compiler(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(wrapped_compiler(tmp_path, "echo its log >&2; exit 3")))
    with pytest.raises(BuildError, match=r"exited with 3: .*compiler .*cpu\.cpp.*\nits log"):
        route(randn(3, 4), 2)
    assert not entries(cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "cause"),
    [
        (1000, r"Cannot write module_topk to the cache .*File too large.*with space"),
        (len(SPEC.render("cpu")) + 100, r"(?s)exited with \d+: .*cpu\.cpp.*File size limit exceeded"),
    ],
    ids=["for the source", "for the compiler"],
)
def test_no_room(cache, room, cause):
    script = f"import aiter_lite, resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room})); {CALL}"
    assert re.search(cause, error_of(start_python("-c", script)))
    assert not entries(cache)


def test_missing_cupy(cache, monkeypatch):
    for name in ("cupy", "cupy_backends.cuda.libs"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(BuildError, match=r"needs CuPy.*`cuda1[23]` extra.*pip install cupy-cuda1[23]x"):
        jit.build(ROUTING.spec(Target("cuda", "sm_90")))
    assert not entries(cache)


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file")
    with pytest.raises(BuildError, match=r"Cannot write module_topk to the cache.*Set AITER_LITE_CACHE"):
        route(randn(3, 4), 2)
    assert cache.read_text() == "a file"
