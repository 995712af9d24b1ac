"""For `aiter-lite info`: whether a plugin fits the installed engine, read from its source, which is slow to import."""

import ast
import functools
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from aiter_lite.integrations.engine.hooks import REQUIRED, Hook
from aiter_lite.integrations.engine.report import STEPS


def file_of(module: str) -> Path | None:
    """Unlike `importlib.util.find_spec`, it imports no parent."""
    package, *inner = module.split(".")
    if (spec := find_spec(package)) and inner:
        folders = [str(Path(root, *inner[:-1])) for root in spec.submodule_search_locations or ()]
        spec = PathFinder.find_spec(inner[-1], folders)
    return Path(spec.origin) if spec and spec.origin else None


def misfits(hooks: Iterable[Hook]) -> dict[str, list[str]]:
    """By step, why each of its hooks does not fit."""
    found: dict[str, list[str]] = {step: [] for step in STEPS}
    for hook in hooks:
        if hook.step and (reason := hook.misfit(_parameters(hook))):
            found[hook.step].append(reason)
    return found


def _parameters(hook: Hook) -> dict[str, object] | None:
    node = _parsed(file) if (file := file_of(hook.module)) else None
    for name in hook.path.split("."):
        named = [each for each in getattr(node, "body", ()) if getattr(each, "name", None) == name]
        node = named[-1] if named else None  # overloads come first
    if not isinstance(node, ast.FunctionDef):
        return None
    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    return {
        each.arg: default or REQUIRED for each, default in zip([*positional, *given.kwonlyargs], defaults, strict=True)
    }


@functools.cache
def _parsed(file: Path) -> ast.AST:
    return ast.parse(file.read_bytes())
