"""Noticing that a step crossed an event, also if it crossed back before the step ended."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from haltode.solvers.dense import Steps
from haltode.solvers.records import Record
from haltode.solvers.system import Gaps, Rows, States, System, Times

# Each step is sampled at the ends of this many cells. Where an event dips towards zero between
# samples, the two cells around the dip are sampled in the same way, and so on to this depth.
_CELLS, _DEEPEST = 8, 12


@dataclass(frozen=True)
class Sides(Record):
    """Which side of each event every row is on.

    A row that starts on an event's zero, as after a bounce, is there only to rounding. Until it
    has moved clear, the event is read as g − level, which takes out the rounding. A reading of zero
    then counts as `lean`, the least number with the sign of the side that the row is heading for.
    """

    gap: Gaps  # as last read; zero while the side is not known
    level: Gaps
    lean: Gaps
    # For a row that stopped at a root, before any reset:
    fired: Bool[Tensor, "rows events"]
    at_stop: Gaps  # g just short of the root
    rounding: Gaps  # how far g moves from there to just past it
    past: States | None  # the state just past it, if there are resets

    def leaning(self, rows: Rows | slice = slice(None)) -> Bool[Tensor, "rows events"]:
        return (self.level[rows] != 0) | (self.lean[rows] != 0)

    def read(self, rows: Rows | slice, gap: Gaps) -> Gaps:
        level = self.level[rows]
        return torch.where(gap == level, self.lean[rows], gap - level)


@dataclass(frozen=True)
class Brackets:
    """Steps with an event between the fractions `low` and `high`, and none before."""

    rows: Rows
    steps: Steps
    low: Times
    high: Times
    signs: Gaps  # at `low`, of the events that cross; 0 for the others

    @staticmethod
    def join(parts: Sequence["Brackets"]) -> "Brackets":
        rows, low, high, signs = (
            torch.cat([getattr(part, name) for part in parts])
            for name in ("rows", "low", "high", "signs")
        )
        return Brackets(rows, Steps.join([part.steps for part in parts]), low, high, signs)

    def take(self, index: Rows) -> "Brackets":
        steps = self.steps.take(index)
        return Brackets(
            self.rows[index], steps, self.low[index], self.high[index], self.signs[index]
        )


def first_sides(
    system: System, t: Times, y: States, f: States, limit: Times, gap: Gaps, before: Sides | None
) -> Sides:
    """The sides at the start of a leg, given those at the end of the last."""
    assert system.events is not None
    zero, level, lean, at_stop, rounding = gap.new_zeros(5, *gap.shape).unbind()
    past = torch.zeros_like(y) if any(system.events.resets) else None
    sides = Sides(gap.clone(), level, lean, zero != 0, at_stop, rounding, past)
    if before is None and system.diffusion is not None:
        return sides  # The noise, and not the field, will say which way the row leaves a zero.
    doubtful, residual, moved, old_side = gap == 0, zero, zero, zero
    if before is not None:
        same = ~before.fired & (~before.fired.any(1, keepdim=True) | (gap == before.at_stop))
        for name in ("gap", "level", "lean"):
            getattr(sides, name)[same] = getattr(before, name)[same]
        doubtful = before.fired | (doubtful & ~same)
        residual, moved = before.at_stop.abs(), before.rounding
        old_side = before.gap.sign() * before.fired

    rows, event = doubtful.nonzero().unbind(1)
    if len(rows):
        g, limits = gap[rows, event], torch.finfo(gap.dtype)
        start = t[rows], y[rows], f[rows], limit[rows]
        heading, of_state, of_time = _heading(system.take(rows), event, *start)
        # A ball that a reset has stopped dead is still above the floor, and may not sink through.
        heading = torch.where(heading == 0, old_side[rows, event], heading)
        # Past the root, a residual beyond rounding means that g jumped, as `t % 1` does.
        left, jumped = residual[rows, event], g * old_side[rows, event] < 0
        left = torch.where(jumped, left.minimum(64 * limits.eps * (of_state + of_time)), left)
        on_zero = g.abs() <= left + moved[rows, event] + 8 * limits.eps * of_state
        level[rows, event] = torch.where(on_zero & (g * heading <= 0), g, 0)
        lean[rows, event] = on_zero * heading * limits.tiny
        sides.gap[rows, event] = sides.read(slice(None), gap)[rows, event]
    return sides


def _heading(
    system: System, event: Rows, t: Times, y: States, f: States, limit: Times
) -> tuple[Tensor, Tensor, Tensor]:
    """The sign of g's slope as the solve proceeds, and the sizes of its terms in y and in t."""
    onwards = (limit - t).sign().to(y.dtype)
    if (gradient := system.gap_gradient(event, t, y)) is not None:
        dg_dt, dg_dy = gradient
        slope = (dg_dt + (dg_dy * f).sum(1)).nan_to_num(0.0)
        of_state, of_time = (dg_dy * y).abs().sum(1), dg_dt.abs() * (t.abs() + 1).to(y.dtype)
        return onwards * slope.sign(), of_state.nan_to_num(0.0, 0.0), of_time.nan_to_num(0.0, 0.0)
    h = onwards * torch.finfo(y.dtype).eps ** 0.5
    change = system.gap_of(event, t + h, y + h[:, None] * f) - system.gap_of(event, t, y)
    return change.nan_to_num(0.0).sign(), torch.zeros_like(change), torch.zeros_like(change)


class Watch:
    """Follows the events along the accepted steps of a leg, and keeps its `sides` up to date."""

    def __init__(self, system: System, sides: Sides, like: Times) -> None:
        assert system.events is not None
        self.system, self.sides, self._direction = system, sides, system.events.direction
        self._fractions = like.new_tensor(range(1, _CELLS + 1)) / _CELLS
        self._leaning = bool(sides.leaning().any())

    def crossed(self, rows: Rows, steps: Steps, y: States) -> Brackets | None:
        """Those of these steps, which end at `y`, that have an event."""
        low, width = torch.zeros_like(steps.start), torch.ones_like(steps.start)
        raw, samples = self._sample(rows, steps, low, width, self.sides.gap[rows], y)
        self.sides.gap[rows] = samples[:, -1]
        least, most = samples.aminmax(dim=1)
        clear = ((least + most).abs() > 5 * (most - least)).all()
        found = None if clear else self._search(rows, steps, low, width, samples)
        if self._leaning:
            self._stop_leaning(rows, raw, found)
        return found

    def suspects(self, rows: Rows, steps: Steps, y: States, movable: Tensor) -> Tensor:
        """Which steps `crossed` must see. The other `movable` rows are followed without a look."""
        low, width, first = (
            torch.zeros_like(steps.start),
            torch.ones_like(steps.start),
            self.sides.gap[rows],
        )
        _, samples = self._sample(rows, steps, low, width, first, y)
        plain = (samples * first.sign()[:, None] > 0).all(1) & ~self.sides.leaning(rows)
        suspect = ~plain.all(1) | _dips(samples).any(1)
        self.sides.gap[rows] = torch.where((movable & ~suspect)[:, None], samples[:, -1], first)
        return suspect

    def _sample(
        self, rows: Rows, steps: Steps, low: Times, width: Times, first: Gaps, y: States | None
    ) -> tuple[Gaps, Tensor]:
        """g at the end of each stretch, and the events as read at the ends of all its cells."""
        theta = low + width * self._fractions[:, None]
        states = steps.state(theta)
        if y is not None:
            states[-1] = y  # Exactly where the next step starts.
        each = rows.repeat(_CELLS)
        raw = self.system.take(each).gap(steps.time(theta).flatten(), states.flatten(0, 1))
        read = self.sides.read(each, raw) if self._leaning else raw
        read = read.reshape(_CELLS, *first.shape)
        return raw[-len(rows) :], torch.cat([first[None], read]).transpose(0, 1)

    def _search(
        self, rows: Rows, steps: Steps, low: Times, width: Times, samples: Tensor
    ) -> Brackets | None:
        found: list[Brackets] = []
        most = _CELLS * len(rows) * samples.shape[2]  # Noise around zero could dip without end.
        for depth in range(_DEEPEST + 1):
            cell = width / _CELLS
            before, after = samples[:, :-1].sign(), samples[:, 1:]
            counts = (before != self._direction) | after.isnan()
            signs = torch.where(counts & ~(before * after > 0), before, 0)
            any_event, first = (signs != 0).any(2).max(1)
            if len(i := any_event.nonzero()[:, 0]):
                start, j = low[i] + first[i] * cell[i], first[i]
                found.append(Brackets(rows[i], steps.take(i), start, start + cell[i], signs[i, j]))
            i, j = _dips(samples).nonzero()[:most].unbind(1)
            if len(i) == 0 or depth == _DEEPEST:
                break
            rows, steps, low, width = rows[i], steps.take(i), low[i] + j * cell[i], 2 * cell[i]
            _, samples = self._sample(rows, steps, low, width, samples[i, j], None)
        if not found or depth == 0:
            return found[0] if found else None
        # A closer look covers whole cells, so the bracket that ends first has the first event.
        every = Brackets.join(found[::-1])
        order = every.high.argsort(stable=True)
        order = order[every.rows[order].argsort(stable=True)]
        return every.take(order[every.rows[order].diff(prepend=rows.new_tensor([-1])) != 0])

    def _stop_leaning(self, rows: Rows, raw: Gaps, found: Brackets | None) -> None:
        sides = self.sides
        clear = (raw != sides.level[rows]) & (raw.sign() == sides.gap[rows].sign())
        if found is not None:  # Their roots are still to be located.
            clear &= ~torch.isin(rows, found.rows)[:, None]
        sides.level[rows] = sides.level[rows].masked_fill(clear, 0)
        sides.lean[rows] = sides.lean[rows].masked_fill(clear, 0)
        self._leaning = bool(sides.leaning().any())


def _dips(samples: Tensor) -> Tensor:
    """For each pair of cells, whether some event may reach zero and turn back within it."""
    side = samples[:, 1:-1].sign()
    left, middle, right = side * samples[:, :-2], side * samples[:, 1:-1], side * samples[:, 2:]
    bend = left - 2 * middle + right
    lowest = (middle < left) & (middle <= right)
    # In the outer cells, the parabola through the three samples says if it turns.
    turns = (right - left).abs() < 3 * bend
    lowest[:, 0] |= turns[:, 0] & (left <= middle)[:, 0]
    lowest[:, -1] |= turns[:, -1] & (right < middle)[:, -1]
    nearest = torch.minimum(middle, torch.minimum(left, right))
    return (lowest & (nearest < bend) & (nearest > torch.finfo(samples.dtype).tiny)).any(2)
