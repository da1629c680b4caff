"""The continuous adjoints, as autograd Functions over one segment of a solve in PyTorch.

All three solve only the adjoint a of the state backwards; the parameters never enter an ODE. They
differ in where y comes from, and in how they integrate aᵀ ∂f/∂θ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode._torch import Gradients, hooks_suspended, run_eagerly, vjp
from haltode.core.functions import FIELD_CHANGED
from haltode.core.solution import Status
from haltode.core.system import Rows, States, System, Times
from haltode.sensitivity.failures import no_slope, without_failed_rows
from haltode.sensitivity.first_order import first_order
from haltode.sensitivity.parameters import ModuleWeights, add_gradients, used_by
from haltode.solvers.batched.adjoints.adjoint_solve import (
    StopTimes,
    constant_adjoints,
    solve_adjoint,
)
from haltode.solvers.batched.adjoints.integral import (
    Integrator,
    integrate_afterwards,
    integrate_each_step,
)
from haltode.solvers.batched.adjoints.saves import has_many_saves, move_to_steps
from haltode.solvers.batched.adjoints.switches import with_switches
from haltode.solvers.batched.dense import TensorRecord
from haltode.solvers.batched.integrate import SavedStates, SegmentResult, with_tape
from haltode.solvers.batched.radau import path_velocity

_PLACEHOLDER = torch.empty(0, device="cpu")


@dataclass(frozen=True)
class SolvedSegment(TensorRecord):
    """A segment that has been solved without autograd, and is now to be given its gradient."""

    result: SegmentResult
    saved: SavedStates
    weights: ModuleWeights
    detach_time: bool  # Treat each event's time as a constant.
    used: set[int]  # the places of the parameters that the field is known to use at the start


class _ContinuousAdjoint(torch.autograd.Function):
    """(solved segment, y0, t0, t1, saved times, *args, *params) → (y, t, saved states)."""

    @staticmethod
    def forward(ctx: Any, solved: SolvedSegment, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tensors: list[Tensor] = []

        def take_out(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return _PLACEHOLDER

        # Autograd frees saved tensors after the backward pass, and notices if any was modified.
        ctx.solved = solved.map(take_out)
        # Saved-tensor hooks may hand back copies, and the field uses the originals.
        ctx.ends, ctx.inputs = inputs[:4], inputs[4:]
        ctx.save_for_backward(*tensors, *ctx.inputs)
        return solved.result.y.detach(), solved.result.t.detach(), solved.saved.y.detach()


class GaussAdjoint(_ContinuousAdjoint):
    """Reads y from the tape, and integrates over each backward step by Gauss–Legendre."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, integrate_each_step, upstream, taped=True)


class QuadratureAdjoint(_ContinuousAdjoint):
    """Keeps the dense output of a too, then integrates over it by adaptive Gauss–Kronrod."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, integrate_afterwards, upstream, taped=True)


class BacksolveAdjoint(_ContinuousAdjoint):
    """Solves y backwards beside a, and so keeps no steps at all."""

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, integrate_each_step, upstream, taped=False)


ADJOINTS = {"gauss": GaussAdjoint, "quadrature": QuadratureAdjoint, "backsolve": BacksolveAdjoint}


def _backward(
    ctx: Any, integrator: Integrator, upstream: Sequence[Tensor], taped: bool
) -> tuple[Tensor | None, ...]:
    gradients = partial(_gradients, ctx, integrator, taped)
    return None, *first_order(gradients, upstream, (*ctx.ends, *ctx.inputs))


def _gradients(ctx: Any, integrator: Integrator, taped: bool, *upstream: Tensor) -> Gradients:
    saved = iter(ctx.saved_tensors)
    solved: SolvedSegment = ctx.solved.map(lambda _: next(saved).detach())
    result, needed = solved.result, ctx.needs_input_grad[1:]
    system, settings = result.segment.system, result.segment.settings

    # Detached, `args` are leaves like the parameters, and get their gradients the same way.
    data, params = ctx.inputs[: len(system.data)], ctx.inputs[len(system.data) :]
    data = tuple(x.detach().requires_grad_(x.requires_grad) for x in data)
    leaves = [x for x, need in zip((*data, *params), needed[4:], strict=True) if need]
    system = replace(system, data=data, in_step=False)
    result = replace(result, segment=replace(result.segment, system=system))

    with torch.autocast(result.y.device.type, enabled=False), solved.weights.restored():
        _check_field_is_unchanged(result, params, solved.used)
        solved = replace(solved, result=with_tape(result) if taped else result)
        pull_back = partial(_pull_back, solved, integrator, leaves, needed)
        owners = (None, None, solved.saved.rows)
        with hooks_suspended(leaves):
            gradients = without_failed_rows(
                pull_back, upstream, result.status, settings.throw, system.rows, owners
            )
    of_leaves = iter(gradients[4:])
    return [*gradients[:4], *(next(of_leaves) if need else None for need in needed[4:])]


def _pull_back(
    solved: SolvedSegment,
    integrator: Integrator,
    leaves: Sequence[Tensor],
    needed: Sequence[bool],
    grad_y: States,
    grad_t: Times,
    grad_saved: States,
) -> Gradients:
    """The gradients of y0, t0, t1, the saved times and the leaves."""
    result, saved, segment = solved.result, solved.saved, solved.result.segment
    a = grad_y.clone(memory_format=torch.contiguous_format)
    grad_t0, grad_t1, grad_times = (torch.zeros_like(t) for t in (result.t, result.t, saved.t))
    gradients: Gradients = [torch.zeros_like(leaf) for leaf in leaves]

    # Rows that the loss ignores are never evaluated again. Failed rows are among them.
    fired = (result.status == Status.EVENT) & (not solved.detach_time)
    movable = fired | ((result.status == Status.REACHED_END) & needed[2])
    if len(rows := (movable & ((grad_y != 0).any(1) | (grad_t != 0))).nonzero()[:, 0]):
        t, y, fired = result.t[rows], result.y[rows], fired[rows]
        velocity = velocity_along(result, rows, t, result.off_surface("stop", rows, t, y))
        dloss_dt = (grad_y[rows] * velocity).sum(1) + grad_t[rows].to(y.dtype)
        grad_t1[rows] = dloss_dt.masked_fill(fired, 0).to(t.dtype)
        if len(some := rows[fired]):
            at_event = t[fired], y[fired], result.event[some], velocity[fired], dloss_dt[fired]
            jump, cotangents = _event_correction(segment.system.take(some), leaves, *at_event)
            a[some] += jump
            gradients = add_gradients(gradients, cotangents)

    matters = (a != 0).any(1)
    matters[saved.rows[(grad_saved != 0).any(1)]] = True
    result = with_switches(result, matters.nonzero()[:, 0])

    # The adjoint jumps by ∂L/∂ys at each saved time.
    stops, jumps = saved, grad_saved
    if has_many_saves(result, saved):
        stops, jumps, cotangents = move_to_steps(result, integrator, leaves, saved, grad_saved)
        gradients = add_gradients(gradients, cotangents)
    at_start = stops.t == segment.t0[stops.rows]
    at_stop = (stops.t == result.t[stops.rows]) & ~at_start
    a.index_add_(0, stops.rows[at_stop], jumps[at_stop])
    tstops = StopTimes.plan(result, stops, ~(at_start | at_stop), jumps)
    steps = solve_adjoint(result, stops, tstops, a, dense=bool(leaves))
    cotangents = integrator(result, leaves, steps, constant_adjoints(result, tstops, a))
    a.index_add_(0, stops.rows[at_start], jumps[at_start])

    if needed[1] and len(rows := (a != 0).any(1).nonzero()[:, 0]):
        start = result.off_surface("start", rows, segment.t0[rows], segment.y0[rows])
        velocity = segment.system.take(rows)(*start)
        grad_t0[rows] = -(a[rows] * velocity).sum(1).to(grad_t0.dtype)
    if needed[3] and len(which := (grad_saved != 0).any(1).nonzero()[:, 0]):
        t = saved.t[which]
        velocity = velocity_along(result, saved.rows[which], t, (t, saved.y[which]))
        grad_times[which] = (grad_saved[which] * velocity).sum(1).to(grad_times.dtype)
    return [a, grad_t0, grad_t1, grad_times, *add_gradients(gradients, cotangents)]


def velocity_along(
    result: SegmentResult, rows: Rows, t: Times, point: tuple[Times, States]
) -> States:
    """dy/dt along the path at the times `t`, with the field evaluated at `point`."""
    segment, tape = result.segment, result.tape
    system = segment.system.take(rows)
    velocity = system(*point)
    if segment.settings.implicit and tape is not None:
        moved = (t != segment.t0[rows]).nonzero()[:, 0]
        if len(moved):
            steps = tape.around(rows[moved], t[moved])
            inside = (x[moved] for x in point)
            steady = path_velocity(system.take(moved), segment.settings.algebraic, steps, *inside)
            velocity = velocity.index_put((moved,), steady)
    return velocity


def _event_correction(
    system: System,
    leaves: Sequence[Tensor],
    t: Times,
    y: States,
    event: Rows,
    velocity: States,
    dloss_dt: Times,
) -> tuple[States, Gradients]:
    """What to add to ∂L/∂y and to dL/dθ, for rows that were stopped by an event.

    The stop satisfies g(T, y(T), θ) = 0, so moving y or θ also moves T. With `dloss_dt`, the
    derivative ∂L/∂y · f + ∂L/∂T of the loss along the trajectory:

        μ = dloss_dt / (∂g/∂t + ∂g/∂y · f),    a(T) = ∂L/∂y − μ ∂g/∂y,    dL/dθ ∋ −μ ∂g/∂θ.
    """
    with torch.enable_grad():
        t, y = t.to(y.dtype).requires_grad_(), y.requires_grad_()
        g = system.event_value(event, t, y)
    dg_dt, dg_dy = vjp([g], (t, y), [torch.ones_like(g)])
    dg_dy = torch.zeros_like(y) if dg_dy is None else dg_dy
    g_dot = (dg_dy * velocity).sum(1) + (0 if dg_dt is None else dg_dt)
    mu = torch.where(dloss_dt == 0, 0, dloss_dt / g_dot)
    if flat := system.rows[~mu.isfinite()].tolist():
        raise no_slope(flat)
    return -mu[:, None] * dg_dy, vjp([g], leaves, [-mu])


def _check_field_is_unchanged(
    result: SegmentResult, params: Sequence[Tensor], used: set[int]
) -> None:
    """Raise if the field no longer gives the values, or uses the tensors, that it began with."""
    segment = result.segment
    if len(result.y) == 0 or (result.f0 is None and not used):
        return
    with torch.set_grad_enabled(bool(used)), run_eagerly():
        now = segment.system(*result.off_surface("start", slice(None), segment.t0, segment.y0))
    if not used <= used_by(now, params):
        raise RuntimeError(
            "The field no longer uses a tensor that it used in the forward pass, which would get "
            "a gradient of zero. With `functional_call`, pass the module itself as the field."
        )
    if result.f0 is not None:
        check_same_values(now.detach(), result.f0, segment.y0)


def check_same_values(now: States, then: States, y: States) -> None:
    """Raise unless two values of the field at `y` agree."""
    finite = then.isfinite()
    now, then, y = (x.where(finite & y.isfinite(), 0) for x in (now, then, y))
    rounding = 100 * torch.finfo(y.dtype).eps * (1 + y.norm())
    # This is wide enough for reduced-precision products that round differently by batch size.
    if not (now - then).norm() <= 1e-2 * then.norm() + rounding:
        raise RuntimeError(FIELD_CHANGED)
