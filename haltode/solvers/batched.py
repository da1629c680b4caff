"""The `batched` engine: plain PyTorch, with a clock and a step size for each row."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, nan_unless_finite, rms, shortest_step
from haltode.solvers.system import Rhs, Rows, States, Times

SAFETY, MOST_SHRINK, MOST_GROWTH = 0.9, 0.2, 10.0


class BatchedStepper(Stepper):
    """The step control. A subclass has the method."""

    def begin(self, h: Times) -> None:
        self.h = h.clamp(max=self.longest_step)

    def next_steps(self) -> Times:
        return self.h

    def keep(self, rows: Rows) -> None:
        super().keep(rows)
        self.h = self.h[rows]

    def step(self, rhs: Rhs, limit: Times, atol: float | Tensor) -> Attempt:
        t, y = self.t, self.y
        remaining = limit - t
        end = torch.where(
            self._reaches(remaining.abs(), self.h), limit, t + self.h.copysign(remaining)
        )
        span = end - t
        h = span.to(y.dtype)[:, None]
        y1, slopes, error = self._try(rhs, end, h, atol)

        accepted = error <= 1
        landed = accepted & (end == limit)
        if self.adaptive:
            factor = (SAFETY * error ** (-1 / self.settings.order)).nan_to_num_(0.0)
            following = span.abs() * factor.clamp_(MOST_SHRINK, MOST_GROWTH)
            # A step that the limit cut short says little about the next.
            after_limit = math.inf if self.follow else torch.maximum(following, self.h)
            self.h = torch.where(landed, after_limit, following).clamp_(max=self.longest_step)
            stuck = self.h < shortest_step(t)
        else:
            stuck = ~accepted

        self._move(accepted, end, y1, slopes[-1])
        self.spent += 1
        return Attempt(t, end, y, slopes, h, accepted, landed, stuck, error)

    @abstractmethod
    def _try(
        self, rhs: Rhs, end: Times, h: Tensor, atol: float | Tensor
    ) -> tuple[States, Tensor, Tensor]:
        """The state at `end`, the slopes on the way, and the error in tolerances, or NaN."""

    def _tolerance(self, y1: States, atol: float | Tensor) -> States:
        return torch.maximum(self.y.abs(), y1.abs()).mul_(self.settings.rtol).add_(atol)


class ExplicitStepper(BatchedStepper):
    def __init__(self, settings: Settings, t: Times, y: States, f: States) -> None:
        tableau = settings.tableau
        super().__init__(settings, t, y, f, tableau.dense)
        self._a = [row[:i] for i, row in enumerate(y.new_tensor(tableau.matrix))]
        self._error = y.new_tensor(tableau.error or ())
        # Stages at the same time get the same tensor, which lets a field notice and reuse work.
        nodes = tableau.nodes.tolist()
        distinct = sorted(set(nodes))
        self._c = t.new_tensor(distinct)[:, None]
        self._time_of_stage = [distinct.index(c) for c in nodes]

    def _try(
        self, rhs: Rhs, end: Times, h: Tensor, atol: float | Tensor
    ) -> tuple[States, Tensor, Tensor]:
        y, stages = self.y, len(self._a)
        times = torch.lerp(self.t, end, self._c).unbind()
        slopes = y.new_empty(stages, *y.shape)
        flat = slopes.flatten(1)
        slopes[0] = self.f
        for i in range(1, stages):
            y1 = torch.addcmul(y, h, (self._a[i] @ flat[:i]).view_as(y))
            slopes[i] = rhs(times[self._time_of_stage[i]], y1)
        self.calls += stages - 1

        if not self.adaptive:
            return y1, slopes, nan_unless_finite(y1 + slopes[-1])
        estimate = (self._error @ flat).view_as(y).mul_(h).div_(self._tolerance(y1, atol))
        return y1, slopes, rms(estimate, self.settings.weights) + nan_unless_finite(y1)


def functional_step(
    rhs: Rhs,
    stages: Sequence[tuple[float, Sequence[float]]],
    t: Times,
    end: Times,
    y: States,
    f: States,
) -> tuple[States, list[States]]:
    """The state at `end` and the slopes on the way, as autograd and the compiler can follow them.

    `ExplicitStepper` fills one buffer in place instead, which takes fewer calls.
    """
    h, slopes = (end - t).to(y.dtype)[:, None], [f]
    for c, weights in stages:
        total = f * weights[0]
        for weight, slope in zip(weights[1:], slopes[1:], strict=True):
            total = total.add(slope, alpha=weight) if weight else total
        y1 = torch.addcmul(y, h, total)
        slopes.append(rhs(end if c == 1 else torch.lerp(t, end, c), y1))
    return y1, slopes
