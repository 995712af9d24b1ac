"""`aiter-lite bench`."""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

import torch

from aiter_lite.cli import bench_report, output, parsing
from aiter_lite.core import progress, registry
from aiter_lite.core.errors import BuildError
from aiter_lite.harness import chart, comparison, measure, sweep

SUMMARY = "Check the operators and time them beside torch and the peers that are installed."
EPILOG = """examples:
  aiter-lite bench
  aiter-lite bench --model qwen3,gpt-oss --num-tokens 1,64
  aiter-lite bench --op moe_align,sample --topk 8 --json
  aiter-lite bench --op sample --edits --logprobs 5 --topk 20 --temperature 0.7 --per-row --uint64-seeds --peaked
With no flag for a shape, it shows a model's router and the sampler. With some but no --op, it runs the plain
routers, or the vocabulary's operators if those take more of the flags. Every combination of the values is run,
except those that do not go together, and the rest have the operator's usual sizes.
Exits with 1 on a mismatch or a failed build, and with 2 on bad arguments."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(peers=True)
    parsing.add_device(parser, parsing.device_with_kernels)
    add = parser.add_argument_group("shapes").add_argument
    parsing.add_op(add, "any of")
    add("--model", type=parsing.model_list, metavar="NAME,...", help=f"the routers of {parsing.model_names()}")
    text = "a safetensors file whose `router_logits`, [..., tokens, experts], or `vocab_logits`, [..., vocab], are used"
    add("--logits", type=parsing.path, metavar="FILE", help=text)
    fields = {op: each.key.option_fields() | each.case.option_fields() for op, (each, _) in registry.aliases().items()}
    parsing.add_options(
        add, (item for op in fields for item in fields[op].items() if item[0] in sweep.options_of(op, {}))
    )

    add = parser.add_argument_group("output").add_argument
    add("--quick", action="store_true", help="take only device times: no GEMM, host or build times")
    parsing.add_in_engine(add)
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--chart", type=_chart_path, metavar="FILE.svg", help="also draw the device times")
    text = "measure nothing: print a saved --json run as Markdown tables, and draw it if --chart is given"
    add("--from", dest="saved", type=parsing.path, metavar="FILE.json", help=text)


def run(flags: argparse.Namespace) -> int:
    given = parsing.given_options(flags)
    given |= ({"model": flags.model} if flags.model else {}) | ({"logits": [flags.logits]} if flags.logits else {})
    if flags.saved:
        if given or flags.op or flags.quick or flags.in_engine or flags.json:
            raise ValueError("--from measures nothing, and goes only with --chart")
        return _show_saved(flags)
    if flags.in_engine and flags.device.type != "cuda":
        raise ValueError(f"--in-engine needs a GPU, got {flags.device}")
    try:
        cases, results = sweep.timed_cases(flags.op, given), []
    except TypeError as error:  # as for a file's dtype
        raise ValueError(error) from error
    how = {"peers": flags.peers, "thorough": not flags.quick, "in_engine": flags.in_engine}
    try:
        for case in progress.track(cases, "Measuring", len(cases)):
            results.append(measure.check_and_time(case, flags.device, **how))
    except (BuildError, torch.OutOfMemoryError) as error:  # the earlier results are still shown
        output.complain(flags, error)
    if results:
        measured = bench_report.as_run(results, flags.device, shlex.join(["aiter-lite", *sys.argv[1:]]))
        output.show(flags, measured, "" if flags.json else bench_report.as_text(results, flags.device))
        if flags.chart:
            _write(flags.chart, chart.as_svg(measured))
    return int(len(results) < len(cases) or any(result.mismatch for result in results))


def _show_saved(flags: argparse.Namespace) -> int:
    try:
        saved = json.loads(flags.saved.read_bytes())
        tables, picture = comparison.as_markdown(saved), chart.as_svg(saved)
    except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot read {flags.saved} as the output of --json: {cause}") from error
    print(tables)
    if flags.chart:
        _write(flags.chart, picture)
    return 0


def _chart_path(text: str) -> Path:
    path = parsing.path(text)
    if not path.name.lower().endswith(".svg") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {text}: it must end in .svg, and be in a folder that exists")
    return path.resolve()  # a link stays one


def _write(path: Path, text: str) -> None:
    """Whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "draft").write_text(text, encoding="utf-8", errors="replace")
            Path(folder, "draft").replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
