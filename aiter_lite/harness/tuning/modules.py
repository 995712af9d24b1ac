"""Modules that are on trial: built outside the cache, told which of their rows to launch, and run as an operator."""

import contextlib
import ctypes
from pathlib import Path
from typing import NamedTuple

from aiter_lite import jit
from aiter_lite.core import dispatch
from aiter_lite.core.errors import BuildError
from aiter_lite.core.operator import Operator
from aiter_lite.jit import ffi, parallel
from aiter_lite.jit.backends import BACKENDS
from aiter_lite.jit.cache import entry_name

# A launcher takes the first of its variants whose most_rows is enough.
_FORCE = """
extern "C" __attribute__((visibility("default"))) void force(int from_end) {
  const int count = sizeof VARIANTS / sizeof *VARIANTS;
  for (int i = 0; i < count; i++) VARIANTS[i].most_rows = i < count - from_end ? 0 : ~0u;
}
"""


class Forceable(jit.Spec):
    """A module whose rows are candidates. Its kernels are compiled just as a real module's."""

    def instantiate(self, template: str) -> str:
        text = super().instantiate(template)
        if template != "launcher":
            return text
        return text.replace("const gpu::Variant VARIANTS", "gpu::Variant VARIANTS") + _FORCE


class Module(NamedTuple):
    run: dispatch.Module
    library: ctypes.CDLL
    forced: int = 0  # which row of a Forceable serves every size: 1 for the last, 2 for the one before

    def serving(self, operator: Operator) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, every call of the operator comes here."""
        if self.forced:
            self.library.force(self.forced)
        return dispatch.overridden(operator, self.run)


def load_all(specs: list[jit.Spec], folder: Path, jobs: int) -> list[Module | BuildError]:
    """Builds them side by side."""
    names = list(map(entry_name, specs))
    unique = dict(zip(names, specs, strict=True))
    outcomes = dict(zip(unique, parallel.build_all(unique, folder, jobs), strict=True))
    return [_opened(outcomes[name]) for name in names]


def _opened(outcome: parallel.Outcome) -> Module | BuildError:
    if not outcome.entry:
        return BuildError(outcome.error)
    library = ctypes.CDLL(str(outcome.entry.library))
    return Module(BACKENDS[outcome.spec.target.backend].bind(ffi.entry_point(outcome.entry.library)), library)
