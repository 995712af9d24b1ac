"""Waits for vLLM to import its own modules.

Plugins load before the platform is set up, and also in processes that run no model. Importing the layers then would
cost seconds, and could start CUDA ahead of a fork.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


def when_imported(name: str, callback: Callback) -> None:
    """Calls back at once if the module is loaded, and otherwise before its first importer can take a name from it."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder(MetaPathFinder):
    def __init__(self, name: str, callback: Callback) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) and spec.loader:
                spec.loader = _Loader(spec.loader, self.callback)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, loader: Loader, callback: Callback) -> None:
        self.loader, self.callback = loader, callback

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.callback(module)

    def __getattr__(self, name: str) -> Any:  # such as get_source, for tracebacks
        return getattr(self.loader, name)
