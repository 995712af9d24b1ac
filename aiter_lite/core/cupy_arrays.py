"""Runs an operator on CuPy arrays: they are viewed as tensors, and torch's current stream becomes CuPy's.

A public function starts with `if is_array(x): return call(function, x, locals())`. A decorator would slow every call.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

_DEFAULT_STREAMS = (0, 1)  # the null stream, and its alias cudaStreamLegacy


def is_array(value: object) -> bool:
    """Imports nothing: whoever has an array has imported CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def as_tensor(name: str, value: Any) -> Any:
    """A view of a CuPy array. Any other value is left for the operator to check."""
    if not is_array(value):
        return value
    if not torch.backends.cuda.is_built():
        raise TypeError(f"{name} is a CuPy array, which needs a build of torch for CUDA, got {torch.__version__}")
    if min(value.strides, default=0) < 0:  # torch would abort
        raise ValueError(f"{name} must have no negative stride, got {value.strides}: call copy() on it")
    try:
        return dlpack.from_dlpack(value.__dlpack__(stream=-1))  # -1 adds no wait, since the stream stays the same
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array of numbers in device memory, got {value.dtype} ({error})") from error


def call(operator: Callable[..., Any], first: Any, given: Mapping[str, Any], has_scratch: bool = False) -> Any:
    """Calls the operator again with views of the `given` arguments, on the device of the array `first`."""
    cupy, originals = sys.modules["cupy"], {}

    def view(name: str, value: Any) -> Any:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*(view(f"{name}.{field}", getattr(value, field)) for field in value._fields))
        if type(value) in (tuple, list):
            return tuple(view(f"{name}[{place}]", part) for place, part in enumerate(value))
        originals[id(tensor := as_tensor(name, value))] = value
        return tensor

    def array(result: Tensor) -> Any:
        return originals[id(result)] if id(result) in originals else cupy.from_dlpack(result.__dlpack__(stream=-1))

    arguments = {name: view(name, value) for name, value in given.items()}
    device = first.device.id
    pointer = cupy.cuda.get_current_stream(device).ptr
    if pointer in _DEFAULT_STREAMS:
        stream = torch.cuda.default_stream(device)
    else:
        stream = torch.cuda.get_stream_from_external(pointer, device)
    with torch.cuda.stream(stream):
        # torch would hand the scratch memory out again, while the graph's replays still write to it.
        if has_scratch and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{operator.__name__} needs scratch memory, so a call on CuPy arrays cannot be captured: "
                "pass tensors, inside torch.cuda.graph"
            )
        results = operator(**arguments)
        if results is None:
            return None
        return tuple(map(array, results)) if isinstance(results, tuple) else array(results)
