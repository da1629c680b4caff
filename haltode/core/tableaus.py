"""Explicit Runge–Kutta methods, as data. An entry in `TABLEAUS` is all that a method needs."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

# A row of `a` without its zeros: (w, i, ((j, r), ...)) stands for w (kᵢ + Σ r kⱼ).
SparseRow = tuple[float, int, tuple[tuple[int, float], ...]]


@dataclass(frozen=True, eq=False)  # Each solve hashes its tableau, which is quick by identity.
class Tableau:
    """A method in Butcher's letters.

    Every step ends with one more stage, f(t + h, y₁). It completes the dense output and is the
    first stage of the next step, so it is free. `c`, `a` and `b` leave it out; `error` (b − b̂,
    for adaptive methods) and `middle` (the weights that give y(t + h/2)) include it.
    `null_rule_norms` are the lengths of the `null_rules`.
    """

    order: int
    c: tuple[float, ...]
    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    error: tuple[float, ...] | None = None
    middle: tuple[float, ...] | None = None
    null_rule_norms: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        sums = [*zip(self.a, self.c[1:], strict=True), (self.b, 1.0)]
        sums += [(self.error or (), 0.0), (self.middle or (0.5,), 0.5)]
        assert all(math.isclose(sum(row), total, abs_tol=1e-13) for row, total in sums)

    @property
    def adaptive(self) -> bool:
        return self.error is not None

    @property
    def stages(self) -> int:
        return len(self.c) + 1

    @cached_property
    def nodes(self) -> NDArray[np.float64]:
        """`c` with the closing stage."""
        return np.array([*self.c, 1.0])

    @cached_property
    def matrix(self) -> NDArray[np.float64]:
        """`a` as a square matrix with the closing stage, whose row is `b`."""
        rows = [(), *self.a, self.b]
        return np.array([[*row, *[0.0] * (self.stages - len(row))] for row in rows])

    @cached_property
    def sparse_rows(self) -> tuple[SparseRow, ...]:
        """The weights of each stage after the first, in the form that takes fewest operations."""
        terms = [[(j, w) for j, w in enumerate(row) if w] for row in (*self.a, self.b)]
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
        c = self.nodes
        conditions = [c**0, c] if self.order == 3 else [c**0, c, c**2, self.matrix @ c]
        basis, _ = np.linalg.qr(np.array([*conditions, self.error, c**3]).T, mode="complete")
        return (
            np.diag(self.null_rule_norms)
            @ basis.T[len(conditions) + 1 :][: len(self.null_rule_norms)]
        )

    @cached_property
    def error_weights(self) -> NDArray[np.float64]:
        """The sums of stages that `step_error` reads: `error`, f₁ − f₀, and the null rules."""
        first, last = np.eye(self.stages)[[0, -1]]
        return np.array([self.error, last - first, *self.null_rules])

    @cached_property
    def dense(self) -> NDArray[np.float64]:
        """D, of shape (degree, stages), such that y(t + θh) = y₀ + h Σⱼ θʲ (D k)ⱼ for j ≥ 1.

        The polynomial has the value and derivative of the solution at both ends of the step, which
        makes it a cubic, or a quartic if it also passes through the midpoint. Euler's is a line.
        """
        first, last = np.eye(self.stages)[[0, -1]]
        b = self.matrix[-1]
        if self.order == 1:
            return b[None]
        cubic = np.array([first, 3 * b - 2 * first - last, first + last - 2 * b])
        if self.middle is None:
            return cubic
        # Adding a multiple of θ²(1 − θ)², which is 1/16 at the midpoint, leaves both ends alone.
        miss = np.array(self.middle) - np.array([1 / 2, 1 / 4, 1 / 8]) @ cubic
        return np.vstack([cubic, np.zeros(self.stages)]) + np.outer([0, 16, -32, 16], miss)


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

TABLEAUS = {
    "euler": EULER,
    "heun": HEUN,
    "midpoint": MIDPOINT,
    "rk4": RK4,
    "bosh3": BOSH3,
    "dopri5": DOPRI5,
    "tsit5": TSIT5,
}
