"""Fitting equations by least squares, in steps between which a run can be saved.

First several starts race, with every parameter shared. The best is then refined: each series gets
its own parameters, and the sizes of the errors are estimated in turn with them.
"""

import math
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from haltode.errors import SolveError, TrainingError
from haltode.models.equations.calibration import calibrate_solver
from haltode.models.equations.lockstep import Array, Linear, minimise
from haltode.models.equations.parameters import Coordinates, NamedParameters
from haltode.models.equations.regression import Regression
from haltode.models.equations.residuals import as_array, fit_each, linearise, residuals_of

ITERATIONS = 5  # of SciPy's in one step

_MOST_STEPS_OF_A_RACE, _MOST_SERIES_IN_A_RACE = 10, 64
_LEAST_GAIN = 1e-3  # A start that gains a smaller share of its cost in a step has ended its race.
_WIDEST_FACTOR = 100  # between a start and the user's
_TIE, _SAME_POINT = 1e-4, 0.05  # in cost, as a share; and in coordinates
_SETTLED = 1e-4  # the change in a standard deviation, as a share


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
    def begin(self) -> None:
        """Move to the first start that can be solved, which is the user's if that can."""
        for start in self._starts:
            self._model.named.start_at(start)
            calibrate_solver(self._model, self._paths)
            if self._first_costs(start[None]).isfinite().all():
                return
        self._model.named.start_at(self._starts[0])
        self._explain_failure()

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        if self._is_racing.any():
            self._race()
            if not self._is_racing.any() and self._model.named.own_places:
                self._free_each_series()
        else:
            self._refine()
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
            self._explain_failure()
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

    def _first_costs(self, points: Coordinates) -> Tensor:
        at, paths, measured = self._for_each_series(points)
        return residuals_of(self._model, paths, measured, at).square().view(len(points), -1).sum(1)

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
        values = (named.values(point).tolist() for point in self._best_points()[1:])
        return [dict(zip(named.names, each, strict=True)) for each in values]

    def _free_each_series(self) -> None:
        """Each series tries its own starts, for parameters that no population holds together."""
        regression, named = self._regression, self._model.named
        paths, measured, shared = regression.paths, regression.measured, named.of_series()
        if len(places := named.places("independent")) == len(named.own_places):
            candidates = shared.repeat(len(self._starts), 1, 1)
            candidates[..., places] = self._starts[:, None, places]
            sums = [residuals_of(self._model, paths, measured, x).square() for x in candidates]
            costs = torch.stack([x.sum((1, 2)) for x in sums]).nan_to_num(torch.inf)
            likeliest = candidates.take_along_dim(costs.argsort(dim=0)[:2, :, None], 0)
            starts = torch.cat([shared[None], candidates[:1], likeliest])
            repeated = (x.repeat(len(starts), 1, 1) for x in (paths, measured))
            found, reached = fit_each(
                self._model, *repeated, starts.flatten(0, 1), with_prior=False
            )
            costs = torch.from_numpy(reached).view(len(starts), -1).to(found)
            first_of_the_best = (costs <= self._with_ties(costs.amin(0))).byte().argmax(0)
            chosen = found.view_as(starts).take_along_dim(first_of_the_best[None, :, None], 0)
            named.own.copy_(chosen[0][:, named.own_places])
            named.settle()
        self._reweigh()

    def _refine(self) -> None:
        regression, named = self._regression, self._model.named
        deviations = regression.deviations

        def evaluate(which: list[int], points: Array) -> list[Linear]:
            regression.move_to(points[0])
            return [regression.linearisation().as_one_system(deviations)]

        bounds = regression.point(named.low), regression.point(named.high)
        (outcome,) = minimise(evaluate, regression.point()[None], *bounds, ITERATIONS)
        regression.move_to(outcome.point)
        if outcome.cost == np.inf:
            self._explain_failure()
        has_settled = self._reweigh()
        self._has_converged.fill_(outcome.has_converged and has_settled)

    def _reweigh(self) -> bool:
        """Estimate the standard deviations again. Returns whether that changed next to nothing."""
        regression, targets = self._regression, len(self._model.deviations)
        before, linear = regression.deviations, regression.linearisation()
        if not np.isfinite(linear.residuals).all():
            self._explain_failure()
        regression.deviations = linear.deviations(before, targets)
        after = regression.deviations
        sizes = np.append(after[:targets], after[targets:].clip(0.5))  # A spread may tend to 0.
        return len(after) == 1 or bool((abs(after - before) < _SETTLED * sizes).all())

    def _explain_failure(self) -> NoReturn:
        model, paths = self._model, self._regression.paths
        cause = "What is observed, or its derivative in a parameter, is not finite."
        try:
            model.solve(paths, model.named.of_series(), throw=True)
        except SolveError as error:
            cause = f"With a row for each series: {error.summary}"
        raise TrainingError(
            f"The equations cannot be solved from any of the starts. {cause} Check their signs, "
            "look for a division by zero or the logarithm or root of a negative number, and give "
            "the parameters likelier starts."
        )


def _spread_starts(named: NamedParameters, count: int, seed: int) -> Coordinates:
    """The model's own, and others at ever larger factors from it, within the bounds."""
    first = named.typical.detach()
    sobol = torch.quasirandom.SobolEngine(len(first), scramble=True, seed=seed)
    shares = sobol.draw(count, dtype=torch.float64).to(first)
    reach = torch.linspace(0, math.log(_WIDEST_FACTOR), count).to(first)[:, None]
    values = named.values(first)
    ends = values * reach.exp(), values * (-reach).exp()
    ends = tuple((x / named.units).asinh() for x in ends)
    low = torch.minimum(*ends).where(values != 0, -2 * reach).clamp(named.low, named.high)
    high = torch.maximum(*ends).where(values != 0, 2 * reach).clamp(named.low, named.high)
    return low + shares * (high - low)
