"""`aiter-lite clean`."""

import argparse

from aiter_lite.cli import listing, output, parsing
from aiter_lite.core import settings
from aiter_lite.jit import cleaning

SUMMARY = "Remove the cache's modules, and what killed builds left."
EPILOG = """It removes only what the cache made, and leaves builds that are under way. Running processes keep the
modules they have loaded. AITER_LITE_PREBUILT is not touched, even if it names this folder.
Exits with 1 if a removal fails."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=parsing.existing_folder,
        metavar="DIR",
        help="the folder to clean (default: as AITER_LITE_CACHE)",
    )
    parser.add_argument("--stale", action="store_true", help="keep the modules that `list` shows as ok or unknown")
    parser.add_argument("--dry-run", action="store_true", help="only show what would be removed")
    output.add_json(parser)


def run(flags: argparse.Namespace) -> int:
    cache = flags.cache or settings.cache_folder()
    spared = settings.prebuilt_folders()
    outcomes = list(
        cleaning.clean(
            cache,
            spared,
            lambda entry: not flags.stale or listing.status(entry) not in ("ok", "unknown"),
            flags.dry_run,
        )
    )
    removed = [outcome for outcome in outcomes if not outcome.kept_because]
    kept = [{"path": outcome.folder, "reason": outcome.kept_because} for outcome in outcomes if outcome.kept_because]
    size = sum(outcome.size for outcome in removed)
    lines = [f"would remove {outcome.folder}" for outcome in removed if flags.dry_run]
    lines += ["kept {path}: {reason}".format_map(each) for each in kept]
    verb = "Would remove" if flags.dry_run else "Removed"
    lines.append(f"{verb} {output.counted(len(removed), 'folder')}, {output.megabytes(size)}, from {cache}")
    data = {"folder": cache, "dry_run": flags.dry_run, "bytes": size, "removed": [each.folder for each in removed]}
    output.show(flags, data | {"kept": kept}, "\n".join(lines))
    return int(any(outcome.failed for outcome in outcomes))
