"""Serving from prebuilt folders: frozen, moved, read-only, and with no compiler."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from cache_support import (
    ANSWER,
    CALL,
    CPU,
    HOMELESS,
    NO_CUPY,
    ROUTING,
    SHARED_CACHE,
    SPEC,
    SUM_SPEC,
    UNPRIVILEGED,
    command,
    entries,
    error_of,
    ship,
    snapshot,
)
from serve_model import serve
from support import ROOT, checked, fork_python, needs_cupy, output_of, randn, refuses, start_python

import aiter_lite
from aiter_lite import BuildError, jit
from aiter_lite.compat import sglang
from aiter_lite.core import dispatch, models
from aiter_lite.core.target import Target, cpu_archs, target_of
from aiter_lite.jit.cache import entry_name

BARE = {"CXX": None, "PATH": "", "HOME": None, "XDG_CACHE_HOME": None, "PYTHONDONTWRITEBYTECODE": None}


@pytest.fixture
def read_only():
    folders = []

    def chmod(mode, *paths):
        subprocess.run(["chmod", "-R", mode, *paths], check=True)

    yield lambda folder: chmod("a-w", folder) or folders.append(folder)
    for folder in folders:
        chmod("u+w", folder)


@pytest.fixture
def frozen(cache, monkeypatch):
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")


@pytest.mark.sweep
@pytest.mark.parametrize("variable", ["AITER_LITE_PREBUILT", "AITER_LITE_CACHE", None])
def test_a_moved_read_only_install_with_no_home_and_no_compiler(cache, tmp_path, read_only, variable):
    jit.build(SPEC)
    image = tmp_path / "image"
    for name in ("aiter_lite", "kernels", "templates", "configs"):
        shutil.copytree(ROOT / name, image / name)
    moved = cache.rename(image / ("modules" if variable else "jit_cache"))
    read_only(image)
    before = snapshot(tmp_path)
    script = f"{UNPRIVILEGED}{HOMELESS}{NO_CUPY}{CALL}; print(aiter_lite.__file__)"
    environment = BARE | {"AITER_LITE_CACHE": None} | ({variable: moved} if variable else {})
    assert (
        output_of(start_python("-c", script, cwd=image, **environment)) == f"{ANSWER}{image}/aiter_lite/__init__.py\n"
    )
    assert before == snapshot(tmp_path)


@pytest.mark.slow
def test_a_miss_goes_to_the_writable_folder(cache, tmp_path, read_only):
    first, second = tmp_path / "first", tmp_path / "second"
    jit.build(SUM_SPEC, second)
    jit.build(SPEC, first).write_bytes(b"damaged")
    read_only(first)
    read_only(second)
    script = f"{UNPRIVILEGED}{CALL}; aiter_lite.moe_sum(torch.ones(3, 1), total := torch.empty(1)); print(total.item())"
    folders = os.pathsep.join(map(str, [tmp_path / "absent", first, "", second]))
    assert output_of(fork_python("-c", script, AITER_LITE_PREBUILT=folders)) == f"{ANSWER}3.0\n"
    assert [entry.name for entry in entries(cache)] == [entry_name(SPEC)]


@pytest.mark.slow
def test_a_miss_with_nowhere_to_write(cache, read_only):
    cache.mkdir()
    read_only(cache)
    message = error_of(fork_python("-c", f"{UNPRIVILEGED}{CALL}"))
    assert f"Cannot write module_topk to the cache {cache} (Permission denied). Set AITER_LITE_CACHE" in message


@pytest.mark.slow
def test_an_entry_that_this_user_cannot_read_is_left_to_its_owner(cache):
    (entry := jit.build(SPEC).parent).chmod(0)
    try:
        output, log = fork_python("-c", f"{UNPRIVILEGED}{CALL}").communicate(timeout=300)
    finally:
        entry.chmod(0o700)
    assert (output, f"Cannot publish {entry} (Permission denied)" in log) == (ANSWER, True)
    assert jit.find(entry_name(SPEC), [cache]).folder == entry


def test_the_command_that_a_miss_prints_mends_it(frozen, cache):
    message = error_of(start_python("-c", f"{NO_CUPY}{CALL}", **BARE | {"PYTHONDONTWRITEBYTECODE": 1}))
    assert f"AITER_LITE_NO_JIT forbids compiling it.\nLooked in: {cache}\n{cache} does not exist." in message
    assert not cache.exists()
    program, *words = message.splitlines()[-1].split()
    assert (program, words[:3]) == ("aiter-lite", ["prebuild", "--arch", CPU.arch])
    assert "1 built" in output_of(fork_python("-m", "aiter_lite", *words))
    assert output_of(fork_python("-c", f"{NO_CUPY}{CALL}", CXX="none")) == ANSWER


X, IDS = randn(3, 12), torch.zeros(3, 2, dtype=torch.int32)
WEIGHTS = torch.empty(3, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda: aiter_lite.topk_sigmoid(WEIGHTS[:, :2], IDS, X.half()),
        lambda: aiter_lite.topk_softmax(WEIGHTS, IDS, IDS.clone(), X, True, 1),
        lambda: aiter_lite.route(X, 2, num_shared_experts=2, softcap=3.0, num_valid=torch.tensor(2)),
        lambda: aiter_lite.route(X, 2, score="sqrtsoftplus", hash_table=IDS, token_ids=IDS[:, 0]),
        lambda: aiter_lite.biased_grouped_topk(X, X[0].bfloat16(), WEIGHTS[:, :2], IDS, 4, 2, False),
        lambda: sglang.topk_softmax(WEIGHTS[:, :2], IDS, X, False, 3.0, X[0]),
        lambda: sglang.moe_fused_gate(X, None, 3, num_fused_shared_experts=1, num_expert_group=3, topk_group=2),
        lambda: aiter_lite.moe_align(IDS, 300, 16),
        lambda: aiter_lite.moe_sum(X.half(), X[0].half()),
        lambda: aiter_lite.top_k_sampling(X.bfloat16(), 2),
    ],
)
def test_any_calls_command_chooses_just_its_module(frozen, monkeypatch, call):
    wanted, load = [], jit.load
    monkeypatch.setattr(jit, "load", lambda spec: wanted.append(entry_name(spec)) or load(spec))
    with pytest.raises(BuildError) as miss:
        call()
    flags = str(miss.value).rpartition("aiter-lite prebuild")[2]
    assert [module["name"] for module in command(f"explain --json {flags}").json["modules"]] == wanted


def test_another_cpu_level_is_a_miss(frozen, cache):
    if len(cpu_archs()) < 2:
        pytest.skip("this CPU has one level")
    jit.build(ROUTING.spec(Target("cpu", cpu_archs()[-2])))
    with refuses(BuildError, f"Modules like it are there for {cpu_archs()[-2]}."):
        aiter_lite.route(randn(4), 2)


@pytest.mark.slow
@needs_cupy
def test_another_gpu_arch_is_a_miss(frozen, device):
    other = "sm_86" if target_of(device).arch == "sm_80" else "sm_80"
    jit.build(ROUTING.spec(Target("cuda", other)))
    message = error_of(fork_python("-c", CALL.replace("2])", f"2], device='{device}')")))
    assert f"Modules like it are there for {other}." in message
    assert f"prebuild --arch {target_of(device).arch} " in message


def test_a_damaged_entry_is_a_miss_and_stays(frozen):
    (library := jit.build(SPEC)).write_bytes(b"damaged")
    with refuses(BuildError, f"{library.parent} is damaged"):
        checked(randn(3, 4), 2)
    assert library.read_bytes() == b"damaged"
    assert (
        command("prebuild --op route --dtype fp32 --num-experts 4 --topk 2 --no-renormalize --arch", CPU.arch).code == 0
    )
    checked(randn(3, 4), 2)


@pytest.mark.parametrize(
    ("value", "is_frozen"), [("1", True), ("true", True), ("0", False), ("", False), ("No", False)]
)
def test_the_switch(cache, monkeypatch, value, is_frozen):
    monkeypatch.setenv("AITER_LITE_NO_JIT", value)
    monkeypatch.setenv("CXX", "none")
    with refuses(BuildError, "is not prebuilt" if is_frozen else "Cannot run the C++ compiler"):
        aiter_lite.route(X, 2)


@pytest.mark.parametrize("name", models.table())
def test_a_models_prebuild_is_just_what_serving_it_calls(cache, monkeypatch, name):
    hopper, called = Target("cuda", "sm_90"), set()
    monkeypatch.setattr(dispatch, "target_for", lambda *_: hopper)
    monkeypatch.setattr(jit, "load", lambda spec: called.add(entry_name(spec)) or (lambda *_: True))
    list(serve(models.table()[name], torch.device("cpu")))
    assert called == {module["name"] for module in command("explain --json --arch sm_90 --model", name).json["modules"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-next", "deepseek-v3", "deepseek-v4-flash"])
def test_a_model_is_served_frozen(frozen, tmp_path, device, name):
    folder, arch = tmp_path / "shipped", target_of(device).arch
    build = ["-m", "aiter_lite", "prebuild", "--model", name, "--arch", arch, "--cache", SHARED_CACHE, "--json"]
    ship(json.loads(output_of(start_python(*build, CUDA_VISIBLE_DEVICES=""))), folder)
    script = f"{NO_CUPY}import runpy; runpy.run_path('serve_model.py', run_name='__main__')"
    server = fork_python("-c", script, name, device, cwd=ROOT / "op_tests", AITER_LITE_PREBUILT=folder, CXX="none")
    assert output_of(server).endswith("calls are right\n")


@needs_cupy
@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4-flash"])
def test_a_model_for_one_gpu_fits_3_mb(cache, name):
    done = command("prebuild --json --arch sm_90 --model", name, "--cache", SHARED_CACHE)
    assert done.code == 0
    ship(done.json, cache)
    assert 1e6 < sum(path.lstat().st_size for path in cache.rglob("*")) <= 3e6
