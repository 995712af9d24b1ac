"""The command lines: `aiter-lite bench`, and the op_tests files when run as scripts."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from aiter_lite.bench import cases, measure, report
from aiter_lite.errors import BuildError

OPERATORS = {"topk_softmax": "softmax", "topk_sigmoid": "sigmoid"}
SHAPES_HELP = (
    "Every combination of the listed values is run, except those with more picks than experts. With none of "
    "--num-experts, --topk and --dtype a standard set of shapes is; with some, the others default to 128, 8 and bf16. "
    f"--num-tokens defaults to {','.join(map(str, cases.TOKENS))}. "
    "Exits with 1 on a mismatch or a failed build, and with 2 on bad arguments."
)


def configure_bench(parser: argparse.ArgumentParser) -> None:
    parser.epilog = SHAPES_HELP
    parser.add_argument("--op", type=cases.comma_list(_score), metavar="OP,...", help=" or ".join(OPERATORS))
    cases.add_shape_flags(parser)
    parser.add_argument(
        "--logits",
        type=Path,
        metavar="FILE",
        help="a safetensors file whose `router_logits`, [..., tokens, experts], replace the random ones",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(run=lambda flags: _run(parser, flags, _bench_cases, thorough=True))


def sweep(score: str, argv: Sequence[str] | None = None) -> int:
    """Checks and times one operator beside torch, and returns the exit code."""
    parser = argparse.ArgumentParser(description=f"Check topk_{score} and time it beside torch.", epilog=SHAPES_HELP)
    cases.add_shape_flags(parser)
    parser.set_defaults(json=False)
    return _run(parser, parser.parse_args(argv), lambda flags: cases.random_cases([score], flags), thorough=False)


def _bench_cases(flags: argparse.Namespace) -> list[cases.Case]:
    if flags.logits:
        return cases.real_cases(flags.logits, flags.op or ["softmax"], flags)
    return cases.random_cases(flags.op or list(OPERATORS.values()), flags)


def _run(
    parser: argparse.ArgumentParser,
    flags: argparse.Namespace,
    choose: Callable[[argparse.Namespace], list[cases.Case]],
    thorough: bool,
) -> int:
    try:
        chosen = choose(flags)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    results = []
    try:
        for number, case in enumerate(chosen, start=1):
            _show_progress(f"measuring {number} of {len(chosen)}")
            results.append(measure.check_and_time(case, flags.device, thorough=thorough))
    except (BuildError, torch.OutOfMemoryError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
    _show_progress("")
    if results:
        print((report.as_json if flags.json else report.as_text)(results, flags.device))
    return int(len(results) < len(chosen) or any(result.mismatch for result in results))


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\033[K{text}", end="\r", file=sys.stderr, flush=True)


def _score(operator: str) -> str:
    if operator not in OPERATORS:
        raise argparse.ArgumentTypeError(f"expected {' or '.join(OPERATORS)}, got {operator!r}")
    return OPERATORS[operator]
