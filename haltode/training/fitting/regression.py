"""The least-squares problem of all training series together, and its statistics.

Its unknowns are each series' own parameters, and those that the series share. Its residuals come in
groups, each with a standard deviation of its own: a target's errors, and for a parameter of a
population, the series' distances from its typical value. The second kind makes this the penalised
least squares of Lindstrom and Bates (1990).

A net counts as its last layer: a sum of fixed functions, whose weights have the prior N(0, 1).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from haltode.models.equations.model import Equations, Observed
from haltode.models.equations.paths import Paths
from haltode.training.fitting.lockstep import Array, Linear, minimise
from haltode.training.fitting.residuals import as_array, linearise

ITERATIONS = 5  # of SciPy's in one step

_MOST_DENSE_UNKNOWNS = 300
_SETTLED = 1e-3  # the change in a standard deviation, as a share
# Damping keeps a singular problem's factors finite. It is far above the Jacobian's own error, so
# that a direction which the data leave open does not leak into the others.
_DAMPING, _LEAST_DAMPING = 1e-5, 1e-9
# Data without noise would weigh the solver's error, so a deviation is at least so many tolerances.
_TOLERANCES, _HIGHEST_FLOOR = 100, 1e-3


class Factors(NamedTuple):
    """For each series, F with F Fᵀ the covariance of its own unknowns and then the shared ones."""

    of_series: Array  # (series, unknowns, unknowns)
    column_norms: Array  # (series, unknowns), of the weighted Jacobian
    freedom: Array  # the degrees of freedom that each group has left
    remaining: float  # by how much a Gauss–Newton step would lower the weighted sum of squares


@dataclass(frozen=True)
class Linearisation:
    """Each residual has slopes in the own unknowns of its series, and then in the shared ones."""

    residuals: Array
    slopes: Array
    series: NDArray[np.intp]  # in rising order
    groups: NDArray[np.intp]  # One past the last is that of the nets' weights.
    own: int  # how many unknowns each series has

    def weighted(self, deviations: Array) -> tuple[Array, Array]:
        weights = 1 / np.append(deviations, 1)[self.groups]
        return weights * self.residuals, weights[:, None] * self.slopes

    def as_one_system(self, deviations: Array) -> tuple[Array, Any]:
        """The weighted residuals, and their Jacobian in every series' unknowns and the shared."""
        from scipy.sparse import csr_array

        residuals, slopes = self.weighted(deviations)
        (rows, width), first_shared = slopes.shape, (self.series[-1] + 1) * self.own
        columns = np.tile(np.arange(width) + first_shared - self.own, (rows, 1))
        columns[:, : self.own] = self.series[:, None] * self.own + np.arange(self.own)
        jacobian = csr_array((slopes.ravel(), columns.ravel(), np.arange(rows + 1) * width))
        is_small = jacobian.shape[1] <= _MOST_DENSE_UNKNOWNS
        return residuals, jacobian.toarray() if is_small else jacobian

    def factors(self, deviations: Array, held: NDArray[np.bool_] | None = None) -> Factors:
        """QR, a series at a time. The unknowns that are `held` count as known."""
        residuals, slopes = self.weighted(deviations)
        if held is not None:
            slopes = slopes * ~held[self.series]
        own, width = self.own, slopes.shape[1]
        cuts = np.flatnonzero(np.diff(self.series)) + 1
        blocks = np.split(np.column_stack([slopes, residuals]), cuts)
        norms = np.array([np.linalg.norm(block[:, :width], axis=0) for block in blocks])
        damping = _DAMPING * norms + _LEAST_DAMPING
        damped = (
            np.vstack([block, np.diag([*own_damping, 0])])
            for block, own_damping in zip(blocks, damping, strict=True)
        )
        triangles = np.array([np.linalg.qr(block, "r") for block in damped])
        shared = np.array(np.linalg.qr(triangles[:, own:, own:].reshape(-1, width + 1 - own), "r"))
        triangles[:, own:, own:] = shared
        factors = np.linalg.inv(triangles[:, :width, :width])
        pairs = zip(blocks, factors, strict=True)
        leverages = np.concatenate([np.square(x[:, :width] @ f).sum(1) for x, f in pairs])
        freedom = np.bincount(self.groups, 1 - leverages).astype(np.float64)
        norms[:, own:] = np.linalg.norm(norms[:, own:], axis=0)
        remaining = np.square(triangles[:, :own, -1]).sum() + np.square(shared[:-1, -1]).sum()
        return Factors(factors, norms, freedom, float(remaining))

    def deviations(self, earlier: Array, targets: int) -> Array:
        """One step towards each group's REML estimate: its sum of squares over its freedom.

        A target with less than one degree of freedom borrows the rest from the others.
        """
        squares = np.bincount(self.groups, np.square(self.residuals))[: len(earlier)]
        freedom = self.factors(earlier).freedom[: len(earlier)].clip(1e-12)
        if (total := freedom[:targets].sum()) < 0.5:
            return earlier
        borrowed = (1 - freedom).clip(0) * (np.arange(len(freedom)) < targets)
        variances = (squares + borrowed * squares[:targets].sum() / total) / (freedom + borrowed)
        return np.sqrt(variances)


class Regression:
    """A point has every series' own coordinates, then the shared ones, and then the nets' weights.

    The typical value of a population is a shared one, on which only its distances depend.
    """

    def __init__(
        self, model: Equations, paths: Paths, measured: Observed, series: Sequence[str]
    ) -> None:
        self.model, self.paths, self.measured, named = model, paths, measured, model.named
        self.series = series  # their names
        self.own, self.shared = named.own_places, named.places("shared", "population")
        self.population = named.places("population")
        self._spreads = [self.own.index(place) for place in self.population]

    @torch.no_grad()
    def why_unsolved(self) -> str:
        if (found := self.model.why_unsolved(self.paths, self.model.named.of_series())) is None:
            return (
                "what is observed, or its derivative in a parameter, is not finite. Look for a "
                "division by zero, or the logarithm of a number that is not positive."
            )
        name = self.series[found[0]]
        return f"in the series {name!r}, " * bool(name) + found[1]

    def point(self) -> Array:
        named = self.model.named
        parts = [named.own, named.typical[self.shared], *self.model.last_layers]
        return as_array(torch.cat([x.flatten() for x in parts]))

    def _bounds(self, of_parameters: torch.Tensor, of_weights: float) -> Array:
        given = as_array(of_parameters)
        named = np.append(np.tile(given[self.own], len(self.paths)), given[self.shared])
        return np.append(named, np.full(len(self.point()) - len(named), of_weights))

    def _move_to(self, point: Array) -> None:
        named = self.model.named
        parts = [named.own, shared := named.typical[self.shared], *self.model.last_layers]
        given = named.own.new_tensor(point).split([x.numel() for x in parts])
        for part, values in zip(parts, given, strict=True):
            part.copy_(values.view_as(part))
        named.typical[self.shared] = shared

    @torch.no_grad()
    def refine(self) -> bool | None:
        """Take a step. Returns whether it has converged, or None if it cannot be solved here."""
        named, deviations = self.model.named, self.deviations

        def evaluate(which: list[int], points: Array) -> list[Linear]:
            self._move_to(points[0])
            return [self.linearisation().as_one_system(deviations)]

        bounds = self._bounds(named.low, -np.inf), self._bounds(named.high, np.inf)
        (outcome,) = minimise(evaluate, self.point()[None], *bounds, ITERATIONS)
        self._move_to(outcome.point)
        if outcome.cost == np.inf or self.reweigh() is None:
            return None
        after, targets = self.deviations, len(self.model.deviations)
        sizes = np.append(after[:targets], after[targets:].clip(0.5))  # A spread may tend to 0.
        has_settled = len(after) == 1 or (abs(after - deviations) < _SETTLED * sizes).all()
        return outcome.has_converged and bool(has_settled)

    def reweigh(self, times: int = 1) -> Linearisation | None:
        """Estimate the standard deviations again. Returns None if a series cannot be solved."""
        if not np.isfinite((linear := self.linearisation()).residuals).all():
            return None
        model, count, found = self.model, len(self.model.deviations), self.deviations
        floor = min(_TOLERANCES * model.options["rtol"], _HIGHEST_FLOOR)
        for _ in range(times):
            found = linear.deviations(found, count).clip(floor)
        model.deviations.copy_(model.deviations.new_tensor(found[:count]))
        model.named.spreads[self._spreads] = model.deviations.new_tensor(found[count:])
        model.named.settle()
        return linear

    @property
    def deviations(self) -> Array:
        return as_array(torch.cat([self.model.deviations, self.model.named.spreads[self._spreads]]))

    def linearisation(self) -> Linearisation:
        """At the model's parameters."""
        named, count = self.model.named, len(self.model.named.names)
        coordinates, wanted = named.of_series().detach(), self.measured.isfinite()
        found = linearise(
            self.model, self.paths, self.measured, coordinates, range(count), with_nets=True
        )
        residuals, slopes = (as_array(x[wanted]) for x in found)
        series, _, targets = np.nonzero(wanted.cpu().numpy())
        slopes = slopes[:, [*self.own, *self.shared, *range(count, slopes.shape[1])]]
        parts: list[Sequence[Any]] = [(residuals, slopes, series, targets)]
        distances, every = as_array(coordinates - named.typical), np.arange(len(coordinates))
        for number, place in enumerate(self.population):
            of_typical = len(self.own) + self.shared.index(place)
            slopes[:, of_typical] = 0
            own_slopes = np.zeros((len(every), slopes.shape[1]))
            own_slopes[:, [self.own.index(place), of_typical]] = 1, -1
            group = np.full_like(every, wanted.shape[2] + number)
            parts.append((distances[:, place], own_slopes, every, group))
        weights = self.point()[named.own.numel() + len(self.shared) :]
        own_slopes = np.eye(len(weights), slopes.shape[1], slopes.shape[1] - len(weights))
        first = np.zeros(len(weights), np.intp)
        parts.append((weights, own_slopes, first, first + len(self.deviations)))
        joined = [np.concatenate(each) for each in zip(*parts, strict=True)]
        order = joined[2].argsort(kind="stable")
        residuals, slopes, series, groups = (x[order] for x in joined)
        return Linearisation(residuals, slopes, series, groups, len(self.own))
