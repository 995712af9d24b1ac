"""The operators in plain torch, for devices that have no kernels: Ascend NPU, XPU, MPS and any other.

Each stands in for a native module, with the arguments and checks of its call.h. Such devices may lack float64 and
unsigned arithmetic, so neither is used, and nothing waits for the device. The references check this code as they check
the kernels, and so share nothing with it.
"""

import functools
from collections.abc import Callable

import torch

from aiter_lite.dispatch import Aligning, Routing, Shape
from aiter_lite.fallback import aligning, routing, sampling


def load(shape: Shape) -> Callable[..., None]:
    operator: Callable[..., None]
    if isinstance(shape, Routing):
        operator = functools.partial(routing.route, shape)
    elif isinstance(shape, Aligning):
        operator = aligning.moe_align if shape.operator == "moe_align" else aligning.moe_sum
    else:
        operator = functools.partial(sampling.select, shape.operator)
    return torch.no_grad()(operator)
