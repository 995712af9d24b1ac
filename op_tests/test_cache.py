"""Building and caching, with real compilers and processes."""

import json
import logging
import os
import shlex
import shutil
import signal
import stat
import sys
import time

import pytest
import torch
from support import ROOT, checked, hard_logits, output_of, randn, start_python

from aiter_lite import BuildError, jit, route, settings
from aiter_lite.dispatch import Routing
from aiter_lite.ops import module_topk
from aiter_lite.target import Target, target_of

ROUTING = Routing(torch.float32, 4, 2, "softmax")
SPEC = ROUTING.spec(target_of(torch.device("cpu")))
CALL = "import torch, aiter_lite; print(aiter_lite.route(torch.tensor([0., 3, 1, 2]), 2)[1].tolist())"
NO_LOCKS = """
import errno, fcntl
def refuse(*arguments): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache; $(with) 'odd' \"näme\""
    monkeypatch.setenv("AITER_LITE_CACHE", str(folder))
    monkeypatch.setattr(module_topk, "_loaded", {})
    return folder


def entries(cache):
    return sorted(cache.glob("*module_topk*"))


def wrapped_compiler(folder, before):
    """A compiler that runs the shell line `before` ahead of each build."""
    script = folder / "compiler"
    script.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || {{ {before}; }}\nexec {shlex.join(settings.host_compiler())} "$@"\n'
    )
    script.chmod(0o755)
    return script


def test_importing_writes_nothing_and_starts_no_cuda(tmp_path):
    script = """
import os, sys, torch, aiter_lite
print(torch.cuda.is_initialized(), [name for name in sys.modules if name.startswith(("cupy", "tvm_ffi"))], os.listdir())
print(torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0))
"""
    environment = {"HOME": tmp_path, "XDG_CACHE_HOME": None, "AITER_LITE_CACHE": tmp_path / "cache"}
    assert output_of(start_python("-c", script, cwd=tmp_path, **environment)) == "False [] []\nFalse\n"


def test_a_child_forked_after_the_import_can_use_the_device(device):
    script = f"""
import os, torch, aiter_lite
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
print(aiter_lite.route(torch.tensor([0., 3, 1, 2], device="{device}"), 2)[1].tolist())
"""
    assert output_of(start_python("-c", script)) == "[1, 3]\n"


def test_an_entry_holds_the_module_its_source_and_a_manifest(cache, caplog):
    previous = os.umask(0o027)
    try:
        with caplog.at_level(logging.INFO, "aiter_lite"):
            library = jit.build(SPEC)
    finally:
        os.umask(previous)
    assert entries(cache) == [library.parent]
    assert {path.name for path in library.parent.iterdir()} == {"module_topk.so", "cpu.cpp", "manifest.json"}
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


def test_a_warm_cache_can_move_and_needs_no_compiler(cache, tmp_path):
    jit.build(SPEC)
    moved = cache.rename(tmp_path / "moved")
    for name in ("aiter_lite", "kernels", "templates", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    process = start_python(
        "-c", f"{CALL}; print(aiter_lite.__file__)", cwd=tmp_path, AITER_LITE_CACHE=moved, CXX="none"
    )
    assert output_of(process) == f"[1, 3]\n{tmp_path}/aiter_lite/__init__.py\n"
    assert before == {path: path.stat().st_mtime_ns for path in moved.rglob("*")}


def test_only_a_header_in_use_changes_the_key(cache, tmp_path, monkeypatch):
    kernels = shutil.copytree(settings.KERNELS, tmp_path / "kernels")
    monkeypatch.setattr(settings, "KERNELS", kernels)
    first = jit.build(SPEC)
    for header, rebuilds in [("topk/gpu_teams.h", False), ("common/keys.h", True)]:
        before = (kernels / header).stat()
        with (kernels / header).open("a") as file:
            file.write("// edited\n")
        os.utime(kernels / header, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (jit.build(SPEC) != first) == rebuilds


@pytest.mark.parametrize(
    "damage",
    [
        lambda library: library.write_bytes(library.read_bytes()[:5000]),
        lambda library: library.unlink(),
        lambda library: library.with_name("manifest.json").write_text("[]"),
        lambda library: library.with_name("manifest.json").write_bytes(b"\xff"),
    ],
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    damage(jit.build(SPEC))
    checked(randn(3, 4), 2)
    assert len(entries(cache)) == 1


@pytest.mark.parametrize(
    ("prelude", "processes"), [("", 4), (NO_LOCKS, 4), pytest.param("", 16, marks=pytest.mark.slow)]
)
def test_racing_processes(cache, tmp_path, prelude, processes):
    log, ready = tmp_path / "builds", tmp_path / "ready"
    ready.mkdir()
    meet = f"""
import os, pathlib, time, aiter_lite
pathlib.Path({str(ready)!r}, str(os.getpid())).touch()
while len(os.listdir({str(ready)!r})) < {processes}: time.sleep(0.01)
"""
    compiler = wrapped_compiler(tmp_path, f"echo built >> {log}")
    racers = [start_python("-c", f"{meet}{prelude}{CALL}", CXX=compiler) for _ in range(processes)]
    assert [output_of(racer) for racer in racers] == ["[1, 3]\n"] * processes
    assert len(entries(cache)) == 1
    assert (len(log.read_text().split()) > 1) == (prelude == NO_LOCKS)


def test_a_killed_builder_blocks_nobody(cache, tmp_path):
    started = tmp_path / "started"
    builder = start_python("-c", CALL, CXX=wrapped_compiler(tmp_path, f"touch {started}; sleep 600"))
    try:
        while not started.exists():
            assert builder.poll() is None
            time.sleep(0.05)
        builder.kill()  # its compiler lives on
        builder.wait()
        assert output_of(start_python("-c", CALL)) == "[1, 3]\n"
    finally:
        os.killpg(builder.pid, signal.SIGKILL)
        builder.communicate()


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


def test_a_failing_compiler(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(wrapped_compiler(tmp_path, "echo No space left on device >&2; exit 3")))
    with pytest.raises(BuildError, match=r"exited with 3: .*compiler .*cpu\.cpp.*\nNo space left on device"):
        route(randn(3, 4), 2)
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
