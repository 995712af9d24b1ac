"""Runs trials in another process, since a GPU's fault aborts the process, spoils its context or hangs it."""

import contextlib
import multiprocessing
import signal
from collections.abc import Generator, Iterable
from multiprocessing.connection import Connection

import torch

from aiter_lite.bench.trial import Trial
from aiter_lite.dispatch import Shape

HUNG_SECONDS = 120.0  # for one trial, with the start of torch and the GPU
MOST_LOST = 8  # a process takes seconds to start, and a GPU that loses so many has shown enough


def failures(trials: Iterable[Trial], device: torch.device) -> Generator[str | None, None, None]:
    """Each trial's `failure`. After one that takes its process along, a new process goes on with the other modules."""
    lost: set[Shape] = set()
    worker = None
    try:
        for trial in trials:
            if trial.case.module in lost:
                yield "not run: an earlier case of its module took its process along"
            elif len(lost) == MOST_LOST:
                yield f"not run: {MOST_LOST} processes were lost"
            else:
                worker = worker or _Worker(device)
                failure, alive = worker.run(trial)
                if not alive:
                    lost.add(trial.case.module)
                    worker.stop()
                    worker = None
                yield failure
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

    def run(self, trial: Trial) -> tuple[str | None, bool]:
        """The trial's failure, and whether the process can go on."""
        try:
            self.pipe.send(trial)
            if not self.pipe.poll(HUNG_SECONDS):
                return f"it did not end within {HUNG_SECONDS:g} s", False
            answer: tuple[str | None, bool] = self.pipe.recv()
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
            failure = pipe.recv().failure(device)
            pipe.send((failure, failure is None or _still_works(device)))


def _still_works(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
