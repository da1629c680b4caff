"""Values and gradients through events, against closed forms."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.numerics import close, float64_only, grads, relative_error, same_gradients

import haltode
from haltode import Status


def decay(solve, k, c, y0, t1=10.0, **options):
    return solve(lambda t, y: -k * y, y0, t1=t1, event=lambda t, y: y - c, params=(k, c), **options)


def test_each_row_stops_at_its_own_event(setup, solve, tensor):
    k, c, y0 = tensor(0.7, True), tensor(1.2, True), tensor([1.5, 4.0, 20.0], True)
    sol = decay(solve, k, c, y0)

    exact = (y0 / c).log() / k
    close(sol.t, exact)
    close(sol.y, c)
    assert sol.event.tolist() == [0, 0, 0]
    assert sol.status.tolist() == [Status.EVENT] * 3
    assert sol.stats.engine == setup.engine
    want = (-exact.sum() / k, 1 / (k * y0), -3 / (k * c), 0, 0, 3)
    for got, value in zip(grads(sol.t, k, y0, c) + grads(sol.y, k, y0, c), want, strict=True):
        close(got, value)


def test_an_event_that_never_fires_stops_at_t1(solve, tensor):
    k, c, y0, t1 = tensor(0.7, True), tensor(1.2, True), tensor([0.5, 4.0], True), tensor(3.0, True)
    sol = decay(solve, k, c, y0, t1)

    assert sol.status.tolist() == [Status.REACHED_END, Status.EVENT]
    assert sol.event.tolist() == [-1, 0]
    assert sol.t[0] == 3.0
    end = 0.5 * math.exp(-2.1)
    close(sol.y[0], end)
    close(torch.stack(grads(sol.t[0], k, c, t1)), [0, 0, 1])
    close(torch.stack(grads(sol.y[0], k, c, t1)), [-3 * end, 0, -0.7 * end])
    close(grads(sol.t[1], t1)[0], 0)


def test_a_moving_threshold_has_gradients_in_its_own_parameters(solve, tensor):
    v, u, c = tensor(2.0, True), tensor(0.5, True), tensor(3.0, True)
    sol = solve(
        lambda t, y: v.expand_as(y),
        tensor([0.0]),
        t1=10.0,
        event=lambda t, y: y - (c - u * t),
        params=(v, u, c),
    )
    close(sol.t, 1.2)
    close(torch.stack(grads(sol.t, u, v, c)), [-1.2 / 2.5, -1.2 / 2.5, 1 / 2.5])


def test_a_parameter_shared_by_field_and_event_is_counted_once(solve, tensor):
    theta = tensor(1.7, True)
    sol = solve(
        lambda t, y: theta.expand_as(y),
        tensor([0.0]),
        t1=10.0,
        event=lambda t, y: y - theta**2,
        params=(theta, theta),
    )
    close(sol.t, 1.7)
    close(grads(sol.t, theta)[0], 1)
    close(grads(sol.y, theta)[0], 3.4)


@pytest.mark.parametrize("tight", [False, True], ids=["default", "tight"])
@pytest.mark.parametrize("start", [[1.0, 0.5], [0.0, 0.0]], ids=["moving", "at rest"])
def test_the_size_of_the_upstream_gradient_does_not_matter(setup, tensor, start, tight):
    # At rest the forward steps are huge, and the adjoint, which still turns, must set its own.
    # backprop has only the forward steps.
    options = setup.tight if tight else setup.loose
    if setup.adjoint == "backprop" and not any(start):
        options |= {"dt_max": 0.005}
    rate, y0 = tensor(10.0, True), tensor([start], True)
    turn = tensor([[0.0, 1.0], [-1.0, 0.0]])
    sol = haltode.solve(lambda t, y: rate * y @ turn, y0, t1=1.0, params=[rate], **options)

    def gradient(loss):
        return torch.cat([g.flatten() for g in grads(loss, rate, y0)])

    exact = gradient((y0 @ torch.matrix_exp(rate * turn))[:, 0])
    accuracy = 2e-3 if not tight else 1e-6 if setup.double else 2e-4
    plain = gradient(sol.y[:, 0])
    assert relative_error(plain, exact) < accuracy
    for scale in (1e-8, 1e8) if not tight else (1e-8,):
        assert relative_error(gradient(scale * sol.y[:, 0]) / scale, plain) < accuracy / 10


@pytest.mark.parametrize("tight", [False, True], ids=["default", "tight"])
@pytest.mark.parametrize("value", [1.0, 0.0])
def test_an_easy_adjoint_with_a_hard_integral(setup, tensor, value, tight):
    options = setup.tight if tight else setup.loose
    if setup.adjoint == "backprop" and not (value and tight):
        options |= {"dt_max": 0.005}
    theta = tensor(value, True)
    sol = haltode.solve(
        lambda t, y: theta * torch.cos(50 * t), tensor([0.0]), t1=1.0, params=[theta], **options
    )
    close(grads(sol.y, theta)[0], math.sin(50) / 50, rtol=None if tight else 1e-3)


@pytest.mark.parametrize("values", [[0.3, -1.1], [1.0, 1.0], [0.0, 0.0]], ids=str)
def test_a_field_that_branches_on_time(setup, solve, tensor, values):
    # With equal values the forward pass cannot see the jump, and only the integrand has one.
    # backprop has no integrand to watch, and must be told.
    unseen = setup.adjoint == "backprop" and values[0] == values[1]
    theta = tensor(values, True)
    sol = solve(
        lambda t, y: torch.where(t < 1, *theta),
        tensor([0.0]),
        t1=3.0,
        params=[theta],
        jump_t=[1.0] if unseen else None,
    )
    close(sol.y, values[0] + 2 * values[1])
    close(grads(sol.y, theta)[0], [1, 2])


@pytest.mark.slow
@float64_only
def test_a_compiled_field_that_branches_on_time(solve, tensor):
    theta = tensor([0.3, -1.1], True)
    field = torch.compile(lambda t, y: torch.where(t < 1, theta[0], theta[1]), backend="aot_eager")
    torch.compiler.reset()
    close(grads(solve(field, tensor([0.0]), t1=3.0, params=[theta]).y, theta)[0], [1, 2])


def test_solves_that_overlap_in_two_threads_leave_the_compiler_on():
    graphs, first_began, second_began = [], threading.Event(), threading.Event()
    compiled = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g)

    def solve(began, wait):
        def field(t, y):
            began.set()
            wait()
            return -y

        return haltode.solve(field, torch.ones(1, 1), t1=1.0, engine="batched")

    with ThreadPoolExecutor() as pool:  # The one that begins first also ends first.
        first = pool.submit(solve, first_began, lambda: second_began.wait(60))
        first_began.wait(60)
        solve(second_began, first.result)
    compiled(torch.ones(1))
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_solve_inside_a_compiled_function(setup, tensor):
    k, c, options = tensor(0.7, True), tensor(1.0), setup.tight
    torch.compiler.reset()
    stop_time = torch.compile(
        lambda y0: decay(haltode.solve, k, c, y0, **options).t, backend="aot_eager"
    )
    close(grads(stop_time(tensor([4.0])), k)[0], -math.log(4) / 0.7**2)


def test_each_row_has_its_own_span_direction_and_data(solve, tensor):
    k, y0 = tensor([0.5, 1.0, -0.3, 2.0], True), tensor([1.0, 2.0, 3.0, 4.0], True)
    t0, t1 = tensor([0.0, 1.5, -1.0, 0.7], True), tensor([1.0, 0.2, 2.0, 0.7], True)
    sol = solve(lambda t, y, k: k * t * y, y0, t0=t0, t1=t1, args=k)
    assert torch.equal(sol.t, t1)
    same_gradients(sol.y, y0 * torch.exp(k * (t1**2 - t0**2) / 2), k, y0, t0, t1)


@pytest.mark.parametrize("keys", [(0, 1), ("rate", "level")], ids=["tuple", "dict"])
def test_an_event_in_reverse_time_with_several_kinds_of_data(solve, tensor, keys):
    k, c, t0 = tensor([0.7, 1.4], True), tensor([2.0, 5.0], True), tensor(1.0, True)
    sol = solve(
        lambda t, y, data: -data[keys[0]] * y,
        tensor([1.0, 1.0]),
        t0=t0,
        t1=-10.0,
        event=lambda t, y, data: y - data[keys[1]],
        args=(k, c) if keys == (0, 1) else {"rate": k, "level": c},
    )
    same_gradients(sol.t, t0 - c.log() / k, k, c, t0)


def test_an_infinite_span_ends_at_the_steady_state(setup, solve, tensor):
    level = tensor(1e-3, True)
    sol = solve(lambda t, y: 2 - y, tensor([0.0]), t1=math.inf, event=lambda t, y: 2 - y - level)
    # In float32, 2 − y has four digits left.
    close(sol.t, math.log(2000), rtol=None if setup.double else 1e-3)
    close(grads(sol.t, level)[0], -1000, rtol=None if setup.double else 1e-2)


def test_rows_with_finite_and_infinite_spans_go_together(solve, tensor):
    k, c, y0 = tensor(0.7, True), tensor(1.0), tensor([4.0, 4.0, 0.25], True)
    t1 = tensor([math.inf, 0.5, -math.inf], True)
    sol = decay(solve, k, c, y0, t1, method="rk4", dt=0.02, max_steps=120)
    same_gradients(sol.t, torch.where(t1.isinf(), y0.log() / k, t1), k, y0, t1)


@float64_only
def test_gradcheck_passes_through_a_nonlinear_event(solve, tensor):
    def stop(y0, gravity, height):
        sol = solve(
            lambda t, y: torch.stack([y[:, 1], -gravity * y[:, 0].sin()], 1),
            y0,
            t1=5.0,
            t_eval=[0.2, 4.0],
            event=lambda t, y: y[:, 0].cos() - height + 0.01 * t,
            params=(gravity, height),
        )
        return torch.cat([sol.y.flatten(), sol.t, sol.ys.flatten()])

    inputs = tensor([[1.0, 0.0], [0.8, 0.3]], True), tensor(2.0, True), tensor(0.9, True)
    assert torch.autograd.gradcheck(stop, inputs, rtol=1e-4, fast_mode=True)
