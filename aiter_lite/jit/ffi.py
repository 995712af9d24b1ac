"""tvm-ffi, through which Python calls a module. Its import patches torch, for every library in the process."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

_SKIP_PATCHES = "TVM_FFI_DISABLE_TORCH_C_DLPACK"


def library() -> ModuleType:
    import tvm_ffi

    return tvm_ffi


def entry_point(path: Path) -> Callable[..., None]:
    run: Callable[..., None] = library().load_module(path)["run"]
    return run


def include_folders() -> list[str]:
    folders: list[str] = library().libinfo.include_paths()
    return folders


# Imported now, so that no first call pays for it. Looking for patches would start the GPU's driver, which a forked
# child then cannot use, and would find none for a torch as new as ours. But ROCm's may need one, so there it waits.
if not torch.version.hip:
    _chosen = os.environ.get(_SKIP_PATCHES)
    os.environ[_SKIP_PATCHES] = "1"
    try:
        library()
    finally:
        if _chosen is None:
            del os.environ[_SKIP_PATCHES]
        else:
            os.environ[_SKIP_PATCHES] = _chosen
