"""Fields that switch on an event's surface, derivatives that are singular at one end of the path,
and bounces that pile up."""

import math

import pytest
import torch
from support.numerics import close, falling, grads, same_gradients

import haltode
from haltode import Event, Status

SWITCHES = {
    "below": lambda y, k: torch.where(y < 1, k, 0.5),
    "up to": lambda y, k: torch.where(y <= 1, k, 0.5),
    "squared": lambda y, k: torch.where(y * y < 1, k, 7.0),
    "saturating": lambda y, k: torch.where(y < 1, k, 0.0),
}


@pytest.mark.parametrize("method", ["tsit5", "bosh3"])
@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.tight
def test_a_stop_on_a_switch_has_the_gradient_of_the_side_it_came_from(
    solve, tensor, switch, method
):
    k, y0 = tensor(2.0, True), tensor([0.0, 0.3, 0.77], True)
    sol = solve(
        lambda t, y: SWITCHES[switch](y, k), y0, t1=2.0, event=lambda t, y: y - 1, method=method
    )
    same_gradients(sol.t, (1 - y0) / k, k, y0)


@pytest.mark.parametrize("rtol", [1e-4, 1e-6])
def test_no_row_takes_a_field_that_ends_at_the_event_for_a_graze(engine, device, rtol):
    y0 = torch.linspace(0, 0.95, 600, device=device)
    sol = haltode.solve(
        lambda t, y: torch.where(y < 1, 2.0, 0.0),
        y0,
        t1=2.0,
        event=lambda t, y: y - 1,
        method="bosh3",
        rtol=rtol,
        engine=engine,
    )
    close(sol.t, (1 - y0) / 2, atol=10 * rtol)


def test_a_switch_at_zero_is_approached_from_above(solve, tensor):
    k, y0 = tensor(2.0, True), tensor([1.0, 0.3], True)
    sol = solve(lambda t, y: torch.where(y > 0, -k, -0.1), y0, t1=2.0, event=lambda t, y: y)
    same_gradients(sol.t, y0 / k, k, y0)


@pytest.mark.parametrize("compare", [torch.lt, torch.le])
def test_an_event_that_only_marks_a_switch_gives_it_a_gradient(solve, tensor, compare):
    s, level, y0 = tensor(0.7, True), tensor(1.0, True), tensor([0.0, 0.4], True)
    in_time = Event(lambda t, y: t - s, reset=lambda t, y: y)
    sol = solve(lambda t, y: 3 * compare(t, s).to(y), y0, t1=2.0, event=in_time)
    same_gradients(sol.y, y0 + 3 * s, s, y0)

    in_state = Event(lambda t, y: y - level, reset=lambda t, y: y)
    sol = solve(lambda t, y: 2 - 1.5 * (~compare(y, level)).to(y), y0, t1=2.0, event=in_state)
    same_gradients(sol.y, level + (2 - (level - y0) / 2) / 2, level, y0)


@pytest.mark.parametrize("variable", ["t", "y"])
def test_a_switch_has_its_gradient_where_a_constant_drowns_the_events_digits(
    solve, tensor, variable
):
    level = tensor([2.1, 2.37, 2.9], True)

    def kelvin_above(t, y, level):
        return ({"t": t, "y": y}[variable] + 273.15) - (level + 273.15)

    def field(t, y, level):
        return 1 + 2 * (kelvin_above(t, y, level) > 0).to(y)

    switch = Event(kelvin_above, reset=lambda t, y, level: y)
    sol = solve(field, tensor([0.0] * 3), t1=5.0, event=switch, args=level)
    same_gradients(sol.y, level + 3 * (5 - level), level)


taped = pytest.mark.only(adjoint=["gauss", "checkpointed", "quadrature"])


@taped
@pytest.mark.parametrize(
    "method", [{}, {"method": "rk4", "dt": 0.01}, {"method": "radau5"}], ids=str
)
def test_drag_from_rest_with_the_speed_as_a_square_root(setup, solve, tensor, method):
    if setup.engine == "torchdiffeq" and method.get("method") == "radau5":
        method = {"method": "dopri5"}
    c, v0 = tensor(0.5, True), tensor([[0.0], [0.0]], True)
    sol = solve(
        lambda t, v: 2 - c * v.square().sum(1, keepdim=True).sqrt() * v, v0, t1=1.0, **method
    )
    top = (2 / c).sqrt()
    same_gradients(sol.y, top * (2 / top + (v0 / top).atanh()).tanh(), c, v0)


@taped
def test_an_infinite_but_integrable_derivative_at_the_start(setup, solve, tensor):
    # y' = 1 + √(ky) from zero reaches y at T = 2 (r − ln(1 + r)) / k, where r = √(ky).
    k, y0 = tensor(1.5, True), tensor([0.0], True)
    sol = solve(lambda t, y: 1 + (k * y).sqrt(), y0, t1=9.0, event=lambda t, y: y - 2)
    root = (2 * k).sqrt()
    same_gradients(sol.t, (2 * (root - root.log1p()) / k)[None], k)
    close(grads(sol.t, y0)[0], -1, rtol=1e-5 if setup.double else 1e-3)


@taped
def test_a_derivative_that_is_undefined_at_the_end(solve, tensor):
    k = tensor(0.5, True)
    sol = solve(lambda t, y: (k * (t - 1) * y).square().sqrt(), tensor([1.0]), t1=1.0)
    same_gradients(sol.y, (k / 2).exp()[None], k)


@pytest.mark.slow
@pytest.mark.only(adjoint=["gauss", "checkpointed"])
@pytest.mark.parametrize(("floor", "restitution"), [(10, 0.5), (-3, 0.8), (100, 0.5), (1, 0.9)])
def test_bounces_end_where_they_pile_up_on_any_floor(setup, solve, tensor, floor, restitution):
    flip, end = tensor([1.0, -restitution]), (1 + restitution) / (1 - restitution)
    bounce = Event(lambda t, y: y[:, 0] - floor, -1, lambda t, y: y * flip)
    y0 = tensor([[floor + 1.0, 0.0]])
    sol = solve(falling(2.0), y0, t1=2 * end, event=bounce, throw=False)
    assert sol.status == Status.MAX_EVENTS
    assert sol.resets.count < 200
    close(sol.resets.t[0, -1], end, rtol=1e-6 if setup.double else 1e-2)
    assert sol.y[0, 0] >= floor


@pytest.mark.only(adjoint=["gauss"], dtype=[torch.float32])
def test_a_faint_oscillation_that_passes_through_its_event_does_not_pile_up(solve, tensor):
    count = Event(lambda t, y: y[:, 0] - 1, -1, lambda t, y: y)
    field = lambda t, y: torch.stack([y[:, 1], 1 - y[:, 0]], 1)  # noqa: E731
    sol = solve(field, tensor([[1 + 1e-5, 0.0]]), t1=8 * math.pi, event=count, dt_max=0.5)
    assert sol.resets.count == 4
