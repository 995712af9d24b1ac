"""Runs trials and timings in another process, since a GPU's fault aborts a process, spoils its context or hangs it."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from aiter_lite.core.key import Key
from aiter_lite.harness.case import Case
from aiter_lite.harness.trial import Trial

HUNG_SECONDS = 120.0  # for one job, with the start of torch and the GPU
MAX_LOST = 8  # a process takes seconds to start, and a GPU that loses so many has shown enough

Job = TypeVar("Job", Trial, Case)
Answer = TypeVar("Answer")


def answers(
    work: Callable[[Job, torch.device], Answer | str], jobs: Iterable[Job], device: torch.device
) -> Generator[Answer | str, None, None]:
    """A string is a failure. After one that takes its process along, a new process goes on with the other modules."""
    lost: set[Key] = set()
    worker = None
    try:
        for job in jobs:
            if job.key in lost:
                yield "not run: an earlier case of its module took its process along"
            elif len(lost) == MAX_LOST:
                yield f"not run: {MAX_LOST} processes were lost"
            else:
                worker = worker or _Worker(device)
                answer, alive = worker.run(work, job)
                if not alive:
                    lost.add(job.key)
                    worker.stop()
                    worker = None
                yield answer
    finally:
        if worker:
            worker.stop()


class _Worker:
    def __init__(self, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")  # a GPU's runtime does not survive a fork
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, device), daemon=True)
        self.process.start()
        far_end.close()  # so that the process's death ends the pipe

    def run(self, work: object, job: object) -> tuple[Any, bool]:
        """The answer, and whether the process can go on."""
        try:
            self.pipe.send((work, job))
            if not self.pipe.poll(HUNG_SECONDS):
                return f"it did not end within {HUNG_SECONDS:g} s", False
            answer: tuple[Any, bool] = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(HUNG_SECONDS)
            code = self.process.exitcode or 0
            return f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}", False
        return answer

    def stop(self) -> None:
        self.process.kill()
        self.process.join(HUNG_SECONDS)
        self.pipe.close()


def _serve(pipe: Connection, device: torch.device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    with contextlib.suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            work, job = pipe.recv()
            answer = work(job, device)
            pipe.send((answer, not isinstance(answer, str) or _still_works(device)))


def _still_works(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
