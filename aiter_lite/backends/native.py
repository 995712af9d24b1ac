"""Runs an operator as a compiled module, for a CPU or a GPU of NVIDIA or AMD."""

from collections.abc import Callable

from aiter_lite import jit
from aiter_lite.core.key import Key
from aiter_lite.core.target import Target


def load(key: Key, target: Target) -> Callable[..., object]:
    return jit.load(key.spec(target))
