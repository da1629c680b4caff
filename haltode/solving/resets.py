"""Events that change the state. A reset is a stop and a fresh start, with autograd between."""

import torch
from torch import Tensor

from haltode.solvers.callback import Callback
from haltode.solvers.legs import Run
from haltode.solvers.results import Resets, Status
from haltode.solvers.stepper import nan_unless_finite, shortest_step
from haltode.solvers.system import Rows, States, System, Times
from haltode.solving.path import without_failed


def _reset(system: System, reset: Callback, t: Times, y: States, past: States) -> States:
    """The reset sees the state just `past` the root, so that a test like `y >= 1` holds in it.

    What it leaves alone stays just short of the root, at `y`.
    """
    after = system.like_state(reset, t, past + (y - y.detach()))
    return torch.where(after == past, y.detach() + (after - after.detach()), after)


class Resetter:
    """Applies the resets that each leg ends in, and keeps their record."""

    def __init__(self, like: Rows, most: int) -> None:
        self._count, self._most = torch.zeros_like(like), most
        self._last_event = torch.full_like(like, -1)
        self._entries: list[tuple[Rows, Rows, Rows, Times]] = []

    def apply(
        self, system: System, run: Run, y: States, t: Times, status: Tensor
    ) -> tuple[States, Tensor]:
        """The states to go on from, and which rows were reset. Those that fail get a `status`."""
        events, names = system.events, system.rows
        done = torch.zeros_like(status, dtype=torch.bool)
        sides = run.momentum.sides
        if events is None or sides is None or (past := sides.past) is None:
            return y, done
        due = (status == Status.EVENT) & events.carries_on[run.event]
        # When the clock cannot tell two bounces apart, a second reset would undo the first.
        piled_up = (run.event == self._last_event[names]) & (
            (run.t - run.leg.t0).abs() <= shortest_step(run.t)
        )
        too_many = due & (piled_up | (self._count[names] >= self._most))
        status.masked_fill_(too_many, Status.MAX_EVENTS)

        for i, reset in enumerate(events.resets):
            rows = (due & ~too_many & (events.owner[run.event] == i)).nonzero()[:, 0]
            while reset is not None and len(rows):
                after = _reset(system.take(rows), reset, t[rows], y[rows], past[rows])
                finite = nan_unless_finite(after.detach()) == 0
                if finite.all():
                    y, done[rows] = y.index_put((rows,), after), True
                    break
                # Again without those rows, whose NaN would reach the reset's parameters.
                status[rows[~finite]], rows = Status.NONFINITE, rows[finite]

        which = names[done]
        self._entries.append((which, self._count[which], run.event[done], t[done]))
        self._count[which] += 1
        self._last_event[names] = torch.where(done, run.event, -1)
        return y, done

    def record(self, like: Times, status: Tensor) -> Resets:
        shape = len(like), int(self._count.max()) if self._entries else 0
        t, event = like.new_full(shape, torch.nan), self._count.new_full(shape, -1)
        if self._entries:
            rows, places, events, times = map(torch.cat, zip(*self._entries, strict=True))
            event[rows, places] = events
            t = without_failed(t.index_put((rows, places), times.to(t.dtype)), status)
        return Resets(t, event, self._count)
