"""The continuous adjoints, as autograd Functions over one leg of a solve on a PyTorch engine.

All three solve only the adjoint a of the state backwards; the parameters never enter an ODE. They
differ in where z comes from, and in how they integrate aᵀ ∂F/∂θ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity.backward import guarded
from haltode.sensitivity.parameters import used_by
from haltode.sensitivity.quadrature import Integrator, integrate_afterwards, integrate_each_step
from haltode.sensitivity.route import Route
from haltode.sensitivity.stop import correct_for_event
from haltode.sensitivity.sweep import constant_adjoints, sweep
from haltode.sensitivity.vjp import Gradients, add, dot, hooks_suspended
from haltode.sensitivity.weights import Weights
from haltode.solvers.eager import run_eagerly
from haltode.solvers.forward import FIELD_CHANGED, retrace
from haltode.solvers.legs import Run, Saves
from haltode.solvers.radau import steady_slope
from haltode.solvers.records import Record
from haltode.solvers.results import Status
from haltode.solvers.system import Rows, States, Times

_HOLE = torch.empty(0, device="cpu")


@dataclass(frozen=True)
class Solved(Record):
    """A leg that has been solved without autograd, and is now to be given its gradient."""

    run: Run
    saves: Saves
    weights: Weights
    detach_time: bool  # treat each event's time as a constant
    used: set[int]  # the parameters that the field is known to use at the leg's start


class _Adjoint(torch.autograd.Function):
    """(solved, y0, t0, t1, saved times, *args, *params) → (y, t, saved states)."""

    @staticmethod
    def forward(ctx: Any, solved: Solved, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tensors: list[Tensor] = []

        def take_out(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return _HOLE

        # Autograd frees saved tensors after the backward pass, and notices if any was modified.
        ctx.solved = solved.map(take_out)
        # Saved-tensor hooks may hand back copies, and the field uses the originals.
        ctx.inputs = inputs[4:]
        ctx.save_for_backward(*tensors, *ctx.inputs)
        return solved.run.y.detach(), solved.run.t.detach(), solved.saves.y.detach()


class GaussAdjoint(_Adjoint):
    """Reads z from the tape, and integrates over each backward step by Gauss–Legendre."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, integrate_each_step, upstream, taped=True)


class QuadratureAdjoint(_Adjoint):
    """Keeps the dense output of a too, then integrates over it by adaptive Gauss–Kronrod."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, integrate_afterwards, upstream, taped=True)


class BacksolveAdjoint(_Adjoint):
    """Solves z backwards beside a, and so keeps no steps at all."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, integrate_each_step, upstream, taped=False)


ADJOINTS = {"gauss": GaussAdjoint, "quadrature": QuadratureAdjoint, "backsolve": BacksolveAdjoint}


def _backward(
    ctx: Any, integrator: Integrator, upstream: Sequence[Tensor], taped: bool
) -> tuple[Tensor | None, ...]:
    saved = iter(ctx.saved_tensors)
    solved: Solved = ctx.solved.map(lambda _: next(saved).detach())
    run, needed = solved.run, ctx.needs_input_grad[1:]
    system, settings = run.leg.system, run.leg.settings

    # Detached, `args` are leaves like the parameters, and get their gradients the same way.
    data, params = ctx.inputs[: len(system.data)], ctx.inputs[len(system.data) :]
    data = tuple(x.detach().requires_grad_(x.requires_grad) for x in data)
    leaves = [x for x, need in zip((*data, *params), needed[4:], strict=True) if need]
    run = replace(run, leg=replace(run.leg, system=replace(system, data=data)))

    with torch.autocast(run.y.device.type, enabled=False), solved.weights.restored():
        _check_field_is_unchanged(run, params, solved.used)
        if taped and run.tape is None:
            run = retrace(run)
        pull_back = partial(_pull_back, replace(solved, run=run), integrator, leaves, needed)
        owners = (None, None, solved.saves.rows)
        with hooks_suspended(leaves):
            gradients = guarded(
                pull_back, upstream, run.status, settings.throw, system.rows, owners
            )
    of_leaves = iter(gradients[4:])
    return None, *gradients[:4], *(next(of_leaves) if need else None for need in needed[4:])


def _check_field_is_unchanged(run: Run, params: Sequence[Tensor], used: set[int]) -> None:
    """Raise if the field no longer gives the slopes, or uses the tensors, that it began with."""
    if len(run.y) == 0 or (run.first_slope is None and not used):
        return
    with torch.set_grad_enabled(bool(used)), run_eagerly():
        now = run.leg.system(run.leg.t0, run.leg.y0.clone())
    if not used <= used_by(now, params):
        raise RuntimeError(
            "The field no longer uses a tensor that it used in the forward pass, which would get "
            "a gradient of zero. With `functional_call`, pass the module itself as the field."
        )
    if run.first_slope is not None:
        check_same_slopes(now.detach(), run.first_slope, run.leg.y0)


def check_same_slopes(now: States, then: States, y: States) -> None:
    finite = then.isfinite()
    now, then, y = (x.where(finite & y.isfinite(), 0) for x in (now, then, y))
    rounding = 100 * torch.finfo(y.dtype).eps * (1 + y.norm())
    # Wide enough for reduced-precision products that round differently by batch size.
    if not (now - then).norm() <= 1e-2 * then.norm() + rounding:
        raise RuntimeError(FIELD_CHANGED)


def _velocity(run: Run, rows: Rows, t: Times, y: States) -> States:
    """F along the path."""
    system, tape = run.leg.system.take(rows), run.tape
    velocity = system(t, y)
    if run.leg.settings.implicit and tape is not None:
        moved = (t != run.leg.t0[rows]).nonzero()[:, 0]
        if len(moved):
            steps = tape.around(rows[moved], t[moved])
            slopes = steady_slope(system.take(moved), steps, t[moved], y[moved])
            velocity = velocity.index_put((moved,), slopes)
    return velocity


def _pull_back(
    solved: Solved,
    integrator: Integrator,
    leaves: Sequence[Tensor],
    needed: Sequence[bool],
    grad_y: States,
    grad_t: Times,
    grad_saves: States,
) -> Gradients:
    """The gradients of y0, t0, t1, the saved times and the leaves."""
    run, saves, leg = solved.run, solved.saves, solved.run.leg
    a = grad_y.clone(memory_format=torch.contiguous_format)
    grad_t0, grad_t1, grad_times = (torch.zeros_like(t) for t in (run.t, run.t, saves.t))
    gradients: Gradients = [torch.zeros_like(leaf) for leaf in leaves]

    # Rows that the loss ignores are never evaluated again. Failed rows are among them.
    fired = (run.status == Status.EVENT) & (not solved.detach_time)
    movable = fired | ((run.status == Status.REACHED_END) & needed[2])
    if len(rows := (movable & ((grad_y != 0).any(1) | (grad_t != 0))).nonzero()[:, 0]):
        t, y, fired = run.t[rows], run.y[rows], fired[rows]
        velocity = _velocity(run, rows, t, y)
        dloss_dt = dot(grad_y[rows], velocity) + grad_t[rows].to(y.dtype)
        grad_t1[rows] = dloss_dt.masked_fill(fired, 0).to(t.dtype)
        if len(some := rows[fired]):
            stops = t[fired], y[fired], run.event[some], velocity[fired], dloss_dt[fired]
            jump, terms = correct_for_event(leg.system, leaves, some, *stops)
            a[some] += jump
            gradients = add(gradients, terms)

    # a jumps by ∂L/∂ys at each saved time.
    at_start = saves.t == leg.t0[saves.rows]
    at_stop = (saves.t == run.t[saves.rows]) & ~at_start
    a.index_add_(0, saves.rows[at_stop], grad_saves[at_stop])
    route = Route.plan(run, saves, ~(at_start | at_stop), grad_saves)
    path = sweep(run, saves, route, a, dense=bool(leaves))
    gradients = add(gradients, integrator(run, leaves, path, constant_adjoints(run, route, a)))
    a.index_add_(0, saves.rows[at_start], grad_saves[at_start])

    if needed[1] and len(rows := (a != 0).any(1).nonzero()[:, 0]):
        velocity = leg.system.take(rows)(leg.t0[rows], leg.y0[rows])
        grad_t0[rows] = -dot(a[rows], velocity).to(grad_t0.dtype)
    if needed[3] and len(which := (grad_saves != 0).any(1).nonzero()[:, 0]):
        velocity = _velocity(run, saves.rows[which], saves.t[which], saves.y[which])
        grad_times[which] = dot(grad_saves[which], velocity).to(grad_times.dtype)
    return [a, grad_t0, grad_t1, grad_times, *gradients]
