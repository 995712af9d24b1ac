"""Finds vLLM's MoE operators."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch


@functools.cache
def operators() -> Any:
    """Loads vLLM's MoE library alone, from its package or from the import path; importing vLLM takes long."""
    package = importlib.util.find_spec("vllm")
    folders = [*(package.submodule_search_locations or [] if package else []), *sys.path]
    for folder in folders:
        for library in Path(folder).glob("_moe_C*.so"):
            torch.ops.load_library(str(library))
            return torch.ops._moe_C
    raise ModuleNotFoundError("No module named 'vllm'")
