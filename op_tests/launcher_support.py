"""What the tests of the GPU backends' host side share."""

import json
import re
import subprocess
import zlib

import pytest
from support import ROOT, output_of, start_python

from aiter_lite import BuildError, jit
from aiter_lite.core import settings
from aiter_lite.jit import hip

STAND_IN = ROOT / "op_tests" / "stand_in"

try:
    CLANG = hip.find_clang("gfx950")
except BuildError:
    CLANG = None
needs_clang = pytest.mark.skipif(not CLANG, reason="needs a clang for AMD GPUs, such as clang-22 with lld-22")


def cubin_in(library):
    """A module holds the cubin's length, and then zlib's stream of it."""
    for header in re.finditer(rb"(?s)(?=(.{3}\0{5})\x78\x9c)", library):
        cubin = zlib.decompressobj().decompress(library[header.end(1) :])
        assert len(cubin) == int.from_bytes(header[1], "little")
        return cubin
    raise AssertionError("no cubin")


def shared_library(path, *arguments):
    subprocess.run([*settings.host_compiler(), "-std=c++17", "-shared", "-fPIC", *arguments, "-o", path], check=True)
    return path


def printed_by_calls(library, spec, calls, **environment):
    """The lines that call_module.py and the stand-in print."""
    device_type = {"cuda": "cuda", "hip": "rocm"}[spec.target.backend]
    arguments = (device_type, library, jit.build(spec), json.dumps(calls))
    return output_of(start_python(STAND_IN / "call_module.py", *arguments, **environment)).splitlines()


def both_sides_of_each_threshold(rows):
    """Row counts, each with the table's row that serves it."""
    return [(row.most_rows + more, rows[i + more]) for i, row in enumerate(rows[:-1]) for more in (0, 1)]


def numbers_in(launch):
    return {name: int(value) for name, value in (word.split("=") for word in launch.split()[1:])}
