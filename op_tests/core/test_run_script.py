"""scripts/run, with stand-ins for Python, pip and nvidia-smi."""

import os
import shutil
import subprocess

import pytest
from support import ROOT

FIRST_STEPS = ["venv", "torch==2.13.0"]

# Acts by its name. As an environment's Python, it tells torch's CUDA version. As a tool, it lists its arguments.
STAND_IN = """#!/usr/bin/env bash
case ${0##*/} in
  base-python)
    echo venv >> "$LOG"
    mkdir "$3/bin"
    for name in python pip aiter-lite pytest ruff mypy sanitize; do ln -s "$0" "$3/bin/$name"; done ;;
  pip)
    echo "pip's progress: $*"
    sleep "${PIP_SECONDS:-0}"
    [[ ${*: -1} != *"${PIP_FAILS_ON:-nothing}"* ]] || exit 7
    echo "${*: -1}" >> "$LOG" ;;
  nvidia-smi) [ -n "${GPU-}" ] ;;
  python) echo "${TORCH_CUDA-}" ;;
  *) printf '%s\\n' "$@" ;;
esac
"""


class Checkout:
    def __init__(self, folder):
        self.root, self.tools, self.log = folder / "a checkout", folder / "tools", folder / "log"
        (self.root / "scripts").mkdir(parents=True)
        for name in ("scripts/run", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root / name)
        self.tools.mkdir()
        for name in ("base-python", "nvidia-smi"):
            (self.tools / name).write_text(STAND_IN)
            (self.tools / name).chmod(0o755)

    def start(self, *command, **variables):
        own = {"PATH": f"{self.tools}:{os.defpath}", "PYTHON": "base-python", "LOG": str(self.log)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.root / "scripts/run", *command], env=own | variables, **pipes)

    def run(self, *command, code=0, **variables):
        process = self.start(*command, **variables)
        stdout, stderr = process.communicate(timeout=60)
        assert process.returncode == code, stderr
        return stdout, stderr

    def steps(self):
        """What was made or installed since the last call. The checkout is "."."""
        steps = self.log.read_text().replace(str(self.root), ".").splitlines()
        self.log.write_text("")
        return steps


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("command", "requirement"),
    [
        ("aiter-lite bench", "."),
        ("aiter-lite explain --manifest op_tests/data/manifest-1.jsonl --arch sm_90", "."),
        ("aiter-lite prebuild --model qwen3 --arch gfx942", "."),
        ("aiter-lite prebuild --model qwen3 --arch gfx942,sm_90", ".[cuda13]"),
        ("python -m aiter_lite prebuild --model qwen3 --arch=sm_90", ".[cuda13]"),
        ("python example.py", "."),
        ("pytest -n auto", ".[cuda13,test]"),
        ("python -m pytest", ".[cuda13,test]"),
        ("python op_tests/test_moe_sum.py --num-tokens 1", ".[cuda13,test]"),
        ("python test_moe_sum.py", ".[cuda13,test]"),
        ("sanitize memcheck", ".[cuda13,test]"),
        ("ruff check op_tests/test_moe_sum.py", ".[lint]"),
        ("mypy", ".[lint,transformers]"),
        ("--install-all", ".[cuda13,lint,test,transformers]"),
    ],
)
def test_a_command_installs_only_what_it_needs(checkout, command, requirement):
    checkout.run(*command.split())
    assert checkout.steps() == [*FIRST_STEPS, requirement]


@pytest.mark.parametrize(
    ("command", "torch_cuda", "gpu", "requirement"),
    [
        ("aiter-lite", "12", "yes", ".[cuda12]"),
        ("aiter-lite", "13", "yes", ".[cuda13]"),
        ("aiter-lite", "13", "", "."),
        ("aiter-lite", "", "yes", "."),
        ("pytest", "12", "", ".[cuda12,test]"),
        ("pytest", "12", "yes", ".[cuda12,test]"),
    ],
)
def test_cupy_follows_torch_and_the_gpu(checkout, command, torch_cuda, gpu, requirement):
    checkout.run(command, TORCH_CUDA=torch_cuda, GPU=gpu)
    assert checkout.steps() == [*FIRST_STEPS, requirement]


def test_extras_are_added_to_the_environment_once(checkout):
    for command in ("aiter-lite", "pytest", "ruff", "mypy", "pytest", "aiter-lite", "--install-all"):
        checkout.run(command)
    assert checkout.steps() == [*FIRST_STEPS, ".", ".[cuda13,test]", ".[lint]", ".[transformers]"]


def test_a_changed_project_gets_a_new_environment(checkout):
    checkout.run("pytest")
    checkout.steps()
    with (checkout.root / "pyproject.toml").open("a") as project:
        project.write("# changed\n")
    checkout.run("pytest")
    assert checkout.steps() == [*FIRST_STEPS, ".[cuda13,test]"]


def test_progress_stays_out_of_the_commands_output(checkout):
    stdout, stderr = checkout.run("aiter-lite", "two words", "--json")
    assert stdout == "two words\n--json\n"
    assert (stderr.count("scripts/run: "), stderr.count("pip's progress")) == (3, 2)
    assert checkout.run("aiter-lite", "again") == ("again\n", "")


def test_pip_writes_bytecode_only_if_python_will_not(checkout):
    assert "install --no-compile --editable" in checkout.run("aiter-lite")[1]
    assert "install --no-compile --compile --editable" in checkout.run("ruff", PYTHONDONTWRITEBYTECODE="1")[1]


@pytest.mark.parametrize(("failing", "retried"), [("torch==", FIRST_STEPS), ("test]", [])])
def test_a_failed_step_stops_the_run_and_is_retried(checkout, failing, retried):
    assert checkout.run("pytest", "ran", code=7, PIP_FAILS_ON=failing)[0] == ""
    checkout.steps()
    checkout.run("pytest")
    assert checkout.steps() == [*retried, ".[cuda13,test]"]


def test_runs_that_start_together_set_up_once(checkout):
    runs = [checkout.start("pytest", "ran", PIP_SECONDS="0.1") for _ in range(3)]
    assert [run.communicate(timeout=60)[0] for run in runs] == ["ran\n"] * 3
    assert checkout.steps() == [*FIRST_STEPS, ".[cuda13,test]"]


def test_a_running_command_does_not_hold_up_another(checkout):
    assert checkout.run(checkout.root / "scripts/run", "ruff", "inner")[0] == "inner\n"


def test_no_command_installs_nothing(checkout):
    assert "usage" in checkout.run(code=2)[1]
    assert not (checkout.root / ".venv").exists()
