"""The step control of the `batched` engine: a clock and a step size for each row."""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from haltode.solvers.stepper import Attempt, Stepper, shortest_step
from haltode.solvers.system import Field, Rows, States, Times

SAFETY, MOST_SHRINK, MOST_GROWTH = 0.9, 0.2, 10.0


class Trial(NamedTuple):
    """What a method makes of a step: the state at its end, and the rest as in `Attempt`."""

    y: States
    slopes: Tensor
    error: Tensor
    read: Tensor | None = None


class BatchedStepper(Stepper):
    """The step control. A subclass has the method."""

    def begin(self, h: Times) -> None:
        self.h = h.clamp(max=self.longest_step)

    def next_steps(self) -> Times:
        return self.h

    def keep(self, rows: Rows) -> None:
        super().keep(rows)
        self.h = self.h.index_select(0, rows)

    def snapshot(self) -> tuple[Tensor, ...]:
        return self.t, self.h, self.spent, self.y, self.f

    def hold(self, held: Tensor, before: tuple[Tensor, ...], attempt: Attempt) -> Attempt:
        """Put some rows back as they were `before` this attempt, which they will then repeat."""
        masks = [held] * 3 + [held[:, None]] * 2
        self.t, self.h, self.spent, self.y, self.f = map(
            torch.where, masks, before, self.snapshot()
        )
        return attempt._replace(accepted=attempt.accepted & ~held, landed=attempt.landed & ~held)

    def step(self, rhs: Field, limit: Times, atol: float | Tensor) -> Attempt:
        t, y = self.t, self.y
        remaining = limit - t
        end = torch.where(
            self._reaches(remaining.abs(), self.h), limit, t + self.h.copysign(remaining)
        )
        span = end - t
        h = span.to(y.dtype)[:, None]
        y1, slopes, error, read = self._try(rhs, end, h, atol)

        accepted = error <= 1
        landed = accepted & (end == limit)
        if self.adaptive:
            factor = error.pow(-1 / self.settings.order).mul_(SAFETY).nan_to_num_(0.0)
            following = span.abs() * factor.clamp_(MOST_SHRINK, MOST_GROWTH)
            # A step that the limit cut short says little about the next.
            after_limit = math.inf if self.follow else torch.maximum(following, self.h)
            self.h = torch.where(landed, after_limit, following)
            if self.settings.dt_max is not None:
                self.h.clamp_(max=self.settings.dt_max)
            stuck = self.h < shortest_step(t)
        else:
            stuck = ~accepted

        self._move(accepted, end, y1, slopes[-1])
        self.spent = self.spent + 1
        return Attempt(t, end, y, slopes, h, accepted, landed, stuck, error, read)

    @abstractmethod
    def _try(self, rhs: Field, end: Times, h: Tensor, atol: float | Tensor) -> Trial:
        """Take a step of `h`, to `end`."""

    def _tolerance(self, y1: States, atol: float | Tensor) -> States:
        return torch.maximum(self.y.abs(), y1.abs()).mul_(self.rtol).add_(atol)
