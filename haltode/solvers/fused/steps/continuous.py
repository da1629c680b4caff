"""The program of the continuous adjoints, `gauss` and `quadrature`."""

from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.steps.adjoint import Adjoint
from haltode.solvers.fused.steps.frame import FIELD, Frame, Recipe
from haltode.solvers.fused.steps.integral import Integral, rule_for
from haltode.solvers.fused.steps.radau import stepper_for
from haltode.solvers.fused.steps.spreading import Spreading
from haltode.solvers.fused.steps.stepper import ExplicitStepper
from haltode.solvers.fused.steps.terms import Terms, write_stops


def continuous_program(model: TracedModel, recipe: Recipe) -> EncodedProgram:
    frame, rule = Frame(model, recipe), rule_for(recipe)
    terms = Terms(frame, FIELD, in_time=False, points=int(rule.inside.sum()))
    adjoint = Adjoint(frame, terms)
    stepper = stepper_for(frame, adjoint)
    with frame.routine("restart"):
        stepper.make_consistent()
        adjoint.place_quadratures(0)
        adjoint.restart()
    stepper.write_attempt()
    stepper.write_advance()
    if terms.pullback.terms:
        Integral(rule, adjoint, stepper, terms).write()
    all_terms = [terms, *write_stops(frame)]
    if recipe.spreads:
        assert isinstance(stepper, ExplicitStepper)
        spreading = Spreading(adjoint, stepper)
        spreading.write()
        all_terms.append(spreading.terms)
    return frame.encode(all_terms)
