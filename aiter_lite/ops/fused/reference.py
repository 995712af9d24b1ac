"""The logits of `gate` in float64, sharing nothing with the kernels."""

import torch
from torch import Tensor

from aiter_lite.harness.compare import require


def check_logits(hidden: Tensor, weight: Tensor, logits: Tensor, linear_bias: Tensor | None = None) -> None:
    """Raises AssertionError unless the logits are the product of finite inputs, summed in float32 in any order."""
    depth = weight.shape[1]
    rows, columns = hidden.detach().double().reshape(hidden.shape[:-1].numel(), depth), weight.detach().double().T
    bias = columns.new_zeros(len(weight)) if linear_bias is None else linear_bias.detach().double()
    expected, got = rows @ columns + bias, logits.double().reshape(len(rows), len(weight))
    # Tensor cores truncate their sum after every 16 terms.
    tolerance = (32 + depth / 16) * 2.0**-23 * (rows.abs() @ columns.abs() + bias.abs())
    if logits.dtype != torch.float32:  # torch's GEMM may round a few partial sums as well
        limits, typical_sum = torch.finfo(logits.dtype), (rows.square() @ columns.square()).sqrt()
        tolerance += limits.eps * (expected.abs() + 2 * typical_sum + limits.tiny)
    require((got - expected).abs() <= tolerance, "logits differ", got, expected)
