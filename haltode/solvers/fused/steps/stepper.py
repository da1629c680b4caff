"""One attempt at a step, its error and its dense output, for any equation that a pass solves.

The `batched` engine's stepper gives the reasons for the estimates of the error.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from haltode.core.tableaus import Tableau
from haltode.solvers.fused.program.builder import Array, combine
from haltode.solvers.fused.steps.frame import Frame


class Equation(Protocol):
    """y, its adjoint or its tangent, as the solution of an ODE."""

    size: int  # of what is solved for
    sign: int  # −1 if that is the negative of its derivative
    stage_state: Array  # where a stage's x is to be put

    def evaluate(self, c: float, same_time: bool, out: Array) -> None:
        """The derivative at the fraction `c` of the step. `same_time` if the last had it too."""

    def begin_attempt(self) -> "Tolerance": ...


class Tolerance(NamedTuple):
    """An entry may be off by atol + rtol · |y|."""

    rtol: Array
    atol: Array


class Stepper(ABC):
    """Its closing stage is the derivative at the step's end, and so the first of the next.

    Args:
        stages: How many a step has, of which that is the last.
        dense_factors: As in `Tableau`. They may read further stages.
    """

    order: int
    adaptive: bool

    def __init__(
        self,
        frame: Frame,
        equation: Equation,
        stages: int,
        dense_factors: Sequence[NDArray[np.float64]],
    ) -> None:
        self.frame, self.equation, size = frame, equation, equation.size
        self.y, self.y1 = frame.state[:size], frame.next_state[:size]
        self.closing, self.dense_factors = stages - 1, dense_factors
        self.dense = reduce(np.matmul, dense_factors)
        self.inner_stages = frame.new((stages - 2) * size)
        inner = self.inner_stages.split(stages - 2) if stages > 2 else []
        further = [frame.new(size) for _ in range(stages, self.dense.shape[1])]
        self.k = [frame.slope[:size], *inner, frame.next_slope[:size], *further]
        frame.header.evaluations, frame.header.dense_evaluations = self.closing, len(further)

    @abstractmethod
    def write_attempt(self) -> None:
        """The routines that take a step from `y` to `y1`, and set the error and the factor."""

    def make_consistent(self) -> None:
        """Solve a linear equation's algebraic entries, in the lanes of the mask."""
        assert not self.frame.recipe.algebraic

    def write_advance(self) -> None:
        frame = self.frame
        with frame.routine("advance"):
            self.y.assign(frame.mask.choose(self.y1, self.y))
            self.k[0].assign(frame.mask.choose(self.k[self.closing], self.k[0]))

    def increment(self, weights: Iterable[float], part: slice, from_y: bool) -> Array:
        """h Σ weight · stage for some of the entries, perhaps added to y."""
        signed = (self.equation.sign * weight for weight in weights)
        stages = [k[part] for k in self.k]
        return combine(signed, stages, self.frame.step, self.y[part] if from_y else 0.0)

    def take_dense_stages(self) -> None:
        """Any that only the dense output needs, which wait until it is wanted."""
        assert len(self.k) == self.closing + 1

    def at(self, theta: float) -> Array:
        """The dense output at a fraction of the step that is known beforehand."""
        powers = theta ** np.arange(1, len(self.dense) + 1)
        return self.increment(powers @ self.dense, slice(None), from_y=True)

    def write_dense(self, out: Array, part: slice = slice(None)) -> None:
        """The polynomials of some of the entries, to their own places in `out`."""
        terms = self.frame.terms
        out[::terms][part].assign(self.y[part])
        first, *others = self.dense_factors
        sums = [k[part] for k in self.k]
        for factor in reversed(others):
            sums = [combine(weights, sums) for weights in factor]
        for power, weights in enumerate(self.equation.sign * first, 1):
            out[power::terms][part].assign(combine(weights, sums, self.frame.step))

    def stage(
        self, number: int, c: NDArray[np.float64], weights: Iterable[float], same_time: bool
    ) -> None:
        x, state = slice(self.frame.x_size), self.equation.stage_state
        if number == 0:
            state.assign(self.y[x])
        elif number == self.closing:
            self.y1.assign(self.increment(weights, slice(None), from_y=True))
            state.assign(self.y1[x])
        else:
            state.assign(self.increment(weights, x, from_y=True))
        self.equation.evaluate(float(c[number]), same_time, self.k[number])

    def in_tolerances(self, size: Array | float, allowed: Array) -> Array:
        """size / allowed, weighted so that each tensor of a state is held to the tolerance."""
        model = self.frame.model
        # A tolerance can be so near to zero that this overflows, and zero times it must stay zero.
        units = size / allowed
        if len(model.state_sizes) > 1:
            sizes = [*model.state_sizes, *model.quadrature_sizes]
            for first, end in pairwise(accumulate(sizes, initial=0)):
                if len(part := units[first:end]):
                    part.assign(part * math.sqrt(model.size / (end - first)))
        return units.at_most(self.frame.limits.max)

    def allowed_error(self, tolerance: Tolerance) -> Array:
        return self.y.larger_magnitude(self.y1).multiply_add(tolerance.rtol, tolerance.atol)

    def control(self, error: Array) -> None:
        """Given the mean square of the error, choose the next step. NaN shrinks it most."""
        frame = self.frame
        frame.error.assign(error)
        if not self.adaptive:
            return
        factor = frame.error.log().multiply_add(-0.5 / self.order, math.log(0.9)).exp()
        frame.factor.assign(frame.constant(0.2).at_least(factor).at_most(10.0))


class ExplicitStepper(Stepper):
    unit: Array  # of the last adaptive attempt: the step, over each entry's allowed error

    def __init__(self, frame: Frame, equation: Equation, tableau: Tableau) -> None:
        super().__init__(frame, equation, tableau.stages, frame.recipe.dense_factors)
        self.tableau, self.order = tableau, tableau.order
        self.adaptive = frame.header.adaptive = tableau.adaptive

    def with_equation(self, equation: Equation) -> "ExplicitStepper":
        """A stepper with the same stages, and so the same dense output."""
        other = copy(self)
        other.equation = equation
        return other

    def write_attempt(self) -> None:
        with self.frame.routine("attempt"):
            self.control(self.attempt())

    def take_dense_stages(self) -> None:
        for i in range(self.closing + 1, len(self.k)):
            self.stage(i, self.tableau.nodes, self.tableau.matrix[i], same_time=False)

    def attempt(self) -> Array:
        """Returns the mean square of the error, which for a fixed step is 0 or NaN."""
        frame, c = self.frame, self.tableau.nodes
        tolerance = self.equation.begin_attempt()
        for i in range(1, self.closing + 1):
            self.stage(i, c, self.tableau.matrix[i], same_time=i > 1 and c[i] == c[i - 1])
        nan = self.y1.nan_unless_finite()
        if not self.adaptive:
            return self.k[self.closing].nan_unless_finite(nan)
        self.unit = self.in_tolerances(frame.step.abs(), self.allowed_error(tolerance))
        return self.squared_error(self.k, self.unit).multiply_add(1 / frame.size, nan)

    def squared_error(self, k: Sequence[Array], unit: Array) -> Array:
        """The embedded estimate, or what the null rules make of it if that is more."""
        embedded = combine(self.tableau.error or (), k).reduce("sum_of_squares", unit)
        null = self.frame.constant(0.0)
        for rule in self.tableau.null_rules:
            null = combine(rule, k).reduce("sum_of_squares", unit, null)
        if self.tableau.low_order_error is not None:
            high = embedded + null
            low = combine(self.tableau.low_order_error, k).reduce("sum_of_squares", unit)
            return high * self.frame.constant(1.0).at_most(high / low.multiply_add(0.01, high))
        change = (k[self.closing] - k[0]).reduce("sum_of_squares", unit)
        return embedded.maximum(null * self.frame.constant(1.0).at_most(null / change))
