"""Turns a Spec into a loaded module: render, compile, publish, load. It knows no operator."""

from aiter_lite.jit.cache import build as build
from aiter_lite.jit.cache import find as find
from aiter_lite.jit.cache import load as load
from aiter_lite.jit.spec import Spec as Spec
