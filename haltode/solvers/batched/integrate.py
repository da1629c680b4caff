"""The forward loop in PyTorch: step through one segment until every row has stopped.

A segment is a stretch over which the field is smooth and the state is continuous. A solve is one
segment, unless jumps, resets or checkpoints cut it into several.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from haltode.core.functions import FIELD_CHANGED
from haltode.core.solution import Status
from haltode.core.system import Rows, States, System, Times
from haltode.options import Settings
from haltode.solvers.batched.dense import DenseSteps, Tape, TapeRecorder, TensorRecord
from haltode.solvers.batched.events import (
    Brackets,
    EventDetector,
    EventSides,
    Roots,
    initial_sides,
    locate_roots,
    locate_threshold,
    off_surface,
)
from haltode.solvers.batched.radau import make_consistent
from haltode.solvers.batched.stepper import (
    Attempt,
    Stepper,
    failure_status,
    nan_unless_finite,
    shortest_step,
)

# The status of a row that stopped at a checkpoint. No user sees it.
PAUSED = -1

# (settings, t, y, `System.x_size`) → a stepper for times and states like these
StepperFactory = Callable[[Settings, Times, States, int | None], Stepper]


@dataclass(frozen=True)
class ControllerState(TensorRecord):
    """What one segment hands to the next."""

    h: Times  # the step to try
    spent: Times  # how many of `max_steps` are used up
    sides: EventSides | None


@dataclass(frozen=True)
class Segment(TensorRecord):
    system: System
    settings: Settings
    make_stepper: StepperFactory
    y0: States
    t0: Times
    t1: Times
    controller_state: ControllerState | None = None
    grid: Tensor | None = None  # where each fixed step ends, if not after `dt`


@dataclass(frozen=True)
class SegmentResult(TensorRecord):
    """Where and why each row of a segment stopped, and the work that it took."""

    segment: Segment
    y: States
    t: Times
    event: Rows
    status: Rows
    steps: Rows
    rejected: Rows
    evaluations: Rows
    controller_state: ControllerState
    f0: States | None = None  # dy/dt at the start
    tape: Tape | None = None

    def off_surface(
        self, end: str, rows: Rows | slice, t: Times, y: States
    ) -> tuple[Times, States]:
        """Where to evaluate the field at some rows' "start" or "stop". See `EventSides`."""
        if (sides := self.controller_state.sides) is None:
            return t, y
        return off_surface(
            t, y, (sides.start_offset if end == "start" else sides.stop_offset)[rows]
        )


@dataclass(frozen=True)
class SavedStates(TensorRecord):
    """The states at the saved times within a segment, each with its row of that segment."""

    rows: Rows
    t: Times
    y: States


@torch.no_grad()
def integrate(
    segment: Segment,
    recorder: TapeRecorder | None,
    pause: int | None = None,
    repeat: SegmentResult | None = None,
) -> SegmentResult:
    """Solve each row to its event or to `t1`.

    Args:
        pause: Stop the rows that are still going after this many attempts.
        repeat: Take the steps of this result again, up to and including each row's last.
    """
    result, rows, stepper = _start(segment, repeat)
    if stepper is None:
        return result
    loop = _Loop(result, rows, stepper, recorder, None if repeat is None else repeat.t)
    while len(loop.rows):
        if loop.in_blocks:
            loop.take_block(pause)
        else:
            loop.step(pause)
    loop.finish()
    return result if recorder is None else replace(result, tape=recorder.tape(len(result.y)))


def with_tape(result: SegmentResult) -> SegmentResult:
    """The same result with its whole tape, for which its steps are taken again if need be."""
    if result.tape is not None:
        return result
    segment = replace(result.segment, system=replace(result.segment.system, events=None))
    again = integrate(segment, TapeRecorder(), repeat=result)
    tape, settings = again.tape, segment.settings
    if tape is None:
        return result
    rows = ((result.status <= Status.EVENT) & (result.t != segment.t0)).nonzero()[:, 0]
    t, y = result.t[rows], result.y[rows]
    same = bool((tape.count[rows] > 0).all())
    if same:
        # Steps repeat exactly, unless an operation is not deterministic or another row failed.
        rtol = max(settings.rtol, 100 * torch.finfo(y.dtype).eps)
        allowed = 10 * (settings.atol + rtol * y.abs().amax(1, keepdim=True))
        taped = tape.around(rows, t).at(t)
        size = taped.shape[1]
        now = torch.where((again.t[rows] == t)[:, None], again.y[rows, :size], taped)
        same = bool(((now - y[:, :size]).abs() <= allowed).all())
    if not same:
        raise RuntimeError(FIELD_CHANGED)
    return replace(result, tape=tape)


def _start(
    segment: Segment, repeat: SegmentResult | None
) -> tuple[SegmentResult, Rows, Stepper | None]:
    """Set up the rows that have a step to take, and mark those that cannot begin.

    The result's segment starts from consistent states.
    """
    system, settings, t, y = segment.system, segment.settings, segment.t0, segment.y0
    before = segment.controller_state
    status, steps, rejected, evaluations = t.new_zeros(4, len(y), dtype=torch.int64).unbind()
    if settings.algebraic and repeat is None and len(y):
        y, found, calls = make_consistent(system, settings, t, y, settings.atol)
        segment = replace(segment, y0=y)
        status.masked_fill_(~found, Status.INCONSISTENT)
        evaluations += calls
    h = torch.full_like(t, settings.dt or 0.0)
    state = ControllerState(
        h, torch.zeros_like(t) if before is None else before.spent.clone(), None
    )
    counts = (torch.full_like(status, -1), status, steps, rejected, evaluations)
    result = SegmentResult(segment, y.clone(), t.clone(), *counts, state)
    if len(y) == 0:
        return result, system.rows, None

    f = system(t, y) if repeat is None else system(*repeat.off_surface("start", slice(None), t, y))
    evaluations += 1
    broken = (nan_unless_finite(y) + nan_unless_finite(f)).isnan()
    if system.events is not None and system.events.threshold is None:
        g = system.event_values(t, y)
        broken |= g.isnan().any(1)
        sides = initial_sides(system, t, y, f, segment.t1, g, before.sides if before else None)
        state = replace(state, sides=sides)
        if before and len(i := sides.start_offset.any(1).nonzero()[:, 0]):
            f[i] = system.take(i)(*off_surface(t[i], y[i], sides.start_offset[i]))
            evaluations[i] += 1
    result = replace(result, controller_state=state, f0=f)
    status.masked_fill_(broken, Status.NONFINITE)
    rows = ((status == Status.REACHED_END) & (t != segment.t1)).nonzero()[:, 0]
    if len(rows) == 0:
        return result, rows, None

    t, y, f = t[rows], y[rows], f[rows]
    stepper = segment.make_stepper(settings, t, y, system.x_size)
    h = (before.h if before is not None and settings.adaptive else h)[rows]
    # A row that has yet to take a step has no size for one, unless the user gave it.
    if len(i := (h == 0).nonzero()[:, 0]):
        h[i] = stepper.initial_step(system.take(rows[i]), t[i], y[i], f[i], segment.t1[rows[i]])
        evaluations[rows[i]] += 1
    if before is not None and settings.adaptive:
        h = h.maximum(100 * shortest_step(t, y.dtype))
    stepper.start(t, y, f, h)
    stepper.spent = state.spent[rows]
    return result, rows, stepper


class _Loop:
    """The rows of a segment that are still going, and what is known of those that have left."""

    def __init__(
        self,
        result: SegmentResult,
        rows: Rows,
        stepper: Stepper,
        recorder: TapeRecorder | None,
        until: Times | None,
    ) -> None:
        segment, sides = result.segment, result.controller_state.sides
        self.result, self.rows, self.stepper, self.recorder = result, rows, stepper, recorder
        self.system, self.limit, self.until = segment.system.take(rows), segment.t1[rows], until
        self.settings, self.grid = segment.settings, segment.grid
        self.detector = None if sides is None else EventDetector(segment.system, sides, segment.t0)
        self.threshold = segment.system.events and segment.system.events.threshold
        self.attempts, self.accepted = 0, torch.zeros_like(rows)
        # The attempts that count for nothing, since they came after the row's stop in a block.
        self.discarded = torch.zeros_like(rows)
        spent = 0 if segment.controller_state is None else float(stepper.spent.max())
        self.spare_steps = self.settings.max_steps - spent
        self.in_blocks = stepper.takes_blocks and sides is None and segment.grid is None
        if self.in_blocks:
            end = self.limit if until is None else until[rows]
            lengths = (end - stepper.t).abs() / stepper.h
            self.fixed_steps = math.ceil(min(float(lengths.max()) - 1e-6, self.settings.max_steps))
        self.crossings: list[Brackets] = []
        # Each time that some rows leave, these lists get an entry.
        self.last_steps: list[DenseSteps] = []  # only if there is a threshold
        self.final_values: list[list[Tensor]] = []
        self.final_counts: list[tuple[int, int, int]] = []  # rows, attempts and evaluations

    def step(self, pause: int | None) -> None:
        """Make an attempt, and let go of the rows that it has brought to a stop."""
        stepper, grid = self.stepper, self.grid
        limit = self.limit if grid is None else grid[self.attempts].expand_as(self.limit)
        attempt = stepper.step(self.system, limit, self.settings.atol)
        if grid is not None:
            attempt = attempt._replace(landed=attempt.landed & (attempt.end == self.limit))
        self.attempts += 1
        failed, done = self._judge(attempt, stepper.t, stepper.y, stepper.spent)
        self.accepted += attempt.accepted
        steps = None
        if self.recorder is not None:
            steps = stepper.dense_of_x(attempt)
            self.recorder.add(steps, self.rows, attempt.accepted)
        if self.detector and (found := self._crossed(self.detector, attempt, steps)) is not None:
            self.crossings.append(found)
            done |= torch.isin(self.rows, found.rows)
        if self.attempts == pause or done.any():
            self._leave(done | (self.attempts == pause), attempt, failed)

    def take_block(self, pause: int | None) -> None:
        """Take several fixed steps, and only then see which of them each row needed."""
        stepper, rows = self.stepper, self.rows
        # The steps after a row's stop are wasted, so where that may come soon, blocks start short.
        count = stepper.block_length(2 + self.attempts // 3 if self.threshold else self.fixed_steps)
        count = min(count, max(1, self.fixed_steps - self.attempts))
        count = count if pause is None else min(count, pause - self.attempts)
        ends = stepper.fixed_ends(self.limit, count)
        block = stepper.take_block(self.system, ends)
        every = block.attempt
        every = every._replace(landed=every.accepted & (ends == self.limit).view(-1))
        self.attempts += count
        number = torch.arange(count, device=rows.device)[:, None]
        _, done = self._judge(every, every.end, block.y, (stepper.spent + number + 1).view(-1))
        last = torch.where(done.view_as(ends), number, count - 1).amin(0)
        attempt = stepper.end_block(block._replace(attempt=every), last)
        self.accepted += last + attempt.accepted
        self.discarded += count - 1 - last
        if self.recorder is not None:
            needed = every.accepted & (number <= last).view(-1)
            self.recorder.add(stepper.dense_of_x(every), rows.repeat(count), needed)
        failed, done = self._judge(attempt, stepper.t, stepper.y, stepper.spent)
        if self.attempts == pause or done.any():
            self._leave(done | (self.attempts == pause), attempt, failed)

    def _judge(self, attempt: Attempt, t: Times, y: States, spent: Tensor) -> tuple[Tensor, Tensor]:
        """Which rows have failed, and which are done, after an attempt that left them like this.

        The detector's events are not among the reasons yet.
        """
        failed = attempt.stuck
        if self.attempts >= self.spare_steps:
            failed = failed | (spent >= self.settings.max_steps)
        done = attempt.landed | failed
        if self.threshold:
            done |= y.select(1, self.threshold.column) >= self.threshold.value
        if self.until is not None:
            until = self.until[self.rows].repeat(len(t) // len(self.rows))
            done |= (t - until) * (attempt.end - attempt.start).sign() >= 0
        return failed, done

    def _crossed(
        self, detector: EventDetector, attempt: Attempt, steps: DenseSteps | None
    ) -> Brackets | None:
        rows, y, index = self.rows, self.stepper.y, attempt.accepted.nonzero()[:, 0]
        if len(index) == 0:
            return None
        steps = steps or self.stepper.dense(attempt)
        if len(index) < len(rows):
            steps, rows, y = steps.take(index), rows[index], y[index]
        return detector.crossings(rows, steps, y)

    def _leave(self, done: Tensor, attempt: Attempt, failed: Tensor) -> None:
        stepper = self.stepper
        gone, kept = done.nonzero().view(-1), (~done).nonzero().view(-1)
        values = [self.rows, stepper.y, stepper.t, stepper.h, stepper.spent, self.accepted]
        values += [self.discarded, attempt.landed, failed, attempt.stuck, attempt.error]
        self.final_values.append([x.index_select(0, gone) for x in values])
        self.final_counts.append((len(gone), self.attempts, stepper.evaluations))
        if self.threshold:
            self.last_steps.append(stepper.dense(attempt.take(gone)))
        stepper.keep(kept)
        self.system = self.system.take(kept)
        self.rows, self.limit, self.accepted, self.discarded = (
            x.index_select(0, kept) for x in (self.rows, self.limit, self.accepted, self.discarded)
        )

    def finish(self) -> None:
        """Write into the result how each row left, and move those with an event to its root."""
        result, state, threshold = self.result, self.result.controller_state, self.threshold
        values = map(torch.cat, zip(*self.final_values, strict=True))
        rows, y, t, h, spent, accepted, discarded, landed, failed, stuck, error = values
        sizes, *counts = rows.new_tensor(self.final_counts).unbind(1)
        attempts, calls = torch.stack(counts).repeat_interleave(sizes, 1, output_size=len(rows))
        result.y[rows], result.t[rows], state.h[rows], state.spent[rows] = y, t, h, spent
        result.steps[rows], result.rejected[rows] = accepted, attempts - discarded - accepted
        result.evaluations[rows] += calls - discarded * self.settings.evaluations_in_a_step
        status = torch.where(failed, failure_status(stuck, error), PAUSED)
        result.status[rows] = status.masked_fill_(landed, Status.REACHED_END)
        if threshold and len(i := (y[:, threshold.column] >= threshold.value).nonzero()[:, 0]):
            steps = DenseSteps.join(self.last_steps).take(i)
            self._stop_at(locate_threshold(threshold, steps), rows[i], steps)
        if self.crossings:
            assert state.sides is not None
            brackets = Brackets.join(self.crossings)
            roots = locate_roots(result.segment.system, self.settings, brackets, state.sides)
            self._stop_at(roots, brackets.rows, brackets.steps)
            if self.settings.algebraic and state.sides.past is not None:
                self._allow_for_restart(roots, brackets.rows, state.sides)

    def _allow_for_restart(self, roots: Roots, rows: Rows, sides: EventSides) -> None:
        """After a reset, the next segment takes the dense output's error out of algebraic entries.

        That must not count as leaving the event's surface, or the same root would be found again.
        """
        system, settings = self.result.segment.system.take(rows), self.settings
        y = make_consistent(system, settings, roots.t, roots.y, settings.atol).y
        sides.rounding[rows] += 2 * (system.event_values(roots.t, y) - sides.at_stop[rows]).abs()

    def _stop_at(self, roots: Roots, rows: Rows, steps: DenseSteps) -> None:
        result = self.result
        result.y[rows], result.t[rows], result.event[rows], result.status[rows] = roots
        result.controller_state.h[rows] = (steps.end - steps.start).abs()
