"""Time series as a dataset: segments to train on, and held-out series to forecast."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from haltode.errors import DataError
from haltode.training.config.sections import DataConfig, ModelConfig
from haltode.training.data.naive import NaiveForecaster
from haltode.training.data.named_files import target_names
from haltode.training.data.series import Series, SeriesReader, ask_if_several, filled, read_series
from haltode.training.data.signature import Clock, Extent, Feature, Scale, Signature
from haltode.training.data.splits import Dataset, RowIndices, SeriesSplit, held_out, hold_out
from haltode.training.data.table import Table
from haltode.training.data.times import (
    Times,
    seconds_in_a_unit,
    times_like_training,
    training_times,
)
from haltode.training.data.windows import Window, windows


def from_tables(
    config: DataConfig, model: ModelConfig, tables: Sequence[Table], random: np.random.Generator
) -> Dataset:
    """Build a dataset from one table, or from a training table and a test table."""
    config = config.model_copy(update={"targets": target_names(config, tables[0])})
    inputs = [tables[0].find(name, "data.inputs") for name in config.inputs]
    if both := [name for name in inputs if name in config.targets]:
        raise DataError(f"{both[0]!r} is in data.inputs and is a target. Keep it in one.")
    assert config.time is not None
    times = training_times(tables[0], config)
    form, seconds = times.form, seconds_in_a_unit(config, times.form)
    every = read_series(SeriesReader(tables[0], config, times, seconds))
    if config.series is None:
        ask_if_several(tables[0], config, every[0])
    tested = [read_series(x) for x in readers_to_test_on(tables, config, times)]
    train, validation, test = divide(every, tested, config, random)
    del every, tested

    signature = _describe(config, train)
    for part in (train, validation, test):
        for place, series in enumerate(part):  # One by one, so that the data is never held twice.
            part[place] = series.standardised(signature)
    segments = _segments(train, model.segment)
    naive = NaiveForecaster([x.times for x in train], [x.states for x in train])

    assert signature.clock is not None
    clock = signature.clock.model_copy(update={"segments": len(segments), "seconds": seconds})
    return Dataset(
        name=config.name,
        source=" and ".join(table.source for table in tables),
        signature=signature.model_copy(
            update={"clock": clock, "notation": tables[0].notation(form)}
        ),
        train=segments,
        test=_scored(test or train, [*train, *validation] if test else [], model, naive),
        validation=_scored(validation, train, model, naive) if validation else None,
        tests_on_train=not test,
        starts=_starts(train, model, config.normalize),
        test_names=tuple(series.name for series in test or train) if config.series else (),
    )


def readers_to_test_on(
    tables: Sequence[Table], config: DataConfig, times: Times
) -> Iterator[SeriesReader]:
    """That of the test table, if there is one. `times` are those of the training table."""
    for table in tables[1:]:
        time = table.find(config.time or "", "data.time")
        later = times_like_training(table, time, times.form, times.values.min())
        yield SeriesReader(table, config, later, seconds_in_a_unit(config, times.form))


def divide(
    series: list[Series],
    tested: list[list[Series]],
    config: DataConfig,
    random: np.random.Generator,
) -> tuple[list[Series], list[Series], list[Series]]:
    """The series to train, validate and test on. `tested` has the test table's, if there is one."""
    if tested:
        train, (test,) = series, tested
    else:
        train, test = _hold_out(series, config.test_fraction, "data.test_fraction", random)
    train, test = train[: config.train_samples], test[: config.test_samples]
    key = "data.validation_fraction"
    return *_hold_out(train, config.validation_fraction, key, random), test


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
    inputs = np.vstack([series.inputs for series in train])
    return Signature(
        task="trajectory",
        shape=[len(config.inputs)],
        features=[Feature(name=name) for name in config.inputs],
        scale=Scale.fit(inputs, config.normalize),
        extent=Extent.fit([*inputs.T, *states.T]),
        targets=config.targets,
        target_scale=Scale.fit(states, config.normalize),
        clock=Clock(time=config.time, series=config.series, origin=origin, unit=unit),
    )


def _time_to_change(train: list[Series], scale: Scale) -> float:
    """Estimate how long the state takes to move by one standard deviation, as the unit of time.

    In that unit dy/dt is near 1. The lag doubles, as neighbouring rows may differ only by noise.
    """
    paths = [(s.times, filled(s.times, scale.apply(s.states))) for s in train]
    lag = 1
    while True:
        span = np.concatenate([t[lag:] - t[:-lag] for t, _ in paths]).mean()
        change = np.sqrt(np.square(np.vstack([y[lag:] - y[:-lag] for _, y in paths])).mean())
        if change >= 0.5 or (lag := 2 * lag) >= max(map(len, train)):
            return float(span / max(change, 0.1))


def _pack(series: Sequence[Series]) -> SeriesSplit:
    times = np.concatenate([one.times for one in series])
    paths = np.column_stack([times, np.vstack([one.inputs for one in series])])
    states = torch.tensor(np.vstack([one.states for one in series]), dtype=torch.float32)
    lengths = torch.tensor([len(one) for one in series])
    return SeriesSplit(torch.tensor(paths), states, lengths=lengths)


def _segments(train: list[Series], length: int | None) -> SeriesSplit:
    """Cut the series up for multiple shooting. A segment's last row is the next one's first."""
    whole = _pack(train)
    ends = whole.lengths.cumsum(0)
    firsts = zip(train, (ends - whole.lengths).tolist(), strict=True)
    parts = [first + _begins(series, length) for series, first in firsts]
    begins = torch.tensor(np.concatenate(parts))
    left = ends.repeat_interleave(torch.tensor([len(part) for part in parts])) - begins
    lengths = left if length is None else left.clamp(max=length + 1)
    followed, stops = lengths < left, lengths.cumsum(0)
    rows = torch.arange(int(stops[-1])) + (begins + lengths - stops).repeat_interleave(lengths)
    targets, own = whole.targets[rows], torch.arange(len(begins))
    targets[stops[followed] - 1] = torch.nan  # A shared row is scored in the later segment.
    links = torch.stack([own, torch.where(followed, own + 1, -1)], 1)
    return SeriesSplit(whole.inputs[rows], targets, links, lengths=lengths)


def _begins(series: Series, length: int | None) -> RowIndices:
    return np.arange(0, len(series) - 1, length or len(series))


def _starts(train: list[Series], model: ModelConfig, normalized: bool) -> Tensor:
    """Guess the state at which each segment begins, as (segments, 1 or 2, targets).

    A network's unmeasured entries begin as the measured ones were a little earlier: a delay
    embedding, which tells a rise from a fall. A sinusoid of frequency ω takes about 1 / ω to
    change, so π / 2 of those is a quarter of its period.
    """
    delays = [0.0]
    if model.field == "mlp" and model.augment:
        change = 1.0  # which normalizing has made the unit of time
        if not normalized:
            change = _time_to_change(train, Scale.fit(np.vstack([x.states for x in train])))
        delays.append(np.pi / 2 * change)
    guesses = []
    for series in train:
        times = series.times[_begins(series, model.segment), None] - delays
        columns = filled(series.times, series.states).T
        guesses.append(np.stack([np.interp(times, series.times, x) for x in columns], 2))
    return torch.tensor(np.concatenate(guesses)).float()


def _case(series: Series, past: Series | None, model: ModelConfig) -> tuple[Series, Window]:
    """A held-out series with all that was measured before it, and the window that forecasts it.

    Without a past, it is given its own first rows, and at least half are left to score.
    """
    past = past if past and continues(series, past) else None
    if past and (past := past[: past.times.searchsorted(series.times[0])]).is_measured:
        size = past.states.shape[1] + model.augment
        *_, latest = windows(past.times, past.states, model.start_rows, size)
        return past.then(series), latest._replace(end=len(past) + len(series))
    rows = np.flatnonzero(np.isfinite(series.states).any(1))
    given = rows[: max(1, min(model.start_rows, len(rows) // 2))].max(initial=0) + 1
    return series, Window(0, 0, int(given), len(series))


def continues(series: Series, past: Series) -> bool:
    """Whether the series begins where the other ends. A test file's may only share its name."""
    return bool(0 <= series.times[0] - past.times[-1] <= 2 * np.diff(past.times).max(initial=0))


def to_forecast(cases: Sequence[tuple[Series, Window]]) -> SeriesSplit:
    """Batch windows. The rows that one is given are `known`, and are not among its targets."""
    packed = _pack([series[w.begin : w.end] for series, w in cases])
    masks = [np.arange(w.begin, w.end) < w.given for _, w in cases]
    states, given = packed.targets, torch.tensor(np.concatenate(masks))[:, None]
    return replace(
        packed, targets=states.where(~given, torch.nan), known=states.where(given, torch.nan)
    )


def _scored(
    held: Sequence[Series], earlier: Sequence[Series], model: ModelConfig, naive: NaiveForecaster
) -> SeriesSplit:
    """Batch held-out series with their naive forecasts. One may continue an `earlier` one."""
    names, pasts = {series.name for series in held}, dict[str, Series]()
    for part in earlier:  # A series' end may be among them too, as the validation split.
        if part.name in names:
            pasts[part.name] = pasts[part.name].then(part) if part.name in pasts else part
    cases = [_case(series, pasts.get(series.name), model) for series in held]
    guesses = [naive(series.times, series.states[: w.given])[w.begin :] for series, w in cases]
    return replace(to_forecast(cases), naive=torch.tensor(np.concatenate(guesses)).float())
