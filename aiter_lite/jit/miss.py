"""Explains why a frozen process did not find a module."""

import glob
import os
import shlex
from pathlib import Path

from aiter_lite.core.version import version
from aiter_lite.jit.entry import KEY_DIGITS, Entry
from aiter_lite.jit.spec import Spec


def message(spec: Spec, name: str, folders: list[Path], faults: list[str]) -> str:
    searched = ", ".join(map(str, folders))
    lines = [
        f"{spec.module}-{spec.label}-{spec.target.arch} is not prebuilt, and AITER_LITE_NO_JIT forbids compiling it.",
        f"Looked in: {searched or 'no folder, since AITER_LITE_PREBUILT is not set'}",
        *faults,
        *_near_misses(spec, name, folders),
        *(f"{folder} does not exist." for folder in folders if not os.path.lexists(folder)),
        f"Build it with this version of aiter-lite, {version()}, on a machine that has a compiler:",
        f"  {shlex.join(spec.prebuild_command())}",
    ]
    return "\n".join(lines)


def _near_misses(spec: Spec, name: str, folders: list[Path]) -> list[str]:
    stem, archs, builders = f"{spec.module}-{spec.label}-", set(), set()
    for folder in folders:
        # Unlike Path.glob, this passes over a folder that it may not read.
        for other in set(glob.glob(f"{stem}*", root_dir=folder)) - {name}:  # noqa: PTH207
            entry, arch = Entry(folder / other), other[len(stem) : -KEY_DIGITS - 1]
            if arch == spec.target.arch:
                builders.add(entry.builder())
            elif arch == entry.facts().get("arch"):  # else it only has a longer label
                archs.add(arch)
    notes = [f"Modules like it are there for {', '.join(sorted(archs))}."] if archs else []
    if others := builders - {version()}:
        notes.append(f"One like it is there for this arch, built by aiter-lite {', '.join(sorted(others))}.")
    if version() in builders:
        notes.append("One like it is there from this version, for other options, tuned rows, C library or host.")
    return notes
