"""Switches, dtypes, archs and paths as people type them, in variables, flags and files."""

import argparse
import json

import pytest
import torch
from cache_support import SPEC, chosen, command, refusal
from hypothesis import given
from hypothesis import strategies as st
from support import refuses

from aiter_lite import BuildError, jit
from aiter_lite.cli import bench, parsing, tune
from aiter_lite.core import capability, names, settings
from aiter_lite.core.target import AMD_ARCHS, CPU_MACHINES, target_named
from aiter_lite.jit import hip
from aiter_lite.ops.fused.declaration import GATE

PADDING = st.text(" \t\r\n", max_size=2)


@pytest.fixture(autouse=True)
def home(cache, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@st.composite
def typed(draw, word):
    """In any case, and as an env file may leave it."""
    quote, case = draw(st.sampled_from(["", '"', "'"])), draw(st.sampled_from([str.lower, str.upper, str.title]))
    return draw(PADDING) + quote + case(word) + quote + draw(PADDING)


@given(st.data(), st.sampled_from([*AMD_ARCHS, *CPU_MACHINES, "sm_75", "sm_90", "sm_121"]), st.booleans())
def test_case_spaces_and_quotes_change_nothing(data, arch, on):
    assert target_named(data.draw(typed(arch))).arch == arch
    assert names.switch("it", data.draw(typed(str(on)))) is on
    assert names.dtype("it", data.draw(typed("torch.bfloat16"))) == torch.bfloat16


@pytest.mark.parametrize(
    ("on", "values"), [(False, ["0 ", "false\r", "n", '"0"', "", " "]), (True, ["1\r", "Y", "ON"])]
)
def test_a_switch(monkeypatch, on, values):
    for value in values:
        monkeypatch.setenv("AITER_LITE_NO_JIT", value)
        assert settings.is_frozen() is on


@pytest.mark.parametrize("value", ["flase", "2", "-1", "0 # for now"])
def test_a_switch_in_doubt_is_refused(monkeypatch, value):
    monkeypatch.setenv("AITER_LITE_VLLM", value)
    with refuses(BuildError, f"AITER_LITE_VLLM must be 1, true, yes or on, or else 0, false, no or off; got {value!r}"):
        settings.is_on("AITER_LITE_VLLM")


@pytest.mark.parametrize("value", ["0", "off\r", "False", "none"])
def test_a_path_that_is_switched_off(monkeypatch, value):
    for name in ("RECORD", "TUNING", "PREBUILT"):
        monkeypatch.setenv(f"AITER_LITE_{name}", value)
    assert (settings.manifest_file(), settings.tuning_file(), settings.prebuilt_folders()) == (None, None, [])


def test_tuning_switched_on_is_the_usual_table(monkeypatch, home):
    monkeypatch.setenv("AITER_LITE_TUNING", "1")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    assert settings.tuning_file() == home / ".config/aiter_lite/tuned.json"


@pytest.mark.parametrize(
    ("variable", "value", "read", "cause"),
    [
        ("AITER_LITE_RECORD", "1", settings.manifest_file, "takes a path, got the switch '1'"),
        ("AITER_LITE_PREBUILT", "true", settings.search_path, "takes a path"),
        ("AITER_LITE_CACHE", "0", settings.search_path, "takes a path"),
        ("AITER_LITE_CACHE", "$HOME/m", settings.cache_folder, "starts with a variable that no shell expanded"),
        ("AITER_LITE_TUNING", "~nobody-here/t", settings.tuning_file, "is in a home folder that does not exist"),
    ],
)
def test_a_variable_that_is_no_path_is_refused(monkeypatch, variable, value, read, cause):
    monkeypatch.setenv(variable, value)
    with refuses(BuildError, f"{variable} {cause}"):
        read()


def test_paths_in_variables(monkeypatch, home, tmp_path):
    values = {"CACHE": '"~/a cache"\r', "PREBUILT": "~/a: ~/b:\r", "RECORD": "./0", "TUNING": " ~/t.json "}
    for name, value in values.items():
        monkeypatch.setenv(f"AITER_LITE_{name}", value)
    monkeypatch.setenv("CXX", "~/c++ -O0\r")
    monkeypatch.setenv("HIP_CLANG_PATH", "~/bin\r")
    assert settings.search_path() == [home / "a", home / "b", home / "a cache"]
    assert (settings.manifest_file(), settings.tuning_file()) == (tmp_path / "0", home / "t.json")
    assert (settings.host_compiler(), hip._candidates()) == ([f"{home}/c++", "-O0"], [f"{home}/bin/clang"])


def test_a_tilde_in_every_path_flag(home):
    for words in ("prebuild --check --op sample --dtype fp32 --arch sm_90", "list"):
        assert command(f"{words} --json --cache=~").json["folders"] == [str(home)]
    assert command("clean --dry-run --json --cache=~").json["folder"] == str(home)
    assert f"{home}/m: cannot be read" in refusal("--config=~/m")
    assert f"{home}/m: cannot be read" in refusal("--manifest=~/m")
    for configure, flags in [(bench.configure, ["--logits", "--from", "--chart"]), (tune.configure, ["--output"])]:
        configure(parser := argparse.ArgumentParser())
        values = vars(parser.parse_args([f"{flag}=~/m.svg" for flag in flags])).values()
        assert list(values).count(home / "m.svg") == len(flags)


@pytest.mark.parametrize(
    ("arch", "spellings"),
    [
        ("sm_90", ["SM_90", "sm90", "9.0", "90", "90a", "9.0a", "sm_90a", 90, 9.0]),
        ("sm_120", ["12.0", "120", "sm_120a"]),
        ("gfx90a", ["GFX90A", "gfx90a:xnack+"]),
        ("gfx942", ["gfx942:xnack-", "gfx942:sramecc+:xnack-"]),
        ("x86-64-v3", ["x86_64_v3", "x86_64-v3"]),
        ("armv8-a", ["aarch64", "arm64"]),
    ],
)
def test_an_archs_spellings(arch, spellings):
    assert {target_named(spelling).arch for spelling in spellings} == {arch}


@pytest.mark.parametrize(
    ("arch", "cause"),
    [
        *((arch, "must be a GPU's") for arch in ("7.0", "9", "942", "1100", "gfx942:fast", "sm_90b", None, True)),
        *((arch, "a module serves one") for arch in ("9.0+PTX", "sm_100f")),
        *((arch, "names no level") for arch in ("x86_64", "amd64")),
    ],
)
def test_an_arch_in_doubt_is_refused(arch, cause):
    with pytest.raises(ValueError, match=cause):
        target_named(arch)


def test_flags_and_manifests_share_the_spellings(tmp_path):
    sizes = "--num-experts 8 --topk 2 --no-renormalize"
    clean = chosen(f"--op route --dtype fp16 --bias bf16 --score sigmoid {sizes} --arch sm_90")
    assert chosen(f"--op Route --dtype half --bias BF16 --score Sigmoid {sizes} --arch 9.0,SM_90") == clean
    line = {"format": 1, "arch": "90a", "op": "Route", "dtype": "torch.float16", "bias": "bfloat16"}
    line |= {"num_experts": 8, "topk": 2, "score": "SIGMOID", "renormalize": "no"}
    (tmp_path / "used").write_text(json.dumps(line))
    assert chosen("--manifest used") == clean


def test_a_list_of_archs_as_torch_has_it():
    done = command("prebuild --check --json --op moe_sum --dtype bf16 --arch", "8.0 8.6;9.0a, gfx942:xnack-")
    assert [module["arch"] for module in done.json["modules"]] == ["sm_80", "sm_86", "sm_90", "gfx942"]


def test_benchs_flags_share_the_spellings():
    bench.configure(parser := argparse.ArgumentParser())
    flags = parser.parse_args(["--dtype", "BF16,half,float", "--device", "CPU\r", "--model", "Qwen3"])
    assert parsing.given_options(flags)["dtype"] == [torch.bfloat16, torch.float16, torch.float32]
    assert (flags.device.type, flags.model[0].name) == ("cpu", "qwen3")


def test_the_capability_table_shares_the_spellings(tmp_path, monkeypatch):
    clean, text, file = capability.table(GATE), capability.file_of(GATE).read_text(), tmp_path / "table.toml"
    monkeypatch.setattr(capability, "file_of", lambda operator: file)
    file.write_text(text.replace('"sm_75"', '"7.5"').replace('"bfloat16"', '"BF16"'))
    assert capability.table.__wrapped__(GATE) == clean
    file.write_text(text.replace('"bfloat16"', '"bflaot16"'))
    with pytest.raises(BuildError, match=r"table\.toml, row 3 of gate: dtype must be .* got 'bflaot16'"):
        capability.table.__wrapped__(GATE)


def test_a_misspelt_variable_is_named(monkeypatch, caplog):
    monkeypatch.setenv("AITER_LITE_NOJIT", "1")
    monkeypatch.setattr(jit.cache, "_load", lambda spec: None)
    settings.warn_of_unknown_variables.cache_clear()
    jit.load(SPEC)
    assert [message.split()[0] for message in caplog.messages] == ["AITER_LITE_NOJIT"]
