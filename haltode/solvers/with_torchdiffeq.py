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
    _runge_kutta_step,
    _RungeKuttaState,
)

from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, nan_unless_finite, rms, shortest_step
from haltode.solvers.system import Rhs, States, Times
from haltode.solvers.tableaus import RK4, TSIT5, Tableau


class _KeepsSlopes(RKAdaptiveStepsizeODESolver):  # type: ignore[misc]
    """Hands back a step's slopes, from which every engine builds the same dense output."""

    mid = torch.empty(0)

    def _interp_fit(self, y0: Tensor, y1: Tensor, k: Tensor, dt: Tensor) -> Tensor:
        return k


def _translate(tableau: Tableau) -> Any:
    matrix = torch.from_numpy(tableau.matrix)
    return _ButcherTableau(
        alpha=torch.from_numpy(tableau.nodes[1:]),
        beta=[matrix[i, :i] for i in range(1, tableau.stages)],
        c_sol=matrix[-1],
        c_error=matrix.new_tensor(tableau.error or [0.0] * tableau.stages),
    )


class _Dopri5(_KeepsSlopes, Dopri5Solver):  # type: ignore[misc]
    pass


class _Tsit5(_KeepsSlopes):
    order, tableau = TSIT5.order, _translate(TSIT5)


class _ClassicalRK4(_KeepsSlopes):
    order, tableau = RK4.order, _translate(RK4)


_SOLVERS = {"rk4": _ClassicalRK4, "dopri5": _Dopri5, "tsit5": _Tsit5}


class _Rescaled:
    """The field on the shared clock, which runs from 0 to `dt` while a row goes `start` to `end`."""

    def __init__(self, rhs: Rhs, start: Times, end: Times, dt: float, dtype: torch.dtype) -> None:
        self.rhs, self.start, self.end = rhs, start, end
        self.rate = (end - start) / dt
        self.pace = self.rate.to(dtype)[:, None]

    def __call__(self, s: Tensor, y: States, perturb: Any) -> States:
        t = self.end if perturb is Perturb.PREV else torch.addcmul(self.start, self.rate, s)
        self.last = self.rhs(t, y)
        return self.last * self.pace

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
        self._norm = _WorstRow()
        self._solver = _SOLVERS[settings.method](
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
        field = _Rescaled(rhs, t, end, dt, y.dtype)
        f, shared = self.f * field.pace, self._zero + dt

        if self.tableau.adaptive:
            self._solver.func, self._solver.atol = field, atol
            untaken = y.new_zeros(()).expand(*y.shape, self.tableau.stages)
            state = _RungeKuttaState(y, f, self._zero, self._zero, shared, untaken)
            state = self._solver._adaptive_step(state)
            y1, slopes, taken = state.y1, state.interp_coeff, state.interp_coeff is not untaken
            self.h = min(math.inf if taken and end is limit else float(state.dt), self.longest_step)
            error = self._norm.errors
            stuck = (error == error.max()) & (self.h * field.rate.abs() < shortest_step(t))
            self.spent += self._share_of_step(error, dt)
        else:
            tableau = self._solver.tableau
            y1, _, _, slopes = _runge_kutta_step(field, y, f, self._zero, shared, shared, tableau)
            error, taken = nan_unless_finite(field.last), True
            stuck = error.isnan()
            self.spent += 1

        # torchdiffeq aborts the whole batch if it is handed a state that is not finite.
        overflow = nan_unless_finite(y1)
        error, stuck = error + overflow, stuck | overflow.isnan()
        accepted = error.isfinite() & (end != t) & taken
        self._move(accepted, end, y1, field.last)
        landed = accepted & (end == limit)
        scale = shared.to(y.dtype).view(1, 1)
        return Attempt(
            t, end, y, slopes.permute(2, 0, 1), scale, accepted, landed, stuck & ~landed, error
        )

    def _share_of_step(self, error: Tensor, dt: float) -> Tensor:
        """How much of a step of its own each row took, so that one stiff row exhausts only itself.

        Error grows as hᵖ, so a row could have gone (worst error / its error)^(1/p) times as far.
        """
        share = (error / error.max()).nan_to_num_(1.0) ** (1 / self.tableau.order)
        return share.clamp_(min=min(1.0, dt / self.longest_step))
