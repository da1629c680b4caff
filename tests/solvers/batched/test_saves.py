"""The gradient of many saved states: its cost goes with the steps, and its error is controlled."""

import pytest
import torch
from support.numerics import grads, relative_error

import haltode
from haltode import Adjoint

TURN = torch.tensor([[0.0, 1.0], [-1.0, 0.0]], dtype=torch.float64)


def numbers(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def times(end, count=200):
    return torch.linspace(0, end, count, dtype=torch.float64)


def solve(field, y0, t_eval, **options):
    return haltode.solve(
        field, y0, t1=float(t_eval[-1]), t_eval=t_eval, engine="batched", **options
    )


def assert_same_gradients(ys, exact, inputs, accuracy):
    """For a loss that is smooth in time, and for one that is not."""
    for weights in (torch.ones_like(ys), torch.randn_like(ys)):
        pairs = (grads((x * weights).sum(), *inputs) for x in (ys, exact))
        for got, want in zip(*pairs, strict=True):
            assert relative_error(got, want) < accuracy


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "dt": 0.2}], ids=["tsit5", "rk4"])
def test_ten_times_the_saved_times_take_no_more_evaluations(options):
    rate, y0 = numbers(1.5, True), torch.randn(8, 2, dtype=torch.float64)
    points = []

    def field(t, y):
        points.append(len(y))
        return rate * y.tanh() @ TURN

    def evaluations(count):
        ys = solve(field, y0, times(2.0, count), **options).ys
        points.clear()
        grads(ys.square().sum(), rate)
        return sum(points)

    assert evaluations(2000) < 1.2 * evaluations(200)


@pytest.mark.parametrize("end", [2.0, -2.0])
@pytest.mark.parametrize(
    "adjoint", ["gauss", "quadrature", Adjoint(checkpoint_every=2)], ids=["gauss", "quad", "kept"]
)
def test_the_gradient_of_a_spiral(adjoint, end):
    rates, decay, t = numbers([1.0, 2.5], True), numbers(0.3, True), times(end)
    y0 = numbers([[1.0, 0.0], [0.5, -2.0]], True)
    field = lambda t, y, rate: rate[:, None] * y @ TURN - decay * y  # noqa: E731
    sol = solve(field, y0, t, args=rates, adjoint=adjoint)
    flows = torch.matrix_exp((rates[:, None] * t)[..., None, None] * TURN)
    exact = torch.einsum("bi,btij->btj", y0, flows) * (-decay * t).exp()[:, None]
    assert_same_gradients(sol.ys, exact, (y0, rates, decay), 2e-4)


def test_the_last_step_ends_at_an_event():
    k, y0, t = numbers(0.7, True), numbers([2.0, 3.0], True), times(2.0)
    sol = solve(lambda t, y: -k * y, y0, t, event=lambda t, y: y - 1)
    assert_same_gradients(sol.ys, (y0[:, None] * (-k * t).exp()).clamp(min=1), (y0, k), 2e-4)


# Each with its integral from 0.
FORCES = {
    "fast": (lambda t: (50 * t).cos(), lambda t: (50 * t).sin() / 50),
    "a ripple": (lambda t: 1 + (20 * t).sin() / 50, lambda t: t + (1 - (20 * t).cos()) / 1000),
    "a jump": (lambda t: (t > 0.37).double(), lambda t: (t - 0.37).relu()),
}


@pytest.mark.parametrize("name", FORCES)
def test_a_sensitivity_that_the_state_does_not_show(name):
    theta, t, (force, integral) = numbers(0.0, True), times(1.0), FORCES[name]
    sol = solve(lambda t, y: theta * force(t), numbers([0.0]), t)
    assert sol.stats.steps < 10
    # A single saved state would not be interpolated, so take them in runs of twenty.
    got = [grads(run, theta)[0] for run in sol.ys.view(-1, 20)]
    assert relative_error(torch.stack(got), integral(t).view(-1, 20).sum(1)) < 5e-4
    together = grads(sol.ys * (signs := torch.randn_like(t)), theta)[0]
    assert abs(together - signs @ integral(t)) < 1e-3 * integral(t).norm()


def test_an_adjoint_that_turns_while_the_state_rests():
    y0, t = numbers([[0.0, 0.0]], True), times(1.0)
    sol = solve(lambda t, y: 10 * y @ TURN, y0, t)
    exact = (y0 @ torch.matrix_exp(10 * t[:, None, None] * TURN)).transpose(0, 1)
    assert_same_gradients(sol.ys, exact, (y0,), 1e-3)


def test_a_slope_that_is_undefined_at_the_start():
    # A body that falls from rest, with a drag of v √(v²).
    drag, t = numbers(0.5, True), times(1.0)
    sol = solve(lambda t, v: 1 - drag * v * v.square().sqrt(), numbers([0.0]), t)
    exact = (drag.sqrt() * t).tanh() / drag.sqrt()
    assert_same_gradients(sol.ys, exact[None], (drag,), 1e-3)


def test_saved_times_that_coincide():
    k, t = numbers(0.7, True), numbers([0.3] * 50 + [1.0])
    sol = solve(lambda t, y: -k * y, numbers([1.0]), t)
    assert_same_gradients(sol.ys, (-k * t).exp()[None], (k,), 2e-4)
