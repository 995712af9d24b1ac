"""Stand-ins for the engines, which CI does not install."""

import contextlib
import inspect
import logging
import sys
import tomllib
from importlib.metadata import EntryPoint

import pytest
from support import ROOT

from aiter_lite.integrations.engine import report

THEIRS = "the engine's own"


@pytest.fixture(autouse=True)
def fresh_report(monkeypatch):
    for name, empty in {"_served": set(), "_reasons": {}, "_warnings": set(), "_is_announced": False}.items():
        monkeypatch.setattr(report, name, empty)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def entry_points(group):
    named = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    return [EntryPoint(name, value, group).load() for name, value in named.items()]


@contextlib.contextmanager
def stand_in(package, plugin, folder, monkeypatch):
    """Has a function for each hook, which only says that it ran. Yields a function that writes one of its modules."""

    def write(module, source, append=False):
        file = folder.joinpath(*module.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        for parent in file.relative_to(folder).parents[:-1]:
            (folder / parent / "__init__.py").touch()
        with file.open("a" if append else "w") as text:
            print(source, file=text)
        return file

    def loaded():
        return {name for name in sys.modules if name.split(".")[0] == package}

    for hook in plugin.HOOKS:
        write(hook.module, source_of(hook), append=True)
    real = {name: sys.modules.pop(name) for name in loaded()}
    finders = [each for each in sys.meta_path if not type(each).__module__.startswith("aiter_lite")]
    monkeypatch.setattr(sys, "meta_path", finders)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv(plugin.SWITCH, "1")
    plugin._install.cache_clear()
    yield write
    plugin._install.cache_clear()
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(real)


def source_of(hook):
    parameters = inspect.signature(hook.ours).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    owner, _, name = hook.path.rpartition(".")
    function = f"def {name}{signature}: return {THEIRS!r}"
    static = "" if "self" in signature.parameters else "    @staticmethod\n"
    earlier = f"globals().get({owner!r}, object)"  # with the class's other hooks
    return f"class {owner}({earlier}):\n{static}    {function}" if owner else function
