"""Irregular time series, with gaps, as segments to train on and whole series to forecast."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from haltode.errors import DataError
from haltode.training.config.sections import DataConfig, ModelConfig
from haltode.training.data.features import THE_MODEL
from haltode.training.data.naive import NaiveForecaster
from haltode.training.data.named_files import target_names
from haltode.training.data.signature import Clock, Feature, Numbers, Scale, Signature, TimeForm
from haltode.training.data.splits import Dataset, RowIndices, SeriesSplit, held_out, hold_out
from haltode.training.data.table import Table, spelling
from haltode.training.data.times import Times, read_times, times_like_training

_HALF_A_DAY = 12 * 3600


@dataclass(frozen=True)
class Series:
    rows: RowIndices  # its rows' indices in the table
    times: Numbers
    inputs: Numbers
    states: Numbers  # NaN where it was not measured

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> Self:
        return type(self)(*(x[part] for x in vars(self).values()))

    def standardised(self, signature: Signature) -> Self:
        clock, scale, target_scale = signature.clock, signature.scale, signature.target_scale
        assert clock is not None and scale is not None and target_scale is not None
        times = (self.times - clock.origin) / clock.unit
        return type(self)(
            self.rows, times, scale.apply(self.inputs), target_scale.apply(self.states)
        )


def read_series(
    table: Table, config: DataConfig, timing: Times, named_by: str | None = None
) -> list[Series]:
    """Split a table into series sorted by time, and fill gaps in the inputs by interpolation."""

    def columns(key: str, names: Sequence[str]) -> Numbers:
        found = [table.find(name, named_by or f"data.{key}") for name in names]
        if wide := [name for name in found if table.shape(name) not in ((), (1,))]:
            raise DataError(
                f"{wide[0]!r} in {table.source} has several numbers in a row. A time series needs "
                "a row for each time and a column for each quantity."
            )
        return np.hstack([np.empty((len(table), 0)), *map(table.numbers, found)])

    assert config.time is not None
    states, inputs = columns("targets", config.targets), columns("inputs", config.inputs)
    times, time = timing.values, table.find(config.time, named_by or "data.time")
    owners = np.zeros(len(table), np.intp)
    if config.series is not None and (named_by is None or table.matching(config.series)):
        name = table.find(config.series, "data.series")
        owners = _owners(table, name, times, config.case_sensitive)
    order, found = np.lexsort((times, owners)), []
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        if len(rows) < 2:
            raise table.error(time, rows[0], "this series has one row, and needs at least two.")
        if len(same := np.flatnonzero(np.diff(times[rows]) == 0)):
            raise table.error(
                *(time, rows[same[0] + 1]),
                f"row {table.rows[rows[same[0]]]} has the same time. Merge the two, or name the "
                "column that tells series apart in data.series.",
            )
        if timing.form == "clock":
            _check_midnight(table, time, times, np.sort(rows))
        if np.isnan(states[rows]).all():
            raise table.error(config.targets[0], rows[0], "this series has no measured state.")
        if (empty := np.isnan(inputs[rows]).all(0)).any():
            raise table.error(config.inputs[empty.argmax()], rows[0], "this series has no value.")
        filled = _filled(times[rows], inputs[rows], hold=config.interpolation == "hold")
        found.append(Series(rows, times[rows], filled, states[rows]))
    return found


def _owners(table: Table, name: str, times: Numbers, case_sensitive: bool) -> RowIndices:
    """Each row's series. Names that are spelled alike are one, unless they share a time."""
    text = table.text(name)
    if "" in text.values:
        row = text.first_row(text.values.index(""))
        raise table.error(name, row, "the series is not named. Repeat it in every row.")
    firsts: dict[str, int] = {}
    alike = [firsts.setdefault(spelling(x, case_sensitive), i) for i, x in enumerate(text.values)]
    if len(firsts) == len(alike):
        return text.codes
    merged = np.array(alike)[text.codes]
    pairs, counts = np.unique(np.column_stack([merged, times]), axis=0, return_counts=True)
    clashing = set(pairs[counts > 1, 0].tolist())
    for apart, verdict in ((False, "one series"), (True, "two series, since they share a time")):
        if found := [i for i, x in enumerate(alike) if i != x and (x in clashing) == apart]:
            pair = f"{text.values[alike[found[0]]]!r} and {text.values[found[0]]!r}"
            table.note(f"In {name!r}, {pair} are taken as {verdict}.")
    return np.where(np.isin(merged, list(clashing)), text.codes, merged)


def _check_midnight(table: Table, name: str, times: Numbers, rows: RowIndices) -> None:
    """Sorting clock times that pass midnight would put the morning before its evening."""
    steps = np.diff(times[rows])
    jumps = abs(steps) > _HALF_A_DAY
    if jumps.any() and steps.min() < 0 and times[rows].max() < 2 * _HALF_A_DAY:
        raise table.error(
            *(name, rows[jumps.argmax() + 1]),
            "the clock seems to pass midnight. Write the date too, or else sort the rows.",
        )


def _filled(times: Numbers, values: Numbers, hold: bool = False) -> Numbers:
    """Interpolate the missing entries of `values`. An empty column becomes zeros."""
    filled = np.zeros_like(values)
    for column, out in zip(values.T, filled.T, strict=True):
        if (present := ~np.isnan(column)).any() and hold:
            out[:] = column[present][np.maximum(present.cumsum() - 1, 0)]
        elif present.any():
            out[:] = np.interp(times, times[present], column[present])
    return filled


def from_tables(
    config: DataConfig, model: ModelConfig, tables: Sequence[Table], random: np.random.Generator
) -> Dataset:
    """Build a dataset from one table, or from a training table and a test table."""
    config = config.model_copy(update={"targets": target_names(config, tables[0])})
    inputs = [tables[0].find(name, "data.inputs") for name in config.inputs]
    if both := [name for name in inputs if name in config.targets]:
        raise DataError(f"{both[0]!r} is in data.inputs and is a target. Keep it in one.")
    assert config.time is not None
    asked: TimeForm | None = None if config.time_format == "auto" else config.time_format
    times = read_times(tables[0], tables[0].find(config.time, "data.time"), asked)
    train = read_series(tables[0], config, times)
    form = asked if asked and times.form == "date" and asked != "number" else times.form
    if len(tables) > 1:
        time = tables[1].find(config.time, "data.time")
        later = times_like_training(tables[1], time, form, times.values.min())
        test = read_series(tables[1], config, later)
    else:
        train, test = _hold_out(train, config.test_fraction, "data.test_fraction", random)
    train, test = train[: config.train_samples], test[: config.test_samples]
    key = "data.validation_fraction"
    train, validation = _hold_out(train, config.validation_fraction, key, random)

    signature = _describe(config, train)
    train, validation, test = (
        [series.standardised(signature) for series in part] for part in (train, validation, test)
    )
    segments, starts = _segments(train, model.segment)
    naive = NaiveForecaster([one.times for one in train], [one.states for one in train])
    assert signature.clock is not None
    clock = signature.clock.model_copy(update={"segments": len(segments)})
    return Dataset(
        *(config.name, " and ".join(table.source for table in tables)),
        signature.model_copy(update={"clock": clock, "notation": tables[0].notation(form)}),
        train=segments,
        test=_scored(test or train, model.start_rows, naive),
        validation=_scored(validation, model.start_rows, naive) if validation else None,
        tests_on_train=not test,
        starts=starts,
        test_names=_names(tables[-1], config.series, test or train) if config.series else (),
    )


def _names(table: Table, column: str, series: list[Series]) -> tuple[str, ...]:
    names, codes = table.text(table.find(column, "data.series"))
    return tuple(names[codes[one.rows[0]]] for one in series)


def _hold_out(
    series: list[Series], fraction: float, key: str, random: np.random.Generator
) -> tuple[list[Series], list[Series]]:
    """Hold out whole series if there are several, and otherwise the end of the only one."""
    if len(series) > 1:
        stay, leave = hold_out(np.arange(len(series)), fraction, key, random)
        return [series[i] for i in stay], [series[i] for i in leave]
    count = held_out(len(only := series[0]), fraction, key, least=2)
    return ([only[:-count]], [only[-count:]]) if count else (series, [])


def _describe(config: DataConfig, train: list[Series]) -> Signature:
    states = np.vstack([series.states for series in train])
    if (empty := np.isnan(states).all(0)).any():
        raise DataError(
            f"{config.targets[empty.argmax()]!r} is never measured in training. Take it out of "
            "data.targets; model.augment adds states that are not measured."
        )
    assert config.time is not None
    origin, unit = float(min(series.times[0] for series in train)), 1.0
    if config.normalize:
        unit = _time_to_change(train, Scale.fit(states))
    return Signature(
        task="trajectory",
        shape=[len(config.inputs)],
        features=[Feature(name=name) for name in config.inputs],
        scale=Scale.fit(np.vstack([series.inputs for series in train]), config.normalize),
        targets=config.targets,
        target_scale=Scale.fit(states, config.normalize),
        clock=Clock(time=config.time, series=config.series, origin=origin, unit=unit),
    )


def _time_to_change(train: list[Series], scale: Scale) -> float:
    """Estimate how long the state takes to move by one standard deviation, as the unit of time.

    In that unit dy/dt is near 1. The lag doubles, as neighbouring rows may differ only by noise.
    """
    paths = [(s.times, _filled(s.times, scale.apply(s.states))) for s in train]
    lag = 1
    while True:
        span = np.concatenate([t[lag:] - t[:-lag] for t, _ in paths]).mean()
        change = np.sqrt(np.square(np.vstack([y[lag:] - y[:-lag] for _, y in paths])).mean())
        if change >= 0.5 or (lag := 2 * lag) >= max(map(len, train)):
            return float(span / max(change, 0.1))


def _pack(series: Sequence[Series], **more: Tensor) -> SeriesSplit:
    times = np.concatenate([one.times for one in series])
    paths = np.column_stack([times, np.vstack([one.inputs for one in series])])
    states = torch.tensor(np.vstack([one.states for one in series]), dtype=torch.float32)
    lengths = torch.tensor([len(one) for one in series])
    return SeriesSplit(torch.tensor(paths), states, lengths=lengths, **more)


def _segments(train: list[Series], length: int | None) -> tuple[SeriesSplit, Tensor]:
    """Cut the series up for multiple shooting. Also returns a guess of each segment's start."""
    pieces: list[Series] = []
    links, starts = [], []
    for series in train:
        guess, step = _filled(series.times, series.states), length or len(series)
        for begin in range(0, len(series) - 1, step):
            piece, followed = series[begin : begin + step + 1], begin + step + 1 < len(series)
            if followed:  # The last row is also the next segment's first, and is scored only there.
                blank = np.full_like(piece.states[:1], np.nan)
                piece = replace(piece, states=np.vstack([piece.states[:-1], blank]))
            links.append((len(pieces), len(pieces) + 1 if followed else -1))
            pieces.append(piece)
            starts.append(guess[begin])
    return _pack(pieces, links=torch.tensor(links)), torch.tensor(np.stack(starts)).float()


def whole(series: Sequence[Series], firsts: Sequence[int]) -> SeriesSplit:
    """Batch series to forecast. Series i has `firsts[i]` measured rows given and not scored."""
    packed, masks = _pack(series), []
    for one, count in zip(series, firsts, strict=True):
        measured = np.isfinite(one.states).any(1)
        masks.append(measured & (measured.cumsum() <= count))
    states, given = packed.targets, torch.tensor(np.concatenate(masks))[:, None]
    return replace(
        packed, targets=states.where(~given, torch.nan), known=states.where(given, torch.nan)
    )


def _scored(series: Sequence[Series], start_rows: int, naive: NaiveForecaster) -> SeriesSplit:
    """Batch series for evaluation, leaving at least half of each one's measurements to score."""
    measured = [int(np.isfinite(one.states).any(1).sum()) for one in series]
    split = whole(series, [max(1, min(start_rows, count // 2)) for count in measured])
    assert split.known is not None
    given = split.known.split(split.lengths.tolist())
    guesses = [naive(one.times, x.numpy()) for one, x in zip(series, given, strict=True)]
    return replace(split, naive=torch.tensor(np.concatenate(guesses), dtype=torch.float32))


def series_for(signature: Signature, config: DataConfig, table: Table) -> list[Series]:
    """Read and standardise series for a trained model. The series column is optional."""
    assert signature.clock is not None and signature.features is not None
    columns = {
        "time": signature.clock.time,
        "series": signature.clock.series,
        "targets": signature.targets,
        "inputs": [feature.name for feature in signature.features],
    }
    time, form = table.find(signature.clock.time, THE_MODEL), None
    if signature.notation is not None:
        form = signature.notation.times
    times = times_like_training(table, time, form, signature.clock.origin)
    found = read_series(table, config.model_copy(update=columns), times, THE_MODEL)
    return [series.standardised(signature) for series in found]
