"""The arithmetic of stepping, described once as programs, which every platform then runs.

Each pass has a program: routines that work on one frame, with the user's functions inside them and
the method's coefficients as constants. `csrc` has the control flow that runs those routines.
"""

from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.steps.continuous import continuous_program
from haltode.solvers.fused.steps.discrete import discrete_program
from haltode.solvers.fused.steps.forward import forward_program
from haltode.solvers.fused.steps.frame import Recipe
from haltode.solvers.fused.steps.points import points_program
from haltode.solvers.fused.steps.tangent import tangent_program


def program_for(model: TracedModel, recipe: Recipe, kind: str) -> EncodedProgram:
    """That of the "forward", the "backward" or the "tangent" pass, or of the check at "points"."""
    backward = discrete_program if recipe.discrete else continuous_program
    builders = {"forward": forward_program, "backward": backward}
    builders |= {"tangent": tangent_program, "points": points_program}
    with model.lock:
        return builders[kind](model, recipe)
