"""Noticing that a step crossed an event, and finding where on its dense output."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from haltode.solvers.dense import Steps
from haltode.solvers.stepper import Attempt, Stepper
from haltode.solvers.system import Rows, System, Times

Signs = Float[Tensor, "rows events"]

# An event that is exactly zero at the start takes the sign it has this far into the first step.
_JUST_AFTER = 2.0**-10
_FAST_ITERATIONS, _MOST_ITERATIONS = 12, 200


class Watch:
    """Remembers which side of each event every row began on. Zero means not yet known."""

    def __init__(self, gap: Float[Tensor, "rows events"]) -> None:
        self.signs = gap.sign()
        self._undecided = bool((self.signs == 0).any())

    def keep(self, rows: Rows) -> None:
        self.signs = self.signs[rows]

    def crossed(self, system: System, stepper: Stepper, attempt: Attempt) -> Signs:
        """The starting sign of each event that is now at or past zero, or NaN; else 0."""
        if self._undecided:
            steps = stepper.dense(attempt)
            theta = torch.full_like(attempt.start, _JUST_AFTER)
            y = torch.where(attempt.accepted[:, None], steps.state(theta), attempt.y)
            early = system.gap(steps.time(theta * attempt.accepted), y).sign()
            self.signs = torch.where(self.signs == 0, early, self.signs)
            self._undecided = bool((self.signs == 0).any())
        return self.signs.masked_fill(system.gap(stepper.t, stepper.y) * self.signs > 0, 0)


def locate(
    system: System, steps: Steps, signs: Signs
) -> tuple[Times, Int64[Tensor, " rows"], Bool[Tensor, " rows"]]:
    """Where in its step each row first crosses, as a fraction; which event; and if it is real.

    It is not real when the event function became NaN without reaching zero.
    """

    def distances(theta: Times) -> Tensor:
        gap = system.gap(steps.time(theta), steps.state(theta))
        return torch.where(signs == 0, torch.inf, gap * signs)

    resolution = torch.finfo(steps.coefficients.dtype).eps
    theta = _first_root(lambda theta: distances(theta).amin(1), steps.start, resolution)
    distance, event = distances(theta).min(1)
    return theta, event, ~distance.isnan()


def _first_root(function: Callable[[Times], Tensor], like: Times, resolution: float) -> Times:
    """For each row, the θ in (0, 1] at which `function` stops being positive.

    The Illinois method: false position, halving the value at an end that has stayed twice. It
    falls back on bisection where the secant is no use, and on every other turn if it is slow.
    """
    low, high = torch.zeros_like(like), torch.ones_like(like)
    f_low, f_high = function(low).to(like.dtype), function(high).to(like.dtype)
    moved_low = moved_high = torch.zeros_like(like, dtype=torch.bool)
    for iteration in range(_MOST_ITERATIONS):
        margin = resolution * high
        going = (high - low > 2 * margin) & (f_high != 0)
        if not going.any():
            break
        fraction = f_low / (f_low - f_high)
        usable = (fraction > 0) & (iteration < _FAST_ITERATIONS or iteration % 2 == 0)
        theta = torch.lerp(low, high, torch.where(usable, fraction, 0.5))
        # Staying clear of the ends makes the bracket close from both sides.
        theta = theta.clamp(low + margin, high - margin)
        value = function(theta).to(like.dtype)
        to_low = going & (value > 0)
        to_high = going & ~to_low
        f_low = torch.where(to_low, value, torch.where(to_high & moved_high, f_low / 2, f_low))
        f_high = torch.where(to_high, value, torch.where(to_low & moved_low, f_high / 2, f_high))
        low, high = torch.where(to_low, theta, low), torch.where(to_high, theta, high)
        moved_low, moved_high = to_low, to_high
    return high
