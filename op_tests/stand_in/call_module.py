"""Calls a GPU module for float32 against a stand-in library. The tensors have addresses but no memory.

Arguments: tvm-ffi's name for the device type, the library, the module, and the calls as JSON. Each call is made on a
new thread; those in an inner list are made at once.
"""

import ctypes
import itertools
import json
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np

sys.modules["torch"] = None  # tvm_ffi would import it, and it may load the real driver
import tvm_ffi  # noqa: E402

device_type, library, module, calls = sys.argv[1:]
if path := os.environ.get("OPEN_BEFORE"):
    ctypes.CDLL(path)
driver = ctypes.CDLL(library)
if path := os.environ.get("OPEN_GLOBALLY_AFTER"):
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
run = tvm_ffi.load_module(module)["run"]
addresses = itertools.count(2**44, 2**44)


def on_gpu(ordinal, dtype, *shape):
    interface = {"version": 3, "shape": shape, "typestr": np.dtype(dtype).str, "data": (next(addresses), False)}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface)).__dlpack__()
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    device = tvm_ffi.device(device_type, ordinal).dlpack_device_type(), ordinal
    (ctypes.c_int * 2).from_address(pointer_in(capsule, b"dltensor") + 8)[:] = device
    return tvm_ffi.from_dlpack(capsule)


def routing_arguments(device, tokens, ids_device=None, k=8):
    """For E=128."""
    logits, weights = on_gpu(device, np.float32, tokens, 128), on_gpu(device, np.float32, tokens, k)
    ids = on_gpu(device if ids_device is None else ids_device, np.int32, tokens, k)
    return logits, weights, ids, None, None, None, 1.0, True


def sample_arguments(device, tokens, vocab, drafts=None):
    """With `drafts`, those of verify for so many requests."""
    options = 1.0, 20, 0.9, 0.0, 0, None, 7, 0, None, 0
    if drafts is None:
        logprobs, ids = on_gpu(device, np.float32, tokens), on_gpu(device, np.int64, tokens)
        return on_gpu(device, np.float32, tokens, vocab), logprobs, ids, *options
    counts, ids = on_gpu(device, np.int32, tokens), on_gpu(device, np.int64, tokens, drafts + 1)
    no_edits, drafted = (*[None] * 8, 1.0, 0.0, 0.0, None), on_gpu(device, np.int64, tokens, drafts)
    logits = on_gpu(device, np.float32, tokens, drafts + 1, vocab)
    return logits, counts, ids, *options, *no_edits, drafted, None, None, drafts


def sum_arguments(device, tokens, columns=8):
    """For k=2."""
    slots, output = on_gpu(device, np.float32, tokens, 2, columns), on_gpu(device, np.float32, tokens, columns)
    return slots, output, on_gpu(device, np.int32, tokens, 2), None, 4


ARGUMENTS = {
    "module_topk.so": routing_arguments,
    "module_sample.so": sample_arguments,
    "module_align.so": sum_arguments,
}


def call(device, current=None, tokens=5, **more):
    if current is not None:
        driver.select_ordinal(current)
    # A HIP module is given its stream, and must ignore tvm-ffi's.
    ambient, given = (99, [70 + device]) if device_type == "rocm" else (70 + device, [])
    try:
        with tvm_ffi.use_raw_stream(tvm_ffi.device(device_type, device), ambient):
            run(*ARGUMENTS[module.rpartition("/")[2]](device, tokens, **more), *given)
    except (RuntimeError, ValueError) as error:
        print(f"{type(error).__name__}: {error}", flush=True)
    driver.print_state()


for group in json.loads(calls):
    threads = [threading.Thread(target=call, kwargs=each) for each in (group if isinstance(group, list) else [group])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
