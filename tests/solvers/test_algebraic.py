"""The engines' part in semi-explicit DAEs, without the front end's projection.

So no loss reads an algebraic entry, unless only its value is checked.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.numerics import close, grads, same_gradients
from torch.autograd import forward_ad

import haltode
from haltode.core.solution import Status
from haltode.frontend.arguments import build_problem, read_state
from haltode.frontend.engines import solve_on_best_engine
from haltode.options import Settings

CHECKPOINTED = haltode.Adjoint("gauss", checkpoint_every=7)


def solve_on(engine, field, y0, t1, t0=0.0, adjoint="gauss", rtol=1e-7, atol=1e-9, **options):
    """The last entry of the state is algebraic."""
    settings = Settings.check(
        "radau5", adjoint, engine=engine, rtol=rtol, atol=atol, max_steps=2000
    )
    settings = replace(settings, algebraic=(y0.shape[1] - 1,))
    problem = build_problem(field, *read_state(y0), t0, t1, settings, **options)
    return solve_on_best_engine(problem, "solve")[1]


@pytest.fixture(params=["fused", pytest.param("batched", marks=pytest.mark.slow)])
def solve(request):
    return partial(solve_on, request.param)


def tensor(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def with_guess(x, guess=1.0):
    return torch.stack([x, torch.full_like(x, guess)], 1)


def draining(k, units=1.0):
    """x′ = −z and z² = k²x, so that √x falls at the rate k/2."""
    return lambda t, y: torch.stack([-y[:, 1], units * (y[:, 1] ** 2 - k**2 * y[:, 0])], 1)


def drained(k, x0, t):
    return (x0.sqrt() - k * t / 2) ** 2


def decaying(k, units=1.0):
    """x′ = −z and eᶻ = eᵏˣ, so that x decays at the rate k."""
    return lambda t, y: torch.stack([-y[:, 1], units * (y[:, 1].exp() - (k * y[:, 0]).exp())], 1)


@pytest.mark.parametrize(
    ("engine", "adjoint"),
    [*product(["fused", "batched"], ["gauss", "quadrature"]), ("batched", CHECKPOINTED)],
)
def test_gradients_through_a_stop_a_dose_and_saved_times(engine, adjoint):
    solve = partial(solve_on, engine)
    k, x0, dose = tensor(0.7, True), tensor([1.5, 2.5], True), tensor(0.5, True)
    t0, when, times = tensor(0.1, True), tensor([0.3], True), tensor([0.2, 0.5], True)
    impulse = haltode.Impulse(when, torch.stack([dose, 0 * dose]).view(1, 1, 2))
    events = [lambda t, y: y[:, 0] - 1, impulse]
    sol = solve(decaying(k), with_guess(x0), 9.0, t0, adjoint, event=events, t_eval=times)

    dosed = x0 * (k * (t0 - when)).exp() + dose
    saved = [x0 * (k * (t0 - times[0])).exp(), dosed * (k * (when - times[1])).exp()]
    exact = torch.stack([*saved, when + dosed.log() / k], 1)
    got = torch.cat([sol.ys[..., 0], sol.t[:, None]], 1)
    same_gradients(got, exact, k, x0, dose, t0, when, times)
    close(sol.ys[..., 1], k * exact[:, :2])


def test_tangents_through_a_stop_and_a_reset(solve):
    with forward_ad.dual_level():
        k = forward_ad.make_dual(tensor(0.7), tensor(1.0))
        x0 = forward_ad.make_dual(tensor([1.05, 1.1]), tensor([0.3, -2.0]))
        refill = haltode.Event(lambda t, y: y[:, 0] - 1, reset=lambda t, y: 1.5 * y)
        sol = solve(decaying(k), with_guess(x0), 0.2, event=refill, t_eval=[0.05])
        got = torch.stack([sol.ys[:, 0, 0], sol.resets.t[:, 0], sol.y[:, 0]])
        exact = torch.stack([x0 * (-0.05 * k).exp(), x0.log() / k, 1.5 * x0 * (-0.2 * k).exp()])
        for pair in zip(*map(forward_ad.unpack_dual, (got, exact)), strict=True):
            close(*pair)


@pytest.mark.parametrize("units", [pytest.param(1e-8, marks=pytest.mark.exhaustive), 1e8])
def test_the_units_of_an_algebraic_equation_do_not_matter(solve, units):
    k, x0 = tensor(0.7, True), tensor([1.5, 2.5], True)
    sol, plain = (solve(decaying(k, u), with_guess(x0), 1.0) for u in (units, 1.0))
    assert torch.equal(sol.stats.steps, plain.stats.steps)
    same_gradients(sol.y[:, 0], x0 * (-k).exp(), k, x0)


def test_many_saved_times_have_their_gradient(solve):
    k, x0, times = tensor(0.7, True), tensor([1.5, 2.5], True), tensor(np.linspace(0, 1, 200))
    sol = solve(draining(k), with_guess(x0), 1.0, t_eval=times)
    assert sol.stats.steps.max() < len(times) / 4
    same_gradients(sol.ys[..., 0], drained(k, x0[:, None], times), k, x0)


@pytest.mark.parametrize("mode", ["reverse", pytest.param("forward", marks=pytest.mark.exhaustive)])
def test_a_kink_in_the_algebraic_equation_is_passed(solve, mode):
    # z = x while that is above 1, and then z = (x + 4)/5. The multiplier jumps there.
    def field(k):
        return lambda t, y: torch.stack(
            [-k * y[:, 1], y[:, 1] - 4 * (1 - y[:, 1]).relu() - y[:, 0]], 1
        )

    k, x0 = tensor(0.7, True), tensor([1.5], True)
    exact = 5 * ((x0.log() - k) / 5).exp() - 4
    if mode == "reverse":
        same_gradients(solve(field(k), with_guess(x0), 1.0).y[:, 0], exact, k, x0)
        return
    with torch.no_grad(), forward_ad.dual_level():
        sol = solve(field(forward_ad.make_dual(k, tensor(1.0))), with_guess(x0), 1.0)
        tangent = forward_ad.unpack_dual(sol.y).tangent
    close(tangent[:, 0], grads(exact, k)[0])


def test_a_poor_guess_is_mended_before_events_are_read_or_states_saved(solve):
    # Undamped, Newton's method on the arctangent diverges from beyond 1.4.
    def field(t, y):
        return torch.stack([-y[:, 1], (y[:, 1] - y[:, 0]).atan()], 1)

    y0 = tensor([[2.0, -50.0], [2.0, 300.0]])
    sol = solve(field, y0, 9.0, event=lambda t, y: y[:, 1] - 1, t_eval=[0.0])
    close(sol.ys, 2.0, rtol=1e-9)
    close(sol.t, math.log(2))


def test_an_algebraic_entry_jumps_with_the_field(solve):
    def field(t, y):
        return torch.stack([y[:, 1], y[:, 1] ** 3 - torch.where(t < 1, 1.0, 8.0)], 1)

    sol = solve(field, tensor([[0.0, 3.0]]), 2.0, jump_t=[1.0], t_eval=[0.5, 1.0, 2.0])
    close(sol.ys, [[[0.5, 1.0], [1.0, 2.0], [3.0, 2.0]]])


def test_an_event_on_an_algebraic_entry_fires_once_for_each_crossing(solve):
    def field(t, y):
        return torch.stack([torch.ones_like(t), y[:, 1].sinh() - y[:, 0].sin()], 1)

    def event(t, y):
        """It reads z, and has the slope in x that the front end would give it."""
        z = y[:, 0].sin().asinh()
        return y[:, 1].detach() + (z - z.detach()) - math.asinh(0.5)

    passing = haltode.Event(event, reset=lambda t, y: y)
    x0 = tensor(np.linspace(-0.4, 0.4, 20))
    sol = solve(field, with_guess(x0), 4.0, event=passing, rtol=1e-4, atol=1e-6)
    assert sol.resets.count.tolist() == [2] * 20
    close(sol.resets.t + x0[:, None], [math.pi / 6, 5 * math.pi / 6], rtol=2e-4)


def test_an_entry_that_cancels_to_rounding_is_not_held_to_a_finer_atol(solve):
    def field(t, y):
        return torch.stack([-y[:, 0], -y[:, 1], 0.7 * y[:, 2] + 3 * y[:, 0] - y[:, 1]], 1)

    y0 = tensor(np.linspace(1, 2, 8))[:, None] * tensor([1.0, 3.0, 1.0])
    sol = solve(field, y0, 1.0, atol=1e-18)
    assert sol.stats.steps.max() < 30
    close(sol.y, y0 * tensor([1.0, 1.0, 0.0]) / math.e)


def test_a_row_without_a_solution_fails_alone(solve):
    k, x0 = tensor(0.7, True), tensor([1.5, -1.0, math.nan])
    sol = solve(draining(k), with_guess(x0), 1.0)
    assert sol.status.tolist() == [Status.REACHED_END, Status.INCONSISTENT, Status.NONFINITE]
    same_gradients(sol.y[0, 0], drained(k, x0[0], 1.0), k)


@pytest.mark.parametrize("rounding", [0.0, 1e-16])
def test_a_higher_index_is_refused_even_where_the_equation_holds(solve, rounding):
    def field(t, y):
        return torch.stack([y[:, 1], y[:, 0] - t.cos() + rounding * y[:, 1]], 1)

    assert solve(field, tensor([[1.0, 0.0]]), 1.0).status.tolist() == [Status.INCONSISTENT]


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [pytest.param(torch.float64, 1e-6, marks=pytest.mark.exhaustive), (torch.float32, 1e-4)],
    ids=["64", "32"],
)
def test_robertsons_dae_matches_its_ode_in_scipy(solve, dtype, rtol):
    def reactions(k, a, b, c):
        return [-k * a + 1e4 * b * c, k * a - 1e4 * b * c - 3e7 * b * b, 3e7 * b * b]

    def reference(k):
        options = {"method": "LSODA", "rtol": 1e-12, "atol": 1e-18}
        return solve_ivp(lambda t, y: reactions(k, *y), (0, 40), [1, 0, 0], **options).y[:, -1]

    def field(t, y):
        return torch.stack([*reactions(k, *y.unbind(1))[:2], y.sum(1) - 1], 1)

    k, y0 = tensor(0.04).to(dtype).requires_grad_(), tensor([[1.0, 0.0, 0.5]]).to(dtype)
    sol = solve(field, y0, 40.0, rtol=rtol, atol=1e-6 * rtol)
    close(sol.y[0], reference(0.04), rtol=rtol)
    slope = (reference(0.04 + 1e-5) - reference(0.04 - 1e-5))[0] / 2e-5
    close(grads(sol.y[0, 0], k)[0], slope, rtol=3 * rtol)
