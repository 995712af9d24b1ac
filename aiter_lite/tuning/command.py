"""`aiter-lite tune`."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiter_lite
from aiter_lite import settings, tuned
from aiter_lite.bench import report, sum_case, vocab_cases
from aiter_lite.bench.flags import add_device, any_device
from aiter_lite.choices import Choice
from aiter_lite.commands import output, parsing, prebuild, selection
from aiter_lite.dispatch import Aligning, Fusing, Sampling, Shape
from aiter_lite.jit.spec import as_flags
from aiter_lite.models import Dense, Model
from aiter_lite.ops import arguments
from aiter_lite.target import Target, target_of
from aiter_lite.tuning import modules, workloads
from aiter_lite.tuning.crossover import Crossover
from aiter_lite.tuning.search import Search

SUMMARY = "Measure the kernels that can serve a shape on this GPU, and keep the fastest in a table that calls then use."
EPILOG = """examples:
  aiter-lite tune --model deepseek-v3
  aiter-lite tune --op topk_softmax --dtype bf16 --num-experts 96 --topk 6 --renormalize --num-tokens 64,4096

It chooses shapes as prebuild does. Exits with 1 if a candidate is wrong or does not build (the others are still
tuned), with 2 on bad arguments or files (nothing is measured), and with 130 if interrupted."""
MOST_SIZES = 64


def configure(parser: argparse.ArgumentParser) -> None:
    selection.add_flags(parser, with_arch=False)
    add_device(parser, any_device)
    add, count = parser.add_argument, parsing.single_count
    text = "the sizes to measure (for moe_align, ids); larger ones keep their kernels (default: a range)"
    add("--num-tokens", type=parsing.comma_list(parsing.count), metavar="T,...", help=text)
    add("--vocab", type=count, metavar="V", help=f"to time with (default: the models', else {vocab_cases.VOCAB})")
    add("--hidden-size", type=count, default=sum_case.HIDDEN_SIZE, metavar="H", help="the same (default: %(default)s)")
    add("--output", type=parsing.path, metavar="FILE", help="the table to add to (default: as AITER_LITE_TUNING)")
    jobs = prebuild.default_jobs()
    add("-j", "--jobs", type=count, default=jobs, metavar="N", help=f"builds at once (default: {jobs})")
    output.add_json(parser)


def run(flags: argparse.Namespace) -> int:
    started = time.perf_counter()
    target = target_of(flags.device, "--device")
    if target.backend == "cpu":
        raise ValueError("there is nothing to tune on a CPU, whose kernels have no variants. Tuning needs a GPU")
    file = flags.output.absolute() if flags.output else settings.tuning_file()
    if not file:
        raise ValueError("there is no table to write to: pass --output, or set AITER_LITE_TUNING to a file")
    tuned.read(file)
    with tuned.as_the_users(file):  # or its rows above the measured sizes would be lost
        searches = _searches(flags, target)
    tunable = [search for search in searches if len(search.candidates) > 1]
    environment, written = report.environment(flags.device), []
    try:
        if tunable:
            tuned.write(file, [])  # a folder that is read-only should not cost the measurements
    except OSError as error:
        raise ValueError(f"{file} cannot be written ({error.strerror}): pass another --output") from error
    with tempfile.TemporaryDirectory(prefix="aiter_lite-tune-") as folder:
        for search in _finished(tunable, Path(folder), flags.jobs):
            tuned.write(file, [_entry(search, environment["device"])])
            written.append(search)
    shapes = [_result(search, search in written) for search in searches]
    for shape in shapes:
        for failure in shape["errors"]:
            output.complain(flags, "{}: {candidate}: {error}".format(_title(shape), **failure))
    seconds = round(time.perf_counter() - started, 1)
    lines = [report.header(environment), *map(_as_text, shapes)]
    lines.append(f"Wrote {output.counted(len(written), 'shape')} for {target.arch} to {file}, in {seconds:.0f} s.")
    if written and file not in tuned.files():
        lines[-1] += " Calls use it once AITER_LITE_TUNING names it."
    output.show(flags, environment | {"table": file, "shapes": shapes, "seconds": seconds}, "\n\n".join(lines))
    return int(any(search.errors for search in searches))


def _searches(flags: argparse.Namespace, target: Target) -> list[Search]:
    """One for each entry. Of the shapes that share it, the first is measured; or `sample`, or the most experts."""
    vocabs: dict[str, int] = {}

    def of_model(model: Model | Dense) -> list[Shape]:
        vocabs.update({model.name: model.vocab} if model.vocab else {})
        return workloads.of_model(model)

    def preference(shape: Shape) -> int:
        if isinstance(shape, Sampling):
            return shape.operator == "sample"
        return shape.num_experts if isinstance(shape, Aligning) else 0

    sharing: dict[str, list[Shape]] = {}
    for shape, _ in selection.shapes_of(argparse.Namespace(**vars(flags), arch=[target]), of_model):
        sharing.setdefault(json.dumps(shape.query().key()), []).append(shape)
    vocab = flags.vocab or statistics.median_high(vocabs.values() or [vocab_cases.VOCAB])
    chosen = [workloads.of_shape(max(shapes, key=preference), vocab, flags.hidden_size) for shapes in sharing.values()]
    if sizes := flags.num_tokens:
        arguments.integer("the number of sizes in --num-tokens", len(sizes), 1, MOST_SIZES)
        for each in chosen:
            context = f" for {' '.join(as_flags(each.shape.options() | each.called_with))}"
            arguments.integer("--num-tokens", max(sizes), 1, each.largest, context)
    return [
        (Crossover if isinstance(each.shape, Fusing) else Search)(each, target, flags.device, sizes) for each in chosen
    ]


def _finished(searches: list[Search], folder: Path, jobs: int) -> Iterator[Search]:
    """As many at a time as keep the compilers busy, so that a run that is stopped has written the earlier ones."""
    for first in range(0, len(searches), jobs):
        batch, pending = searches[first : first + jobs], []
        # Builds and timings take turns, so that no compiler competes with the launches for the host.
        wanted = [[search.spec(), *search.candidate_specs()] for search in batch]
        built = iter(modules.load_all(list(itertools.chain(*wanted)), folder, jobs))
        for number, (search, specs) in enumerate(zip(batch, wanted, strict=True), start=first):
            report.show_progress(f"measuring: {number} of {len(searches)} done")
            old, *candidates = itertools.islice(built, len(specs))
            with search.noting_errors():
                pending += [search] * search.choose(old, candidates)
        report.show_progress("")
        while pending:
            real, again = modules.load_all([search.spec() for search in pending], folder, jobs), []
            for search, new in zip(pending, real, strict=True):
                with search.noting_errors():
                    if search.confirm(new):
                        yield search
                    else:
                        again.append(search)
            pending = again


def _entry(search: Search, gpu: str) -> tuned.Entry:
    times = {size: [round(time, 2) for time in pair] for span in search.spans for size, pair in span.times.items()}
    return {
        "arch": search.target.arch,
        "query": search.query.key(),
        "rows": tuned.as_rows(search.steps()),
        "gpu": gpu,
        "version": aiter_lite.__version__,
        "measured": " ".join(as_flags(search.workload.shape.options() | search.workload.called_with)),
        "us_before_and_after": {span.most: times[span.most] for span in search.spans},
    }


def _result(search: Search, written: bool) -> dict[str, Any]:
    sizes = [
        {"num_tokens": size, "before": span.current._asdict(), "after": span.chosen._asdict()}
        | {"before_us": before, "after_us": after}
        for span in search.spans
        for size, (before, after) in span.times.items()
    ]
    return {
        "options": search.workload.shape.options() | search.workload.called_with,
        "query": search.query.key(),
        "candidates": len(search.candidates),
        "rows": tuned.as_rows(search.steps()) if written else None,
        "sizes": sizes,
        "errors": search.errors,
    }


def _title(shape: dict[str, Any]) -> str:
    return " ".join(as_flags(shape["options"]))


def _as_text(shape: dict[str, Any]) -> str:
    if not shape["rows"]:
        return f"{_title(shape)}: {'FAILED' if shape['errors'] else 'nothing to tune, since it has one kernel'}"
    rows = [
        {
            "rows": str(size["num_tokens"]),
            "before us": f"{size['before_us']:.2f}",
            "after us": f"{size['after_us']:.2f}",
            "uplift": f"{size['before_us'] / size['after_us']:.2f}x",
            "before": str(Choice(**size["before"])),
            "after": "the same" if size["after"] == size["before"] else str(Choice(**size["after"])),
        }
        for size in shape["sizes"]
    ]
    return f"{_title(shape)}: {shape['candidates']} candidates\n{output.table(rows, left=True)}"
