"""No accepted step is far off, over dense sweeps of a rate in equations with closed forms."""

import numpy as np
import pytest
import torch
from scipy.special import wrightomega

import haltode
from haltode.core.tableaus import TABLEAUS

# Each has dy/dt = rate · f(y), its y(0), and y as a function of s = rate · t.
FAMILIES = {
    "square": (lambda y: -y * y, 1.0, lambda s: 1 / (1 + s)),
    "cube": (lambda y: -(y**3), 1.0, lambda s: (1 + 2 * s) ** -0.5),
    "logistic": (lambda y: y * (1 - y), 5.0, lambda s: 1 / (1 - 0.8 * (-s).exp())),
    "saturating": (
        lambda y: -y / (0.2 + y),
        1.0,
        lambda s: 0.2 * torch.from_numpy(wrightomega(np.log(5) + 5 - 5 * s.numpy())),
    ),
}


def worst_error(got, exact, rtol):
    """In tolerances."""
    return ((got - exact).abs() / (1e-6 + rtol * exact.abs())).max()


@pytest.mark.parametrize("name", ["bosh3", "dopri5", "tsit5"])
def test_null_rules_vanish_for_a_parabola_but_not_with_the_embedded_estimate(name):
    tableau = TABLEAUS[name]
    assert np.abs(tableau.null_rules @ np.vander(tableau.nodes, 2)).max() < 1e-13
    assert np.abs(tableau.null_rules @ tableau.error).max() < 1e-13
    assert np.abs(tableau.null_rules[0] @ tableau.nodes**3) > 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("method", ["bosh3", "dopri5", "tsit5", "dop853"])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_rate_leaves_a_saved_state_far_off(engine, tensor, family, method, dtype):
    field, start, exact = FAMILIES[family]
    rates, times = tensor(np.geomspace(0.5, 100, 5000)).to(dtype), tensor(np.linspace(0, 1, 11))
    options = {"t1": 1.0, "t_eval": times, "args": rates, "method": method, "engine": engine}
    sol = haltode.solve(lambda t, y, k: k * field(y), torch.full_like(rates, start), **options)
    assert worst_error(sol.ys.cpu(), exact((rates[:, None] * times).cpu()), 1e-4) < 30


@pytest.mark.parametrize("family", ["square", "cube"])
def test_a_long_step_from_before_a_dose_is_not_accepted_after_it(engine, tensor, family):
    field, start, exact = FAMILIES[family]
    rates = tensor(np.geomspace(0.5, 100, 20_000)).requires_grad_()
    dose = haltode.Impulse([10.0], tensor([[start]]))
    options = {"t1": 11.0, "event": dose, "args": rates, "engine": engine}
    sol = haltode.solve(lambda t, y, k: k * field(y), torch.zeros_like(rates), **options)
    assert worst_error(sol.y, exact(rates), 1e-4) < 10
    got, want = (torch.autograd.grad(y.sum(), rates)[0] for y in (sol.y, exact(rates)))
    assert ((got - want) / want).abs().max() < 3e-3


@pytest.mark.parametrize("engine", ["batched", "fused", "torchdiffeq"])
def test_a_first_step_at_a_zero_of_the_embedded_estimate_is_rejected(engine):
    from scipy.optimize import brentq

    tableau = TABLEAUS["tsit5"]

    def estimate(h):
        k = np.zeros(tableau.stages)
        for i, row in enumerate(tableau.matrix):
            k[i] = -((1 + h * row @ k) ** 2)
        return k @ tableau.error

    grid = np.linspace(0.3, 2, 200)
    first = np.flatnonzero(np.diff(np.sign([estimate(h) for h in grid])))[-1]
    h = brentq(estimate, grid[first], grid[first + 1])
    y0 = torch.ones(1, dtype=torch.float64)
    sol = haltode.solve(lambda t, y: -y * y, y0, t1=h, dt=h, rtol=1e-6, engine=engine)
    assert sol.stats.rejected > 0
    assert sol.y.item() == pytest.approx(1 / (1 + h), rel=1e-5)
