"""The `torchdiffeq` engine: its Runge–Kutta steps and step control, on the whole batch at once.

torchdiffeq has one clock for a batch, so each row's time is rescaled to it: a row with half as
far to go as the longest moves at half the pace, and all reach their limits together. Driving the
solver one step at a time lets a row that has stopped or failed leave the batch.

This is the only file that uses torchdiffeq's private names, which is why its version is pinned.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.dopri5 import Dopri5Solver
from torchdiffeq._impl.misc import Perturb
from torchdiffeq._impl.rk_common import (
    RKAdaptiveStepsizeODESolver,
    _ButcherTableau,
    _RungeKuttaState,
    rk4_step_func,
)

from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, nan_unless_finite, rms, shortest_step
from haltode.solvers.system import Rhs, States, Times
from haltode.solvers.tableaus import TSIT5


class _WithoutInterpolant(RKAdaptiveStepsizeODESolver):  # type: ignore[misc]
    """Every engine builds the same dense output from a step's slopes, so skip torchdiffeq's."""

    mid = torch.empty(0)

    def _interp_fit(self, *_: Tensor) -> tuple[()]:
        return ()


class _Dopri5(_WithoutInterpolant, Dopri5Solver):  # type: ignore[misc]
    pass


class _Tsit5(_WithoutInterpolant):
    order = TSIT5.order
    tableau = _ButcherTableau(
        alpha=torch.tensor(TSIT5.nodes[1:]),
        beta=[torch.tensor(TSIT5.matrix[i, :i]) for i in range(1, TSIT5.stages)],
        c_sol=torch.tensor(TSIT5.matrix[-1]),
        c_error=torch.tensor(TSIT5.error, dtype=torch.float64),
    )


_ADAPTIVE = {"dopri5": _Dopri5, "tsit5": _Tsit5}
# The classical rule, which torchdiffeq has although its method "rk4" is the 3/8 rule.
_FIXED = {"rk4": rk4_step_func}


class _Rescaled:
    """The field over one step of the shared clock, from 0 to `dt`. It keeps each stage's slope."""

    def __init__(self, rhs: Rhs, start: Times, end: Times, dt: float, f: States) -> None:
        self.rhs, self.start, self.end, self.dt = rhs, start, end, dt
        self.pace = ((end - start) / dt).to(f.dtype)[:, None]
        self.slopes = [f]
        # Stages at the same time get the same tensor, which lets a field notice and reuse work.
        self._times = {dt: end}

    def __call__(self, s: Tensor | float, y: States, perturb: Any = None) -> States:
        s = self.dt if perturb is Perturb.PREV else float(s)
        if s not in self._times:
            self._times[s] = torch.lerp(self.start, self.end, s / self.dt)
        self.slopes.append(self.rhs(self._times[s], y))
        return self.slopes[-1] * self.pace

    def callback_step(self, *_: Tensor) -> None:
        """torchdiffeq requires these of a field."""

    callback_accept_step = callback_reject_step = callback_step


class _WorstRow:
    """The norm that holds every row to the tolerance. It remembers each row's own error."""

    def __call__(self, scaled_error: States) -> Tensor:
        self.errors = rms(scaled_error).nan_to_num_(math.inf, math.inf)
        return self.errors.max()


class TorchdiffeqStepper(Stepper):
    def __init__(self, settings: Settings, t: Times, y: States, f: States) -> None:
        super().__init__(settings, t, y, f)
        self._method, self._norm = settings.method, _WorstRow()
        if self.tableau.adaptive:
            self._solver = _ADAPTIVE[settings.method](
                None, y, settings.rtol, 0.0, norm=self._norm, dtype=t.dtype, step_t=[], jump_t=[]
            )
        self._zero = t.new_zeros(())

    def begin(self, h: Times, limit: Times) -> None:
        remaining = (limit - self.t).abs()
        self.h = min(float((h * (remaining.max() / remaining)).min()), self.longest_step)

    def step(self, rhs: Rhs, limit: Times, atol: float | Tensor) -> Attempt:
        t, y = self.t, self.y
        longest = float((limit - t).abs().max())
        dt = longest if self._reaches(longest, self.h) else self.h
        end = limit if dt == longest else torch.lerp(t, limit, dt / longest)
        field = _Rescaled(rhs, t, end, dt, self.f)
        f = self.f * field.pace

        if self.tableau.adaptive:
            self._solver.func, self._solver.atol = field, atol
            state = _RungeKuttaState(y, f, self._zero, self._zero, self._zero + dt, None)
            state = self._solver._adaptive_step(state)
            y1, taken = state.y1, state.interp_coeff is not None
            self.h = min(math.inf if taken and end is limit else float(state.dt), self.longest_step)
            # torchdiffeq aborts the whole batch if it is handed a state that is not finite.
            error = self._norm.errors + nan_unless_finite(y1)
            too_short = self.h * field.pace[:, 0].abs() < shortest_step(t)
            stuck = error.isnan() | (too_short & (error == error.max()))
            self.spent += self._share_of_step(self._norm.errors, dt)
        else:
            y1, taken = y + _FIXED[self._method](field, 0.0, dt, dt, y, f), True
            error = nan_unless_finite(y1 + field(dt, y1))
            stuck = error.isnan()
            self.spent += 1

        # A slow row's share of a very short step can round to nothing.
        accepted = ~error.isnan() & (end != t) & taken
        self._move(accepted, end, y1, field.slopes[-1])
        landed = accepted & (end == limit)
        slopes, h = torch.stack(field.slopes), field.pace * dt
        return Attempt(t, end, y, slopes, h, accepted, landed, stuck & ~landed, error)

    def _share_of_step(self, error: Tensor, dt: float) -> Tensor:
        """How much of a step of its own each row took, so that one stiff row exhausts only itself.

        Error grows as hᵖ, so a row could have gone (worst error / its error)^(1/p) times as far.
        """
        share = (error / error.max()).nan_to_num_(1.0) ** (1 / self.tableau.order)
        return share.clamp_(min=min(1.0, dt / self.longest_step))
