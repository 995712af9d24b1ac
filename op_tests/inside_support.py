"""For the tests that load a plugin into an installed engine. That changes the process, so they run on their own."""

import functools
import os
from importlib import import_module

import pytest
import support
import torch

from aiter_lite.integrations.engine import report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="test_engines_on_gpu.py has the GPU's")
randn, randint = (functools.partial(function, device=DEVICE) for function in (support.randn, support.randint))


def in_engine(name):
    """A module's marks."""
    is_off = os.environ.get(f"AITER_LITE_{name.upper()}") != "1"
    return [pytest.mark.slow, pytest.mark.skipif(is_off, reason=f"needs {name}: run scripts/test-{name}")]


@pytest.fixture(autouse=True)
def nothing_is_refused(monkeypatch):
    """Loads the plugin by the engine's loader, from the installed entry point."""
    warnings = []
    monkeypatch.setattr(report.logger, "warning", lambda *parts: warnings.append(parts))
    monkeypatch.setattr(report, "_warnings", set())
    if os.environ.get("AITER_LITE_VLLM") == "1":
        import_module("vllm.plugins").load_general_plugins()
        if DEVICE == "cpu":
            import_module("vllm.v1.worker.cpu.shm")  # vLLM's stand-ins for pinned memory and streams
    else:
        import_module("sglang.srt.plugins").load_plugins()
    yield
    assert warnings == []
