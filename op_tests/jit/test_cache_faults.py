"""Modules that cannot load, file systems that refuse, and builders that stall. Most share one real build."""

import errno
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from cache_support import ANSWER, CALL, CPU, SPEC, command, entries, snapshot, stalled_builder
from support import checked, output_of, randn, refuses, start_python

import aiter_lite
from aiter_lite import BuildError, jit
from aiter_lite.core import settings
from aiter_lite.jit import cache as jit_cache
from aiter_lite.jit import ffi, host, loader, locks
from aiter_lite.jit.entry import Entry, sha256

CHECK = f"prebuild --check --op route --dtype fp32 --num-experts 4 --topk 2 --no-renormalize --arch {CPU.arch}"
RUN = 'extern "C" int __tvm_ffi_run() { return 0; }'


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return jit.build(SPEC, tmp_path_factory.mktemp("built"))


@pytest.fixture
def entry(cache, built, monkeypatch):
    """SPEC's place in an empty cache. The compiler now only copies the shared build."""
    monkeypatch.setattr(host, "build", lambda _, output, *__: shutil.copy(built, output))
    monkeypatch.setattr(loader, "_by_checksum", {})
    return Entry(cache / built.parent.name)


@pytest.fixture
def published(entry):
    jit.build(SPEC)
    return entry


def routes():
    checked(randn(3, 4), 2)


def rewrite(entry, **facts):
    """A fact given as None is left out."""
    kept = {name: value for name, value in (entry.facts() | facts).items() if value is not None}
    (entry.folder / "manifest.json").write_text(json.dumps(kept))


def shared_object(path, source, *flags):
    arguments = ["-shared", "-fPIC", "-nostdlib", "-x", "c++", "-", *flags, "-o", path]
    subprocess.run([*settings.host_compiler(), *arguments], input=source, text=True, check=True)
    return path.read_bytes()


def refuse_renaming_folders(monkeypatch, number):
    def rename(path, target):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "rename", rename)


def test_a_sanitized_build_is_not_published(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", shlex.join([*settings.host_compiler(), "-fsanitize=address"]))
        with pytest.raises(BuildError, match=r"cannot be loaded: it needs the symbol __asan_.*-fsanitize=address"):
            routes()
    assert not entries(cache)
    routes()


UNLOADABLE = {
    "needs the symbol absent": lambda path: shared_object(
        path, 'extern "C" int absent(); extern "C" int __tvm_ffi_run() { return absent(); }'
    ),
    "links libasan.so": lambda path: shared_object(path, RUN, "-Wl,--no-as-needed", "-l:libasan.so"),
    "exports no function": lambda path: shared_object(path, RUN, "-fvisibility=hidden"),
    "is not a 64-bit shared object": lambda path: shared_object(path, RUN, "-c"),
    "is for ELF machine 21": lambda path: (code := shared_object(path, RUN))[:18] + b"\x15\0" + code[20:],
}


@pytest.mark.parametrize("cause", UNLOADABLE)
def test_an_intact_entry_that_cannot_load_is_named_and_rebuilt(published, monkeypatch, caplog, cause):
    published.library.write_bytes(code := UNLOADABLE[cause](published.library))
    rewrite(published, sha256=sha256(code))
    fault = f"{published.folder.name} cannot be loaded: it {cause}"
    listed = command("list")
    assert (listed.code, fault in listed.out, command(CHECK).code) == (1, True, 1)
    assert "(0 modules, 1 damaged, " in command("info").out
    with monkeypatch.context() as patch:
        patch.setenv("AITER_LITE_NO_JIT", "1")
        with refuses(BuildError, fault):
            routes()
    routes()
    assert fault in caplog.text
    assert (command("list").code, command(CHECK).code) == (0, 0)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"{RUN} __attribute__((constructor)) void start() {{ __builtin_abort(); }}", "it ends the process"),
        (None, "it is not a 64-bit shared object"),
    ],
    ids=["aborts", "no output"],
)
def test_prebuild_does_not_publish_what_cannot_load(cache, monkeypatch, source, cause):
    monkeypatch.setattr(host, "build", lambda _, output, *__: source and shared_object(output, source))
    with refuses(BuildError, f"cannot be loaded: {cause}"):
        jit.build(SPEC)
    assert not entries(cache)


def test_a_loaded_module_does_not_depend_on_its_file(published):
    script = f"{CALL}; open({str(published.library)!r}, 'w').close(); {CALL}"
    assert output_of(start_python("-c", script)) == ANSWER * 2  # not forked, which would skip a crash at exit


@pytest.mark.parametrize("exists", [True, False])
def test_loading_needs_no_temporary_folder_and_leaves_nothing_in_one(published, tmp_path, monkeypatch, exists):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temporary"))
    if exists:
        folder.mkdir()
    routes()
    assert not list(folder.glob("*"))


def test_a_module_that_is_cleaned_just_before_it_is_opened_in_place(published, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    cleaned, entry_point = [], ffi.entry_point
    monkeypatch.setattr(
        ffi, "entry_point", lambda path: cleaned.append(command("clean --json").json) or entry_point(path)
    )
    routes()
    assert [(len(each["removed"]), len(each["kept"])) for each in cleaned] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("number", [errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE], ids=errno.errorcode.get)
def test_a_call_runs_its_own_build_if_the_winners_is_not_visible(cache, entry, monkeypatch, caplog, number):
    refuse_renaming_folders(monkeypatch, number)
    routes()
    assert "runs its own build" in caplog.text
    assert not entries(cache)


def test_prebuild_waits_until_the_winners_entry_is_visible(entry, built, monkeypatch):
    refuse_renaming_folders(monkeypatch, errno.ENOTEMPTY)
    with monkeypatch.context() as patch:
        patch.setattr(jit_cache, "VISIBLE_WITHIN", 0)
        with refuses(BuildError, f"Another process published {entry.folder}"):
            jit.build(SPEC)
    monkeypatch.setattr(jit_cache.time, "sleep", lambda _: shutil.copytree(built.parent, entry.folder))
    assert jit.build(SPEC).read_bytes() == built.read_bytes()


def test_a_folder_that_cannot_be_renamed_is_mended_and_cleaned(cache, published, monkeypatch):
    published.library.write_bytes(b"damaged")
    refuse_renaming_folders(monkeypatch, errno.EXDEV)
    routes()
    assert published.usable()
    assert command("clean").code == 0
    assert not entries(cache)


def test_mending_an_entry_keeps_a_file_of_somebody_elses(published):
    published.library.unlink()
    (notes := published.folder / "notes.txt").write_text("mine")
    routes()
    assert (notes.read_text(), bool(published.usable())) == ("mine", True)


def test_another_users_damaged_entry_is_put_aside(published, monkeypatch):
    def refuse(source, target):
        raise PermissionError(errno.EACCES, "Permission denied")

    published.library.write_bytes(b"damaged")
    monkeypatch.setattr(type(published.folder), "replace", refuse)
    routes()
    assert published.usable()


def test_mending_does_not_write_through_a_link(published, tmp_path):
    published.library.write_bytes(b"damaged")
    published.folder.symlink_to(shipped := published.folder.rename(tmp_path / "shipped"))
    before = snapshot(shipped)
    routes()
    assert (snapshot(shipped), bool(published.usable())) == (before, True)


@pytest.mark.parametrize("way", ["itself", "relative", "home", "parent", "link", "linked entry", "linked files"])
def test_clean_keeps_prebuilt_modules(cache, published, tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (other := tmp_path / "other").mkdir()
    (other / "link").symlink_to(cache)
    if way == "linked entry":
        (other / published.folder.name).symlink_to(published.folder)
    if way == "linked files":
        shutil.copytree(published.folder, other / published.folder.name, copy_function=os.symlink)
    spellings = {"itself": cache, "relative": f"other/../{cache.name}/", "home": f"~/{cache.name}"}
    spellings |= {"parent": tmp_path, "link": other / "link"}
    monkeypatch.setenv("AITER_LITE_PREBUILT", f"{tmp_path / 'absent'}:{spellings.get(way, other)}")
    before = snapshot(cache)
    for done in (command("clean"), command("clean --cache", other / "link")):
        assert (done.code, "it is part of AITER_LITE_PREBUILT" in done.out) == (0, True)
    assert snapshot(cache) == before


def test_clean_takes_the_caches_modules_from_beside_a_prebuilt_folder(cache, published, monkeypatch):
    shipped = shutil.copytree(published.folder, cache / "shipped" / published.folder.name)
    monkeypatch.setenv("AITER_LITE_PREBUILT", str(shipped.parent))
    assert command("clean --json").json["removed"] == [str(published.folder)]
    assert Entry(shipped).usable()


@pytest.mark.parametrize(("recorded", "shown"), [("0.1.7+gabc", "0.1.7+gabc"), (None, "0.1.0")])
def test_the_version_that_built_a_stale_module_is_named(cache, published, monkeypatch, recorded, shown):
    assert published.facts()["version"] == aiter_lite.__version__
    stale = Entry(published.folder.rename(cache / published.folder.name.replace(published.key, "0" * 20)))
    rewrite(stale, key=stale.key, version=recorded)
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    with refuses(BuildError, f"built by aiter-lite {shown}.\n") as miss:
        routes()
    assert f"this version of aiter-lite, {aiter_lite.__version__}," in str(miss.value)
    assert f"(0 modules, 1 stale from {shown}, " in command("info").out
    assert [module["version"] for module in command("list --json").json["modules"]] == [shown]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "QUIET_WAIT", 0)
    monkeypatch.setattr(locks, "LONGEST_WAIT", 0.05)


@pytest.mark.slow
def test_a_stopped_builder_is_named_and_passed(cache, entry, impatient, tmp_path, caplog):
    with stalled_builder(tmp_path, "-c", CALL) as builder:
        builder.send_signal(signal.SIGSTOP)
        routes()
        assert f"for process {builder.pid} on {platform.node()}, which holds" in caplog.text
        (tmp_path / "go").touch()
        builder.send_signal(signal.SIGCONT)
        assert output_of(builder) == ANSWER
    assert entries(cache) == [entry.folder]


def test_locks_that_are_kept_are_named_and_passed(cache, entry, impatient, tmp_path, monkeypatch, caplog):
    cache.mkdir()
    monkeypatch.setenv("AITER_LITE_RECORD", str(manifest := tmp_path / "used.jsonl"))
    with locks.locked(locks.path_of(cache, entry.key)), locks.locked(lock := tmp_path / ".used.jsonl.lock"):
        routes()
        assert locks.path_of(cache, entry.key).exists()
    assert f"for process {os.getpid()} on {platform.node()}" in caplog.text
    assert f"which holds {lock}" in caplog.text
    assert (len(manifest.read_text().splitlines()), bool(entry.usable())) == (1, True)
