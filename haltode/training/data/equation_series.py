"""Time series for equations: each is solved whole from t0, with its own constants and doses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from haltode.errors import DataError
from haltode.training.config.equations import specify
from haltode.training.config.sections import DataConfig, ModelConfig
from haltode.training.data.equation_columns import Outline, fit_to
from haltode.training.data.naive import NaiveForecaster
from haltode.training.data.named_files import target_names
from haltode.training.data.series import Series, SeriesReader, filled
from haltode.training.data.series_splits import continues, divide, readers_to_test_on
from haltode.training.data.signature import (
    Clock,
    EquationData,
    Extent,
    Feature,
    Numbers,
    Scale,
    Signature,
)
from haltode.training.data.splits import Dataset, RowIndices, SeriesSplit
from haltode.training.data.table import Table, spelling
from haltode.training.data.times import seconds_in_a_unit, training_times
from haltode.training.records import counted


@dataclass(frozen=True)
class EquationsDataset(Dataset):
    """`whole` has every series. What is held out is in its `targets`, and the rest is `known`."""

    whole: SeriesSplit = field(kw_only=True)
    whole_names: list[str] = field(kw_only=True)


class Case(NamedTuple):
    """A series to solve. The model is `given` its first rows, and is scored on the others."""

    series: Series
    number: int = -1  # its index among the training series
    given: int = 0


def from_tables(
    config: DataConfig, model: ModelConfig, tables: Sequence[Table], random: np.random.Generator
) -> EquationsDataset:
    """Build a dataset from one table, or from a training table and a test table."""
    table, times = tables[0], training_times(tables[0], config)
    columns, t0 = fit_to(Outline(list(table.columns), times.form), config, model)
    config = config.model_copy(update={"targets": target_names(config, table)})
    seconds = seconds_in_a_unit(config, times.form)
    equations = EquationData(**columns._asdict(), t0=None if t0 is None else t0 / seconds)
    is_proportional = specify(model, config.targets).is_proportional

    def read(reader: SeriesReader) -> list[Series]:
        _refuse_without_logarithms(reader, is_proportional)
        _ask_about_doses(reader, equations)
        return _measured(read_series(reader, equations), reader.table)

    every = read(SeriesReader(table, config, times, seconds))
    tested = [read(reader) for reader in readers_to_test_on(tables, config, times)]
    train, validation, test = divide(every, tested, config, random)
    for part in (train, validation, test):  # Back in the table's order.
        part.sort(key=lambda series: series.rows.min())

    signature = _describe(config, train, equations, seconds)
    signature = signature.model_copy(update={"notation": table.notation(times.form)})
    trained = [Case(series, index) for index, series in enumerate(train)]
    # The end of a series goes on from all that came before it, doses included.
    latest = {case.series.name: case._replace(given=len(case.series)) for case in trained}
    whole = {case.number: case for case in latest.values()}
    held_out = []
    for part, is_of_another_table in ((validation, False), (test, bool(tested))):
        cases = [_case(x, latest.get(x.name), is_of_another_table, model) for x in part]
        held_out.append(cases)
        for case in cases:
            if case.number >= 0:
                latest[case.series.name] = case
            place = case.number if case.number >= 0 else len(whole)
            whole[place] = case._replace(given=whole.get(place, case).given)
    return EquationsDataset(
        name=config.name,
        source=" and ".join(table.source for table in tables),
        signature=signature,
        train=pack(trained, signature),
        test=_scored(held_out[1] or trained, train, signature),
        validation=_scored(held_out[0], train, signature) if validation else None,
        tests_on_train=not test,
        whole=pack(list(whole.values()), signature),
        whole_names=[case.series.name for case in whole.values()],
    )


def read_series(reader: SeriesReader, equations: EquationData) -> list[Series]:
    """Their `inputs` are the inputs, the constants and the doses. A time may be repeated."""
    config, table = reader.config, reader.table
    present = [name for name in config.targets if not reader.is_predicting or table.matching(name)]
    states = np.full((len(table), len(config.targets)), np.nan)
    states[:, [config.targets.index(name) for name in present]] = reader.columns(
        "data.targets", present
    )
    named = [*equations.inputs.values(), *equations.constants.values()]
    values = reader.columns("model", named)
    doses = np.nan_to_num(reader.columns("model.doses", list(equations.doses.values())))
    found = []
    for name, rows in reader.groups():
        if reader.keeps_to_one_day(rows) and _is_usable(reader, rows, equations, values[rows]):
            own = filled(reader.times[rows], values[rows], hold=config.interpolation == "hold")
            inputs = np.hstack([own, doses[rows]])
            found.append(Series(name, rows, reader.times[rows], inputs, states[rows]))
    return found


def _is_usable(
    reader: SeriesReader, rows: RowIndices, equations: EquationData, values: Numbers
) -> bool:
    names = [*equations.inputs.values(), *equations.constants.values()]
    if equations.t0 is not None and reader.times[rows[0]] < equations.t0:
        problem = "this series begins before model.t0. Lower that, or leave out the earlier rows."
        reader.refuse(reader.time, rows, problem)
        return False
    for place, (name, column) in enumerate(zip(names, values.T, strict=True)):
        if not len(given := np.flatnonzero(~np.isnan(column))):
            reader.refuse(name, rows, "this series has no value.")
            return False
        changes = given[column[given] != column[given[0]]]
        if place >= len(equations.inputs) and len(changes):
            problem = (
                f"the equations take this as a constant, and it was {column[given[0]]:g} earlier "
                "in the series. If it varies with time, list it in data.inputs"
            )
            problem += "." if reader.config.series else "; or else name the series in data.series."
            reader.refuse(name, rows, problem, changes[0])
            return False
    return True


def _refuse_without_logarithms(reader: SeriesReader, is_proportional: Sequence[bool]) -> None:
    table = reader.table
    for target in np.compress(is_proportional, reader.config.targets).tolist():
        problem = "proportional errors need a measurement above zero."
        is_wrong = reader.columns("data.targets", [target])[:, 0] <= 0
        advice = "Empty the cell, set `model.errors: additive`,"
        table.refuse(table.find(target, "data.targets"), is_wrong, {True: problem}, advice)


def _ask_about_doses(reader: SeriesReader, equations: EquationData) -> None:
    doses = np.nan_to_num(reader.columns("model.doses", list(equations.doses.values())))
    is_measured = np.isfinite(reader.columns("data.targets", reader.config.targets)).any(1)
    if not (both := doses.any(1) & is_measured).any():
        return
    text = (
        f"Row {reader.table.rows[both.argmax()]} has a dose and a measurement, which is taken as "
        "made just after it. One made just before needs a row of its own, above the dose."
    )
    if doses.any(1).all():
        text += " Every row has a dose. If the column only repeats one, make it an initial value."
    reader.table.note(text)


def _measured(series: list[Series], table: Table) -> list[Series]:
    kept = [one for one in series if one.is_measured]
    if not kept:
        raise DataError(f"{table.source} has no measurement in data.targets. Name other columns.")
    if left_out := [one.name for one in series if not one.is_measured]:
        count = counted(len(left_out), "series")
        table.note(f"{count} without a measurement, such as {left_out[0]!r}, cannot be fitted.")
    return kept


def _describe(
    config: DataConfig, train: list[Series], equations: EquationData, seconds: float
) -> Signature:
    states, inputs = (np.vstack([getattr(x, key) for x in train]) for key in ("states", "inputs"))
    if (empty := np.isnan(states).all(0)).any():
        name = config.targets[empty.argmax()]
        raise DataError(f"{name!r} is never measured in training. Take it out of data.targets.")
    mean, std = np.nanmean(states, 0), np.nanstd(states, 0)
    scales = np.where(std > 1e-12 * abs(mean), std, np.where(mean != 0, abs(mean), 1))
    starts = [float(x.times[0]) if equations.t0 is None else equations.t0 for x in train]
    names = list(dict.fromkeys(equations.columns))
    assert config.time is not None
    return Signature(
        task="trajectory",
        shape=[len(names)],
        features=[Feature(name=name) for name in names],
        extent=Extent.fit(inputs.T),
        targets=config.targets,
        # Without an offset, so that small values keep their digits for a logarithm.
        target_scale=Scale(mean=[0.0] * len(scales), std=scales.tolist()),
        clock=Clock(
            time=config.time, series=config.series, origin=min(starts), unit=1.0, seconds=seconds
        ),
        equations=equations.model_copy(
            update={"series": [one.name for one in train], "starts": starts}
        ),
    )


def _case(series: Series, past: Case | None, is_of_another_table: bool, model: ModelConfig) -> Case:
    """A new series is given its first measurements only if it has parameters of its own."""
    if past is not None and (not is_of_another_table or continues(series, past.series)):
        return Case(past.series.then(series), past.number, len(past.series))
    rows = np.flatnonzero(np.isfinite(series.states).any(1))
    has_own = any(parameter.each_series for parameter in model.parameters.values())
    given = rows[: min(model.start_rows, len(rows) // 2) if has_own else 0]
    return Case(series, -1, int(given.max(initial=-1)) + 1)


def cases_to_predict(
    series: Sequence[Series], signature: Signature, case_sensitive: bool
) -> list[Case]:
    """A series with the name of one in training is that one. Any other is given all its rows."""
    assert signature.equations is not None
    trained = signature.equations.series
    indices = {spelling(name, case_sensitive): i for i, name in enumerate(trained)}
    exact = {name: i for i, name in enumerate(trained)}
    return [
        Case(x, exact.get(x.name, indices.get(spelling(x.name, case_sensitive), -1)), len(x))
        for x in series
    ]


def start_of(case: Case, equations: EquationData) -> float:
    if case.number >= 0:
        return equations.starts[case.number]
    return float(case.series.times[0]) if equations.t0 is None else equations.t0


def pack(cases: Sequence[Case], signature: Signature) -> SeriesSplit:
    """Its `inputs` are the paths of a `PathLayout`."""
    equations, scale = signature.equations, signature.target_scale
    assert equations is not None and scale is not None
    first_dose, paths = len(equations.inputs) + len(equations.constants), []
    for case in cases:
        times, (columns, doses) = case.series.times, np.hsplit(case.series.inputs, [first_dose])
        start = np.full_like(times, start_of(case, equations))
        index = np.full_like(times, case.number)
        paths.append(np.column_stack([times - start, start, index, columns, doses.cumsum(0)]))
    states = torch.tensor(scale.apply(np.vstack([case.series.states for case in cases])))
    masks = [np.arange(len(case.series)) < case.given for case in cases]
    is_given = torch.tensor(np.concatenate(masks))[:, None]
    return SeriesSplit(
        torch.tensor(np.vstack(paths)),
        states.where(~is_given, torch.nan),
        known=states.where(is_given, torch.nan) if is_given.any() else None,
        lengths=torch.tensor([len(case.series) for case in cases]),
    )


def _scored(cases: Sequence[Case], train: Sequence[Series], signature: Signature) -> SeriesSplit:
    """With the naive forecasts from the rows that are given, if any are."""
    packed, scale = pack(cases, signature), signature.target_scale
    learned = [own for x in train if len((own := _without_repeats(x.times, x.states))[0]) > 1]
    if packed.known is None or not learned:
        return packed
    naive, guesses = NaiveForecaster(*zip(*learned, strict=True)), []
    for series, _, given in cases:
        times, places = np.unique(series.times, return_inverse=True)
        known = _without_repeats(series.times[:given], series.states[:given])[1]
        guesses.append(naive(times, known)[places])
    assert scale is not None
    return replace(packed, naive=torch.tensor(scale.apply(np.concatenate(guesses))))


def _without_repeats(times: Numbers, states: Numbers) -> tuple[Numbers, Numbers]:
    """The mean of the measurements at each time."""
    different, places = np.unique(times, return_inverse=True)
    sums, counts = np.zeros((2, len(different), states.shape[1]))
    np.add.at(sums, places, np.nan_to_num(states))
    np.add.at(counts, places, np.isfinite(states))
    return different, sums / np.where(counts, counts, np.nan)
