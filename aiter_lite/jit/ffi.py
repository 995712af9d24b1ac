"""tvm-ffi, through which Python calls a module. It is imported with the package, so that no first call pays for it."""

import os
from collections.abc import Callable
from pathlib import Path

# Without this switch the import starts the CUDA driver, which a forked child then cannot use. It skips patches for
# versions of torch older than ours and, in some releases, one for ROCm's current stream, which Hip.bind passes itself.
_SWITCH = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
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
