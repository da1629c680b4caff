"""Events: noticing that a step has crossed one, and locating the root on its dense output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from haltode.core.solution import Status
from haltode.core.system import EventValues, Rows, States, System, Threshold, Times
from haltode.options import Settings
from haltode.solvers.batched.dense import DenseSteps, TensorRecord

# Each step is sampled at the ends of this many cells. Where the samples show a near miss, the two
# cells around it are sampled in the same way, and so on to this depth.
_CELLS, _DEEPEST = 8, 12
_FAST_ITERATIONS, _MOST_ITERATIONS = 12, 200
# The test for grazing compares ġ at a root with ġ this far to either side of it, in steps.
_FAR, _NEAR = 1 / 4, 1 / 64
_ROUNDINGS_OFF_THE_SURFACE, _WIDENING = 4, 8


@dataclass(frozen=True)
class EventSides(TensorRecord):
    """Which side of each event every row is on.

    A row that starts on an event's zero, as after a bounce, is there only to rounding. Until it
    has moved clear, the event is read as g − `g_offset`, which takes out the rounding. A reading of
    zero then counts as `sign_before_root`: the tiniest number with the sign of the side that the
    row is going to, where it stays until its next root.
    """

    last: EventValues  # the latest reading; zero while the side is not known
    g_offset: EventValues
    sign_before_root: EventValues
    rebounded: Bool[Tensor, " rows"]  # Its last reset sent it back to the side that it came from.
    displaced: Bool[Tensor, " rows"]  # An impulse has moved it since, so its sides are not known.
    # A field may switch on an event's surface, so on the surface it is evaluated a few roundings to
    # the side that the path is on. These offsets from the surface are added to [t, y] at the
    # segment's start and stop.
    start_offset: Float[Tensor, "rows 1+state"]
    stop_offset: Float[Tensor, "rows 1+state"]
    # The rest describes a row that has stopped at a root, before any reset.
    fired: Bool[Tensor, "rows events"]
    at_stop: EventValues  # g just short of the root
    rounding: EventValues  # how far g moves from there to just past the root
    root_tolerance: Times  # how long g takes there to change by the state's rounding error
    past: States | None  # the state just past the root, if there are resets

    def on_zero(self) -> Bool[Tensor, "rows events"]:
        """Which rows have yet to move clear of the zero that they started on."""
        return (self.g_offset != 0) | (self.sign_before_root != 0)

    def read(self, rows: Rows | slice, g: EventValues) -> EventValues:
        g_offset = self.g_offset[rows]
        return torch.where(g == g_offset, self.sign_before_root[rows], g - g_offset)


def off_surface(t: Times, y: States, offset: Float[Tensor, "rows 1+state"]) -> tuple[Times, States]:
    return t + offset[:, 0], y + offset[:, 1:]


def initial_sides(
    system: System,
    t: Times,
    y: States,
    f: States,
    limit: Times,
    g: EventValues,
    before: EventSides | None,
) -> EventSides:
    """The sides at the start of a segment, given those at the end of the one `before`."""
    assert system.events is not None
    zero, g_offset, sign_before_root, at_stop, rounding = g.new_zeros(5, *g.shape).unbind()
    past = torch.zeros_like(y) if any(system.events.resets) else None
    rebounded = torch.zeros_like(t, dtype=torch.bool) if before is None else before.rebounded
    start_offset, stop_offset = y.new_zeros(2, len(y), 1 + y.shape[1]).unbind()
    sides = EventSides(
        last=g.clone(),
        g_offset=g_offset,
        sign_before_root=sign_before_root,
        rebounded=rebounded,
        displaced=torch.zeros_like(rebounded),
        start_offset=start_offset,
        stop_offset=stop_offset,
        fired=zero != 0,
        at_stop=at_stop,
        rounding=rounding,
        root_tolerance=torch.zeros_like(t),
        past=past,
    )
    if before is None and system.diffusion is not None:
        return sides  # The noise, and not the field, will say which way the row leaves a zero.
    doubtful, residual, moved, old_side = g == 0, zero, zero, zero
    if before is not None:
        same = ~before.fired & (~before.fired.any(1, keepdim=True) | (g == before.at_stop))
        same &= ~before.displaced[:, None]
        for name in ("last", "g_offset", "sign_before_root"):
            getattr(sides, name)[same] = getattr(before, name)[same]
        doubtful = before.fired | (doubtful & ~same)
        residual, moved = before.at_stop.abs(), before.rounding
        old_side = before.last.sign() * before.fired

    rows, event = doubtful.nonzero().unbind(1)
    if len(rows):
        own, limits = g[rows, event], torch.finfo(g.dtype)
        start = t[rows], y[rows], f[rows], limit[rows]
        sign, of_state, of_time = _slope_sign(system.take(rows), event, *start)
        # A ball that a reset has stopped dead is still above the floor, and may not sink through.
        sign = torch.where(sign == 0, old_side[rows, event], sign)
        # Past the root, a residual beyond rounding means that g jumped, as `t % 1` does.
        left, jumped = residual[rows, event], own * old_side[rows, event] < 0
        left = torch.where(jumped, left.minimum(64 * limits.eps * (of_state + of_time)), left)
        on_zero = own.abs() <= left + moved[rows, event] + 8 * limits.eps * of_state
        g_offset[rows, event] = torch.where(on_zero & (own * sign <= 0), own, 0)
        sign_before_root[rows, event] = on_zero * sign * limits.tiny
        sides.last[rows, event] = sides.read(slice(None), g)[rows, event]
    if before is None or not len(rows):
        return sides
    # This is 1 going back, −1 going through, and 0 off the surface.
    turn = (sign_before_root.sign() * old_side).sum(1).sign()
    rebounded = torch.where(before.fired.any(1), turn > 0, rebounded)
    return replace(sides, rebounded=rebounded, start_offset=turn[:, None] * before.stop_offset)


def _slope_sign(
    system: System, event: Rows, t: Times, y: States, f: States, limit: Times
) -> tuple[Tensor, Tensor, Tensor]:
    """The sign of ġ as the solve proceeds, and the sizes of g's terms in y and in t."""
    onwards = (limit - t).sign().to(y.dtype)
    if (gradient := system.event_gradient(event, t, y)) is not None:
        dg_dt, dg_dy = gradient
        slope = (dg_dt + (dg_dy * f).sum(1)).nan_to_num(0.0)
        of_state, of_time = (dg_dy * y).abs().sum(1), dg_dt.abs() * (t.abs() + 1).to(y.dtype)
        return onwards * slope.sign(), of_state.nan_to_num(0.0, 0.0), of_time.nan_to_num(0.0, 0.0)
    h = onwards * torch.finfo(y.dtype).eps ** 0.5
    ahead = system.event_value(event, t + h, y + h[:, None] * f)
    change = ahead - system.event_value(event, t, y)
    return change.nan_to_num(0.0).sign(), torch.zeros_like(change), torch.zeros_like(change)


@dataclass(frozen=True)
class Brackets:
    """Steps with an event between the fractions `low` and `high`, and none before."""

    rows: Rows
    steps: DenseSteps
    low: Times
    high: Times
    signs: EventValues  # at `low`, of the events that cross; 0 for the others

    @staticmethod
    def join(parts: Sequence["Brackets"]) -> "Brackets":
        rows, low, high, signs = (
            torch.cat([getattr(part, name) for part in parts])
            for name in ("rows", "low", "high", "signs")
        )
        return Brackets(rows, DenseSteps.join([part.steps for part in parts]), low, high, signs)

    def take(self, index: Rows) -> "Brackets":
        steps = self.steps.take(index)
        return Brackets(
            self.rows[index], steps, self.low[index], self.high[index], self.signs[index]
        )


class EventDetector:
    """Looks for crossings in a segment's accepted steps, also those that cross back within one."""

    def __init__(self, system: System, sides: EventSides, like: Times) -> None:
        assert system.events is not None
        self.system, self.sides, self._direction = system, sides, system.events.direction
        self._fractions = like.new_tensor(range(1, _CELLS + 1)) / _CELLS
        self._some_on_zero = bool(sides.on_zero().any())

    def crossings(self, rows: Rows, steps: DenseSteps, y: States) -> Brackets | None:
        """Those of these steps, which end at `y`, that have an event."""
        low, width = torch.zeros_like(steps.start), torch.ones_like(steps.start)
        g, samples = self._sample(rows, steps, low, width, self.sides.last[rows], y)
        self.sides.last[rows] = samples[:, -1]
        least, most = samples.aminmax(dim=1)
        far_from_zero = ((least + most).abs() > 5 * (most - least)).all()
        found = None if far_from_zero else self._search(rows, steps, low, width, samples)
        if self._some_on_zero:
            self._clear_g_offsets(rows, g, found)
        return found

    def _sample(
        self,
        rows: Rows,
        steps: DenseSteps,
        low: Times,
        width: Times,
        first: EventValues,
        y: States | None,
    ) -> tuple[EventValues, Tensor]:
        """g at the end of each interval, and the readings at the ends of all its cells."""
        theta = low + width * self._fractions[:, None]
        states = steps.state(theta)
        if y is not None:
            states[-1] = y  # This is exactly where the next step starts.
        each = rows.repeat(_CELLS)
        g = self.system.take(each).event_values(steps.time(theta).flatten(), states.flatten(0, 1))
        read = self.sides.read(each, g) if self._some_on_zero else g
        read = read.reshape(_CELLS, *first.shape)
        return g[-len(rows) :], torch.cat([first[None], read]).transpose(0, 1)

    def _search(
        self, rows: Rows, steps: DenseSteps, low: Times, width: Times, samples: Tensor
    ) -> Brackets | None:
        found: list[Brackets] = []
        # Noise around zero could show near misses without end.
        most = _CELLS * len(rows) * samples.shape[2]
        for depth in range(_DEEPEST + 1):
            cell = width / _CELLS
            before, after = samples[:, :-1].sign(), samples[:, 1:]
            counts = (before != self._direction) | after.isnan()
            signs = torch.where(counts & ~(before * after > 0), before, 0)
            any_event, first = (signs != 0).any(2).max(1)
            if len(i := any_event.nonzero()[:, 0]):
                start, j = low[i] + first[i] * cell[i], first[i]
                found.append(Brackets(rows[i], steps.take(i), start, start + cell[i], signs[i, j]))
            i, j = _near_misses(samples).nonzero()[:most].unbind(1)
            if len(i) == 0 or depth == _DEEPEST:
                break
            rows, steps, low, width = rows[i], steps.take(i), low[i] + j * cell[i], 2 * cell[i]
            _, samples = self._sample(rows, steps, low, width, samples[i, j], None)
        if not found or depth == 0:
            return found[0] if found else None
        # Finer samples cover whole cells, so the bracket that ends first has the first event.
        every = Brackets.join(found[::-1])
        order = every.high.argsort(stable=True)
        order = order[every.rows[order].argsort(stable=True)]
        return every.take(order[every.rows[order].diff(prepend=rows.new_tensor([-1])) != 0])

    def _clear_g_offsets(self, rows: Rows, g: EventValues, found: Brackets | None) -> None:
        sides = self.sides
        clear = (g != sides.g_offset[rows]) & (g.sign() == sides.last[rows].sign())
        if found is not None:  # Their roots are still to be located.
            clear &= ~torch.isin(rows, found.rows)[:, None]
        sides.g_offset[rows] = sides.g_offset[rows].masked_fill(clear, 0)
        sides.sign_before_root[rows] = sides.sign_before_root[rows].masked_fill(clear, 0)
        self._some_on_zero = bool(sides.on_zero().any())


def _near_misses(samples: Tensor) -> Tensor:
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


class Roots(NamedTuple):
    """Where some rows meet their events."""

    y: States
    t: Times
    event: Rows | int
    status: Tensor | int


def locate_roots(
    system: System, settings: Settings, brackets: Brackets, sides: EventSides
) -> Roots:
    """Find the root in each bracket, all in one search, and note in `sides` what a reset needs."""
    rows, steps, signs = brackets.rows, brackets.steps, brackets.signs
    system = system.take(rows)
    events, limits = system.events, torch.finfo(signs.dtype)
    assert events is not None

    def distances(g: EventValues) -> EventValues:
        """Positive before a crossing event's root, and infinite for the other events."""
        return torch.where(signs == 0, torch.inf, sides.read(rows, g) * signs)

    def nearest(theta: Times) -> Tensor:
        return distances(system.event_values(steps.time(theta), steps.state(theta))).amin(1)

    low, high = _first_root(nearest, brackets.low, brackets.high, limits.eps)
    t, y = steps.time(high), steps.state(high)
    status, g = torch.full_like(rows, Status.EVENT), system.event_values(t, y)
    distance = distances(g)
    event = distance.clamp(min=0).argmin(1)  # Of several at once, the first in the list wins.
    own = distance.gather(1, event[:, None])[:, 0]
    if sides.past is not None:
        # A row that carries on stops just short of the root, so no ball is under the floor.
        sides.past[rows] = y
        y = steps.state(torch.where(events.has_reset[event] & (own < 0), low, high))
        sides.at_stop[rows] = short = system.event_values(t, y)
        sides.rounding[rows] = (g - short).abs()
        # One reset deals with all the columns of its own function. Those of another function stay
        # on their old side, and so fire as the next segment begins.
        ours = events.owner == events.owner[event][:, None]
        sides.fired[rows] = ours & (distance <= own.clamp(min=0)[:, None])
        due = distances(short) <= 0
        sides.last[rows] = torch.where(due, signs * limits.tiny, sides.read(rows, short))

    old_side = signs.gather(1, event[:, None])[:, 0]
    if not settings.noisy and (slopes := _slopes_near_root(system, steps, high, event)):
        # However low a bounce is, it comes down.
        bouncing = sides.sign_before_root[rows, event] != 0
        status.masked_fill_(_grazes(settings, slopes, t, y) & ~bouncing, Status.GRAZING)
        # The root is known to the rounding of the step's polynomial, whose terms have these sizes.
        length = (steps.end - steps.start).abs()
        terms = (c.abs() * (1 + j) * high[:, None] ** j for j, c in enumerate(steps.coefficients))
        sizes = torch.cat([(t.abs() + high * length)[:, None], torch.stack([*terms]).sum(0)], 1)
        uphill = torch.cat([slopes.dg_dt[:, None], slopes.dg_dy], 1).nan_to_num_(0.0).sign_()
        offset = _ROUNDINGS_OFF_THE_SURFACE * limits.eps * sizes.to(y) + limits.tiny
        offset = old_side[:, None] * uphill * offset
        on_zero = (g.gather(1, event[:, None])[:, 0] == 0) & (slopes.at_root > 0)
        sides.stop_offset[rows] = _clear_of_zero(system, event, t, y, offset, on_zero)
        resolution = limits.eps * (slopes.dg_dy * y).abs().sum(1)
        sides.root_tolerance[rows] = (length * resolution / slopes.at_root).nan_to_num_(0.0)
    # The event became NaN before it reached zero, or it crossed the way that does not count.
    wrong_way = old_side == events.direction[event]
    status.masked_fill_(own.isnan() | wrong_way, Status.NONFINITE)
    return Roots(y, t, event.masked_fill(status == Status.NONFINITE, -1), status)


def _clear_of_zero(
    system: System, event: Rows, t: Times, y: States, offset: Tensor, on_zero: Tensor
) -> Tensor:
    """Widen the offsets until g is not zero on either side. One that never is stays as it was.

    Where g adds a large constant, as y + 273 − c does, it is zero for many roundings of y.
    """
    eps, scale = torch.finfo(y.dtype).eps, 1
    while _ROUNDINGS_OFF_THE_SURFACE * eps * scale < eps ** (1 / 3) and on_zero.any():
        points = (off_surface(t, y, side * scale * offset) for side in (1, -1))
        before, after = (system.event_value(event, *point) for point in points)
        is_clear = on_zero & (before != 0) & (after != 0)
        offset = torch.where(is_clear[:, None], scale * offset, offset)
        on_zero, scale = on_zero & ~is_clear, scale * _WIDENING
    return offset


def locate_threshold(threshold: Threshold, steps: DenseSteps) -> Roots:
    """A threshold is the root of one polynomial, found by Newton's method inside a bracket."""
    c = steps.coefficients[..., threshold.column].to(steps.start.dtype, copy=True)
    c[0] -= threshold.value
    degrees = torch.arange(len(c), device=c.device)[:, None]
    with_derivative = torch.stack([c, (c * degrees).roll(-1, 0)])
    low, high = torch.zeros_like(c[0]), torch.ones_like(c[0])
    theta = (c[0] / (c[0] - c.sum(0))).nan_to_num_(1.0).clamp_(0, 1)
    resolution = torch.finfo(steps.coefficients.dtype).eps
    for _ in range(_MOST_ITERATIONS):
        g, slope = (with_derivative * theta**degrees).sum(1).unbind()
        short = g < 0
        low, high = torch.where(short, theta, low), torch.where(short, high, theta)
        newton, previous = torch.addcdiv(theta, g, slope, value=-1), theta
        theta = torch.where(newton.clamp(low, high) == newton, newton, torch.lerp(low, high, 0.5))
        if torch.allclose(theta, previous, 4 * resolution, 0):
            break
    return Roots(steps.state(theta), steps.time(theta), 0, Status.EVENT)


def _first_root(
    function: Callable[[Times], Tensor], low: Times, high: Times, resolution: float
) -> tuple[Times, Times]:
    """For each row, two close fractions between which `function` stops being positive.

    The Illinois method: false position, halving the value at an end that has stayed twice. It
    falls back on bisection where the secant is no use, and on every other turn if it is slow.
    """
    f_low, f_high = function(low).to(low.dtype), function(high).to(low.dtype)
    high = torch.where(f_low <= 0, low, high)
    moved_low = moved_high = torch.zeros_like(low, dtype=torch.bool)
    for iteration in range(_MOST_ITERATIONS):
        margin = resolution * high
        going = (high - low > 2 * margin) & (f_high != 0)
        if not going.any():
            break
        fraction = f_low / (f_low - f_high)
        # After a bounce the step starts on a root, and the secant would cling to that one.
        usable = fraction > torch.where(low == 0, 1e-6, 1e-30)
        usable &= iteration < _FAST_ITERATIONS or iteration % 2 == 0
        theta = torch.lerp(low, high, torch.where(usable, fraction, 0.5))
        # Staying clear of the ends makes the bracket close from both sides.
        theta = torch.where(going, theta.clamp(low + margin, high - margin), high)
        value = function(theta).to(low.dtype)
        to_low = going & (value > 0)
        to_high = going & ~to_low
        f_low = torch.where(to_low, value, torch.where(to_high & moved_high, f_low / 2, f_low))
        f_high = torch.where(to_high, value, torch.where(to_low & moved_low, f_high / 2, f_high))
        low, high = torch.where(to_low, theta, low), torch.where(to_high, theta, high)
        moved_low, moved_high = to_low, to_high
    return low, high


class _Slopes(NamedTuple):
    """∂g/∂t and ∂g/∂y at each root; and |ġ|, per step, there and a little way to either side."""

    dg_dt: Tensor
    dg_dy: States
    at_root: Tensor
    far: Tensor
    near: Tensor


def _slopes_near_root(
    system: System, steps: DenseSteps, theta: Times, event: Rows
) -> _Slopes | None:
    probes = (theta + theta.new_tensor([0, -_FAR, _FAR, -_NEAR, _NEAR])[:, None]).clamp_(0, 1)
    each = torch.arange(len(theta), device=theta.device).repeat(len(probes))
    t, y = steps.time(probes), steps.state(probes)
    gradient = system.take(each).event_gradient(event[each], t.flatten(), y.flatten(0, 1))
    if gradient is None:
        return None
    dg_dt, dg_dy = gradient[0].reshape(t.shape), gradient[1].reshape(y.shape)
    slopes = (dg_dt + (dg_dy * steps.derivative(t)).sum(-1)) * (steps.end - steps.start)
    at_root, *others = slopes.abs().nan_to_num_(0.0).unbind()
    far, near = torch.maximum(*others[:2]), torch.maximum(*others[2:])
    return _Slopes(dg_dt[0], dg_dy[0], at_root, far, near)


def _grazes(settings: Settings, slopes: _Slopes, t: Times, y: States) -> Bool[Tensor, " rows"]:
    """Whether the slope ġ at each root is zero, as far as the tolerances can tell.

    It must be small beside the slopes a little way off, which spares an event that is merely slow.
    They also give the curvature, and so how deep the crossing is: ġ²/(2g̈) for a parabola. If the
    tolerances allow g a greater error than that, there may be no crossing at all.
    """
    dg_dt, dg_dy, slope, far, near = slopes
    eps = torch.finfo(y.dtype).eps
    tolerance = settings.atol + max(settings.rtol, eps) * y.abs()
    uncertainty = (dg_dy.abs() * tolerance).sum(1) + eps * (dg_dt * t).abs()
    shallow = (8 * slope < far) & (slope**2 * _FAR < 2 * uncertainty * far)
    # With no slope at all, g is either flat there, or it has a jump or a corner, which is no graze.
    flat = torch.where(slope == 0, 8 * near < far, shallow)
    # A step across a jump of the field moves g by a few tolerances, and its bend means nothing.
    return flat & (far > 8 * uncertainty)
