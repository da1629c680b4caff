"""Between the segments of a solve: jumps, impulses, resets and the saving of states."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltode._torch import is_tracked
from haltode.core.functions import UserFunction
from haltode.core.problem import TimeTable, rounding
from haltode.core.solution import Resets, Status
from haltode.core.system import ImpulseTable, Rows, States, System, Times
from haltode.solvers.batched.events import EventSides
from haltode.solvers.batched.integrate import SavedStates, SegmentResult
from haltode.solvers.batched.stepper import nan_unless_finite, shortest_step


class Jumps:
    """Each jump ends one segment and starts the next, which gives it the gradient a · (f⁻ − f⁺).

    The first columns of the times are those of impulses. One of these stays a row's next jump until
    it has been applied, so it may end a segment of no length.
    """

    def __init__(
        self, times: TimeTable, impulses: int, direction: Times, dtype: torch.dtype
    ) -> None:
        self._direction, self._dtype = direction, dtype
        keys, columns = (times * direction[:, None]).sort(stable=True)
        self._keys = F.pad(F.pad(keys, (1, 0), value=-math.inf), (0, 1), value=math.inf)
        self._impulse = F.pad(columns.masked_fill(columns >= impulses, -1), (1, 1), value=-1)
        # Each row's places among the keys: of its next jump, and just past its last impulse.
        self._next, self._applied = columns.new_zeros(2, len(times)).unbind()

    def next_segment(self, rows: Rows, t: Times, t1: Times) -> tuple[Times, Tensor, Tensor]:
        """Where the segments from `t` end, whether that is a jump, and the field's window."""
        direction, keys = self._direction[rows], self._keys.detach()[rows]
        now = (t * direction)[:, None]
        first = torch.searchsorted(keys, now).maximum(self._applied[rows, None])
        after = torch.searchsorted(keys, now, right=True)
        after = torch.where(self._impulse[rows[:, None], first] >= 0, first, after)
        self._next[rows], following = after[:, 0], self._keys[rows, after[:, 0]]
        is_impulse = self._impulse[rows, after[:, 0]] >= 0
        at_jump = (following < t1 * direction) | (is_impulse & (following == t1 * direction))
        # On a jump the field could take either side, so it is shown a time just inside the segment.
        ends = (keys.gather(1, torch.cat([after - 1, after], 1)) * direction[:, None]).sort().values
        limits = torch.finfo(self._dtype)
        ends = ends.clamp(limits.min, limits.max).to(self._dtype)
        window = ends + rounding(ends, self._dtype) * ends.new_tensor([1, -1])
        # Where the state's type has no time between two jumps, the field sees the side before them.
        window[:, 1] = torch.where(direction < 0, window.amax(1), window[:, 1])
        return torch.where(at_jump, following * direction, t1), at_jump, window

    def apply_impulses(
        self, system: System, arrived: Tensor, y: States, t: Times, status: Tensor
    ) -> tuple[States, Tensor]:
        """As `Resetter.apply`, for the rows that have `arrived` at their next jump."""
        names, done = system.rows, torch.zeros_like(arrived)
        items = self._impulse[names, self._next[names]].masked_fill(~arrived, -1)
        for table in system.impulses:
            change = partial(_impulse, system, table, items, t, y)
            y = _change_rows(y, (items >= 0) & (items < table.length), change, status, done)
            items = items - table.length
        self._applied[names[done]] = self._next[names[done]] + 1
        return y, done


def _impulse(
    system: System, table: ImpulseTable, items: Rows, t: Times, y: States, rows: Rows
) -> States:
    return system.take(rows).after_impulse(table, items[rows], t[rows], y[rows])


def _change_rows(
    y: States, due: Tensor, change: Callable[[Rows], States], status: Tensor, done: Tensor
) -> States:
    """The states after a reset or an impulse. A row is marked as `done`, or gets a `status`."""
    rows = due.nonzero()[:, 0]
    while len(rows):
        after = change(rows)
        if (finite := nan_unless_finite(after.detach()) == 0).all():
            done[rows] = True
            return y.index_put((rows,), after)
        # Again without those rows, whose NaN would reach the function's parameters.
        status[rows[~finite]], rows = Status.NONFINITE, rows[finite]
    return y


class SaveAt:
    """Gathers the states at some times from the segments that hold them. A later one wins."""

    def __init__(self, times: TimeTable, direction: Times) -> None:
        self._times, self._direction = times, direction
        self.keys, self._order = (times.detach() * direction[:, None]).sort(stable=True)
        self._source = torch.full_like(self._order, -1)
        self._parts: list[States] = []
        self._count = 0

    def read(self, result: SegmentResult, slack: Times) -> tuple[SavedStates, Times]:
        """The states in this segment, and their times with gradients. Hand the states to `add`.

        A time up to `slack` before the segment counts as its start.
        """
        segment, names = result.segment, result.segment.system.rows
        keys, direction = self.keys[names], self._direction[names]
        low = torch.searchsorted(keys, (segment.t0 * direction - slack)[:, None])[:, 0]
        count = torch.searchsorted(keys, (result.t * direction)[:, None], right=True)[:, 0] - low
        rows = torch.repeat_interleave(count)
        index = torch.arange(len(rows), device=rows.device)
        place = names[rows], self._order[names[rows], index + (low + count - count.cumsum(0))[rows]]
        self._source[place] = self._count + index
        self._count += len(rows)

        times, start = self._times[place], segment.t0[rows]
        t = torch.where((times.detach() - start) * direction[rows] < 0, start, times.detach())
        at_stop = t == result.t[rows]
        y = torch.where(at_stop[:, None], result.y[rows], segment.y0[rows])
        if len(inside := ((t != start) & ~at_stop).nonzero()[:, 0]):
            assert result.tape is not None
            y[inside] = result.tape.around(rows[inside], t[inside]).at(t[inside])
        return SavedStates(rows, t, y), t + (times - times.detach())

    def add(self, states: States) -> None:
        self._parts.append(states)

    def gather(self, y0: States, t0: Times, y: States) -> Float[Tensor, "batch times state"]:
        """Outside every segment a row is where it began, or where it stopped."""
        rows = torch.arange(len(y), device=y.device)[:, None]
        early = (self._times - t0[:, None]) * self._direction[:, None] < 0
        outside = self._count + rows + len(y) * ~early
        source = torch.where(self._source < 0, outside, self._source)
        return torch.cat([*self._parts, y0, y])[source]


def _reset(
    system: System, reset: UserFunction, t: Times, y: States, past: States, rows: Rows
) -> States:
    """The reset sees the state just `past` the root, so that a test like `y >= 1` holds in it.

    What it leaves alone stays just short of the root, at `y`.
    """
    t, y, past = t[rows], y[rows], past[rows]
    after = system.take(rows).like_state(reset, t, past + (y - y.detach()))
    return torch.where(after == past, y.detach() + (after - after.detach()), after)


def _unresolved(t: Times, flight: Times, previous: Times, sides: EventSides) -> Tensor:
    """Whether two resets, a `flight` apart, are closer than the clock or the state can resolve.

    Rounding adds or removes a little energy at each bounce, so on a floor that is not at zero, the
    bounces would go on for ever at a height of a few roundings, or more if they lose little.
    """
    height = flight / (4 * sides.root_tolerance)  # of a parabola, in roundings of the state
    rounding_sustains_it = (height <= 2) | ((height <= 128) & (flight >= previous))
    return (flight <= shortest_step(t, sides.last.dtype)) | (sides.rebounded & rounding_sustains_it)


class Resetter:
    """Applies the resets that each segment ends in, and keeps their record.

    A reset is a stop and a fresh start, with plain autograd between them.
    """

    def __init__(self, like: Times, most: int) -> None:
        self._count, self._most = torch.zeros_like(like, dtype=torch.int64), most
        # Each row's last reset: its event, its time, and how long after the one before it came.
        self._last_event = torch.full_like(like, -1, dtype=torch.int64)
        self._last_time, self._last_flight = torch.full_like(like, math.inf).repeat(2, 1)
        self._entries: list[tuple[Rows, Rows, Rows, Times]] = []

    def apply(
        self, system: System, result: SegmentResult, y: States, t: Times, status: Tensor
    ) -> tuple[States, Tensor]:
        """The states to go on from, and which rows were reset. Those that fail get a `status`."""
        events, names = system.events, system.rows
        done = torch.zeros_like(status, dtype=torch.bool)
        sides = result.controller_state.sides
        if events is None or sides is None or (past := sides.past) is None:
            return y, done
        due = (status == Status.EVENT) & events.has_reset[result.event]
        flight = (result.t - self._last_time[names]).abs()
        piled_up = (result.event == self._last_event[names]) & _unresolved(
            result.t, flight, self._last_flight[names], sides
        )
        too_many = due & (piled_up | (self._count[names] >= self._most))
        status.masked_fill_(too_many, Status.MAX_EVENTS)

        for i, reset in enumerate(events.resets):
            if reset is not None:
                own = due & ~too_many & (events.owner[result.event] == i)
                y = _change_rows(y, own, partial(_reset, system, reset, t, y, past), status, done)

        which = names[done]
        self._entries.append((which, self._count[which], result.event[done], t[done]))
        self._count[which] += 1
        self._last_event[which], self._last_time[which] = result.event[done], result.t[done]
        self._last_flight[which] = flight[done]
        return y, done

    def record(self, like: Times, status: Tensor) -> Resets:
        shape = len(like), int(self._count.max()) if self._entries else 0
        t, event = like.new_full(shape, torch.nan), self._count.new_full(shape, -1)
        if self._entries:
            rows, places, events, times = map(torch.cat, zip(*self._entries, strict=True))
            event[rows, places] = events
            t = detach_failed(t.index_put((rows, places), times.to(t.dtype)), status)
        return Resets(t, event, self._count)


def detach_failed(x: Tensor, status: Tensor) -> Tensor:
    """The same values, but no gradient reaches a row that failed, even in an earlier segment."""
    failed = status > Status.EVENT
    if not (is_tracked(x) and failed.any()):
        return x
    return torch.where(failed.view(-1, *[1] * (x.ndim - 1)), x.detach(), x)
