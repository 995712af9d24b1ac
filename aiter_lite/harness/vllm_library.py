"""Finds vLLM's operators."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch


@functools.cache
def operators(name: str = "_moe_C") -> Any:
    """Loads one of vLLM's libraries alone, from its package or from the import path; importing vLLM takes long."""
    package = importlib.util.find_spec("vllm")
    folders = [*(package.submodule_search_locations or [] if package else []), *sys.path]
    for folder in folders:
        for library in Path(folder).glob(f"{name}*.so"):
            torch.ops.load_library(str(library))
            return getattr(torch.ops, name)
    raise ModuleNotFoundError("No module named 'vllm'")
