"""Forward mode over one segment: solving ds/dt = (∂f/∂y) s + (∂f/∂θ) θ̇ along the tape.

s is the tangent of y at a fixed time. The parameters' tangents θ̇ need no handling here, because
the tensors that the user's functions close over are dual numbers already.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from haltode import _torch
from haltode.core.solution import Status
from haltode.core.system import Rows, Stage, States, System, Times
from haltode.sensitivity.failures import report_failures, zero_rows
from haltode.solvers.batched.adjoints.adjoint_solve import INSIDE, restart
from haltode.solvers.batched.adjoints.continuous import velocity_along
from haltode.solvers.batched.dense import DenseSteps, Tape, TapeRecorder
from haltode.solvers.batched.integrate import SavedStates, SegmentResult
from haltode.solvers.batched.radau import RadauIIA
from haltode.solvers.batched.runge_kutta import ExplicitRungeKutta
from haltode.solvers.batched.stepper import (
    Stepper,
    failure_status,
    nan_unless_finite,
    shortest_step,
)

# A step this much shorter than the stored one is accepted. A tangent that is zero until something
# switches on has no scale there, and would shrink its step without end. So would an algebraic
# entry, which jumps at a kink of the field.
_NEGLIGIBLE_STEP = 1e-6


class SegmentTangents:
    """The tangents of a segment's y, t and saved states.

    Args:
        result: With its whole tape.
        data: The tensors of `args`, with their tangents.
    """

    def __init__(self, result: SegmentResult, data: Sequence[Tensor], detach_time: bool) -> None:
        self.result, self.detach_time = result, detach_time
        self.system = replace(result.segment.system, data=tuple(data))
        self.status = torch.zeros_like(result.status)
        self.any_given = False  # whether any tensor that the segment uses has a tangent

    def solve(self, ends: Sequence[Tensor], saved: SavedStates) -> list[Tensor] | None:
        """`ends` are y0, t0, t1 and the saved times. Returns None if nothing has a tangent."""
        given = list(map(self._tangent, ends))
        with torch.no_grad(), _torch.set_forward_mode_enabled(False):
            tangents = self._solve(saved, *given)
        return tangents if self.any_given else None

    def _solve(
        self, saved: SavedStates, s: States, of_t0: Times, of_t1: Times, of_times: Times
    ) -> list[Tensor]:
        result, segment = self.result, self.result.segment
        good = result.status <= Status.EVENT
        s, of_t0, of_t1 = (zero_rows(x, ~good) for x in (s, of_t0, of_t1))
        if len(rows := of_t0.nonzero()[:, 0]):
            start = result.off_surface("start", rows, segment.t0[rows], segment.y0[rows])
            s[rows] -= _scaled(segment.system.take(rows)(*start), of_t0[rows])

        of_saved, inside = s[saved.rows], saved.t != segment.t0[saved.rows]
        if (
            tape := self._follow_tape(s, good & (result.t != segment.t0), len(saved.t) > 0)
        ) is not None:
            which = (inside & (good & (self.status == 0))[saved.rows]).nonzero()[:, 0]
            of_saved[which] = tape.around(saved.rows[which], saved.t[which]).at(saved.t[which])
        if len(which := (of_times * good[saved.rows]).nonzero()[:, 0]):
            t = saved.t[which]
            velocity = velocity_along(result, saved.rows[which], t, (t, saved.y[which]))
            of_saved[which] += _scaled(velocity, of_times[which])

        of_t = self._move_stops(s, of_t1 * (result.status == Status.REACHED_END))
        report_failures(
            self.status, segment.settings.max_steps, segment.settings.throw, self.system.rows
        )
        lost = self.status > 0
        return [zero_rows(s, lost), zero_rows(of_t, lost), zero_rows(of_saved, lost[saved.rows])]

    def _tangent(self, x: Tensor) -> Tensor:
        tangent = _torch.tangent_of(x)
        self.any_given |= tangent is not None
        return torch.zeros_like(x) if tangent is None else tangent.detach().clone()

    def product(
        self, function: Callable[[Times, States], Tensor], t: Times, y: States, s: States
    ) -> Tensor:
        """The tangent of `function(t, y)`, where y has the tangent s."""
        # A field that calls autograd itself would detach a state that does not require grad.
        with _torch.autograd_on(), _torch.run_eagerly():
            y = y.detach().clone().requires_grad_()
            return self._tangent(function(t, forward_ad.make_dual(y, s) if s.any() else y))

    def _move_stops(self, s: States, of_t: Times) -> Times:
        """Add to `s` what comes from the stop's own motion, and return the tangent of its time.

        At an event g(T, y(T), θ) stays zero, so Ṫ = −(∂g/∂y · s + ∂g/∂θ · θ̇) / (∂g/∂t + ∂g/∂y · f).
        """
        result, system = self.result, self.result.segment.system
        fired = (result.status == Status.EVENT) & (not self.detach_time)
        if len(rows := ((fired | (of_t != 0)) & (self.status == 0)).nonzero()[:, 0]) == 0:
            return of_t
        t, fired = result.t[rows], fired[rows]
        velocity = velocity_along(
            result, rows, t, result.off_surface("stop", rows, t, result.y[rows])
        )
        if len(some := rows[fired]):
            event, point = result.event[some], (result.t[some], result.y[some])
            gradient = system.take(some).event_gradient(event, *point)
            slope = torch.zeros_like(of_t[some])
            of_g = torch.ones_like(slope)  # An event that autograd cannot follow has no slope.
            if gradient is not None:
                slope = gradient[0] + (gradient[1] * velocity[fired]).sum(1)
                of_g = self.product(
                    partial(self.system.take(some).event_value, event), *point, s[some]
                )
            of_t[some] = torch.where(of_g == 0, 0, -of_g / slope).to(of_t)
            self.status.masked_fill_(~of_t.isfinite(), Status.GRAZING)
        s[rows] += _scaled(velocity, of_t[rows])
        return of_t

    def _follow_tape(self, s: States, moving: Tensor, dense: bool) -> Tape | None:
        """Take `s` to each row's stop, in place. Returns its dense output if that is wanted."""
        if len(rows := moving.nonzero()[:, 0]) == 0:
            return None
        loop, recorder = _TangentLoop(self, s, rows), TapeRecorder()
        while len(loop.rows):
            loop.step(recorder if dense else None)
        return recorder.tape(len(s))


def _scaled(velocity: States, by: Times) -> States:
    return velocity * by.to(velocity.dtype)[:, None]


class _TangentLoop:
    """The rows whose tangent is on its way, each with a `cursor` on the stored step that it is in.

    No step spans two of those, for the same reason as in the adjoint solve.
    """

    def __init__(self, owner: SegmentTangents, s: States, rows: Rows) -> None:
        result, settings = owner.result, owner.result.segment.settings
        assert result.tape is not None
        self.owner, self.tape, self.s, self.rows = owner, result.tape, s, rows
        self.cursor, self.last = self.tape.first[rows], self.tape.find(rows, result.t[rows])
        self.budget = settings.max_steps + 3 * int(self.tape.count.max())
        self.floor = settings.adjoint_floor(torch.finfo(s.dtype).eps)
        self.least_scale = s.new_zeros(len(rows), 1)
        t, settings = (
            result.segment.t0[rows],
            replace(settings, rtol=settings.adjoint_rtol, dt_max=None),
        )
        self.stepper = Stepper(
            (RadauIIA if settings.implicit else ExplicitRungeKutta)(settings, t, s)
        )
        self.stepper.controller.follow = True
        start, slope = restart(self._field(), settings, t, s[rows])
        self.stepper.start(t, start, slope, torch.full_like(t, math.inf))

    def _field(self) -> "_TangentField":
        steps = self.tape.steps.take(self.tape.order[self.cursor])
        limit = torch.where(self.cursor == self.last, self.owner.result.t[self.rows], steps.end)
        return _TangentField(self.owner, self.owner.system.take(self.rows), steps, limit)

    def _atol(self, field: "_TangentField") -> Tensor:
        """A tangent's scale is arbitrary, so each row's error is measured against its own."""
        stepper, dtype = self.stepper, self.s.dtype
        h = torch.minimum(stepper.h, (field.limit - stepper.t).abs())
        size = torch.maximum(stepper.y.abs().amax(1, keepdim=True), self.least_scale)
        if stepper.settings.implicit:  # As for the adjoint.
            self.least_scale = size
        scale = torch.maximum(size, _scaled(stepper.f.abs().amax(1, keepdim=True), h))
        least = min(self.floor, _NEGLIGIBLE_STEP) * (field.steps.end - field.steps.start).abs()
        negligible = h <= least.maximum(100 * shortest_step(stepper.t, dtype))
        return (scale * self.floor + torch.finfo(dtype).tiny).masked_fill(
            negligible[:, None], math.inf
        )

    def step(self, recorder: TapeRecorder | None) -> None:
        stepper, field = self.stepper, self._field()
        attempt = stepper.step(field, field.limit, self._atol(field))
        if recorder is not None:
            recorder.add(stepper.dense(attempt), self.rows, attempt.accepted)
        self.cursor = self.cursor + attempt.landed
        done = self.cursor > self.last
        failed = ~done & (attempt.stuck | (stepper.spent > self.budget))
        if not (done | failed).any():
            return
        self.owner.status[self.rows[failed]] = failure_status(attempt.stuck, attempt.error)[failed]
        self.s[self.rows[done]] = stepper.y[done]
        stepper.keep(kept := (~(done | failed)).nonzero()[:, 0])
        self.rows, self.cursor, self.last, self.least_scale = (
            x[kept] for x in (self.rows, self.cursor, self.last, self.least_scale)
        )


@dataclass(frozen=True)
class _TangentField:
    """ds/dt, within one stored step for each row, which the path follows up to `limit`."""

    owner: SegmentTangents
    system: System
    steps: DenseSteps
    limit: Times

    affine = True

    def __call__(self, t: Times, s: States) -> States:
        out = self._at(t, s)
        if (singular := nan_unless_finite(out).isnan()).any():
            inside = t.lerp((self.steps.start + self.limit) / 2, 2 * INSIDE)
            return self._at(torch.where(singular, inside, t), s)
        return out

    def _at(self, t: Times, s: States) -> States:
        y = self.steps.at(t)  # It may leave out the quadrature variables.
        return self.owner.product(self.system, t, y, s[:, : y.shape[1]])

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self, t) for t in times.unbind()]
