"""Explicit Runge–Kutta methods, as data. An entry in `TABLEAUS` is all that a method needs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import ArrayLike, NDArray

from haltode.core import dop853

# A row of `a` without its zeros: (w, i, ((j, r), ...)) stands for w (kᵢ + Σ r kⱼ).
SparseRow = tuple[float, int, tuple[tuple[int, float], ...]]


@dataclass(frozen=True, eq=False)  # Each solve hashes its tableau, which is quick by identity.
class Tableau:
    """A method in Butcher's letters.

    Every step ends with one more stage, f(t + h, y₁). It completes the dense output and is the
    first stage of the next step, so it is free. `c`, `a` and `b` leave it out; `error` (b − b̂,
    for adaptive methods) and `middle` (the weights that give y(t + h/2)) include it.
    `null_rule_norms` are the lengths of the `null_rules`.

    A method of high order has more. Its `error` is of an order too low to be used as it stands, and
    is scaled by its ratio to `low_order_error`. Its dense output takes the stages `dense_c` and
    `dense_a` after the closing one, and has the `dense_terms` that `dense_factors` describes.
    """

    order: int
    c: tuple[float, ...]
    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    error: tuple[float, ...] | None = None
    middle: tuple[float, ...] | None = None
    null_rule_norms: tuple[float, ...] = ()
    low_order_error: tuple[float, ...] | None = None
    dense_c: tuple[float, ...] = ()
    dense_a: tuple[tuple[float, ...], ...] = ()
    dense_terms: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        sums = [*zip(self._rows, self.nodes[1:], strict=True), (self.middle or (0.5,), 0.5)]
        sums += [(row or (), 0.0) for row in (self.error, self.low_order_error)]
        assert all(math.isclose(sum(row), total, abs_tol=1e-13) for row, total in sums)

    @property
    def adaptive(self) -> bool:
        return self.error is not None

    @property
    def stages(self) -> int:
        """How many a step has, with the closing stage, which is the last of them."""
        return len(self.c) + 1

    @property
    def dense_stages(self) -> int:
        """`stages`, and those after them that only the dense output needs."""
        return self.stages + len(self.dense_c)

    @property
    def _rows(self) -> tuple[tuple[float, ...], ...]:
        return *self.a, self.b, *self.dense_a

    def _padded(self, rows: Iterable[Sequence[float]]) -> NDArray[np.float64]:
        """The rows, with zeros up to `dense_stages`."""
        return np.array([[*row, *[0.0] * (self.dense_stages - len(row))] for row in rows])

    @cached_property
    def nodes(self) -> NDArray[np.float64]:
        """`c` for all the `dense_stages`."""
        return np.array([*self.c, 1.0, *self.dense_c])

    @cached_property
    def matrix(self) -> NDArray[np.float64]:
        """`a` as a square matrix of all the `dense_stages`. The closing stage's row is `b`."""
        return self._padded([(), *self._rows])

    @cached_property
    def sparse_rows(self) -> tuple[SparseRow, ...]:
        """The weights of each stage after the first, in the form that takes fewest operations."""
        terms = [[(j, w) for j, w in enumerate(row) if w] for row in self._rows]
        return tuple((w, i, tuple((j, v / w) for j, v in rest)) for (i, w), *rest in terms)

    @cached_property
    def distinct_nodes(self) -> tuple[list[float], list[int]]:
        """The nodes of those stages without repeats, and which of them each stage has."""
        later = self.nodes[1:].tolist()
        distinct = sorted(set(later))
        return distinct, [distinct.index(c) for c in later]

    @cached_property
    def null_rules(self) -> NDArray[np.float64]:
        """Weights for the stages that, like `error`, give zero for a solution of low degree.

        They are orthogonal to `error` and to each other, so they do not vanish when it does. The
        first is the one that sees most of the solution's next derivative.
        """
        if not self.null_rule_norms:
            return np.zeros((0, self.stages))
        c, error = self.nodes[: self.stages], np.array(self.error)
        if self.low_order_error is None:
            conditions = [c**0, c] if self.order == 3 else [c**0, c, c**2, self.matrix @ c]
            rules = _orthonormal([*conditions, error, c**3])[len(conditions) + 1 :]
        else:
            # Among the stages that `error` reads, a sum that vanishes on quartics has order 5 as it
            # has. So has the difference of the two stages at the step's end, which is the third
            # rule. It is only nearly orthogonal to the rest, but has just two terms.
            read, each = error != 0, np.eye(self.stages)
            vectors = np.array([*(c**j for j in range(5)), error, c**5])
            rules = _orthonormal(vectors[:, read])[6:] @ each[read]
            rules = np.vstack([rules, (each[-1] - each[-2]) / math.sqrt(2)])
        return np.diag(self.null_rule_norms) @ rules[: len(self.null_rule_norms)]

    @cached_property
    def error_weights(self) -> NDArray[np.float64]:
        """The sums that `step_error` reads: `error`, `low_order_error` or f₁ − f₀, the null rules.

        They cover the `dense_stages`, so that one of those that is not finite spoils them.
        """
        first, last = np.eye(self.stages)[[0, -1]]
        low_order = self.low_order_error or last - first
        return self._padded([self.error or (), low_order, *self.null_rules])

    @cached_property
    def dense(self) -> NDArray[np.float64]:
        """D, of shape (degree, dense_stages), with y(t + θh) = y₀ + h Σⱼ θʲ (D k)ⱼ for j ≥ 1."""
        return reduce(np.matmul, self._in_nested_form())

    @cached_property
    def dense_factors(self) -> tuple[NDArray[np.float64], ...]:
        """Matrices whose product is `dense`, to be applied to the stages from right to left.

        Up to a quartic that is `dense` alone. At degree 7 its entries are in the thousands, and
        their rounding costs 1,500 units in the last place. The two factors cost 15.
        """
        return self._in_nested_form() if self.dense_terms else (self.dense,)

    def _in_nested_form(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The powers of θ in each term of θ (s₁ + (1 − θ)(s₂ + θ (s₃ + …))), and the sums s.

        s₁ gives Euler's line through both ends of the step. s₂ and s₃ give it the solution's slopes
        there. Later terms leave the ends alone: they are `dense_terms`, or one for the midpoint.
        """
        first, last = np.eye(self.dense_stages)[[0, self.stages - 1]]
        b = self.matrix[self.stages - 1]
        sums = [b] if self.order == 1 else [b, first - b, 2 * b - first - last]
        if self.middle is not None:
            sums.append(16 * np.array(self.middle) - np.array([8, 4, 2]) @ sums)
        sums += map(np.array, self.dense_terms)
        theta, powers = Polynomial([0, 1]), np.zeros((len(sums), len(sums)))
        for i in range(len(sums)):
            term = theta ** (i // 2 + 1) * (1 - theta) ** ((i + 1) // 2)
            powers[: i + 1, i] = term.coef[1:]
        return powers, np.array(sums)


def _orthonormal(vectors: ArrayLike) -> NDArray[np.float64]:
    """A whole orthonormal basis, as rows, that begins as Gram–Schmidt does on these vectors."""
    return np.linalg.qr(np.transpose(vectors), mode="complete")[0].T


EULER = Tableau(order=1, c=(0,), a=(), b=(1,))

# Heun (1900): the explicit trapezoidal rule.
HEUN = Tableau(order=2, c=(0, 1), a=((1,),), b=(1 / 2, 1 / 2))

# Runge (1895): the explicit midpoint rule.
MIDPOINT = Tableau(order=2, c=(0, 1 / 2), a=((1 / 2,),), b=(0, 1))

# Kutta (1901). The classical rule: torchdiffeq's "rk4" is the 3/8 rule.
RK4 = Tableau(
    order=4,
    c=(0, 1 / 2, 1 / 2, 1),
    a=((1 / 2,), (0, 1 / 2), (0, 0, 1)),
    b=(1 / 6, 1 / 3, 1 / 3, 1 / 6),
)

# Kutta (1901), for the functions that stand in for torchdiffeq's.
THREE_EIGHTHS = Tableau(
    order=4,
    c=(0, 1 / 3, 2 / 3, 1),
    a=((1 / 3,), (-1 / 3, 1), (1, -1, 1)),
    b=(1 / 8, 3 / 8, 3 / 8, 1 / 8),
)

# Bogacki and Shampine (1989).
BOSH3 = Tableau(
    order=3,
    c=(0, 1 / 2, 3 / 4),
    a=((1 / 2,), (0, 3 / 4)),
    b=(2 / 9, 1 / 3, 4 / 9),
    error=(-5 / 72, 1 / 12, 1 / 9, -1 / 8),
    null_rule_norms=(1.0,),
)

# On equations with closed forms, over dense sweeps of their rates, longer null rules cost steps
# and gain nothing, and shorter ones let through steps that are a hundred tolerances off.
_FIFTH_ORDER_NULL_RULE_NORMS = (0.5, 0.2)

# fmt: off
# Dormand and Prince (1980), with the midpoint of Shampine (1986).
DOPRI5 = Tableau(
    order=5,
    c=(0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1),
    a=(
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    ),
    b=(35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    error=(71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
    middle=(
        6025192743 / 60171106304, 0, 51252292925 / 130801643196, -2691868925 / 90256659456,
        187940372067 / 3189068634112, -1776094331 / 39487288512, 11237099 / 470086768,
    ),
    null_rule_norms=_FIFTH_ORDER_NULL_RULE_NORMS,
)

# Tsitouras (2011). `middle` is his interpolant at θ = 1/2.
TSIT5 = Tableau(
    order=5,
    c=(0, 0.161, 0.327, 0.9, 0.9800255409045097, 1),
    a=(
        (0.161,),
        (-0.008480655492356989, 0.335480655492357),
        (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
        (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
        (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
         -0.028269050394068383),
    ),
    b=(0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
       2.324710524099774),
    error=(0.001780011052225777, 0.0008164344596567469, -0.007880878010261995, 0.1447110071732629,
           -0.5823571654525552, 0.45808210592918697, -1 / 66),
    middle=(0.1074123523009687, 0.01135625, 0.395609030560453, -0.3447521435259355,
            1.31618536495816, -1.01706085429365, 0.03125),
    null_rule_norms=_FIFTH_ORDER_NULL_RULE_NORMS,
)
# fmt: on

DOP853 = Tableau(
    order=8,
    c=dop853.C,
    a=dop853.A,
    b=dop853.B,
    error=dop853.ERROR,
    low_order_error=dop853.LOW_ORDER_ERROR,
    # With any two of them, a step across a kink can be a hundred tolerances off or more.
    null_rule_norms=(0.3, 1.0, 0.3),
    dense_c=dop853.DENSE_C,
    dense_a=dop853.DENSE_A,
    dense_terms=dop853.DENSE_TERMS,
)

TABLEAUS = {
    "euler": EULER,
    "heun": HEUN,
    "midpoint": MIDPOINT,
    "rk4": RK4,
    "bosh3": BOSH3,
    "dopri5": DOPRI5,
    "tsit5": TSIT5,
    "dop853": DOP853,
}
