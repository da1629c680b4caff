import os
import shutil
import sys
import zlib
from dataclasses import dataclass, replace
from itertools import product

import pytest
import torch
from hypothesis import settings
from support import devices, kernel
from support.numerics import needs_cuda
from support.postgres import Postgres, find_postgres
from support.servers import require

import haltode

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


# Left out unless asked for. Every pair of engine, adjoint and type is still in some row.
SPARED = {
    *(
        ("torchdiffeq", name, torch.float64)
        for name in ("checkpointed", "quadrature", "backsolve", "backprop")
    ),
    *(("batched", name, torch.float32) for name in ("checkpointed", "quadrature", "backsolve")),
}


# Each test takes every other one of these rows, as its name decides.
TAKE_TURNS = [
    *(("torchdiffeq", name, torch.float32) for name in ("gauss", "checkpointed", "quadrature")),
    *(("torchdiffeq", name, torch.float32) for name in ("backsolve", "backprop")),
    *(("batched", name, torch.float32) for name in ("gauss", "backprop")),
    *(("batched", name, torch.float64) for name in ("checkpointed", "quadrature")),
]


def is_spared(setup, test):
    row = setup.engine, setup.adjoint, setup.dtype
    if row in TAKE_TURNS:
        return (TAKE_TURNS.index(row) + zlib.crc32(test.encode())) % 2
    return row in SPARED


def in_fewer_steps(setup):
    """The engines in PyTorch take most of the time. Their results are held to the same bounds."""
    is_slow = setup.engine != "fused" and setup.device == "cpu"
    return replace(setup, rtol=1e-8) if is_slow else setup


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("every_setup"):
            item.add_marker(pytest.mark.skip("runs with --every-setup"))


def pytest_addoption(parser):
    parser.addoption("--every-setup", action="store_true", help="every engine × adjoint × type")
    parser.addoption(
        "--thorough", action="store_true", help="every phase of Schemathesis, at length"
    )


def pytest_report_header():
    return f"CUDA: {'found' if torch.cuda.is_available() else 'none, so its tests are skipped'}"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory, pytestconfig):
    """No test, and no process that one starts, sees the user's cache, data, server or token."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:  # The workers have a core each.
            patch.setenv("OMP_NUM_THREADS", "1")
            torch.set_num_threads(1)
        folder = tmp_path_factory.getbasetemp()
        if hasattr(pytestconfig, "workerinput"):  # The workers share the kernels that they build.
            folder = folder.parent
        patch.setenv("HALTODE_CACHE", str(folder / "cache"))
        for name in ("DATA", "DATABASE_URL", "PLUGINS", "SERVER", "TOKEN"):
            patch.delenv(f"HALTODE_{name}", raising=False)
        yield


@pytest.fixture(scope="session")
def postgres():
    require(find_postgres(), "Postgres")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = require(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """Of an empty database. None means SQLite."""
    return request.getfixturevalue("postgres").create() if request.param == "postgres" else None


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    """For tests of what only one engine or adjoint does. The others take `setup`."""
    return torch.device(request.param)


@pytest.fixture(params=kernel.BUILDS)
def build(request, monkeypatch):
    """Runs a test in each build of the native kernel that this CPU can run."""
    kernel.use_build(request.param, monkeypatch)


@pytest.fixture
def unchecked(monkeypatch):
    """Turns off the check of new programs, which would hide a faulty rule from the test."""
    monkeypatch.setattr("haltode.solvers.fused.engine.check_when_due", lambda *_: None)


@pytest.fixture(params=["batched", "fused"])
def engine(request, device):
    """For tests of what both of our own engines do, in one adjoint."""
    return request.param


@pytest.fixture(autouse=True)
def cuda_platform(request, monkeypatch):
    setup = getattr(request.node, "callspec", None) and request.node.callspec.params.get("setup")
    if getattr(setup, "on_host", False):
        devices.interpret_on_host(monkeypatch)


@dataclass(frozen=True)
class Setup:
    engine: str
    adjoint: str
    dtype: torch.dtype
    device: str
    on_host: bool = False  # The kernel's CUDA platform runs, on the CPU.
    rtol: float = 1e-10  # of a solve in float64

    @property
    def double(self):
        return self.dtype == torch.float64

    @property
    def loose(self):
        """Keyword arguments for a solve at the default tolerances."""
        checkpointed = haltode.Adjoint("gauss", checkpoint_every=7)
        adjoint = checkpointed if self.adjoint == "checkpointed" else self.adjoint
        return {"engine": self.engine, "adjoint": adjoint}

    @property
    def tight(self):
        """The same, with tolerances at which `support.close` holds in this type."""
        rtol, atol = (self.rtol, self.rtol / 100) if self.double else (1e-6, 1e-7)
        return self.loose | {"rtol": rtol, "atol": atol}

    def solve(self, *args, **options):
        return haltode.solve(*args, **self.tight | options)

    def tensor(self, values, grad=False):
        return torch.tensor(values, dtype=self.dtype, device=self.device, requires_grad=grad)

    def put(self, module_or_tensor):
        return module_or_tensor.to(self.device, self.dtype)


def pytest_generate_tests(metafunc):
    """`setup` runs a test on every engine, adjoint, type and device, short of the spared rows.

    `only(adjoint=[...])` and `never(adjoint=[...])` narrow the rows.
    """
    if "setup" not in metafunc.fixturenames:
        return
    adjoints = ("gauss", "checkpointed", "quadrature", "backsolve", "backprop")
    dtypes = (torch.float64, torch.float32)
    rows = list(product(("batched", "torchdiffeq"), adjoints, dtypes, ("cpu", "cuda")))
    rows += product(["fused"], ("gauss", "quadrature", "backprop"), dtypes, ("cpu", "cuda"))
    if sys.platform == "linux":
        rows += [
            ("fused", "gauss", torch.float64, "cpu", True),
            ("fused", "quadrature", torch.float32, "cpu", True),
        ]
    setups = [Setup(*row) for row in rows]
    for name, wanted in (("only", True), ("never", False)):
        for mark in metafunc.definition.iter_markers(name):
            for key, values in mark.kwargs.items():
                setups = [s for s in setups if (getattr(s, key) in values) == wanted]
    assert setups
    if not metafunc.config.getoption("every_setup"):
        setups = [s for s in setups if not is_spared(s, metafunc.function.__name__)] or setups
        if not metafunc.definition.get_closest_marker("tight"):
            setups = list(map(in_fewer_steps, setups))
    params = [
        pytest.param(
            s,
            id=f"{s.engine}-{s.adjoint}-{str(s.dtype).removeprefix('torch.')}-{s.device}"
            + "-as_gpu" * s.on_host,
            marks=[needs_cuda] if s.device == "cuda" else [],
        )
        for s in setups
    ]
    metafunc.parametrize("setup", params)


@pytest.fixture
def solve(setup):
    return setup.solve


@pytest.fixture
def tensor(request):
    """Makes tensors for the test's `setup`, or else float64 tensors on its `device`."""
    if "setup" in request.fixturenames:
        return request.getfixturevalue("setup").tensor
    return Setup("batched", "gauss", torch.float64, request.getfixturevalue("device")).tensor
