"""The steps of a leg's forward pass, and the bookkeeping as rows leave the batch."""

import math

import torch
from torch import Tensor

from haltode.solvers.batched import BatchedStepper
from haltode.solvers.dense import Recorder, Steps
from haltode.solvers.events import Brackets, Watch
from haltode.solvers.explicit import ExplicitStepper
from haltode.solvers.legs import PAUSED, Run
from haltode.solvers.results import Status
from haltode.solvers.roots import stop_at_level, stop_at_roots
from haltode.solvers.stepper import Attempt, Stepper, failure
from haltode.solvers.system import Rows, States, Times


class Loop:
    """The rows of a run that are still going, and what is known of those that have left."""

    def __init__(
        self, run: Run, rows: Rows, stepper: Stepper, recorder: Recorder | None, until: Times | None
    ) -> None:
        leg, sides = run.leg, run.momentum.sides
        self.run, self.rows, self.stepper, self.recorder = run, rows, stepper, recorder
        self.system, self.limit, self.until = leg.system.take(rows), leg.t1[rows], until
        self.watch = None if sides is None else Watch(leg.system, sides, leg.t0)
        self.level = leg.system.events and leg.system.events.level
        self.attempts, self.accepted, self.held = 0, torch.zeros_like(rows), torch.zeros_like(rows)
        spent = 0 if leg.momentum is None else float(stepper.spent.max())
        self.spare_steps = leg.settings.max_steps - spent
        fixed = isinstance(stepper, ExplicitStepper) and not stepper.adaptive
        self.strides = fixed and self.watch is None and leg.grid is None
        if self.strides:
            end = self.limit if until is None else until[rows]
            lengths = (end - stepper.t).abs() / stepper.next_steps()
            self.fixed_steps = math.ceil(min(float(lengths.max()) - 1e-6, leg.settings.max_steps))
        self.crossings: list[Brackets] = []
        self.last_steps: list[Steps] = []  # of the rows that left, if there is a `level`
        self.left: list[list[Tensor]] = []
        self.left_at: list[tuple[int, int, int]] = []  # their number, the attempts and the calls

    def step(self, last: bool) -> None:
        """Make an attempt, and let go of the rows that it has brought to a stop."""
        attempt, failed, done = self._attempt()
        self.accepted += attempt.accepted
        steps = None
        if self.recorder is not None:
            self.recorder.add(steps := self.stepper.for_tape(attempt), self.rows, attempt.accepted)
            self.recorder.sift()
        if self.watch and (found := self._crossed(self.watch, attempt, steps)) is not None:
            self.crossings.append(found)
            done |= torch.isin(self.rows, found.rows)
        if last or done.any():
            self._leave(done | last, attempt, failed)

    def step_unseen(self) -> None:
        """Make an attempt without reading any result, holding the rows that it might stop."""
        stepper, steps = self.stepper, None
        assert isinstance(stepper, BatchedStepper)
        before = stepper.snapshot()
        attempt, _, held = self._attempt()
        if self.watch is not None:
            steps, movable = stepper.dense(attempt), attempt.accepted & ~held
            held |= self.watch.suspects(self.rows, steps, stepper.y, movable) & movable
        accepted = stepper.hold(held, before, attempt).accepted
        self.accepted += accepted
        self.held += held
        if self.recorder is not None:
            self.recorder.add(steps or stepper.for_tape(attempt), self.rows, accepted)

    def stride(self, pause: int | None) -> None:
        """Take several fixed steps, and only then see which of them each row needed."""
        stepper, rows = self.stepper, self.rows
        assert isinstance(stepper, ExplicitStepper)
        # The steps after a row's stop are wasted, so where that may come soon, strides start short.
        count = stepper.stride_length(2 + self.attempts // 3 if self.level else self.fixed_steps)
        count = min(count, max(1, self.fixed_steps - self.attempts))
        count = count if pause is None else min(count, pause - self.attempts)
        ends = stepper.fixed_ends(self.limit, count)
        stride = stepper.stride(self.system, ends)
        every, y = stride.attempt, stride.y
        every = every._replace(landed=every.accepted & (ends == self.limit).view(-1))
        self.attempts += count
        number = torch.arange(count, device=rows.device)[:, None]
        _, done = self._judge(every, every.end, y, (stepper.spent + number + 1).view(-1))
        last = torch.where(done.view_as(ends), number, count - 1).amin(0)
        attempt = stepper.stop_at(stride._replace(attempt=every), last)
        self.accepted += last + attempt.accepted
        self.held += count - 1 - last
        if self.recorder is not None:
            needed = every.accepted & (number <= last).view(-1)
            self.recorder.add(stepper.for_tape(every), rows.repeat(count), needed)
            self.recorder.sift()
        failed, done = self._judge(attempt, stepper.t, stepper.y, stepper.spent)
        if self.attempts == pause or done.any():
            self._leave(done | (self.attempts == pause), attempt, failed)

    def _attempt(self) -> tuple[Attempt, Tensor, Tensor]:
        """Also the rows that have failed, and all that stop unless a watched event comes first."""
        stepper, leg = self.stepper, self.run.leg
        limit = self.limit if leg.grid is None else leg.grid[self.attempts].expand_as(self.limit)
        attempt = stepper.step(self.system, limit, leg.settings.atol)
        if leg.grid is not None:
            attempt = attempt._replace(landed=attempt.landed & (attempt.end == self.limit))
        self.attempts += 1
        return attempt, *self._judge(attempt, stepper.t, stepper.y, stepper.spent)

    def _judge(self, attempt: Attempt, t: Times, y: States, spent: Tensor) -> tuple[Tensor, Tensor]:
        """Which rows have failed, and which stop, after an attempt that left them like this."""
        failed = attempt.stuck
        if self.attempts >= self.spare_steps:
            failed = failed | (spent >= self.run.leg.settings.max_steps)
        done = attempt.landed | failed
        if self.level:
            done |= y.select(1, self.level.column) >= self.level.value
        if self.until is not None:
            until = self.until[self.rows].repeat(len(t) // len(self.rows))
            done |= (t - until) * (attempt.end - attempt.start).sign() >= 0
        return failed, done

    def _crossed(self, watch: Watch, attempt: Attempt, steps: Steps | None) -> Brackets | None:
        rows, y, index = self.rows, self.stepper.y, attempt.accepted.nonzero()[:, 0]
        if len(index) == 0:
            return None
        steps = steps or self.stepper.dense(attempt)
        if len(index) < len(rows):
            steps, rows, y = steps.take(index), rows[index], y[index]
        return watch.crossed(rows, steps, y)

    def _leave(self, done: Tensor, attempt: Attempt, failed: Tensor) -> None:
        stepper = self.stepper
        gone, kept = done.nonzero().view(-1), (~done).nonzero().view(-1)
        facts = [self.rows, stepper.y, stepper.t, stepper.next_steps(), stepper.spent]
        facts += [self.accepted, self.held, attempt.landed, failed, attempt.stuck, attempt.error]
        self.left.append([x.index_select(0, gone) for x in facts])
        self.left_at.append((len(gone), self.attempts, stepper.calls))
        if self.level:
            self.last_steps.append(stepper.dense(attempt.take(gone)))
        stepper.keep(kept)
        self.system = self.system.take(kept)
        self.rows, self.limit, self.accepted, self.held = (
            x.index_select(0, kept) for x in (self.rows, self.limit, self.accepted, self.held)
        )

    def finish(self) -> None:
        """Write into the run how each row left."""
        run, facts = self.run, map(torch.cat, zip(*self.left, strict=True))
        rows, y, t, h, spent, accepted, held, landed, failed, stuck, error = facts
        sizes, *counts = rows.new_tensor(self.left_at).unbind(1)
        attempts, calls = torch.stack(counts).repeat_interleave(sizes, 1, output_size=len(rows))
        run.y[rows], run.t[rows], run.momentum.h[rows], run.momentum.spent[rows] = y, t, h, spent
        run.steps[rows], run.rejected[rows] = accepted, attempts - held - accepted
        run.evaluations[rows] += calls - held * run.leg.settings.calls_in_a_step
        status = torch.where(failed, failure(stuck, error), PAUSED)
        run.status[rows] = status.masked_fill_(landed, Status.REACHED_END)
        if self.level and len(i := (y[:, self.level.column] >= self.level.value).nonzero()[:, 0]):
            stop_at_level(self.level, rows[i], Steps.join(self.last_steps).take(i), run)
        if self.crossings:
            stop_at_roots(Brackets.join(self.crossings), run)
