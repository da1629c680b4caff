"""A solve on a PyTorch engine, as a sequence of legs.

All the rows take their first leg together. Those that ended it at a jump, a reset or a checkpoint
then take their second, and so on. Each leg is one node of the autograd graph, with its start and
end times among its inputs, so no adjoint has to know why a leg ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from haltode.sensitivity.parameters import Finder, used_by
from haltode.sensitivity.weights import Weights, owners
from haltode.solvers.dense import Recorder
from haltode.solvers.forward import integrate
from haltode.solvers.legs import PAUSED, Leg, Momentum, Run
from haltode.solvers.results import Solution, Stats, Status, name_rows, raise_for_failures
from haltode.solvers.settings import Settings
from haltode.solvers.stiffness import stiffness_note
from haltode.solvers.system import Rows, States, System, Times
from haltode.solving.arguments import HORIZON, Span
from haltode.solving.path import Path, Piece, versions, without_failed
from haltode.solving.resets import Resetter
from haltode.solving.schedules import Grid, Jumps, SavedStates


@dataclass(frozen=True)
class Problem:
    """A user's arguments, checked and flat."""

    system: System
    y0: States
    span: Span
    params: Sequence[Tensor] = ()
    jump_t: Grid | None = None
    t_eval: Grid | None = None
    seed: int = 0
    detach_time: bool = False  # treat each event's time as a constant
    only_params: bool = False  # other tensors get no gradient from a continuous adjoint
    grid: Tensor | None = None  # where each fixed step ends, if not after `dt`
    time_dtype: torch.dtype | None = None  # of the stop times, if not the state's


class Driver:
    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.settings, span = problem, settings, problem.span
        system, y0 = problem.system, problem.y0.clone()
        # Resets and backprop see the user's tensors. Everything else runs without autograd.
        self.detached = replace(system, data=tuple(x.detach() for x in system.data))
        functions = system.functions()
        self.path = Path(system.field.layout, span, y0, Weights(functions), problem.detach_time)

        self.finder: Finder | None = None
        self.used: set[int] = set()
        if torch.is_grad_enabled():
            found = [] if problem.only_params else owners(functions)
            self.finder = self._find([*problem.params, *(p for m in found for p in m.parameters())])
        self.jumps = self.saved = None
        if problem.jump_t is not None:
            self.jumps = Jumps(problem.jump_t, span.direction, y0.dtype)
        if problem.t_eval is not None:
            self.saved = SavedStates(problem.t_eval, span.direction)
        self.resetter = Resetter(system.rows, settings.max_events)
        self.counts = system.rows.new_zeros(3, len(y0))  # steps, rejected, evaluations

    def _find(self, declared: Sequence[Tensor]) -> Finder:
        settings, system = self.settings, self.detached
        finder = Finder(declared, settings.adjoint.name != "backprop", settings.calls_in_a_step)
        t, y = self.problem.span.t0.detach(), self.path.y0.detach()
        if len(y) and not self.problem.only_params:
            if system.events is not None:
                finder.look_at(lambda: system.gap(t, y.clone()))
            if system.diffusion is not None:
                finder.look_at(lambda: system.noise(t, y.clone()))
            # With jumps the first leg is shown another time, at which it may use other tensors.
            slope = finder.look_at(lambda: system(t, y.clone()))
            self.used = used_by(slope, finder.params) if self.problem.jump_t is None else set()
        return finder

    def solve(self) -> Solution:
        span, system = self.problem.span, self.problem.system
        rows, y, t = system.rows, self.path.y0, span.t0
        momentum, slack = None, torch.zeros_like(t)
        stops: list[tuple[Tensor, ...]] = []
        while True:
            t1 = span.t1 if len(rows) == len(span.t1) else span.t1[rows]
            at_jump, window = torch.zeros_like(rows, dtype=torch.bool), None
            if self.jumps is not None:
                t1, at_jump, window = self.jumps.next_leg(rows, t.detach(), t1)
            run, y, t = self._take_leg(rows, window, (y, t, t1), momentum, slack)

            status = run.status.clone()
            y, reset = self.resetter.apply(replace(system, rows=rows), run, y, t, status)
            going = reset | (status == PAUSED) | ((status == Status.REACHED_END) & at_jump)
            stop = rows, y, t, run.event, status, run.momentum.h
            if not going.any():
                stops.append(stop)
                return self._finish(stops)
            momentum, slack = self._hand_over(run, reset)
            if not going.all():
                stops.append(tuple(x[~going] for x in stop))
                kept = going.nonzero()[:, 0]
                rows, y, t, slack = rows[kept], y[kept], t[kept], slack[kept]
                momentum = momentum.map(partial(torch.index_select, dim=0, index=kept))

    def _take_leg(
        self,
        rows: Rows,
        window: Tensor | None,
        ends: tuple[States, Times, Times],
        momentum: Momentum | None,
        slack: Times,
    ) -> tuple[Run, States, Times]:
        problem, settings, finder = self.problem, self.settings, self.finder
        system, number = replace(self.detached, rows=rows, window=window), len(self.path.pieces)
        y0, t0, t1 = (x.detach() for x in ends)
        noise = problem.seed, number, len(problem.y0)
        grid = None if problem.grid is None else problem.grid[int(self.counts[0, 0]) :]
        leg = Leg(system, settings, y0, t0, t1, momentum, noise, grid)

        given = (*ends, *problem.system.data, *(() if problem.t_eval is None else [problem.t_eval]))
        tracking = finder is not None and any(x.requires_grad for x in (*given, *finder.params))
        pause = settings.adjoint.checkpoint_every if tracking else None
        taped = tracking and pause is None and settings.adjoint.name != "backsolve"
        recorder = Recorder() if taped else Recorder(self.saved.keys[rows]) if self.saved else None
        searching = finder is not None and not problem.only_params
        spied = replace(system, spy=finder.spy) if finder and searching else system
        run = replace(integrate(replace(leg, system=spied), recorder, pause), leg=leg)
        run.status.masked_fill_(run.t.abs() == HORIZON, Status.MAX_STEPS)
        self.counts.index_add_(1, rows, torch.stack([run.steps, run.rejected, run.evaluations]))
        if finder and searching and len(fired := (run.status == Status.EVENT).nonzero()[:, 0]):
            finder.look_at(lambda: system.take(fired).gap(run.t[fired], run.y[fired]))

        # A checkpoint is the state alone. Solving again from it will show if the field changed.
        kept = run if taped else replace(run, tape=None)
        kept = kept if tracking and pause is None else replace(kept, first_slope=None)
        inputs = None if finder is None else (*problem.system.data, *finder.params)
        piece = Piece(kept, ends, inputs, versions(inputs), set() if number else self.used, slack)
        self.path.pieces.append(piece)
        return run, *self.path.attach(piece, run, self.saved)

    def _hand_over(self, run: Run, reset: Tensor) -> tuple[Momentum, Times]:
        """The next leg's momentum, and how long before its start a saved time is still in it."""
        # Shrinking the step with the legs keeps ever faster bounces in view.
        h, lasted = run.momentum.h, (run.t - run.leg.t0).abs()
        h = torch.where(reset, torch.minimum(h, torch.maximum(2 * lasted, h / 4)), h)
        # A dose at t = 1 is located only to rounding, and a save at t = 1 is always to follow it.
        since = (run.t - self.problem.span.t0.detach()[run.leg.system.rows]).abs()
        slack = 2 * torch.finfo(run.y.dtype).eps * torch.minimum(run.t.abs(), 8 * since)
        return replace(run.momentum, h=h), slack * reset

    def _finish(self, stops: Sequence[Sequence[Tensor]]) -> Solution:
        settings, path = self.settings, self.path
        rows, *others = (torch.cat(parts) for parts in zip(*stops, strict=True))
        if len(stops) > 1:
            order = rows.argsort()
            others = [x[order] for x in others]
        y, t, event, status, h = others
        if settings.throw and (status > Status.EVENT).any():
            note = self._diagnose(status, t.detach(), y.detach(), h)
            raise_for_failures(status, t, settings.max_steps, note=note)
        y, t = without_failed(y, status), without_failed(t, status)
        t = t.to(self.problem.time_dtype or y.dtype)
        ys = self.saved and path.layout.unflatten(path.states(self.saved, y, status))
        steps, rejected, evaluations = self.counts
        stats = Stats(
            steps, rejected, evaluations, "torchsde" if settings.noisy else settings.engine
        )
        resets, evaluate = self.resetter.record(t, status), partial(path.evaluate, y, status)
        state = path.layout.unflatten(y.clone())
        return Solution(state, t, event, status.clone(), stats, ys, resets, evaluate)

    def _diagnose(self, status: Tensor, t: Times, y: States, h: Times) -> str:
        """What may lie behind the failures."""
        settings, span, notes = self.settings, self.problem.span, []
        if not settings.implicit and not settings.noisy:
            suspects = status == (Status.MAX_STEPS if settings.adaptive else Status.NONFINITE)
            if not settings.adaptive:  # An unstable fixed step has left nothing to look at.
                t, y = span.t0.detach(), self.path.y0.detach()
            notes.append(stiffness_note(self.detached, suspects & (t.abs() < HORIZON), t, y, h))
        if (endless := (status == Status.MAX_STEPS) & (span.t1.abs() == HORIZON)).any():
            rows = endless.nonzero()[:, 0]
            notes.append(f"{name_rows(rows.tolist())} have an infinite `t1`, and no event fired.")
        return " ".join(filter(None, notes))
