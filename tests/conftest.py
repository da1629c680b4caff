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

# The engine, adjoint and type of each case of a test that takes `setup`.
QUICK_ROWS = [
    ("fused", "gauss", torch.float64),
    ("fused", "quadrature", torch.float32),
    ("fused", "backprop", torch.float64),
    ("batched", "gauss", torch.float32),
]
# --all adds these, which have every engine, every adjoint and both types. See `is_its_turn`.
SLOW_ROWS = [
    ("fused", "gauss", torch.float32),
    ("fused", "quadrature", torch.float64),
    ("batched", "gauss", torch.float64),
    ("batched", "checkpointed", torch.float32),
    ("batched", "backsolve", torch.float64),
    ("batched", "backprop", torch.float64),
    ("torchdiffeq", "gauss", torch.float64),
    ("torchdiffeq", "quadrature", torch.float32),
    ("torchdiffeq", "backprop", torch.float32),
]
# The rest of the product, for --every-setup and for the tests with the mark `every_setup`.
OTHER_ROWS = [
    ("fused", "backprop", torch.float32),
    ("batched", "checkpointed", torch.float64),
    ("batched", "quadrature", torch.float64),
    ("batched", "quadrature", torch.float32),
    ("batched", "backsolve", torch.float32),
    ("batched", "backprop", torch.float32),
    ("torchdiffeq", "gauss", torch.float32),
    ("torchdiffeq", "checkpointed", torch.float64),
    ("torchdiffeq", "checkpointed", torch.float32),
    ("torchdiffeq", "quadrature", torch.float64),
    ("torchdiffeq", "backsolve", torch.float64),
    ("torchdiffeq", "backsolve", torch.float32),
    ("torchdiffeq", "backprop", torch.float64),
]
# --all adds these too, on Linux. They run the kernel's CUDA text on the host.
AS_GPU_ROWS = [
    ("fused", "gauss", torch.float64),
    ("fused", "quadrature", torch.float32),
    ("fused", "backprop", torch.float32),
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="the tests marked slow too")
    parser.addoption(
        "--every-setup", action="store_true", help="--all, with every engine × adjoint × type"
    )
    parser.addoption(
        "--thorough", action="store_true", help="every phase of Schemathesis, at length"
    )


def runs_slow_tests(config):
    return config.getoption("all") or config.getoption("every_setup")


def pytest_report_header(config):
    suite = "with the slow tests" if runs_slow_tests(config) else "quick; --all adds the slow tests"
    cuda = "found" if torch.cuda.is_available() else "none, so its tests are not collected"
    return [f"suite: {suite}", f"CUDA: {cuda}"]


def has_its_gpus(test):
    mark = test.get_closest_marker("needs_cuda")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return mark is None or gpus >= mark.kwargs.get("devices", 1)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    found = yield  # A test function gives the list of its cases.
    return list(filter(has_its_gpus, found)) if isinstance(found, list) else found


def is_its_turn(case):
    """The slow rows in PyTorch take turns: a case gets every third, from where its name says."""
    setup = getattr(case, "callspec", None) and case.callspec.params.get("setup")
    if not setup or setup.engine == "fused" or setup.device != "cpu":
        return True
    row = setup.engine, setup.adjoint, setup.dtype
    if row not in SLOW_ROWS or any(map(case.get_closest_marker, ("only", "every_setup"))):
        return True
    return (zlib.crc32(case.name.replace(setup.name, "").encode()) + SLOW_ROWS.index(row)) % 3 == 0


def pytest_collection_modifyitems(config, items):
    for case in (case for case in items if not is_its_turn(case)):
        case.add_marker(pytest.mark.exhaustive)
    wanted = {"slow": runs_slow_tests(config), "exhaustive": config.getoption("every_setup")}
    for mark in (mark for mark in wanted if not wanted[mark]):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker(mark)])
        items[:] = [x for x in items if not x.get_closest_marker(mark)]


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


@pytest.fixture(params=[pytest.param("batched", marks=pytest.mark.slow), "fused"])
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
    def name(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.engine}-{self.adjoint}-{dtype}-{self.device}" + "-as_gpu" * self.on_host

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


def in_fewer_steps(setup):
    """The engines in PyTorch take most of the time. Their results are held to the same bounds."""
    is_slow = setup.engine != "fused" and setup.device == "cpu"
    return replace(setup, rtol=1e-8) if is_slow else setup


def as_case(setup, quick_rows):
    marks = [needs_cuda] if setup.device == "cuda" else []
    if setup.on_host or (setup.engine, setup.adjoint, setup.dtype) not in quick_rows:
        marks.append(pytest.mark.slow)
    return pytest.param(setup, id=setup.name, marks=marks)


def pytest_generate_tests(metafunc):
    """`setup` runs a test on each row of the tables, on each device.

    `only(adjoint=[...])` and `never(adjoint=[...])` narrow the rows.
    """
    if "setup" not in metafunc.fixturenames:
        return
    test, every_setup = metafunc.definition, metafunc.config.getoption("every_setup")
    is_marked = test.get_closest_marker("every_setup") is not None
    rows = QUICK_ROWS + SLOW_ROWS
    if every_setup or is_marked:
        rows += OTHER_ROWS
    setups = [Setup(*row, device) for row, device in product(rows, ("cpu", "cuda"))]
    if sys.platform == "linux":
        setups += [Setup(*row, "cpu", on_host=True) for row in AS_GPU_ROWS]
    if test.get_closest_marker("forward_mode"):
        setups = [s for s in setups if (s.engine, s.adjoint) != ("fused", "backprop")]
    for name, wanted in (("only", True), ("never", False)):
        for mark in test.iter_markers(name):
            for key, values in mark.kwargs.items():
                setups = [s for s in setups if (getattr(s, key) in values) == wanted]
    assert setups, f"The marks of {test.name} leave no row."
    if not every_setup and not test.get_closest_marker("tight"):
        setups = map(in_fewer_steps, setups)
    quick_rows = rows if is_marked else QUICK_ROWS
    metafunc.parametrize("setup", [as_case(setup, quick_rows) for setup in setups])


@pytest.fixture
def solve(setup):
    return setup.solve


@pytest.fixture
def tensor(request):
    """Makes tensors for the test's `setup`, or else float64 tensors on its `device`."""
    if "setup" in request.fixturenames:
        return request.getfixturevalue("setup").tensor
    return Setup("batched", "gauss", torch.float64, request.getfixturevalue("device")).tensor
