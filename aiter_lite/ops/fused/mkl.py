"""MKL's GEMM from bfloat16 into float32, which torch's builds for x86-64 hold and do not offer.

It uses AMX where a CPU has that, as a bfloat16 `linear` does. A float32 GEMM would take several times as long.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


def can_multiply(rows: Tensor, weight: Tensor) -> bool:
    """Its sizes are 32 bits wide."""
    sizes = (*rows.shape, *weight.shape)
    return rows.is_cpu and _gemm() is not None and min(sizes) > 0 and max(sizes) < 2**31


def multiply(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """out = rows @ weight.T, for contiguous matrices."""
    gemm, count, (columns, depth) = _gemm(), rows.shape[0], weight.shape
    assert gemm
    factors = rows.data_ptr(), depth, weight.data_ptr(), depth
    gemm(_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED, count, columns, depth, 1.0, *factors, 0.0, out.data_ptr(), columns)


@functools.cache
def _gemm() -> Callable[..., None] | None:
    """None for a build with another BLAS. torch's extension module finds what its libraries export."""
    gemm = getattr(ctypes.CDLL(torch._C.__file__), "cblas_gemm_bf16bf16f32", None)
    if gemm:
        gemm.argtypes = [*[c_int] * 6, c_float, *[c_void_p, c_int] * 2, c_float, c_void_p, c_int]
        gemm.restype = None
    return gemm
