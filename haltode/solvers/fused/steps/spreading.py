"""One step of a continuous adjoint across many saved times. `csrc/continuous.h` chooses the steps.

The loss changes by Σ gⱼ · z(tⱼ), where gⱼ is the adjoint's jump at a saved time and z is the
sensitivity of the state. Within a step, z is close to the quartic that has its mean, and its value
and slope at both ends. So the sum is a sum over those five, with weights that follow from the
moments of the jumps:

- The weight of a value is a jump of the adjoint at that end.
- The weight of a slope is pulled back through the field, since dz/dt = ∂f/∂x z + ∂f/∂θ δθ.
- The weight of the mean is spread evenly along the step, as a constant term in da/dt.
"""

import numpy as np
from numpy.typing import NDArray

from haltode.solvers.fused import interface
from haltode.solvers.fused.program.builder import Array, Lifetime, combine
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.adjoint import Adjoint
from haltode.solvers.fused.steps.frame import FIELD
from haltode.solvers.fused.steps.stepper import ExplicitStepper, Tolerance
from haltode.solvers.fused.steps.terms import Terms

_POWERS = interface.constant("powers")
# An adjoint that is so much smaller than the jumps says nothing about their error.
_MOST_SHORTFALL = 1e3
_GROWTH = 30.0  # of the adjoint over a step, up to which its smaller end still counts in full
# The stages lie at simple fractions of the step, where an oscillation can look constant. So the
# dense output's defect is taken at one that is not.
_PROBE = (5**0.5 - 1) / 8
_SHARE_OF_DEFECT = 0.1  # that counts as an error


def _weights() -> NDArray[np.float64]:
    """From the moments in u, which runs from −1 to 1 along the step, to the five weights.

    Those are of the two values, of the two slopes in the step's fraction, and of the mean.
    """
    p = np.arange(_POWERS)
    of_powers = [(-1.0) ** p, 1.0**p, -2 * p * (-1.0) ** p, 2.0 * p, (p % 2 == 0) / (p + 1)]
    return np.linalg.inv(np.transpose(of_powers)).round(12)  # They are all multiples of 1/16.


class Spreading:
    """The routines of such a step, and the `Equation` that it solves: −da/dt = a ∂f/∂x + forcing.

    They give the lanes that do not spread the same bits as the plain routines would.
    """

    sign = Adjoint.sign

    def __init__(self, adjoint: Adjoint, plain: ExplicitStepper) -> None:
        self.adjoint, self.size, self.stage_state = adjoint, adjoint.size, adjoint.stage_state
        self.frame = frame = adjoint.frame
        self.stepper = plain.with_equation(self)
        self.terms = Terms(frame, FIELD, in_time=False, points=2, like=adjoint.terms)
        *self.moments, self.largest_sums = frame.moments.split(_POWERS + 1)
        self.of_values, self.of_slopes, (self.of_mean,) = np.split(_weights(), [2, 4])
        self.before = frame.slot("state_before", frame.size)
        self.after = frame.new(frame.size, Lifetime.INTERNAL)
        self.nan = frame.new(1, Lifetime.INTERNAL)  # unless the slopes' terms are finite
        self.is_checked = bool(frame.header.checked)  # Whether there is an integral with a check.
        self.integrand: list[Array] = []  # of the parameters, at each stage and at the probe
        self.integrals = frame.new(2, Lifetime.INTERNAL)  # as `spread_integrals`, with this step

    def write(self) -> None:
        frame = self.frame
        frame.header.spreads = True
        with frame.routine("set_up"):
            self.adjoint.forcing.assign(0.0)
        with frame.routine("begin_spreading"):
            self._begin()
        with frame.routine("attempt_spreading"):
            self._judge(self.stepper.attempt())
        with frame.routine("end_spreading"):
            self._end()

    def begin_attempt(self) -> Tolerance:
        frame = self.frame
        of_jumps = frame.spreading.choose(self.largest_sums.reduce("largest"), 0.0)
        return self.adjoint.tolerance(frame.state.reduce("largest", start=of_jumps))

    def evaluate(self, c: float, same_time: bool, out: Array) -> None:
        adjoint, x = self.adjoint, slice(self.size)
        adjoint.place_quadratures(c)
        if not same_time:
            adjoint.linearise(c)
        adjoint.derivative.run(Section.COMMON, Section.STATE)
        out.assign(self.frame.result[x] + adjoint.forcing[x])
        if self.is_checked:
            adjoint.derivative.run(Section.TERMS)
            self.integrand.append(self.terms.project())

    def _jump(self, end: int, state: Array) -> Array:
        """`state` after the jump at one end of the step, where the field must be linearised."""
        frame, x = self.frame, slice(self.size)
        frame.cotangent[: frame.size].assign(combine(self.of_slopes[end], self.moments, frame.step))
        self.terms.pullback.run(Section.COMMON, Section.STATE, Section.TERMS)
        self.terms.set_aside(end)
        self.nan.assign(self.terms.project().nan_unless_finite(self.nan if end else 0.0))
        jumped = combine(self.of_values[end], self.moments, base=state)
        jumped[x].assign(jumped[x] + frame.result[x])
        return jumped

    def _begin(self) -> None:
        frame, adjoint = self.frame, self.adjoint
        adjoint.linearise(0)
        frame.state.assign(frame.spreading.choose(self._jump(0, self.before), frame.state))
        forcing = combine(self.of_mean, self.moments, -1.0 / frame.step)
        adjoint.forcing.assign(frame.spreading.choose(forcing, 0.0))
        adjoint.restart(lambda out: self.evaluate(0, True, out))
        if self.is_checked:
            start = frame.integrand_at_start
            start.assign(frame.mask.choose(self.integrand[0], start))
            self.integrand[0] = start

    def _judge(self, plain: Array) -> None:
        """The attempt has solved for an adjoint with the Jacobian that z has. If that adjoint and
        the parameters' integrand are smooth to the tolerance, then so is z."""
        frame, q = self.frame, slice(self.size, None)
        frame.next_state[q].assign(frame.state[q] + self.adjoint.change_of_quadratures())
        self.after.assign(self._jump(1, frame.next_state))
        error = self.after.nan_unless_finite(self.nan) + plain
        if self.is_checked:
            frame.integrand_at_end.assign(self.integrand[-1])
        if self.stepper.adaptive:
            error = error.maximum(self._error_of_adjoint())
            if self.is_checked:
                error = error.maximum(self._error_of_integral())
            shortfall = self._shortfall()
            error = error.at_least(_MOST_SHORTFALL**-2) * (shortfall * shortfall)
        self.stepper.control(frame.spreading.choose(error, plain))

    def _defect(self, derivatives: list[Array], unit: Array) -> Array:
        """The squared miss of the dense output's slope, given the stages and then the probe."""
        powers = np.arange(len(self.stepper.dense))
        weights = [*((powers + 1) * _PROBE**powers) @ self.stepper.dense, -1]
        return combine(np.multiply(weights, _SHARE_OF_DEFECT), derivatives).reduce(
            "sum_of_squares", unit
        )

    def _error_of_adjoint(self) -> Array:
        stepper, probe = self.stepper, self.frame.new(self.size)
        self.stage_state.assign(stepper.at(_PROBE))
        self.evaluate(_PROBE, False, probe)
        return self._defect([*stepper.k, probe], stepper.unit) * (1 / self.frame.size)

    def _error_of_integral(self) -> Array:
        """As if the integral were one more entry of the state, held to a share of the row's."""
        frame, s, so_far = self.frame, self.integrand[:-1], self.frame.spread_integrals
        (total, size), width = self.integrals.split(2), frame.step.abs()
        total.assign(combine(self.stepper.tableau.b, s, width, so_far[0]))
        size.assign(combine([1 / len(s)] * len(s), [x.abs() for x in s], width, so_far[1]))
        scale = total.larger_magnitude(size * 0.1)
        allowed = scale.multiply_add(frame.integral_tolerance, frame.limits.tiny)
        unit = (width / allowed).at_most(frame.limits.max)
        return self.stepper.squared_error(s, unit).maximum(self._defect(self.integrand, unit))

    def _shortfall(self) -> Array:
        """How many times larger the jumps are than the adjoint that has tested the step for them.

        Jumps of alternating sign can cancel in the adjoint, and still add up in the loss. And an
        adjoint that grows from nothing does not feel a switch near that end of the step.
        """
        frame, tiny = self.frame, self.frame.limits.tiny
        size = frame.state.larger_magnitude(frame.next_state) + tiny
        weaker_end = frame.state.reduce("largest").at_most(frame.next_state.reduce("largest"))
        at_an_end = self.largest_sums.reduce("largest") / weaker_end.multiply_add(_GROWTH, tiny)
        return (self.largest_sums / size).reduce("largest", start=at_an_end.at_least(1.0))

    def _end(self) -> None:
        """The lanes of the mask have had their step accepted."""
        frame = self.frame
        otherwise = frame.spreading.choose(self.before, frame.state)
        frame.state.assign(frame.mask.choose(self.after, otherwise))
        if self.is_checked and self.stepper.adaptive:
            so_far = frame.spread_integrals
            so_far.assign(frame.mask.choose(self.integrals, so_far))
        self.adjoint.forcing.assign(0.0)
