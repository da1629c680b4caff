"""Forward mode's program: the tangent s, with ds/dt = ∂f/∂x s + ∂f/∂p dp."""

import math

from haltode.solvers.fused.program import functions
from haltode.solvers.fused.program.builder import Array
from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.following import LinearEquation
from haltode.solvers.fused.steps.frame import EVENTS, FIELD, Frame, Function, Recipe
from haltode.solvers.fused.steps.radau import stepper_for
from haltode.solvers.fused.steps.stepper import Tolerance


class _Tangent(LinearEquation):
    sign = 1

    def begin_attempt(self) -> Tolerance:
        """A tangent may start at zero, so its scale includes how far the step will take it."""
        frame = self.frame
        reach = frame.slope.reduce("largest") * frame.step.abs()
        rtol, atol = self.tolerance(self.largest_entry().at_least(reach))
        return Tolerance(rtol, frame.negligible.choose(math.inf, atol))

    def jacobian(self, out: Array) -> None:
        """The derivative is affine in the tangent, so a column is its change from that at zero."""
        frame, columns = self.frame, self.frame.x_size
        self.stage_state.assign(0.0)
        self.evaluate(0, False, at_zero := frame.new(self.size))
        for j in range(columns):
            self.stage_state[j].assign(1.0)
            self.derivative.run(Section.STATE)
            out[j::columns].assign(frame.result[: self.size] - at_zero)
            self.stage_state[j].assign(0.0)


def tangent_program(model: TracedModel, recipe: Recipe) -> EncodedProgram:
    frame = Frame(model, recipe)

    def pushforward(function: int) -> Function:
        return Function(frame, functions.pushforward(model, function, in_time=function != FIELD))

    def run_at_a_point(function: int) -> None:
        pushforward(function).run(Section.PRIMAL, Section.STATE)

    tangent = _Tangent(frame, pushforward(FIELD), frame.size)
    stepper = stepper_for(frame, tangent)
    stepper.write_attempt()
    stepper.write_advance()
    with frame.routine("restart"):
        tangent.restart()
    dense = frame.new(frame.terms * frame.size)
    with frame.routine("write_dense"):
        stepper.write_dense(dense)
    with frame.routine("interpolate"):
        frame.point[: frame.size].assign(dense.polynomial(frame.theta, frame.terms))
    if model.events:
        with frame.routine("event_derivative"):
            run_at_a_point(EVENTS)
    frame.add_changes(run_at_a_point)
    return frame.encode()
