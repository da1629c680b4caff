"""Sampled inputs, against NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicHermiteSpline, interp1d
from support.numerics import close, same_gradients

import haltode
from haltode import Interpolant

KNOTS = [np.array([0.0, 0.3, 1.0, 1.2, 2.0]), np.array([-1.0, 0.5, 0.9]), np.array([0.2, 0.4])]


def reference(kind, knots, values, t):
    t = np.clip(t, knots[0], knots[-1])
    if kind == "cubic":
        return CubicHermiteSpline(knots, values, np.gradient(values, knots, axis=0))(t)
    return interp1d(knots, values, {"hold": "previous"}.get(kind, kind), axis=0)(t)


@pytest.mark.parametrize("kind", ["linear", "cubic", "hold"])
def test_ragged_and_shared_signals_match_scipy(device, kind):
    values = [np.random.default_rng(0).normal(size=(len(k), 2)) for k in KNOTS]

    def padded(arrays):
        rows = [np.concatenate([a, a[-1:].repeat(5 - len(a), 0)]) for a in arrays]
        return torch.tensor(np.stack(rows), device=device)

    each = Interpolant(padded(KNOTS), padded(values), kind)
    shared = Interpolant(padded(KNOTS)[0], padded(values)[0], kind)
    times = np.concatenate([np.linspace(-1.5, 2.5, 23), *KNOTS])
    got = torch.stack(
        [each(torch.full((3,), t, dtype=torch.float64, device=device)) for t in times], 1
    )
    want = np.stack([reference(kind, *pair, times) for pair in zip(KNOTS, values, strict=True)])
    close(got, want, rtol=1e-12, atol=1e-12)
    close(shared(torch.tensor(times, device=device)), want[0], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_a_solve_is_differentiable_in_the_knots_and_the_values(engine, device, kind):
    def run(times, values):
        u = Interpolant(times, values.sin(), kind)
        options = {"args": u, "jump_t": times, "rtol": 1e-9, "atol": 1e-10, "engine": engine}
        return haltode.solve(lambda t, y, u: u(t) - y, times[:, 0] ** 0, t1=1.5, **options).y

    times = torch.tensor([[0.1, 0.5, 1.2], [-0.2, 0.9, 2.0]], dtype=torch.float64, device=device)
    inputs = times.requires_grad_(), torch.randn_like(times).requires_grad_()
    assert torch.autograd.gradcheck(run, inputs, rtol=1e-4, fast_mode=True)


@pytest.mark.parametrize(
    ("times", "values", "message"),
    [
        ([0.0, 1.0], torch.ones(3, 2), r"times.expand\(B, N\)"),
        ([0.0], torch.ones(1), "at least two"),
        ([0.0, 2.0, 1.0], torch.ones(3), "increasing"),
        ([0.0, 0.0, 1.0], torch.ones(3), "Only the last may repeat"),
        ([0.0, 1.0], torch.tensor([1.0, torch.nan]), "`values` must be finite"),
        ([0.0, 1.0], [1.0, 2.0], "`values` must be a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_samples_are_named(times, values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Interpolant(times, values)


def test_closing_over_a_signal_for_each_sample_points_to_args():
    u = Interpolant(torch.tensor([0.0, 9.0]).expand(2, 2), torch.ones(2, 2))
    with pytest.raises(ValueError, match="in `args`"):
        haltode.solve(lambda t, y: u(t) - y, torch.zeros(2), t1=torch.tensor([1.0, 9.0]))


@pytest.mark.parametrize("kind", ["linear", "cubic", "hold"])
def test_the_derivative_matches_scipy_and_is_zero_outside(kind):
    knots, values = KNOTS[0], np.random.default_rng(0).normal(size=(5, 2))
    times = np.concatenate([np.linspace(-0.5, 2.5, 23), knots])
    piece = np.searchsorted(knots, times, "right").clip(1, 4) - 1
    want = (np.diff(values, axis=0) / np.diff(knots)[:, None])[piece] * (kind != "hold")
    if kind == "cubic":
        want = CubicHermiteSpline(knots, values, np.gradient(values, knots, axis=0))(times, 1)
    want[(times < 0) | (times > 2)] = 0
    signal = Interpolant(torch.tensor(knots), torch.tensor(values), kind)
    close(signal.derivative(torch.tensor(times)), want, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
@pytest.mark.tight
def test_a_controlled_equation_follows_its_path(setup, tensor, kind):
    """dz = z dX, so z = exp(X(t) − X(0)), however X goes between its knots."""
    knots = tensor([[0.0, 0.3, 1.0, 1.2], [0.25, 0.5, 0.9, 0.9]], True)
    values = tensor([[0.0, 1.0, -0.5, 0.5], [1.0, 0.0, 2.0, 2.0]], True)
    path = Interpolant(knots, values, kind)
    sol = setup.solve(
        lambda t, z, x: z * x.derivative(t), tensor([1.0, 1.0]), t1=1.1, args=path, jump_t=knots
    )
    assert sol.stats.engine == setup.engine
    same_gradients(sol.y, (path(tensor([1.1, 1.1])) - values[:, 0]).exp(), values)
