"""The program of the discrete adjoint, `backprop`: the pullback of one explicit step.

A step has the stages kᵢ = f(t + cᵢh, Yᵢ) at Yᵢ = y + h Σⱼ aᵢⱼ kⱼ, of which the last is at y₁. Its
outputs are y₁, and the dense output's coefficients y and h (D k)ⱼ. So, with bars for gradients,

    k̄ᵢ = h (bᵢ ȳ₁ + Σⱼ Dⱼᵢ c̄ⱼ + Σₘ aₘᵢ Ȳₘ),    Ȳᵢ = k̄ᵢ ∂f/∂y,    ȳ = ȳ₁ + c̄₀ + Σᵢ Ȳᵢ.
"""

from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import FIELD, Frame, Recipe, value
from haltode.solvers.fused.steps.terms import Terms, write_stops


def discrete_program(model: TracedModel, recipe: Recipe) -> EncodedProgram:
    frame = Frame(model, recipe)
    step = _Step(frame)
    with frame.routine("attempt"):
        step.take_again()
        step.pull_back()
    return frame.encode([step.terms, *write_stops(frame)])


class _Step:
    def __init__(self, frame: Frame) -> None:
        assert frame.recipe.tableau is not None
        self.frame, self.tableau = frame, frame.recipe.tableau
        self.terms = Terms(frame, FIELD, in_time=frame.reads_time, points=self.tableau.stages)
        self.y = frame.slot("recorded", frame.x_size, is_record=True)
        self.x = slice(frame.x_size)
        self.k = [frame.new(frame.size) for _ in range(self.tableau.stages)]
        frame.header.recorded, frame.header.evaluations = frame.x_size, self.tableau.stages

    def _place(self, i: int) -> None:
        frame, point = self.frame, self.frame.point[self.x]
        point.assign(
            combine(self.tableau.matrix[i], [k[self.x] for k in self.k], frame.step, self.y)
        )
        frame.set_time(self.tableau.nodes[i])
        if i == 0 and frame.model.events:  # The first step after a reset starts off the surface.
            point.assign(point + frame.surface_offset[self.x])
            if frame.reads_time:
                frame.confine_time(frame.first_time + frame.surface_offset[-1])
        if i == self.tableau.stages - 1:
            # Only the dense output reads this stage. If the loss does not depend on that, the field
            # is given the step's start, since it may have no derivative at the end.
            point.assign(frame.mask.choose(point, self.y))
            if frame.reads_time:
                frame.confine_time(frame.mask.choose(frame.last_time, frame.first_time))

    def take_again(self) -> None:
        field = value(self.frame, FIELD)
        for i, stage in enumerate(self.k):
            self._place(i)
            field.run(Section.PRIMAL, out=stage)

    def pull_back(self) -> None:
        frame, tableau, x = self.frame, self.tableau, self.x
        of_dense = frame.moments[: frame.terms * frame.size].split(frame.terms)
        of_states: dict[int, Array] = {}
        of_length = frame.constant(0.0)
        for i in reversed(range(tableau.stages)):
            weights = [tableau.matrix[-1, i], *tableau.dense[:, i]]
            of_slope = combine(weights, [frame.state, *of_dense[1:]])
            if of_states:
                later = [tableau.matrix[m, i] for m in of_states]
                of_slope[x].assign(combine(later, [*of_states.values()], base=of_slope[x]))
            of_length = of_slope.reduce("dot", self.k[i], of_length)
            frame.cotangent[: frame.size].assign(of_slope * frame.step)
            self._place(i)
            result = frame.new(self.terms.pullback.schedule.results)
            self.terms.pullback.run(*list(Section)[1:], out=result)
            self.terms.set_aside(tableau.stages - 1 - i)
            of_states[i] = result[x]
            if frame.reads_time:
                frame.shift_gradient.assign(frame.shift_gradient + result[-1])
                of_length = result[-1].multiply_add(tableau.nodes[i], of_length)
        frame.step_gradient.assign(of_length)
        frame.state.assign(frame.state + of_dense[0])
        frame.state[x].assign(
            combine([1] * tableau.stages, [*of_states.values()], base=frame.state[x])
        )
        nan = frame.state.nan_unless_finite()
        singles = self.terms.singles
        frame.error.assign(singles.nan_unless_finite(nan) if len(singles) else nan)
        frame.slot("shift_gradient", 1)
