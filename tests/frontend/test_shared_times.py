"""Jumps and impulses that share a time get the right gradient, or an error."""

import math

import pytest
import torch
from support.numerics import close, grads, same_gradients

import haltode
from haltode import HaltodeError, Impulse


def reverse(function):
    def gradient(x):
        x = x.clone().requires_grad_()
        return grads(function(x), x)[0]

    return gradient


def forward(function):
    def gradient(x):
        units = torch.eye(x.numel()).to(x).view(-1, *x.shape)
        with torch.autograd.forward_ad.dual_level():
            outputs = [function(torch.autograd.forward_ad.make_dual(x, unit)) for unit in units]
            tangents = [torch.autograd.forward_ad.unpack_dual(y).tangent for y in outputs]
        return torch.stack(tangents).view_as(x)

    return gradient


every_mode = pytest.mark.parametrize("mode", [reverse, forward, torch.func.grad, torch.func.jacfwd])


def infused(engine, starts, rates, jump_t):
    """Σ rate · (3 − start), by infusions that start at each row's own times."""
    field = lambda t, y, args: (args[1] * (t[:, None] > args[0])).sum(1)  # noqa: E731
    options = {"t1": 3.0, "jump_t": jump_t, "args": (starts, rates), "engine": engine}
    return haltode.solve(field, rates.new_zeros(len(rates)), **options).y.sum()


@every_mode
@pytest.mark.parametrize(
    ("starts", "rates"),
    [
        ([1.0, 1.0], [2.0, 5.0]),
        ([1.0, 1.0], [0.0, 5.0]),
        ([1.0, 1.0], [2.0, -2.0]),
        ([1.0, 2.0, 1.0], [2.0, 1.0, 5.0]),
        ([0.3, 0.1 + 0.2], [2.0, 5.0]),
    ],
    ids=["both", "only the second", "cancelling", "apart in the row", "a rounding apart"],
)
def test_different_jumps_at_one_time_are_refused(engine, tensor, mode, starts, rates):
    with pytest.raises(HaltodeError, match="share a time"):
        mode(lambda s: infused(engine, s, tensor([rates]), s))(tensor([starts]))


def test_two_tensors_in_a_list_are_refused_but_other_gradients_are_not(engine, tensor):
    a, b, rate = (tensor(x, True) for x in (1.0, 1.0, 2.0))
    field = lambda t, y: rate * (t > a) + 5.0 * (t > b)  # noqa: E731
    sol = haltode.solve(field, tensor([0.0]), t1=3.0, jump_t=[a, b], engine=engine)
    same_gradients(sol.y, 2 * rate[None] + 10, rate)
    with pytest.raises(HaltodeError, match="share a time"):
        grads(sol.y, b)


@every_mode
def test_a_row_may_be_padded_with_its_last_time(engine, tensor, mode):
    starts, rates = tensor([[0.5, 1, 2], [1.5, 1.5, 1.5]]), tensor([[1.0, 2, 3], [4, 0, 0]])
    close(mode(lambda s: infused(engine, s, rates, s))(starts), -rates)


@every_mode
def test_one_jump_may_be_listed_twice(engine, tensor, mode):
    rates = tensor([[2.0, 5.0]])
    run = lambda s: infused(engine, s, rates, torch.cat([s, s.flip(1)], 1))  # noqa: E731
    close(mode(run)(tensor([[1.0, 2.0]])), -rates)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("method", [{}, {"method": "rk4", "dt": 0.02}], ids=["tsit5", "rk4"])
def test_a_jump_and_a_dose_at_one_time_each_get_their_gradient(solve, tensor, sign, method):
    start, when = tensor([1.0], True), tensor([1.0], True)
    sol = solve(
        lambda t, y: sign * (2.0 * (sign * t > start) - y),
        tensor([0.0]),
        t1=sign * 2.0,
        jump_t=sign * start,
        event=Impulse(sign * when, tensor([[3.0]])),
        **method,
    )
    same_gradients(sol.y, 2 * (1 - (start - 2).exp()) + 3 * (when - 2).exp(), start, when)


@every_mode
@pytest.mark.parametrize("one_tensor", [False, True])
def test_a_jump_at_a_dose_in_every_mode(engine, tensor, mode, one_tensor):
    def run(s):
        start, dose = s[:1], Impulse(s[:1] if one_tensor else s[1:], tensor([[3.0]]))
        options = {"t1": 2.0, "jump_t": start, "event": dose, "engine": engine, "rtol": 1e-8}
        return haltode.solve(lambda t, y: 2.0 * (t > start) - y, tensor([0.0]), **options).y[0]

    exact = tensor([1.0, 0.0] if one_tensor else [-2.0, 3.0]) / math.e
    close(mode(run)(tensor([1.0, 1.0])), exact, rtol=1e-5)
