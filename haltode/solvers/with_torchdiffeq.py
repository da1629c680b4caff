"""The `torchdiffeq` engine: its Runge–Kutta steps and step control, on the whole batch at once.

torchdiffeq has one clock for a batch, so each step of it is rescaled to every row's own time: a
row that runs backwards has a negative pace, and one that is nearly at its limit a slow one. Driving
the solver one step at a time lets a row that has stopped or failed leave the batch.

This is the only file that uses torchdiffeq's private names, which is why its version is pinned.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.bosh3 import Bosh3Solver
from torchdiffeq._impl.dopri5 import Dopri5Solver
from torchdiffeq._impl.fixed_grid import Euler, Heun2
from torchdiffeq._impl.rk_common import (
    RKAdaptiveStepsizeODESolver,
    _ButcherTableau,
    _RungeKuttaState,
    rk4_step_func,
)
from torchdiffeq._impl.solvers import FixedGridODESolver

from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, nan_unless_finite, rms, shortest_step
from haltode.solvers.system import Field, Stage, States, Times
from haltode.solvers.tableaus import TSIT5


class _WithoutInterpolant(RKAdaptiveStepsizeODESolver):  # type: ignore[misc]
    """Every engine builds the same dense output from a step's slopes, so skip torchdiffeq's."""

    mid = torch.empty(0)

    def _interp_fit(self, *_: Tensor) -> tuple[()]:
        return ()


class _Bosh3(_WithoutInterpolant, Bosh3Solver):  # type: ignore[misc]
    pass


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


class _ClassicalRK4(FixedGridODESolver):  # type: ignore[misc]
    """torchdiffeq has this rule, although its method "rk4" is the 3/8 rule."""

    def _step_func(self, func: Any, t0: float, dt: float, t1: float, y0: States) -> Any:
        return rk4_step_func(func, t0, dt, t1, y0), None


_SOLVERS = {
    "euler": Euler,
    "heun": Heun2,
    "rk4": _ClassicalRK4,
    "bosh3": _Bosh3,
    "dopri5": _Dopri5,
    "tsit5": _Tsit5,
}


class _Rescaled:
    """The field over one step of the shared clock, from 0 to `dt`. It keeps each stage's slope."""

    def __init__(self, stages: Sequence[Stage], pace: Tensor, f: States) -> None:
        self.stages, self.pace, self.slopes = iter(stages), pace, [f]

    def __call__(self, s: Tensor | float, y: States, perturb: Any = None) -> States:
        # The fixed-step solvers first ask for the slope that the last step ended with.
        if isinstance(s, Tensor) or s != 0:
            self.slopes.append(next(self.stages)(y))
        return self.slopes[-1] * self.pace

    def callback_step(self, *_: Tensor) -> None:
        """torchdiffeq requires these of a field."""

    callback_accept_step = callback_reject_step = callback_step


class _WorstRow:
    """The norm that holds every row to the tolerance. It remembers each row's own error."""

    def __init__(self, weights: Tensor | None) -> None:
        self.weights = weights

    def __call__(self, scaled_error: States) -> Tensor:
        self.errors = rms(scaled_error, self.weights).nan_to_num_(math.inf, math.inf)
        return self.errors.max()


class TorchdiffeqStepper(Stepper):
    def __init__(self, settings: Settings, t: Times, y: States, f: States) -> None:
        super().__init__(settings, t, y, f, settings.tableau.dense)
        self._norm, self._zero = _WorstRow(settings.weights), t.new_zeros(())
        nodes, self._time_of_stage = settings.tableau.distinct_nodes
        self._c = t.new_tensor(nodes)[:, None]
        options = {"norm": self._norm, "dtype": t.dtype, "step_t": [], "jump_t": []}
        self._solver = _SOLVERS[settings.method](
            None, y, rtol=settings.rtol, atol=0.0, **(options if self.adaptive else {})
        )

    def begin(self, h: Times) -> None:
        self.h = min(float(h.min()), self.longest_step)

    def next_steps(self) -> Times:
        return torch.full_like(self.t, self.h)

    def step(self, rhs: Field, limit: Times, atol: float | Tensor) -> Attempt:
        t, y = self.t, self.y
        remaining = limit - t
        longest = float(remaining.abs().max())
        if all_land := self._reaches(longest, self.h):
            dt, end = longest, limit
        else:
            dt = self.h
            end = torch.where(self._reaches(remaining.abs(), dt), limit, t + dt * remaining.sign())
        fields = rhs.at(torch.lerp(t, end, self._c))
        pace = ((end - t) / dt).to(y.dtype)[:, None]
        field = _Rescaled([fields[i] for i in self._time_of_stage], pace, self.f)

        if self.adaptive:
            self._solver.func, self._solver.atol = field, atol
            f = self.f * pace
            state = _RungeKuttaState(y, f, self._zero, self._zero, self._zero + dt, None)
            state = self._solver._adaptive_step(state)
            y1, taken = state.y1, state.interp_coeff is not None
            h = float(state.dt)
            if taken and all_land:
                h = math.inf if self.follow else max(h, self.h)
            self.h = min(h, self.longest_step)
            # torchdiffeq aborts the whole batch if it is handed a state that is not finite.
            error = self._norm.errors + nan_unless_finite(y1)
            stuck = error.isnan() | ((self.h < shortest_step(t)) & (error == error.max()))
            self.spent += self._share_of_step(self._norm.errors, dt)
        else:
            y1, taken = y + self._solver._step_func(field, 0.0, dt, dt, y)[0], True
            error = nan_unless_finite(y1 + field(dt, y1))
            stuck = error.isnan()
            self.spent += 1
        self.calls += len(field.slopes) - 1

        # A step that one row needs can be too short to move another's clock.
        accepted = ~error.isnan() & (end != t) & taken
        self._move(accepted, end, y1, field.slopes[-1])
        landed = accepted & (end == limit)
        slopes, span = torch.stack(field.slopes), pace * dt
        return Attempt(t, end, y, slopes, span, accepted, landed, stuck & ~landed, error)

    def _share_of_step(self, error: Tensor, dt: float) -> Tensor:
        """How much of a step of its own each row took, so that one stiff row exhausts only itself.

        Error grows as hᵖ, so a row could have gone (worst error / its error)^(1/p) times as far.
        """
        share = (error / error.max()).nan_to_num_(1.0) ** (1 / self.settings.order)
        return share.clamp_(min=min(1.0, dt / self.longest_step))
