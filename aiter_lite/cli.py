"""The `aiter-lite` command."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence

import aiter_lite
from aiter_lite.bench import check
from aiter_lite.bench.command import configure_bench
from aiter_lite.commands import clean, explain, info, listing, output, prebuild
from aiter_lite.tuning import command as tune

_COMMANDS = {
    "check": check,
    "tune": tune,
    "prebuild": prebuild,
    "info": info,
    "list": listing,
    "explain": explain,
    "clean": clean,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aiter-lite", description=aiter_lite.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {aiter_lite.__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "Check the operators and time them beside torch and the peers that are installed."
    configure_bench(commands.add_parser("bench", help=summary, description=summary))
    for name, command in _COMMANDS.items():
        own = commands.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            epilog=command.EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or a later flag could break a script
        )
        command.configure(own)
        own.set_defaults(run=functools.partial(_run, command.run))
    flags = parser.parse_args(argv)
    return int(flags.run(flags))


def _run(command: Callable[[argparse.Namespace], int], flags: argparse.Namespace) -> int:
    try:
        return command(flags)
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
