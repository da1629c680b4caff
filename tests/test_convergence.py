"""Each method's measured order, in the solution, the stop time and their gradients."""

import math

import pytest
import torch
from support import close, float64_only, grads

import haltode

# The order, and the two steps between which it is measured.
METHODS = {
    "euler": (1, 0.04, 0.01),
    "heun": (2, 0.04, 0.01),
    "bosh3": (3, 0.04, 0.01),
    "rk4": (4, 0.04, 0.01),
    "dopri5": (5, 0.06, 0.015),
    "tsit5": (5, 0.06, 0.015),
}


def errors(method, dt, device, **options):
    """y′ = k(1 + y²) from 0 is tan kt, and reaches 2 at T = arctan(2)/k.

    The rows cross at different parts of a step. Huge tolerances hold an adaptive method to `dt`.
    """
    k = torch.linspace(0.8, 1.2, 200, dtype=torch.float64, device=device, requires_grad=True)
    sol = haltode.solve(
        lambda t, y, k: k * (1 + y**2),
        torch.zeros_like(k),
        t1=3.0,
        t_eval=[0.84],
        event=lambda t, y, k: y - 2,
        args=k,
        **{"method": method, "dt": dt, "dt_max": dt, "rtol": 1.0, "atol": 1.0} | options,
    )
    pairs = [(sol.ys[:, 0], (0.84 * k).tan()), (sol.t, math.atan(2) / k)]
    pairs += [(grads(got, k)[0], grads(want, k)[0]) for got, want in pairs]
    return [(got - want).norm().item() for got, want in pairs]


def orders(method, coarse, fine, device, **options):
    pairs = zip(*(errors(method, dt, device, **options) for dt in (coarse, fine)), strict=True)
    return [math.log(a / b, coarse / fine) for a, b in pairs]


@float64_only
@pytest.mark.parametrize("method", METHODS)
def test_an_explicit_method_has_its_order(setup, method):
    order, *steps = METHODS[method]
    measured = orders(method, *steps, setup.device, **setup.loose)
    print(method, setup.engine, setup.adjoint, *(f"{x:.2f}" for x in measured))
    assert all(order - 0.3 < x < order + 1.3 for x in measured), measured


@pytest.mark.parametrize("adjoint", ["gauss", "quadrature"])
def test_the_stiff_method_has_its_order(device, adjoint):
    measured = orders("radau5", 0.06, 0.015, device, adjoint=adjoint, rtol=1e-16, atol=1e-2)
    print("radau5", adjoint, *(f"{x:.2f}" for x in measured))
    assert all(3.7 < x < 5.3 for x in measured), measured


@pytest.mark.parametrize("method", ["bosh3", "dopri5"])
def test_an_adaptive_method_meets_its_tolerance(setup, tensor, method):
    k, y0 = tensor(0.7, True), tensor([1.5, 4.0])
    options = setup.loose | {"method": method, "rtol": 1e-6, "atol": 1e-8}
    sol = haltode.solve(lambda t, y: -k * y, y0, t1=9.0, event=lambda t, y: y - 1, **options)
    close(sol.t, y0.log() / k, rtol=2e-5)
    close(grads(sol.t, k)[0], -y0.log().sum() / k**2, rtol=5e-5)
