"""Reading irregular time series, with gaps, from a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from haltode.errors import DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data.features import THE_MODEL
from haltode.training.data.signature import Numbers, Signature
from haltode.training.data.splits import RowIndices
from haltode.training.data.table import Table, spelling
from haltode.training.data.times import Times, times_like_training
from haltode.training.data.windows import long_pauses
from haltode.training.records import counted

_HALF_A_DAY = 12 * 3600
_JUMP = 5  # times the mean change from row to row
_LEAST_RUN = 3  # rows


@dataclass(frozen=True)
class Series:
    name: str  # empty if no column names it
    rows: RowIndices  # its rows' indices in the table
    times: Numbers
    inputs: Numbers
    states: Numbers  # NaN where it was not measured

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self.name, *(array[part] for array in self._arrays))

    @property
    def _arrays(self) -> list[NDArray[Any]]:
        return [self.rows, self.times, self.inputs, self.states]

    @property
    def is_measured(self) -> bool:
        return bool(np.isfinite(self.states).any())

    def then(self, later: Self) -> Self:
        pairs = zip(self._arrays, later._arrays, strict=True)
        return type(self)(self.name, *map(np.concatenate, pairs))

    def standardised(self, signature: Signature) -> Self:
        clock, scale, target_scale = signature.clock, signature.scale, signature.target_scale
        assert clock is not None and scale is not None and target_scale is not None
        return type(self)(
            name=self.name,
            rows=self.rows,
            times=(self.times - clock.origin) / clock.unit,
            inputs=scale.apply(self.inputs),
            states=target_scale.apply(self.states),
        )


@dataclass(frozen=True)
class SeriesReader:
    """A table's columns, and the rows of each of its series.

    Attributes:
        seconds: What the times are divided by.
        reasons: When predicting. A series that cannot be used is then no error: each of its rows is
            entered here, with the cause.
    """

    table: Table
    config: DataConfig
    timing: Times
    seconds: float = 1.0
    reasons: dict[int, str] | None = None

    @classmethod
    def like_training(
        cls, signature: Signature, config: DataConfig, table: Table, reasons: dict[int, str]
    ) -> Self:
        """For a trained model. The series column is optional."""
        clock, notation = signature.clock, signature.notation
        assert clock is not None and signature.features is not None
        columns = {
            "time": clock.time,
            "series": clock.series,
            "targets": signature.targets,
            "inputs": [feature.name for feature in signature.features],
        }
        time, form = table.find(clock.time, THE_MODEL), notation.times if notation else None
        times = times_like_training(table, time, form, clock.origin * clock.seconds)
        return cls(table, config.model_copy(update=columns), times, clock.seconds, reasons)

    @property
    def is_predicting(self) -> bool:
        return self.reasons is not None

    @cached_property
    def time(self) -> str:
        """The column of times."""
        return self._find(self.config.time or "", "data.time")

    @cached_property
    def times(self) -> Numbers:
        return self.timing.values / self.seconds

    def _find(self, name: str, key: str) -> str:
        return self.table.find(name, THE_MODEL if self.is_predicting else key)

    def refuse(self, name: str, rows: RowIndices, problem: str, at_fault: int = 0) -> None:
        if self.reasons is None:
            raise self.table.error(name, rows[at_fault], problem)
        self.reasons.update(dict.fromkeys(rows.tolist(), f"In column {name!r}, {problem}"))

    def columns(self, key: str, names: Sequence[str]) -> Numbers:
        table, found = self.table, [self._find(name, key) for name in names]
        if wide := [name for name in found if table.shape(name) not in ((), (1,))]:
            raise DataError(
                f"{wide[0]!r} in {table.source} has several numbers in a row. A time series needs "
                "a row for each time and a column for each quantity."
            )
        return np.hstack([np.empty((len(table), 0)), *map(table.numbers, found)])

    def groups(self) -> Iterator[tuple[str, RowIndices]]:
        """Each series' name and rows, by time. Rows at one time stay in the table's order."""
        table, config, times = self.table, self.config, self.timing.values
        owners = np.zeros(len(table), np.intp)
        names: Sequence[str] = [""]
        if config.series is not None and (not self.is_predicting or table.matching(config.series)):
            name = table.find(config.series, "data.series")
            names, owners = _owners(table, name, times, config.case_sensitive)
            if len(unnamed := np.flatnonzero(owners < 0)):
                self.refuse(name, unnamed, "the series is not named. Repeat it in every row.")
        order = np.lexsort((times, owners))
        order = order[owners[order] >= 0]
        for rows in filter(len, np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)):
            yield names[owners[rows[0]]], rows

    def keeps_to_one_day(self, rows: RowIndices) -> bool:
        """Refuses clock times that do not."""
        if self.timing.form == "clock" and (
            midnight := _midnight(self.timing.values[np.sort(rows)])
        ):
            problem = "the clock seems to pass midnight. Write the date too, or else sort the rows."
            self.refuse(self.time, np.sort(rows), problem, midnight)
            return False
        return True


def read_series(reader: SeriesReader) -> list[Series]:
    """A trajectory's series, with the gaps in their inputs filled by interpolation."""
    table, config, times, refuse = reader.table, reader.config, reader.times, reader.refuse
    states = reader.columns("data.targets", config.targets)
    inputs, found = reader.columns("data.inputs", config.inputs), []
    for name, rows in reader.groups():
        if len(same := np.flatnonzero(np.diff(times[rows]) == 0)):
            one, other = (table.rows[row] for row in rows[same[0] : same[0] + 2])
            clash = f"row {one} has the same time as row {other}. Merge the two, or "
            if reader.is_predicting and config.series:
                clash += f"tell their series apart in the column {config.series!r}."
            elif reader.is_predicting:
                clash += "predict each series by itself."
            else:
                clash += "name the column that tells series apart in data.series."
            refuse(reader.time, rows, clash, same[0] + 1)
        elif not reader.keeps_to_one_day(rows):
            continue
        elif len(rows) < 2:
            refuse(reader.time, rows, "this series has one row, and needs at least two.")
        elif np.isnan(states[rows]).all():
            refuse(config.targets[0], rows, "this series has no measured state.")
        elif (empty := np.isnan(inputs[rows]).all(0)).any():
            refuse(config.inputs[empty.argmax()], rows, "this series has no value.")
        else:
            drive = filled(times[rows], inputs[rows], hold=config.interpolation == "hold")
            found.append(Series(name, rows, times[rows], drive, states[rows]))
    return found


def _owners(
    table: Table, name: str, times: Numbers, case_sensitive: bool
) -> tuple[Sequence[str], RowIndices]:
    """The series' names, and each row's place among them or −1.

    Names that are spelled alike are one series, unless they share a time.
    """
    text = table.text(name)
    unnamed = np.array([not value for value in text.values])[text.codes]
    firsts: dict[str, int] = {}
    alike = [firsts.setdefault(spelling(x, case_sensitive), i) for i, x in enumerate(text.values)]
    if len(firsts) == len(alike):
        return text.values, np.where(unnamed, -1, text.codes.astype(np.intp))
    merged = np.array(alike)[text.codes]
    pairs, counts = np.unique(np.column_stack([merged, times]), axis=0, return_counts=True)
    clashing = set(pairs[counts > 1, 0].tolist())
    for apart, verdict in ((False, "one series"), (True, "two series, since they share a time")):
        if found := [i for i, x in enumerate(alike) if i != x and (x in clashing) == apart]:
            pair = f"{text.values[alike[found[0]]]!r} and {text.values[found[0]]!r}"
            table.note(f"In {name!r}, {pair} are taken as {verdict}.")
    owners = np.where(np.isin(merged, list(clashing)), text.codes, merged)
    return text.values, np.where(unnamed, -1, owners)


def _midnight(times: Numbers) -> int | None:
    """Where clock times pass midnight. Sorting those would put the morning before its evening."""
    steps = np.diff(times)
    jumps = abs(steps) > _HALF_A_DAY
    if jumps.any() and steps.min() < 0 and times.max() < 2 * _HALF_A_DAY:
        return int(jumps.argmax()) + 1
    return None


def filled(times: Numbers, values: Numbers, hold: bool = False) -> Numbers:
    """Interpolate the missing entries of `values`. An empty column becomes zeros."""
    if not np.isnan(values).any():
        return values
    whole = np.zeros_like(values)
    for column, out in zip(values.T, whole.T, strict=True):
        if (present := ~np.isnan(column)).any() and hold:
            out[:] = column[present][np.maximum(present.cumsum() - 1, 0)]
        elif present.any():
            out[:] = np.interp(times, times[present], column[present])
    return whole


def ask_if_several(table: Table, config: DataConfig, series: Series) -> None:
    """Runs on different dates make one series, if no column is named that tells them apart."""
    pauses = long_pauses(series.times)
    changes = abs(np.diff(filled(series.times, series.states), axis=0))
    jumps = np.flatnonzero((changes > _JUMP * changes.mean(0)).any(1)) + 1
    if not len(breaks := np.union1d(pauses, jumps)):
        return
    fact = f"The data is 1 series of {len(series):,} rows"
    used = [*config.targets, *config.inputs, config.time or ""]
    others = set(table.columns).difference(*map(table.matching, used))
    for name in filter(others.__contains__, table.columns):
        cuts = _where_runs_begin(table, name, series)
        if len(cuts) and np.isin(cuts, breaks).mean() >= 0.5:
            table.note(
                f"{fact}. Are the {len(cuts) + 1:,} values of {name!r} separate runs? If so, set "
                "data.series to that column."
            )
            return
    paused = np.diff(series.times)[pauses - 1].sum()
    if paused > np.ptp(series.times) / 2 and len(series) >= _LEAST_RUN * (len(pauses) + 1):
        table.note(
            f"{fact}, with {counted(len(pauses), 'long pause')}. Are these separate runs? If so, "
            "add a column that names each, and set data.series to it."
        )


def _where_runs_begin(table: Table, name: str, series: Series) -> RowIndices:
    """Where the column changes, if each of its values has one stretch of several rows."""
    try:
        codes = table.text(name).codes[series.rows]
    except DataError:  # A column that is not used need not be readable.
        return np.empty(0, np.intp)
    cuts = np.flatnonzero(codes[1:] != codes[:-1]) + 1
    is_runs = len(cuts) + 1 == len(np.unique(codes)) <= len(series) / _LEAST_RUN
    return cuts if is_runs else cuts[:0]
