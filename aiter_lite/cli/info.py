"""`aiter-lite info`."""

import argparse
import os
import platform
from collections import Counter
from collections.abc import Callable
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch

import aiter_lite
from aiter_lite.backends import triton
from aiter_lite.cli import listing, output
from aiter_lite.core import settings, tuned
from aiter_lite.core.errors import BuildError
from aiter_lite.core.target import AMD_ARCHS, target_of
from aiter_lite.integrations.engine import report
from aiter_lite.jit import cuda, hip, host
from aiter_lite.jit.entry import entries_in

T = TypeVar("T")

SUMMARY = "Show the devices, compilers, cache, tuned tables and engines, and what to install."
EPILOG = "Exits with 0 whatever is missing, since a serving image needs no compiler."
ENGINES = ("vllm", "sglang")


def configure(parser: argparse.ArgumentParser) -> None:
    output.add_json(parser)


def run(flags: argparse.Namespace) -> int:
    advice: list[str] = []

    def attempt(probe: Callable[..., T], *arguments: object, needed: bool = True) -> T | None:
        try:
            return probe(*arguments)
        except (BuildError, OSError, ValueError) as error:
            if needed:
                advice.append(str(error))
            return None

    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    cache = attempt(settings.cache_folder)
    described = [{"device": str(each), "name": _name(each), "arch": attempt(_arch, each)} for each in devices]
    amd_archs = {str(each["arch"]) for each in described if each["arch"] in AMD_ARCHS}
    on_rocm = bool(torch.version.hip)
    facts: dict[str, Any] = {
        "aiter_lite": aiter_lite.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "torch_cuda": torch.version.cuda,
        "torch_rocm": torch.version.rocm or torch.version.hip,
        "devices": described,
        "host_compiler": attempt(host.version),
        "nvrtc": attempt(cuda.version, needed=not on_rocm),
        "hip_compiler": attempt(hip.version, sorted(amd_archs) or ["gfx942"], needed=on_rocm),
        "prebuilt": [found for path in settings.search_path() if path != cache and (found := attempt(_folder, path))],
        "cache": cache and attempt(_folder, cache),
        "tuned": [found for file in tuned.files() if (found := attempt(_tuned, file))],
        "backend": attempt(settings.forced_backend),
        "frozen": settings.is_frozen(),
        "record": settings.manifest_file(),
        "engines": [found for name in ENGINES if find_spec(name) and (found := attempt(_engine, name))],
    }
    advice += [fault for table in facts["tuned"] for fault in tuned.faults(table["path"], tuned.read(table["path"]))]
    facts["advice"] = advice + _advice(facts)
    output.show(flags, facts, _as_text(facts))
    return 0


def _name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def _arch(device: torch.device) -> str:
    return target_of(device, f"To use {device}: tensors").arch


def _folder(path: Path) -> dict[str, Any]:
    entries, nearest = entries_in(path), next(place for place in (path, *path.parents) if place.exists())
    statuses = {entry: listing.status(entry) for entry in entries}
    counts = Counter(statuses.values())
    return {
        "path": path,
        "exists": nearest == path,
        "writable": os.access(nearest, os.W_OK),
        "modules": counts["ok"],
        "stale": counts["stale"],
        "stale_versions": sorted({entry.builder() for entry in entries if statuses[entry] == "stale"}),
        "damaged": counts["damaged"],
        "unknown": counts["unknown"],
        "bytes": sum(entry.size() for entry in entries),
    }


def _tuned(file: Path) -> dict[str, Any]:
    entries = Counter(entry["arch"] for entry in tuned.read(file))
    return {"path": file, "shipped": file == tuned.SHIPPED, "exists": file.exists(), "entries": entries}


def _engine(name: str) -> dict[str, Any]:
    """Whether each step's hooks fit. What a model and its MoE backend then call, the engine says at start-up."""
    from aiter_lite.integrations.engine import sources  # it imports Dynamo, which would double every command's start

    plugin = import_module(f"aiter_lite.integrations.{name}")
    return {
        "name": name,
        "version": next((each.version for each in metadata.distributions(name=name)), "unknown"),
        "switch": plugin.SWITCH,
        "on": settings.is_on(plugin.SWITCH),
        "misfits": sources.misfits(plugin.HOOKS),
    }


def _advice(facts: dict[str, Any]) -> list[str]:
    advice = [
        f"AITER_LITE_PREBUILT names {each['path']}, which does not exist."
        for each in facts["prebuilt"]
        if not each["exists"]
    ]
    if facts["cache"] and not facts["cache"]["writable"] and not facts["frozen"]:
        advice.append("The cache is read-only, so a miss will fail. Set AITER_LITE_CACHE to a writable folder.")
    if facts["backend"] == "triton" and (obstacle := triton.obstacle()):
        advice.append(f"With AITER_LITE_BACKEND=triton every call will fail: {obstacle}.")
    major = (facts["torch_cuda"] or "").partition(".")[0]
    if major and facts["nvrtc"] and not facts["nvrtc"].startswith(f"NVRTC {major}."):
        advice.append(f"torch is for CUDA {major}, unlike {facts['nvrtc']}. Install aiter-lite's `cuda{major}` extra.")
    return advice


def _as_text(facts: dict[str, Any]) -> str:
    rocm = f", ROCm {facts['torch_rocm']}" if facts["torch_rocm"] else ""
    rows = [("versions", "aiter_lite {aiter_lite}, Python {python}, torch {torch}".format_map(facts) + rocm)]
    rows += [(each["device"], f"{each['name']} ({each['arch'] or 'not supported'})") for each in facts["devices"]]
    rows += [("C++", facts["host_compiler"] or "missing")]
    rows += [("CUDA", facts["nvrtc"] or "missing")] if facts["nvrtc"] or not rocm else []
    rows += [("HIP", facts["hip_compiler"] or "missing")] if facts["hip_compiler"] or rocm else []
    rows += [("prebuilt", _folder_text(folder)) for folder in facts["prebuilt"]]
    rows += [("cache", _folder_text(facts["cache"]) if facts["cache"] else "none")]
    rows += [("tuned", _tuned_text(table)) for table in facts["tuned"]]
    rows += [("backend", f"{facts['backend']} (AITER_LITE_BACKEND)")] if facts["backend"] else []
    rows += [("on a miss", "fail (AITER_LITE_NO_JIT)" if facts["frozen"] else "compile")]
    rows += [("record to", facts["record"])] if facts["record"] else []
    rows += [(engine["name"], _engine_text(engine)) for engine in facts["engines"]]
    rows += [("advice", line) for line in facts["advice"]]
    return "\n".join(f"{label:<10} {value}" for label, value in rows)


def _engine_text(engine: dict[str, Any]) -> str:
    state = "the plugin is on, and" if engine["on"] else f"the plugin is off. With {engine['switch']}=1 it"
    reasons = {step: ", and ".join(found) for step, found in engine["misfits"].items() if found}
    return f"{engine['version']}: {state} {report.summary(reasons)}"


def _tuned_text(table: dict[str, Any]) -> str:
    held = ", ".join(f"{output.counted(count, 'shape')} for {arch}" for arch, count in table["entries"].items())
    return (
        f"{table['path']} ({'shipped, ' * table['shipped']}{held or 'empty' if table['exists'] else 'does not exist'})"
    )


def _folder_text(folder: dict[str, Any]) -> str:
    if not folder["exists"]:
        return f"{folder['path']} (does not exist)"
    held = [output.counted(folder["modules"], "module")]
    held += [f"{folder['stale']} stale from {' and '.join(folder['stale_versions'])}"] if folder["stale"] else []
    held += [f"{folder[status]} {status}" for status in ("damaged", "unknown") if folder[status]]
    held += [output.megabytes(folder["bytes"]), "writable" if folder["writable"] else "read-only"]
    return f"{folder['path']} ({', '.join(held)})"
