"""Tells autograd that an operator has written to a tensor, which it cannot see for itself."""

import contextlib
import math

import torch
from torch import Tensor
from torch.autograd import forward_ad


def permitted(output: Tensor) -> contextlib.AbstractContextManager[object]:
    """Lets torch's ops write to an inference tensor, as a kernel can."""
    is_inference = not torch.compiler.is_dynamo_compiling() and output.is_inference()
    return torch.inference_mode() if is_inference else contextlib.nullcontext()


def replace_history(output: Tensor, masked: Tensor | None = None) -> None:
    """No gradient may reach what was overwritten. If the output holds `masked` logits, it reaches those that stayed."""
    whole = output if output._base is None else output._base
    backward = whole.grad_fn is not None and torch.is_grad_enabled()
    if not backward and forward_ad.unpack_dual(output).tangent is None:
        return
    with torch.set_grad_enabled(backward):  # torch would refuse to write a leaf
        if masked is None:
            output.copy_(output.detach())
        else:
            output.copy_(masked.reshape(output.shape).masked_fill(output.isneginf(), -math.inf))
