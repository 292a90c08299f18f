import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when the kernels are imported, which is after this file.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from support import IMPLEMENTATIONS, KINDS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=IMPLEMENTATIONS, ids=lambda impl: impl.name)
def impl(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param
