"""Functions that mix several rows get the right value or an error, and row-wise ones no error."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support.numerics import TIGHT, close, grads, same_gradients
from torch import nn

import haltode
from haltode import Event, Impulse

solve = partial(haltode.solve, engine="batched")
refused = partial(pytest.raises, haltode.HaltodeError, match="mixes the rows")
RK4 = {"method": "rk4", "dt": 0.02}

BRIEFLY = {
    "a branch on the first time": lambda t, y: 1.0 if 0.71 < t[0] < 0.74 else 0.0,
    "a mask of the first time": lambda t, y: (t[0] > 0.71) & (t[0] < 0.74),
    "any row's time": lambda t, y: float(((t > 0.71) & (t < 0.74)).any()),
    "the first state": lambda t, y: (y[0] > 3.0) & (y[0] < 3.2),
    "a sum": lambda t, y: ((t > 0.71) & (t < 0.74)) * y.sum() / 100,
    "a shift": lambda t, y: (((t > 0.71) & (t < 0.74)) * y).roll(1, 0) / 100,
    "a late size": lambda t, y: (t > 0.7) / len(y) if (t > 0.7).any() else 0.0,
    "NumPy": lambda t, y: float(0.71 < np.asarray(t.cpu())[0] < 0.74),
}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 8, 300])
@pytest.mark.parametrize("name", BRIEFLY)
def test_mixing_for_a_short_while_is_refused(device, tensor, name, rows):
    y0 = torch.linspace(0.1, 5, rows).to(tensor(0.0))
    with refused():
        solve(lambda t, y: -(y**3) + BRIEFLY[name](t, y), y0, t1=1.0, rtol=1e-6, dt_max=0.02)


@pytest.mark.parametrize("part", ["event", "reset", "apply", "diffusion", "halting"])
def test_every_kind_of_function_is_checked(device, tensor, part):
    def mixed(t, y, *_):
        return y - 3 + (t > 0.5) * (t + y).mean() / 10

    y0 = tensor([1.0, 1.2, 1.4])
    options = {
        "event": {"event": mixed},
        "reset": {"event": Event(lambda t, y: y - 3, reset=mixed)},
        "apply": {"event": Impulse(tensor([[0.6], [0.7], [0.8]]), tensor([[0.0]]), mixed)},
        "diffusion": {"diffusion": mixed, "dt": 0.1, "event": lambda t, y: y - 30},
    }
    block = haltode.HaltingODE(lambda t, y: y, lambda t, y: mixed(t, y) ** 2 / 9, engine="batched")
    block.time_dependent = True
    with refused(match=f"`{part}` mixes the rows"):
        block(y0) if part == "halting" else solve(lambda t, y: y, y0, t1=2.0, **options[part])


def frozen_from_16(t, y):
    slope = -y
    slope[16:] = 0
    return slope


BY_SIZE = {
    "len": (lambda t, y: -y / len(y), [1 / 20] * 20),
    "shape": (lambda t, y: -y * torch.tensor(y.shape[0] ** -1), [1 / 20] * 20),
    "ones": (lambda t, y: -y / torch.ones_like(t).sum(), [1 / 20] * 20),
    "slice": (frozen_from_16, [1] * 16 + [0] * 4),
    "places": (lambda t, y: -y * torch.arange(len(y)).to(y) / 8, [i / 8 for i in range(20)]),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_the_size_of_the_batch_is_right_in_step_and_refused_otherwise(device, tensor, name):
    (field, rates), k, y0 = BY_SIZE[name], tensor(1.0, True), tensor([1.0] * 20)
    run = partial(solve, lambda t, y: k * field(t, y), y0, t1=1.0)
    times = tensor([0.33, 0.5], True)
    sol = run(adjoint="backprop", t_eval=times, **RK4)
    same_gradients(sol.ys, (-k * tensor(rates)[:, None] * times).exp(), k, times, rtol=1e-5)
    for options in ({}, RK4, {"adjoint": "backprop"}):
        with refused():
            run(**options)
    with torch.no_grad(), refused():
        run(t1=torch.linspace(1, 2, 20), **RK4)


def test_rows_in_step_are_refused_once_one_of_them_fails(device, tensor):
    def field(t, y):
        return torch.where(y > 2, math.nan, 2 / len(y))

    with refused():
        solve(field, tensor([0.0, 1.7]), t1=1.0, throw=False, **RK4)


def test_rows_with_jumps_of_their_own_are_not_in_step(device, tensor):
    with refused():
        solve(lambda t, y: y.mean(0) - y, tensor([0.0, 2.0]), t1=1.0, jump_t=[[0.3], [0.7]], **RK4)


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacfwd])
def test_transforms_keep_each_batch_in_step_apart(device, tensor, transform):
    def solved(y0):
        return solve(lambda t, y: y.mean(0) - y, y0, t1=1.0, **RK4).y

    y0 = tensor([[0.0, 2.0], [5.0, 1.0], [3.0, 4.0]])
    exact = transform(lambda y: y.mean(0) + (y - y.mean(0)) / math.e)(y0)
    close(transform(solved)(y0), exact)


@pytest.mark.parametrize("adjoint", ["gauss", "backprop"])
@pytest.mark.parametrize("hidden_by", ["a weight of zero", "equal rows"])
def test_mixing_that_only_the_gradient_would_show_is_refused(device, tensor, adjoint, hidden_by):
    coupling, y0 = tensor(0.0, True), tensor([0.0, 1.0, 5.0])
    if hidden_by == "equal rows":
        coupling, y0 = tensor(1.0), tensor([1.0] * 3, True)
    with refused():
        solve(lambda t, y: coupling * y.mean(0) - y / 2, y0, t1=1.0, adjoint=adjoint)


@pytest.mark.slow
def test_the_first_time_of_rows_in_step_gives_no_wrong_gradient(device, tensor):
    dose = tensor(0.0, True)
    sol = solve(
        lambda t, y: dose * (0.3 < t[0] < 0.32) - y,
        tensor(range(200)),
        t1=1.0,
        method="rk4",
        dt=0.01,
    )
    with refused():
        sol.y.sum().backward()


def with_assertion(t, y):
    assert not y.isnan().any()
    assert torch.isfinite(t).all()
    return -y


def with_masks(t, y):
    slope, large = -y, y.sum(1) > 1
    if large.any():
        slope[large] = -y[large]
    return slope


def by_iteration(t, y):
    x = torch.zeros_like(y)
    while (x - y).abs().max() > 1e-5:
        x = (x + 99 * y) / 100
    return -x


def with_log(t, y):
    with_log.entries = y.isnan().any(), t[0].item(), y.abs().max().item()
    return -y


# Each of these is −y.
ROW_WISE = {
    "assertion": with_assertion,
    "log": with_log,
    "shape": lambda t, y: torch.zeros_like(y[0]) - y * y.new_ones(y[0].shape, dtype=t[0].dtype),
    "times zero": lambda t, y: 0 * y[0] - y,
    "masks": with_masks,
    "iteration": by_iteration,
    "loop": lambda t, y: torch.stack([-row for row in y]),
    "shifted": lambda t, y: -((y - y.max()) + y.max()),
    "size as a shape": lambda t, y: -y.reshape(len(y), -1) + torch.zeros(len(y), 1).to(y),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_functions_raise_no_alarm(device, name, dtype):
    k = torch.tensor(1.0, dtype=dtype, device=device, requires_grad=True)
    y0, function = torch.linspace(1, 3, 10).to(k).detach().view(5, 2), ROW_WISE[name]
    sol = solve(
        lambda t, y: k * function(t, y),
        y0,
        t1=9.0,
        event=lambda t, y: function(t, y)[:, 0] + 0.5,
        rtol=1e-6,
    )
    same_gradients(sol.t, (2 * y0[:, 0]).log() / k, k, rtol=1e-4)


@pytest.mark.slow
def test_rounding_near_an_equilibrium_raises_no_alarm(device):
    net = nn.Sequential(nn.Linear(24, 200), nn.Tanh(), nn.Linear(200, 24)).to(device)

    def field(t, y, log):
        log(y.abs().max().item())
        return net(y) - net(torch.zeros(1, 24, device=device)) - y

    y0 = torch.randn(20, 24, device=device) * torch.logspace(-9, 0, 20, device=device)[:, None]
    sol = solve(partial(field, log=id), y0.requires_grad_(), t1=30.0, atol=1e-7)
    assert sol.y.abs().max() < 1e-5
    assert grads(sol.y, y0)[0].abs().max() < 1e-3


def test_a_reset_may_be_random(device, tensor):
    def reset(t, y):
        return torch.rand_like(y).bernoulli() / 2

    sol = solve(
        lambda t, y: 1 + 0 * y,
        tensor([0.0] * 40),
        t1=1.2,
        event=Event(lambda t, y: y - 1, 1, reset),
    )
    close(sol.y, 0.2 + (sol.y > 0.5) / 2)
    assert 5 < (sol.y > 0.5).sum() < 35


def test_a_row_wise_field_costs_two_calls_more_than_its_evaluations(device, tensor):
    calls = []

    def field(t, y):
        calls.append(len(y))
        return -y

    with torch.no_grad():
        sol = solve(field, tensor([1.0, 2.0, 3.0, 4.0]), t1=1.0, **TIGHT)
    assert len(calls) <= sol.stats.evaluations.max() + 2
