import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "docs/routing.md", "docs/engines.md", "docs/align.md", "docs/fused.md", "docs/sampling.md"),
        *(pytest.param(page, marks=pytest.mark.slow) for page in ("docs/compile.md", "docs/integrations.md")),
    ],
)
def test_the_examples_run_and_print_what_they_say(page, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    exec(code, {})
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.slow
def test_the_deploying_commands_run(cache, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deploying.md").read_text(encoding="utf-8"), re.DOTALL)
    prelude = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; aiter-lite() {{ python -m aiter_lite "$@"; }}'
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    script, environment = "\n".join([prelude, *blocks]), os.environ | {"PYTHONPATH": path}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--op topk --dtype fp16\n" in done.stdout


def test_the_support_matrix_is_the_capability_tables():
    matrix = runpy.run_path(ROOT / "scripts/support_matrix.py")["matrix"]()
    assert f"\n\n{matrix}\n\n" in (ROOT / "docs/targets.md").read_text(encoding="utf-8")
