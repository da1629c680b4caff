"""The least-squares problem of all training series together, and its statistics.

Its unknowns are each series' own parameters, and those that the series share. Its residuals come in
groups, each with a standard deviation of its own: a target's errors, and for a parameter of a
population, the series' distances from its typical value. The second kind makes this the penalised
least squares of Lindstrom and Bates (1990).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from haltode.models.equations.lockstep import Array
from haltode.models.equations.model import Equations, Observed
from haltode.models.equations.paths import Paths
from haltode.models.equations.residuals import as_array, linearise

_MOST_DENSE_UNKNOWNS = 300
# Damping keeps a singular problem's factors finite. It is far above the Jacobian's own error, so
# that a direction which the data leave open does not leak into the others.
_DAMPING, _LEAST_DAMPING = 1e-5, 1e-9
_LEAST_DEVIATION = 1e-6  # Data without noise would otherwise weigh the solver's error.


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
    groups: NDArray[np.intp]
    own: int  # how many unknowns each series has
    offsets: int  # how many of the last unknowns belong to nets

    def weighted(self, deviations: Array) -> tuple[Array, Array]:
        weights = 1 / deviations[self.groups]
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
        damping[:, width - self.offsets :] = (
            len(blocks) ** -0.5
        )  # Each offset has the prior N(0, 1).
        damped = (
            np.vstack([block, np.diag([*own_damping, 0])])
            for block, own_damping in zip(blocks, damping, strict=True)
        )
        triangles = np.array([np.linalg.qr(block, "r") for block in damped])
        shared = np.linalg.qr(np.vstack(triangles[:, own:, own:]), "r")
        triangles[:, own:, own:] = shared
        factors = np.linalg.inv(triangles[:, :width, :width])
        pairs = zip(blocks, factors, strict=True)
        leverages = np.concatenate([np.square(x[:, :width] @ f).sum(1) for x, f in pairs])
        norms[:, own:] = np.linalg.norm(norms[:, own:], axis=0)
        remaining = np.square(triangles[:, :own, -1]).sum() + np.square(shared[:-1, -1]).sum()
        return Factors(factors, norms, np.bincount(self.groups, 1 - leverages), float(remaining))

    def deviations(self, earlier: Array, targets: int) -> Array:
        """One step towards each group's REML estimate: its sum of squares over its freedom.

        A target with less than one degree of freedom borrows the rest from the others.
        """
        squares = np.bincount(self.groups, np.square(self.residuals))
        freedom = self.factors(earlier).freedom.clip(1e-12)
        if (total := freedom[:targets].sum()) < 0.5:
            return earlier
        borrowed = (1 - freedom).clip(0) * (np.arange(len(freedom)) < targets)
        variances = (squares + borrowed * squares[:targets].sum() / total) / (freedom + borrowed)
        return np.sqrt(variances).clip(_LEAST_DEVIATION)


class Regression:
    """A point has every series' own coordinates, and then the shared ones.

    The typical value of a population is a shared one, on which only its distances depend.
    """

    def __init__(self, model: Equations, paths: Paths, measured: Observed) -> None:
        self.model, self.paths, self.measured, named = model, paths, measured, model.named
        self.own, self.shared = named.own_places, named.places("shared", "population")
        self.population = named.places("population")
        self._spreads = [self.own.index(place) for place in self.population]

    def point(self, typical: torch.Tensor | None = None) -> Array:
        """That of the model; or the one at which every series has the `typical` coordinates."""
        named = self.model.named
        own = named.own if typical is None else typical[self.own].expand_as(named.own)
        shared = (named.typical if typical is None else typical)[self.shared]
        return as_array(torch.cat([own.flatten(), shared]))

    @torch.no_grad()
    def move_to(self, point: Array) -> None:
        named = self.model.named
        own, shared = named.own.new_tensor(point).split([named.own.numel(), len(self.shared)])
        named.own.copy_(own.view_as(named.own))
        named.typical[self.shared] = shared

    @property
    def deviations(self) -> Array:
        return as_array(torch.cat([self.model.deviations, self.model.named.spreads[self._spreads]]))

    @deviations.setter
    def deviations(self, given: Array) -> None:
        model, count = self.model, len(self.model.deviations)
        model.deviations.copy_(model.deviations.new_tensor(given[:count]))
        model.named.spreads[self._spreads] = model.deviations.new_tensor(given[count:])
        model.named.settle()

    def linearisation(self, with_nets: bool = False) -> Linearisation:
        """At the model's parameters."""
        named, count = self.model.named, len(self.model.named.names)
        coordinates, wanted = named.of_series().detach(), self.measured.isfinite()
        found = linearise(
            self.model, self.paths, self.measured, coordinates, range(count), with_nets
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
        joined = [np.concatenate(each) for each in zip(*parts, strict=True)]
        order = joined[2].argsort(kind="stable")
        residuals, slopes, series, groups = (x[order] for x in joined)
        offsets = slopes.shape[1] - len(self.own) - len(self.shared)
        return Linearisation(residuals, slopes, series, groups, len(self.own), offsets)
