"""Stepping a batch: a method takes the steps, and a controller chooses each row's step size."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from haltode.core.solution import Status
from haltode.core.system import Rhs, Rows, States, System, Times, VectorField
from haltode.core.tableaus import Tableau
from haltode.options import Settings
from haltode.solvers.batched.dense import DenseSteps

SAFETY, MOST_SHRINK, MOST_GROWTH = 0.9, 0.2, 10.0
_LONGEST_BLOCK, _ENTRIES_IN_A_BLOCK = 32, 2**16


class StepResult(NamedTuple):
    """What a method makes of one step."""

    y: States  # at the step's end
    k: Float[Tensor, "stages rows state"]  # dy/dt at each stage
    error: Float[Tensor, " rows"]  # in tolerances; not finite if the step was not
    evaluations: int
    k_of_x: Tensor | None = None  # `k` without the quadrature variables, if there are any


class Attempt(NamedTuple):
    """One try at a step, for each row that is still going."""

    start: Times
    end: Times
    y: States  # at the start
    k: Float[Tensor, "stages rows state"]
    h: Float[Tensor, "rows 1"]  # end − start, in the state's type
    accepted: Bool[Tensor, " rows"]
    landed: Bool[Tensor, " rows"]  # accepted, and at its limit
    stuck: Bool[Tensor, " rows"]  # no shorter step is possible
    error: Float[Tensor, " rows"]
    k_of_x: Tensor | None = None

    def take(self, rows: Rows) -> "Attempt":
        parts = {name: x for name, x in self._asdict().items() if name != "k_of_x"}
        return Attempt(
            **{name: x.index_select(int(name == "k"), rows) for name, x in parts.items()}
        )


class StepBlock(NamedTuple):
    """Several fixed steps of each row, as one attempt of (steps × rows) rows."""

    attempt: Attempt  # Its `k` leaves out any quadrature variables.
    k_of_q: Tensor | None  # the stages of those
    y: States  # at the end of each step


class StepController:
    """Chooses step sizes by the integral controller (Hairer, Nørsett and Wanner, section II.4)."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.adaptive = settings, settings.adaptive
        # If set, a row that lands on its limit tries to reach the next one in a single step. The
        # adjoint uses this to follow the forward steps one for one, wherever that is accurate.
        self.follow = False

    def reaches(self, remaining: float | Tensor, h: float | Tensor) -> Any:
        """Whether to stretch a step of `h` to the limit, rather than leave a sliver behind it."""
        rounding = 1 + 1e-9
        stretch = 1.05 if self.adaptive else rounding
        if self.settings.dt_max is None:
            return remaining <= stretch * h
        return (remaining <= stretch * h) & (remaining <= rounding * self.settings.dt_max)

    def step_end(self, t: Times, h: Times, limit: Times) -> Times:
        remaining = limit - t
        return torch.where(self.reaches(remaining.abs(), h), limit, t + h.copysign(remaining))

    def tolerance(self, y0: States, y1: States, atol: float | Tensor) -> States:
        """The error that each entry is allowed in a step from `y0` to `y1`."""
        return torch.maximum(y0.abs(), y1.abs()).mul_(self.settings.rtol).add_(atol)

    def next_step(self, h: Times, taken: Times, error: Tensor, landed: Tensor) -> Times:
        """The step to try after one that was meant to be `h` long, and was `taken` long."""
        factor = error.pow(-1 / self.settings.order).mul_(SAFETY).nan_to_num_(0.0)
        following = taken * factor.clamp_(MOST_SHRINK, MOST_GROWTH)
        # A step that the limit cut short says little about the next.
        after_limit = math.inf if self.follow else torch.maximum(following, h)
        h = torch.where(landed, after_limit, following)
        return h if self.settings.dt_max is None else h.clamp_(max=self.settings.dt_max)

    def initial_step(self, rhs: Rhs, t: Times, y: States, f: States, limit: Times) -> Times:
        """Each row's first step, by the algorithm of the same section of the book."""
        scale = self.settings.atol + self.settings.rtol * y.abs()
        # An algebraic entry of f is a residual, which says nothing of how fast that entry moves.
        scale[:, list(self.settings.algebraic)] = math.inf
        size, speed = rms(y / scale).to(t.dtype), rms(f / scale).to(t.dtype)
        trial = torch.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed)
        trial = torch.minimum(trial, (limit - t).abs())
        signed = trial.copysign(limit - t)
        ahead = rhs(t + signed, torch.addcmul(y, f, signed.to(y.dtype)[:, None]))
        acceleration = rms((ahead - f) / scale) / trial
        change = torch.maximum(speed, acceleration)
        # The book has 100 and 0.01, with which the step is far inside the tolerance, and is wasted.
        h = torch.minimum(1000 * trial, (10 / change) ** (1 / self.settings.order))
        # That ignores the unit of time. So stay within half the time in which f changes by its own
        # size, or if the state starts from rest, in which it moves by a tolerance.
        h = torch.fmin(h, 0.5 * torch.maximum(speed, acceleration.sqrt()) / acceleration)
        # If a norm overflowed or the trial left the field's domain, rejections find the step.
        return torch.where(h > 0, h, 1e-6).maximum(100 * shortest_step(t, y.dtype))


class Method(ABC):
    """A one-step method. It measures its error in the tolerances of its `controller`."""

    takes_blocks = False  # whether it has `block`
    closing_stage = -1  # the stage at the step's end

    def __init__(self, settings: Settings, like: States, dense: NDArray[np.float64]) -> None:
        """`dense` maps a step's stages to the coefficients of its polynomial, as in `Tableau`."""
        self.settings, self.controller = settings, StepController(settings)
        self.dense = like.new_tensor(dense)

    @abstractmethod
    def step(
        self, field: Any, t: Times, end: Times, h: Tensor, y: States, f: States, atol: Any
    ) -> StepResult:
        """Take a step of `h` from `t` to `end`. At its start the state is `y`, and dy/dt is `f`."""

    def powers(self, k: Float[Tensor, "stages rows state"]) -> Float[Tensor, "powers rows state"]:
        """The coefficients of θ, θ² and so on in a step's polynomial, divided by its length."""
        return weighted_sum(self.dense, k)

    def block(self, field: Any, t: Times, ends: Tensor, y: States, f: States) -> StepBlock:
        """Take fixed steps to each of the `ends` in turn."""
        raise NotImplementedError

    def differentiable_step(
        self, system: System, t: Times, end: Times, y: States, f: States
    ) -> tuple[States, list[States]]:
        """A step in operations that autograd can follow: the state at its end, and its stages."""
        raise NotImplementedError


class Stepper:
    """Moves a shrinking set of rows towards their limits.

    For each row it holds the time `t`, the state `y`, its derivative `f`, the step `h` to try next,
    and how many of its `max_steps` the row has `spent`.
    """

    def __init__(self, method: Method) -> None:
        self.method, self.controller, self.settings = method, method.controller, method.settings
        self.takes_blocks = method.takes_blocks
        self.evaluations = 0  # of the field

    def initial_step(self, rhs: Rhs, t: Times, y: States, f: States, limit: Times) -> Times:
        return self.controller.initial_step(rhs, t, y, f, limit)

    def start(self, t: Times, y: States, f: States, h: Times) -> None:
        self.t, self.y, self.f, self.spent = t, y, f, torch.zeros_like(t)
        self.h = h.clamp(max=self.settings.longest_step)

    def step(self, field: VectorField, limit: Times, atol: float | Tensor) -> Attempt:
        """Try one step towards `limit`, never past it, and move the rows that accept it."""
        t, y, controller = self.t, self.y, self.controller
        end = controller.step_end(t, self.h, limit)
        span = end - t
        h = span.to(y.dtype)[:, None]
        y1, k, error, evaluations, k_of_x = self.method.step(field, t, end, h, y, self.f, atol)

        accepted = error <= 1
        landed = accepted & (end == limit)
        if controller.adaptive:
            self.h = controller.next_step(self.h, span.abs(), error, landed)
            stuck = self.h < shortest_step(t, y.dtype)
        else:
            stuck = ~accepted
        self.move(accepted, end, y1, k[self.method.closing_stage])
        self.spent = self.spent + 1
        self.evaluations += evaluations
        return Attempt(t, end, y, k, h, accepted, landed, stuck, error, k_of_x)

    def move(self, accepted: Tensor, t: Times, y: States, f: States) -> None:
        if accepted.all():
            self.t, self.y, self.f = t, y, f
            return
        self.t = torch.where(accepted, t, self.t)
        accepted = accepted[:, None]
        self.y, self.f = torch.where(accepted, y, self.y), torch.where(accepted, f, self.f)

    def keep(self, rows: Rows) -> None:
        kept = (x.index_select(0, rows) for x in (self.t, self.h, self.spent, self.y, self.f))
        self.t, self.h, self.spent, self.y, self.f = kept

    def dense(self, attempt: Attempt) -> DenseSteps:
        return self._polynomials(attempt, attempt.y, attempt.k)

    def dense_of_x(self, attempt: Attempt) -> DenseSteps:
        """The dense output without the quadrature variables, which no adjoint needs."""
        if (k := attempt.k_of_x) is None:
            return self.dense(attempt)
        return self._polynomials(attempt, attempt.y[:, : k.shape[2]], k)

    def _polynomials(self, attempt: Attempt, y: States, k: Tensor) -> DenseSteps:
        powers = self.method.powers(k).mul_(attempt.h)
        return DenseSteps(attempt.start, attempt.end, torch.cat([y[None], powers]))

    # With small tensors the time goes on the number of operations. A block of fixed steps shares
    # nearly all of its bookkeeping, at the price of some steps beyond each row's stop.

    def block_length(self, wanted: int) -> int:
        """As near to `wanted` as keeps a block's stages small."""
        most = min(_LONGEST_BLOCK, _ENTRIES_IN_A_BLOCK // self.y.numel())
        return max(min(wanted, most), 1)

    def fixed_ends(self, limit: Times, count: int) -> Float[Tensor, "steps rows"]:
        """Where the next fixed steps end. Those after the limit has been reached have no length."""
        h = self.h.copysign(limit - self.t)
        clock = torch.cat([self.t[None], h.expand(count, -1)]).cumsum(0)
        lands = self.controller.reaches((limit - clock[:-1]) * h.sign(), self.h)
        return torch.where(lands, limit, clock[1:])

    def take_block(self, field: Any, ends: Float[Tensor, "steps rows"]) -> StepBlock:
        """Take fixed steps to each of the `ends` in turn. No row moves until `end_block`."""
        self.evaluations += len(ends) * self.settings.evaluations_in_a_step
        return self.method.block(field, self.t, ends, self.y, self.f)

    def end_block(self, block: StepBlock, last: Rows) -> Attempt:
        """Move each row through the block's steps up to its `last`, and return that attempt."""
        index = last * len(last) + torch.arange(len(last), device=last.device)
        attempt = block.attempt.take(index)
        if block.k_of_q is not None:
            k = torch.cat([attempt.k, block.k_of_q.index_select(1, index)], 2)
            attempt = attempt._replace(k=k)
        self.t, self.y, self.f = attempt.start, attempt.y, attempt.k[0]
        self.move(attempt.accepted, attempt.end, block.y.index_select(0, index), attempt.k[-1])
        self.spent = self.spent + last + 1
        return attempt


def step_error(
    tableau: Tableau, sums: Float[Tensor, "sums rows state"], weights: Tensor | None
) -> Float[Tensor, " rows"]:
    """The error of an explicit step, from the sums of `Tableau.error_weights`, in tolerances.

    The embedded estimate is one sum of the stages, so it passes through zero at some step sizes,
    whatever the true error is. The null rules N do not vanish with it (Berntsen and Espelid judge
    quadrature so). They are of lower order, so N is scaled by the rate N / h|f₁ − f₀| at which the
    solution's Taylor terms fall. In a short step that leaves it below the embedded estimate.

    With a `low_order_error` L, the null rules have the order of the embedded estimate E. Hairer's
    E² / √(E² + 0.01 L²) then becomes

        S / √(S + 0.01 L²),    S = E² + Σ N²,

    or zero if S is. Each square is the mean square over the state's entries.
    """
    norms = rms(sums, weights)
    null = torch.linalg.vector_norm(norms[2:], dim=0)
    if tableau.low_order_error is not None:
        high_order = torch.hypot(norms[0], null)
        both = torch.hypot(high_order, 0.1 * norms[1])
        return high_order * (high_order / both).nan_to_num_(1.0)
    return torch.maximum(norms[0], null * (null / norms[1]).nan_to_num_(1.0).clamp_(max=1))


def failure_status(stuck: Tensor, error: Tensor) -> Tensor:
    """The status of each row, supposing that it has to give up after such an attempt."""
    cause = torch.where(error.isfinite(), Status.STEP_TOO_SMALL, Status.NONFINITE)
    return torch.where(stuck, cause, Status.MAX_STEPS)


def weighted_sum(weights: Tensor, k: Tensor) -> Tensor:
    """Sums of a step's stages: one for a vector of weights, or one for each row of a matrix."""
    return (weights @ k.flatten(1)).view(*weights.shape[:-1], *k.shape[1:])


def rms(x: States, weights: Tensor | None = None) -> Float[Tensor, " rows"]:
    x = x if weights is None else x * weights
    return torch.linalg.vector_norm(x, dim=-1) / math.sqrt(x.shape[-1])


def nan_unless_finite(x: States) -> Float[Tensor, " rows"]:
    """Zero for each finite row. Several times cheaper than `isfinite().all()`."""
    return (x - x).sum(1)


def shortest_step(t: Times, dtype: torch.dtype) -> Times:
    """Below this, a step no longer moves the clock reliably, or underflows in the state's type."""
    return t.abs().mul_(4 * torch.finfo(t.dtype).eps).clamp_min_(100 * torch.finfo(dtype).tiny)
