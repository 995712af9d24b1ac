"""tvm-ffi, through which Python calls a module. It is imported with the package, so that no first call pays for it."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

# The import asks torch whether there is a GPU. That starts the driver, which a forked child then cannot use.
# It asks in order to patch torch, for every library in the process. A torch for CUDA that we support needs no patch, so
# there the step is skipped. Any other may, as ROCm's does for its current stream, so it answers without the driver.
_SWITCH = "TVM_FFI_DISABLE_TORCH_C_DLPACK" if torch.version.cuda else "PYTORCH_NVML_BASED_CUDA_CHECK"
_chosen = os.environ.get(_SWITCH)
os.environ[_SWITCH] = "1"
try:
    import tvm_ffi
finally:
    if _chosen is None:
        del os.environ[_SWITCH]
    else:
        os.environ[_SWITCH] = _chosen


def entry_point(library: Path) -> Callable[..., None]:
    run: Callable[..., None] = tvm_ffi.load_module(library)["run"]
    return run


def include_folders() -> list[str]:
    return tvm_ffi.libinfo.include_paths()
