"""Emitted code for a GPU: it compiles, it is right, and `auto` trusts it only after a check."""

import ctypes
import gc
import math
import re
import sys
from unittest import mock

import pytest
import torch
from support import benchmark_models, devices
from support.numerics import close, everything, grads, make_block, needs_cuda, same_gradients

import haltode
from haltode.solvers.fused.gpu import device as launcher
from haltode.solvers.fused.gpu import kernel, nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC and g++ on Linux")


NETS = ["predators", "residual", "flow", "controlled"]


def in_suites(quick, slow, exhaustive):
    marked = ((slow, pytest.mark.slow), (exhaustive, pytest.mark.exhaustive))
    return [*quick, *(pytest.param(x, marks=mark) for names, mark in marked for x in names)]


@pytest.mark.parametrize(
    "name", in_suites(["lorenz"], ["robertson", "predators"], ["ball", *NETS[1:]])
)
def test_nvrtc_compiles_each_benchmark_model(name):
    for source, shared_bytes in benchmark_models.for_a_gpu(name).values():
        assert (shared_bytes > 0) == (name in NETS)
        cubin, log = nvrtc.compile_text(source, "sm_90", "--ptxas-options=-v")
        assert b"haltode_pass" in cubin
        # With recursion the size of the stack would be unknown, and too small.
        assert not re.search("ptxas.*warning", log)
        # A frame that some index has forced out of the registers would be more than this.
        assert all(int(x) < 600 for x in re.findall(r"(\d+) bytes stack frame", log))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"dt": 0.1, "diffusion": lambda t, y: y}, marks=pytest.mark.slow),
        pytest.param({"method": "dop853", "t_eval": [0.5]}, marks=pytest.mark.exhaustive),
        pytest.param({"mass": torch.tensor([1.0, 1.0, 0.0])}, marks=pytest.mark.exhaustive),
    ],
    ids=["sde", "dop853", "dae"],
)
def test_nvrtc_compiles_each_kind_of_equation(options):
    def solve():
        y0 = torch.ones(2, 3)
        haltode.solve(lambda t, y: y.roll(1, 1) - 2 * y, y0, t1=1.0, engine="fused", **options)

    for source, _ in benchmark_models.cuda_sources(solve).values():
        assert b"haltode_pass" in nvrtc.compile_text(source, "sm_90")[0]


# Two for each kind of worker. Among them are events, a stiff solve, matrices and an interpolant.
SANITIZED = ["ball", "robertson", "predators", "controlled"]


@pytest.mark.slow
def test_benchmark_models_are_right_on_the_host_under_the_sanitizers():
    assert devices.run_under_sanitizers("benchmark_models", *SANITIZED).split() == SANITIZED


@pytest.mark.parametrize("name", in_suites(["lorenz"], ["residual", "flow"], []))
def test_the_other_benchmark_models_are_right_on_the_host(name):
    benchmark_models.check_on_the_host(name)


@pytest.mark.slow
def test_a_warp_stays_within_its_memory_and_the_language():
    assert devices.run_under_sanitizers("kernel_exercise", "as_gpu", "float") == "18 cases ran"


@needs_cuda
@pytest.mark.parametrize("name", benchmark_models.NAMES)
def test_each_benchmark_model_is_right_on_cuda(name):
    model = benchmark_models.make(name, 70, device="cuda")
    benchmark_models.check_gradient(model, *benchmark_models.slope_by_differences(model))


@pytest.fixture
def driver(monkeypatch):
    """The calls that are made of a driver, for a GPU of 100 processors that each hold 3 blocks."""
    from cuda.bindings import driver

    calls, cuda = {}, mock.MagicMock()
    results = {"cuModuleLoadData": [1], "cuModuleGetFunction": [2], "cuModuleUnload": []}
    results |= {"cuOccupancyMaxActiveBlocksPerMultiprocessor": [3]}
    results |= {"cuFuncSetAttribute": [], "cuLaunchKernel": []}
    for name, values in results.items():
        calls[name] = mock.create_autospec(getattr(driver, name), return_value=(0, *values))
        monkeypatch.setattr(driver, name, calls[name])
    cuda.get_device_properties().configure_mock(major=8, minor=6, multi_processor_count=100)
    cuda.current_stream().cuda_stream = 77
    monkeypatch.setattr(
        nvrtc, "torch", mock.Mock(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError)
    )
    return calls


def test_a_module_asks_the_driver_what_fits_and_is_unloaded_after_use(driver):
    module = nvrtc.CudaModule("", None, 32, 70_000)
    module.launch("pass", module.most_blocks, 32, ctypes.c_int64())
    _, blocks, _, _, threads, _, _, shared, stream, _, _ = driver["cuLaunchKernel"].call_args.args
    assert (blocks, threads, shared, int(stream)) == (300, 32, 70_000, 77)
    assert driver["cuFuncSetAttribute"].call_args.args[2] == 70_000
    assert not driver["cuModuleUnload"].called
    del module
    gc.collect()
    driver["cuModuleUnload"].assert_called_once_with(1)


def test_a_launch_without_memory_is_tried_once_more(driver):
    from cuda.bindings.driver import CUresult

    module, full = nvrtc.CudaModule("", None, 32, 0), (CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    driver["cuLaunchKernel"].side_effect = [full, (0,), full, full]
    module.launch("pass", 1, 32, ctypes.c_int64())
    with pytest.raises(torch.OutOfMemoryError):
        module.launch("pass", 1, 32, ctypes.c_int64())
    assert nvrtc.torch.cuda.empty_cache.call_count == 2


@pytest.fixture
def host(monkeypatch):
    most_operations = kernel._MOST_OPERATIONS
    devices.interpret_on_host(monkeypatch)
    monkeypatch.setattr(kernel, "_MOST_OPERATIONS", most_operations)
    return devices.HostModule


def decay(k, y0, **options):
    return haltode.solve(lambda t, y: -k * y, y0, t1=1.0, **options)


BOTH_PASSES = ["ForwardTile", "ContinuousAdjoint"]


def test_auto_checks_a_model_once_and_then_launches_once_each_way(host):
    k, y0 = torch.tensor(0.5, requires_grad=True), torch.linspace(1, 2, 30)
    decay(k, y0)
    assert host.launches == [*BOTH_PASSES, "ForwardTile"]
    host.launches.clear()
    sol = decay(k, y0)
    close(grads(sol.y, k)[0], -y0.sum() * math.exp(-0.5))
    assert (sol.stats.engine, host.launches) == ("fused", BOTH_PASSES)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("launch", "raised RuntimeError"), ("forward", "differs|otherwise"), ("backward", "differs")],
)
def test_a_kernel_that_fails_its_check_is_not_used(host, monkeypatch, fault, words):
    launch = host.launch

    def faulty(self, name, blocks, *rest):
        if fault == "launch":
            raise RuntimeError("CUDA reported CUDA_ERROR_INVALID_IMAGE.")
        launch(self, name, blocks - (fault == "backward" and self.kind != "ForwardTile"), *rest)

    monkeypatch.setattr(host, "launch", faulty)
    if fault == "forward":
        monkeypatch.setattr(launcher, "in_plain_memory", lambda y0: y0 * 1.01)
    k = torch.tensor(0.5, requires_grad=True)
    with pytest.warns(UserWarning, match=f"first-use check.*({words})") as caught:
        solutions = [decay(k, torch.ones(9)) for _ in range(2)]
    assert [sol.stats.engine for sol in solutions] == ["batched"] * 2
    assert len(caught) == 1


def test_a_full_gpu_does_not_count_against_a_kernel(host, monkeypatch):
    k = torch.tensor(0.5, requires_grad=True)
    with monkeypatch.context() as patch:
        patch.setattr(host, "launch", mock.Mock(side_effect=torch.OutOfMemoryError))
        with pytest.raises(torch.OutOfMemoryError):
            decay(k, torch.ones(9))
    assert decay(k, torch.ones(9)).stats.engine == "fused"


def test_a_sample_must_fit_in_shared_memory(host, monkeypatch):
    monkeypatch.setattr(nvrtc, "most_shared_bytes", lambda device: 48 * 1024)
    assert make_block(64, (4,))(torch.randn(3, 64)).stats.engine == "fused"
    block, x = make_block(600, (4,)), torch.randn(3, 600)
    assert block(x).stats.engine == "batched"
    block.engine = "fused"
    with pytest.raises(ValueError, match="bytes of shared memory"):
        block(x)


def test_a_long_solve_is_cut_into_launches_between_which_it_can_be_interrupted(host, monkeypatch):
    launch = host.launch

    def interrupted(self, *arguments):
        launch(self, *arguments)
        if len(host.launches) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(host, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        decay(
            0.5, torch.ones(2).double(), engine="fused", method="euler", dt=1e-12, max_steps=10**13
        )


@pytest.fixture
def heaps(host, monkeypatch):
    """The bytes of each heap that is allocated."""
    allocate, sizes = kernel.HeapPlanner._allocate, []

    def measured(self, size):
        sizes.append(len(heap := allocate(self, size)))
        return heap

    monkeypatch.setattr(kernel.HeapPlanner, "_allocate", measured)
    return sizes


def test_a_pass_goes_on_in_a_new_heap_when_one_runs_out_and_remembers_the_need(heaps):
    k, y0 = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), torch.ones(9).double()
    found = []
    for count in (range(6, 20), [2]):
        heaps.clear()
        sol = decay(k, y0, engine="fused", method="rk4", dt=2e-4, adjoint="quadrature")
        found += grads(sol.y, k)
        assert len(heaps) in count
    close(found[0], -9 * math.exp(-0.5))
    assert torch.equal(*found)


@pytest.mark.parametrize("batches", [(1, 300), (300, 1)])
def test_a_heap_fits_its_batch_whatever_batch_came_before(heaps, batches):
    k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    for batch in batches:
        heaps.clear()
        decay(k, torch.ones(batch).double(), method="euler", dt=1e-3, engine="fused")
    tape = batches[-1] * 1000 * (24 + 2 * 8)
    (size,) = heaps
    assert tape < size < 3 * tape + 2**17


def test_a_heap_shrinks_to_what_the_device_has_room_for(heaps, monkeypatch):
    k, y0 = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), torch.ones(40).double()
    options, empty = {"engine": "fused", "method": "rk4", "adjoint": "quadrature"}, torch.empty

    def within_a_megabyte(*shape, **named):
        if (tensor := empty(*shape, **named)).nbytes + sum(heaps) > 2**20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return tensor

    decay(k, y0[:1], dt=2e-4, **options)  # Forty rows of so many steps would not fit.
    monkeypatch.setattr(torch, "empty", within_a_megabyte)
    heaps.clear()
    close(decay(k, y0, dt=1e-2, **options).y, y0 * (-k).exp())
    heaps.clear()
    with pytest.raises(torch.OutOfMemoryError):
        decay(k, y0, dt=2e-4, **options)
    assert sum(heaps) > 0.85 * 2**20


@pytest.mark.parametrize("where", ["host", pytest.param("cuda", marks=needs_cuda)])
def test_results_repeat_bit_for_bit(request, where):
    block, x = make_block(4, engine="fused", adjoint="quadrature"), torch.randn(100, 4)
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
