"""Gives a build of the kernel awkward work of every kind. test_sanitizers.py runs this."""

import itertools
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import haltode
from haltode.choices import FIXED_STEP_METHODS
from haltode.models.fields import as_field
from haltode.models.nets import ACTIVATIONS, mlp
from haltode.solvers.fused import native
from support import devices

METHODS = ("tsit5", "rk4", "bosh3", "euler", "dopri5", "heun", "radau5", "midpoint", "dop853")
# (batch, state, hidden): around the widths of a vector, a panel and a tile.
SHAPES = [
    *((0, 3, (5,)), (1, 1, ()), (2, 2, (1, 3)), (3, 3, (17,)), (5, 4, (2, 33))),
    *((7, 16, (15,)), (25, 17, (65,)), (53, 2, (16, 16)), (4, 67, (130, 3))),
]


def awkward(batch, dim):
    """States that are not contiguous, with a NaN and an infinity if there is room."""
    x = torch.randn(2 * dim, batch).T[:, ::2]
    if batch > 2:
        x[1, 0], x[-1, -1] = torch.nan, torch.inf
    return x.requires_grad_()


def differentiate(outputs, inputs, status):
    """With gradients that are expanded, then transposed, and then NaN."""
    broken = [1, len(status) - 1] if len(status) > 2 else []
    assert (status == haltode.Status.NONFINITE).nonzero()[:, 0].tolist() == broken
    inputs = [x for x in inputs if x.requires_grad]
    for upstream in (
        [torch.ones(()).expand(y.shape) for y in outputs],
        [torch.randn(y.shape[::-1]).permute(*range(y.ndim)[::-1]).relu() for y in outputs],
    ):
        gradients = torch.autograd.grad(outputs, inputs, upstream, retain_graph=True)
        assert all(g.isfinite().all() for g in gradients)
    upstream = [torch.full_like(y, torch.nan) for y in outputs]
    spoilt = torch.autograd.grad(outputs, inputs, upstream)[0]
    assert spoilt.isnan().any() == (status <= haltode.Status.EVENT).any()


def exercise(number, shape, adjoint):
    (batch, dim, hidden), method = shape, METHODS[(number + number // 9) % len(METHODS)]
    method = "tsit5" if (method, adjoint) == ("radau5", "backprop") else method
    activation = list(ACTIVATIONS)[number // 2 % len(ACTIVATIONS)]
    options = {"method": method, "adjoint": adjoint, "throw": False, "engine": "fused"}
    options |= {"dt": 0.3} if method in FIXED_STEP_METHODS or number % 2 else {}
    options |= {"rtol": 1e-3, "max_steps": 4 if number == 8 else 999}
    torch.set_num_threads(1 + number % 3)

    field = as_field(mlp([dim + 1, *hidden, dim], activation).append(nn.Sigmoid()), time=True)
    field.net[0].weight.data = field.net[0].weight.data.T.contiguous().T
    field.net[0].bias = None
    halting = as_field(
        mlp([dim + 1, *hidden[::-1], 1], activation).append(nn.Softplus()), time=True
    )
    block = haltode.HaltingODE(field, halting, time_dependent=True, t_max=1.4, **options)
    block.requires_grad_(number % 5 > 0)
    x = awkward(batch, dim)
    with torch.no_grad():
        block(x)
    out = block(x)
    differentiate([out.readout, out.state, out.time], [x, *block.parameters()], out.status)

    t0, t1 = torch.randn(2, batch)
    t1[:1] = t0[:1]
    t_eval = torch.randn(batch, 13 * (number % 4)).repeat(1, 2)
    sol = haltode.solve(field, x, t0=t0, t1=t1, t_eval=t_eval, **options)
    differentiate([sol.y, sol.ys, sol.evaluate(0.0)], [x, *field.parameters()], sol.status)
    with_events(field, x, number, options | {"t0": t0, "t1": t1, "t_eval": t_eval})
    with_noise_or_constraints(x, number, options | {"t0": t0, "t1": t1, "t_eval": t_eval})


def with_noise_or_constraints(x, number, options):
    """An SDE for backprop, and otherwise a DAE whose Jacobian is sparse."""
    dim = x.shape[1]

    def field(t, y):
        return y.roll(1, 1).sin() - 2 * y

    if options["adjoint"] == "backprop":
        shared = [lambda t, y: y.cos(), lambda t, y: y.cos()[..., None].expand(-1, -1, 5)]
        own = {"diffusion": shared[number % 2], "calculus": "stratonovich", "method": "heun"}
        own |= {"dt": 0.1, "max_steps": 999}
    else:
        own = {"mass": (torch.arange(dim) % 3 < 2).to(x), "method": "radau5", "max_steps": 999}
    sol = haltode.solve(field, x, **options | own)
    differentiate([sol.y, sol.ys], [x], sol.status)


def with_events(net, x, number, options):
    """A tuple state, resets, impulses, jumps, tables of each kind, and both modes in every time."""
    batch, kind = len(x), ("hold", "linear", "cubic")[number % 3]
    knots, values = torch.rand(batch, 4).add(0.1).cumsum(1) - 1, torch.randn(batch, 4, 2)
    table, level = torch.randn(3, 2), torch.rand(batch)
    inputs = [x, knots, values, table, level, *(options[key] for key in ("t0", "t1", "t_eval"))]
    for tensor in inputs:
        tensor.requires_grad_()

    def run(x, knots, values, table, level, t0, t1, t_eval):
        def field(t, y, args):
            picked = table[(t > 0).long() + (t > 0.3).long()]
            return net(t, y[0]), 2 + (args[0](t) * picked).sum(1).sin() + y[0][:, 0] / 1e9

        events = [
            haltode.Event(
                lambda t, y, a: y[1].abs() - 0.3 - a[1], 1, lambda t, y, a: (y[0], y[1] / 9)
            ),
            haltode.Impulse(
                torch.stack([t0, knots[:, 0], t1, t0], 1),
                values,
                lambda t, y, v: (y[0], y[1] + t * v[:, 0] / 99),
            ),
            lambda t, y, a: torch.stack([t - 1.1, t + 1.1 + table[0, 0] / 9], 1),
        ]
        args, times = (
            (haltode.Interpolant(knots, values, kind), level),
            {"t0": t0, "t1": t1, "t_eval": t_eval},
        )
        sol = haltode.solve(
            field, (x, torch.zeros(batch)), event=events, args=args, jump_t=knots, **options | times
        )
        assert batch < 20 or sol.resets.count.any()
        return [
            y for y in (*sol.y, *sol.ys, sol.t, sol.resets.t.nan_to_num()) if y.requires_grad
        ], sol.status

    outputs, status = run(*inputs)
    differentiate(outputs, inputs, status)
    if options["adjoint"] == "backprop":
        return
    with forward_ad.dual_level():
        duals, _ = run(*(forward_ad.make_dual(x, torch.ones_like(x)) for x in inputs))
        assert all(forward_ad.unpack_dual(y).tangent.isfinite().all() for y in duals)


if __name__ == "__main__":
    if sys.argv[1] == "as_gpu":
        SHAPES = SHAPES[:6]  # Its vectors have one lane, so the wide shapes would only be slow.
        devices.interpret_on_host(pytest.MonkeyPatch(), ("-O0", *devices.SANITIZERS))
    else:
        library = native.NativeLibrary(sys.argv[1])
        native.kernel = lambda dtype: library
    torch.set_default_dtype(getattr(torch, sys.argv[2]))
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    cases = list(itertools.product(("gauss", "quadrature", "backprop"), SHAPES))
    for number, (adjoint, shape) in enumerate(cases):
        exercise(number, shape, adjoint)
    print(f"{len(cases)} cases ran")
