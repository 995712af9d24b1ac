"""The code that other NVIDIA archs get, built for the GPU at hand."""

import functools

import torch

from aiter_lite import jit
from aiter_lite.core.target import Target, target_of
from platforms.base import Platform


def load(shape, target):
    meant = shape.spec(target)

    class AsIfOlder(jit.Spec):
        def render(self, template):
            return meant.render(template).replace("__CUDA_ARCH__", f"{target.arch.removeprefix('sm_')}0")

    return jit.load(AsIfOlder(**vars(meant) | {"target": target_of(torch.device("cuda:0"))}))


def missing(target):
    # The code for every arch from sm_90 on uses no instruction that is newer.
    least = min(90, int(target.arch.removeprefix("sm_")))
    found = (
        torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability(0) >= divmod(least, 10)
    )
    return None if found else f"an NVIDIA GPU of sm_{least} or later"


TARGETS = [Target("cuda", f"sm_{arch}") for arch in (75, 80, 89, 100, 120)]
PLATFORMS = [
    Platform(f"as-{each.arch}", each, functools.partial(load, target=each), functools.partial(missing, each), "cuda:0")
    for each in TARGETS
]
