"""What the adjoint and the tangent share: both are linear equations along the stored steps."""

from collections.abc import Callable
from functools import partial

from haltode.solvers.fused.program.builder import Array
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import Frame, Function
from haltode.solvers.fused.steps.stepper import Tolerance


class LinearEquation:
    """An `Equation`, short of its Jacobian. `derivative` is the field's pullback or pushforward."""

    sign: int

    def __init__(self, frame: Frame, derivative: Function, size: int) -> None:
        self.frame, self.derivative, self.size = frame, derivative, size
        self.stage_state = frame.cotangent[: frame.x_size]
        self._x = frame.slot("recorded", frame.terms * frame.x_size, is_record=True)
        frame.header.recorded = len(self._x)

    def place(self, c: float | Array) -> None:
        """Give the field t and x at this fraction of the step."""
        frame = self.frame
        if isinstance(c, Array) or 0 < c < 1:
            theta = frame.rate.multiply_add(c, frame.fraction)
        else:
            theta = frame.last_fraction if c else frame.first_fraction
        frame.point[: frame.x_size].assign(self._x.polynomial(theta, frame.terms))
        frame.set_time(c)

    def linearise(self, c: float) -> None:
        self.place(c)
        self.derivative.run(Section.PRIMAL)

    def place_for_jacobian(self, c: float) -> None:
        self.place(c)

    def evaluate(self, c: float, same_time: bool, out: Array) -> None:
        """x depends on t alone, so stages at the same time share one linearisation."""
        if not same_time:
            self.linearise(c)
        self.derivative.run(Section.COMMON, Section.STATE, out=out)

    def restart(self, evaluate: Callable[[Array], None] | None = None) -> None:
        """Give the lanes of the mask their first stage, which `evaluate(out)` may compute."""
        frame, slope = self.frame, self.frame.slope[: self.size]
        self.stage_state.assign(frame.state[: frame.x_size])
        (evaluate or partial(self.evaluate, 0, False))(fresh := frame.new(self.size))
        slope.assign(frame.mask.choose(fresh, slope))
        frame.error.assign(fresh.nan_unless_finite())

    def largest_entry(self) -> Array:
        """The solution's scale is arbitrary, so each row's error is measured against its own."""
        frame = self.frame
        if not frame.recipe.implicit:
            return frame.state.reduce("largest")
        # A stiff solution would otherwise be followed down through every decade to underflow.
        differential = frame.differential(frame.state)
        frame.least_scale.assign(differential.reduce("largest", start=frame.least_scale))
        return frame.least_scale

    def tolerance(self, scale: Array) -> Tolerance:
        frame = self.frame
        return Tolerance(
            frame.adjoint_rtol, scale.multiply_add(frame.adjoint_floor, frame.limits.tiny)
        )
