"""Calls Arm modules in qemu_runner.c, which describes the messages. Each call's storages go there and back, whole."""

import atexit
import builtins
import ctypes
import functools
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from aiter_lite import jit
from aiter_lite.jit import ffi, host
from aiter_lite.jit.backends import BACKENDS

# The plain ARMv8.0 core would trap on any later instruction.
QEMU = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu"]
MAX_BYTES = 2**30
NONE, INT, BOOL, FLOAT, TENSOR = 0, 1, 2, 3, 70  # tvm-ffi's type indices
_one_call = threading.Lock()


@functools.cache
def missing():
    if not (shutil.which(QEMU[0]) and shutil.which("aarch64-linux-gnu-g++")):
        return "qemu-user and g++-aarch64-linux-gnu"


def load(spec):
    return BACKENDS["cpu"].bind(functools.partial(call, jit.build(spec)))


@functools.cache
def runner():
    """It has the libraries that Python with torch is sure to have, and so no C++ runtime and no libgcc."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    program, includes = Path(folder.name, "runner"), [f"-I{path}" for path in ffi.include_folders()]
    flags = ["-rdynamic", "-Wl,--no-as-needed", "-lm", "-lgomp", "-o", str(program)]
    host.run(["aarch64-linux-gnu-gcc", *includes, str(Path(__file__).with_name("qemu_runner.c")), *flags], None)
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    process = subprocess.Popen([*QEMU, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    atexit.register(process.communicate)
    return process


def call(library, *arguments):
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if any(each.is_meta for each in tensors):
        raise BufferError("a meta tensor has no memory")  # as tvm-ffi refuses one
    sizes = {(storage := each.untyped_storage()).data_ptr(): storage.nbytes() for each in tensors}
    if sum(sizes.values()) > MAX_BYTES:
        pytest.skip("too large to copy into qemu")
    storages = [(ctypes.c_char * size).from_address(address) for address, size in sizes.items()]
    request = [words(len(bytes(library))), bytes(library), words(len(storages), len(arguments))]
    for address, storage in zip(sizes, storages, strict=True):
        request += [words(address, len(storage)), storage]
    request += [encoded(each, list(sizes)) for each in arguments]
    with _one_call:
        error, served = exchange(request, storages)
    if error:
        kind, _, message = error.partition(" ")
        raise getattr(builtins, kind)(message)
    return bool(served)


def exchange(request, storages):
    process = runner()
    try:
        process.stdin.writelines(request)
        process.stdin.flush()
        length, result = struct.unpack("2q", process.stdout.read(16))
        for storage in storages:
            process.stdout.readinto(storage)
        return process.stdout.read(length).decode(), result
    except BaseException as error:  # it has died, or is in the middle of a message
        runner.cache_clear()
        process.kill()
        error.add_note(f"The runner ended with {process.wait()}.")
        raise


def encoded(argument, addresses):
    if isinstance(argument, torch.Tensor):
        storage, dtype = argument.untyped_storage().data_ptr(), ffi.library().convert(argument.dtype)
        place = addresses.index(storage), argument.storage_offset() * argument.itemsize
        return words(TENSOR, *place, dtype.type_code, dtype.bits, argument.ndim, *argument.shape, *argument.stride())
    if isinstance(argument, float):
        return struct.pack("qd", FLOAT, argument)
    return words(NONE, 0) if argument is None else words(BOOL if isinstance(argument, bool) else INT, argument)


def words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)
