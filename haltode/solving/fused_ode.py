"""`solve` on a fused kernel: its times put in the kernel's terms, and its `Solution`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode.errors import SolveError
from haltode.solvers.callback import Callback
from haltode.solvers.eager import never_traced
from haltode.solvers.fused.task import Stops
from haltode.solvers.results import Resets, Solution, Stats, Status, raise_for_failures
from haltode.solvers.settings import Settings
from haltode.solvers.stiffness import stiffness_note
from haltode.solving.arguments import Span, is_one_time
from haltode.solving.driver import Driver, Problem
from haltode.solving.fused import Plan, plan
from haltode.solving.path import solver_mode


def solve_if_fused(
    field: object, y0: object, problem: Problem, extras: Mapping[str, object], settings: Settings
) -> Solution | None:
    """`haltode.solve`, or None if another engine is to run. No kernel takes any of the `extras`."""
    span, x0 = problem.span, problem.y0
    obstacles = [f"it takes no `{name}`" for name, given in extras.items() if given is not None]
    if not isinstance(y0, Tensor) or y0.ndim != 2:
        obstacles.append("it takes one tensor of shape (batch, features) as `y0`")
    if span.t0.requires_grad or span.t1.requires_grad:
        obstacles.append("it has no gradient in `t0` or `t1`")
    if settings.implicit and problem.t_eval is not None and problem.t_eval.requires_grad:
        obstacles.append("with radau5 it has no gradient in `t_eval`")
    obstacle = next(iter(obstacles), None)
    found = plan(settings, field, x0, span.t0, span.t1, obstacle=obstacle, t_eval=problem.t_eval)
    if found is None:
        return None

    found.parameters.extend(problem.params)
    with solver_mode(x0.device):
        # `evaluate` takes the steps again, by when the user may have changed the originals.
        evaluate = partial(_evaluate, found.copy(), replace(problem, y0=x0.clone()))
        try:
            stops, status, stats = _run_and_save(found, x0, span, problem.t_eval)
        except SolveError:
            _blame_stiffness(found, problem)
            raise
        batch, event = len(x0), torch.full_like(status, -1)
        resets = Resets(x0.new_empty(batch, 0), event.new_empty(batch, 0), torch.zeros_like(event))
        return Solution(stops.x, stops.time, event, status, stats, stops.saved, resets, evaluate)


@torch.no_grad()
def _blame_stiffness(found: Plan, problem: Problem) -> None:
    """Raise the error of a failed solve again, with a note, if some of its rows look stiff."""
    settings, t, y = found.task.settings, problem.span.t0, problem.y0
    lenient = found.task._replace(settings=replace(settings, throw=False))
    stops, status, stats = found._replace(task=lenient).run(y)
    h = torch.full_like(t, settings.dt or 0.0)
    if settings.adaptive:  # An unstable fixed step has left nothing to look at.
        h, t, y = (stops.time - t).abs() / stats.steps, stops.time.to(t), stops.x
    suspects = status == (Status.MAX_STEPS if settings.adaptive else Status.NONFINITE)
    if note := stiffness_note(problem.system, suspects, t, y, h):
        raise_for_failures(status, stops.time, settings.max_steps, note=note)


def _run_and_save(
    found: Plan, x0: Tensor, span: Span, t: Tensor | None
) -> tuple[Stops, Tensor, Stats]:
    """`Plan.run`, with the states at times `t`, which may be in any order and outside the span."""
    if t is None:
        return found.run(x0)
    direction = span.direction[:, None]
    keys = (t.detach() * direction).clamp(*(end[:, None] * direction for end in (span.t0, span.t1)))
    in_order, order = keys, None
    if (in_order[:, 1:] < in_order[:, :-1]).any():
        in_order, order = in_order.sort()
    task = found.task._replace(saved_times=(in_order * direction).contiguous())
    stops, status, stats = found._replace(task=task).run(x0)
    saved = stops.saved
    assert saved is not None
    if order is not None:
        saved = saved.take_along_dim(order.argsort()[..., None], 1)
    if t.requires_grad:  # Within the span, a state moves with its time at the field's velocity.
        moves = (t == keys * direction) & (status <= Status.EVENT)[:, None]
        t = t.where(moves, 0).to(x0.dtype)
        with torch.no_grad():
            velocity = task.field.evaluate(t, saved).where(moves[..., None], 0)
        saved = saved + velocity * (t - t.detach())[..., None]
    return stops._replace(saved=saved), status, stats


@never_traced
def _evaluate(found: Plan, problem: Problem, t: Any) -> Tensor:
    states: Tensor | None
    with solver_mode(problem.y0.device):
        times = problem.span.read_saved_times("t", t)
        # A stiff field is no measure of the velocity, and a kernel does not give its steps' slopes.
        lacks_velocity = found.task.settings.implicit and times.requires_grad
        if lacks_velocity or not found.is_trusted(problem.y0, times):
            states = _save_in_torch(found, problem, times)
        else:
            states = _run_and_save(found, problem.y0, problem.span, times)[0].saved
    assert states is not None
    return states[:, 0] if is_one_time(t) else states


def _save_in_torch(found: Plan, problem: Problem, t: Tensor) -> Tensor:
    net, system = found.task.field, problem.system
    system = replace(system, field=Callback("field", net.evaluate, system.field.layout))
    weights = [x for x in found.task.weights if x is not None]
    problem = replace(problem, system=system, params=weights, t_eval=t)
    return Driver(problem, replace(found.task.settings, engine="batched")).solve().ys
