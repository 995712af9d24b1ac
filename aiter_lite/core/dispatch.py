"""A first call's way from a key and a device to the module that serves them."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator

import torch

from aiter_lite.backends import native, portable
from aiter_lite.core import capability, settings
from aiter_lite.core.key import Key
from aiter_lite.core.target import Target, target_of
from aiter_lite.jit import manifest

Module = Callable[..., object]

BACKENDS = {"native": native, "torch": portable}  # by a row's `implementation`
# These get what the capability table says or an error, never a substitute. torch calls AMD's GPUs "cuda" too.
NEVER_FALL_BACK = ("cpu", "cuda", "meta")

loaded: dict[object, Module] = {}  # by operator, device and signature
_overrides: dict[object, Module] = {}  # by operator


def target_for(device: torch.device, argument: str = "device") -> Target | None:
    """None for a kind of device that has no kernels. `argument` names the tensor that is on it, for errors."""
    return target_of(device, argument) if device.type in NEVER_FALL_BACK else None


def load(key: Key, device: torch.device, argument: str) -> Module:
    if key.operator in _overrides:
        return _overrides[key.operator]
    target = target_for(device, argument)
    implementation = capability.rows(key, target)[0].implementation if target else "torch"
    if device.type not in NEVER_FALL_BACK:
        _warn_once(device.type)
    # A fused operator's steps are loaded now, so that no later batch size has to build them.
    steps = [load(step, device, argument) for step in key.steps()]
    if implementation != "native":
        record(key, target)
    if not (compose := key.operator.compose):
        module: Module = BACKENDS[implementation].load(key, target)
        return module
    max_rows = key.max_rows(target) if target else 0
    return compose(key, target, max_rows, native.load(key, target) if target and max_rows else None, *steps)


def record(key: Key, target: Target | None) -> None:
    """For a call that needs no module here. It may need one on the arch that the manifest is built for."""
    if path := settings.manifest_file():
        manifest.append(path, key.spec(target or target_of(torch.device("cpu"))))


@contextlib.contextmanager
def overridden(operator: object, module: Module) -> Iterator[None]:
    """Meanwhile every call of the operator goes to that module, as `tune` needs."""
    global loaded
    before, loaded, _overrides[operator] = loaded, {}, module
    try:
        yield
    finally:
        loaded = before
        del _overrides[operator]


@functools.cache
def _warn_once(device_type: str) -> None:
    """Points at the nearest caller outside this package and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("aiter_lite", "torch"):
        frame, level = frame.f_back, level + 1
    message = f"aiter_lite has no kernels for {device_type} devices, and runs its operators there in plain torch"
    warnings.warn(f"{message}, which is slower", RuntimeWarning, stacklevel=level)
