"""The implicit method, against closed forms and SciPy."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.numerics import BLOCKS, TIGHT, check_reference_block, close, grads, same_gradients

import haltode
from haltode import Adjoint, Event, SolveError, Status

ON_FUSED = [("fused", "gauss"), ("fused", "quadrature")]


def on_batched(name, checkpoint_every=None):
    case = f"batched-{'checkpointed' if checkpoint_every else name}"
    adjoint = Adjoint(name, checkpoint_every=checkpoint_every)
    return pytest.param("batched", adjoint, id=case, marks=pytest.mark.slow)


@pytest.fixture
def radau(engine, device):
    return partial(haltode.solve, method="radau5", engine=engine)


def chasing(rate, omega):
    """From y = 1 this is cos ωt, whatever the rate."""
    return lambda t, y: -rate * (y - (omega * t).cos()) - omega * (omega * t).sin()


@pytest.mark.parametrize(
    ("engine", "adjoint"),
    [*ON_FUSED, on_batched("gauss"), on_batched("quadrature"), on_batched("gauss", 50)],
)
def test_a_stiff_problem_has_its_values_events_and_gradients(radau, tensor, adjoint):
    omega, level, times = tensor(1.0, True), tensor([0.0, 0.8], True), tensor([0.3, 0.9], True)
    field, y0, t1 = chasing(1e6, omega), tensor([1.0, 3.0], True), tensor(1.0, True)
    sol = radau(
        lambda t, y, c: field(t, y),
        y0,
        t1=t1,
        t_eval=times,
        event=lambda t, y, c: y - c,
        args=level,
        adjoint=adjoint,
        rtol=1e-9,
        atol=1e-10,
    )
    assert sol.status.tolist() == [Status.REACHED_END, Status.EVENT]
    assert sol.stats.steps[0] < 200
    got = torch.cat([sol.y[:1], sol.t[1:], sol.ys[0]])
    exact = torch.cat([(omega * t1).cos()[None], level[1:].acos() / omega, (omega * times).cos()])
    same_gradients(got, exact, omega, level, y0, t1, times)


def test_a_gradient_that_is_zero_by_cancellation(radau, tensor):
    rate = tensor(1e6, True)
    sol = radau(chasing(rate, 1.0), tensor([1.0]), t1=1.0, **TIGHT)
    close(sol.y, math.cos(1))
    close(grads(sol.y, rate)[0], 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_default_tolerances_take_few_steps(radau, device, dtype):
    omega = torch.tensor(1.0, dtype=dtype, device=device, requires_grad=True)
    sol = radau(chasing(1e6, omega), omega.new_ones(1), t1=1.0)
    assert sol.stats.steps < 15
    same_gradients(sol.y, omega.cos()[None], omega, rtol=1e-3)


@pytest.mark.parametrize("engine", ["batched", "fused", "torchdiffeq"])
@pytest.mark.parametrize("method", ["bosh3", "dopri5", "tsit5", "rk4", "euler"])
def test_an_explicit_method_says_that_it_looks_stiff(device, tensor, engine, method):
    options = {"method": method, "engine": engine, "dt": 0.01, "max_steps": 200}
    with pytest.raises(SolveError, match=r"Rows \[0\] look stiff: try method='radau5'"):
        haltode.solve(chasing(1e6, 1.0), tensor([1.0]), t1=1.0, **options)


def test_a_long_oscillation_does_not_look_stiff(engine, tensor):
    turn, options = tensor([[0.0, 1.0], [-1.0, 0.0]]), {"rtol": 1e-3, "engine": engine}
    with pytest.raises(SolveError, match="used all 50 steps") as caught:
        haltode.solve(lambda t, y: y @ turn, tensor([[1.0, 0.0]]), t1=1e4, max_steps=50, **options)
    assert "stiff" not in str(caught.value)


def robertson(y1, y2, y3, k1, k2, k3):
    return [-k1 * y1 + k3 * y2 * y3, k1 * y1 - k3 * y2 * y3 - k2 * y2**2, k2 * y2**2]


@pytest.mark.parametrize(("engine", "adjoint"), [*ON_FUSED, on_batched("gauss")])
def test_robertsons_reactions_agree_with_scipy(radau, tensor, adjoint):
    rates = np.array([[0.04, 3e7, 1e4], [0.1, 1e7, 3e4]])

    def half_life(k):
        def half(t, y):
            return y[0] - 0.5

        half.terminal = True
        options = {"method": "LSODA", "events": half, "rtol": 1e-12, "atol": 1e-16}
        return solve_ivp(lambda t, y: robertson(*y, *k), (0, 1e6), [1, 0, 0], **options).t[-1]

    k = tensor(rates, True)
    sol = radau(
        lambda t, y, k: torch.stack(robertson(*y.T, *k.T), 1),
        tensor([[1.0, 0.0, 0.0]] * 2),
        t1=math.inf,
        event=lambda t, y, k: y[:, 0] - 0.5,
        args=k,
        adjoint=adjoint,
        rtol=1e-8,
        atol=1e-12,
    )
    close(sol.t, [half_life(row) for row in rates])
    nudges = 1e-4 * np.eye(3)
    slopes = [[half_life(r * (1 + d)) - half_life(r * (1 - d)) for d in nudges] for r in rates]
    close(grads(sol.t, k)[0] * k, np.array(slopes) / 2e-4, rtol=1e-5)


def test_resets_and_jumps_work_with_it(radau, tensor):
    k, dose, s = tensor(0.5, True), tensor(2.0, True), tensor([1.5], True)

    def field(t, y):
        return torch.stack([-k * y[:, 0] * (t < s), 1e5 * (y[:, 0] - y[:, 1])], 1)

    event = Event(lambda t, y: t - 1, reset=lambda t, y: y + dose * tensor([1, 0]))
    options = {"event": event, "jump_t": s, "rtol": 1e-8, "atol": 1e-10}
    sol = radau(field, tensor([[1.0, 1.0]]), t1=2.0, **options)
    same_gradients(sol.y[:, 1], ((-k).exp() + dose) * (-k * (s - 1)).exp(), k, dose, s)


@pytest.mark.parametrize("start", [2.0, math.nan])
def test_a_failed_row_spoils_no_other(radau, tensor, start):
    y0 = tensor([0.1, start], True)
    sol = radau(lambda t, y: y**2, y0, t1=1.0, rtol=1e-5, throw=False)
    assert sol.status[1] > Status.EVENT
    close(sol.y[0], 1 / 9, rtol=1e-5)
    close(grads(sol.y, y0)[0], [100 / 81, 0], rtol=1e-5)


@pytest.mark.parametrize("name", BLOCKS)
def test_reference_blocks_agree_with_scipy(engine, device, name):
    options = {"engine": engine, "method": "radau5", "rtol": 1e-9, "atol": 1e-10}
    check_reference_block(name, torch.float64, device, 1e-6, **options)
