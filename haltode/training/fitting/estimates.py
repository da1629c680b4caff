"""How far fitted parameters can be trusted: their standard errors, correlations and warnings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltode.training.fitting.lockstep import Array
from haltode.training.fitting.regression import Linearisation, Regression
from haltode.training.fitting.residuals import as_array

Mask = NDArray[np.bool_]

_MOST_INFLATION = 1e8  # of a variance by the other unknowns, beyond which it is taken as infinite
_LARGEST_VARIANCE = 1e10  # of a coordinate
_HIGH_CORRELATION = 0.95
_NEAR_A_BOUND = 1e-3  # in coordinates
_MEDIAN_EFFICIENCY = math.sqrt(math.pi / 2)
_MOST_NAMED, _MOST_LISTED_SERIES = 5, 200


class Estimates:
    """The linearised statistics at the model's parameters. A net's last layer counts as unknown.

    Its arrays have a row for each series, with that series' own unknowns and then the shared ones.
    """

    def __init__(self, regression: Regression, linear: Linearisation) -> None:
        self._regression, self._series = regression, regression.series
        named = regression.model.named
        self._places, self._own = [*regression.own, *regression.shared], len(regression.own)
        self._names = [named.names[place] for place in self._places]
        coordinates = named.of_series().detach()
        typical = named.typical.detach().expand_as(coordinates)

        def arranged(of_own: Any, of_shared: Any) -> Array:
            return np.hstack(
                [as_array(of_own)[:, regression.own], as_array(of_shared)[:, regression.shared]]
            )

        self._values = arranged(named.values(coordinates), named.values(typical))
        self._sides = self._bounds_reached(linear, arranged(coordinates, typical))
        bounds = np.array([[named.listed[i].low, named.listed[i].high] for i in self._places])
        for side, bound in zip((-1, 1), bounds.reshape(-1, 2).T, strict=True):
            self._values = np.where(self._sides == side, bound, self._values)
        held = np.pad(self._sides != 0, ((0, 0), (0, linear.slopes.shape[1] - len(self._places))))
        factors, count = linear.factors(regression.deviations, held), len(self._places)
        own = factors.of_series[:, :count]
        covariance = own @ own.transpose(0, 2, 1)
        variances = covariance.diagonal(axis1=1, axis2=2)
        deviations = np.sqrt(variances)
        self._correlations = covariance / deviations[:, :, None] / deviations[:, None]
        self._inflation = variances * np.square(factors.column_norms[:, :count])
        self._is_open = (self._inflation > _MOST_INFLATION) | (variances > _LARGEST_VARIANCE)
        self._freedom = float(factors.freedom[: len(regression.model.deviations)].sum())
        errors = deviations * arranged(named.slopes(coordinates), named.slopes(typical))
        self._errors = np.where(self._is_open | (self._freedom < 0.5), np.nan, errors)
        self._is_open &= self._sides == 0
        self.is_at_minimum = factors.remaining <= 1  # A step would stay within the errors.
        self._has_nets = bool(regression.model.terms)

    def _bounds_reached(self, linear: Linearisation, coordinates: Array) -> NDArray[np.intp]:
        """−1 or 1 where an unknown is at its lower or upper bound, and would go on beyond it."""
        residuals, slopes = linear.weighted(self._regression.deviations)
        slopes, sums = slopes[:, : len(self._places)], np.zeros((2, *coordinates.shape))
        np.add.at(sums[0], linear.series, slopes * residuals[:, None])
        np.add.at(sums[1], linear.series, np.square(slopes))
        sums[:, :, self._own :] = sums[:, :, self._own :].sum(1, keepdims=True)
        newton_step = -sums[0] / sums[1].clip(1e-300)
        named = self._regression.model.named
        below = coordinates - as_array(named.low)[self._places]
        above = as_array(named.high)[self._places] - coordinates
        is_low = (below < _NEAR_A_BOUND) & (below < -2 * newton_step)
        is_high = (above < _NEAR_A_BOUND) & (above < 2 * newton_step)
        return is_high.astype(np.intp) - is_low

    def record(self, targets: Sequence[str]) -> dict[str, Any]:
        """The fields of an evaluation."""
        from scipy.special import stdtrit

        regression, model = self._regression, self._regression.model
        named, series = model.named, len(self._series)
        values = as_array(named.values(named.typical))
        errors = np.full(len(values), np.nan)
        freedom = np.full(len(values), max(series - 1, 1.0))
        values[regression.shared] = self._values[0, self._own :]
        errors[regression.shared] = self._errors[0, self._own :]
        freedom[named.places("shared")] = max(self._freedom, 0.5)
        slopes, spreads = as_array(named.slopes(named.typical)), as_array(named.spreads)
        for place in named.places("independent") if series > 2 else ():
            of_mean = slopes[place] * spreads[regression.own.index(place)] / math.sqrt(series)
            errors[place] = _MEDIAN_EFFICIENCY * of_mean
        reach = stdtrit(freedom, 0.975) * errors
        lows = np.maximum(values - reach, [x.low for x in named.listed])
        highs = np.minimum(values + reach, [x.high for x in named.listed])
        shared, is_known = self._names[self._own :], np.isfinite(self._errors[0, self._own :])
        correlations = self._correlations[0, self._own :, self._own :].clip(-1, 1)
        correlations = np.where(is_known & is_known[:, None], correlations, np.nan)
        record = {
            "field_parameters": _by_name(named.names, values),
            "standard_errors": _by_name(named.names, errors),
            "intervals": {
                name: [float(low), float(high)] if np.isfinite(low) else None
                for name, low, high in zip(named.names, lows, highs, strict=True)
            },
            "correlations": {
                name: _by_name(shared, row) for name, row in zip(shared, correlations, strict=True)
            },
        }
        deviations = model.deviations * model.error_units
        deviations *= 1.0 if self._freedom >= 0.5 else math.nan
        record["error_deviations"] = _by_name(targets, as_array(deviations))
        if self._own:
            own, listed = self._names[: self._own], slice(_MOST_LISTED_SERIES)
            record["spreads"] = _by_name(own, spreads * slopes[regression.own])
            for key, table in (("parameters", self._values), ("standard_errors", self._errors)):
                record[f"series_{key}"] = {
                    name: _by_name(self._series[listed], column)
                    for name, column in zip(own, table[listed].T, strict=False)
                }
        return record

    def warnings(self) -> dict[str, str]:
        found = {"at_bound": self._at_bound(), "unidentifiable": self._unidentifiable()}
        return {name: text for name, text in found.items() if text}

    def _at_bound(self) -> str:
        facts = []
        for column, place in enumerate(self._places):
            parameter = self._regression.model.named.listed[place]
            for side, key, bound in ((-1, "min", parameter.low), (1, "max", parameter.high)):
                if (reached := self._sides[:, column] == side).any():
                    where = self._in_series(reached) if column < self._own else ""
                    facts.append(f"{parameter.name} is at its {key} of {bound:g}{where}")
        return "; ".join(facts[:_MOST_NAMED]) + (
            ". The data would take it further, so it has no standard error, and the others' assume "
            "that it is right. Widen the bound, or check the equations."
        ) * bool(facts)

    def _unidentifiable(self) -> str:
        if self._freedom < 0.5 and not self._is_open.any():
            return (
                "There are no more measurements than unknowns, so the fit is exact whatever their "
                "errors, and has no standard errors. Measure more, or give some parameter a number."
            )
        # Which of the unknowns are tied to which others, in each series.
        is_vague = self._is_open | (self._errors > abs(self._values))
        is_tied = (abs(self._correlations) > _HIGH_CORRELATION) | (
            self._is_open[:, None] & self._is_open[:, :, None] & (abs(self._correlations) > 0.1)
        )
        is_tied &= is_vague[:, None] & is_vague[:, :, None]
        starts = [abs(self._regression.model.named.listed[i].start) for i in self._places]
        is_lost = self._is_open | (self._errors > 10 * np.maximum(abs(self._values), starts))
        is_lost &= self._is_open | (np.array(starts) > 0)
        if self._has_nets:
            is_lost |= (self._inflation > 100) & (self._errors > abs(self._values) / 4)
        groups: dict[tuple[int, ...], Mask] = {}
        for series, column in np.argwhere(is_lost | (is_tied.sum(2) > 1)):
            members = tuple(np.union1d(np.flatnonzero(is_tied[series, column]), column).tolist())
            groups.setdefault(members, np.zeros(len(self._series), np.bool_))[series] = True
        facts = [self._describe(members, where) for members, where in groups.items()]
        advice = "Give one a number in its place, or measure something that it changes."
        if any(min(members) < self._own for members in groups):
            advice += " To let series borrow from each other, set `each_series: population`."
        return f"The data {'; and '.join(facts[:_MOST_NAMED])}. {advice}" * bool(facts)

    def _describe(self, members: tuple[int, ...], series: Mask) -> str:
        *others, last = dict.fromkeys(self._names[i] for i in members)
        where = self._in_series(series) if min(members) < self._own else ""
        if others:
            return f"cannot tell {', '.join(others)} and {last} apart{where}"
        if self._has_nets:
            return f"cannot tell {last} from what a net learns{where}"
        return f"say next to nothing of {last}{where}"

    def _in_series(self, chosen: Mask) -> str:
        names = [repr(self._series[i]) for i in np.flatnonzero(chosen).tolist()]
        more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        return f" in the series {', '.join(names[:_MOST_NAMED])}{more}"


def _by_name(names: Sequence[str], numbers: Array) -> dict[str, float | None]:
    pairs = zip(names, numbers.tolist(), strict=True)
    return {name: x if math.isfinite(x) else None for name, x in pairs}
