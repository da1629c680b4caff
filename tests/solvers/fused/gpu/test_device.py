"""Emitted code for a GPU: it compiles, it is right, and `auto` trusts it only after a check."""

import math
import re
import sys
from unittest import mock

import pytest
import torch
from support import benchmark_models, devices
from support.numerics import close, everything, grads, make_block, needs_cuda, same_gradients
from torch import nn

import haltode
from haltode.solvers.fused.gpu import device as launcher
from haltode.solvers.fused.gpu import nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC and g++ on Linux")


@pytest.mark.emitted
@pytest.mark.parametrize("name", benchmark_models.NAMES)
def test_nvrtc_compiles_each_benchmark_model(name):
    text, worker = benchmark_models.for_a_gpu(name)
    assert bool(worker.helpers) == (name in ("residual", "flow", "controlled"))
    # The optimiser is most of the time, so only one model for each kind of worker has it.
    as_shipped = name in ("ball", "residual")
    architecture = "sm_90" if as_shipped else "sm_80"
    options = nvrtc.options_for(worker.helpers) if as_shipped else ["--Ofast-compile=max"]
    # All the kernels go in one build, which parses the text once.
    first, *others = nvrtc.KERNELS
    text += "".join(f"HALTODE_KERNEL({kernel}, {kernel.title()}Launch)\n" for kernel in others)
    cubin, log = nvrtc.compile_kernel(text, first, architecture, *options, "--ptxas-options=-v")
    assert all(f"haltode_{kernel}".encode() in cubin for kernel in nvrtc.KERNELS)
    # With recursion the size of the stack would be unknown, and too small.
    assert not re.search("ptxas.*warning", log)
    assert all(int(x) < 16_000 for x in re.findall(r"(\d+) bytes cumulative stack", log))


# Two for each kind of worker. Among them are events, a stiff solve, matrices and an interpolant.
SANITIZED = ["ball", "robertson", "residual", "controlled"]
OTHERS = [name for name in benchmark_models.NAMES if name not in SANITIZED]


@pytest.mark.parametrize(
    "names", [SANITIZED, pytest.param(OTHERS, marks=pytest.mark.slow)], ids="-".join
)
def test_benchmark_models_are_right_on_the_host_under_the_sanitizers(names):
    assert devices.run_under_sanitizers("benchmark_models", *names).split() == names


@pytest.mark.emitted
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_benchmark_models_are_right_on_the_host(name):
    benchmark_models.check_on_the_host(name)


def test_a_block_of_threads_stays_within_its_memory_and_the_language():
    assert devices.run_under_sanitizers("kernel_exercise", "as_gpu", "float") == "12 cases ran"


@needs_cuda
@pytest.mark.emitted
@pytest.mark.parametrize("name", benchmark_models.NAMES)
def test_each_benchmark_model_is_right_on_cuda(name):
    model = benchmark_models.make(name, 70, device="cuda")
    benchmark_models.check_gradient(model, *benchmark_models.slope_by_differences(model))


@pytest.mark.parametrize(
    ("helpers", "workers", "grid"), [(0, 250, (84, 3)), (0, 65_536, (1024, 64)), (128, 7, (7, 160))]
)
def test_the_driver_is_asked_for_a_grid_of_these_workers(monkeypatch, helpers, workers, grid):
    from cuda.bindings import driver

    calls, cuda = {}, mock.MagicMock()
    results = {"cuModuleLoadData": [1], "cuModuleGetFunction": [2], "cuCtxGetDevice": [0]}
    results |= {"cuDeviceGetAttribute": [101_376], "cuFuncSetAttribute": [], "cuLaunchKernel": []}
    for name, values in results.items():
        calls[name] = mock.create_autospec(getattr(driver, name), return_value=(0, *values))
        monkeypatch.setattr(driver, name, calls[name])
    cuda.get_device_properties().configure_mock(major=8, minor=6, multi_processor_count=100)
    cuda.current_stream().cuda_stream = 77
    monkeypatch.setattr(nvrtc, "torch", mock.Mock(cuda=cuda))

    text = "#define HALTODE_KERNEL(name, Fields) __global__ void name() {}\n"
    module = nvrtc.CudaModule(text, None, helpers)
    module.launch("forward", workers, module.most_shared_bytes, b"fields")
    _, blocks, _, _, threads, _, _, shared, stream, _, _ = calls["cuLaunchKernel"].call_args.args
    assert ((blocks, threads), int(stream)) == (grid, 77)
    assert shared == calls["cuFuncSetAttribute"].call_args.args[2] == (100_352 if helpers else 0)


@pytest.fixture
def host(monkeypatch):
    devices.on_host(monkeypatch)
    return devices.HostModule


def decay(k, y0, **options):
    return haltode.solve(lambda t, y: -k * y, y0, t1=1.0, **options)


def test_auto_checks_a_model_once_and_then_launches_once_each_way(host):
    k, y0 = torch.tensor(0.5, requires_grad=True), torch.linspace(1, 2, 30)
    decay(k, y0)
    assert host.launches == ["load", "prepare", "forward", "backward", "prepare", "forward"]
    host.launches.clear()
    sol = decay(k, y0)
    close(grads(sol.y, k)[0], -y0.sum() * math.exp(-0.5))
    assert (sol.stats.engine, host.launches) == ("fused", ["prepare", "forward", "backward"])


@pytest.mark.parametrize(
    ("kernel", "words"),
    [("load", "raised RuntimeError"), ("forward", "differs|otherwise"), ("backward", "differs")],
)
def test_a_kernel_that_fails_its_check_is_not_used(host, monkeypatch, kernel, words):
    launch = host.launch

    def faulty(self, name, workers, *rest):
        if name == kernel == "load":
            raise RuntimeError("CUDA reported CUDA_ERROR_INVALID_IMAGE.")
        launch(self, name, workers - (name == kernel == "backward"), *rest)

    monkeypatch.setattr(host, "launch", faulty)
    if kernel == "forward":
        monkeypatch.setattr(launcher, "in_plain_memory", lambda y0: y0 * 1.01)
    k = torch.tensor(0.5, requires_grad=True)
    with pytest.warns(UserWarning, match=f"first-use check.*({words})") as caught:
        solutions = [decay(k, torch.ones(9)) for _ in range(2)]
    assert [sol.stats.engine for sol in solutions] == ["batched"] * 2
    assert len(caught) == 1


@pytest.mark.parametrize(("size", "engine"), [(64, "fused"), (1000, "batched")])
def test_auto_takes_a_model_whose_sample_fits_in_shared_memory(host, size, engine):
    block, x = make_block(size, (4,), adjoint="quadrature"), torch.randn(3, size)
    assert block(x).stats.engine == engine
    block.engine = "fused"
    assert block(x).stats.engine == "fused"


def test_a_heap_that_runs_out_grows_and_is_remembered(host):
    k, y0 = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), torch.ones(9).double()
    for attempts in (range(3, 9), [1]):
        host.launches.clear()
        sol = decay(k, y0, engine="fused", method="rk4", dt=2e-4, adjoint="quadrature")
        same_gradients(sol.y, y0 * (-k).exp(), k)
        assert host.launches.count("forward") in attempts
        assert host.launches.count("backward") in attempts


@pytest.fixture
def forward_heaps(host, monkeypatch):
    """For each forward launch, the bytes that its heap has and the bytes that it takes."""
    launch, sizes = launcher.DeviceKernel.launch, []

    def measured(self, name, heap, *rest):
        launch(self, name, heap, *rest)
        if name == "forward":
            sizes.append((heap.nbytes, int(heap[0])))

    monkeypatch.setattr(launcher.DeviceKernel, "launch", measured)
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batches", [(1, 100), (100, 1)])
def test_a_heap_fits_its_batch_whatever_batch_came_before(forward_heaps, dtype, batches):
    # The kernel's copy of the weights is far larger than a row's tape.
    net = nn.Sequential(nn.Linear(2, 200), nn.Linear(200, 200), nn.Linear(200, 2)).to(dtype)
    for batch in batches:
        forward_heaps.clear()
        y0 = torch.ones(batch, 2, dtype=dtype)
        haltode.solve(lambda t, y: net(y), y0, t1=1.0, method="euler", dt=0.5, engine="fused")
    ((size, used),) = forward_heaps
    assert used < size < 2 * used


def test_a_heap_shrinks_to_what_the_device_has_room_for(forward_heaps, monkeypatch):
    k, y0 = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), torch.ones(40).double()
    options, empty = {"engine": "fused", "method": "rk4", "adjoint": "quadrature"}, torch.empty

    def within_a_megabyte(*shape, **named):
        if (tensor := empty(*shape, **named)).nbytes > 2**20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return tensor

    decay(k, y0[:1], dt=2e-4, **options)  # Forty rows of so many steps would not fit.
    monkeypatch.setattr(torch, "empty", within_a_megabyte)
    same_gradients(decay(k, y0, dt=1e-2, **options).y, y0 * (-k).exp(), k)
    forward_heaps.clear()
    with pytest.raises(torch.OutOfMemoryError):
        decay(k, y0, dt=2e-4, **options)
    assert forward_heaps[-1][0] > 0.9 * 2**20


@pytest.mark.parametrize("where", ["host", pytest.param("cuda", marks=needs_cuda)])
def test_results_repeat_bit_for_bit(request, where):
    block, x = make_block(3, engine="fused", adjoint="quadrature"), torch.randn(300, 3)
    want = everything(block, x)
    if where == "host":
        request.getfixturevalue("host")
    else:
        block, x = block.cuda(), x.cuda()
    for first, second, on_cpu in zip(everything(block, x), everything(block, x), want, strict=True):
        assert torch.equal(first, second)
        assert (first.cpu() - on_cpu).norm() < 1e-3 * on_cpu.norm()


@needs_cuda
def test_it_runs_on_the_current_cuda_stream():
    k, stream = torch.tensor(0.5, device="cuda", requires_grad=True), torch.cuda.Stream()
    decay(k, torch.ones(9, device="cuda"), engine="fused")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        busy = torch.ones(8192, 8192, device="cuda")
        y0 = (busy @ busy @ busy)[0, :9] / 8192**2
        same_gradients(decay(k, y0, engine="fused").y, y0 * (-k).exp(), k, rtol=1e-3)
