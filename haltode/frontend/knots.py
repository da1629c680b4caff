"""The times at which one call of a signal passes its knots."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from haltode.core.problem import HORIZON, Problem, TimeTable
from haltode.core.system import Rows, Times
from haltode.frontend.jumps import moves, refusing_gradient
from haltode.frontend.probing import CallKey, SignalCall, evaluate, rows_at_once, start_states

_MANY_KNOTS = 256
_COARSE_CELLS, _FINE_CELLS, _MOST_CELLS = 16, 256, 2**18
# With an infinite `t1`, the search goes on for so many times the length of the signal.
_LENGTHS_TO_THE_HORIZON = 256
_UNKNOWN_WRAP = (
    "The argument of an `Interpolant` jumps, at times whose gradient is not known. Write it as "
    "`(t - delay) % period`, with the remainder last, or detach the tensors in it."
)


class Knots(NamedTuple):
    times: TimeTable  # with one row if the samples share them, and padded with inf
    discontinuous: bool  # whether the field may jump at them, and not only bend


def is_discontinuous(call: SignalCall) -> bool:
    return call.derivative or call.signal.kind == "hold"


def knots_of(call: SignalCall, problem: Problem) -> Knots:
    """The knots that matter, in the time of the signal."""
    times = torch.atleast_2d(call.times).to(problem.span.t0)
    needless = torch.zeros_like(times, dtype=torch.bool)
    needless[:, 1:] = times[:, 1:] == times[:, :-1]
    # The gradient in a value or a time comes from the pieces beside it, so all of those matter.
    plain = not (is_discontinuous(call) or moves(call.times) or moves(call.values))
    if plain and times.shape[1] > _MANY_KNOTS:
        values = call.values.detach().reshape(*times.shape, -1)
        needless |= ~_needed_knots(times, values, problem.settings.rtol)
    return Knots(packed(times, needless), is_discontinuous(call))


def packed(times: TimeTable, needless: Tensor) -> TimeTable:
    """Without the `needless` entries, and padded with inf."""
    if not needless.any():
        return times
    count = int((~needless).sum(1).max())
    return times.masked_fill(needless, math.inf).sort(stable=True).values[:, :count]


def _needed_knots(
    times: TimeTable, values: Float[Tensor, "rows knots channels"], rtol: float
) -> Bool[Tensor, "rows knots"]:
    """Enough knots that between each two of them the signal is a parabola, to `rtol`.

    A step between those cannot miss anything. A stretch that is no parabola is halved.
    """
    count = times.shape[1]
    index = torch.arange(count, device=times.device)
    spread = values.amax(1, keepdim=True) - values.amin(1, keepdim=True)
    allowed = rtol * values.abs().clamp(spread / 1000, spread)
    allowed += 8 * torch.finfo(values.dtype).eps * values.abs()
    rough = torch.ones_like(times, dtype=torch.bool)
    kept = rough & ((index == 0) | (index == count - 1))
    half = 2 ** (count - 2).bit_length() // 2
    while half and rough.any():
        first = index - index % (2 * half)
        last = (first + 2 * half).clamp(max=count - 1)
        nodes = first, (first + last) // 2, last
        t0, t1, t2 = (times[:, i, None] for i in nodes)
        u0, u1, u2 = (values[:, i] for i in nodes)
        slope, t = (u1 - u0) / (t1 - t0), times[..., None]
        bend = ((u2 - u1) / (t2 - t1) - slope) / (t2 - t0)
        fits = (values - u0 - (t - t0) * (slope + (t - t1) * bend)).abs() <= allowed
        misses = torch.zeros_like(times).index_add_(1, first, (~fits).any(2).to(times))
        rough &= misses[:, first] > 0
        kept |= rough & (index == (first + half).clamp(max=count - 1))
        half //= 2
    return kept


class _Points(NamedTuple):
    row: Rows
    t: Times
    argument: Times  # of the signal. It is NaN where the functions do not call that.
    slope: Times  # of the argument, in t
    piece: Rows  # how many knots the argument has passed

    def take(self, index: Tensor) -> "_Points":
        return _Points(*(x[index] for x in self))

    def followed_by(self, other: "_Points") -> "_Points":
        return _Points(*map(torch.cat, zip(self, other, strict=True)))


class KnotSearch:
    """For a signal that is called on a function of time, such as `u(t - delay)`.

    It samples that argument, and bisects wherever it passes a knot or turns back. So it finds the
    very number, in the state's type, at which the field changes.

    Args:
        column: Which of the arguments, if the call has several for each row.
    """

    def __init__(self, problem: Problem, key: CallKey, column: int, knots: Knots) -> None:
        self._problem, self._key, self._column, self._knots = problem, key, column, knots
        system, self._dtype = problem.system, problem.y0.dtype
        alike = len(knots.times) == 1 and all(problem.span.shared)
        self._rows = system.rows[:1] if alike and not any(system.args.has_rows()) else system.rows
        self._table = knots.times.detach().contiguous()
        self._at_once = rows_at_once(problem, 1 if len(self._table) == 1 else self._table.shape[1])

    def run(self) -> Knots:
        """The knots in the time of the solve."""
        start, end = self._span()
        coarse = self._sample(_grid(start, end, _COARSE_CELLS))
        if ((coarse.argument == coarse.t) | coarse.argument.isnan()).all():
            return self._knots
        points = self._sample(self._finer_grid(coarse, start, end))
        same_row = (points.row[1:] == points.row[:-1]).nonzero()[:, 0]
        return self._times_of(*self._bisect(points.take(same_row), points.take(same_row + 1)))

    def _span(self) -> tuple[Times, Times]:
        span = self._problem.span
        t0, t1 = span.t0.detach()[self._rows], span.t1.detach()[self._rows]
        if (endless := t1.abs() == HORIZON).any():
            first = self._sample(t0[:, None])
            lengths = (self._table - first.argument[:, None]).abs().nan_to_num(0.0, 0.0).amax(1)
            reach = _LENGTHS_TO_THE_HORIZON * lengths / first.slope.abs().where(first.slope != 0, 1)
            t1 = torch.where(endless, t0 + reach.copysign(t1), t1)
        return torch.minimum(t0, t1), torch.maximum(t0, t1)

    def _finer_grid(self, coarse: _Points, start: Times, end: Times) -> TimeTable:
        """Times on both sides of each knot if the argument is a line; else, several to a period."""
        t, argument, slope = (x.view(len(start), -1) for x in coarse[1:4])
        line = argument[:, :1] + slope[:, :1] * (t - t[:, :1])
        eps = torch.finfo(self._dtype).eps
        scale = argument.abs() + (slope * t).abs()
        if ((argument - line).abs() <= 16 * eps * scale.amax(1, keepdim=True)).all():
            guess = t[:, :1] + (self._table - argument[:, :1]) / slope[:, :1]
            margin = (
                2 * eps * (guess.abs() + (self._table.abs() + scale[:, :1]) / slope[:, :1].abs())
            )
            seeds = torch.cat([guess - margin, guess + margin], 1).nan_to_num(0.0)
            return torch.cat([t, seeds.clamp(start[:, None], end[:, None])], 1).sort().values
        known = argument.nan_to_num(0.0)
        periods = (end - start) * slope.abs().median(1).values / (known.amax(1) - known.amin(1))
        cells = int(8 * periods.nan_to_num(0.0, 0.0).max())
        return _grid(start, end, min(max(cells, _FINE_CELLS), _MOST_CELLS))

    def _bisect(self, low: _Points, high: _Points) -> tuple[_Points, _Points]:
        """The neighbouring times between which the argument passes a knot or turns back."""
        digits = -math.log2(torch.finfo(self._dtype).eps)
        for _ in range(2 * int(digits)):  # Near zero there is no end of smaller numbers.
            change = high.argument - low.argument
            eventful = ((low.piece != high.piece) | (change * low.slope < 0)) & change.isfinite()
            low, high = low.take(eventful), high.take(eventful)
            t = ((low.t + high.t) / 2).to(self._dtype).to(low.t)
            if not (wide := (low.t < t) & (t < high.t)).any():
                return low, high
            middle = self._points(low.row[wide], t[wide])
            high = high.take(~wide).followed_by(middle).followed_by(high.take(wide))
            low = low.take(~wide).followed_by(low.take(wide)).followed_by(middle)
        return low, high

    def _times_of(self, low: _Points, high: _Points) -> Knots:
        eps = torch.finfo(self._dtype).eps
        scale = low.argument.abs() + (low.slope * low.t).abs()
        smooth = 16 * eps * scale + 4 * low.slope.abs() * (high.t - low.t)
        wraps = (high.argument - low.argument).abs() > smooth
        found = wraps | (low.piece != high.piece)
        low, high, wraps, smooth = low.take(found), high.take(found), wraps[found], smooth[found]
        t, discontinuous = high.t, self._knots.discontinuous or bool(wraps.any())
        if not len(t):
            return Knots(t.new_empty(1, 0), False)
        if discontinuous:
            t = t + self._motion(low, high, wraps, smooth)
        order = high.row.argsort(stable=True)
        rows, counts = high.row[order], high.row.bincount(minlength=len(self._rows))
        columns = torch.arange(len(t), device=t.device) - (counts.cumsum(0) - counts)[rows]
        table = t.new_full((len(self._rows), int(counts.max())), math.inf)
        return Knots(table.index_put((rows, columns), t[order]), discontinuous)

    def _motion(self, low: _Points, high: _Points, wraps: Tensor, smooth: Times) -> Times:
        """Zeros that carry the gradient of each time, at which argument(t) = knot.

        A remainder wraps where it is zero, so there zero stands for the knot.
        """
        side = high.argument.abs() < low.argument.abs()
        at = _Points(*(torch.where(side, b, a) for a, b in zip(low, high, strict=True)))
        parts = zip(at.row.split(self._at_once), at.t.split(self._at_once), strict=True)
        argument = torch.cat([self._argument(rows, t.to(self._dtype)) for rows, t in parts])
        if moves(argument) and (wraps & (at.argument.abs() > smooth)).any():
            argument = refusing_gradient(argument, _UNKNOWN_WRAP)
        times = self._knots.times.expand(len(self._rows), -1)
        knot = times[at.row, torch.minimum(low.piece, high.piece).clamp(max=times.shape[1] - 1)]
        gap = knot.masked_fill(wraps, 0) - argument
        return (gap - gap.detach()) / at.slope.where(at.slope != 0, math.inf)

    def _sample(self, times: TimeTable) -> _Points:
        return self._points(self._rows.repeat_interleave(times.shape[1]), times.flatten())

    def _points(self, rows: Rows, t: Times) -> _Points:
        parts = map(self._some_points, rows.split(self._at_once), t.split(self._at_once))
        return _Points(*map(torch.cat, zip(*parts, strict=True)))

    def _some_points(self, rows: Rows, times: Times) -> _Points:
        t, slope = times.to(self._dtype, copy=True).requires_grad_(), torch.zeros_like(times)
        with torch.enable_grad():
            argument = self._argument(rows, t)
            if argument.requires_grad:
                (slope,) = torch.autograd.grad(argument.sum(), t, materialize_grads=True)
        argument = argument.detach()
        knots = self._table[0] if len(self._table) == 1 else self._table[rows]
        piece = torch.searchsorted(knots, argument[:, None].contiguous(), right=True)[:, 0]
        return _Points(rows, t.detach().to(times), argument, slope.detach().to(times), piece)

    def _argument(self, rows: Rows, t: Times) -> Times:
        evaluation = evaluate(self._problem, rows, t, start_states(self._problem, rows))
        call = evaluation.calls.get(self._key)
        if call is None or (argument := by_row(call.argument, len(t))) is None:
            return self._table.new_full(t.shape, math.nan)
        return argument[:, self._column].to(self._table)


def by_row(argument: Tensor, rows: int) -> Float[Tensor, "rows arguments"] | None:
    """None if its first axis is not that of the rows."""
    return argument.reshape(rows, -1) if rows == 1 or argument.shape[:1] == (rows,) else None


def _grid(start: Times, end: Times, cells: int) -> TimeTable:
    """Uneven, so that it keeps step with no period."""
    index = torch.arange(cells + 1).to(start)
    shares = (index + (index * (math.sqrt(5) - 1) / 2) % 1 / 2).clamp(max=cells) / cells
    return torch.lerp(start[:, None], end[:, None], shares)
