"""`aiter-lite prebuild`."""

import argparse
import functools
import os
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from rich import progress
from rich.console import Console

from aiter_lite import jit, settings
from aiter_lite.commands import output, parsing, selection
from aiter_lite.errors import BuildError
from aiter_lite.jit.backends import require_compilers
from aiter_lite.jit.entry import Entry
from aiter_lite.jit.spec import as_flags

SUMMARY = "Compile modules ahead of time, with no GPU needed."
EPILOG = """examples:
  aiter-lite prebuild --model deepseek-v3 --arch sm_90 --cache modules
  aiter-lite prebuild --config /models/Qwen3-30B-A3B
  aiter-lite prebuild --op topk_sigmoid --dtype fp16,bf16 --num-experts 128 --topk 1,8
  aiter-lite prebuild --manifest used.jsonl --arch sm_90,x86-64-v3

Exits with 1 if a module fails (the others are still built) or --check misses one,
with 2 on bad arguments or files (nothing is built), and with 130 if interrupted."""
MOST_DEFAULT_JOBS = 32  # a container may see hundreds of cores, and have the memory of a few


@dataclass
class Outcome:
    spec: jit.Spec
    status: str  # "built", "cached", "missing" or "failed"
    entry: Entry | None = None
    seconds: float = 0.0
    error: str | None = None


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS)


def configure(parser: argparse.ArgumentParser) -> None:
    selection.add_flags(parser)
    parser.add_argument(
        "--cache", type=parsing.folder, metavar="DIR", help="the folder to fill (default: as AITER_LITE_CACHE)"
    )
    jobs = default_jobs()
    parser.add_argument(
        "-j", "--jobs", type=parsing.single_count, default=jobs, metavar="N", help=f"at once (default: {jobs})"
    )
    parser.add_argument("--check", action="store_true", help="build nothing, and report what a call would not find")
    output.add_json(parser)


def run(flags: argparse.Namespace) -> int:
    started = time.perf_counter()
    specs = selection.chosen(flags)
    if flags.check:
        folders = [flags.cache] if flags.cache else settings.search_path()
        outcomes = [look_up(name, spec, folders) for name, spec in specs.items()]
    else:
        folders = [flags.cache or settings.cache_folder()]
        outcomes = build_all(specs, folders[0], flags.jobs, functools.partial(output.complain, flags))
    _report(flags, outcomes, folders, time.perf_counter() - started)
    return int(any(outcome.entry is None for outcome in outcomes))


def look_up(name: str, spec: jit.Spec, folders: list[Path]) -> Outcome:
    entry = jit.find(name, folders)
    return Outcome(spec, "cached" if entry else "missing", entry)


def _build(spec: jit.Spec, cache: Path) -> Outcome:
    started = time.perf_counter()
    try:
        return Outcome(spec, "built", Entry(jit.build(spec, cache).parent), time.perf_counter() - started)
    except BuildError as error:
        return Outcome(spec, "failed", error=str(error))


def build_all(
    specs: dict[str, jit.Spec], cache: Path, jobs: int, complain: Callable[[str], None] = lambda _: None
) -> list[Outcome]:
    """`complain` gets each cause of failure once, and a missing compiler before anything is built."""
    tell = functools.cache(complain)
    outcomes = {name: look_up(name, spec, [cache]) for name, spec in specs.items()}
    missing = {name: outcome.spec for name, outcome in outcomes.items() if not outcome.entry}
    for target in dict.fromkeys(spec.target for spec in missing.values()):
        try:
            require_compilers(target)
        except BuildError as error:
            tell(str(error))
            for name in [name for name, spec in missing.items() if spec.target == target]:
                outcomes[name] = Outcome(missing.pop(name), "failed", error=str(error))
    for name, outcome in zip(missing, _build_side_by_side(list(missing.values()), cache, jobs), strict=True):
        outcomes[name] = outcome
        if outcome.error:
            tell(outcome.error)
    return list(outcomes.values())


def _build_side_by_side(specs: list[jit.Spec], cache: Path, jobs: int) -> list[Outcome]:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    bar = progress.Progress("Building", *columns, console=console, transient=True, disable=not console.is_terminal)
    pool = ThreadPoolExecutor(jobs)  # the compilers run outside the interpreter's lock
    try:
        builds = [pool.submit(_build, spec, cache) for spec in specs]
        with bar:
            task = bar.add_task("", total=len(builds))
            for build in as_completed(builds):
                outcome = build.result()
                spec, took = outcome.spec, f" in {outcome.seconds:.1f} s" if outcome.entry else ""
                console.print(f"{outcome.status}{took}: {spec.target.arch} {' '.join(as_flags(spec.options))}")
                bar.advance(task)
        return [build.result() for build in builds]
    finally:
        pool.shutdown(cancel_futures=True)


def _report(flags: argparse.Namespace, outcomes: list[Outcome], folders: list[Path], seconds: float) -> None:
    modules = [
        {
            "status": outcome.status,
            "arch": outcome.spec.target.arch,
            "options": outcome.spec.options,
            "path": outcome.entry and outcome.entry.folder,
            "bytes": outcome.entry and outcome.entry.size(),
            "seconds": round(outcome.seconds, 3),
            "error": outcome.error,
        }
        for outcome in outcomes
    ]
    statuses = [outcome.status for outcome in outcomes]
    counts = {status: statuses.count(status) for status in ("built", "cached", "missing", "failed")}
    size = sum(outcome.entry.size() for outcome in outcomes if outcome.entry)
    archs = ", ".join(dict.fromkeys(outcome.spec.target.arch for outcome in outcomes))
    lines = [f"missing: {shlex.join(each.spec.prebuild_command())}" for each in outcomes if each.status == "missing"]
    lines.append(
        f"{output.counted(len(outcomes), 'module')} for {archs}: "
        f"{', '.join(f'{count} {status}' for status, count in counts.items() if count)}. "
        f"{output.megabytes(size)} in {', '.join(map(str, folders))}; {seconds:.1f} s."
    )
    data = {"folders": folders, **counts, "bytes": size, "seconds": round(seconds, 3), "modules": modules}
    output.show(flags, data, "\n".join(lines))
