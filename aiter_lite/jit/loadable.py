"""Tells why a shared object cannot be loaded, without loading it here: that, or its first call, may end the process."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

from aiter_lite.jit import elf, ffi

_PROCESS = ctypes.CDLL(None)  # finds the symbols of every global library, also of those loaded later
_TRIAL = """
import ctypes, os, sys
print("loading", flush=True)
ctypes.CDLL(None).dlopen(os.fsencode(sys.argv[1]), os.RTLD_LAZY)
os._exit(0)
"""
_MISSING_SYMBOL = 127  # the loader's exit status. The child has fewer libraries than we do, so that proves nothing


def fault(code: bytes, machine: str) -> str | None:
    """`machine` is the kind that it is meant for. What another kind's processes provide is not known here."""
    try:
        linkage = elf.linkage(code)
    except ValueError as error:
        return str(error)
    if linkage.machine != machine:
        return f"it is for {linkage.machine}, not {machine}"
    if not linkage.exports:
        return "it exports no function"
    if machine != platform.machine():
        return None
    ffi.library()  # it provides some of the symbols
    try:
        scopes = [_PROCESS, *(_loaded(name) for name in linkage.libraries)]
    except LookupError as error:
        return f"it links {error}, which this process has not loaded"
    if missing := [name for name in linkage.imports if not any(hasattr(scope, name) for scope in scopes)]:
        return f"it needs the symbol {min(missing)}, which this process lacks"
    return None


def _loaded(library: str) -> ctypes.CDLL:
    """A library that comes late may abort the process, as AddressSanitizer's does."""
    try:
        return ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError as error:
        raise LookupError(library) from error


def fault_in_initializers(library: Path) -> str | None:
    """Runs them in a child. Too slow for each load, so it is for a new build, which seldom has any."""
    if not (elf.linkage(library.read_bytes()).has_initializers and sys.executable):
        return None
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, str(library)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:  # an embedded Python may have no interpreter to start
        return None
    if not done.stdout.startswith("loading") or done.returncode in (0, _MISSING_SYMBOL):
        return None
    return f"it ends the process that loads it, with status {done.returncode} {done.stderr}".strip()
