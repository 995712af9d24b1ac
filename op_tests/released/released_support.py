"""Compares this version with 0.1.0, as amended by the changelog.

data/ holds what that release gave. These tests use only the public API and the command line, so that they hold
whatever happens to the internals. A change to data/ needs a line in the changelog's upgrade table.
"""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from aiter_lite.cli import main

DATA = Path(__file__).resolve().parent / "data"
CHECKOUT = DATA.parents[2]
FORMATS = CHECKOUT / "op_tests/data"


def pinned(name):
    return json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))


def cli(command, *arguments):
    """`aiter-lite` in this process. `command` is split as by a shell."""
    argv = [*shlex.split(command), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            code = main(argv)
        except SystemExit as stop:
            code = stop.code or 0
    return subprocess.CompletedProcess(argv, code, stdout.getvalue(), stderr.getvalue())


def json_of(command, *arguments, code=0):
    done = cli(command, *arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def shell(script, cwd, **variables):
    """The output of a script in which `python` and `aiter-lite` are this checkout's."""
    prelude = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; aiter-lite() {{ python -m aiter_lite "$@"; }}'
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    done = subprocess.run(
        ["bash", "-ec", f"{prelude}\n{script}"], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_keeps(now, released, place="JSON"):
    """An object may gain keys. "<str|NoneType>" is any value of those types, and [item, "..."] one or more items."""
    if isinstance(released, str) and (types := re.fullmatch(r"<(.+)>", released)):
        assert type(now).__name__ in types[1].split("|"), f"{place} is {now!r}, and was {released}"
        return
    assert type(now) is type(released), f"{place} is {now!r}, and was {released!r}"
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in now, f"{place} has lost {key!r}"
            assert_keeps(now[key], value, f"{place}.{key}")
    elif isinstance(released, list):
        items = released[:1] * max(len(now), 1) if released[1:] == ["..."] else released
        assert len(now) == len(items), f"{place} has {len(now)} items, and had {len(items)}"
        for index, item in enumerate(items):
            assert_keeps(now[index], item, f"{place}[{index}]")
    else:
        assert now == released, f"{place} is {now!r}, and was {released!r}"
