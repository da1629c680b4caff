"""Fitting equations by least squares, in steps between which a run can be saved.

First several starts race, with every parameter shared. The best is then refined: each series gets
its own parameters, and the sizes of the errors are estimated in turn with them.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from haltode.errors import TrainingError
from haltode.models.equations.calibration import calibrate_solver
from haltode.models.equations.parameters import Coordinates, NamedParameters
from haltode.training.fitting.lockstep import Array, Linear, minimise
from haltode.training.fitting.regression import ITERATIONS, Regression
from haltode.training.fitting.residuals import as_array, fit_each, linearise, residuals_of

_MOST_STEPS_OF_A_RACE, _MOST_SERIES_IN_A_RACE = 10, 64
_LEAST_GAIN = 1e-3  # A start that gains a smaller share of its cost in a step has ended its race.
_LIKELIEST = 2  # of the starts, from which a series fits its own parameters
_MOST_OTHER_FITS = 3
_WIDEST_FACTOR = 100  # between a start and the user's
_TIE, _SAME_POINT = 1e-4, 0.05  # in cost, as a share; and in coordinates


class LeastSquares:
    """It takes the place of an optimiser. The model always has the best parameters so far."""

    def __init__(self, regression: Regression, starts: int, seed: int) -> None:
        self._regression, self._model = regression, regression.model
        some = slice(0, None, math.ceil(len(regression.paths) / _MOST_SERIES_IN_A_RACE))
        self._paths, self._measured = regression.paths[some], regression.measured[some]
        self._starts = _spread_starts(self._model.named, starts, seed)
        self._points = self._starts.clone()
        self._costs = torch.full((starts,), torch.inf, dtype=torch.float64)
        self._is_racing = torch.ones(starts, dtype=torch.bool)
        self._steps, self._has_converged = torch.tensor(0), torch.tensor(False)

    def state(self) -> dict[str, Tensor]:
        """The live state tensors, under the names that checkpoints store."""
        names = ("starts", "points", "costs", "is_racing", "steps", "has_converged")
        return {f"least_squares.{name}": getattr(self, f"_{name}") for name in names}

    @property
    def has_converged(self) -> bool:
        return bool(self._has_converged)

    @torch.no_grad()
    def begin(self) -> str | None:
        """Move to the first start that can be solved. A notice says if it is not the user's."""
        notice = None
        for start in self._starts:
            self._model.named.start_at(start)
            calibrate_solver(self._model, self._paths)
            at, paths, measured = self._for_each_series(start[None])
            if residuals_of(self._model, paths, measured, at).isfinite().all():
                return notice and f"The fit begins from other starts than yours, at which {notice}"
            notice = notice or self._regression.why_unsolved()
        raise TrainingError(f"The equations cannot be solved from any start. At yours, {notice}")

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        if self._is_racing.any():
            self._race()
            if not self._is_racing.any() and self._model.named.own_places:
                self._free_each_series()
        elif (has_converged := self._regression.refine()) is None:
            raise self._failure()
        else:
            self._has_converged.fill_(has_converged)
        calibrate_solver(self._model, self._paths)

    def _race(self) -> None:
        named, racing = self._model.named, self._is_racing.nonzero()[:, 0].tolist()
        bounds = as_array(named.low), as_array(named.high)
        outcomes = minimise(
            self._shared_by_all, as_array(self._points[racing]), *bounds, ITERATIONS
        )
        for start, (point, cost, has_converged) in zip(racing, outcomes, strict=True):
            has_stalled = cost > (1 - _LEAST_GAIN) * self._costs[start]
            self._points[start], self._costs[start] = torch.from_numpy(point), cost
            self._is_racing[start] = not (has_converged or has_stalled)
        if self._steps >= _MOST_STEPS_OF_A_RACE:
            self._is_racing.fill_(False)
        if not self._costs.isfinite().any():
            raise self._failure()
        named.start_at(self._best_points()[0])

    def _shared_by_all(self, which: list[int], points: Array) -> Iterator[Linear]:
        at, paths, measured = self._for_each_series(self._points.new_tensor(points))
        residuals, slopes = linearise(self._model, paths, measured, at, range(points.shape[1]))
        wanted = measured.isfinite()
        parts = (np.split(as_array(x[wanted]), len(points)) for x in (residuals, slopes))
        return zip(*parts, strict=True)

    def _for_each_series(self, points: Coordinates) -> tuple[Tensor, Tensor, Tensor]:
        paths, measured = (x.repeat(len(points), 1, 1) for x in (self._paths, self._measured))
        return points.repeat_interleave(len(self._paths), 0), paths, measured

    def _best_points(self) -> list[Coordinates]:
        """The different points that tie for the least cost, nearest to the user's start first."""
        tied = self._points[
            (self._costs <= self._with_ties(self._costs.min())).to(self._points.device)
        ]
        found: list[Coordinates] = []
        for point in tied[(tied - self._starts[0]).norm(dim=1).argsort(stable=True)]:
            if all((point - other).abs().max() > _SAME_POINT for other in found):
                found.append(point)
        return found

    def _with_ties(self, cost: Tensor) -> Tensor:
        return cost * (1 + _TIE) + 1e-12 * int(self._measured.isfinite().sum())

    def other_fits(self) -> list[dict[str, float]]:
        """Values that the race found to fit as well as those that it chose."""
        named = self._model.named
        if named.own_places or self._is_racing.any():
            return []
        values = (
            named.values(point).tolist() for point in self._best_points()[1 : 1 + _MOST_OTHER_FITS]
        )
        return [dict(zip(named.names, each, strict=True)) for each in values]

    def _free_each_series(self) -> None:
        named = self._model.named
        if not named.places("population"):
            named.own.copy_(self._best_of_each_series()[:, named.own_places])
        spreads = named.spreads.clone()
        self._regression.reweigh()
        named.spreads.copy_(spreads)  # The series of a population have not yet moved apart.
        named.settle()

    def _best_of_each_series(self) -> Coordinates:
        """Each is fitted from the race's result, and from its own likeliest starts."""
        model, paths, measured = self._model, self._regression.paths, self._regression.measured
        shared, own = model.named.of_series(), model.named.own_places
        candidates = shared.repeat(len(self._starts), 1, 1)
        candidates[..., own] = self._starts[:, None, own]
        sums = [residuals_of(model, paths, measured, x).square().sum((1, 2)) for x in candidates]
        order = torch.stack(sums).nan_to_num(torch.inf).argsort(dim=0, stable=True)
        likeliest = candidates.take_along_dim(order[:_LIKELIEST, :, None], 0)
        starts = torch.cat([shared[None], likeliest])
        paths, measured = (x.repeat(len(starts), 1, 1) for x in (paths, measured))
        found, reached = fit_each(model, paths, measured, starts.flatten(0, 1), with_prior=False)
        costs = found.new_tensor(reached).view(len(starts), -1)
        first_of_the_best = (costs <= self._with_ties(costs.amin(0))).byte().argmax(0)
        return found.view_as(starts).take_along_dim(first_of_the_best[None, :, None], 0)[0]

    def _failure(self) -> TrainingError:
        return TrainingError(f"With the parameters so far, {self._regression.why_unsolved()}")


def _spread_starts(named: NamedParameters, count: int, seed: int) -> Coordinates:
    """The model's own, and others at ever larger factors from it, within the bounds."""
    first = named.typical.detach()
    sobol = torch.quasirandom.SobolEngine(len(first), scramble=True, seed=seed)
    shares = sobol.draw(count, dtype=torch.float64).to(first)
    reach = torch.linspace(0, math.log(_WIDEST_FACTOR), count).to(first)[:, None]
    values = named.values(first)
    ends = [(values * (sign * reach).exp() / named.units).asinh() for sign in (1, -1)]
    low = torch.minimum(*ends).where(values != 0, -2 * reach).clamp(named.low, named.high)
    high = torch.maximum(*ends).where(values != 0, 2 * reach).clamp(named.low, named.high)
    return low + shares * (high - low)
