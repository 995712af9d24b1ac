"""The `aiter-lite` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import aiter_lite
from aiter_lite.cli import bench, check, clean, explain, info, listing, output, prebuild, tune

_COMMANDS = {
    "bench": bench,
    "check": check,
    "tune": tune,
    "prebuild": prebuild,
    "info": info,
    "list": listing,
    "explain": explain,
    "clean": clean,
}
_STYLE: dict[str, Any] = {
    "formatter_class": argparse.RawDescriptionHelpFormatter,
    "allow_abbrev": False,  # or a later flag could break a script
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aiter-lite", description=aiter_lite.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {aiter_lite.__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.configure(commands.add_parser(name, help=summary, description=summary, epilog=command.EPILOG, **_STYLE))
    flags = parser.parse_args(argv)
    return _run(_COMMANDS[flags.command], flags)


def sweep(ops: Sequence[str], argv: Sequence[str] | None = None) -> int:
    """A sweep script: `bench` for those names, beside torch alone. Returns the exit code."""
    parser = argparse.ArgumentParser(description=f"Check {', '.join(ops)}, and time beside torch.", **_STYLE)
    bench.configure(parser)
    parser.set_defaults(command="bench", peers=False, quick=True)
    flags = parser.parse_args(argv)
    flags.op = flags.op or list(ops)
    return _run(bench, flags)


def _run(command: ModuleType, flags: argparse.Namespace) -> int:
    try:
        return int(command.run(flags))
    except ValueError as error:
        output.complain(flags, error)
        return 2
    except BrokenPipeError:  # as into `head`. Python flushes stdout once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (aiter_lite.BuildError, OSError) as error:
        output.complain(flags, error)
        return 1
    except KeyboardInterrupt:
        output.complain(flags, "interrupted")
        return 130
