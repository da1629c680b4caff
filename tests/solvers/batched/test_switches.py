"""A wide net's kinks are judged by their sum, and all else that the field does is followed."""

import math

import pytest
import torch
from support.numerics import grads, relative_error
from torch import nn
from torchdiffeq import odeint

import haltode


def flat_gradient(y, field):
    return torch.cat([g.flatten() for g in grads(y.square().mean(), *field.parameters())])


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.1, True), nn.Hardtanh()], ids=str)
def test_a_convolutional_block_takes_about_one_backward_step_for_each_forward_one(activation):
    layers = nn.Conv2d(4, 16, 3, padding=1), nn.GroupNorm(4, 16), activation, nn.Conv2d(16, 4, 1)
    field, x = haltode.as_field(nn.Sequential(*layers)), torch.randn(4, 4, 8, 8)
    span, fine = torch.tensor([0.0, 1.0]), {"method": "rk4", "options": {"step_size": 1 / 50}}
    exact = flat_gradient(odeint(field, x, span, **fine)[1], field)
    points = []
    layers[0].register_forward_hook(lambda _, __, out: points.append(len(out)))

    def error(rtol):
        sol = haltode.solve(field, x, t1=1.0, rtol=rtol, atol=rtol / 100, engine="batched")
        points.clear()
        gradient = flat_gradient(sol.y, field)
        # A step has five points for the adjoint, five for each panel and one for the count.
        assert sum(points) < 25 * sol.stats.steps.sum()
        return relative_error(gradient, exact)

    by_backprop = flat_gradient(odeint(field, x, span, rtol=1e-4, atol=1e-6)[1], field)
    assert error(1e-5) < error(1e-4) < relative_error(by_backprop, exact)


def gradient_in_the_knots(knots, force, rtol):
    """Of y(1), where y' = 1 + θ force(t) + mean relu(y − knots) / 10⁹ and θ = 0.

    Nothing but the backward pass feels the kinks, and y = t.
    """
    theta, shift = (torch.zeros((), dtype=torch.float64, requires_grad=True) for _ in range(2))

    def field(t, y):
        hinges = (y[:, None] + 1e9 * shift - knots).relu().mean(1)
        return 1 + theta * force(t) + hinges / 1e9

    sol = haltode.solve(field, torch.zeros(1).double(), t1=1.0, rtol=rtol, engine="batched")
    return grads(sol.y, theta, shift)


def test_the_error_falls_with_the_tolerance():
    knots = torch.rand(300, dtype=torch.float64)
    for rtol, bound in ((1e-4, 1e-2), (1e-8, 1e-4)):
        _, got = gradient_in_the_knots(knots, torch.zeros_like, rtol)
        assert relative_error(got, 1 - knots.mean()) < bound


@pytest.mark.parametrize("rate", [30, 50, 70])
def test_an_oscillation_is_followed_among_the_switches(rate):
    knots = 20 * torch.rand(6000, dtype=torch.float64) - 10
    got, _ = gradient_in_the_knots(knots, lambda t: (rate * t).cos(), 1e-4)
    assert abs(got - math.sin(rate) / rate) < 1e-4


def test_units_that_switch_together_are_one_jump():
    knots = torch.full((300,), 0.37, dtype=torch.float64)
    _, got = gradient_in_the_knots(knots, torch.zeros_like, 1e-6)
    assert relative_error(got, 1 - knots.mean()) < 1e-5


def among_switches(force):
    """∂z(1)/∂θ and ∂z(1)/∂z(0), where z' = force(t, clock, z, θ) beside 300 units that all switch.

    Both θ and z are zero, so that the forward steps do not feel the force.
    """
    knots = torch.linspace(0, 1, 302, dtype=torch.float64)[1:-1]
    theta = torch.zeros((), dtype=torch.float64, requires_grad=True)
    y0 = torch.zeros(1, 2, dtype=torch.float64, requires_grad=True)

    def field(t, y):
        clock, z = y.unbind(1)
        hinges = (clock[:, None] - knots).relu().mean(1)
        return torch.stack([torch.ones_like(z), force(t, clock, z, theta) + hinges / 1e9], 1)

    sol = haltode.solve(field, y0, t1=1.0, rtol=1e-4, engine="batched")
    of_theta, of_y0 = grads(sol.y[:, 1], theta, y0)
    return of_theta, of_y0[0, 1]


def cosine_in_a_buffer(x):
    buffer = x.new_zeros(len(x), 2)
    buffer[:, 1] = x
    return buffer.sum(1).cos_()


def chebyshev(x, degree):
    lower, value = 1, x
    for _ in range(degree - 1):
        lower, value = value, 2 * x * value - lower
    return value


# Each is a function of the time and of a clock in the state, with its integral from 0 to 1.
UNFELT = {
    "of the time": (lambda t, _: (60 * t).cos(), math.sin(60) / 60),
    "of the state": (lambda _, clock: (60 * clock).cos(), math.sin(60) / 60),
    "in place": (lambda t, _: cosine_in_a_buffer(60 * t), math.sin(60) / 60),
    "tanh": (lambda t, _: (80 * (t - 0.3)).tanh(), 0.4),
    "quotient": (lambda t, _: 1 + 1 / (1 + (20 * t - 10) ** 2), 1 + math.atan(10) / 10),
    "polynomial": (lambda t, _: 2 + chebyshev(2 * t - 1, 20), 2 + 1 / (1 - 20**2)),
}


@pytest.mark.parametrize("name", UNFELT)
def test_a_force_that_the_state_does_not_feel_is_not_taken_for_switches(name):
    shape, integral = UNFELT[name]
    got, _ = among_switches(lambda t, clock, z, theta: theta * shape(t, clock))
    assert abs(got - integral) < 5e-4 * max(abs(integral), 0.1)


def test_nor_is_a_jump_in_time():
    got, _ = among_switches(lambda t, clock, z, theta: theta * (1 + (t > 0.3)))
    assert relative_error(got, got.new_tensor(1.7)) < 2e-3


def test_nor_is_a_force_inside_the_units():
    knots = torch.linspace(0, 1, 300, dtype=torch.float64)

    def force(t, clock, z, theta):
        return ((clock + theta * (190 * t).cos())[:, None] - knots).relu().mean(1)

    exact = (math.sin(190) - (190 * knots).sin()).mean() / 190
    assert abs(among_switches(force)[0] - exact) < 1e-3


def test_nor_is_one_that_only_the_adjoint_feels():
    _, got = among_switches(lambda t, clock, z, theta: theta + z * (120 * t).cos())
    assert abs(got - math.exp(math.sin(120) / 120)) < 2e-3


TIMED = {
    "as a channel": lambda t, x: torch.cat([torch.ones_like(x[:, :1]) * t, x[:, 1:]], 1),
    "in a slow wave": lambda t, x: x + (3 * t).sin(),
}


@pytest.mark.parametrize("name", TIMED)
def test_a_block_that_reads_the_time_is_as_cheap(name):
    net = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 1), nn.Tanh())

    x, points = torch.randn(4, 4, 8, 8), []
    net.register_forward_hook(lambda _, __, out: points.append(len(out)))

    def points_in_a_step(field):
        sol = haltode.solve(field, x, t1=1.0, rtol=1e-4, engine="batched")
        points.clear()
        flat_gradient(sol.y, net)
        return sum(points) / sol.stats.steps.sum()

    timed = points_in_a_step(lambda t, x: net(TIMED[name](t.view(-1, 1, 1, 1), x)))
    assert timed < 25
    assert timed < 1.1 * points_in_a_step(lambda t, x: net(x))
