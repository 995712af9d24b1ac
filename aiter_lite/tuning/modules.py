"""Modules that are on trial: built outside the cache, told which of their rows to launch, and lent to an operator."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast

from aiter_lite import jit
from aiter_lite.commands import prebuild
from aiter_lite.errors import BuildError
from aiter_lite.jit import ffi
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
    run: object  # what the operator keeps for a shape
    library: ctypes.CDLL
    forced: int = 0  # which row of a Forceable serves every size: 1 for the last, 2 for the one before
    helpers: tuple[tuple["Module", ModuleType], ...] = ()  # a fused operator's two steps

    @contextlib.contextmanager
    def serving(self, operators: ModuleType) -> Iterator[None]:
        """Meanwhile, every call of the operators in that file of ops/ comes here."""
        if self.forced:
            self.library.force(self.forced)
        owner = cast(Any, operators)
        loaded, owner._loaded = owner._loaded, SimpleNamespace(get=lambda key: self.run)
        try:
            with contextlib.ExitStack() as stack:
                for helper, its_operators in self.helpers:
                    stack.enter_context(helper.serving(its_operators))
                yield
        finally:
            owner._loaded = loaded


def load_all(specs: list[jit.Spec], folder: Path, jobs: int) -> list[Module | BuildError]:
    """Builds them side by side."""
    names = list(map(entry_name, specs))
    unique = dict(zip(names, specs, strict=True))
    outcomes = dict(zip(unique, prebuild.build_all(unique, folder, jobs), strict=True))
    return [_opened(outcomes[name]) for name in names]


def _opened(outcome: prebuild.Outcome) -> Module | BuildError:
    if not outcome.entry:
        return BuildError(outcome.error)
    library = ctypes.CDLL(str(outcome.entry.library))
    return Module(BACKENDS[outcome.spec.target.backend].bind(ffi.entry_point(outcome.entry.library)), library)
