"""Calls a CUDA module for float32 logits against the stand-in driver, with host memory labelled as a GPU's."""

import ctypes
import json
import sys
import threading

import numpy as np

sys.modules["torch"] = None  # tvm_ffi would import it, and it may load the real driver
import tvm_ffi  # noqa: E402

CUDA = 2  # DLPack's device type
driver = ctypes.CDLL(sys.argv[1])
run = tvm_ffi.load_module(sys.argv[2])["run"]


def on_gpu(array, ordinal):
    capsule = array.__dlpack__()
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    (ctypes.c_int * 2).from_address(pointer_in(capsule, b"dltensor") + 8)[:] = CUDA, ordinal
    return tvm_ffi.from_dlpack(capsule)


def routing_arguments(device, tokens, ids_device=None):
    """For E=128 and k=8."""
    logits = on_gpu(np.zeros((tokens, 128), np.float32), device)
    weights = on_gpu(np.zeros((tokens, 8), np.float32), device)
    ids = on_gpu(np.zeros((tokens, 8), np.int32), device if ids_device is None else ids_device)
    return logits, weights, ids, None, None, None, 1.0, True


def sample_arguments(device, tokens, vocab):
    logits = on_gpu(np.zeros((tokens, vocab), np.float32), device)
    logprobs, ids = (on_gpu(np.zeros(tokens, dtype), device) for dtype in (np.float32, np.int64))
    return logits, logprobs, ids, 1.0, 20, 0.9, 0.0, 7, 0, 0, 0


def call(device, current=None, tokens=5, **more):
    if current is not None:
        driver.select_ordinal(current)
    make = sample_arguments if sys.argv[2].endswith("module_sample.so") else routing_arguments
    try:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", device), 70 + device):
            run(*make(device, tokens, **more))
    except (RuntimeError, ValueError) as error:
        print(f"{type(error).__name__}: {error}")
    print(f"after: current={driver.current_ordinal()} retained={driver.retained_contexts()}", flush=True)


for arguments in json.loads(sys.argv[3]):
    thread = threading.Thread(target=call, kwargs=arguments)
    thread.start()
    thread.join()
