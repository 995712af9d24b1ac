"""`aiter-lite list`."""

import argparse
from pathlib import Path
from typing import Any

from aiter_lite.cli import output, parsing
from aiter_lite.core import registry, settings
from aiter_lite.core.names import as_flags
from aiter_lite.core.target import target_named
from aiter_lite.jit import cache
from aiter_lite.jit.entry import FORMAT, Entry, entries_in

SUMMARY = "List the modules in the prebuilt folders and the cache."
EPILOG = """A module is ok, damaged (its checksum fails, or it cannot be loaded), or stale (it is for
other sources, as of another version, or for another kind of GPU host or C library). It is unknown
if it is for the operator of a package that is not installed here.
Exits with 1 if one is damaged or a folder cannot be read."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", type=parsing.existing_folder, metavar="DIR", help="list only this folder")
    output.add_json(parser)


def run(flags: argparse.Namespace) -> int:
    folders = [flags.cache] if flags.cache else settings.search_path()
    found = {}
    for folder in folders:
        try:
            described = [_describe(entry) for entry in entries_in(folder)]
        except OSError as error:
            output.complain(flags, f"cannot read {folder} ({error.strerror})")
        else:
            found[folder] = [module for module in described if module]
    modules = [module for group in found.values() for module in group]
    output.show(flags, {"folders": folders, "modules": modules}, "\n\n".join(map(_as_text, found, found.values())))
    return int(len(found) < len(folders) or any(module["status"] == "damaged" for module in modules))


def status(entry: Entry) -> str:
    facts = entry.facts()
    if facts.get("format", FORMAT) != FORMAT:
        return "stale"
    if not entry.read():
        return "damaged"
    try:
        if facts.get("outside") and facts["options"]["op"] not in registry.aliases():
            return "unknown"
        spec = registry.parse(facts["options"]).spec(target_named(facts["arch"]))
    except (AttributeError, LookupError, TypeError, ValueError):  # it is for what this version does not have
        return "stale"
    if cache.entry_name(spec) != entry.folder.name:
        return "stale"
    return "damaged" if entry.fault() else "ok"


def _describe(entry: Entry) -> dict[str, Any] | None:
    """None for an entry that was removed meanwhile."""
    facts, state = entry.facts(), status(entry)
    if facts != entry.facts() or not entry.folder.exists():
        return None
    described = {key: facts.get(key) for key in ("arch", "options", "compilers")}
    described |= {"version": entry.builder() if facts else None, "fault": entry.fault() if state == "damaged" else None}
    return {"status": state, "path": entry.folder, "bytes": entry.size()} | described


def _as_text(folder: Path, modules: list[dict[str, Any]]) -> str:
    size = output.megabytes(sum(module["bytes"] for module in modules))
    rows = [
        {
            "status": module["status"],
            "arch": str(module["arch"] or "-"),
            "KB": f"{module['bytes'] / 1000:.0f}",
            "version": module["version"] or "-",
            "key": Entry(module["path"]).key,
            "module": " ".join(as_flags(module["options"])) if module["status"] == "ok" else module["path"].name,
        }
        for module in modules
    ]
    faults = [f"{module['path'].name} {module['fault']}." for module in modules if module["fault"]]
    heading = f"{folder}: {output.counted(len(modules), 'module')}, {size}"
    return "\n".join([heading, output.table(rows, left=True), *faults]).rstrip()
