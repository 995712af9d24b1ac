"""The package runs away from its checkout, installed from a wheel or from a git URL."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.version import Version
from support import ROOT, output_of, start_python

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree."""
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "module_*-*")
    )
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return folder


def assert_runs_when_installed(requirement, source, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    shutil.rmtree(source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"aiter_lite", "bin"}

    environment = {"PYTHONPATH": site, "HOME": home, "XDG_CACHE_HOME": None, "AITER_LITE_CACHE": None}
    flags = ["--op", "topk_softmax", "--num-tokens", "3", "--num-experts", "8"]
    assert " ok\n" in output_of(start_python(site / "bin/aiter-lite", "bench", *flags, cwd=tmp_path, **environment))
    assert len(list(home.glob(".cache/aiter_lite/*/module_topk.so"))) == 1
    (manifest,) = home.glob(".cache/aiter_lite/*/manifest.json")
    version = json.loads(manifest.read_text())["version"]
    assert (site / f"aiter_lite-{version}.dist-info").is_dir()
    assert Version(version) > Version("0.1.0")
    assert Version(version).local.startswith("g")


def test_from_a_wheel(source, tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    data = [
        path for pattern in ("kernels/**/*.h", "templates/**/*.j2", "configs/**/*.toml") for path in ROOT.glob(pattern)
    ]
    assert {f"aiter_lite/{path.relative_to(ROOT)}" for path in data} <= names
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("aiter_lite/**/*.py")} <= names
    assert not any("jit_cache" in name for name in names)
    assert_runs_when_installed(wheel, source, tmp_path)


def test_from_a_git_url(source, tmp_path):
    assert_runs_when_installed(f"git+{source.as_uri()}", source, tmp_path)


def test_the_setup_script_keeps_an_environment_that_it_did_not_make(source):
    own = source / ".venv" / "pyvenv.cfg"
    own.parent.mkdir()
    own.write_text("mine")
    done = subprocess.run([source / "scripts/run", "true"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "will not replace it" in done.stderr
    assert own.read_text() == "mine"
