"""What the tests of the cache and its commands share."""

import contextlib
import io
import json
import os
import shlex
import shutil
import signal
import time
from pathlib import Path
from typing import NamedTuple

import torch
from support import start_python

from aiter_lite import cli
from aiter_lite.core import settings
from aiter_lite.core.target import target_of
from aiter_lite.ops.experts.declaration import SumKey
from aiter_lite.ops.routing.declaration import RouteKey

CPU = target_of(torch.device("cpu"))
ROUTING = RouteKey(torch.float32, 4, 2, "softmax")
SPEC = ROUTING.spec(CPU)
SUM_SPEC = SumKey(torch.float32).spec(CPU)
CALL = "import torch, aiter_lite; print(aiter_lite.route(torch.tensor([0., 3, 1, 2]), 2)[1].tolist())"
ANSWER = "[1, 3]\n"
SHARED_CACHE = settings.cache_folder()  # the one that tests without the `cache` fixture fill

# Preludes for a child's script.
NO_LOCKS = """
import errno, fcntl
def refuse(*arguments): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
"""
IDLE_LOCKS = "import fcntl; fcntl.flock = lambda *arguments: None\n"
NO_CUPY = "import sys; sys.modules['cupy'] = sys.modules['cupy_backends'] = None\n"
# Gives up all capabilities, so that file modes also bind root.
UNPRIVILEGED = """
import ctypes
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""
HOMELESS = "import torch, pwd; pwd.getpwuid = {}.__getitem__\n"


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(words, *more):
    """Runs `aiter-lite` in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            code = cli.main([*shlex.split(words), *map(str, more)])
        except SystemExit as stop:
            code = stop.code
    return Done(code, out.getvalue(), err.getvalue())


def chosen(words, *more):
    """The options of the modules that the flags choose."""
    done = command(f"prebuild --check --json {words}", *more)
    assert done.code in (0, 1), done.err
    return [module["options"] for module in done.json["modules"]]


def ship(report, folder):
    """Copies just a prebuild's modules. Tests have many in common, which a fresh cache would compile for each."""
    (folder / "locks").mkdir(parents=True, exist_ok=True)
    for module in report["modules"]:
        shutil.copytree(module["path"], folder / Path(module["path"]).name)


def refusal(words, *more):
    done = command(f"prebuild {words}", *more)
    assert (done.code, done.out) == (2, "")
    return done.err


def error_of(process):
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1, stderr
    return stderr.rpartition("BuildError: ")[2]


def entries(cache):
    return sorted(cache.glob("*module_*"))


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def wrapped_compiler(folder, before):
    """A compiler that runs the shell line `before` ahead of each build."""
    script = folder / "compiler"
    script.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || {{ {before}; }}\nexec {shlex.join(settings.host_compiler())} "$@"\n'
    )
    script.chmod(0o755)
    return script


def meeting(folder, processes):
    """A prelude that waits for so many processes, so that they go on together."""
    folder.mkdir()
    return f"""
import os, pathlib, time, aiter_lite
pathlib.Path({str(folder)!r}, str(os.getpid())).touch()
while len(os.listdir({str(folder)!r})) < {processes}: time.sleep(0.01)
"""


@contextlib.contextmanager
def stalled_builder(folder, *arguments):
    """A process whose compiler has started, and waits for the file `folder / "go"`."""
    started = folder / "started"
    compiler = wrapped_compiler(folder, f"touch {started}; until [ -e {folder}/go ]; do sleep 0.05; done")
    builder = start_python(*arguments, CXX=compiler)
    try:
        while not started.exists():
            assert builder.poll() is None, builder.stderr.read()
            time.sleep(0.05)
        yield builder
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(builder.pid, signal.SIGKILL)
        builder.wait()
        builder.stdout.close()
        builder.stderr.close()
