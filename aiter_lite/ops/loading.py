"""A first call's way from a shape and a device to the module that serves them."""

import functools
import sys
import warnings
from collections.abc import Callable

import torch

from aiter_lite import jit, settings
from aiter_lite.dispatch import Fusing, Shape
from aiter_lite.jit import manifest
from aiter_lite.target import target_of

# These get a kernel or an error, never a slower substitute. torch calls AMD's GPUs "cuda" too.
NEVER_FALL_BACK = ("cpu", "cuda", "meta")


def load(shape: Shape, device: torch.device, argument: str) -> Callable[..., None]:
    """`argument` names the tensor that is on the device, for errors."""
    if device.type in NEVER_FALL_BACK:
        return jit.load(shape.spec(target_of(device, argument)))
    from aiter_lite import fallback

    _warn_once(device.type)
    record(shape, device)
    return fallback.load(shape)


def most_fused_rows(shape: Fusing, device: torch.device) -> int:
    return shape.most_rows(target_of(device)) if device.type in NEVER_FALL_BACK else 0


def record(shape: Shape, device: torch.device) -> None:
    """For a call that needs no module here. It may need one on the arch that the manifest is built for."""
    if path := settings.manifest_file():
        manifest.append(path, shape.spec(target_of(device if device.type in NEVER_FALL_BACK else torch.device("cpu"))))


@functools.cache
def _warn_once(device_type: str) -> None:
    """Points at the nearest caller outside this package and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("aiter_lite", "torch"):
        frame, level = frame.f_back, level + 1
    message = f"aiter_lite has no kernels for {device_type} devices, and runs its operators there in plain torch"
    warnings.warn(f"{message}, which is slower", RuntimeWarning, stacklevel=level)
