"""The `batched` engine: plain PyTorch, with a clock and a step size for each row."""

import math

import torch
from torch import Tensor

from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, nan_unless_finite, rms, shortest_step
from haltode.solvers.system import Rhs, Rows, States, Times

SAFETY, MOST_SHRINK, MOST_GROWTH = 0.9, 0.2, 10.0


class BatchedStepper(Stepper):
    def __init__(self, settings: Settings, t: Times, y: States, f: States) -> None:
        super().__init__(settings, t, y, f)
        self._a = [row[:i] for i, row in enumerate(y.new_tensor(self.tableau.matrix))]
        self._error = y.new_tensor(self.tableau.error or ())
        # Stages at the same time get the same tensor, which lets a field notice and reuse work.
        nodes = self.tableau.nodes.tolist()
        distinct = sorted(set(nodes))
        self._c = t.new_tensor(distinct)[:, None]
        self._time_of_stage = [distinct.index(c) for c in nodes]

    def begin(self, h: Times, limit: Times) -> None:
        self.h = h.clamp(max=self.longest_step)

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

        times = torch.lerp(t, end, self._c).unbind()
        slopes = y.new_empty(self.tableau.stages, *y.shape)
        flat = slopes.flatten(1)
        slopes[0] = self.f
        for i in range(1, self.tableau.stages):
            y1 = torch.addcmul(y, h, (self._a[i] @ flat[:i]).view_as(y))
            slopes[i] = rhs(times[self._time_of_stage[i]], y1)

        if self.tableau.adaptive:
            tolerance = torch.maximum(y.abs(), y1.abs()).mul_(self.rtol).add_(atol)
            estimate = (self._error @ flat).view_as(y).mul_(h).div_(tolerance)
            error = rms(estimate) + nan_unless_finite(y1)
            accepted = error <= 1
            landed = accepted & (end == limit)
            factor = (SAFETY * error ** (-1 / self.tableau.order)).nan_to_num_(0.0)
            following = span.abs() * factor.clamp_(MOST_SHRINK, MOST_GROWTH)
            self.h = following.masked_fill_(landed, math.inf).clamp_(max=self.longest_step)
            stuck = self.h < shortest_step(t)
        else:
            error = nan_unless_finite(y1 + slopes[-1])
            accepted = error == 0
            landed = accepted & (end == limit)
            stuck = ~accepted

        self._move(accepted, end, y1, slopes[-1])
        self.spent += 1
        return Attempt(t, end, y, slopes, h, accepted, landed, stuck, error)
