"""The `aiter-lite` command."""

import argparse
from collections.abc import Sequence

import aiter_lite
from aiter_lite.bench.command import configure_bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aiter-lite", description=aiter_lite.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {aiter_lite.__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "Check the operators and time them beside torch and the peers that are installed."
    configure_bench(commands.add_parser("bench", help=summary, description=summary))
    flags = parser.parse_args(argv)
    return int(flags.run(flags))
