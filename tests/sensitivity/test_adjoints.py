"""What tells the adjoints apart: second derivatives, memory, stability and their own settings."""

import gc
import math
import weakref

import psutil
import pytest
import torch
from support.numerics import close, falling, float64_only, grads, make_block, relative_error, rising
from torch import nn

import haltode
from haltode import Adjoint, Event

backprop_only = pytest.mark.only(adjoint=["backprop"])


def derivatives(output, x):
    (first,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return first, torch.autograd.grad(first.sum(), x)[0]


@backprop_only
def test_the_second_derivative_of_a_stop_time(solve, tensor):
    theta = tensor(1.0, True)
    sol = solve(lambda t, y: theta * y, tensor([1.0]), t1=5.0, event=lambda t, y: y - math.e)
    close(torch.stack([sol.t[0], *derivatives(sol.t, theta)]), [1, -1, 2])


@backprop_only
@pytest.mark.parametrize("end", [0.0, 1.5])
def test_the_second_derivative_in_the_end_time(setup, solve, tensor, end):
    t1 = tensor(end, True)
    sol = solve(lambda t, y: -2 * y, tensor([1.0]), t1=t1)
    exact = math.exp(-2 * end) * tensor([-2, 4])
    close(torch.stack(derivatives(sol.y, t1)), exact, rtol=1e-5 if setup.double else 1e-2)


@backprop_only
@float64_only
def test_gradgradcheck_passes_through_a_bounce_a_jump_and_a_stop(solve, tensor):
    def run(y0, gravity, s):
        def field(t, y):
            return torch.stack([y[:, 1], -gravity * torch.where(t < s, 1, 2) - y[:, 1].sin()], 1)

        events = [
            Event(lambda t, y: y[:, 0], reset=lambda t, y: y * tensor([1, -0.9])),
            Event(lambda t, y: y[:, 1] ** 3 + y[:, 1] - 0.1 * gravity, -1),
        ]
        options = {"method": "rk4", "dt": 0.11, "jump_t": s[None], "t_eval": [0.4]}
        sol = solve(field, y0, t1=3.0, event=events, **options)
        assert (sol.resets.count, sol.event) == (1, 1)
        return torch.cat([sol.y.flatten(), sol.t, sol.ys.flatten()])

    inputs = tensor([[0.3, -0.2]], True), tensor(1.0, True), tensor(0.25, True)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.never(adjoint=["backprop"])
def test_the_others_refuse_second_derivatives(solve, tensor):
    y0 = tensor([1.0], True)
    (first,) = torch.autograd.grad(solve(lambda t, y: y, y0, t1=1.0).y, y0, create_graph=True)
    close(first, math.e)
    with pytest.raises(RuntimeError, match=r"first derivatives only.*adjoint='backprop'"):
        torch.autograd.grad(first * y0, y0)


@pytest.mark.slow
@pytest.mark.only(adjoint=["gauss"], dtype=[torch.float64])
@pytest.mark.parametrize("name", ["gauss", "quadrature"])
@pytest.mark.never(engine=["fused"])  # It has no checkpoints.
def test_checkpoints_change_neither_the_steps_nor_the_gradient(setup, tensor, name):
    net, y0 = setup.put(nn.Linear(2, 2)), tensor([[1.0, 0.0], [0.0, 2.0], [0.1, 0.1]], True)

    def run(every):
        sol = haltode.solve(
            lambda t, y: (3 * net(y)).sin(),
            y0,
            t1=6.0,
            t_eval=[1.0, 2.0],
            event=lambda t, y: y.norm(dim=1) - 3,
            **setup.loose | {"rtol": 1e-7, "adjoint": Adjoint(name, checkpoint_every=every)},
        )
        return sol.stats.steps, sol.y, *grads(sol.y.sum() + sol.ys.sum(), y0, net.weight)

    whole = run(None)
    for every in (1, 5):
        steps, *others = run(every)
        assert torch.equal(steps, whole[0])
        assert all(relative_error(*pair) < 1e-6 for pair in zip(others, whole[1:], strict=True))


def bytes_kept_for_the_backward_pass(adjoint, steps):
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    y0 = torch.ones(8, 500, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        sol = haltode.solve(
            lambda t, y: -y,
            y0,
            t1=1.0,
            method="rk4",
            dt=1 / steps,
            adjoint=adjoint,
            engine="batched",
        )
    close(grads(sol.y, y0)[0], 1 / math.e)
    return sum(storages.values()) / y0.nbytes


def test_what_each_adjoint_keeps_is_what_the_manual_says():
    assert bytes_kept_for_the_backward_pass("gauss", 100) == pytest.approx(4 * 100, rel=0.05)
    assert bytes_kept_for_the_backward_pass("backsolve", 100) < 3.1
    checkpointed = Adjoint("gauss", checkpoint_every=10)
    assert bytes_kept_for_the_backward_pass(checkpointed, 100) == pytest.approx(11, rel=0.05)


@pytest.mark.only(adjoint=["backsolve"], dtype=[torch.float64])
def test_backsolve_warns_when_it_cannot_retrace_the_path(setup, tensor):
    k = tensor([0.5, 30.0], True)
    sol = haltode.solve(
        lambda t, y, k: k * (1 - y), tensor([0.0, 0.0]), t1=1.0, args=k, **setup.loose
    )
    with pytest.warns(UserWarning, match=r"Rows \[1\] did not retrace"):
        close(grads(sol.y, k)[0][0], math.exp(-0.5), rtol=1e-3)


@pytest.mark.never(adjoint=["backprop", "checkpointed"])
def test_the_backward_pass_may_have_its_own_tolerances(setup, tensor):
    # At rest the forward pass is exact at any tolerance, and the adjoint turns at rate 10.
    field, halting = (setup.put(nn.Linear(2, n)) for n in (2, 1))
    turn = tensor([[0.0, 10.0], [-10.0, 0.0]])
    field.load_state_dict({"weight": turn, "bias": tensor([0, 0])})
    halting.load_state_dict({"weight": tensor([[0, 0]]), "bias": tensor([0])})

    def error(adjoint):
        x0, options = tensor([[0.0, 0.0]], True), setup.loose | {"adjoint": adjoint}
        block = haltode.HaltingODE(field, halting, t_max=1.0, rtol=1e-2, atol=1e-2, **options)
        return relative_error(grads(block(x0).state[:, 0], x0)[0][0], torch.matrix_exp(turn)[0])

    assert error(Adjoint(setup.adjoint, rtol=1e-6, atol=1e-7)) < 2e-5
    assert error(setup.adjoint) > 1e-3


@pytest.mark.parametrize("backward", [False, True])
def test_a_solve_is_freed_without_the_cycle_collector(setup, solve, tensor, backward):
    net, y0 = setup.put(nn.Linear(2, 2)), tensor([[1.0, 0.0]], True)
    alive = weakref.ref(net), weakref.ref(y0)
    field = lambda t, y, net=net: falling(2.0)(t, y) + 0 * net(y)  # noqa: E731
    event = Event(lambda t, y: y[:, 0], reset=lambda t, y: -y)
    gc.disable()
    try:
        sol = solve(field, y0, t1=1.5, event=event, t_eval=[0.5], jump_t=[0.7])
        if backward:
            (sol.y.sum() + sol.ys.sum() + sol.evaluate(1.2).sum()).backward()
        del net, y0, field, sol
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"engine": "fused"}, id="fused"),
        pytest.param({"adjoint": "gauss"}, id="gauss"),
        *(
            pytest.param(options, id=name, marks=pytest.mark.exhaustive)
            for name, options in {
                "quadrature": {"adjoint": "quadrature"},
                "backsolve": {"adjoint": "backsolve"},
                "backprop": {"adjoint": "backprop"},
                "checkpoints": {"adjoint": Adjoint(checkpoint_every=1)},
                "torchdiffeq": {"engine": "torchdiffeq"},
                "sde": {"diffusion": rising, "engine": "auto"},
            }.items()
        ),
    ],
)
def test_memory_stays_flat_over_a_thousand_solves(options):
    # A leak of one input for each solve would be 32 MB.
    x, k = torch.randn(1024, 8), torch.tensor(0.1, requires_grad=True)
    options = {"method": "euler", "dt": 0.25, "engine": "batched"} | options
    fused = make_block(8, t_max=0.5, **options) if options.get("engine") == "fused" else None

    def run(solves):
        for i in range(solves):
            y = (
                fused(x).state
                if fused
                else haltode.solve(lambda t, y: k * y, x, t1=0.5, **options).y
            )
            if i % 2:
                y.sum().backward()
        return psutil.Process().memory_info().rss

    gc.disable()
    try:
        before = run(50)
        assert run(1000) - before < 8e6
    finally:
        gc.enable()
