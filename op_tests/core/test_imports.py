"""Imports run one way, and no stage knows an operator."""

import ast
import re

import pytest
from support import ROOT

from aiter_lite.core import registry

PACKAGE = ROOT / "aiter_lite"
# A module may import from its own layer and those before it. It belongs to the first that matches.
LAYERS = [
    r"core\.(errors|names|inputs|settings|target|version|progress)",
    r"jit(\..*)?",
    r"(core|backends)(\..*)?",
    r"harness(\..*)?",
    r"ops(\.\w+(\.(?!cases|rivals)\w+)?)?",
    r"(compat|layer)(\..*)?|distributed",
    r"",  # the package itself
    r"ops\.\w+\.(cases|rivals)\w*|integrations(\..*)?|extend",
    r"cli(\..*)?|__main__",
]
BUILDS_ON = {"fused": {"routing", "experts"}}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip("."): path
    for path in PACKAGE.rglob("*.py")
}


def layer_of(module):
    return next(number for number, pattern in enumerate(LAYERS) if re.fullmatch(pattern, module))


def imports_of(module):
    """Anywhere in it, but for those that only a type checker runs."""
    nodes = [ast.parse(MODULES[module].read_text())]
    while nodes:
        if isinstance(node := nodes.pop(), ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            continue
        nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = getattr(node, "module", None)
            for full in (f"{parent}.{each.name}" if parent else each.name for each in node.names):
                if full.partition(".")[0] == "aiter_lite":
                    own = full.partition(".")[2]
                    yield own if own in MODULES else own.rpartition(".")[0]


def family_of(module):
    return match[1] if (match := re.match(r"ops\.(\w+)", module)) else None


def test_imports_run_one_way():
    upward = [
        (module, other) for module in MODULES for other in imports_of(module) if layer_of(other) > layer_of(module)
    ]
    assert upward == []


def test_a_family_is_imported_only_by_adapters_and_by_one_that_builds_on_it():
    for module in MODULES:
        if not re.match(r"compat|layer|integrations|distributed|$", module):
            own = family_of(module)
            assert {family_of(other) for other in imports_of(module)} <= {None, own, *BUILDS_ON.get(own, ())}, module


@pytest.mark.parametrize("folder", ["core", "jit", "backends", "harness", "cli"])
def test_no_stage_names_an_operator(folder):
    """Its help may show examples."""
    ops = set(registry.aliases()) - {"topk"}  # which is also the name of an option
    for path in (PACKAGE / folder).rglob("*.py"):
        words = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not words & ops, path
