"""A solve in PyTorch, as a sequence of segments.

All the rows take their first segment together. Those that ended it at a jump, an impulse, a reset
or a checkpoint then take their second, and so on. Each segment is one node of the autograd graph,
with its start and end times among its inputs, so no adjoint has to know why a segment ended.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode._torch import in_forward_mode, set_forward_mode_enabled, version
from haltode.core.problem import HORIZON, Problem, TimeTable
from haltode.core.solution import Stats, Status
from haltode.core.system import Rows, States, Times
from haltode.options import Settings
from haltode.sensitivity.first_order import with_tangents
from haltode.sensitivity.parameters import ModuleWeights, ParameterFinder, used_by
from haltode.solvers.batched.adjoints.backprop import backprop
from haltode.solvers.batched.adjoints.continuous import ADJOINTS, SolvedSegment
from haltode.solvers.batched.adjoints.tangent import SegmentTangents
from haltode.solvers.batched.boundaries import Jumps, Resetter, SaveAt, detach_failed
from haltode.solvers.batched.dense import TapeRecorder
from haltode.solvers.batched.integrate import (
    PAUSED,
    ControllerState,
    SavedStates,
    Segment,
    SegmentResult,
    StepperFactory,
    integrate,
    with_tape,
)
from haltode.solvers.batched.radau import DAEStepper, RadauIIA
from haltode.solvers.batched.rows.guard import RowGuard
from haltode.solvers.batched.runge_kutta import ExplicitRungeKutta
from haltode.solvers.batched.stepper import Stepper
from haltode.solvers.engine import EngineResult


def _make_stepper(settings: Settings, t: Times, y: States, x_size: int | None) -> Stepper:
    if settings.implicit:
        return (DAEStepper if settings.algebraic else Stepper)(RadauIIA(settings, t, y))
    return Stepper(ExplicitRungeKutta(settings, t, y, x_size))


def _without_tangents() -> AbstractContextManager[Any]:
    return set_forward_mode_enabled(False) if in_forward_mode() else nullcontext()


@dataclass
class _PastSegment:
    """A segment that has been solved, and the tensors that it is a function of."""

    result: SegmentResult
    ends: tuple[States, Times, Times]  # y0, t0 and t1, with their gradients
    inputs: Sequence[Tensor] | None  # the tensors in `args`, then the parameters; None in `no_grad`
    versions: list[int]  # of the inputs, when it was solved
    used: set[int]  # as in `SolvedSegment`
    slack: Times  # as in `SaveAt.read`


class BatchedEngine:
    """It takes any problem. A subclass changes the engine by giving other steppers."""

    name = "batched"

    def __init__(self, problem: Problem) -> None:
        system, self.problem, self.y0 = problem.system, problem, problem.whole_y0()
        self.settings = replace(problem.settings, norm_weights=_norm_weights(problem))
        self.guard = RowGuard(system.batch, problem.settings.rtol, system.field.one_system)
        self.system = system = replace(system, guard=self.guard, in_step=_keep_in_step(problem))
        # Resets and backprop see the user's tensors. Everything else runs without autograd.
        self.detached = replace(system, data=tuple(x.detach() for x in system.data))
        self.weights = ModuleWeights(f.function for f in system.functions())
        self.segments: list[_PastSegment] = []
        self.finder: ParameterFinder | None = None
        self.used: set[int] = set()
        self.counts = system.rows.new_zeros(3, len(self.y0))  # steps, rejected, evaluations

    def stepper_factory(self, segment_number: int) -> StepperFactory:
        return _make_stepper

    def solve(self) -> EngineResult:
        problem, span, system = self.problem, self.problem.span, self.system
        if torch.is_grad_enabled():
            with _without_tangents():
                self._find_parameters()
        jumps = save_at = None
        if problem.jump_t is not None:
            impulses = sum(table.length for table in system.impulses)
            jumps = Jumps(problem.jump_t, impulses, span.direction, self.y0.dtype)
        if problem.t_eval is not None:
            save_at = SaveAt(problem.t_eval, span.direction)
        resetter = Resetter(span.t0.detach(), self.settings.max_events)

        rows, y, t = system.rows, self.y0, span.t0
        state, slack = None, torch.zeros_like(t)
        stops: list[tuple[Tensor, ...]] = []
        while True:
            t1 = span.t1 if len(rows) == len(span.t1) else span.t1[rows]
            at_jump, window = torch.zeros_like(rows, dtype=torch.bool), None
            if jumps is not None:
                t1, at_jump, window = jumps.next_segment(rows, t.detach(), t1)
            result, y, t = self._solve_segment(rows, window, (y, t, t1), state, slack, save_at)

            status = result.status.clone()
            y, reset = resetter.apply(replace(system, rows=rows), result, y, t, status)
            displaced = torch.zeros_like(reset)
            if jumps is not None and system.impulses:
                arrived = (status == Status.REACHED_END) & at_jump
                y, displaced = jumps.apply_impulses(
                    replace(system, rows=rows), arrived, y, t, status
                )
            going = reset | (status == PAUSED) | ((status == Status.REACHED_END) & at_jump)
            stop = rows, y, t, result.event, status, result.controller_state.h
            if not going.any():
                return self._finish([*stops, stop], save_at, resetter)
            state, slack = self._hand_over(result, reset, displaced)
            if not going.all():
                stops.append(tuple(x[~going] for x in stop))
                kept = going.nonzero()[:, 0]
                rows, y, t, slack = rows[kept], y[kept], t[kept], slack[kept]
                state = state.map(partial(torch.index_select, dim=0, index=kept))

    def evaluate(self, times: TimeTable) -> Tensor:
        save_at, adjoint = SaveAt(times, self.problem.span.direction), self.settings.adjoint
        with self.weights.restored():
            for past in self.segments:
                with _without_tangents():
                    result = with_tape(past.result)
                if adjoint.name != "backsolve" and adjoint.checkpoint_every is None:
                    past.result = result  # Nobody asked to save memory, so the next call is cheap.
                self._attach(past, result, save_at)
        return self._saved_states(save_at)

    def _find_parameters(self) -> None:
        problem, settings, system = self.problem, self.settings, self.detached
        strict = settings.adjoint.name != "backprop"
        self.guard.observer = self.finder = finder = ParameterFinder(
            problem.declared_parameters, strict
        )
        t, y = problem.span.t0.detach(), self.y0.detach()
        if len(y) and not problem.only_params:
            if system.events is not None:
                finder.inspect(lambda: system.event_values(t, y))
            if system.diffusion is not None:
                finder.inspect(lambda: system.noise(t, y))
            f = finder.inspect(lambda: system(t, y))
            # With jumps the first segment is shown another time, and may use other tensors at it.
            self.used = used_by(f, finder.params) if problem.jump_t is None else set()

    def _solve_segment(
        self,
        rows: Rows,
        window: Tensor | None,
        ends: tuple[States, Times, Times],
        state: ControllerState | None,
        slack: Times,
        save_at: SaveAt | None,
    ) -> tuple[SegmentResult, States, Times]:
        """Solve a segment without autograd. Returns that result, and its y and t with gradients."""
        problem, settings, finder = self.problem, self.settings, self.finder
        given = (*ends, *problem.system.data, *(() if problem.t_eval is None else [problem.t_eval]))
        tracking = finder is not None and any(x.requires_grad for x in (*given, *finder.params))
        self.guard.needs_gradients = tracking
        # A continuous adjoint takes each row back on its own.
        in_step = self.system.in_step and (not tracking or settings.adjoint.name == "backprop")
        system = replace(self.detached, rows=rows, window=window, in_step=in_step)
        y0, t0, t1 = (x.detach() for x in ends)
        grid = None if problem.grid is None else problem.grid[int(self.counts[0, 0]) :]
        number = len(self.segments)
        segment = Segment(system, settings, self.stepper_factory(number), y0, t0, t1, state, grid)

        pause = settings.adjoint.checkpoint_every if tracking else None
        taped = tracking and pause is None and settings.adjoint.name != "backsolve"
        recorder = TapeRecorder() if taped or in_forward_mode() else None
        if save_at is not None and recorder is None:
            recorder = TapeRecorder(save_at.keys[rows])
        searching = None if problem.only_params else finder
        observed = replace(segment, system=replace(system, observed=searching is not None))
        with _without_tangents():
            result = integrate(observed, recorder, pause)
        result = replace(result, segment=replace(result.segment, system=system))
        result.status.masked_fill_(result.t.abs() == HORIZON, Status.MAX_STEPS)
        counts = torch.stack([result.steps, result.rejected, result.evaluations])
        self.counts.index_add_(1, rows, counts)
        if searching and len(i := (result.status == Status.EVENT).nonzero()[:, 0]):
            searching.inspect(lambda: system.take(i).event_values(result.t[i], result.y[i]))

        # A checkpoint is the state alone. Solving again from it will show if the field changed.
        kept = result if taped else replace(result, tape=None)
        kept = kept if tracking and pause is None else replace(kept, f0=None)
        inputs = None if finder is None else (*problem.system.data, *finder.params)
        versions = [version(x) for x in inputs or ()]
        past = _PastSegment(kept, ends, inputs, versions, set() if number else self.used, slack)
        self.segments.append(past)
        return result, *self._attach(past, result, save_at)

    def _attach(
        self, past: _PastSegment, result: SegmentResult, save_at: SaveAt | None
    ) -> tuple[States, Times]:
        """Join a segment's y, t and saved states to autograd. `result` has the tape for those."""
        if save_at is None:
            saved, times = SavedStates(result.event[:0], result.t[:0], result.y[:0]), result.t[:0]
        else:
            saved, times = save_at.read(result, past.slack)
        ends, problem = (*past.ends, times), self.problem
        solved = SolvedSegment(past.result, saved, self.weights, problem.detach_time, past.used)
        if not in_forward_mode():
            outputs = self._with_gradients(past, solved, ends)
        elif self.settings.adjoint.name == "backprop":
            inputs = problem.system.data if past.inputs is None else past.inputs
            outputs = backprop(replace(solved, result=result), *ends, *inputs)
        else:
            with set_forward_mode_enabled(False):
                outputs = self._with_gradients(past, solved, ends)
            tangents = SegmentTangents(result, problem.system.data, problem.detach_time).solve(
                ends, saved
            )
            outputs = outputs if tangents is None else with_tangents(outputs, tangents)
        if save_at is not None:
            save_at.add(outputs[2])
        return outputs[0], outputs[1]

    def _with_gradients(
        self, past: _PastSegment, solved: SolvedSegment, ends: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        y, t, states = solved.result.y, solved.result.t, solved.saved.y
        if past.inputs is None or not torch.is_grad_enabled():
            return y, t, states
        inputs, name = (*ends, *past.inputs), self.settings.adjoint.name
        if [version(x) for x in past.inputs] != past.versions:
            return y, t, _Outdated.apply(states, *inputs)
        if not any(x.requires_grad for x in inputs):
            return y, t, states
        return (backprop if name == "backprop" else ADJOINTS[name].apply)(solved, *inputs)

    def _hand_over(
        self, result: SegmentResult, reset: Tensor, displaced: Tensor
    ) -> tuple[ControllerState, Times]:
        """The next segment's controller state, and its slack as in `SaveAt.read`."""
        # Shrinking the step with the segments keeps ever faster bounces in view.
        h, lasted = result.controller_state.h, (result.t - result.segment.t0).abs()
        h = torch.where(reset, torch.minimum(h, torch.maximum(2 * lasted, h / 4)), h)
        # A dose at t = 1 is located only to rounding, and a save at t = 1 is always to follow it.
        since = (result.t - self.problem.span.t0.detach()[result.segment.system.rows]).abs()
        slack = 2 * torch.finfo(result.y.dtype).eps * torch.minimum(result.t.abs(), 8 * since)
        sides = result.controller_state.sides
        sides = sides and replace(sides, displaced=displaced)
        return replace(result.controller_state, h=h, sides=sides), slack * (reset | displaced)

    def _finish(
        self, stops: Sequence[Sequence[Tensor]], save_at: SaveAt | None, resetter: Resetter
    ) -> EngineResult:
        rows, *others = (torch.cat(parts) for parts in zip(*stops, strict=True))
        if len(stops) > 1:
            order = rows.argsort()
            others = [x[order] for x in others]
        y, t, event, status, h = others
        self.y, self.status = detach_failed(y, status), status
        t = detach_failed(t, status).to(self.problem.time_dtype or y.dtype)
        steps, rejected, evaluations = self.counts
        # The user may change the results in place, and `evaluate` reads two of them.
        sizes = [self.problem.y0.shape[1], *self.problem.quadrature_sizes]
        x, *quadratures = (part.clone() for part in self.y.split_with_sizes(sizes, 1))
        return EngineResult(
            y=x,
            quadratures=quadratures,
            t=t,
            event=event,
            status=status.clone(),
            stats=Stats(steps, rejected, evaluations, self.name),
            ys=None if save_at is None else self._saved_states(save_at),
            resets=resetter.record(t, status),
            h_at_failure=h if (status > Status.EVENT).any() else None,
        )

    def _saved_states(self, save_at: SaveAt) -> Tensor:
        y0 = self.y0.clone()
        z = list(self.settings.algebraic)
        y0[:, z] = self.segments[0].result.segment.y0[:, z]  # In `self.y0` they are guesses.
        return detach_failed(save_at.gather(y0, self.problem.span.t0, self.y), self.status)


def _keep_in_step(problem: Problem) -> bool:
    """Whether all the rows take the same steps, unless one fails or an adjoint is solved."""
    settings, jumps = problem.settings, problem.jump_t
    # A tangent that is solved for has steps of its own.
    replayed = settings.adjoint.name == "backprop" or not in_forward_mode()
    one_clock = not settings.adaptive or (settings.engine == "torchdiffeq" and replayed)
    if not (one_clock and all(problem.span.shared) and problem.system.events is None):
        return False
    return jumps is None or bool((jumps == jumps[:1]).all())


def _norm_weights(problem: Problem) -> Tensor | None:
    """Weights that hold each of a state's tensors to the tolerance, however small it is."""
    if len(sizes := problem.system.field.layout.sizes) == 1:
        return None
    sizes = [*sizes, *problem.quadrature_sizes]
    return torch.cat([problem.y0.new_full((n,), math.sqrt(sum(sizes) / n)) for n in sizes])


class _Outdated(torch.autograd.Function):
    """States that are right, but whose weights have since been changed, as by an optimiser."""

    @staticmethod
    def forward(ctx: Any, states: States, *inputs: Tensor) -> States:
        return states.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(
            "A weight was changed in place between the solve and `evaluate`, so its result has no "
            "gradient. Call `evaluate` before the optimiser's step, or solve again."
        )
