"""The equation that the continuous adjoints solve."""

from haltode.solvers.fused.program.builder import Array, Lifetime, combine
from haltode.solvers.fused.steps.following import LinearEquation
from haltode.solvers.fused.steps.frame import Frame
from haltode.solvers.fused.steps.jacobian import Jacobian
from haltode.solvers.fused.steps.stepper import Tolerance
from haltode.solvers.fused.steps.terms import Terms


class Adjoint(LinearEquation):
    """da/dt = −a ∂f/∂x, for the adjoint of x. Those of the quadrature variables only jump."""

    sign = -1

    def __init__(self, frame: Frame, terms: Terms) -> None:
        super().__init__(frame, terms.pullback, frame.x_size)
        self.terms = terms
        # A term of −da/dt within a step that spreads its jumps, and otherwise zero.
        self.forcing = frame.new(frame.size * frame.recipe.spreads, Lifetime.INTERNAL)

    def place_quadratures(self, c: float) -> None:
        """Give the pullback the quadrature variables' adjoints, at this fraction of the step."""
        frame = self.frame
        q = slice(frame.x_size, frame.size)
        moves = c > 0 and len(self.forcing[q])
        frame.cotangent[q].assign(
            combine([-c], [self.forcing[q]], frame.step, frame.state[q])
            if moves
            else frame.state[q]
        )

    def change_of_quadratures(self) -> Array:
        """Of their adjoints, over a step that spreads its jumps."""
        return combine([-1], [self.forcing[self.size :]], self.frame.step)

    def begin_attempt(self) -> Tolerance:
        self.place_quadratures(0)
        return self.tolerance(
            self.largest_entry() if self.frame.header.adaptive else self.frame.step
        )

    def evaluate(self, c: float, same_time: bool, out: Array) -> None:
        if self.frame.recipe.implicit:  # The Jacobian's seeds have been in their place.
            self.place_quadratures(0)
        super().evaluate(c, same_time, out)

    def jacobian(self) -> Jacobian:
        return Jacobian(self.frame, self.derivative, self.size, transposed=True)
