"""Quadrature rules on [0, 1], with the weights that estimate their error."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial import legendre, polynomial
from numpy.typing import NDArray

Array = NDArray[np.float64]
# Starting from a few steps to a panel shows the rule every feature that the solver met.
STEPS_IN_A_KRONROD_PANEL = 8
_HERMITE_NODES = np.array([-1.0, 0.0, 1.0])


@dataclass(frozen=True)
class QuadratureRule:
    """∫ s ≈ weights · s(nodes), with an error of about max |checks · s(nodes)|.

    A checked rule has both ends among its nodes, at zero weight. Without them, a jump between an
    end and the nearest node would go unseen.
    """

    nodes: Array
    weights: Array
    checks: Array | None = None

    @property
    def inside(self) -> NDArray[np.bool_]:
        """Which nodes are not ends."""
        return (self.nodes > 0) & (self.nodes < 1)

    @property
    def roughness(self) -> Array:
        """The highest divided difference that is odd about the middle, with a 1-norm of 1.

        Two jumps in a panel can cancel in a check, but not in this too.
        """
        weights = (self.nodes - 0.5) * _divided_difference(self.nodes)
        return weights / np.abs(weights).sum()

    @cached_property
    def null_rules(self) -> Array:
        """Three orthonormal sums that vanish on low degrees. Chance seldom makes them all small."""
        basis, _ = np.linalg.qr(legendre.legvander(2 * self.nodes - 1, len(self.nodes) - 1))
        return basis.T[-3:]


def random_direction(shape: Sequence[int], seed: int) -> Array:
    """Entries of random size from 0.5 to 1.5: none vanishes, and no two cancel.

    The signs alternate along each axis, and with the seed, so that a switch from one entry of a
    tensor to the next is a large jump.
    """
    signs = (-1.0) ** sum(np.indices(shape, sparse=True), np.array(seed))
    return np.asarray(signs * np.random.default_rng(seed).uniform(0.5, 1.5, shape))


def _gauss_legendre(count: int) -> tuple[Array, Array]:
    nodes, weights = legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _divided_difference(nodes: Array) -> Array:
    """The weights of the highest divided difference."""
    return np.asarray(1 / np.prod(nodes[:, None] - nodes + np.eye(len(nodes)), 1))


def _spread(nodes: Array, some: Array, weights: Array) -> Array:
    """`weights`, which belong to `some` of the nodes, with zeros for the others."""
    return np.isclose(nodes[:, None], some).astype(np.float64) @ weights


@cache
def gauss(order: int, checked: bool) -> QuadratureRule:
    """The Gauss–Legendre rule for a method of this order.

    A checked rule has an odd number of nodes, and at least three. Its check is the highest divided
    difference over those and the ends, which with three is its difference from Simpson's rule.
    """
    if not checked:
        return QuadratureRule(*_gauss_legendre((order + 1) // 2))
    inner, weights = _gauss_legendre(3 if order <= 6 else 5)
    nodes = np.array([0, *inner, 1])
    difference = _divided_difference(nodes)
    # Simpson's error has 1/6 at the ends. It is far above Gauss's, and would triple the steps. A
    # tenth of it is still stricter than dopri5 (0.03) or tsit5 (0.07) would be with the integral in
    # their state. With five nodes the same weight at the ends sees a jump as well.
    check = difference / difference[0] / 60
    return QuadratureRule(nodes, _spread(nodes, inner, weights), check[None])


@cache
def gauss_kronrod() -> QuadratureRule:
    """Kronrod's 15-point extension of the 7-point Gauss rule (nodes: Piessens et al., QUADPACK)."""
    added = np.array(
        [0.2077849550078985, 0.5860872354676911, 0.8648644233597691, 0.9914553711208126]
    )
    gauss_nodes, gauss_weights = _gauss_legendre(7)
    inner = np.sort([*gauss_nodes, *(1 + added) / 2, *(1 - added) / 2])
    nodes = np.array([0, *inner, 1])

    # Maps the values at the inner nodes to the Legendre coefficients of their interpolant, of
    # which the first is its integral.
    fit = np.linalg.inv(legendre.legvander(2 * inner - 1, 14))
    weights = _spread(nodes, inner, fit[0])
    # What the interpolant misses at an end can spoil at most the gap up to the first node.
    at_ends = np.pad(legendre.legvander(np.array([-1, 1]), 14) @ fit, ((0, 0), (1, 1)))
    misses = inner[0] * (np.eye(len(nodes))[[0, -1]] - at_ends)
    against_gauss = weights - _spread(nodes, gauss_nodes, gauss_weights)
    return QuadratureRule(nodes, weights, np.vstack([against_gauss, misses]))


@cache
def hermite_basis() -> Array:
    """Maps a quintic's values and then its slopes, at −1, 0 and 1, to its coefficients."""
    powers = polynomial.polyvander(_HERMITE_NODES, 5)
    slopes = np.roll(powers, 1, axis=1) * np.arange(6)
    return np.asarray(np.linalg.inv(np.vstack([powers, slopes])), np.float64)


@cache
def hermite_check() -> QuadratureRule:
    """A rule whose checks are the errors of that quintic, as a fit to the running integral of s.

    Unlike the whole integral, the running one also feels the part of s that is odd.
    """
    inner, weights = _gauss_legendre(5)
    nodes = np.array([0, *inner, 1])
    # Each column is a polynomial on [−1, 1]: the integrand that is 1 at just one of the nodes.
    integrands = np.linalg.inv(polynomial.polyvander(2 * nodes - 1, 6))
    integrals = polynomial.polyint(integrands)
    known = [polynomial.polyval(_HERMITE_NODES, p).T for p in (integrals, integrands)]
    quintics = hermite_basis() @ np.vstack(known)
    worst = np.array([-1, 1]) / np.sqrt(3)  # where the error term x²(1 − x²)² is largest
    misses = polynomial.polyval(worst, integrals) - polynomial.polyval(worst, quintics)
    return QuadratureRule(nodes, _spread(nodes, inner, weights), misses.T / 2)
