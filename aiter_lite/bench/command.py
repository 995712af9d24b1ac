"""The command lines: `aiter-lite bench`, and the op_tests files when run as scripts."""

import argparse
import functools
import json
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from aiter_lite.bench import (
    align_case,
    chart,
    comparison,
    measure,
    model_cases,
    moe_cases,
    report,
    routing_cases,
    sum_case,
    vocab_cases,
)
from aiter_lite.bench.flags import (
    add_align,
    add_groups,
    add_model,
    add_op,
    add_output,
    add_routing,
    add_shared,
    add_sum,
    add_vocab,
)
from aiter_lite.commands import parsing
from aiter_lite.errors import BuildError

Choose = Callable[[argparse.Namespace], Sequence[measure.Case]]

EPILOG = (
    "Every combination of the listed values is run, except those with more picks than columns, or with groups that do "
    "not fit. "
    "Exits with 1 on a mismatch or a failed build, and with 2 on bad arguments."
)


def configure_bench(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without --op or --model, topk_softmax and topk_sigmoid are run, or with a vocabulary flag the vocabulary "
        f"operators. {EPILOG}"
    )
    add_op(parser, [*moe_cases.OPERATORS, *vocab_cases.OPERATORS])
    routing_only = add_model(parser)
    add_shared(parser)
    routing_only += add_routing(parser, routing_cases.HELP) + add_groups(parser, model_cases.HELP)
    routing_only += add_align(parser, align_case.HELP) + add_sum(parser, sum_case.HELP)
    vocab_only = add_vocab(parser, vocab_cases.HELP)
    parser.add_argument(
        "--logits",
        type=parsing.path,
        metavar="FILE",
        help="a safetensors file whose `router_logits`, [..., tokens, experts], or `vocab_logits`, [..., vocab], "
        "replace the random ones",
    )
    parser.add_argument("--quick", action="store_true", help="take only device times: no GEMM, host or build times")
    add_output(parser)
    parser.set_defaults(
        run=functools.partial(_bench, parser, functools.partial(_either_kind, routing_only, vocab_only))
    )


def sweep(score: str, argv: Sequence[str] | None = None) -> int:
    """Checks and times one router beside torch, and returns the exit code."""
    return sweep_moe([f"topk_{score}"], argv)


def sweep_moe(operators: Sequence[str], argv: Sequence[str] | None = None) -> int:
    """Checks and times MoE operators of one kind beside torch, and returns the exit code."""
    parser = argparse.ArgumentParser(description=f"Check {', '.join(operators)}, and time beside torch.", epilog=EPILOG)
    if len(operators) > 1:
        add_op(parser, operators)
    add_shared(parser)
    add_routing(parser, routing_cases.HELP if operators[0] in routing_cases.OPERATORS else None)
    if operators[0] in model_cases.OPERATORS:
        add_groups(parser, model_cases.HELP)
    if "moe_align" in operators:
        add_align(parser, align_case.HELP)
    if "moe_sum" in operators:
        add_sum(parser, sum_case.HELP)
    parser.set_defaults(**dict.fromkeys(moe_cases.USERS) | {"op": operators}, model=None, json=False, chart=None)
    return _run(parser, parser.parse_args(argv), moe_cases.choose)


def sweep_vocab(argv: Sequence[str] | None = None) -> int:
    """Checks and times the vocabulary operators beside torch, and returns the exit code."""
    description = "Check the vocabulary operators and time them beside torch."
    parser = argparse.ArgumentParser(description=description, epilog=EPILOG)
    add_op(parser, vocab_cases.OPERATORS)
    add_shared(parser)
    add_vocab(parser, vocab_cases.HELP)
    parser.set_defaults(logits=None, json=False, chart=None)
    return _run(parser, parser.parse_args(argv), vocab_cases.choose)


def _either_kind(
    routing_only: list[argparse.Action], vocab_only: list[argparse.Action], flags: argparse.Namespace
) -> Sequence[measure.Case]:
    routing_flags, vocab_flags = (
        ["/".join(action.option_strings) for action in actions if getattr(flags, action.dest) is not None]
        for actions in (routing_only, vocab_only)
    )
    routing_ops, vocab_ops = (
        [f"--op {op}" for op in flags.op or [] if op in operators]
        for operators in (moe_cases.OPERATORS, vocab_cases.OPERATORS)
    )
    routing, vocab = routing_ops + routing_flags, vocab_ops + vocab_flags
    if routing and vocab:
        raise ValueError(
            f"routing ({', '.join(routing)}) and the vocabulary operators ({', '.join(vocab)}) cannot share a run"
        )
    return vocab_cases.choose(flags) if vocab else moe_cases.choose(flags)


def _bench(parser: argparse.ArgumentParser, choose: Choose, flags: argparse.Namespace) -> int:
    if flags.saved is None:
        return _run(parser, flags, choose, peers=True, thorough=not flags.quick)
    given = {name for name, value in vars(flags).items() if value != parser.get_default(name)}
    if given - {"command", "device", "saved", "chart"}:
        parser.error("--from measures nothing, and goes only with --chart")
    try:
        run = json.loads(flags.saved.read_bytes())
        tables, picture = comparison.as_markdown(run), chart.as_svg(run)
    except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        parser.error(f"cannot read {flags.saved} as the output of --json: {type(error).__name__}: {error}")
    print(tables)
    return _write(parser, flags.chart, picture) if flags.chart else 0


def _write(parser: argparse.ArgumentParser, path: Path, text: str) -> int:
    """Whole or not at all. Returns the exit code."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_text(text, encoding="utf-8", errors="replace")
            draft.replace(path)
    except OSError as error:
        print(f"{parser.prog}: error: cannot write {path}: {error.strerror}", file=sys.stderr)
        return 1
    return 0


def _run(
    parser: argparse.ArgumentParser,
    flags: argparse.Namespace,
    choose: Choose,
    *,
    peers: bool = False,
    thorough: bool = False,
) -> int:
    try:
        chosen = choose(flags)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    results = []
    try:
        for number, case in enumerate(chosen, start=1):
            report.show_progress(f"measuring {number} of {len(chosen)}")
            results.append(measure.check_and_time(case, flags.device, peers=peers, thorough=thorough))
    except (BuildError, torch.OutOfMemoryError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
    report.show_progress("")
    if not results:
        return 1
    run = report.as_run(results, flags.device, shlex.join(["aiter-lite", *sys.argv[1:]]))
    print(json.dumps(run, indent=2) if flags.json else report.as_text(results, flags.device), flush=True)
    if flags.chart and _write(parser, flags.chart, chart.as_svg(run)):
        return 1
    return int(len(results) < len(chosen) or any(result.mismatch for result in results))
