"""Manifests and tuning tables of format 1 open whole, and a recording is written as it was."""

import shlex

import pytest
from released_support import DATA, FORMATS, assert_keeps, json_of, pinned, shell

EXPLAINED = pinned("explained")


def assert_same_modules(now, released):
    for module in now:
        module["name"] = module["name"].rpartition("-")[0]  # the rest is a hash of the sources
    assert_keeps(now, released)
    assert [module["options"] for module in now] == [module["options"] for module in released]


def test_a_manifest_gives_the_same_modules():
    modules = json_of("explain --manifest", FORMATS / "manifest-1.jsonl")["modules"]
    # A manifest names no kernels, and these modules' shipped rows are no longer the release's.
    retuned = ("module_sample", "module_gate-sigmoid")
    released = [
        {name: value for name, value in module.items() if name != "kernels" or not module["name"].startswith(retuned)}
        for module in EXPLAINED["manifest"]
    ]
    assert_same_modules(modules, released)


@pytest.mark.parametrize("flags", EXPLAINED["tuned"])
def test_a_tuning_table_gives_the_same_kernels(flags, monkeypatch):
    monkeypatch.setenv("AITER_LITE_TUNING", str(FORMATS / "tuning-1.json"))
    assert_same_modules(json_of(f"explain {flags}")["modules"], EXPLAINED["tuned"][flags])


def test_calls_record_the_same_lines(tmp_path):
    shell(f"AITER_LITE_RECORD=used.jsonl python {shlex.quote(str(DATA / 'recorded_calls.py'))}", tmp_path)
    recorded = (tmp_path / "used.jsonl").read_text(encoding="utf-8")
    arch = json_of("explain --manifest", tmp_path / "used.jsonl")["modules"][0]["arch"]
    assert arch.startswith(("x86-64", "armv8"))
    assert recorded.replace(arch, "x86-64-v3") == (DATA / "recorded.jsonl").read_text(encoding="utf-8")
