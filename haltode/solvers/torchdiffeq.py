"""The `torchdiffeq` engine: its Runge–Kutta steps and step control, on the whole batch at once.

torchdiffeq has one clock for a batch, so each step of it is rescaled to every row's own time: a
row that runs backwards has a negative pace, and one that is nearly at its limit a slow one. Driving
the solver one step at a time lets a row that has stopped or failed leave the batch.

This is the only file that uses torchdiffeq's private names, which is why its version is pinned.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.bosh3 import Bosh3Solver
from torchdiffeq._impl.dopri5 import Dopri5Solver
from torchdiffeq._impl.fixed_grid import Euler, Heun2, Midpoint
from torchdiffeq._impl.rk_common import (
    RKAdaptiveStepsizeODESolver,
    _ButcherTableau,
    _RungeKuttaState,
    rk4_step_func,
)
from torchdiffeq._impl.solvers import FixedGridODESolver

from haltode.core.system import Rhs, Stage, States, Times, VectorField
from haltode.core.tableaus import DOP853, TSIT5, Tableau
from haltode.options import Settings
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.batched.integrate import StepperFactory
from haltode.solvers.batched.runge_kutta import ExplicitRungeKutta
from haltode.solvers.batched.stepper import (
    Attempt,
    Stepper,
    nan_unless_finite,
    shortest_step,
    step_error,
    weighted_sum,
)


class TorchdiffeqEngine(BatchedEngine):
    name = "torchdiffeq"

    def stepper_factory(self, segment_number: int) -> StepperFactory:
        return TorchdiffeqStepper


class _WithoutInterpolant(RKAdaptiveStepsizeODESolver):  # type: ignore[misc]
    """Every engine builds the same dense output from a step's stages, so skip torchdiffeq's."""

    mid = torch.empty(0)

    def _interp_fit(self, *_: Tensor) -> tuple[()]:
        return ()


class _Bosh3(_WithoutInterpolant, Bosh3Solver):  # type: ignore[misc]
    pass


class _Dopri5(_WithoutInterpolant, Dopri5Solver):  # type: ignore[misc]
    pass


def _butcher_tableau(tableau: Tableau) -> Any:
    """For a method that torchdiffeq lacks. Its steps take the dense output's stages too."""
    return _ButcherTableau(
        alpha=torch.tensor(tableau.nodes[1:]),
        beta=[torch.tensor(tableau.matrix[i, :i]) for i in range(1, tableau.dense_stages)],
        c_sol=torch.tensor(tableau.matrix[tableau.stages - 1]),
        c_error=torch.tensor(tableau.error_weights[0]),
    )


class _Tsit5(_WithoutInterpolant):
    order, tableau = TSIT5.order, _butcher_tableau(TSIT5)


class _Dop853(_WithoutInterpolant):
    order, tableau = DOP853.order, _butcher_tableau(DOP853)


class _ClassicalRK4(FixedGridODESolver):  # type: ignore[misc]
    """torchdiffeq has this rule, although its method "rk4" is the 3/8 rule."""

    def _step_func(self, func: Any, t0: float, dt: float, t1: float, y0: States) -> Any:
        return rk4_step_func(func, t0, dt, t1, y0), None


_SOLVERS = {
    "euler": Euler,
    "heun": Heun2,
    "midpoint": Midpoint,
    "rk4": _ClassicalRK4,
    "bosh3": _Bosh3,
    "dopri5": _Dopri5,
    "tsit5": _Tsit5,
    "dop853": _Dop853,
}


class _Rescaled:
    """The field over one step of the shared clock, from 0 to `dt`. It keeps the stages' y and k."""

    def __init__(self, stages: Sequence[Stage], pace: Tensor, y: States, f: States) -> None:
        self.stages, self.pace, self.y, self.k = iter(stages), pace, [y], [f]

    def __call__(self, s: Tensor | float, y: States, perturb: Any = None) -> States:
        # The fixed-step solvers first ask for the k that the last step ended with.
        if isinstance(s, Tensor) or s != 0:
            self.k.append(next(self.stages)(y))
            self.y.append(y)
        return self.k[-1] * self.pace

    def callback_step(self, *_: Tensor) -> None:
        """torchdiffeq requires these of a field."""

    callback_accept_step = callback_reject_step = callback_step


class TorchdiffeqStepper(Stepper):
    """Its `method` only supplies the dense output, and the steps that `backprop` takes again."""

    def __init__(self, settings: Settings, t: Times, y: States, x_size: int | None) -> None:
        super().__init__(ExplicitRungeKutta(settings, t, y))
        self.takes_blocks = False
        self._zero = t.new_zeros(())
        if settings.adaptive:
            self._error_weights = y.new_tensor(settings.tableau.error_weights)
        nodes, self._node_of_stage = settings.tableau.distinct_nodes
        self._c = t.new_tensor(nodes)[:, None]
        options: dict[str, Any] = {"norm": None, "dtype": t.dtype, "step_t": [], "jump_t": []}
        self._solver = _SOLVERS[settings.method](
            None, y, rtol=settings.rtol, atol=0.0, **(options if settings.adaptive else {})
        )

    def initial_step(self, rhs: Rhs, t: Times, y: States, f: States, limit: Times) -> Times:
        # The rows share a step, and the least of their guesses would be needlessly short.
        return super().initial_step(rhs, t, y, f, limit).median().expand_as(t)

    def start(self, t: Times, y: States, f: States, h: Times) -> None:
        super().start(t, y, f, h)
        self._share_step(float(self.h.min()))

    def _share_step(self, h: float) -> None:
        self._h = min(h, self.settings.longest_step)
        self.h = torch.full_like(self.t, self._h)

    def step(self, field: VectorField, limit: Times, atol: float | Tensor) -> Attempt:
        t, y, reaches = self.t, self.y, self.controller.reaches
        remaining = limit - t
        longest = float(remaining.abs().max())
        if all_land := reaches(longest, self._h):
            dt, end = longest, limit
        else:
            dt = self._h
            end = torch.where(reaches(remaining.abs(), dt), limit, t + dt * remaining.sign())
        fields = field.at(torch.lerp(t, end, self._c))
        pace = ((end - t) / dt).to(y.dtype)[:, None]
        rescaled = _Rescaled([fields[i] for i in self._node_of_stage], pace, y, self.f)

        if self.settings.adaptive:
            self._solver.func = rescaled
            self._solver.norm = partial(self._worst_error, rescaled, pace * dt, atol)
            f = self.f * pace
            state = _RungeKuttaState(y, f, self._zero, self._zero, self._zero + dt, None)
            state = self._solver._adaptive_step(state)
            self._solver.norm = None  # It would keep this stepper in a cycle of references.
            y1, taken = state.y1, state.interp_coeff is not None
            h = float(state.dt)
            if taken and all_land:
                h = math.inf if self.controller.follow else max(h, self._h)
            self._share_step(h)
            # torchdiffeq aborts the whole batch if it is handed a state that is not finite.
            error = self._errors + nan_unless_finite(y1)
            stuck = error.isnan() | ((self._h < shortest_step(t, y.dtype)) & (error == error.max()))
            self.spent += self._share_of_step(self._errors, dt)
        else:
            y1, taken = y + self._solver._step_func(rescaled, 0.0, dt, dt, y)[0], True
            error = nan_unless_finite(y1 + rescaled(dt, y1))
            stuck = error.isnan()
            self.spent += 1
        self.evaluations += len(rescaled.k) - 1

        # A step that one row needs can be too short to move another's clock.
        accepted = ~error.isnan() & (end != t) & taken
        self.move(accepted, end, y1, rescaled.k[self.method.closing_stage])
        landed = accepted & (end == limit)
        k, span = torch.stack(rescaled.k), pace * dt
        return Attempt(t, end, y, k, span, accepted, landed, stuck & ~landed, error)

    def _worst_error(self, stages: _Rescaled, h: Tensor, atol: float | Tensor, _: States) -> Tensor:
        """In the place of torchdiffeq's norm, the error of the other engines in the worst row."""
        sums = weighted_sum(self._error_weights, torch.stack(stages.k)).mul_(h)
        tolerance = self.controller.tolerance(self.y, stages.y[self.method.closing_stage], atol)
        errors = step_error(self.settings.tableau, sums / tolerance, self.settings.norm_weights)
        self._errors = errors.nan_to_num_(math.inf, math.inf)
        return self._errors.max()

    def _share_of_step(self, error: Tensor, dt: float) -> Tensor:
        """How much of a step of its own each row took, so that one stiff row exhausts only itself.

        Error grows as hᵖ, so a row could have gone (worst error / its error)^(1/p) times as far.
        """
        share = (error / error.max()).nan_to_num_(1.0) ** (1 / self.settings.order)
        return share.clamp_(min=min(1.0, dt / self.settings.longest_step))
