"""`compile=True` on a CPU. A build takes a second or two, so each test asks much of one."""

import math
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
import torch.nn.functional as F
from support.devices import forget_models
from support.kernel import in_kernel
from support.numerics import close, grads, same_gradients
from torch.autograd import forward_ad

import haltode
from haltode.solvers.fused import building


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("HALTODE_CACHE", str(tmp_path))
    forget_models()
    return tmp_path / "kernels"


def test_emitted_code_computes_what_torch_does(kernels):
    """Long and short runs, runs that overlap or go backwards, sums, matrices and tables."""
    weight, table = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 12), (3, 5))
    )

    def function(x, z):
        hidden = F.layer_norm(F.gelu(F.linear(x, weight)), (7,)) * z[:, :1]
        shifted = (x.roll(1, 1) * x).tanh() - x.flip(1).sin() * x.softmax(1)
        picked = table[(z[:, 0] > 0).long() + (z[:, 1] > 0).long()] * z.square().sum(
            1, keepdim=True
        )
        outer = (z[:, :, None] * shifted[:, None, :6]).flatten(1).cumsum(1)
        return torch.cat(
            [hidden, shifted.diff(dim=1), picked, outer, torch.where(z > 0, z.exp(), z / 3)], 1
        )

    x, z = (torch.randn(37, n, dtype=torch.float64, requires_grad=True) for n in (12, 3))
    same_gradients(
        in_kernel(function, x, z, compile=True)[0], function(x, z), x, z, weight, table, rtol=1e-9
    )
    assert len([*kernels.glob("*.so")]) == 2  # one for each pass


def test_a_stiff_solve_with_a_dose_and_a_reset_in_both_modes_is_built_once(kernels):
    def run(k, level):
        return haltode.solve(
            lambda t, y: -k * y,
            torch.zeros(2, 1),
            t1=3.0,
            event=[
                haltode.Impulse([0.0], doses),
                haltode.Event(lambda t, y: y - level, reset=lambda t, y: -y),
            ],
            method="radau5",
            adjoint="quadrature",
            rtol=1e-6,
            compile=True,
        ).resets.t[:, 0]

    doses = torch.tensor([[2.0], [3.0]])
    for value, level in ((0.7, 1.1), (0.9, 1.3)):
        k = torch.tensor(value, requires_grad=True)
        with forward_ad.dual_level():
            stop, tangent = forward_ad.unpack_dual(
                run(forward_ad.make_dual(k, torch.ones(())), level)
            )
        close(stop, (doses[:, 0] / level).log() / k)
        close(tangent, -stop / k)
        close(grads(stop, k)[0], tangent.sum())
    assert len([*kernels.glob("*.so")]) == 2  # one for each pass


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CXX", "no-such-compiler", "no C.. compiler.*CXX"),
        ("HALTODE_CACHE", "/dev/null", "Set HALTODE_CACHE"),
    ],
)
def test_without_a_build_the_model_is_interpreted(kernels, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with pytest.warns(UserWarning, match=f"not compiled.*{words}") as caught:
        solutions = [
            haltode.solve(lambda t, y: -y, torch.ones(1), t1=1.0, compile=True) for _ in range(2)
        ]
    assert (len(caught), solutions[1].stats.engine) == (1, "fused")
    close(solutions[1].y, math.exp(-1))


def slow_build(log):
    def build(target):
        with log.open("a") as file:
            file.write("built\n")
        target.write_text("half")
        time.sleep(0.3)
        target.write_text("whole")

    return building.cached(["text"], ".so", build).read_text()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_processes_share_one_build_and_never_see_half_of_it(kernels, tmp_path):
    def crash(target):
        target.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        building.cached(["text"], ".so", crash)
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        assert [*pool.map(slow_build, [tmp_path / "log"] * 4)] == ["whole"] * 4
    assert (tmp_path / "log").read_text() == "built\n"
