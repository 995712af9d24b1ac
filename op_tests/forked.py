"""A child process that is forked from one that has imported torch, which takes a new interpreter two seconds.

This module must not import aiter_lite: each child does that itself.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


class Forked:
    """Stands for the Popen of `python -c SCRIPT ...` or `python -m MODULE ...`."""

    def __init__(self, arguments, cwd, environment):
        self.folder = tempfile.TemporaryDirectory()
        self.outputs = [Path(self.folder.name, name) for name in ("stdout", "stderr")]
        self.process = CONTEXT.Process(target=_run, args=(arguments, cwd, environment, self.outputs), daemon=True)
        self.process.start()

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout):
        self.process.join(timeout)
        with self.folder:
            if self.returncode is None:
                self.process.kill()
                raise TimeoutError(self.outputs[1].read_text())
            return [path.read_text() for path in self.outputs]


def _run(arguments, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    sys.path.insert(0, "")
    kind, source, *rest = arguments
    sys.argv = [kind, *rest]
    if kind == "-m":
        runpy.run_module(source, run_name="__main__", alter_sys=True)
    else:
        exec(source, {"__name__": "__main__"})
