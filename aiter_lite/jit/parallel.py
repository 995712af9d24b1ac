"""Builds many modules side by side, and shows how far it has come."""

import functools
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from aiter_lite import jit
from aiter_lite.core import progress
from aiter_lite.core.errors import BuildError
from aiter_lite.core.names import as_flags
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.entry import Entry
from aiter_lite.jit.spec import Spec

MAX_DEFAULT_JOBS = 32  # a container may see hundreds of cores, and have the memory of a few


@dataclass
class Outcome:
    spec: Spec
    status: str  # "built", "cached", "missing" or "failed"
    entry: Entry | None = None
    seconds: float = 0.0
    error: str | None = None


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_DEFAULT_JOBS)


def look_up(name: str, spec: Spec, folders: list[Path]) -> Outcome:
    entry = jit.find(name, folders)
    return Outcome(spec, "cached" if entry else "missing", entry)


def _build(spec: Spec, cache: Path) -> Outcome:
    started = time.perf_counter()
    try:
        return Outcome(spec, "built", Entry(jit.build(spec, cache).parent), time.perf_counter() - started)
    except BuildError as error:
        return Outcome(spec, "failed", error=str(error))


def build_all(
    specs: dict[str, Spec], cache: Path, jobs: int, complain: Callable[[str], None] = lambda _: None
) -> list[Outcome]:
    """`complain` gets each cause of failure once, and a missing compiler before anything is built."""
    tell = functools.cache(complain)
    outcomes = {name: look_up(name, spec, [cache]) for name, spec in specs.items()}
    missing = {name: outcome.spec for name, outcome in outcomes.items() if not outcome.entry}
    for target in dict.fromkeys(spec.target for spec in missing.values()):
        try:
            BACKENDS[target.backend].require_compilers(target)
        except BuildError as error:
            tell(str(error))
            for name in [name for name, spec in missing.items() if spec.target == target]:
                outcomes[name] = Outcome(missing.pop(name), "failed", error=str(error))
    for name, outcome in zip(missing, _build_side_by_side(list(missing.values()), cache, jobs), strict=True):
        outcomes[name] = outcome
        if outcome.error:
            tell(outcome.error)
    return list(outcomes.values())


def _build_side_by_side(specs: list[Spec], cache: Path, jobs: int) -> list[Outcome]:
    pool = ThreadPoolExecutor(jobs)  # the compilers run outside the interpreter's lock
    try:
        builds = [pool.submit(_build, spec, cache) for spec in specs]
        for build in progress.track(as_completed(builds), "Building", len(builds), ticking=True):
            outcome = build.result()
            spec, took = outcome.spec, f" in {outcome.seconds:.1f} s" if outcome.entry else ""
            print(f"{outcome.status}{took}: {spec.target.arch} {' '.join(as_flags(spec.options))}", file=sys.stderr)
        return [build.result() for build in builds]
    finally:
        pool.shutdown(cancel_futures=True)
