"""Solving the semi-explicit form, and giving its states back as the user's y."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from haltode import _torch
from haltode.core.problem import Problem, TimeTable, rounding
from haltode.core.solution import Status
from haltode.core.system import Rows, States, Times
from haltode.frontend.jumps import split_jumps
from haltode.frontend.mass.semi_explicit import SemiExplicitForm
from haltode.sensitivity.parameters import ModuleWeights
from haltode.solvers.batched.rows.guard import RowGuard
from haltode.solvers.engine import Engine, EngineResult

Solver = Callable[[Problem], tuple[Engine, EngineResult]]
StateTable = Float[Tensor, "batch times state"]


class MassEngine:
    """`solver` solves a problem without a mass matrix, on whichever engine suits it."""

    def __init__(self, problem: Problem, solver: Solver) -> None:
        self._form, self._solver = SemiExplicitForm(problem), solver
        self._problem, self._system = self._form.problem, self._form.implicit_system

    def solve(self) -> EngineResult:
        problem = self._problem
        self._engine, result = self._solver(problem)
        if self._form.reduction.keeps_variables:
            return result
        # The user may change the results in place, and `evaluate` reads these.
        self._stop, self._status = result.t.clone(), result.status.clone()
        self._weights = ModuleWeights([problem.system.field.function])
        if result.stats.engine == "fused":  # Only that has shown the field to be row-wise.
            self._system.field.trust()
        else:
            guard = RowGuard(problem.system.batch, problem.settings.rtol, one_system=False)
            self._system = replace(self._system, guard=guard)
        stop = self._stop[:, None]
        y = self._as_users(result.y[:, None], stop, torch.ones_like(stop, dtype=torch.bool))
        if result.ys is not None and problem.t_eval is not None:
            result = result._replace(ys=self._saved(result.ys, problem.t_eval))
        return result._replace(y=y[:, 0].clone())

    def evaluate(self, times: TimeTable) -> StateTable:
        states = self._engine.evaluate(times)
        if self._form.reduction.keeps_variables:
            return states
        with self._weights.restored():
            return self._saved(states, times)

    def _saved(self, states: StateTable, times: TimeTable) -> StateTable:
        """Outside its span a row is where it began, or where it stopped."""
        span, stop = self._problem.span, self._stop[:, None]
        start, direction = span.t0[:, None], span.direction[:, None]
        times = torch.where((times - start) * direction < 0, start, times).to(stop.dtype)
        past_the_stop = (times - stop).detach() * direction
        return self._as_users(states, times.where(past_the_stop <= 0, stop), past_the_stop >= 0)

    def _as_users(
        self, states: StateTable, times: TimeTable, at_stop: Bool[Tensor, "batch times"]
    ) -> StateTable:
        """The values are the engine's whether or not they are differentiated."""
        form, shape = self._form, states.shape[:2]
        states = states[..., : form.size].flatten(0, 1)
        y = form.to_users(states.detach(), {})
        rows = self._system.rows.repeat_interleave(shape[1])
        kept = (self._status[rows] <= Status.EVENT).nonzero()[:, 0]
        if _torch.is_tracked(states):
            t = self._on_their_side(times, at_stop).flatten()
            moving = self._with_derivative(rows[kept], t[kept], states[kept])
            y = y.index_add(0, kept, (moving - moving.detach()).nan_to_num(0.0))
        return y.view(*shape, form.size)

    def _with_derivative(self, rows: Rows, t: Times, states: States) -> States:
        form = self._form
        if form.projection is not None and len(rows):
            # In forward mode alone, the result is not to require grad for the Jacobian's sake.
            with _torch.run_eagerly(), torch.set_grad_enabled(states.requires_grad):
                field = partial(self._system.take(rows), t)
                states = form.projection(field, states, improves=False)
        return form.to_users(states, form.variations)

    def _on_their_side(self, times: TimeTable, at_stop: Bool[Tensor, "batch times"]) -> TimeTable:
        """On a jump of the field, a state is that of the segment that starts there, if any does."""
        problem, span = self._problem, self._problem.span
        if problem.jump_t is None:
            return times
        impulses, _ = split_jumps(problem)
        starts_at_stop = (impulses == span.t1[:, None]).any(1) | (span.t0 == span.t1)
        starts_at_stop &= self._status == Status.REACHED_END
        side = torch.where(at_stop & ~starts_at_stop[:, None], -1, 1) * span.direction[:, None]
        return times + side.to(times.dtype) * rounding(times, times.dtype)
