"""Forward mode's program: the tangent s, with ds/dt = ∂f/∂x s + ∂f/∂p dp."""

import math

from haltode.solvers.fused.program import functions
from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.following import LinearEquation
from haltode.solvers.fused.steps.frame import EVENTS, FIELD, Frame, Function, Recipe, pullback
from haltode.solvers.fused.steps.jacobian import Jacobian
from haltode.solvers.fused.steps.radau import stepper_for
from haltode.solvers.fused.steps.stepper import Tolerance


class _Tangent(LinearEquation):
    sign = 1

    def begin_attempt(self) -> Tolerance:
        """A tangent may start at zero, so its scale includes how far the step will take it."""
        frame = self.frame
        reach = frame.differential(frame.slope).reduce("largest") * frame.step.abs()
        rtol, atol = self.tolerance(self.largest_entry().at_least(reach))
        return Tolerance(rtol, frame.negligible.choose(math.inf, atol))

    def jacobian(self) -> Jacobian:
        derivative = pullback(self.frame, FIELD, in_time=False)
        return Jacobian(self.frame, derivative, self.size, transposed=False)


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
        stepper.make_consistent()
        tangent.restart()
    dense = frame.new(frame.terms * frame.size)
    with frame.routine("write_dense"):
        stepper.take_dense_stages()
        stepper.write_dense(dense)
    with frame.routine("interpolate"):
        frame.point[: frame.size].assign(dense.polynomial(frame.theta, frame.terms))
    if model.events:
        with frame.routine("event_derivative"):
            run_at_a_point(EVENTS)
    frame.add_changes(run_at_a_point)
    return frame.encode()
