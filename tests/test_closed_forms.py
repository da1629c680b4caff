"""Values and gradients through events, against closed forms, on each engine and adjoint."""

import math

import pytest
import torch
from support import TIGHT, close, grads, relative_error
from torch import nn

import haltode
from haltode import Status


@pytest.fixture(params=["tsit5", "dopri5"])
def tight(request, how):
    return how | TIGHT | {"method": request.param}


def decay(k, c, y0, t1=10.0, **options):
    return haltode.solve(
        lambda t, y: -k * y, y0, t1=t1, event=lambda t, y: y - c, params=(k, c), **options
    )


@pytest.mark.parametrize(
    "method",
    [TIGHT | {"method": "tsit5"}, TIGHT | {"method": "dopri5"}, {"method": "rk4", "dt": 0.02}],
    ids=lambda options: options["method"],
)
def test_each_row_stops_at_its_own_event(how, method, tensor):
    k, c, y0 = tensor(0.7, True), tensor(1.2, True), tensor([1.5, 4.0, 20.0], True)
    sol = decay(k, c, y0, **how, **method)

    exact = (y0 / c).log() / k
    close(sol.t, exact)
    close(sol.y, c)
    assert sol.event.tolist() == [0, 0, 0]
    assert sol.status.tolist() == [Status.EVENT] * 3
    assert sol.stats.engine == how["engine"]
    want = (-exact.sum() / k, 1 / (k * y0), -3 / (k * c), 0, 0, 3)
    for got, value in zip(grads(sol.t, k, y0, c) + grads(sol.y, k, y0, c), want, strict=True):
        close(got, value)


def test_an_event_that_never_fires_stops_at_t1(tight, tensor):
    k, c, y0, t1 = tensor(0.7, True), tensor(1.2, True), tensor([0.5, 4.0], True), tensor(3.0, True)
    sol = decay(k, c, y0, t1, **tight)

    assert sol.status.tolist() == [Status.REACHED_END, Status.EVENT]
    assert sol.event.tolist() == [-1, 0]
    assert sol.t[0] == 3.0
    end = 0.5 * math.exp(-2.1)
    close(sol.y[0], end)
    close(torch.stack(grads(sol.t[0], k, c, t1)), [0, 0, 1])
    close(torch.stack(grads(sol.y[0], k, c, t1)), [-3 * end, 0, -0.7 * end])
    close(grads(sol.t[1], t1)[0], 0)


def test_a_moving_threshold_has_gradients_in_its_own_parameters(tight, tensor):
    v, u, c = tensor(2.0, True), tensor(0.5, True), tensor(3.0, True)
    sol = haltode.solve(
        lambda t, y: v.expand_as(y),
        tensor([0.0]),
        t1=10.0,
        event=lambda t, y: y - (c - u * t),
        params=(v, u, c),
        **tight,
    )
    close(sol.t, 1.2)
    close(torch.stack(grads(sol.t, u, v, c)), [-1.2 / 2.5, -1.2 / 2.5, 1 / 2.5])


def test_a_parameter_shared_by_field_and_event_is_counted_once(tight, tensor):
    theta = tensor(1.7, True)
    sol = haltode.solve(
        lambda t, y: theta.expand_as(y),
        tensor([0.0]),
        t1=10.0,
        event=lambda t, y: y - theta**2,
        params=(theta, theta),
        **tight,
    )
    close(sol.t, 1.7)
    close(grads(sol.t, theta)[0], 1)
    close(grads(sol.y, theta)[0], 3.4)


class Affine(nn.Module):
    def __init__(self, slope, offset):
        super().__init__()
        self.slope, self.offset = nn.Parameter(slope), nn.Parameter(offset)

    def forward(self, x):
        return self.slope * x + self.offset


@pytest.mark.parametrize("detach_time", [False, True])
def test_a_block_with_a_constant_rate(tight, tensor, detach_time):
    field, halting = Affine(tensor(-0.4), tensor(0.0)), Affine(tensor(0.0), tensor(0.8))
    a, c, x0, eps = field.slope, halting.offset, tensor([[1.0], [-2.5]], True), 1e-4
    out = haltode.HaltingODE(field, halting, detach_time=detach_time, **tight)(x0)

    time = (1 - eps) / (c.detach() if detach_time else c)
    exact = x0 * (c * ((a * time).exp() - 1) / a + (1 - c * time) * (a * time).exp())
    close(out.time, time)
    close(out.readout, exact)
    for got, want in zip(grads(out.readout, a, c, x0), grads(exact, a, c, x0), strict=True):
        close(got, want)
    if detach_time:
        assert not out.time.requires_grad
    else:
        close(grads(out.time, c)[0], -2 * time / c)


@pytest.mark.parametrize("start", [[1.0, 0.5], [0.0, 0.0]], ids=["moving", "at rest"])
@pytest.mark.parametrize(("tolerances", "accuracy"), [({}, 2e-3), (TIGHT, 1e-6)])
def test_the_size_of_the_upstream_gradient_does_not_matter(
    how, tensor, start, tolerances, accuracy
):
    # At rest the forward steps are huge, and the adjoint, which still turns, must set its own.
    rate, y0 = tensor(10.0, True), tensor([start], True)
    turn = tensor([[0.0, 1.0], [-1.0, 0.0]])
    sol = haltode.solve(
        lambda t, y: rate * y @ turn, y0, t1=1.0, params=[rate], **how, **tolerances
    )

    def gradient(loss):
        return torch.cat([g.flatten() for g in grads(loss, rate, y0)])

    plain = gradient(sol.y[:, 0])
    assert relative_error(plain, gradient((y0 @ torch.matrix_exp(rate * turn))[:, 0])) < accuracy
    for scale in (1e-8, 1e-4, 1e8):
        close(gradient(scale * sol.y[:, 0]), scale * plain)


@pytest.mark.parametrize("value", [1.0, 0.0])
@pytest.mark.parametrize("method", ["tsit5", "dopri5"])
@pytest.mark.parametrize(("tolerances", "accuracy"), [({}, 1e-3), (TIGHT, 1e-6)])
def test_an_easy_adjoint_with_a_hard_integral(how, tensor, value, method, tolerances, accuracy):
    theta = tensor(value, True)
    sol = haltode.solve(
        lambda t, y: theta * torch.cos(50 * t),
        tensor([0.0]),
        t1=1.0,
        params=[theta],
        method=method,
        **how,
        **tolerances,
    )
    close(grads(sol.y, theta)[0], math.sin(50) / 50, rtol=accuracy)


@pytest.mark.parametrize("values", [[0.3, -1.1], [1.0, 1.0], [0.0, 0.0]], ids=str)
def test_a_field_that_branches_on_time(tight, tensor, values):
    # With equal values the forward pass cannot see the jump, and only the integrand has one.
    theta = tensor(values, True)
    sol = haltode.solve(
        lambda t, y: torch.where(t < 1, *theta), tensor([0.0]), t1=3.0, params=[theta], **tight
    )
    close(sol.y, values[0] + 2 * values[1])
    close(grads(sol.y, theta)[0], [1, 2])


def test_a_compiled_field_that_branches_on_time(how, tensor):
    theta = tensor([0.3, -1.1], True)
    field = torch.compile(lambda t, y: torch.where(t < 1, theta[0], theta[1]), backend="aot_eager")
    torch.compiler.reset()
    sol = haltode.solve(field, tensor([0.0]), t1=3.0, params=[theta], **how, **TIGHT)
    close(grads(sol.y, theta)[0], [1, 2])


def test_a_solve_inside_a_compiled_function(how, tensor):
    k, c = tensor(0.7, True), tensor(1.0)
    stop_time = torch.compile(lambda y0: decay(k, c, y0, **how, **TIGHT).t, backend="aot_eager")
    close(grads(stop_time(tensor([4.0])), k)[0], -math.log(4) / 0.7**2)


def test_each_row_has_its_own_span_direction_and_data(tight, tensor):
    k, y0 = tensor([0.5, 1.0, -0.3, 2.0], True), tensor([1.0, 2.0, 3.0, 4.0], True)
    t0, t1 = tensor([0.0, 1.5, -1.0, 0.7], True), tensor([1.0, 0.2, 2.0, 0.7], True)
    sol = haltode.solve(lambda t, y, k: k * t * y, y0, t0=t0, t1=t1, args=k, **tight)

    exact = y0 * torch.exp(k * (t1**2 - t0**2) / 2)
    close(sol.y, exact)
    assert torch.equal(sol.t, t1)
    for got, want in zip(grads(sol.y, k, y0, t0, t1), grads(exact, k, y0, t0, t1), strict=True):
        close(got, want)


def test_an_event_in_reverse_time_with_a_tuple_of_data(tight, tensor):
    k, c, t0 = tensor([0.7, 1.4], True), tensor([2.0, 5.0], True), tensor(1.0, True)
    sol = haltode.solve(
        lambda t, y, data: -data[0] * y,
        tensor([1.0, 1.0]),
        t0=t0,
        t1=-10.0,
        event=lambda t, y, data: y - data[1],
        args=(k, c),
        **tight,
    )
    exact = t0 - c.log() / k
    close(sol.t, exact)
    for got, want in zip(grads(sol.t, k, c, t0), grads(exact, k, c, t0), strict=True):
        close(got, want)


def test_gradcheck_passes_through_a_nonlinear_event(how, tensor):
    def stop(y0, gravity, height):
        sol = haltode.solve(
            lambda t, y: torch.stack([y[:, 1], -gravity * y[:, 0].sin()], 1),
            y0,
            t1=5.0,
            event=lambda t, y: y[:, 0].cos() - height + 0.01 * t,
            params=(gravity, height),
            **how,
            **TIGHT,
        )
        return sol.y, sol.t

    inputs = tensor([[1.0, 0.0], [0.8, 0.3]], True), tensor(2.0, True), tensor(0.9, True)
    assert torch.autograd.gradcheck(stop, inputs, rtol=1e-4, fast_mode=True)
