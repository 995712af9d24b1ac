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
