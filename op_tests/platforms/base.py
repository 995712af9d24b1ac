from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from aiter_lite.ops import loading, module_align, module_fused, module_sample, module_topk
from aiter_lite.target import Target


@dataclass
class Platform:
    """Something to run the operators on, in place of a device's own modules."""

    name: str
    target: Target | None  # whose rows of the capability table it runs
    load: Callable  # from a shape to a module
    missing: Callable[[], str | None] = lambda: None  # what this machine lacks for it
    device: str = "cpu"  # of the tensors
    slow: bool = False  # so that the tests marked `large` run only on request
    loaded: dict = field(default_factory=dict)

    def take_over(self, monkeypatch):
        """From now on in this test, the operators run here."""
        if missing := self.missing():
            pytest.skip(f"needs {missing}")
        if self.target:
            monkeypatch.setattr(loading, "target_of", lambda *_: self.target)
        monkeypatch.setattr(loading, "load", lambda shape, *_: self.load(shape))
        for module in (module_align, module_fused, module_sample, module_topk):
            monkeypatch.setattr(module, "_loaded", self.loaded.setdefault(module, {}))
