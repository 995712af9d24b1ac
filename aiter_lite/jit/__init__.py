"""Turns a Spec into a loaded module: render, compile, publish, load. It knows no operator."""

from aiter_lite.jit.cache import build, load
from aiter_lite.jit.spec import Spec

__all__ = ["Spec", "build", "load"]
