import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def pytest_report_header():
    return f"CUDA: {'found' if torch.cuda.is_available() else 'none, so its tests are skipped'}"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test, and no process that one starts, sees the user's cache, data, server or token."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALTODE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("HALTODE_DATA", "HALTODE_SERVER", "HALTODE_TOKEN"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(
    params=[(e, a) for e in ("batched", "torchdiffeq") for a in ("gauss", "quadrature")],
    ids="-".join,
)
def how(request):
    """Each PyTorch engine with each adjoint, as keyword arguments."""
    return dict(zip(("engine", "adjoint"), request.param, strict=True))


@pytest.fixture
def tensor(device):
    """Makes float64 tensors on the device under test."""

    def make(values, grad=False):
        return torch.tensor(values, dtype=torch.float64, device=device, requires_grad=grad)

    return make
