import pytest
import torch
from hypothesis import HealthCheck, settings

# An example may have to compile a module, so none has a deadline.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in this process and its children."""
    from support import module_align, module_sample, module_topk

    folder = tmp_path / "a cache; $(with) 'odd' [\"näme\"]"
    monkeypatch.setenv("AITER_LITE_CACHE", str(folder))
    for name in ("PREBUILT", "NO_JIT", "RECORD"):
        monkeypatch.delenv(f"AITER_LITE_{name}", raising=False)
    for module in (module_align, module_sample, module_topk):
        monkeypatch.setattr(module, "_loaded", {})
    return folder
