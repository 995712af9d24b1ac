"""The GPU kernels, compiled for the host and run by op_tests/emulator."""

import ctypes
import functools
import os
import platform
import re
import shutil
from dataclasses import replace
from typing import ClassVar

import pytest
from support import ROOT

from aiter_lite import jit
from aiter_lite.core import capability, tuned
from aiter_lite.core.target import Target
from aiter_lite.jit import ffi, host
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.spec import _inline_headers
from aiter_lite.ops.routing.declaration import ROUTE
from platforms.base import Platform

FOLDER = ROOT / "op_tests" / "emulator"
KERNEL = re.compile(r"__launch_bounds__\(([\w:]+)[^)]*\)\s+(\w+)\(")
# The emulator tells divergent lanes by their return addresses, so no call may be duplicated or lose its frame.
COMMON_FLAGS = [*host.FLAGS, "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-fcf-protection=none"]
KERNEL_FLAGS = [
    "-O1",
    "-fno-thread-jumps",
    "-fno-tree-dominator-opts",
    "-fno-tree-ch",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fwrapv",
]
SANITIZERS = [
    "-fsanitize=address,shift-exponent,alignment,bounds,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-g1",  # line numbers alone, in half the time
]


class Emulator:
    """A backend. Its archs name sets of flags."""

    sources: ClassVar = {"device.cpp": "device", "launcher.cpp": "launcher"}
    intermediates: ClassVar = ["launcher.o"]
    variants: ClassVar = {
        "machine": ["-O3", "-fno-tree-loop-distribute-patterns"],
        "wave64": [*KERNEL_FLAGS, "-DWAVE_SIZE=64", "-D__GFX9__"],
        "wave32": [*KERNEL_FLAGS, "-DWAVE_SIZE=32", "-D__GFX11__"],
    }

    def flags(self, arch):
        variant, _, sanitized = arch.partition("-")
        return [*COMMON_FLAGS, *self.variants[variant], *(SANITIZERS if sanitized else []), "-shared", "-nostdlib"]

    def compile(self, arch, output):
        includes = [f"-I{folder}" for folder in ffi.include_folders()]
        compiler = ["env", "-u", "LD_PRELOAD", "g++"]  # or the sanitizer would slow the compiler too
        command = [*compiler, *includes, *self.flags(arch)]
        # Optimising the launcher's checks would take as long as the kernels do.
        host.run([*command, "-O0", "-c", "launcher.cpp"], output.parent)
        host.run([*command, "device.cpp", "launcher.o", "-lgcc", "-o", output.name], output.parent)
        return "g++"

    def bind(self, run):
        return run


BACKENDS["emulator"] = Emulator()


class Sources(jit.Spec):
    def render(self, template):
        return self.constants[template]

    instantiate = render


def pasted(text, replaced=(), root=ROOT):
    """`text` with its headers, but for those that the emulator has replaced."""
    return _inline_headers(
        f'#include "{FOLDER}/machine.h"\n{text}', "emulated", {"machine.h", *replaced}, root / "kernels"
    )


@functools.cache
def start_machine():
    sources = {"device": pasted(f'#include "{FOLDER}/machine.cpp"'), "launcher": ""}
    return ctypes.CDLL(
        jit.build(Sources("module_machine", Target("emulator", "machine"), "any", sources)), ctypes.RTLD_GLOBAL
    )


def load(shape, target, sanitized, edit):
    """The shape's module, with the target's rows of the capability table. `edit` may plant a bug in the kernels."""
    spec, backend = shape.spec(target), f"common/{target.backend}"
    device = spec.instantiate("device").replace(f"{backend}_device.h", "common/hip_device.h")
    entries = [
        f'{{"{name}", [](void* parameter) {{ call_with({name}, parameter); }}, {threads}}},'
        for threads, name in KERNEL.findall(device)
    ]
    headers = ["amdgcn.h", "cluster.h"] if target.has_clusters else ["amdgcn.h"]
    includes = "".join(f'#include "{FOLDER}/{name}"\n' for name in headers)
    # AddressSanitizer guards a template's static variables, the shared ones, only if they have internal linkage.
    unit = f"namespace {{\n{includes}{device}}}\nconstexpr Entry ENTRIES[] = {{{''.join(entries)}}};"
    sources = {
        "device": edit(pasted(unit, ["common/gpu_no_cluster.h"] * target.has_clusters, spec.root)),
        "launcher": pasted(
            spec.instantiate("launcher").replace(f"{backend}_launcher.h", f"{FOLDER}/launcher.h"), (), spec.root
        ),
    }
    arch = f"wave{target.wave_size}{'-sanitized' * sanitized}"
    start_machine()
    run = ffi.entry_point(jit.build(Sources(spec.module, Target("emulator", arch), spec.label, sources)))
    return functools.partial(run_if_small, run)


def run_if_small(run, *arguments):
    try:
        return run(*arguments)
    except RuntimeError as error:
        if "too large" in str(error):
            pytest.skip(str(error))
        raise


def sanitizer_environment():
    """What a process needs from its start to load sanitized modules. Torch's tensors then get red zones too."""
    names = ("libasan.so", "libubsan.so", "libstdc++.so")
    paths = [host.run(["g++", f"-print-file-name={name}"], None).strip() for name in names]
    return {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}


@functools.cache
def missing(sanitized=False):
    if sanitized and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        return "libasan in LD_PRELOAD: see test_emulator.py"
    version = int(host.run(["g++", "-dumpversion"], None).partition(".")[0]) if shutil.which("g++") else 0
    return None if version >= 12 and platform.machine() == "x86_64" else "g++ 12 or later, on x86-64"  # for _Float16


def with_low_thresholds(rows):
    """Routers change kernel at thousands of rows. Here they do, in the same order, just above `hard_logits`' count."""
    bounds = sorted({row.most_rows for row in rows if row.most_rows})
    lowered = {bound: 128 + rank for rank, bound in enumerate(bounds)}
    return [replace(row, most_rows=lowered.get(row.most_rows)) for row in rows]


class Emulated(Platform):
    def take_over(self, monkeypatch):
        super().take_over(monkeypatch)
        table, rows = capability.table, with_low_thresholds(capability.table(ROUTE))
        monkeypatch.setattr(capability, "table", lambda operator: rows if operator is ROUTE else table(operator))
        monkeypatch.setattr(tuned, "files", list)  # whose thresholds are too high to emulate


def emulated(name, target, sanitized=False, edit=str):
    return Emulated(
        name, target, lambda shape: load(shape, target, sanitized, edit), lambda: missing(sanitized), slow=True
    )


TARGETS = {"wave64": Target("hip", "gfx942"), "wave32": Target("hip", "gfx1100"), "clusters": Target("cuda", "sm_90")}
PLATFORMS = [
    *(emulated(name, target) for name, target in TARGETS.items()),
    *(emulated(f"{name}-sanitized", target, sanitized=True) for name, target in TARGETS.items()),
]
