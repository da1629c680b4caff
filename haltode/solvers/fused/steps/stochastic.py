"""A step of an SDE: an explicit method's, for a field that has the step's noise in it.

`core/noise.py` says what that noise is, and `program/functions.py` has the field.
"""

from haltode.core.tableaus import Tableau
from haltode.solvers.fused.program.builder import Array
from haltode.solvers.fused.steps.frame import Frame
from haltode.solvers.fused.steps.stepper import Equation, ExplicitStepper


def scale_noise(frame: Frame) -> None:
    """ΔW / h is a normal number times √|h| / h."""
    frame.noise[-1].assign(frame.step.abs().sqrt() / frame.step)


class StochasticStepper(ExplicitStepper):
    """Each step has its own field, so none has a closing stage to hand on."""

    def __init__(self, frame: Frame, equation: Equation, tableau: Tableau) -> None:
        super().__init__(frame, equation, tableau)
        frame.header.noises = frame.model.noises
        frame.alias("noise", frame.noise)

    def write_advance(self) -> None:
        with self.frame.routine("advance"):
            self.y.assign(self.frame.mask.choose(self.y1, self.y))

    def attempt(self) -> Array:
        frame, tableau = self.frame, self.tableau
        scale_noise(frame)
        frame.start_of_step()[: frame.x_size].assign(self.y[: frame.x_size])
        for i in range(self.closing):
            self.stage(i, tableau.nodes, tableau.matrix[i], same_time=False)
        self.y1.assign(self.increment(tableau.b, slice(None), from_y=True))
        return self.y1.nan_unless_finite()
