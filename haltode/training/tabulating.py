"""Predictions as the table that the command prints and the server sends."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from haltode.errors import DataError
from haltode.models.equations.model import Equations
from haltode.training.artifacts import tables
from haltode.training.config.equation_names import Spellings
from haltode.training.data.table import Table
from haltode.training.prediction import Prediction, TrainedModel
from haltode.training.records import OutputColumn, with_nulls


class Tabulated(NamedTuple):
    columns: list[OutputColumn]
    separator: str = ","
    decimal_commas: bool = False

    def csv_chunks(self) -> Iterator[str]:
        return tables.csv_chunks(self.columns, self.separator, self.decimal_commas)


def tabulate(model: TrainedModel, prediction: Prediction, with_inputs: bool) -> Tabulated:
    """`with_inputs` puts the input's columns first, and writes a CSV as the input was written."""
    table, clock, results = prediction._table, model._signature.clock, _results(model, prediction)
    row: OutputColumn = ("row", table.rows.data)  # A list would take far more memory.
    if not with_inputs:
        keys = filter(None, (clock.series, clock.time) if clock else ())
        own = [(key, list(table.cells(name))) for key in keys for name in table.matching(key)]
        return Tabulated([row, *own, *results])
    renamed = [(f"predicted_{name}" if table.matching(name) else name, x) for name, x in results]
    separator = table.separator if table.separator in (";", "\t", "|") else ","
    commas = table.reading.decimal == "comma" or table.marks[1] == {"comma"}
    return Tabulated([row, *_inputs(table), *renamed], separator, commas and separator != ",")


def first_forecast(model: TrainedModel, prediction: Prediction) -> int | None:
    """The index at which a trajectory's longest run of rows without a measurement begins."""
    if model._signature.clock is None:
        return None
    table = prediction._table
    present = [found[0] for name in model.targets if (found := table.matching(name))]
    states = np.hstack([np.empty((len(table), 0)), *map(table.numbers, present)])
    edges = np.flatnonzero(np.diff(np.isnan(states).all(1), prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]
    return int(starts[(ends - starts).argmax()]) if len(starts) else None


def _results(model: TrainedModel, prediction: Prediction) -> list[OutputColumn]:
    columns: list[OutputColumn] = []
    values, names = prediction.outputs, model.targets
    # Each place has columns of its own, which end in its indices.
    endings = ["".join(f"_{i}" for i in place) for place in np.ndindex(values.shape[1:-1])]
    if prediction.labels is not None:
        labels = np.array(prediction.labels, object).reshape(len(values), -1).T.tolist()
        columns += zip((f"label{ending}" for ending in endings), labels, strict=True)
    if prediction.probabilities is not None:
        values = prediction.probabilities
        names = [f"probability_{name}" for name in model.classes or model.targets]
    elif model.classes is not None:
        names = [f"score_{name}" for name in model.classes[-values.shape[-1] :]]
    names = [name + ending for name in names for ending in endings]
    columns += zip(names, _digits(values.movedim(-1, 1).flatten(1).T), strict=True)
    for name, values in (prediction.states | prediction.parameters).items():
        if not _is_a_target(model, name):
            columns.append((name, _digits(values[None])[0]))
    if model._signature.clock is None:
        columns.append(("halt_time", _digits(prediction.halt_time[None])[0]))
        columns.append(("halted", prediction.halted.tolist()))
        columns.append(("evaluations", prediction.evaluations.tolist()))
    if any(prediction.notes):
        columns.append(("note", prediction.notes))
    return columns


def _is_a_target(model: TrainedModel, state: str) -> bool:
    """Whether a target of the state's name is that very state."""
    assert isinstance(model.module, Equations)
    target = model.module.specification.measured_states.get(state)
    return target is not None and bool(Spellings([state]).of(model.targets[target]))


def _inputs(table: Table) -> list[OutputColumn]:
    """The input's columns that have one value in a row."""
    columns: list[OutputColumn] = [(name or "index", list(x)) for name, x in table.index.items()]
    for name, column in table.columns.items():
        if not isinstance(column, DataError) and table.shape(name) in ((), (1,)):
            columns.append((name, list(table.cells(name))))
    return columns


def _digits(columns: Tensor) -> list[list[float | None]]:
    """Round each number to the fewest digits that identify it in its dtype. NaN becomes None."""
    rows = columns.numpy()
    rounded = (row if row.dtype == np.float64 else row.astype(bytes).astype(float) for row in rows)
    return list(map(with_nulls, rounded))
