"""The functions of a solve with one row may treat that row as the whole batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.numerics import TIGHT, close, float64_only, same_gradients
from torch import nn

import haltode
from haltode import Event, Impulse

in_pytorch = pytest.mark.never(engine=["fused"])  # It cannot trace these.
ONES = torch.ones(1, 2, dtype=torch.float64)


def by_stacking(t, y):
    return torch.stack([y[0, 0], y[0, 1]])[None]


def until_late(t, y):
    return y if (t < 0.6).all() else y.mean(0, keepdim=True)


def first_rows_only(t, y):
    out = torch.zeros_like(y)
    out[:4] = y[:4]
    return out


# For one row with y₀ + y₁ = 2 y₀, each of these is y.
AS_Y = {
    "sum": lambda t, y: y.sum() / 2 + 0 * y,
    "first row": lambda t, y: y[0].expand_as(y),
    "len": lambda t, y: y * len(y),
    "len past a threshold": lambda t, y: y if len(y) < 9 else 2 * y,
    "slice": first_rows_only,
    "mean": lambda t, y: y.mean(0, keepdim=True),
    "view": lambda t, y: y.view(-1).flip(0).view_as(y),
    "squeeze": lambda t, y: y.squeeze().flip(0).unsqueeze(0),
    "stack": by_stacking,
    "item": lambda t, y: y * (1 + t.item() - t.detach()[:, None]),
    "float": lambda t, y: y * (1 + float(t) - t.detach()[:, None]),
    "constructor": lambda t, y: y * (1 + torch.tensor([t.detach()[0]]).to(t) - t.detach()[:, None]),
    "closed over": lambda t, y: y * torch.cat([y, ONES.to(y)], 1)[:, 2:],
    "late": until_late,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AS_Y)
@pytest.mark.parametrize("adjoint", ["gauss", "quadrature", "backsolve", "backprop"])
def test_any_way_to_use_the_one_row_gets_its_gradient(device, tensor, name, adjoint):
    k, start, times = tensor(0.7, True), tensor(1.5, True), torch.linspace(0, 1, 90)
    sol = haltode.solve(
        lambda t, y: k * AS_Y[name](t, y),
        start.expand(1, 2),
        t1=1.0,
        t_eval=times,
        adjoint=adjoint,
        rtol=1e-8,
        engine="batched",
    )
    same_gradients(sol.ys[0, :, 0], start * (k * times.to(k)).exp(), k, start, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("options", [{"method": "radau5"}, {"method": "rk4", "dt": 0.01}], ids=str)
def test_a_reduction_in_torchscript_gets_its_gradient(device, tensor, options):
    k, total = tensor(0.5, True), torch.jit.trace(lambda y: y.sum(), tensor([[1.0, 1.0]]))
    y0, options = tensor([[1.0, 2.0]]), options | {"rtol": 1e-8, "engine": "batched"}
    sol = haltode.solve(lambda t, y: -k * y * total(y), y0, t1=1.0, **options)
    same_gradients(sol.y, y0 / (1 + 3 * k), k, rtol=1e-5)


@in_pytorch
@float64_only
def test_a_python_branch_on_the_time_gets_its_gradient(solve, tensor):
    dose = tensor(2.0, True)
    sol = solve(
        lambda t, y: dose + 0 * y if 0.4 < t[0] < 0.5 else 0 * y,
        tensor([0.0]),
        t1=1.0,
        dt_max=0.05,
    )
    same_gradients(sol.y, dose[None] / 10, dose, rtol=1e-5)


def bounce_and_dose(solve, k):
    """y rises at the rate k to a sum of 2, is halved, and at t = 1.7 gains a tenth of its sum."""
    return solve(
        lambda t, y: k / len(y) + 0 * y,
        k.new_zeros(1, 2),
        t1=1.9,
        event=[
            Event(lambda t, y: (y.sum() - 2).view(1), 1, lambda t, y: y / y.sum()),
            Impulse([1.7], k.new_full((1, 1), 0.1), lambda t, y, share: y + share[0] * y.sum()),
        ],
    ).y[0, 0]


def after_bounce_and_dose(k):
    return 1.2 * (1.7 * k - 0.5) + 0.2 * k


@in_pytorch
def test_events_resets_and_impulses_may_sum_over_the_row(solve, tensor):
    k = tensor(0.65, True)
    same_gradients(bounce_and_dose(solve, k), after_bounce_and_dose(k), k)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev, torch.func.vmap])
def test_transforms_keep_the_solves_of_one_row_apart(device, tensor, transform):
    def solved(y0):
        def field(t, y):
            return -y * y.sum() * (1 + 0 * t.item())

        return haltode.solve(field, y0.view(1, -1), t1=1.0, engine="batched", **TIGHT).y[0]

    y0 = tensor([1.0, 2.0, 0.5])
    close(transform(solved)(y0), transform(lambda y: y.view(-1) / (1 + y.sum()))(y0))


def test_forward_mode_passes_through_events_that_sum_over_the_row(device, tensor):
    def solve(*args, **options):
        return haltode.solve(*args, engine="batched", **TIGHT | options)

    close(torch.func.jacfwd(lambda k: bounce_and_dose(solve, k))(tensor(0.65)), 2.24)


def test_a_halting_unit_may_sum_over_the_row(device, tensor):
    k, x = tensor(0.5, True), tensor([[1.0, 2.0]])
    options = {"engine": "batched", "method": "rk4", "dt": 0.01, "eps": 1e-9}
    out = haltode.HaltingODE(lambda x: k * x, lambda x: x.sum().view(1), **options)(x)
    same_gradients(out.time, (1 + k[None] / 3).log() / k, k, rtol=1e-5)


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_a_diffusion_may_sum_over_the_row(device, tensor, method):
    # The path has a corner at the end of each step, so these times are within steps.
    k, times = tensor(0.3, True), tensor([0.25, 0.55, 0.75], True)

    def path(total):
        options = {"method": method, "dt": 0.1, "seed": 1, "t_eval": times}
        y0 = tensor([[1.0, 2.0]])
        return haltode.solve(
            lambda t, y: -y, y0, t1=1.0, diffusion=lambda t, y: k * y / total(y), **options
        ).ys

    same_gradients(path(torch.sum), path(lambda y: y.sum(1, keepdim=True)), k, times)


def test_dropout_goes_with_a_field_of_one_row(device, tensor):
    k = tensor(0.5, True)
    y = haltode.solve(
        lambda t, y: F.dropout(k * y) * (1 + 0 * t.item()), tensor([[1.0] * 12]), t1=1.0, **TIGHT
    ).y
    same_gradients(y, ((y > 2) * 2 * k).exp(), k)


def test_a_row_wise_field_is_still_called_on_many_times_at_once(device, tensor):
    net, sizes = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)).to(tensor(0.0)), []

    def field(t, y):
        sizes.append(len(y))
        assert not y.isnan().any()
        return net(y)

    haltode.solve(field, tensor([[1.0, 2.0]]), t1=5.0, engine="batched").y.sum().backward()
    assert max(sizes) >= 10


@pytest.mark.parametrize("adjoint", ["gauss", "backsolve"])
def test_the_stand_ins_take_a_field_that_sums_and_branches(device, tensor, adjoint):
    k, late = tensor(0.5, True), tensor(2.0, True)

    def func(t, y):
        return -y * y.sum() * (late if 0.4 < t < 0.41 else k)

    y0, options = tensor([1.0, 2.0]), {"jump_t": tensor([0.4, 0.41])}
    ys = haltode.odeint(func, y0, tensor([0.0, 1.0]), adjoint=adjoint, options=options, **TIGHT)
    same_gradients(ys[1], y0 / (1 + 3 * (0.99 * k + 0.01 * late)), k, late)


def test_the_stand_ins_take_an_event_that_reuses_its_buffer(device, tensor):
    buffer = tensor([0.0])
    t, _ = haltode.odeint(
        lambda t, y: torch.ones_like(y),
        tensor([0.0]),
        tensor([0.0, 1.0]),
        event_fn=lambda t, y: buffer.copy_((y.detach() - 2).square() - 0.01),
        adjoint="gauss",
    )
    assert math.isclose(t, 1.9, rel_tol=1e-6)
