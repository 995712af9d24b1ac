"""Each command's flags, operators and exit codes, and the JSON of those that look after modules."""

import re

import pytest
from released_support import FORMATS, assert_keeps, cli, json_of, pinned, shell

import aiter_lite

COMMANDS, REPORTS, CHOSEN = pinned("commands"), pinned("reports"), pinned("chosen")
ONE_MODULE = "--op moe_align --num-experts 8"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_flags(command):
    done = cli(f"{command} --help")
    assert done.returncode == 0
    assert set(COMMANDS[command]["flags"]) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", done.stdout))


@pytest.mark.parametrize("command", [command for command in COMMANDS if "ops" in COMMANDS[command]])
def test_the_operators_names_are_parsed(command):
    done = cli(f"{command} --op {','.join(COMMANDS[command]['ops'])} --help")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", CHOSEN)
def test_flags_choose_the_same_modules(flags, tmp_path):
    explained = json_of(f"explain {flags} --arch sm_90")
    missing = json_of(f"prebuild {flags} --arch sm_90 --check --cache", tmp_path, code=1)
    for report in (explained, missing):
        options = [module["options"] for module in report["modules"]]
        if "--model" in flags:  # which also builds what the plugins call. test_frozen.py pins that whole set
            options = [each for each in options if each in CHOSEN[flags]]
        assert sorted(sorted(each.items()) for each in options) == sorted(
            sorted(each.items()) for each in CHOSEN[flags]
        )


def test_a_config_chooses_its_router(tmp_path):
    config = '{"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "torch_dtype": "bfloat16"}'
    (tmp_path / "config.json").write_text(config)
    modules = json_of("explain --arch sm_90 --config", tmp_path)["modules"]
    router = {"op": "route", "dtype": "bf16", "num_experts": 8, "topk": 2, "score": "softmax", "renormalize": True}
    assert router in [module["options"] for module in modules]


@pytest.mark.parametrize(
    "flags",
    [
        *CHOSEN,
        "--model deepseek-v3",
        "--op topk_softmax --dtype bf16 --num-experts 96 --topk 6 --renormalize --num-tokens 64,4096",
        "--model qwen3 --vocab 1000 --hidden-size 2048 --output tuned.json --jobs 1 --json",
    ],
)
def test_tune_takes_its_flags_and_asks_for_a_gpu(flags):
    done = cli(f"tune {flags} --device cpu")
    assert (done.returncode, done.stdout) == (2, "")
    assert "nothing to tune on a CPU" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "",
        "no-such-command",
        *(f"{command} --no-such-flag" for command in COMMANDS),
        *(f"{command} --op no_such_op" for command in COMMANDS if "ops" in COMMANDS[command]),
        "bench --op topk_softmax --num-experts 4 --topk 8",
        "bench --model mixtral --num-experts 8",
        "bench --model no-such-model",
        "bench --dtype int8",
        "bench --from no-such-file.json",
        "bench --logits no-such-file.safetensors",
        "check --device no-such-device",
        "prebuild",
        "prebuild --op route",
        "prebuild --op route --dtype bf16 --num-experts 4 --topk 8",
        "prebuild --manifest no-such-file.jsonl",
        f"prebuild {ONE_MODULE} --arch no_such_arch",
        "explain",
        "explain --config no-such-file.json",
        "list --cache no-such-folder",
        "clean --cache no-such-folder",
    ],
)
def test_bad_arguments_exit_with_2(command):
    done = cli(command)
    assert (done.returncode, done.stdout) == (2, "")
    assert "error" in done.stderr


def test_the_package_runs_as_a_module(tmp_path):
    assert shell("python -m aiter_lite --version", tmp_path) == f"aiter-lite {aiter_lite.__version__}\n"


def test_the_report_of_explain():
    flags = "--op topk_softmax --dtype bf16 --num-experts 128 --topk 8 --renormalize --arch sm_90"
    assert_keeps(json_of(f"explain {flags} --num-tokens 64 --source"), REPORTS["explain"])


def test_the_reports_through_the_life_of_a_module(tmp_path, monkeypatch):
    folder = tmp_path / "modules"
    assert_keeps(json_of(f"prebuild {ONE_MODULE} --check --cache", folder, code=1), REPORTS["prebuild, missing"])
    built = json_of(f"prebuild {ONE_MODULE} -j 1 --cache", folder)
    assert_keeps(built, REPORTS["prebuild"])
    assert_keeps(json_of(f"prebuild {ONE_MODULE} --check --cache", folder), {"cached": 1, "missing": 0})
    assert_keeps(json_of("list --cache", folder), REPORTS["list"])

    monkeypatch.setenv("AITER_LITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AITER_LITE_TUNING", str(FORMATS / "tuning-1.json"))
    with monkeypatch.context() as serving:
        serving.setenv("AITER_LITE_PREBUILT", str(folder))
        serving.setenv("AITER_LITE_NO_JIT", "1")
        assert_keeps(json_of("info"), REPORTS["info"])

    assert_keeps(json_of("clean --stale --cache", folder), {"removed": []})
    (library,) = folder.glob("*/*.so")
    library.unlink()  # not overwritten, since a build may have loaded it
    library.write_bytes(b"damaged")
    assert_keeps(json_of("list --cache", folder, code=1), {"modules": [{"status": "damaged"}]})
    assert_keeps(json_of("clean --dry-run --cache", folder), REPORTS["clean"] | {"dry_run": True})
    assert library.exists()
    cleaned = json_of("clean --cache", folder)
    assert_keeps(cleaned, REPORTS["clean"] | {"removed": [built["modules"][0]["path"]]})
    assert not library.exists()


def test_a_failed_build_exits_with_1(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    report = json_of(f"prebuild {ONE_MODULE} --cache", tmp_path, code=1)
    assert_keeps(report, {"failed": 1, "modules": [{"status": "failed", "path": None, "error": "<str>"}]})
