"""Radau IIA: its stages by simplified Newton iteration from zero, and its estimates of the error.

The `batched` engine's own gives the reasons.
"""

from functools import partial, reduce
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from haltode.core import radau
from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.steps.frame import Frame
from haltode.solvers.fused.steps.jacobian import Jacobian
from haltode.solvers.fused.steps.stepper import Equation, ExplicitStepper, Stepper, Tolerance
from haltode.solvers.fused.steps.stochastic import StochasticStepper

_AMID_THE_NODES = 0.6  # A Jacobian from there is nearest to those of all three.


def _eigenbasis() -> tuple[float, complex, NDArray[np.float64], NDArray[np.float64]]:
    """A = T diag(γ, λ, λ̄) T⁻¹. These are γ, λ, and T⁻¹ and T for the real numbers (w, Re, Im)."""
    values, vectors = np.linalg.eig(radau.A)
    real, upper = np.abs(values.imag).argmin(), values.imag.argmax()
    rows = np.linalg.inv(vectors)
    to_basis = np.array([rows[real].real, rows[upper].real, rows[upper].imag])
    return values[real].real, values[upper], to_basis, np.linalg.inv(to_basis)


_GAMMA, _LAMBDA, _TO_BASIS, _FROM_BASIS = _eigenbasis()


class StiffEquation(Equation, Protocol):
    def jacobian(self) -> Jacobian: ...

    def place_for_jacobian(self, c: float) -> None:
        """Give the field t and x at this fraction of the step, or as near as x is known."""


def stepper_for(frame: Frame, equation: StiffEquation) -> Stepper:
    if frame.recipe.tableau is None:
        return RadauStepper(frame, equation)
    if frame.recipe.noisy:
        return StochasticStepper(frame, equation, frame.recipe.tableau)
    return ExplicitStepper(frame, equation, frame.recipe.tableau)


class RadauStepper(Stepper):
    order, adaptive = 4, True

    equation: StiffEquation

    def __init__(self, frame: Frame, equation: StiffEquation) -> None:
        # There are stages at the start, at the three nodes, at the inner checks and at the end.
        checks = radau.DAE_CHECKS if frame.recipe.algebraic else radau.CHECKS
        self._c = np.array([0, *radau.NODES, *checks[1:], 1])
        dense = np.pad(radau.DENSE, ((0, 0), (1, len(checks))))
        self._a = self._c[:, None] ** radau.POWERS @ dense
        super().__init__(frame, equation, len(self._c), (dense,))
        frame.header.adaptive = frame.header.implicit = True
        self._jacobian = jacobian = equation.jacobian()
        # The factors of M − γhJ and of M − λhJ.
        self._real, self._complex = jacobian.room_for_factors(1), jacobian.room_for_factors(2)
        self._previous_update, self._converged = frame.new(1), frame.new(1)

    def write_attempt(self) -> None:
        frame = self.frame
        with frame.routine("begin_newton"):
            tolerance = self.equation.begin_attempt()
            self._factor()
            with frame.routine("set_up"):
                share = tolerance.rtol.sqrt().at_most(0.03)
                if frame.recipe.algebraic:
                    is_differential = frame.is_differential[: self.equation.size]
                    share = is_differential.choose(share, radau.ENOUGH_IF_ALGEBRAIC)
                rtol = share.multiply_add(tolerance.rtol, radau.ROUNDINGS * frame.limits.eps)
            if frame.recipe.algebraic:
                tolerance = tolerance._replace(atol=self._algebraic_atol(tolerance.atol))
            newton = Tolerance(rtol, (tolerance.atol * share).at_least(frame.limits.tiny))
            self._iterate(newton, first=True)
        with frame.routine("iterate_newton"):
            self._iterate(newton, first=False)
        with frame.routine("attempt"):
            for i in range(4, len(self._c)):
                self.stage(i, self._c, self._a[i], same_time=False)
            unit = self.in_tolerances(1.0, self.allowed_error(tolerance))
            checks = 0, *range(4, self.closing)
            squares = [self._error_at(i).reduce("sum_of_squares", unit) for i in checks]
            nan = self.y1.nan_unless_finite()
            error = reduce(lambda a, b: a.maximum(b), squares).multiply_add(1 / frame.size, nan)
            # A mean square of 100 halves the step.
            self.control(error.at_least(self._converged.choose(0.0, 100.0)))

    def _error_at(self, stage: int) -> Array:
        """From the defect M u′ − f(u) of the cubic u."""
        of_slope = radau.GAMMA * radau.POWERS * self._c[stage] ** (radau.POWERS - 1) @ self.dense
        of_field = radau.GAMMA * np.eye(len(self._c))[stage]
        increment = partial(self.increment, part=slice(None), from_y=False)
        if self.frame.recipe.algebraic:
            defect = self.frame.differential(increment(of_slope)) - increment(of_field)
        else:
            defect = increment(of_slope - of_field)
        self.filter(defect)
        return defect

    def _algebraic_atol(self, atol: Array) -> Array:
        """`atol` for each entry of a DAE."""
        frame, width = self.frame, self.frame.step.abs()
        if self.equation.sign < 0:  # An adjoint's multiplier λ counts only through h λ ∂g/∂y.
            weights = self._jacobian.largest_slopes() * width
            atol = frame.is_differential[: len(weights)].choose(atol, atol / weights)
        rounding = self._rounding(width * radau.GAMMA).finite_or(0.0)
        return rounding.multiply_add(1 / radau.ENOUGH_IF_ALGEBRAIC, atol)

    def _rounding(self, scale: Array | float) -> Array:
        """How far the rounding of their equations' terms moves the algebraic entries. It is NaN
        if no digit is left.

        Args:
            scale: That of J in the real factors.
        """
        self.filter(moved := self._jacobian.size_of_terms(self.y) * scale)
        rounding = self.frame.algebraic(moved.abs() * (radau.ROUNDINGS * self.frame.limits.eps))
        return (rounding <= self.y.reduce("largest") * 0.1).choose(rounding, np.nan)

    def filter(self, x: Array) -> None:
        """Apply (M − γhJ)⁻¹, which leaves slow components alone and damps stiff ones."""
        self._jacobian.solve(self._real, x)

    def _factor(self) -> None:
        frame, jacobian, scales = self.frame, self._jacobian, self.frame.new(3)
        self.equation.place_for_jacobian(_AMID_THE_NODES)
        jacobian.compute()
        for scale, value in zip(scales.split(3), (_GAMMA, _LAMBDA.real, _LAMBDA.imag), strict=True):
            scale.assign(frame.step * (self.equation.sign * value))
        jacobian.factor(self._real, scales[0])
        jacobian.factor(self._complex, scales[1:])

    def _factor_constraints(self) -> None:
        self.equation.place_for_jacobian(0)
        self._jacobian.compute(self.frame.recipe.algebraic)
        self._jacobian.factor(self._real, self.frame.constant(1.0))

    def _update_of_constraints(self, y: Array) -> Array:
        """Newton's, for the algebraic entries of y at the step's start."""
        frame, residual = self.frame, self.frame.new(len(y))
        self.equation.stage_state.assign(y[: frame.x_size])
        self.equation.evaluate(0, False, residual)
        self.filter(update := frame.algebraic(residual))
        return frame.algebraic(update)

    def make_consistent(self) -> None:
        frame = self.frame
        if frame.recipe.algebraic:
            self._factor_constraints()
            known = frame.differential(self.y)
            self.y.assign(frame.mask.choose(known + self._update_of_constraints(known), self.y))

    def write_consistency(self) -> None:
        """An update is halved until the next is smaller, which is Deuflhard's monotonicity test."""
        frame, y = self.frame, self.y
        update, unit = frame.new(len(y)), frame.new(len(y))
        with frame.routine("linearise_constraints"):
            self._factor_constraints()
            update.assign(self._update_of_constraints(y))
            self.y1.assign(y + update)
            rtol = frame.rtol.at_least(radau.ROUNDINGS * frame.limits.eps)
            rounding = self._rounding(1.0)
            allowed = self.allowed_error(Tolerance(rtol, rounding.finite_or(0.0) + frame.atol))
            unit.assign(self.in_tolerances(1.0, allowed))
            without_digits = rounding.nan_unless_finite().finite_or(2.0)  # That never converges.
            frame.error.assign(update.reduce("sum_of_squares", unit, without_digits))
        with frame.routine("try_update"):
            self.y1.assign(y + update)
            following = self._update_of_constraints(self.y1).reduce("sum_of_squares", unit)
            is_better = frame.mask * (following < frame.error.at_least(1.0))
            y.assign(is_better.choose(self.y1, y))
            update.assign(update * 0.5)
            frame.iterating.assign(frame.mask - is_better)

    def _iterate(self, tolerance: Tolerance, first: bool) -> None:
        """Correct the stages M k = f(y + hAk). In the eigenbasis of A, the three part into one real
        system and one complex one."""
        frame, equation, size = self.frame, self.equation, self.equation.size
        x, stages = slice(frame.x_size), self.inner_stages[: 3 * size]
        residuals, solved, changes = (frame.new(3 * size) for _ in range(3))
        for node, residual in enumerate(residuals.split(3), 1):
            state = self.y[x] if first else self.increment(self._a[node], x, from_y=True)
            equation.stage_state.assign(state)
            equation.evaluate(self._c[node], False, residual)
        if not first:
            for residual, stage in zip(residuals.split(3), stages.split(3), strict=True):
                residual.assign(residual - frame.differential(stage))
        for out, weights in zip(solved.split(3), _TO_BASIS, strict=True):
            out.assign(combine(weights, residuals.split(3)))
        self.filter(solved[:size])
        self._jacobian.solve(self._complex, solved[size:])
        for out, weights in zip((stages if first else changes).split(3), _FROM_BASIS, strict=True):
            out.assign(combine(weights, solved.split(3)))
        if not first:
            stages.assign(frame.iterating.add_where(changes, stages))

        # The mean square of how far that has moved the states at the nodes, in Newton's tolerances.
        self.y1.assign(self.increment(self._a[3], slice(None), from_y=True))
        unit = self.in_tolerances(frame.step.abs(), self.allowed_error(tolerance))
        total = frame.constant(0.0)
        for weights in radau.A @ _FROM_BASIS:
            total = combine(weights, solved.split(3)).reduce("sum_of_squares", unit, total)
        update = total * (1 / (3 * frame.size))
        small = update <= 1.0
        if first:
            self._converged.assign(small)
            frame.iterating.assign((update < np.inf) - self._converged)
        else:
            self._converged.assign(frame.iterating.choose(small, self._converged))
            # These are squares, so an update that has doubled is four times the previous one.
            promising = update < self._previous_update * 4.0
            frame.iterating.assign(small.choose(0.0, frame.iterating * promising))
        self._previous_update.assign(update)
