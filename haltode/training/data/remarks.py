"""What a user should know of the rows that a model is given: what is filled in, or far outside."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltode.training.data.signature import Extent, Numbers, Scale
from haltode.training.data.table import Table
from haltode.training.records import counted

_FAR = "Far outside the training data"
_MOST_NAMED = 5
_BELOW_THE_LEAST, _BELOW_THE_GREATEST = 20, 200


class Remarks:
    """Gathers a note for each row, and sums them up in the table's notices."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.reasons: dict[int, str] = {}  # why a row has no prediction
        self._marked: dict[str, dict[str, NDArray[np.intp]]] = defaultdict(dict)
        self._examples: dict[str, str] = {}

    def check(self, name: str, values: Numbers, lows: list[float], highs: list[float]) -> None:
        """Note the values that lie far outside the range that each column had in training."""
        low, high = np.array(lows), np.array(highs)
        # A mass in kg, after training in g, is near 0, which may be within the range's width.
        tiny = np.minimum(np.maximum(low / _BELOW_THE_LEAST, high / _BELOW_THE_GREATEST), low / 2)
        floor = np.where(low > 0, np.maximum(tiny, low - (high - low)), low - (high - low))
        far = (values < floor) | (values > high + (high - low))
        if self._add(_FAR, name, far):
            row, column = np.unravel_index(far.argmax(), far.shape)
            self._examples[name] = (
                f" Row {self.table.rows[row]} has {values[row, column]:.6g} for {name!r}, which in "
                f"training ran from about {low[column]:.4g} to {high[column]:.4g}. Check its unit."
            )

    def check_pixels(self, images: NDArray[Any], mean: float, std: float) -> None:
        """Pixels from 0 to 1 are easily given for pixels from 0 to 255, or the other way round."""
        here, trained = max(float(images.max()), -float(images.min())), abs(mean) + 2 * std
        if here and not trained / _BELOW_THE_LEAST < here < trained * _BELOW_THE_LEAST:
            self.table.note(
                f"The pixels reach {here:.4g}, and in training about {trained:.4g}, so they are "
                "far outside the training data. Check their scale."
            )

    def filled_in(self, name: str, values: Numbers, how: str) -> None:
        self._add(f"Filled in {how}", name, np.isnan(values))

    def take_over(self, on_places: "Remarks", count: int) -> None:
        """Enter the remarks on places as those of their samples, each of which has `count`."""
        for place, reason in on_places.reasons.items():
            self.reasons.setdefault(place // count, reason)
        for what, columns in on_places._marked.items():
            self._marked[what] = {name: np.unique(x // count) for name, x in columns.items()}
        self._examples |= on_places._examples

    def _add(self, what: str, name: str, marked: NDArray[np.bool_]) -> bool:
        if found := bool(marked.any()):
            self._marked[what][name] = np.flatnonzero(marked.any(1))
        return found

    def _of_predicted_rows(self) -> Iterator[tuple[str, dict[str, NDArray[np.intp]]]]:
        predicted = np.ones(len(self.table), np.bool_)
        predicted[list(self.reasons)] = False
        for what, columns in self._marked.items():
            kept = {name: x[predicted[x]] for name, x in columns.items() if predicted[x].any()}
            if kept:
                yield what, kept

    def notes(self) -> list[str | None]:
        """For each row, why it has no prediction, or else what to beware of."""
        notes: list[str | None] = [None] * len(self.table)
        for what, columns in self._of_predicted_rows():
            names = defaultdict(list)
            for name, rows in columns.items():
                for row in rows.tolist():
                    names[row].append(repr(name))
            for row, own in names.items():
                notes[row] = f"{notes[row] or ''} {what}: {_listed(own)}.".strip()
        for row, reason in self.reasons.items():
            notes[row] = reason
        return notes

    def notices(self) -> list[str]:
        table, notices = self.table, list(self.table.notices)
        if len(gaps := np.flatnonzero(np.diff(table.rows) > 1)) and not table.reading.skip_rows:
            notices.append(
                f"Row {table.rows[gaps[0]] + 1} of {table.source} has no data, and so no entry "
                "among the predictions. Match them to the rows by their numbers."
            )
        if self.reasons:
            first = min(self.reasons)
            notices.append(
                f"There is no prediction for {counted(len(self.reasons), 'row')} of "
                f"{len(table):,}. The first is row {table.rows[first]}: {self.reasons[first]}"
            )
        for what, columns in self._of_predicted_rows():
            each = [f"{name!r} in {counted(len(x), 'row')}" for name, x in columns.items()]
            example = self._examples[next(iter(columns))] if what == _FAR else ""
            notices.append(f"{what}: {_listed(each)}.{example}")
        return notices


def known_extent(extent: Extent | None, scale: Scale | None) -> Extent | None:
    """For a model that was saved without its extent, take two standard deviations each way."""
    if extent is not None or scale is None:
        return extent
    mean, std = np.array(scale.mean), np.array(scale.std)
    reach = np.where((mean == 0) & (std == 1), np.inf, 2 * std)  # That was never measured.
    return Extent(low=(mean - reach).tolist(), high=(mean + reach).tolist())


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + f", and {more:,} more" * (more > 0)
