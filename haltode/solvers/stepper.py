"""What an engine provides: a stepper that moves a shrinking set of rows towards their limits."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import NDArray
from torch import Tensor

from haltode.solvers.dense import Steps
from haltode.solvers.results import Status
from haltode.solvers.settings import Settings
from haltode.solvers.system import Field, Rhs, Rows, States, Times


class Attempt(NamedTuple):
    """One try at a step, for each row that is still going."""

    start: Times
    end: Times
    y: States  # at the start
    slopes: Float[Tensor, "stages rows state"]
    h: Float[Tensor, "rows 1"]  # end − start, in the state's type
    accepted: Bool[Tensor, " rows"]
    landed: Bool[Tensor, " rows"]  # accepted, and at its limit
    stuck: Bool[Tensor, " rows"]  # no shorter step is possible
    error: Float[Tensor, " rows"]  # in tolerances; not finite if the step was not
    read: Tensor | None = None  # the `slopes` of the entries that the field reads, if not all

    def take(self, rows: Rows) -> "Attempt":
        parts = {name: x for name, x in self._asdict().items() if name != "read"}
        return Attempt(**{k: x.index_select(int(k == "slopes"), rows) for k, x in parts.items()})


def failure(stuck: Tensor, error: Tensor) -> Tensor:
    """The status of each row, supposing that it has to give up after such an attempt."""
    cause = torch.where(error.isfinite(), Status.STEP_TOO_SMALL, Status.NONFINITE)
    return torch.where(stuck, cause, Status.MAX_STEPS)


class Stepper(ABC):
    """Holds each row's time `t`, state `y` and slope `f`, and the steps it has `spent`.

    With `follow` set, a row that lands on its limit tries to reach its next limit in one step. The
    backward pass uses this to follow the forward steps one for one, wherever that is accurate
    enough.
    """

    def __init__(
        self, settings: Settings, t: Times, y: States, f: States, dense: NDArray[np.float64]
    ) -> None:
        """`dense` maps an attempt's slopes to the powers of its polynomial, as in `Tableau`."""
        self.settings, self.adaptive = settings, settings.adaptive
        self.longest_step = settings.longest_step
        self.rtol: float | Tensor = settings.rtol
        self.t, self.y, self.f = t, y, f
        self.spent = torch.zeros_like(t)
        self.calls = 0  # of the field
        self.follow = False
        self.look_every = 1
        self._dense = y.new_tensor(dense)

    @abstractmethod
    def begin(self, h: Times) -> None:
        """Set the length of each row's first step."""

    @abstractmethod
    def next_steps(self) -> Times:
        """The length of the step that each row would try next."""

    @abstractmethod
    def step(self, rhs: Field, limit: Times, atol: float | Tensor) -> Attempt:
        """Try one step towards `limit`, never past it, and move the rows that accept it."""

    def keep(self, rows: Rows) -> None:
        self.t, self.spent = self.t.index_select(0, rows), self.spent.index_select(0, rows)
        self.y, self.f = self.y.index_select(0, rows), self.f.index_select(0, rows)

    def dense(self, attempt: Attempt) -> Steps:
        return self._polynomials(attempt, attempt.y, attempt.slopes)

    def for_tape(self, attempt: Attempt) -> Steps:
        """The polynomials of the entries that the field reads, which are all an adjoint needs."""
        if (slopes := attempt.read) is None:
            return self.dense(attempt)
        return self._polynomials(attempt, attempt.y[:, : slopes.shape[2]], slopes)

    def _polynomials(self, attempt: Attempt, y: States, slopes: Tensor) -> Steps:
        powers = weigh(self._dense, slopes).mul_(attempt.h)
        return Steps(attempt.start, attempt.end, torch.cat([y[None], powers]))

    def _reaches(self, remaining: float | Tensor, h: float | Tensor) -> Any:
        """Whether to stretch a step of `h` to the limit, rather than leave a sliver behind it."""
        rounding = 1 + 1e-9
        stretch = 1.05 if self.adaptive else rounding
        if self.settings.dt_max is None:
            return remaining <= stretch * h
        return (remaining <= stretch * h) & (remaining <= rounding * self.longest_step)

    def _move(self, accepted: Tensor, t: Times, y: States, f: States) -> None:
        if self.look_every == 1 and not torch.compiler.is_compiling() and accepted.all():
            self.t, self.y, self.f = t, y, f
            return
        self.t = torch.where(accepted, t, self.t)
        accepted = accepted[:, None]
        self.y, self.f = torch.where(accepted, y, self.y), torch.where(accepted, f, self.f)


def weigh(weights: Tensor, slopes: Tensor) -> Tensor:
    """Sums of a step's slopes: one for a vector of weights, or one for each line of a matrix."""
    if torch.compiler.is_compiling():  # This fuses with its neighbours, which a product does not.
        return sum(weights[..., i, None, None] * slope for i, slope in enumerate(slopes.unbind()))  # type: ignore[return-value]
    return (weights @ slopes.flatten(1)).view(*weights.shape[:-1], *slopes.shape[1:])


def rms(x: States, weights: Tensor | None = None) -> Float[Tensor, " rows"]:
    x = x if weights is None else x * weights
    return torch.linalg.vector_norm(x, dim=-1) / math.sqrt(x.shape[-1])


def nan_unless_finite(x: States) -> Float[Tensor, " rows"]:
    """Zero for each finite row. Several times cheaper than `isfinite().all()`."""
    if torch.compiler.is_compiling():  # It would fold x · 0 away.
        return torch.where(x.isfinite().all(1), 0, torch.full_like(x[:, 0], math.nan))
    return (x - x).sum(1)


def shortest_step(t: Times) -> Times:
    """Below this, a step no longer moves the clock reliably."""
    return t.abs().mul_(4 * torch.finfo(t.dtype).eps).clamp_min_(1e-30)


def first_step(rhs: Rhs, t: Times, y: States, f: States, limit: Times, settings: Settings) -> Times:
    """Each row's first step, by Hairer, Nørsett and Wanner, Solving ODEs I, section II.4."""
    scale = settings.atol + settings.rtol * y.abs()
    size, speed = rms(y / scale).to(t.dtype), rms(f / scale).to(t.dtype)
    trial = torch.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed)
    trial = torch.minimum(trial, (limit - t).abs())
    signed = trial.copysign(limit - t)
    ahead = rhs(t + signed, torch.addcmul(y, f, signed.to(y.dtype)[:, None]))
    change = torch.maximum(speed, rms((ahead - f) / scale) / trial)
    # The book has 100 and 0.01, with which the step is far inside the tolerance, and is wasted.
    h = torch.minimum(1000 * trial, (10 / change) ** (1 / settings.order))
    # Where a norm overflowed or the trial left the field's domain, the controller finds the step.
    return torch.where(h > 0, h, 1e-6).maximum(100 * shortest_step(t))
