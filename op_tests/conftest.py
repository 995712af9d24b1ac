import platforms
import pytest
import torch
from hypothesis import HealthCheck, settings

from aiter_lite.ops import module_align, module_sample, module_topk

# An example may have to compile a module, so none has a deadline.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]


def pytest_addoption(parser):
    parser.addoption(
        "--platform", action="append", choices=list(platforms.ALL), help="run the contract tests there, and no others"
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("platform") if metafunc.definition.get_closest_marker("contract") else None
        metafunc.parametrize("device", chosen or DEVICES, indirect=True, scope="session")


def pytest_collection_modifyitems(config, items):
    if config.getoption("platform"):
        items[:] = filter(platform_of, items)


def platform_of(item):
    return platforms.ALL.get(item.callspec.params.get("device")) if hasattr(item, "callspec") else None


@pytest.fixture(scope="session")
def device(request):
    return torch.device(platforms.ALL[request.param].device if request.param in platforms.ALL else request.param)


@pytest.fixture(autouse=True)
def platform(request, monkeypatch):
    """The Platform that stands in for `device`, if any."""
    if chosen := platform_of(request.node):
        chosen.take_over(monkeypatch)
    return chosen


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in this process and its children."""
    folder = tmp_path / "a cache; $(with) 'odd' [\"näme\"]"
    monkeypatch.setenv("AITER_LITE_CACHE", str(folder))
    for name in ("PREBUILT", "NO_JIT", "RECORD"):
        monkeypatch.delenv(f"AITER_LITE_{name}", raising=False)
    for module in (module_align, module_sample, module_topk):
        monkeypatch.setattr(module, "_loaded", {})
    return folder
