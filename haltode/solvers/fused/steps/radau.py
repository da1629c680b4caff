"""Radau IIA: its stages by simplified Newton iteration from zero, and its estimates of the error.

The `batched` engine's own gives the reasons.
"""

import numpy as np
from numpy.typing import NDArray

from haltode.core import radau
from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.program.instructions import Instruction
from haltode.solvers.fused.steps.frame import Frame
from haltode.solvers.fused.steps.stepper import Equation, ExplicitStepper, Stepper, Tolerance

# There are stages at the start, at the three nodes, at the inner check and at the end.
_C = np.array([0, *radau.NODES, radau.CHECKS[1], 1])
_DENSE, _POWERS = np.pad(radau.DENSE, ((0, 0), (1, 2))), np.arange(1, 4)
_A = _C[:, None] ** _POWERS @ _DENSE
# By how much the cubic's slope misses the field, at the start and at the inner check.
_DEFECTS = radau.GAMMA * (_POWERS * _C[:, None] ** (_POWERS - 1) @ _DENSE - np.eye(len(_C)))[[0, 4]]


def _eigenbasis() -> tuple[float, complex, NDArray[np.float64], NDArray[np.float64]]:
    """A = T diag(γ, λ, λ̄) T⁻¹. These are γ, λ, and T⁻¹ and T for the real numbers (w, Re, Im)."""
    values, vectors = np.linalg.eig(radau.A)
    real, upper = np.abs(values.imag).argmin(), values.imag.argmax()
    rows = np.linalg.inv(vectors)
    to_basis = np.array([rows[real].real, rows[upper].real, rows[upper].imag])
    return values[real].real, values[upper], to_basis, np.linalg.inv(to_basis)


_GAMMA, _LAMBDA, _TO_BASIS, _FROM_BASIS = _eigenbasis()


def stepper_for(frame: Frame, equation: Equation) -> Stepper:
    if frame.recipe.tableau is None:
        return RadauStepper(frame, equation)
    return ExplicitStepper(frame, equation, frame.recipe.tableau)


class RadauStepper(Stepper):
    order, adaptive, dense = 4, True, _DENSE

    def __init__(self, frame: Frame, equation: Equation) -> None:
        super().__init__(frame, equation, len(_C))
        frame.header.adaptive = frame.header.implicit = True
        self._shape = rows, columns = equation.size, frame.x_size
        # Those of I − γhJ and of I − λhJ, as `csrc/lu.h` lays them out.
        self._factors = [frame.new(parts * rows * columns + columns) for parts in (1, 2)]
        self._previous_update, self._converged = frame.new(1), frame.new(1)

    def write_attempt(self) -> None:
        frame = self.frame
        with frame.routine("begin_newton"):
            tolerance = self.equation.begin_attempt()
            with frame.routine("set_up"):
                share = tolerance.rtol.sqrt().at_most(0.03)
                rtol = share.multiply_add(tolerance.rtol, 10 * frame.limits.eps)
            newton = Tolerance(rtol, (tolerance.atol * share).at_least(frame.limits.tiny))
            self._factor()
            self._iterate(newton, first=True)
        with frame.routine("iterate_newton"):
            self._iterate(newton, first=False)
        with frame.routine("attempt"):
            for i in (4, 5):
                self.stage(i, _C, _A[i], same_time=False)
            unit, squares = self.in_tolerances(1.0, self.allowed_error(tolerance)), []
            for weights in _DEFECTS:
                defect = self.increment(weights, slice(None), from_y=False)
                self.filter(defect)
                squares.append(defect.reduce("sum_of_squares", unit))
            nan = self.y1.nan_unless_finite()
            error = squares[0].maximum(squares[1]).multiply_add(1 / frame.size, nan)
            # A mean square of 100 halves the step.
            self.control(error.at_least(self._converged.choose(0.0, 100.0)))

    def filter(self, x: Array) -> None:
        """Apply (I − γhJ)⁻¹, which leaves slow components alone and damps stiff ones."""
        self.frame.add(Instruction("solve", x.run, (x.run, self._factors[0].run), self._shape))

    def _factor(self) -> None:
        frame, (rows, columns) = self.frame, self._shape
        count = rows * columns
        jacobian, (real, both) = frame.new(count), self._factors
        self.equation.jacobian(jacobian)
        # Newton's method needs only a rough Jacobian, but a finite one.
        jacobian.assign(jacobian.finite_or(0.0))
        parts = real[:count], both[:count], both[count : 2 * count]
        for part, value in zip(parts, (_GAMMA, _LAMBDA.real, _LAMBDA.imag), strict=True):
            part.assign(jacobian * (frame.step * (-self.equation.sign * value)))
        for operation, matrix in (("factor", real), ("factor_complex", both)):
            diagonal = matrix[: columns * columns : columns + 1]
            diagonal.assign(diagonal + 1.0)
            frame.add(Instruction(operation, matrix.run, (matrix.run,), self._shape))

    def _iterate(self, tolerance: Tolerance, first: bool) -> None:
        """Correct the stages k = f(y + hAk). In the eigenbasis of A, the three part into one real
        system and one complex one."""
        frame, equation, size = self.frame, self.equation, self.equation.size
        x, stages = slice(frame.x_size), self.inner_stages[: 3 * size]
        residuals, solved, changes = (frame.new(3 * size) for _ in range(3))
        for node, residual in enumerate(residuals.split(3), 1):
            state = self.y[x] if first else self.increment(_A[node], x, from_y=True)
            equation.stage_state.assign(state)
            equation.evaluate(_C[node], False, residual)
        if not first:
            residuals.assign(residuals - stages)
        for out, weights in zip(solved.split(3), _TO_BASIS, strict=True):
            out.assign(combine(weights, residuals.split(3)))
        self.filter(solved[:size])
        pair, factors = solved[size:].run, self._factors[1].run
        frame.add(Instruction("solve_complex", pair, (pair, factors), self._shape))
        for out, weights in zip((stages if first else changes).split(3), _FROM_BASIS, strict=True):
            out.assign(combine(weights, solved.split(3)))
        if not first:
            stages.assign(frame.iterating.add_where(changes, stages))

        # The mean square of how far that has moved the states at the nodes, in Newton's tolerances.
        self.y1.assign(self.increment(_A[3], slice(None), from_y=True))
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
