"""The program that runs a model's functions at given points. See `csrc/cpu/points.h`."""

from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import Frame, Recipe, value
from haltode.solvers.fused.steps.terms import Terms


def points_program(model: TracedModel, recipe: Recipe) -> EncodedProgram:
    frame = Frame(model, recipe)
    functions = range(len(model.functions) + bool(model.diffusion))
    terms = [Terms(frame, i, in_time=model.is_checked_in_time(i)) for i in functions]

    def write(routine: int) -> None:
        function, is_pullback = divmod(routine, 2)
        if not is_pullback:
            value(frame, function).run(Section.PRIMAL)
            return
        frame.result.assign(0.0)
        terms[function].run_at_a_point()

    frame.header.change_routines = frame.add_routines(range(2 * len(terms)), write)
    return frame.encode(terms)
