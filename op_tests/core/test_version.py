"""Copies with other sources have other versions. test_install.py checks those of real installs."""

import tomllib

import pytest
from packaging.version import Version
from support import ROOT

from aiter_lite.core import settings, version


@pytest.mark.parametrize(
    ("in_wheel", "installed", "names_its_sources"),
    [
        (True, "0.3.0", True),
        (True, "0.3.1.dev7+g1234567", True),
        (True, "0.3.1.dev7+g1234567.d20260101", False),
        (True, version.UNKNOWN, False),
        (False, "0.3.1.dev7+g1234567", False),
        (False, None, False),
    ],
)
def test_a_version_names_its_sources(tmp_path, monkeypatch, in_wheel, installed, names_its_sources):
    package = tmp_path / "aiter_lite"
    (kernels := (package if in_wheel else tmp_path) / "kernels").mkdir(parents=True)
    monkeypatch.setattr(settings, "PACKAGE", package)
    monkeypatch.setattr(settings, "KERNELS", kernels)
    if installed:
        (tmp_path / "aiter_lite.egg-info").write_text(f"Name: aiter-lite\nVersion: {installed}\n")
    before = version.version.__wrapped__()
    (kernels / "new.h").write_text("// edited")
    after = version.version.__wrapped__()
    assert (before == after == installed) if names_its_sources else before != after
    assert after.startswith(installed or version.UNKNOWN)
    assert Version(after) > Version("0.1.0")


def test_an_uninstalled_checkout_and_a_tree_without_git_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert project["tool"]["setuptools_scm"]["fallback_version"] == version.UNKNOWN
