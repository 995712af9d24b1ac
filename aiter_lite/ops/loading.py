"""A first call's way from a shape and a device to the module that serves them."""

from collections.abc import Callable

import torch

from aiter_lite import jit
from aiter_lite.dispatch import Shape
from aiter_lite.target import target_of


def load(shape: Shape, device: torch.device, argument: str) -> Callable[..., None]:
    """`argument` names the tensor that is on the device, for errors."""
    return jit.load(shape.spec(target_of(device, argument)))
