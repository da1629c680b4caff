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
