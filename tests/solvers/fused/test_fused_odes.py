"""`solve` on the fused engine: plain ODEs, against closed forms and SciPy."""

import copy
import os
import pickle
import signal
import threading
from functools import partial

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.numerics import close, grads, relative_error, same_gradients
from torch import nn

import haltode
from haltode import Status
from haltode.models.fields import as_field
from haltode.models.nets import mlp

both_adjoints = pytest.mark.parametrize("adjoint", ["gauss", "quadrature"])
TIGHT = {"rtol": 1e-6, "atol": 1e-7}


class Linear(nn.Module):
    """dy/dt = W y + b."""

    def __init__(self, dim=3):
        super().__init__()
        self.layer = nn.Linear(dim, dim)

    def forward(self, t, y):
        return self.layer(y)

    def exact(self, y0, elapsed):
        """(B, N, D) for (B, N), from the exponential of [[W, b], [0, 0]]."""
        top = torch.cat([self.layer.weight, self.layer.bias[:, None]], 1).double()
        flow = torch.matrix_exp(nn.functional.pad(top, (0, 0, 0, 1)) * elapsed[..., None, None])
        start = nn.functional.pad(y0.double(), (0, 1), value=1)
        return (flow @ start[:, None, :, None])[..., :-1, 0].float()


def solve(*args, **options):
    """Under `auto`, which must take the kernel."""
    sol = haltode.solve(*args, **TIGHT | options)
    assert sol.stats.engine == "fused"
    return sol


@both_adjoints
@pytest.mark.parametrize(
    "method",
    [{}, {"method": "rk4", "dt": 0.07}, {"method": "radau5"}],
    ids=["tsit5", "rk4", "radau5"],
)
def test_each_row_has_its_own_span_and_saved_times(adjoint, method):
    field, y0 = Linear(), torch.randn(5, 3, requires_grad=True)
    # Forwards, backwards, not at all, far from zero, and briefly.
    t0 = torch.tensor([0.0, 1.0, 0.3, 1e6, -0.5], dtype=torch.float64)
    t1 = t0 + torch.tensor([1.5, -2.0, 0.0, 1.0, 1e-4])
    # Out of order, repeated, at both ends, and beyond them.
    fractions = torch.tensor([0.7, 0.0, 0.2, 1.0, 0.7, -0.4, 1.3, 0.21])
    t_eval = torch.lerp(t0[:, None], t1[:, None], fractions.double())
    sol = solve(field, y0, t0=t0, t1=t1, t_eval=t_eval, adjoint=adjoint, **method)

    exact = field.exact(y0, (t1 - t0)[:, None] * fractions.clamp(0, 1))
    inputs = y0, *field.parameters()
    same_gradients(sol.y, exact[:, 3], *inputs)
    same_gradients(sol.ys, exact, *inputs)
    same_gradients(sol.ys[:, 2], exact[:, 2], *inputs)  # Nothing that comes later matters.
    same_gradients(sol.evaluate(t_eval[:, :3]), exact[:, :3], *inputs)
    assert torch.equal(sol.t, t1.float())
    assert torch.equal(sol.ys[:, 1], y0)
    assert torch.equal(sol.ys[:, 3], sol.y)
    assert (sol.status.tolist(), sol.event.tolist()) == ([Status.REACHED_END] * 5, [-1] * 5)
    assert (sol.stats.steps[2], sol.stats.evaluations[2]) == (0, 1)
    assert (sol.resets.t.shape, sol.resets.count.tolist()) == ((5, 0), [0] * 5)


@both_adjoints
@pytest.mark.parametrize("span", [(0.0, 2.0), (1.0, -0.5)], ids=["forwards", "backwards"])
def test_a_net_of_state_and_time_agrees_with_scipy_and_finite_differences(adjoint, span):
    field, y0 = as_field(mlp([4, 9, 3], "tanh"), time=True), torch.randn(2, 3, requires_grad=True)
    field.net[0].weight.data *= 4
    inputs, times, weights = [y0, *field.parameters()], np.linspace(*span, 4), torch.randn(2, 4, 3)

    def by_scipy(change):
        y, w1, b1, w2, b2 = (
            x.detach().double().numpy() + d for x, d in zip(inputs, change, strict=True)
        )

        def slope(t, y):
            return (np.tanh(np.c_[y.reshape(2, 3), [t, t]] @ w1.T + b1) @ w2.T + b2).ravel()

        ys = solve_ivp(slope, span, y.ravel(), "DOP853", times, rtol=1e-10, atol=1e-12).y
        return torch.tensor(ys).view(2, 3, 4).mT

    ys = solve(field, y0, t0=span[0], t1=span[1], t_eval=times.tolist(), adjoint=adjoint).ys
    assert relative_error(ys, by_scipy([0] * 5)) < 1e-5
    for i, gradient in enumerate(grads(ys * weights, *inputs)):
        v = torch.randn(gradient.shape).double()
        up, down = (
            by_scipy([h * v.numpy() if j == i else 0 for j in range(5)]) for h in (1e-5, -1e-5)
        )
        difference = ((up - down) * weights).sum() / 2e-5
        close((gradient * v).sum(), difference, rtol=0, atol=2e-5 * gradient.norm().item())


@pytest.mark.parametrize(
    ("options", "bounds"),
    [
        ({}, (0, 1e-5)),
        ({"adjoint": "quadrature"}, (0, 1e-5)),
        ({"adjoint": "quadrature", "method": "rk4", "dt": 0.5}, (0, 1e-5)),
        ({"adjoint": "gauss", "method": "rk4", "dt": 0.5}, (1e-2, 1)),  # Here `dt` sets the error.
    ],
)
def test_the_integral_is_controlled_where_the_steps_are_coarse(options, bounds):
    # The last layer is zero, so nothing moves and the steps are long. Its gradient is still the
    # integral of a sharp step in time: ∫₀¹ tanh(80 (t − 0.3)) dt = 0.4.
    field = as_field(mlp([2, 1, 1], "tanh"), time=True)
    for parameter in field.parameters():
        parameter.data.zero_()
    first, _, last = field.net
    first.weight.data[0, 1], first.bias.data[0] = 80, -24
    sol = solve(field, torch.ones(1, 1), t1=1.0, **options)
    assert sol.stats.steps < 9
    assert bounds[0] <= abs(grads(sol.y, last.weight)[0] - 0.4) < bounds[1]


def test_a_panel_that_the_rest_of_the_path_does_not_excuse_is_taken_out_again():
    """The integrand dies away behind the end, where the backward pass begins."""
    weights = torch.zeros(40, dtype=torch.float64, requires_grad=True)
    rates = 60 + 1j * torch.linspace(5, 60, 40, dtype=torch.float64)

    def field(t, y, args):
        return args[0] * (args[1] * (t - 1)).exp() * (args[2] * (t - 1)).cos()

    options = {"args": (weights, rates.real, rates.imag), "dt": 0.05, "dt_max": 0.05}
    sol = haltode.solve(field, weights.detach(), t1=1.0, rtol=1e-5, engine="fused", **options)
    close(grads(sol.y, weights)[0], ((1 - (-rates).exp()) / rates).real, 1e-5)


def test_saved_times_get_gradients_and_leave_the_steps_alone():
    field, y0 = Linear(), torch.randn(2, 3)
    t, t1 = torch.tensor([1, 0.25, 0], requires_grad=True), torch.tensor([1.0, 0.6])
    sol, plain = solve(field, y0, t1=t1, t_eval=t), solve(field, y0, t1=t1)
    exact = field.exact(y0, t.where(t <= t1[:, None], t1[:, None]))
    same_gradients(sol.ys, exact, t)
    same_gradients(plain.evaluate(t[1]), exact[:, 1], t, *field.parameters())
    assert plain.ys is None
    assert torch.equal(plain.y, sol.y)
    with pytest.raises(ValueError, match="after `t1`"):
        solve(field, y0, t1=1.0).evaluate(1.5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_evaluate_gives_the_solve_that_was_made_whatever_has_changed_since(mode):
    field, y0 = Linear(), torch.randn(2, 3)
    with mode():
        sol = solve(field, y0, t1=1.0, t_eval=[0.4])
    field.layer.weight.data.zero_()
    y0.zero_()
    later = sol.evaluate([0.4])
    assert torch.equal(later, sol.ys)
    assert later.requires_grad == sol.y.requires_grad == (mode is torch.enable_grad)
    assert torch.equal(pickle.loads(pickle.dumps(sol)).y, sol.y)


@pytest.mark.usefixtures("build")
@both_adjoints
@pytest.mark.parametrize("method", ["tsit5", "radau5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_row_depends_on_no_other(adjoint, method, dtype):
    # The wide layer takes another route when few lanes are busy.
    net, batch = mlp([5, 16, 70, 5], "silu").to(dtype), 150
    y0, push, level = (torch.randn(batch, n, dtype=dtype, requires_grad=True) for n in (5, 4, 1))
    t1, t_eval, knots = (
        3 * torch.randn(batch),
        torch.randn(batch, 3),
        torch.rand(batch, 4).cumsum(1),
    )
    event = haltode.Event(lambda t, y, a: y[:, :1] - a[1], reset=lambda t, y, a: y / 2 - a[1].sin())

    def results(rows):
        sol = solve(
            lambda t, y, a: 3 * net(y) + a[0](t)[:, None],
            y0[rows],
            t0=0 * t1[rows],
            t1=t1[rows],
            t_eval=t_eval[rows],
            jump_t=knots[rows],
            args=(haltode.Interpolant(knots[rows], push[rows]), level[rows]),
            event=event,
            adjoint=adjoint,
            method=method,
            rtol=1e-4,
            atol=1e-5,
            throw=False,
        )
        found = grads(sol.ys.sin().sum() + sol.y.sum(), y0, push, level)
        return sol.resets.count, sol.y, sol.ys, *(gradient[rows] for gradient in found)

    together = results(list(range(batch)))
    assert together[0].count_nonzero() > 10
    for rows in ([int(together[0].argmax())], list(range(69, 30, -1))):
        assert all(torch.equal(a, b[rows]) for a, b in zip(results(rows), together, strict=True))


@both_adjoints
def test_failed_rows_keep_their_last_good_state_and_get_no_gradient(adjoint):
    field, y0 = Linear(), torch.randn(3, 3)
    y0[0, 1] = torch.nan
    options = {"t1": torch.tensor([1.0, 9.0, 0.5]), "t_eval": [0.25, 5.0], "adjoint": adjoint}
    options |= {"method": "rk4", "dt": 0.1, "max_steps": 7}
    with pytest.raises(haltode.SolveError, match=r"Rows \[1\] used all 7 steps.*Rows \[0\] became"):
        solve(field, y0.requires_grad_(), **options)

    sol = solve(field, y0, throw=False, **options)
    assert sol.status.tolist() == [Status.NONFINITE, Status.MAX_STEPS, Status.REACHED_END]
    close(sol.t, [0, 0.7, 0.5])
    exact = field.exact(y0[1:], torch.tensor([[0.25, 0.7], [0.25, 0.5]]))
    close(sol.ys[1:], exact)
    inputs = y0, *field.parameters()
    for got, want in zip(grads(sol.ys, *inputs), grads(exact[1], *inputs), strict=True):
        close(got, want)


@pytest.mark.parametrize("method", [{}, {"method": "rk4", "dt": 0.01}], ids=["tsit5", "rk4"])
def test_a_failure_says_if_the_problem_looks_stiff(method):
    field, y0 = Linear(2), torch.ones(1, 2)
    field.layer.weight.data = torch.tensor([[-1e5, 1e5], [0, -1]])
    with pytest.raises(haltode.SolveError, match=r"Rows \[0\] look stiff: try method='radau5'"):
        solve(field, y0, t1=1.0, engine="fused", max_steps=200, **method)
    field.layer.weight.data = torch.tensor([[0.0, 1], [-1, 0]])
    with pytest.raises(haltode.SolveError, match="used all 200 steps") as caught:
        solve(field, y0, t1=1e4, engine="fused", max_steps=200, **method)
    assert "stiff" not in str(caught.value)


def stiff_pair():
    """The first entry chases the second, a million times faster than that decays."""
    field = Linear(2)
    field.layer.weight.data = torch.tensor([[-1e6, 1e6], [0, -1]])
    field.layer.bias.data = torch.tensor([0, 0.5])
    return field, torch.tensor([[3.0, 1.0], [-1.0, -2.0]], requires_grad=True)


@both_adjoints
def test_radau5_solves_a_stiff_problem_in_few_steps(adjoint):
    (field, y0), t = stiff_pair(), torch.tensor([0.3, 1.0])
    sol = solve(field, y0, t1=1.0, t_eval=t, method="radau5", adjoint=adjoint, rtol=1e-5, atol=1e-6)
    assert (sol.stats.steps < 60).all()
    same_gradients(sol.ys, field.exact(y0, t.expand(2, 2)), y0, *field.parameters())


def test_the_gradient_in_a_time_is_not_read_from_a_stiff_field():
    (field, y0), t = stiff_pair(), torch.tensor([0.3], requires_grad=True)
    options = {"t1": 0.4, "method": "radau5", "rtol": 1e-4, "atol": 1e-4}
    states = solve(field, y0, **options).evaluate(t)
    same_gradients(states, field.exact(y0, t.expand(2, 1)), t, field.layer.bias, rtol=2e-3)
    assert solve(field, y0[:0], t_eval=t, **options).ys.shape == (0, 1, 2)


def test_a_stiff_block_has_the_gradient_of_its_stop():
    field, y0 = stiff_pair()
    halting = as_field(nn.Linear(3, 1), time=True)
    halting.net.weight.data.zero_()
    halting.net.bias = rate = nn.Parameter(torch.tensor([0.8]))
    options = {"time_dependent": True, "method": "radau5", "rtol": 1e-5}
    out = haltode.HaltingODE(field, halting, **options)(y0)
    assert out.stats.engine == "fused"
    exact = field.exact(y0, (0.9999 / rate).expand(2, 1))[:, 0]
    same_gradients(out.state, exact, y0, rate, *field.parameters())


@both_adjoints
def test_an_empty_batch_has_zero_gradients(adjoint):
    field = Linear()
    sol = solve(field, torch.empty(0, 3), t1=1.0, t_eval=[0.5, 0.2], adjoint=adjoint)
    assert (sol.ys.shape, sol.evaluate(0.1).shape) == ((0, 2, 3), (0, 3))
    assert not any(g.any() for g in grads(sol.ys, *field.parameters()))


def test_parameters_that_are_not_used_get_zeros():
    field, extra = Linear(), torch.ones(2, requires_grad=True)
    field.spare = nn.Linear(1, 2)
    sol = solve(field, torch.randn(2, 3), t1=1.0, params=[extra, extra, field.layer.bias])
    for states in (sol.y, sol.evaluate(0.5)):
        found = grads(states, *field.parameters(), extra)
        assert [bool(g.any()) for g in found] == [True, True, False, False, False]


def test_lent_weights_get_the_gradient_and_frozen_ones_cost_none():
    class Model(Linear):
        def forward(self, y0):
            return solve(self.field, y0, t1=1.0).y

    model, y0 = Model(), torch.randn(2, 3, requires_grad=True)
    model.field, other = Linear().requires_grad_(False), Linear()
    ones = torch.ones(2, 1)
    same_gradients(model(y0), model.field.exact(y0, ones)[:, 0], y0)
    lent = {f"field.{name}": 1 * p for name, p in other.named_parameters()}
    got = torch.func.functional_call(model, lent, y0)
    same_gradients(got, other.exact(y0, ones)[:, 0], *other.parameters())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"adjoint": "backsolve"}, "not backsolve"),
        ({"adjoint": haltode.Adjoint(checkpoint_every=2)}, "no checkpoints"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_auto_takes_another_engine_for_what_the_kernel_lacks(change, words):
    call = {"field": lambda t, y: -y, "y0": torch.ones(2, 3), "t1": 0.1}
    assert haltode.solve(**call | change).stats.engine == "batched"
    with pytest.raises(ValueError, match=f"cannot run this solve: .*{words}"):
        haltode.solve(**call | change, engine="fused")


def test_the_steps_are_those_of_the_batched_engine():
    field, y0 = as_field(mlp([4, 9, 3], "tanh"), time=True), torch.randn(4, 3)
    options = {"t0": 1.0, "t1": torch.tensor([-3.0, 1.0, 2.0, 6.0]), "rtol": 1e-3, "atol": 1e-3}
    ours = solve(field, y0, **options).stats
    theirs = haltode.solve(
        copy.deepcopy(field).double(), y0.double(), engine="batched", **options
    ).stats
    assert ours.evaluations.tolist() == theirs.evaluations.tolist()


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_ctrl_c_ends_a_solve_that_would_take_for_ever(phase):
    def interrupted(run):
        timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            run()
        timer.join()

    # At rest the forward steps are huge, and it is the adjoint that has to follow every turn.
    turn, y0 = torch.tensor([[0.0, 1.0], [-1.0, 0.0]]), torch.zeros(40, 2, requires_grad=True)
    spin = partial(solve, lambda t, y: y @ turn, t1=1e12, max_steps=10**15)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if phase == "forward":
            interrupted(lambda: spin(torch.ones(40, 2)))
        else:
            interrupted(spin(y0).y.sum().backward)
    finally:
        signal.signal(signal.SIGINT, before)
    close(spin(torch.ones(1, 2), t1=2 * torch.pi).y, 1)
