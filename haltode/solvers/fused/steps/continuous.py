"""The program of the continuous adjoints, `gauss` and `quadrature`."""

from haltode.solvers.fused.program.builder import Array
from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.following import LinearEquation
from haltode.solvers.fused.steps.frame import FIELD, Frame, Recipe
from haltode.solvers.fused.steps.integral import Integral, rule_for
from haltode.solvers.fused.steps.radau import stepper_for
from haltode.solvers.fused.steps.stepper import Tolerance
from haltode.solvers.fused.steps.terms import Terms, write_stops


class _Adjoint(LinearEquation):
    """da/dt = −a ∂f/∂x, for the adjoint of x. Those of the quadrature variables are constants."""

    sign = -1

    def hold_constants(self) -> None:
        frame = self.frame
        frame.cotangent[frame.x_size : frame.size].assign(frame.state[frame.x_size :])

    def begin_attempt(self) -> Tolerance:
        self.hold_constants()
        return self.tolerance(
            self.largest_entry() if self.frame.header.adaptive else self.frame.step
        )

    def jacobian(self, out: Array) -> None:
        frame = self.frame
        self.linearise(0)
        frame.cotangent[: frame.size].assign(0.0)
        for j in range(self.size):
            frame.cotangent[j].assign(1.0)
            self.derivative.run(Section.COMMON, Section.STATE)
            out[j :: self.size].assign(frame.result[: self.size])
            frame.cotangent[j].assign(0.0)
        self.hold_constants()


def continuous_program(model: TracedModel, recipe: Recipe) -> EncodedProgram:
    frame, rule = Frame(model, recipe), rule_for(recipe)
    terms = Terms(frame, FIELD, in_time=False, points=int(rule.inside.sum()))
    adjoint = _Adjoint(frame, terms.pullback, frame.x_size)
    stepper = stepper_for(frame, adjoint)
    stepper.write_attempt()
    stepper.write_advance()
    with frame.routine("restart"):
        adjoint.hold_constants()
        adjoint.restart()
    if terms.pullback.terms:
        Integral(rule, adjoint, stepper, terms).write()
    return frame.encode([terms, *write_stops(frame)])
