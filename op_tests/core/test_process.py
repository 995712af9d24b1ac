"""What importing the package, or calling it, leaves to the rest of the process and to its children."""

import pytest
from support import output_of, start_python

ROUTE = """
import os, signal, torch
torch.set_num_threads(2)
logits = torch.arange(8.0).repeat(65536, 1)

def route():
    import aiter_lite
    ids = aiter_lite.route(logits, 2)[1]
    print(ids[0].tolist(), ids[-1].tolist(), flush=True)
    return ids

def go_on_in_a_child():
    if os.fork():
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    signal.alarm(120)
"""


def test_a_child_forked_after_threads_have_routed_has_threads_too():
    script = """
route()
for _ in range(2):
    go_on_in_a_child()
    print(route().sum().item(), len(os.listdir("/proc/self/task")) > 1)
"""
    assert (
        output_of(start_python("-c", ROUTE + script)) == "[7, 6] [7, 6]\n" + f"[7, 6] [7, 6]\n{13 * 65536} True\n" * 2
    )


def test_the_import_may_come_after_a_fork_that_killed_torchs_threads():
    script = """
logits.exp()
for _ in range(2):
    go_on_in_a_child()
    route()
"""
    assert output_of(start_python("-c", ROUTE + script)) == "[7, 6] [7, 6]\n" * 2


@pytest.mark.slow
def test_tvm_ffi_patches_torch_as_it_does_without_us():
    script = """
import os, sys, torch
before = dict(os.environ)
{}
import tvm_ffi
patched = [(torch.Tensor, "__dlpack_c_exchange_api__"), (torch.cuda.Stream, "__cuda_stream__")]
print([hasattr(*each) for each in patched], getattr(tvm_ffi._optional_torch_c_dlpack, "_LIB", None))
print(os.environ == before)
"""
    ours, theirs = (start_python("-c", script.format(first)) for first in ("import aiter_lite", ""))
    assert output_of(ours) == output_of(theirs)


def test_on_rocm_tvm_ffi_is_imported_by_the_first_call_and_may_patch_torch():
    script = """
import sys, torch
torch.version.cuda, torch.version.hip = None, "7.2"
import aiter_lite
print("tvm_ffi" in sys.modules, aiter_lite.route(torch.arange(8.0), 2)[1].tolist())
print(hasattr(sys.modules["tvm_ffi"]._optional_torch_c_dlpack, "_LIB"))
"""
    assert output_of(start_python("-c", script, CUDA_VISIBLE_DEVICES="")) == "False [7, 6]\nTrue\n"
