"""A solve lands on the knots of an `Interpolant` without being told them."""

import math

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicHermiteSpline
from support.numerics import close, float64_only, grads, same_gradients
from torch import nn

import haltode
from haltode import Impulse, Interpolant

# Two short pulses in a long span.
TIMES, LEVELS = [0.0, 3.0, 3.125, 27.0, 27.25, 40.0], [0.0, 8.0, 0.0, 2.0, 0.0, 0.0]
AREA = 1.5


def area(times, levels, end=40.0):
    """Under a held signal, from its first time to `end`."""
    return (levels[..., :-1] * times.clamp(max=end).diff()).sum(-1)


def pulses(tensor, grad=False):
    return Interpolant(tensor(TIMES, grad), tensor(LEVELS, grad), "hold")


@pytest.mark.parametrize("backwards", [False, True], ids=["forwards", "backwards"])
def test_held_pulses_count_and_have_gradients_in_their_times(setup, solve, tensor, backwards):
    u = pulses(tensor, grad=True)
    t0, t1 = (39.0, 1.0) if backwards else (1.0, 39.0)
    sol = solve(lambda t, y: u(t), tensor([0.0, 0.0]), t0=t0, t1=t1)
    assert sol.stats.engine == setup.engine
    exact = area(u.times.clamp(min=1), u.values, 39.0) * (-1 if backwards else 1)
    same_gradients(sol.y, exact.expand(2), u.times, u.values)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_a_spike_of_a_continuous_signal_counts(engine, tensor, kind):
    times, values = np.array([0, 19, 20, 20.1, 20.2, 21, 40]), np.array([0, 0, 0, 5.0, 0, 0, 0])
    exact = np.trapezoid(values, times)
    if kind == "cubic":
        exact = CubicHermiteSpline(times, values, np.gradient(values, times)).integrate(0, 40)
    u = Interpolant(tensor(times), tensor(values), kind)
    close(haltode.solve(lambda t, y: u(t), tensor([0.0]), t1=40.0, engine=engine).y, exact)


def test_a_spike_in_a_derivative_counts(solve, tensor):
    u = Interpolant(tensor([0, 20, 20.25, 40], True), tensor([1.0, 1.0, 2.0, 2.0], True))
    sol = solve(lambda t, y: u.derivative(t) * t, tensor([0.0]), t1=40.0)
    exact = u.values.diff() @ (u.times[1:] + u.times[:-1]) / 2
    close(sol.y, exact)
    close(grads(sol.y, u.times)[0][1:3], 0.5, rtol=1e-3)


@pytest.mark.parametrize("listed", ["not", "as they are", "detached", "in a list"])
def test_listing_the_knots_changes_neither_gradients_nor_steps(engine, tensor, listed):
    times = tensor([[0, 3, 3.125, 9], [0, 7, 7.5, 7.5]], True)
    levels = tensor([[0.0, 8, 0, 0], [0, 2, 1, 99]], True)
    jump_t = {"as they are": times, "detached": times.detach(), "in a list": times.tolist()}
    options = {"t1": 8.0, "jump_t": jump_t.get(listed), "engine": engine, "dt": 8.0}
    u = Interpolant(times, levels, "hold")
    sol = haltode.solve(lambda t, y, u: u(t), tensor([0.0, 0.0]), args=u, **options)
    second = area(times[1, :3], levels[1, :3]) + levels[1, 2] * (8 - times[1, 2])
    exact = torch.stack([area(times[0].clamp(min=0), levels[0], 8.0), second])
    close(sol.y, exact)
    for got, want in zip(grads(sol.y, times, levels), grads(exact, times, levels), strict=True):
        close(got, want)
    assert sol.stats.steps.tolist() == [3, 3]


@pytest.mark.parametrize(
    "argument",
    [
        lambda t, s: (t - s, lambda knots: knots + s),
        lambda t, s: (t * s, lambda knots: knots / s),
        lambda t, s: (30 - t / s, lambda knots: (knots - 30) * s),
        lambda t, s: (s * t * t, lambda knots: (knots / s).sqrt()),
    ],
    ids=["delayed", "scaled", "reversed", "squared"],
)
def test_a_function_of_time_as_the_argument(setup, solve, tensor, argument):
    s, times, levels = tensor(1.3, True), tensor([1.0, 3, 3.5, 27, 27.5], True), tensor(LEVELS[:5])
    u = Interpolant(times, levels, "hold")
    sol = solve(lambda t, y: u(argument(t, s)[0]), tensor([0.0, 0.0]), t1=40.0)
    assert sol.stats.engine == setup.engine
    exact = levels[:-1] @ argument(tensor(0.0), s)[1](times).diff()
    same_gradients(sol.y, exact.expand(2), times, s)


def test_each_sample_has_its_own_delay_far_from_zero(engine, tensor):
    delays = tensor([0.0, 1000.5, 980.25]).float().requires_grad_()
    u = Interpolant(tensor([-2000.0, -970, -969.5]).float(), tensor([0.0, 2, 0]).float(), "hold")
    y0 = delays.new_zeros(3)
    sol = haltode.solve(lambda t, y, d: u(t - d) * t, y0, t1=40.0, args=delays, engine=engine)
    close(sol.y, [0, 30.75, 10.5], rtol=1e-3)
    close(grads(sol.y, delays)[0], [0, 1, 1], rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_periodic_signal_counts_in_every_period(engine, tensor, dtype):
    period = tensor(24.0).to(dtype).requires_grad_()
    times, levels = tensor([0, 0.25, 23.5, 23.75]).to(dtype), tensor([4.0, 0, 2, 0]).to(dtype)
    u = Interpolant(times, levels, "hold")
    sol = haltode.solve(lambda t, y: u(t % period) * t, times[:1], t1=130.0, engine=engine)
    starts = period * torch.arange(6).to(times)
    exact = (starts + 0.125).sum() + 0.5 * (starts[:-1] + 23.625).sum()
    same_gradients(sol.y, exact[None], period)


def test_a_table_of_the_state_is_no_signal(engine, tensor):
    knots = tensor(np.linspace(0, 2, 200))
    table = Interpolant(knots, -knots)
    options = {"t1": 2.0, "engine": engine}
    sol = haltode.solve(lambda t, y: table(y), tensor([1.0, 0.5]), **options)
    plain = haltode.solve(lambda t, y: -y, tensor([1.0, 0.5]), **options)
    close(sol.y, plain.y)
    assert sol.stats.steps.tolist() == plain.stats.steps.tolist()


def test_a_signal_built_in_the_field_from_args(device, tensor):
    times, levels = tensor([TIMES, [t + 1 for t in TIMES]]), tensor([LEVELS, LEVELS])
    field = lambda t, y, data: Interpolant(*data, "hold")(t)  # noqa: E731
    close(haltode.solve(field, tensor([0.0, 0.0]), t1=40.0, args=(times, levels)).y, AREA)


def test_a_signal_in_a_later_branch_of_one_sample(device, tensor):
    u = pulses(tensor)
    sol = haltode.solve(lambda t, y: u(t - 1) if t > 10 else 0 * y, tensor([0.0]), t1=40.0)
    close(sol.y, 0.5)


def test_an_event_sees_a_pulse_even_without_an_end(engine, tensor):
    u = Interpolant(tensor([0, 500, 500.5, 501]), tensor([0.0, 0, 2, 0]))
    event = lambda t, y: u(t - 2) - 1  # noqa: E731
    sol = haltode.solve(lambda t, y: 0 * y, tensor([1.0]), t1=math.inf, event=event, engine=engine)
    close(sol.t, 502.25)


def test_a_halting_block_with_a_signal_as_an_attribute(engine, tensor):
    class Driven(nn.Module):
        def __init__(self):
            super().__init__()
            self.u = pulses(tensor)

        def forward(self, t, x):
            return self.u(t)[:, None]

    block = haltode.HaltingODE(
        Driven(), lambda t, x: 0 * t, t_max=40.0, time_dependent=True, engine=engine
    )
    for _ in range(2):
        close(block(tensor([[0.0], [1.0]])).state[:, 0], [AREA, 1 + AREA])


def test_fixed_steps_and_noise_land_on_the_knots(device, tensor):
    u = pulses(tensor)
    for options in ({"method": "rk4"}, {"diffusion": lambda t, y: 0 * y}):
        close(haltode.solve(lambda t, y: u(t), tensor([0.0]), t1=40.0, dt=7.0, **options).y, AREA)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"adjoint": "gauss"}, {"method": "dopri8"}, {"options": {"safety": 0.8}}],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_stand_ins_for_torchdiffeq_land_on_the_knots(device, tensor, options, sign):
    u, gain = pulses(tensor), tensor(2.0, True)
    field = lambda t, y: gain * u(t - 1).expand_as(y)  # noqa: E731
    t = tensor([0.0, 40.0][::sign])
    seminorm = {"adjoint_params": [gain], "adjoint_options": {"norm": "seminorm"}}
    for ys in (
        haltode.odeint(field, tensor([0.0]), t, **options),
        haltode.odeint_adjoint(field, tensor([0.0]), t, adjoint_params=[gain], **options),
        haltode.odeint_adjoint(field, tensor([0.0]), t, **seminorm, **options),
    ):
        same_gradients(ys[-1], sign * AREA * gain[None], gain)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("listed", [False, True])
def test_transforms_differentiate_in_the_knots(engine, tensor, transform, listed):
    def run(times):
        u = Interpolant(times, tensor(LEVELS), "hold")
        options = {"t1": 39.0, "jump_t": times if listed else None, "engine": engine}
        return haltode.solve(lambda t, y: u(t), tensor([0.0, 0.0]), **options).y[0]

    close(transform(run)(tensor(TIMES)), [0, -8, 8, -2, 2, 0])


def test_a_dose_on_a_knot_and_the_knot_each_get_their_own_gradient(solve, tensor):
    u, when = Interpolant(tensor([0.0, 1.0], True), tensor([0.0, 2.0]), "hold"), tensor([1.0], True)
    sol = solve(lambda t, y: u(t) - y, tensor([0.0]), t1=2.0, event=Impulse(when, tensor([[3.0]])))
    exact = 3 * (when - 2).exp() + 2 * (1 - (u.times[1] - 2).exp())
    same_gradients(sol.y, exact, when, u.times)


def test_a_switch_on_a_knot_has_its_gradient_unless_the_signal_jumps_too(engine, tensor):
    def gradient(kind, values):
        u, s = Interpolant(tensor([0.0, 1.0, 2.0]), tensor(values), kind), tensor([1.0], True)
        field = lambda t, y: u(t) + 3 * (t > s)  # noqa: E731
        return grads(haltode.solve(field, tensor([0.0]), t1=2.0, jump_t=s, engine=engine).y, s)[0]

    close(gradient("linear", [0.0, 5.0, 0.0]), -3)
    close(gradient("hold", [5.0, 5.0, 0.0]), -3)
    with pytest.raises(haltode.HaltodeError, match="share a time"):
        gradient("hold", [0.0, 5.0, 0.0])


@float64_only
@pytest.mark.only(adjoint=["gauss"])
def test_a_finely_sampled_signal_takes_few_steps_and_keeps_its_spike(setup, tensor):
    times = tensor(np.linspace(0, 20, 50_001))
    values = times.sin()
    values[31_234] += 100
    u = Interpolant(times, values)
    sol = haltode.solve(lambda t, y: u(t), tensor([0.0]), t1=20.0, **setup.loose)
    close(sol.y, torch.trapezoid(values, times), rtol=1e-3)
    assert sol.stats.steps < 500


def test_knots_do_not_use_up_max_steps(engine, tensor):
    times, values = tensor(np.arange(100.0)), tensor(np.cos(np.arange(100.0)))
    u = Interpolant(times, values, "hold")
    sol = haltode.solve(lambda t, y: u(t), tensor([0.0]), t1=99.0, max_steps=20, engine=engine)
    close(sol.y, values[:-1].sum())


def test_a_field_without_a_signal_is_called_only_by_the_steps(device, tensor):
    calls = []

    def field(t, y):
        calls.append(None)
        return -y

    with torch.no_grad():
        sol = haltode.solve(field, tensor([1.0]), t1=1.0, engine="batched")
    assert len(calls) == sol.stats.evaluations
