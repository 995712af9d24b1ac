"""The tensors of the gate's product, and that product in torch, for many tokens."""

import torch
from torch import Tensor

from aiter_lite.ops.fused import mkl

# As in kernels/fused/jobs.h.
_MAX_SLICES, _DEPTH_RUN = 8, 8


def empty_logits(hidden: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(*hidden.shape[:-1], columns, dtype=dtype, device=hidden.device)


def scratch(rows: int, weight: Tensor) -> Tensor:
    """For a GPU's partial sums, whose rows are padded to whole vectors."""
    return torch.empty(rows * _MAX_SLICES * (weight.shape[0] + 3), dtype=torch.float32, device=weight.device)


def packed(factor: Tensor) -> Tensor:
    """In a layout that every module takes. Zeros in both factors change no sum."""
    depth = factor.shape[-1]
    if factor.is_contiguous() and factor.data_ptr() % 16 == depth % _DEPTH_RUN == 0:
        return factor
    copy = factor.new_zeros(*factor.shape[:-1], depth + -depth % _DEPTH_RUN)
    copy[..., :depth] = _detached(factor)
    return copy


def in_torch(hidden: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    """Every call has an `out`, which keeps autocast away."""
    rows, columns, out = _detached(hidden), _detached(weight).t(), logits
    bias = None if bias is None else _detached(bias)
    if rows.ndim != 2:
        out = logits.view(-1, len(weight))
        rows = rows.reshape(len(out), weight.shape[1])
    if hidden.dtype == weight.dtype == out.dtype and (bias is None or bias.dtype == out.dtype):
        torch.mm(rows, columns, out=out) if bias is None else torch.addmm(bias, rows, columns, out=out)
        return
    sums = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if hidden.dtype == weight.dtype != sums.dtype and _has_widening_gemm(hidden):
        torch.mm(rows, columns, sums.dtype, out=sums)
    elif hidden.dtype == weight.dtype == torch.bfloat16 and mkl.can_multiply(rows, weight):
        mkl.multiply(rows.contiguous(), _detached(weight).contiguous(), sums)
    else:
        torch.mm(rows.float(), columns.float(), out=sums)
    if bias is not None:
        torch.add(sums, bias, out=out)
    elif sums is not out:
        out.copy_(sums)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _has_widening_gemm(hidden: Tensor) -> bool:
    """torch multiplies 16-bit floats into float32 on NVIDIA's GPUs, but bfloat16 only from sm_80 on."""
    return hidden.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(hidden.device)[0] >= 8
