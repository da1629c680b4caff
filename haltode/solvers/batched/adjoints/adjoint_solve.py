"""Solving the adjoint equation da/dt = −aᵀ ∂f/∂y backwards, over one segment.

y is read from the tape, or if there is none, solved backwards beside a.

For a DAE the equation is M da/dt = −aᵀ ∂f/∂y, and the algebraic entries of a are multipliers. They
follow from the others, and are zero in the gradient of the segment's first state.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from haltode._torch import vjp
from haltode.core.solution import Status, name_rows, raise_for_failures
from haltode.core.system import Rhs, Rows, Stage, States, System, Times, VectorField
from haltode.options import Settings
from haltode.solvers.batched.adjoints.switches import allowed_error
from haltode.solvers.batched.dense import DenseSteps, Tape
from haltode.solvers.batched.integrate import SavedStates, SegmentResult
from haltode.solvers.batched.radau import make_consistent
from haltode.solvers.batched.runge_kutta import ExplicitRungeKutta
from haltode.solvers.batched.stepper import (
    Attempt,
    Stepper,
    failure_status,
    nan_unless_finite,
)

# Beyond this fraction of its size, a state that was solved backwards has left its path.
_MOST_RECONSTRUCTION_ERROR = 0.1
# A derivative can be infinite or undefined at just one end of the path, as that of √(v²) is for a
# body that starts from rest. It is then taken this fraction of a step further in, and the error
# control makes up the difference.
INSIDE = 1 / 256


@dataclass(frozen=True)
class StopTimes:
    """The times that the adjoint must land on: each forward step's start, and each saved time.

    Row r has the entries `first[r] : first[r] + count[r]`, from its start to short of its stop.
    """

    first: Int64[Tensor, " batch"]
    count: Int64[Tensor, " batch"]
    t: Float[Tensor, " stops"]
    source: Int64[Tensor, " stops"]  # the step on the tape that leads on from each time
    saved: Int64[Tensor, " stops"]  # the index of a state that was saved at that time, or −1
    # ∂L/∂ys at those indices, summed over saved times that coincide. None if there are none.
    adjoint_jumps: Float[Tensor, "saved state"] | None

    @staticmethod
    def plan(
        result: SegmentResult, saved: SavedStates, inside: Bool[Tensor, " saved"], upstream: States
    ) -> "StopTimes":
        """Without a tape, a row has only its start and the saved times `inside` its segment."""
        segment, tape = result.segment, result.tape
        rows = source = torch.arange(len(result.t), device=result.t.device)
        t, direction = segment.t0, (segment.t1 - segment.t0).sign()
        if tape is not None:
            rows, source = rows.repeat_interleave(tape.count), tape.order
            t = tape.steps.start[source]
        short = (t - result.t[rows]) * direction[rows] < 0
        if not short.all():
            rows, t, source = rows[short], t[short], source[short]

        index, jumps = torch.full_like(rows, -1), None
        if len(which := inside.nonzero()[:, 0]):
            steps = len(rows)
            rows, t = torch.cat([rows, saved.rows[which]]), torch.cat([t, saved.t[which]])
            order = (t * direction[rows]).argsort(stable=True)
            order = order[rows[order].argsort(stable=True)]
            rows, t = rows[order], t[order]
            source = source[torch.where(order < steps, order, 0).cummax(0).values]
            index = torch.cat([index, which])[order]
            # Equal times are merged into the last of them, which is a saved time if any is.
            last = torch.cat([(rows.diff() != 0) | (t.diff() != 0), inside.new_ones(1)])
            merged, is_saved = index[last][last.cumsum(0) - last.long()], index >= 0
            jumps = torch.zeros_like(upstream)
            jumps.index_add_(0, merged[is_saved], upstream[index[is_saved]])
            rows, t, source, index = rows[last], t[last], source[last], index[last]
        count = torch.bincount(rows, minlength=len(result.t))
        return StopTimes(count.cumsum(0) - count, count, t, source, index, jumps)


@dataclass(frozen=True)
class AdjointSteps:
    """Accepted backward steps, as the dense output of a; or without a tape, that of [y, a]."""

    steps: DenseSteps
    rows: Rows
    source: Rows  # the forward step that each lies in
    jumps_at_end: Tensor | None  # whether a jumps at each step's end; None if it never does

    @staticmethod
    def join(parts: list["AdjointSteps"]) -> "AdjointSteps":
        if len(parts) == 1:
            return parts[0]
        jumps = [part.jumps_at_end for part in parts if part.jumps_at_end is not None]
        return AdjointSteps(
            DenseSteps.join([part.steps for part in parts]),
            torch.cat([part.rows for part in parts]),
            torch.cat([part.source for part in parts]),
            torch.cat(jumps) if jumps else None,
        )

    def take(self, index: Rows) -> "AdjointSteps":
        jumps = None if self.jumps_at_end is None else self.jumps_at_end[index]
        return AdjointSteps(self.steps.take(index), self.rows[index], self.source[index], jumps)


def constant_adjoints(result: SegmentResult, tstops: StopTimes, a: States) -> Tensor | None:
    """The adjoints of the quadrature variables, if the adjoint solve can leave them out."""
    size = result.segment.system.x_size
    if size is None or result.tape is None or result.segment.settings.implicit:
        return None
    assert tstops.adjoint_jumps is None
    return a[:, size:]


def solve_adjoint(
    result: SegmentResult, saved: SavedStates, tstops: StopTimes, a: States, dense: bool
) -> Iterator[AdjointSteps]:
    """Take `a` from each row's stop back to its start, in place.

    Yields the steps on the way if `dense`. No backward step spans two forward steps: where a is
    nearly constant they would otherwise grow without limit, and skip what the field does.
    """
    matters = (a != 0).any(1)  # Rows that the loss ignores are never evaluated again.
    finite = nan_unless_finite(a)
    if (jumps := tstops.adjoint_jumps) is not None:
        matters[saved.rows[(jumps != 0).any(1)]] = True
        finite.index_add_(0, saved.rows, nan_unless_finite(jumps))
    settings, names = result.segment.settings, result.segment.system.rows
    raise_for_failures(finite.isnan() * Status.NONFINITE, None, settings.max_steps, names)
    if len(rows := (matters & (tstops.count > 0)).nonzero()[:, 0]) == 0:
        return

    loop = _AdjointLoop(result, saved, tstops, a, rows)
    while len(loop.rows):
        steps, accepted = loop.take_block(dense) if loop.in_blocks else loop.step(dense)
        if steps is not None:
            yield steps if accepted.all() else steps.take(accepted.nonzero()[:, 0])
    a[:, list(settings.algebraic)] = 0
    if loop.off_path:
        warnings.warn(
            f"{name_rows(sorted(loop.off_path))} did not retrace their path when solved "
            "backwards, so their gradient is not to be trusted. backsolve is unstable where "
            "trajectories converge, and rough with long steps. Use the gauss adjoint, with "
            "checkpoints to save memory.",
            stacklevel=2,
        )


def try_one_step(
    result: SegmentResult, rows: Rows, source: Rows, start: Times, end: Times, a: States
) -> tuple[AdjointSteps, Bool[Tensor, " rows"]]:
    """A fifth-order step from `end` back to `start` for each a, and whether it is accurate."""
    tape, settings, limits = result.tape, result.segment.settings, torch.finfo(a.dtype)
    assert tape is not None
    settings = _along_tape(replace(settings, method="tsit5", rtol=settings.adjoint_rtol), tape)
    scale = a.abs().amax(1, keepdim=True)
    atol = scale * settings.adjoint_floor(limits.eps) + limits.tiny
    if tape.switches is not None:
        atol += scale * allowed_error(tape, source, end - start, settings.rtol)[:, None]
    field = _AdjointField(result.segment.system.take(rows), tape.steps.take(source), None, None)
    stepper = Stepper(ExplicitRungeKutta(settings, end, a))
    stepper.start(end, a, field(end, a), torch.full_like(end, math.inf))
    attempt = stepper.step(field, start, atol)
    return AdjointSteps(stepper.dense(attempt), rows, source, None), attempt.accepted


def restart(field: VectorField, settings: Settings, t: Times, y: States) -> tuple[States, States]:
    """An adjoint or a tangent to step from, with consistent algebraic entries, and its slope."""
    if settings.algebraic:
        y = make_consistent(field, settings, t, y, math.inf).y
    return y, field(t, y)


def _along_tape(settings: Settings, tape: Tape) -> Settings:
    """The settings of backward steps that lie within the tape's."""
    if tape.switches is not None and settings.method == "tsit5":
        # Its weights are as large as −3.3, which makes the error of a jump at a random time three
        # times dopri5's.
        settings = replace(settings, method="dopri5")
    return replace(settings, dt_max=None)


class _AdjointLoop:
    """The rows whose adjoint is still on its way, each with a `cursor` on its next stop time."""

    def __init__(
        self, result: SegmentResult, saved: SavedStates, tstops: StopTimes, a: States, rows: Rows
    ) -> None:
        self.result, self.saved, self.tstops, self.rows = result, saved, tstops, rows
        self.system, self.settings = result.segment.system.take(rows), result.segment.settings
        self.off_path: set[int] = set()  # the rows whose reconstruction error is too large
        self.first = tstops.first[rows]
        self.cursor = self.first + tstops.count[rows] - 1
        settings, constants = self.settings, constant_adjoints(result, tstops, a)
        # A forward step that has to be split costs a rejection and two steps.
        self.budget = settings.max_steps + 3 * int(tstops.count.max())
        # A row's error is measured against the largest entry of its adjoint, or this if it is more.
        self.a, self.constants, self.least_scale = a, None, a.new_zeros(len(rows), 1)
        if constants is not None:
            self.a, self.constants = a[:, : self.system.x_size], constants[rows]
            self.least_scale = self.constants.abs().amax(1, keepdim=True)
        # The constants have no error, but they count among the entries of its root mean square.
        slack = math.sqrt(a.shape[1] / self.a.shape[1])
        self.floor = slack * settings.adjoint_floor(torch.finfo(a.dtype).eps)
        self.singular: Float[Tensor, "rows 2 2"] | None = None  # as in `_AdjointField`
        self.stepper = self._start(replace(settings, rtol=slack * settings.adjoint_rtol))
        self.in_blocks = (
            self.stepper.takes_blocks and result.tape is not None and tstops.adjoint_jumps is None
        )
        self.most_steps_left = int(tstops.count[rows].max())

    def _start(self, settings: Settings) -> Stepper:
        result, rows = self.result, self.rows
        t, y = result.t[rows], self.a[rows]
        if result.tape is None:
            _, state = result.off_surface("stop", rows, t, result.y[rows])
            weights = None if settings.norm_weights is None else settings.norm_weights.repeat(2)
            settings, y = replace(settings, norm_weights=weights), torch.cat([state, y], 1)
            h = result.controller_state.h[rows]
            h = h if settings.adaptive else torch.full_like(t, settings.dt or 0)
        else:
            settings, h = _along_tape(settings, result.tape), torch.full_like(t, math.inf)
        stepper = result.segment.make_stepper(settings, t, y, None)
        stepper.controller.follow = result.tape is not None
        last = self.tstops.source[self.cursor]
        y, f = restart(self._field(last), settings, t, y)
        if result.tape is not None and self._find_singular_ends(result.tape, f):
            y, f = restart(self._field(last), settings, t, y)
        stepper.start(t, y, f, h)
        return stepper

    def _find_singular_ends(self, tape: Tape, at_stop: States) -> bool:
        """Set `singular` if da/dt is not finite at the start or the stop of some row."""
        t0, stop = self.result.segment.t0[self.rows], self.result.t[self.rows]
        first, last = self.tstops.source[self.first], self.tstops.source[self.cursor]
        at_start = self._field(first)(t0, torch.ones_like(at_stop))
        marks = torch.stack([nan_unless_finite(at_start), nan_unless_finite(at_stop)], 1).isnan()
        if not marks.any():
            return False
        ends = torch.stack([t0, stop], 1)
        others = torch.stack([tape.steps.end[first], tape.steps.start[last]], 1)
        others[:, 0] = torch.where(first == last, stop, others[:, 0])
        self.singular = torch.stack([ends, ends.lerp(others, INSIDE).where(marks, ends)], 2)
        return True

    def _field(self, source: Rows) -> VectorField:
        if (tape := self.result.tape) is None:
            return _BacksolveField(self.system)
        steps = tape.steps.take(source).first_entries(self.a.shape[1])
        return _AdjointField(self.system, steps, self.constants, self.singular)

    def _atol(self, source: Rows, limit: Times) -> float | Tensor:
        settings, y, size = self.settings, self.stepper.y, self.a.shape[1]
        if not settings.adaptive:
            return 0.0
        sizes, z = y[:, -size:].abs(), list(settings.algebraic)
        if z:
            sizes[:, z] = 0  # A multiplier's size depends on the units of its equation.
        scale = torch.maximum(sizes.amax(1, keepdim=True), self.least_scale)
        if settings.implicit:
            # A stiff adjoint would otherwise be followed down through every decade to underflow.
            self.least_scale = scale
        atol = scale * self.floor + torch.finfo(y.dtype).tiny
        if (tape := self.result.tape) is not None:
            if tape.switches is not None:
                # A switch's error in an entry has nothing to do with the size of that entry.
                length = self.stepper.h.minimum((limit - self.stepper.t).abs())
                atol += scale * allowed_error(tape, source, length, settings.adjoint_rtol)[:, None]
            return atol
        of_state = torch.zeros_like(y[:, :size]) + settings.atol
        return torch.cat([of_state, atol.expand_as(of_state)], 1)

    def step(self, dense: bool) -> tuple[AdjointSteps | None, Tensor]:
        """Make an attempt. Returns it if `dense`, and which rows accepted it."""
        tstops, stepper, cursor = self.tstops, self.stepper, self.cursor
        source, limit = tstops.source.index_select(0, cursor), tstops.t.index_select(0, cursor)
        field = self._field(source)
        attempt = stepper.step(field, limit, self._atol(source, limit))
        self.cursor = cursor - attempt.landed.long()
        jumping = None
        if tstops.adjoint_jumps is not None:
            index = tstops.saved[cursor]
            jumping = attempt.landed & (index >= 0)
            if jumping.any():
                self._jump(field, jumping, index, tstops.adjoint_jumps)
        steps = AdjointSteps(stepper.dense(attempt), self.rows, source, jumping) if dense else None
        self._release_finished(attempt)
        return steps, attempt.accepted

    def take_block(self, dense: bool) -> tuple[AdjointSteps | None, Tensor]:
        """The same for a fixed step, with which the steps are known to be the forward pass's."""
        stepper, tstops, rows = self.stepper, self.tstops, self.rows
        count = min(stepper.block_length(self.most_steps_left), self.most_steps_left)
        self.most_steps_left -= count
        number = torch.arange(count, device=rows.device)[:, None]
        cursors = torch.maximum(self.cursor - number, self.first)
        source = tstops.source[cursors]
        block = stepper.take_block(self._field(source[:, None]), tstops.t[cursors])
        ended = block.attempt.stuck.view_as(cursors) | (cursors == self.first)
        last = torch.where(ended, number, count - 1).amin(0)
        attempt = stepper.end_block(block, last)
        self.cursor = self.cursor - last - attempt.accepted.long()
        self._release_finished(attempt)
        needed = (number <= last).view(-1)
        if not dense:
            return None, needed
        steps = stepper.dense(block.attempt)
        return AdjointSteps(steps, rows.repeat(count), source.view(-1), None), needed

    def _jump(self, field: VectorField, jumping: Tensor, index: Rows, jumps: States) -> None:
        stepper, size = self.stepper, self.a.shape[1]
        y = stepper.y.clone()
        y[:, -size:] += jumps[index] * jumping[:, None]
        if self.result.tape is None:
            known = self.saved.y[index[jumping]]
            self._check_reconstruction(self.rows[jumping], y[jumping, :size], known)
            y[jumping, :size] = known
        stepper.y, stepper.f = restart(field, stepper.settings, stepper.t, y)

    def _check_reconstruction(self, rows: Rows, y: States, known: States) -> None:
        """Compare states that were solved backwards with those that the forward pass had."""
        scale = torch.maximum(known.abs(), self.result.y[rows].abs()).amax(1, keepdim=True)
        allowed = _MOST_RECONSTRUCTION_ERROR * scale + 100 * self.settings.atol
        lost = ((y - known).abs() > allowed).any(1)
        self.off_path.update(self.result.segment.system.rows[rows[lost]].tolist())

    def _release_finished(self, attempt: Attempt) -> None:
        """Let go of the rows that have reached their start."""
        stepper, size = self.stepper, self.a.shape[1]
        done = self.cursor < self.first
        exhausted = attempt.stuck | (stepper.spent > self.budget)
        if exhausted.any():
            status = failure_status(attempt.stuck, attempt.error) * (exhausted & ~done)
            raise_for_failures(status, None, self.settings.max_steps, self.system.rows)
        if len(gone := done.nonzero().view(-1)) == 0:
            return
        rows, y = self.rows.index_select(0, gone), stepper.y.index_select(0, gone)
        self.a.index_copy_(0, rows, y[:, -size:])
        if self.result.tape is None:
            self._check_reconstruction(rows, y[:, :size], self.result.segment.y0[rows])
        kept = (~done).nonzero().view(-1)
        stepper.keep(kept)
        self.system = self.system.take(kept)
        self.rows, self.first, self.cursor, self.least_scale = (
            x.index_select(0, kept) for x in (self.rows, self.first, self.cursor, self.least_scale)
        )
        self.constants, self.singular = (
            None if x is None else x.index_select(0, kept) for x in (self.constants, self.singular)
        )


def _linearise(function: Rhs, t: Times, y: States) -> tuple[Tensor, Callable[[Tensor], States]]:
    """The function's value, and the map from u to uᵀ ∂function/∂y."""
    y = y.detach().requires_grad_()
    with torch.enable_grad():
        value = function(t, y)

    def product(u: Tensor) -> States:
        (result,) = vjp((value,), (y,), (u,))
        return torch.zeros_like(y) if result is None else result

    return value, product


class _AdjointField(NamedTuple):
    """da/dt, within one forward step for each row.

    No derivative reads a quadrature variable, so the adjoints of those are `constants`, and a is
    the adjoint of x alone. The integrand then adds a forcing term that does not depend on a, and
    one vector–Jacobian product gives that term for all the stages.
    """

    system: System
    steps: DenseSteps
    constants: Tensor | None
    # For both ends of each row's path: its time, and the time at which to evaluate in its place.
    singular: Float[Tensor, "rows 2 2"] | None

    @property
    def affine(self) -> bool:
        return True

    @property
    def has_multipliers(self) -> bool:
        return True

    def __call__(self, t: Times, a: States) -> States:
        return self.at(t[None])[0](a)

    def at(self, times: Tensor) -> list[Stage]:
        return self._stages(times).at(times)

    def each_step(self, times: Float[Tensor, "steps times rows"]) -> list["_AdjointStages"]:
        """The field for each step of a block, given forward steps of shape (steps, 1, rows)."""
        _, t, y, forcing = self._stages(times)
        each = [None] * len(y) if forcing is None else forcing.unbind()
        points = zip(t.unbind(), y.unbind(), each, strict=True)
        return [_AdjointStages(self.system, *point) for point in points]

    def _stages(self, times: Tensor) -> "_AdjointStages":
        for end in () if self.singular is None else self.singular.unbind(1):
            times = torch.where(times == end[:, 0], end[:, 1], times)
        y = self.steps.at(times)
        t, forcing = times.to(y.dtype), None
        if self.constants is not None:
            _, product = _linearise(self.system.dq_dt, t.flatten(), y.flatten(0, -2))
            u = self.constants.expand(*t.shape, -1).flatten(0, -2)
            forcing = product(-u).reshape(y.shape)
        return _AdjointStages(self.system, t, y, forcing)


class _AdjointStages(NamedTuple):
    """da/dt at the times of one step, given t, y and the forcing term at each."""

    system: System
    t: Float[Tensor, "times rows"]
    y: Float[Tensor, "times rows state"]
    forcing: Float[Tensor, "times rows state"] | None

    def at(self, times: Tensor) -> list[Stage]:
        function = self.system if self.forcing is None else self.system.dx_dt
        forcing = [None] * times.shape[0] if self.forcing is None else self.forcing.unbind()
        points = zip(self.t.unbind(), self.y.unbind(), forcing, strict=True)
        return [_AdjointStage(function, *point).da_dt for point in points]


class _AdjointStage:
    """Stages at the same time share one evaluation of the field, made when the first needs it."""

    def __init__(self, function: Rhs, t: Times, y: States, forcing: States | None) -> None:
        self._point, self._forcing = (function, t, y), forcing
        self._product: Callable[[Tensor], States] | None = None

    def da_dt(self, a: States) -> States:
        if self._product is None:
            self._product = _linearise(*self._point)[1]
        return -self._product(a) if self._forcing is None else self._forcing - self._product(a)


class _BacksolveField(NamedTuple):
    """The derivative of [y, a]."""

    system: System

    def __call__(self, t: Times, both: States) -> States:
        y, a = both.chunk(2, 1)
        velocity, product = _linearise(self.system, t, y.contiguous())
        return torch.cat([velocity.detach(), product(-a)], 1)

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self.__call__, t) for t in times.unbind()]
