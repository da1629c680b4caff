"""The Gauss and quadrature adjoints, as autograd Functions over either PyTorch engine.

Both solve only the adjoint a of the state backwards; the parameters never enter an ODE. They
differ in how they then integrate aᵀ ∂F/∂θ. SciMLSensitivity.jl defines both.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode.sensitivity import rules
from haltode.sensitivity.backward import guarded
from haltode.sensitivity.integral import ParameterIntegral
from haltode.sensitivity.stop import correct_for_event
from haltode.sensitivity.sweep import AdjointSteps, check_field_is_unchanged, sweep
from haltode.sensitivity.vjp import Gradients, add, dot, hooks_suspended
from haltode.solvers.dense import Steps, Tape
from haltode.solvers.forward import integrate
from haltode.solvers.settings import Settings
from haltode.solvers.system import Rows, States, System, Times

_STEPS_IN_A_KRONROD_PANEL = 8

Integrator = Callable[[System, Sequence[Tensor], Tape, Settings, Iterator[AdjointSteps]], Gradients]


@dataclass(frozen=True)
class Problem:
    system: System
    settings: Settings
    detach_time: bool  # treat each stop time as a constant


class _Ends(NamedTuple):
    """Where each row began and stopped, and why."""

    y0: States
    t0: Times
    y: States
    t: Times
    event: Rows
    status: Rows


class _Adjoint(torch.autograd.Function):
    """(problem, y0, t0, t1, *args, *params) → (y, t, event, status, stats)."""

    @staticmethod
    def forward(
        ctx: Any, problem: Problem, y0: States, t0: Times, t1: Times, *inputs: Tensor
    ) -> tuple[Any, ...]:
        out, tape = integrate(problem.system, y0, t0, t1, problem.settings, record=True)
        # Autograd frees saved tensors after the backward pass, and notices if any was modified.
        steps = (
            () if tape is None else (*vars(tape.steps).values(), tape.order, tape.first, tape.count)
        )
        ctx.save_for_backward(*_Ends(y0, t0, out.y, out.t, out.event, out.status), *steps, *inputs)
        # Saved-tensor hooks may hand back copies, and the field uses the originals.
        ctx.problem, ctx.inputs = problem, inputs
        return out.y.clone(), out.t.clone(), out.event.clone(), out.status.clone(), out.stats


class GaussAdjoint(_Adjoint):
    """Integrates over each backward step by Gauss–Legendre, as it goes. Keeps no history of a."""

    @staticmethod
    def backward(ctx: Any, grad_y: States, grad_t: Times, *_: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, _integrate_each_step, grad_y, grad_t)


class QuadratureAdjoint(_Adjoint):
    """Keeps the dense output of a, then integrates over it by adaptive Gauss–Kronrod."""

    @staticmethod
    def backward(ctx: Any, grad_y: States, grad_t: Times, *_: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, _integrate_afterwards, grad_y, grad_t)


ADJOINTS = {"gauss": GaussAdjoint, "quadrature": QuadratureAdjoint}


def _integrate_each_step(
    system: System,
    leaves: Sequence[Tensor],
    tape: Tape,
    settings: Settings,
    path: Iterator[AdjointSteps],
) -> Gradients:
    # With a fixed step the user has chosen the accuracy, and the rule has the method's order.
    rule = rules.gauss(settings.tableau.order, checked=settings.tableau.adaptive)
    integral = ParameterIntegral(system, leaves, tape, rule, settings)
    for steps in _gather(path, integral.panels_at_once):
        each = torch.arange(len(steps.rows), device=steps.rows.device)
        integral.add(steps, each, each)
    return integral.gradients


def _gather(path: Iterator[AdjointSteps], most: int) -> Iterator[AdjointSteps]:
    """Join consecutive parts of the path into lots of up to `most` steps."""
    parts: list[AdjointSteps] = []
    count = 0
    for part in path:
        if parts and count + len(part.rows) > most:
            yield AdjointSteps.join(parts)
            parts, count = [], 0
        parts.append(part)
        count += len(part.rows)
    if parts:
        yield AdjointSteps.join(parts)


def _integrate_afterwards(
    system: System,
    leaves: Sequence[Tensor],
    tape: Tape,
    settings: Settings,
    path: Iterator[AdjointSteps],
) -> Gradients:
    integral = ParameterIntegral(system, leaves, tape, rules.gauss_kronrod(), settings)
    if parts := list(path):
        steps = AdjointSteps.join(parts)
        parts.clear()
        steps = steps.take(steps.rows.argsort(stable=True))
        # Starting from a few steps to a panel shows the rule every feature that the solver met.
        count = torch.bincount(steps.rows)
        row_end = count.cumsum(0)[steps.rows]
        index = torch.arange(len(steps.rows), device=count.device)
        opens = (index - row_end + count[steps.rows]) % _STEPS_IN_A_KRONROD_PANEL == 0
        last = torch.minimum(index + _STEPS_IN_A_KRONROD_PANEL, row_end) - 1
        integral.add(steps, index[opens], last[opens])
    return integral.gradients


def _backward(
    ctx: Any, integrator: Integrator, grad_y: States, grad_t: Times
) -> tuple[Tensor | None, ...]:
    problem: Problem = ctx.problem
    saved = [x.detach() for x in ctx.saved_tensors]
    ends = _Ends(*saved[: len(_Ends._fields)])
    steps = saved[len(ends) : len(saved) - len(ctx.inputs)]
    tape = Tape(Steps(*steps[:3]), *steps[3:]) if steps else None

    # Detached, `args` are leaves like the parameters, and get their gradients the same way.
    count = len(problem.system.args)
    args = tuple(arg.detach().requires_grad_(arg.requires_grad) for arg in ctx.inputs[:count])
    needed = ctx.needs_input_grad[4:]
    leaves = [x for x, need in zip((*args, *ctx.inputs[count:]), needed, strict=True) if need]
    problem = replace(problem, system=replace(problem.system, args=args))

    run = partial(_pull_back, problem, integrator, leaves, tape, ends, ctx.needs_input_grad[2])
    with torch.autocast(grad_y.device.type, enabled=False), hooks_suspended(leaves):
        gradients = iter(guarded(run, (grad_y, grad_t), ends.status, problem.settings.throw))
    return None, *(next(gradients) if need else None for need in (True, True, True, *needed))


def _pull_back(
    problem: Problem,
    integrator: Integrator,
    leaves: Sequence[Tensor],
    tape: Tape | None,
    ends: _Ends,
    t0_needs_grad: bool,
    grad_y: States,
    grad_t: Times,
) -> Gradients:
    """The gradients of y0, t0, t1 and the leaves."""
    system, settings = problem.system, problem.settings
    y0, t0, y, t, event, _ = ends
    a = grad_y.clone(memory_format=torch.contiguous_format)
    grad_t0, grad_t1 = torch.zeros_like(t), torch.zeros_like(t)
    gradients: Gradients = [torch.zeros_like(leaf) for leaf in leaves]

    # Rows that the loss ignores are never evaluated again. Failed rows are among them.
    rows = ((grad_y != 0).any(1) | (grad_t != 0)).nonzero()[:, 0]
    if len(rows) and not problem.detach_time:
        velocity = system.take(rows).velocity(t[rows], y[rows])
        dloss_dt = dot(grad_y[rows], velocity) + grad_t[rows].to(y.dtype)
        fired = event[rows] >= 0
        grad_t1[rows] = dloss_dt.masked_fill(fired, 0).to(t.dtype)
        if len(some := rows[fired]):
            jump, terms = correct_for_event(
                system,
                leaves,
                some,
                t[some],
                y[some],
                event[some],
                velocity[fired],
                dloss_dt[fired],
            )
            a[some] += jump
            gradients = add(gradients, terms)

    if tape is not None:
        check_field_is_unchanged(system, tape)
        path = sweep(system, tape, t, a, settings, dense=bool(leaves))
        gradients = add(gradients, integrator(system, leaves, tape, settings, path))

    if len(rows) and t0_needs_grad:
        velocity = system.take(rows).velocity(t0[rows], y0[rows])
        grad_t0[rows] = -dot(a[rows], velocity).to(t.dtype)
    return [a, grad_t0, grad_t1, *gradients]
