"""Finding where on a step's dense output an event is, and whether it is only grazed."""

from collections.abc import Callable

import torch
from jaxtyping import Bool
from torch import Tensor

from haltode.solvers.dense import Steps
from haltode.solvers.events import Brackets
from haltode.solvers.legs import Run
from haltode.solvers.results import Status
from haltode.solvers.settings import Settings
from haltode.solvers.system import Gaps, Level, Rows, System, Times

_FAST_ITERATIONS, _MOST_ITERATIONS = 12, 200
# How far to either side of a root, in steps, an event's slope is looked at as well.
_FAR, _NEAR = 1 / 4, 1 / 64


def stop_at_roots(brackets: Brackets, run: Run) -> None:
    """Move the rows that crossed an event back to its root. One search serves them all."""
    rows, steps, signs, sides = brackets.rows, brackets.steps, brackets.signs, run.momentum.sides
    system, settings = run.leg.system.take(rows), run.leg.settings
    events, limits = system.events, torch.finfo(signs.dtype)
    assert events is not None
    assert sides is not None

    def distances(gap: Gaps) -> Gaps:
        return torch.where(signs == 0, torch.inf, sides.read(rows, gap) * signs)

    def nearest(theta: Times) -> Tensor:
        return distances(system.gap(steps.time(theta), steps.state(theta))).amin(1)

    low, high = _first_root(nearest, brackets.low, brackets.high, limits.eps)
    t, y = steps.time(high), steps.state(high)
    status, gap = torch.full_like(rows, Status.EVENT), system.gap(t, y)
    distance = distances(gap)
    event = distance.clamp(min=0).argmin(1)  # Of several at once, the first in the list.
    own = distance.gather(1, event[:, None])[:, 0]
    if sides.past is not None:
        # A row that carries on stops just short of the root, so no ball is under the floor.
        sides.past[rows] = y
        y = steps.state(torch.where(events.carries_on[event] & (own < 0), low, high))
        sides.at_stop[rows] = short = system.gap(t, y)
        sides.rounding[rows] = (gap - short).abs()
        # One reset deals with all its own columns. Another's stay on their old side, and so
        # fire as the next leg begins.
        ours = events.owner == events.owner[event][:, None]
        sides.fired[rows] = ours & (distance <= own.clamp(min=0)[:, None])
        due = distances(short) <= 0
        sides.gap[rows] = torch.where(due, signs * limits.tiny, sides.read(rows, short))

    if not settings.noisy:
        bouncing = sides.lean[rows, event] != 0  # However low a bounce is, it comes down.
        grazing = _grazes(system, settings, steps, high, event) & ~bouncing
        status.masked_fill_(grazing, Status.GRAZING)
    # The event became NaN before it reached zero, or it crossed the way that does not count.
    wrong_way = signs.gather(1, event[:, None])[:, 0] == events.direction[event]
    status.masked_fill_(own.isnan() | wrong_way, Status.NONFINITE)
    event = event.masked_fill(status == Status.NONFINITE, -1)
    run.y[rows], run.t[rows], run.event[rows], run.status[rows] = y, t, event, status
    run.momentum.h[rows] = (steps.end - steps.start).abs()


def stop_at_level(level: Level, rows: Rows, steps: Steps, run: Run) -> None:
    """The same for a `Level`, which is a root of one polynomial: Newton's method in a bracket."""
    c = steps.coefficients[..., level.column].to(steps.start.dtype, copy=True)
    c[0] -= level.value
    degrees = torch.arange(len(c), device=c.device)[:, None]
    both = torch.stack([c, (c * degrees).roll(-1, 0)])  # The polynomial and its derivative.
    low, high = torch.zeros_like(c[0]), torch.ones_like(c[0])
    theta = (c[0] / (c[0] - c.sum(0))).nan_to_num_(1.0).clamp_(0, 1)
    resolution = torch.finfo(run.y.dtype).eps
    for _ in range(_MOST_ITERATIONS):
        gap, slope = (both * theta**degrees).sum(1).unbind()
        short = gap < 0
        low, high = torch.where(short, theta, low), torch.where(short, high, theta)
        newton, previous = torch.addcdiv(theta, gap, slope, value=-1), theta
        theta = torch.where(newton.clamp(low, high) == newton, newton, torch.lerp(low, high, 0.5))
        if torch.allclose(theta, previous, 4 * resolution, 0):
            break
    run.y[rows], run.t[rows] = steps.state(theta), steps.time(theta)
    run.event[rows], run.status[rows] = 0, Status.EVENT
    run.momentum.h[rows] = (steps.end - steps.start).abs()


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


def _grazes(
    system: System, settings: Settings, steps: Steps, theta: Times, event: Rows
) -> Bool[Tensor, " rows"]:
    """Whether the slope ġ at each root is zero, as far as the tolerances can tell.

    It must be small beside the slopes a little way off, which spares an event that is merely slow.
    They also give the curvature, and so how deep the crossing is: ġ²/(2g̈) for a parabola. If the
    tolerances allow g a greater error than that, there may be no crossing at all.
    """
    probes = (theta + theta.new_tensor([0, -_FAR, _FAR, -_NEAR, _NEAR])[:, None]).clamp_(0, 1)
    each = torch.arange(len(theta), device=theta.device).repeat(len(probes))
    t, y = steps.time(probes), steps.state(probes)
    gradient = system.take(each).gap_gradient(event[each], t.flatten(), y.flatten(0, 1))
    if gradient is None:
        return torch.zeros_like(event, dtype=torch.bool)
    dg_dt, dg_dy = gradient[0].reshape(t.shape), gradient[1].reshape(y.shape)
    slopes = (dg_dt + (dg_dy * steps.slope(t)).sum(-1)) * (steps.end - steps.start)
    slope, *others = slopes.abs().nan_to_num_(0.0).unbind()
    far, near = torch.maximum(*others[:2]), torch.maximum(*others[2:])

    eps = torch.finfo(y.dtype).eps
    tolerance = settings.atol + max(settings.rtol, eps) * y[0].abs()
    doubt = (dg_dy[0].abs() * tolerance).sum(1) + eps * (dg_dt[0] * t[0]).abs()
    shallow = (8 * slope < far) & (slope**2 * _FAR < 2 * doubt * far)
    # With no slope at all, g is either flat there, or it has a jump or a corner, which is no graze.
    return torch.where(slope == 0, 8 * near < far, shallow)
