"""The naive forecasts that a trajectory has to beat: the last value, and the last cycle."""

from collections.abc import Sequence

import numpy as np

from haltode.training.data.signature import Numbers

NAMES = ("the last value", "the last cycle")

_JITTER = 0.12  # of a step. Times this near to a grid are on it, as the calendar's months are.
_FINER = 4  # grid points to a step, for times that are on no grid
_MOST_SERIES, _MOST_POINTS_PER_ROW, _FREE_POINTS = 200, 16, 1 << 14
_LEAST_RISE, _NEAR_TIE = 0.1, 0.2


class NaiveForecaster:
    """Finds each column's period in the training series, and repeats what went before a forecast.

    Args:
        times, states: Of each training series, with NaN where a state was not measured.
    """

    def __init__(self, times: Sequence[Numbers], states: Sequence[Numbers]) -> None:
        times, states = times[:_MOST_SERIES], states[:_MOST_SERIES]
        gaps = np.concatenate([np.diff(own) for own in times])
        usual = gaps[gaps < 1.5 * np.median(gaps)]
        self._step, self._means = float(usual.mean()), np.nanmean(np.vstack(states), 0)
        self._on_grid = self._is_on_grid(gaps)
        ticks = [self._ticks(own) for own in times]
        self._periods = [
            _period(ticks, [own[:, column] for own in states], 1 if self._on_grid else 1 / _FINER)
            for column in range(len(self._means))
        ]

    def __call__(self, times: Numbers, known: Numbers) -> Numbers:
        """Both forecasts from the states of the first rows, as (rows, 2, columns).

        A column without a whole cycle has its last value, and one without any its training mean.
        """
        ticks, found = self._ticks(times), np.tile(self._means, (len(times), len(NAMES), 1))
        for column, period in enumerate(self._periods):
            if not (given := np.isfinite(known[:, column])).any():
                continue
            at, values = ticks[: len(known)][given], known[given, column]
            found[:, :, column] = values[-1]
            if period is not None and at[-1] - at[0] + 1 >= period:
                found[:, 1, column] = _last_cycle(ticks, at, values, period, self._on_grid)
        return found

    def _is_on_grid(self, gaps: Numbers) -> bool:
        steps = gaps / self._step
        return bool((abs(steps - steps.round().clip(1)) < _JITTER).all())

    def _ticks(self, times: Numbers) -> Numbers:
        """The times in steps from the first: whole numbers, if they are on a grid."""
        steps = (gaps := np.diff(times)) / self._step
        if self._on_grid and self._is_on_grid(gaps):
            steps = steps.round()
        return np.concatenate([[0], steps.cumsum()])


def _last_cycle(
    ticks: Numbers, at: Numbers, values: Numbers, period: float, on_grid: bool
) -> Numbers:
    """The latest measurement at each tick's phase, or else the line between its neighbours."""
    earlier = ticks - period * np.ceil((ticks - at[-1]) / period).clip(0)
    found = np.interp(earlier, at, values)
    if on_grid:
        phases, latest = np.unique(at[::-1] % period, return_index=True)
        places = phases.searchsorted(ticks % period).clip(max=len(phases) - 1)
        found = np.where(phases[places] == ticks % period, values[::-1][latest[places]], found)
    return found


def _period(ticks: Sequence[Numbers], columns: Sequence[Numbers], spacing: float) -> float | None:
    """The lag at which the autocorrelation peaks, once each series' trend is taken out.

    A multiple of the period may peak a little higher, so the first of the near ties is taken.
    """
    spectra = []
    for times, column in zip(ticks, columns, strict=True):
        at, values = times[measured := np.isfinite(column)], column[measured]
        if len(at) < 4:
            continue
        most = _MOST_POINTS_PER_ROW * len(at) + _FREE_POINTS
        grid = np.arange(max(at[0], at[-1] - most * spacing), at[-1] + spacing / 2, spacing)
        values = values - np.polynomial.Polynomial.fit(at, values, 1)(at)
        # Across a long gap, a line between its ends would pass for a slow cycle.
        gaps = np.diff(at)
        in_gap = (gaps > 8 * np.median(gaps))[(at.searchsorted(grid) - 1).clip(0, len(gaps) - 1)]
        resampled = np.where(in_gap, 0, np.interp(grid, at, values))
        spectra.append(abs(np.fft.rfft(resampled, 2 * len(grid))) ** 2)
    sums = np.zeros(max(map(len, spectra), default=1))
    for spectrum in spectra:
        sums[: len(spectrum) - 1] += np.fft.irfft(spectrum)[: len(spectrum) - 1]
    # A peak is measured from the deepest trough before it, since a curved trend lifts them all.
    lags, rises = np.arange(1, 2 * len(sums) // 3), sums - np.minimum.accumulate(sums)
    peaks = lags[(sums[lags] > sums[lags - 1]) & (sums[lags] >= sums[lags + 1])]
    if not len(peaks := peaks[rises[peaks] > _LEAST_RISE * sums[0]]):
        return None
    highest = peaks[sums[peaks].argmax()]
    ties = peaks[sums[peaks] >= sums[highest] - _NEAR_TIE * rises[highest]]
    first = ties[ties < 1.5 * ties[0]]  # Noise splits one peak into several.
    return float(first[sums[first].argmax()] * spacing)
