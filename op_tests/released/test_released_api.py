"""Public names and their signatures: a later version may add, and may not change."""

import functools
import importlib
import inspect
from inspect import Parameter

import pytest
import torch
from released_support import pinned

import aiter_lite

API = pinned("api")  # null for a module or an exception
CALLABLES = [(module, name) for module in API for name, parameters in API[module].items() if parameters is not None]


@pytest.mark.parametrize("module", API)
def test_a_module_exports_its_names(module):
    found = importlib.import_module(module)
    names = {name.partition(".")[0] for name in API[module]}
    assert names <= set(found.__all__)
    assert all(hasattr(found, name) for name in names)


@pytest.mark.parametrize(("module", "name"), CALLABLES)
def test_a_signature_has_only_gained_optional_parameters(module, name):
    stand_in = eval(f"lambda {API[module][name]}: None", {"torch": torch, "inf": torch.inf})
    released = inspect.signature(stand_in).parameters
    now = inspect.signature(functools.reduce(getattr, name.split("."), importlib.import_module(module))).parameters

    def facts(parameters):
        """A keyword-only parameter has no position."""
        return {
            each.name: (each.kind, repr(each.default), None if each.kind >= Parameter.KEYWORD_ONLY else position)
            for position, each in enumerate(parameters.values())
        }

    assert {key: value for key, value in facts(now).items() if key in released} == facts(released)
    assert all(each.default is not Parameter.empty for each in now.values() if each.name not in released)


def test_a_build_error_is_a_runtime_error():
    assert issubclass(aiter_lite.BuildError, RuntimeError)
