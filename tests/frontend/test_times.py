"""Spans, saved times, jumps and `evaluate`."""

import copy
import math

import pytest
import torch
from support.numerics import close, grads, rising, same_gradients

from haltode import Interpolant


def test_saved_times_after_a_stop_hold_it(solve, tensor):
    theta = tensor(2.0, True)
    sol = solve(
        lambda t, y: theta.expand_as(y),
        tensor([0.0]),
        t1=1.0,
        event=lambda t, y: y - 1,
        t_eval=tensor([0.25, 0.75, 1.0]),
    )
    close(sol.ys, [[0.5, 1, 1]])
    close(torch.stack([grads(y, theta)[0] for y in sol.ys[0]]), [0.25, 0, 0])


def test_repeated_saved_times_each_count(solve, tensor):
    theta = tensor(0.0, True)
    sol = solve(lambda t, y: theta * y, tensor([1.0]), t1=1.0, t_eval=[0.5, 0.5, 1.0])
    close(grads(sol.ys, theta)[0], 2)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.tight
def test_each_row_has_its_own_saved_times_in_any_order(solve, tensor, when):
    k, y0 = tensor([0.8] * 3, True), tensor([1.0, 2.0, 3.0], True)
    t0, t1 = tensor([0.0, 2.0, 0.5], True), tensor([1.5, 0.5, 0.5], True)
    # Ends, repeats, times outside a row's span, a row in reverse and a span of zero.
    times = tensor([[1.5, 0.0, 0.7, 0.7], [2.5, 0.6, 1.9, 0.0], [0.5, 0.1, 0.9, 0.5]], True)
    t_eval = times if when == "before" else None
    sol = solve(lambda t, y, k: k * t * y, y0, t0=t0, t1=t1, t_eval=t_eval, args=k)
    ys = sol.ys if when == "before" else sol.evaluate(times)

    onwards = tensor([[1.0], [-1.0], [1.0]])
    held = torch.where((times - t1[:, None]) * onwards > 0, t1[:, None], times)
    held = torch.where((held - t0[:, None]) * onwards < 0, t0[:, None], held)
    exact = y0[:, None] * torch.exp(k[:, None] * (held**2 - t0[:, None] ** 2) / 2)
    same_gradients(ys, exact, k, y0, t0, t1, times)


def test_saved_times_on_the_steps_and_at_both_ends(solve, tensor):
    k, y0 = tensor(-0.5, True), tensor([[1.0, 2.0]], True)
    times = torch.linspace(0.7, 1.1, 9).to(y0.device)  # float32, so both ends are off by rounding.
    sol = solve(lambda t, y: k * y, y0, t0=0.7, t1=1.1, t_eval=times, method="rk4", dt=0.05)
    assert torch.equal(sol.ys[:, 0], y0)
    assert torch.equal(sol.ys[:, -1], sol.y)
    same_gradients(sol.ys, y0[:, None] * torch.exp(k * (times[:, None].to(y0) - 0.7)), k, y0)


def test_evaluate_takes_one_time_and_follows_the_stop(solve, tensor):
    k, y0 = tensor(0.7, True), tensor([1.5, 20.0], True)
    sol = solve(lambda t, y: -k * y, y0, t1=3.0, event=lambda t, y: y - 1)
    assert sol.ys is None
    same_gradients(sol.evaluate(2.0), torch.stack([k**0, y0[1] * (-2 * k).exp()]), k, y0)
    with pytest.raises(ValueError, match="`t` has the time 4, which is after `t1`"):
        sol.evaluate([1.0, 4.0])
    with pytest.raises(RuntimeError, match="Pass `t_eval`"):
        copy.copy(sol).evaluate(1.0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.never(engine=["fused"])  # It evaluates a copy of the problem.
def test_evaluate_without_gradients_never_gives_another_fields_values(solve, tensor, mode):
    k, y0 = tensor(0.7, True), tensor([1.0, 2.0])
    with mode():
        first, second = (solve(lambda t, y: -k * y, y0, t1=3.0, jump_t=[1.0]) for _ in range(2))
        y0 += 1
    close(first.evaluate([0.5, 2.0]), tensor([[1.0], [2.0]]) * tensor([-0.35, -1.4]).exp())
    with torch.no_grad():
        k += 0.01
    with pytest.raises(RuntimeError, match="other values now"):
        second.evaluate(0.5)


@pytest.mark.only(adjoint=["gauss", "quadrature", "backprop"])
@pytest.mark.never(engine=["fused"])  # It evaluates a copy of the problem.
def test_evaluate_after_an_optimiser_step_has_values_but_no_gradient(solve, tensor):
    k = tensor(0.7, True)
    sol = solve(lambda t, y: -k * y, tensor([1.0]), t1=3.0)
    sol.y.sum().backward()
    torch.optim.SGD([k], lr=1e-3).step()
    close(sol.evaluate(1.0), math.exp(-0.7))
    with pytest.raises(RuntimeError, match="before the optimiser's step"):
        sol.evaluate(1.0).sum().backward()


@pytest.mark.parametrize("compare", [torch.lt, torch.le])
@pytest.mark.parametrize("method", [{}, {"method": "euler", "dt": 0.25}], ids=["tsit5", "euler"])
def test_a_known_jump_is_hit_exactly_and_has_a_gradient(setup, solve, tensor, method, compare):
    s = tensor([0.3, 1.1], True)
    field = lambda t, y, s: compare(t, s).to(y.dtype)  # noqa: E731
    sol = solve(field, tensor([0.0, 0.0]), t1=2.0, jump_t=s[:, None], args=s, **method)
    close(sol.y, s, rtol=20 * torch.finfo(setup.dtype).eps)
    close(grads(sol.y, s)[0], 1)
    assert sol.stats.rejected.tolist() == [0, 0]


@pytest.mark.tight
def test_jumps_may_be_unsorted_repeated_at_the_ends_or_outside(solve, tensor):
    s, k = tensor([1.5, 0.5], True), tensor(0.6, True)
    jumps = torch.cat([s, s, tensor([0.0, 2.0, -1.0, math.inf])])

    def field(t, y):
        return k * y * torch.where((s[1] < t) & (t < s[0]), -1, torch.where(t < 2, 1, math.nan))

    t0, t1 = tensor([0.0, 2.0]), tensor([2.0, 0.0])
    sol = solve(field, tensor([1.0, 1.0]), t0=t0, t1=t1, jump_t=jumps, t_eval=[1.0], params=[k])
    whole, half = k * (2 - 2 * (s[0] - s[1])), k * (2 * s[1] - 1)
    exact = torch.stack([whole, -whole, half, half - whole]).exp()
    same_gradients(torch.cat([sol.y, sol.ys[:, 0]]), exact, s, k)


@pytest.mark.parametrize("shared", [False, True], ids=["each its own", "shared"])
def test_a_sampled_input_has_gradients_in_its_samples(solve, tensor, shared):
    u = tensor([0.0, 1.0], True)
    signal = (
        Interpolant(tensor([0.0, 1.0]), u) if shared else Interpolant(tensor([[0, 1]]), u[None])
    )
    sol = solve(lambda t, y, u: -y + u(t), tensor([0.0]), t1=1.0, args=signal, jump_t=signal.times)
    close(sol.y, 1 / math.e)
    close(grads(sol.y, u)[0], [1 - 2 / math.e, 1 / math.e])


def test_a_held_input_with_its_own_knots_for_each_row(solve, tensor):
    knots, values = (
        tensor([[0, 0.4, 1.1], [0, 1.5, 1.5]], True),
        tensor([[1, -2, 4], [3, 5, 5]], True),
    )
    signal = Interpolant(knots, values, "hold")
    sol = solve(lambda t, y, u: u(t), tensor([0.0, 0.0]), t1=2.0, args=signal, jump_t=knots)
    first = values[0] @ torch.stack([knots[0, 1], knots[0, 2] - knots[0, 1], 2 - knots[0, 2]])
    second = values[1, 0] * knots[1, 1] + values[1, 1] * (2 - knots[1, 1])
    same_gradients(sol.y, torch.stack([first, second]), values, knots)


@pytest.mark.never(engine=["fused"])  # It calls the field only to trace it.
def test_the_field_never_sees_a_time_outside_the_span(solve, tensor):
    seen = []

    def field(t, y):
        seen.append(t.detach())
        return (1 - t).sqrt() + 0 * y

    y0 = tensor([0.0], True)
    sol = solve(field, y0, t1=1.0)
    close(sol.y, 2 / 3)
    close(grads(sol.y, y0)[0], 1)
    assert 0 <= torch.cat(seen).min() < torch.cat(seen).max() <= 1


def test_fixed_steps_are_counted_and_the_last_is_shortened(solve, tensor):
    sol = solve(rising, tensor([0.0] * 3), t1=[1.0, 1.05, 0.31], method="rk4", dt=0.1)
    close(sol.y, [1.0, 1.05, 0.31])
    assert sol.stats.steps.tolist() == [10, 11, 4]
    assert sol.stats.rejected.tolist() == [0, 0, 0]
    assert sol.stats.evaluations.tolist() == [41, 45, 17]


@pytest.mark.only(adjoint=["gauss"])
@pytest.mark.only(device=["cpu"])  # On a GPU a row that is held repeats calls, which do not count.
@pytest.mark.never(engine=["fused"])  # It calls the field only to trace it.
def test_evaluations_count_the_calls_that_a_row_took_part_in(solve, tensor):
    sizes = []

    def field(t, y):
        sizes.append(len(y))
        return -y * t.cos() * 9

    with torch.no_grad():
        stats = solve(
            field, tensor([1.0, 2.0]), t1=tensor([1.0, 9.0]), jump_t=[2.0], rtol=1e-4
        ).stats
    assert stats.rejected.sum() > 0
    # A call on three rows and one on a single row show that the field is row-wise.
    assert stats.evaluations.sum() == sum(sizes) - 4
    assert stats.evaluations.min() == sizes.count(2)


@pytest.mark.parametrize("method", [{}, {"method": "rk4", "dt": 0.02}], ids=["tsit5", "rk4"])
def test_the_clock_is_exact_far_from_zero(solve, tensor, method):
    k, y0 = tensor(1.0, True), tensor([1.0, 1.9], True)
    sol = solve(
        lambda t, y: -k * y,
        y0,
        t0=1e7,
        t1=1e7 + 1,
        event=lambda t, y: y - 0.5,
        t_eval=[1e7 + 0.25],
        **method,
    )
    got = torch.cat([sol.y[1:], sol.ys[:, 0]])
    same_gradients(got, torch.cat([y0[1:] * (-k).exp(), y0 * (-k / 4).exp()]), k, y0)
    close(grads(sol.t[0], k)[0], -math.log(2))


@pytest.mark.never(adjoint=["backsolve"])  # It lands on every one.
@pytest.mark.parametrize("end", [2.0, -2.0])
def test_thousands_of_saved_times_take_few_calls_of_the_field(solve, tensor, end):
    k, y0, calls = tensor(0.7, True), tensor([1.0, 2.0], True), []
    times = torch.linspace(0, end, 3000).to(k).requires_grad_()
    sol = solve(lambda t, y: calls.append(1) or -k * y, y0, t1=end, t_eval=times)
    same_gradients(sol.ys, y0[:, None] * (-k * times).exp(), k, y0, times)
    assert len(calls) < 3000
