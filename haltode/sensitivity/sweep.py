"""Solving the adjoint equation da/dt = −aᵀ ∂F/∂z backwards.

z is read from the tape, or if there is none, solved backwards beside a.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from haltode.sensitivity.drift import Drift
from haltode.sensitivity.equation import Alongside, AlongTape
from haltode.sensitivity.route import Route
from haltode.sensitivity.steps import AdjointSteps
from haltode.solvers.batched import BatchedStepper
from haltode.solvers.explicit import ExplicitStepper
from haltode.solvers.forward import make_stepper
from haltode.solvers.legs import Run, Saves
from haltode.solvers.results import Status, raise_for_failures
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, failure, nan_unless_finite
from haltode.solvers.system import Field, Rows, States


def constant_adjoints(run: Run, route: Route, a: States) -> Tensor | None:
    """The adjoints of the system's integrals, if the sweep can leave them out."""
    reads = run.leg.system.reads
    if reads is None or run.tape is None or run.leg.settings.implicit:
        return None
    assert route.kicks is None
    return a[:, reads:]


def sweep(run: Run, saves: Saves, route: Route, a: States, dense: bool) -> Iterator[AdjointSteps]:
    """Take `a` from each row's stop back to its start, in place.

    Yields the steps on the way if `dense`. No backward step spans two forward steps: where a is
    nearly constant they would otherwise grow without limit, and skip what the field does.
    """
    matters = (a != 0).any(1)  # Rows that the loss ignores are never evaluated again.
    finite = nan_unless_finite(a)
    if route.kicks is not None:
        matters[saves.rows[(route.kicks != 0).any(1)]] = True
        finite.index_add_(0, saves.rows, nan_unless_finite(route.kicks))
    settings, names = run.leg.settings, run.leg.system.rows
    raise_for_failures(finite.isnan() * Status.NONFINITE, None, settings.max_steps, names)
    if len(rows := (matters & (route.count > 0)).nonzero()[:, 0]) == 0:
        return

    going = _Sweep(run, saves, route, a, rows)
    while len(going.rows):
        made, accepted = going.stride(dense) if going.strides else going.advance(dense)
        if made is not None:
            yield made if accepted.all() else made.take(accepted.nonzero()[:, 0])
    going.drift.warn()


class _Sweep:
    """The rows whose adjoint is still on its way, each with a `cursor` on its next stop."""

    def __init__(self, run: Run, saves: Saves, route: Route, a: States, rows: Rows) -> None:
        self.run, self.saves, self.route, self.rows = run, saves, route, rows
        self.system, self.drift = run.leg.system.take(rows), Drift(run)
        self.first = route.first[rows]
        self.cursor = self.first + route.count[rows] - 1
        settings, constants = run.leg.settings, constant_adjoints(run, route, a)
        # A forward step that has to be split costs a rejection and two steps.
        self.budget = settings.max_steps + 3 * int(route.count.max())
        self.a, self.constants, self.least = a, None, a.new_zeros(len(rows), 1)
        if constants is not None:
            self.a, self.constants = a[:, : run.leg.system.reads], constants[rows]
            self.least = self.constants.abs().amax(1, keepdim=True)
        # The constants have no error, but they count among the entries of its root mean square.
        slack = math.sqrt(a.shape[1] / self.a.shape[1])
        self.floor = slack * settings.adjoint_floor(torch.finfo(a.dtype).eps)
        self.stepper = self._begin(replace(settings, rtol=slack * settings.adjoint_rtol))
        fixed = isinstance(self.stepper, ExplicitStepper) and not settings.adaptive
        self.strides = fixed and run.tape is not None and route.kicks is None
        self.most_left = int(route.count[rows].max())

    def _begin(self, settings: Settings) -> Stepper:
        run, rows = self.run, self.rows
        t, y = run.t[rows], self.a[rows]
        if run.tape is None:
            weights = None if settings.weights is None else settings.weights.repeat(2)
            settings, y = replace(settings, weights=weights), torch.cat([run.y[rows], y], 1)
            h = run.momentum.h[rows] if settings.adaptive else torch.full_like(t, settings.dt or 0)
        else:
            settings, h = replace(settings, dt_max=None), torch.full_like(t, math.inf)
        stepper = make_stepper(settings, t, y, self._field(self.route.source[self.cursor])(t, y))
        stepper.follow = run.tape is not None
        stepper.begin(h)
        return stepper

    def _field(self, source: Rows) -> Field:
        if (tape := self.run.tape) is None:
            return Alongside(self.system)
        steps = tape.steps.take(source).first_entries(self.a.shape[1])
        return AlongTape(self.system, steps, self.constants)

    def _atol(self) -> float | Tensor:
        settings, y, size = self.run.leg.settings, self.stepper.y, self.a.shape[1]
        if not settings.adaptive:
            return 0.0
        largest = torch.maximum(y[:, -size:].abs().amax(1, keepdim=True), self.least)
        if settings.implicit:
            self.least = largest  # Or it would be followed through every decade to underflow.
        atol = largest * self.floor + torch.finfo(y.dtype).tiny
        if self.run.tape is not None:
            return atol
        of_z = torch.zeros_like(y[:, :size]) + settings.atol
        return torch.cat([of_z, atol.expand_as(of_z)], 1)

    def advance(self, dense: bool) -> tuple[AdjointSteps | None, Tensor]:
        """Make attempts until it is time for a look. Returns them, and which were accepted."""
        # Without a tape, z is set right at each saved time, and its drift is looked at.
        watchful = self.run.tape is None and self.route.kicks is not None
        made, accepted = [], []
        for left in reversed(range(1 if watchful else self.stepper.look_every)):
            attempt, source, kicked = self._step(look=left == 0)
            accepted.append(attempt.accepted)
            if dense:
                made.append(AdjointSteps(self.stepper.dense(attempt), self.rows, source, kicked))
        self._settle(attempt)
        return AdjointSteps.join(made) if dense else None, torch.cat(accepted)

    def stride(self, dense: bool) -> tuple[AdjointSteps | None, Tensor]:
        """The same for a fixed step, with which the steps are known to be the forward pass's."""
        stepper, route, rows = self.stepper, self.route, self.rows
        assert isinstance(stepper, ExplicitStepper)
        count = min(stepper.stride_length(self.most_left), self.most_left)
        self.most_left -= count
        number = torch.arange(count, device=rows.device)[:, None]
        cursors = torch.maximum(self.cursor - number, self.first)
        source = route.source[cursors]
        stride = stepper.stride(self._field(source[:, None]), route.t[cursors])
        every = stride.attempt
        ended = every.stuck.view_as(cursors) | (cursors == self.first)
        last = torch.where(ended, number, count - 1).amin(0)
        attempt = stepper.stop_at(stride, last)
        self.cursor = self.cursor - last - attempt.accepted.long()
        self._settle(attempt)
        made = (
            AdjointSteps(stepper.dense(every), rows.repeat(count), source.view(-1), None)
            if dense
            else None
        )
        return made, (number <= last).view(-1)

    def _step(self, look: bool) -> tuple[Attempt, Rows, Tensor | None]:
        """An attempt, the forward steps that it lies in, and which rows' a jumped at its end."""
        route, stepper, cursor = self.route, self.stepper, self.cursor
        source, limit = route.source.index_select(0, cursor), route.t.index_select(0, cursor)
        field = self._field(source)
        if look:
            attempt = stepper.step(field, limit, self._atol())
        else:
            assert isinstance(stepper, BatchedStepper)
            before = stepper.snapshot()
            attempt = stepper.step(field, limit, self._atol())
            last = attempt.landed & (cursor == self.first)
            attempt = stepper.hold(last | self._spent(attempt), before, attempt)
        self.cursor = cursor - attempt.landed.long()
        if route.kicks is None:
            return attempt, source, None
        saved = route.saved[cursor]
        kicked = attempt.landed & (saved >= 0)
        if not look or kicked.any():
            self._kick(field, kicked, saved, route.kicks)
        return attempt, source, kicked

    def _kick(self, field: Field, kicked: Tensor, saved: Rows, kicks: States) -> None:
        stepper, size = self.stepper, self.a.shape[1]
        y = stepper.y.clone()
        y[:, -size:] += kicks[saved] * kicked[:, None]
        if self.run.tape is None:
            known = self.saves.y[saved[kicked]]
            self.drift.measure(self.rows[kicked], y[kicked, :size], known)
            y[kicked, :size] = known
        stepper.y, stepper.f = y, field(stepper.t, y)

    def _spent(self, attempt: Attempt) -> Tensor:
        return attempt.stuck | (self.stepper.spent > self.budget)

    def _settle(self, attempt: Attempt) -> None:
        """Let go of the rows that have reached their start."""
        run, stepper, size = self.run, self.stepper, self.a.shape[1]
        done, spent = self.cursor < self.first, self._spent(attempt)
        if spent.any():
            status = failure(attempt.stuck, attempt.error) * (spent & ~done)
            raise_for_failures(status, None, run.leg.settings.max_steps, self.system.rows)
        if len(gone := done.nonzero().view(-1)) == 0:
            return
        rows, y = self.rows.index_select(0, gone), stepper.y.index_select(0, gone)
        self.a.index_copy_(0, rows, y[:, -size:])
        if run.tape is None:
            self.drift.measure(rows, y[:, :size], run.leg.y0[rows])
        kept = (~done).nonzero().view(-1)
        stepper.keep(kept)
        self.system = self.system.take(kept)
        self.rows, self.first, self.cursor, self.least = (
            x.index_select(0, kept) for x in (self.rows, self.first, self.cursor, self.least)
        )
        if self.constants is not None:
            self.constants = self.constants.index_select(0, kept)
