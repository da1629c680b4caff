"""The program of the discrete adjoint, `backprop`: the pullback of one explicit step.

A step has the stages kᵢ = f(t + cᵢh, Yᵢ) at Yᵢ = y + h Σⱼ aᵢⱼ kⱼ. Its outputs are y₁, and the dense
output's coefficients y and h (D k)ⱼ. So, with bars for gradients,

    k̄ᵢ = h (bᵢ ȳ₁ + Σⱼ Dⱼᵢ c̄ⱼ + Σₘ aₘᵢ Ȳₘ),    Ȳᵢ = k̄ᵢ ∂f/∂y,    ȳ = ȳ₁ + c̄₀ + Σᵢ Ȳᵢ.
"""

from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.program.encoding import EncodedProgram
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import Frame, Recipe, value
from haltode.solvers.fused.steps.stochastic import scale_noise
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
        tableau, self.ends_only = frame.recipe.tableau, frame.recipe.ends_only
        assert tableau is not None
        self.frame, self.tableau, self.noisy = frame, tableau, frame.recipe.noisy
        self.closing = tableau.stages - 1
        count = self.closing if self.ends_only or self.noisy else tableau.dense_stages
        self.in_time = (frame.reads_time or self.noisy) and not self.ends_only
        self.terms = Terms(frame, frame.field, self.in_time, points=count)
        self.x = slice(frame.x_size)
        self.y = frame.start_of_step()[self.x]
        self.k = [frame.new(frame.size) for _ in range(count)]
        self.points: list[Array] = []
        frame.header.evaluations, frame.header.ends_only = count, self.ends_only

    def _point(self, i: int) -> Array:
        frame = self.frame
        if i == 0:
            return self.y + frame.surface_offset[self.x] if self._is_offset(i) else self.y
        point = combine(self.tableau.matrix[i], [k[self.x] for k in self.k], frame.step, self.y)
        # Only the dense output reads the later stages. If the loss does not depend on that, the
        # field is given the step's start, since it may have no derivative at the end.
        return frame.mask.choose(point, self.y) if i >= self.closing else point

    def _is_offset(self, i: int) -> bool:
        """The first step after a reset starts off the surface."""
        return i == 0 and bool(self.frame.model.events) and not self.noisy

    def _set_time(self, i: int) -> None:
        frame = self.frame
        frame.set_time(self.tableau.nodes[i])
        if frame.reads_time and self._is_offset(i):
            frame.confine_time(frame.first_time + frame.surface_offset[-1])
        if frame.reads_time and i >= self.closing:
            frame.confine_time(frame.mask.choose(frame.point_time, frame.first_time))

    def take_again(self) -> None:
        frame = self.frame
        if self.noisy:
            scale_noise(frame)
        # The last stage's value serves only the gradient in the step's length.
        stages = self.k[:-1] if self.ends_only else self.k
        field = value(frame, frame.field) if stages else None
        for i in range(len(self.k)):
            self.points.append(self._point(i))
            if field is not None and i < len(stages):
                self._set_time(i)
                field.run(Section.PRIMAL, at=self.points[i], out=stages[i])

    def _outputs(self) -> tuple[list[list[float]], list[Array]]:
        """Sums of the stages that the loss reads: the weights of each, and its gradient."""
        frame = self.frame
        weights = [self.tableau.matrix[self.closing].tolist()]
        if self.ends_only:
            return weights, [frame.state]
        gradients = frame.moments[: frame.terms * frame.size].split(frame.terms)[1:]
        *others, last = frame.recipe.dense_factors
        for factor in others:
            gradients = [combine(column, gradients) for column in factor.T]
        return weights + last.tolist(), [frame.state, *gradients]

    def pull_back(self) -> None:
        frame, tableau, x, q = self.frame, self.tableau, self.x, slice(self.x.stop, self.frame.size)
        rows, of_outputs = self._outputs()
        of_points: dict[int, Array] = {}
        of_length = frame.constant(0.0)
        of_slope = frame.cotangent[: frame.size] if self.ends_only else frame.new(frame.size)
        scale = frame.step if self.ends_only else 1.0
        for i in reversed(range(len(self.k))):
            weights = [row[i] for row in rows] + [tableau.matrix[m, i] for m in of_points]
            of_x = [gradient[x] for gradient in of_outputs] + list(of_points.values())
            of_slope[x].assign(combine(weights, of_x, scale))
            of_slope[q].assign(combine(weights, [gradient[q] for gradient in of_outputs], scale))
            if not self.ends_only:
                of_length = of_slope.reduce("dot", self.k[i], of_length)
                frame.cotangent[: frame.size].assign(of_slope * frame.step)
            self._set_time(i)
            result = frame.new(self.terms.pullback.schedule.results)
            self.terms.pullback.run(*list(Section)[1:], at=self.points[i], out=result)
            self.terms.set_aside(len(self.k) - 1 - i)
            of_points[i] = result[x]
            if self.in_time:
                frame.shift_gradient.assign(frame.shift_gradient + result[frame.size])
                of_length = result[frame.size].multiply_add(tableau.nodes[i], of_length)
            if self.in_time and self.noisy:  # The noise's scale s has ds/dh = −s / 2h.
                of_length = result[-1].multiply_add(frame.noise[-1] / frame.step * -0.5, of_length)
        if not self.ends_only:
            frame.step_gradient.assign(of_length)
            frame.state.assign(frame.state + frame.moments[: frame.size])
            frame.slot("shift_gradient", 1)
        frame.state[x].assign(
            combine([1] * len(of_points), [*of_points.values()], base=frame.state[x])
        )
        nan = frame.state.nan_unless_finite()
        singles = self.terms.singles
        frame.error.assign(singles.nan_unless_finite(nan) if len(singles) else nan)
