"""Solving fitted equations for each row of a table."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from haltode.errors import DataError
from haltode.models.equations.model import Equations
from haltode.models.network import Result, keep
from haltode.training.config.schema import Config
from haltode.training.data.equation_series import (
    Case,
    cases_to_predict,
    pack,
    read_series,
    start_of,
)
from haltode.training.data.features import THE_MODEL
from haltode.training.data.remarks import Remarks
from haltode.training.data.series import SeriesReader
from haltode.training.data.signature import EquationData, Signature
from haltode.training.fitting.residuals import coordinates_for
from haltode.training.records import counted


def simulations(
    model: Equations, config: Config, signature: Signature, remarks: Remarks, size: int
) -> Iterator[tuple[Tensor, Tensor, Tensor, Result]]:
    """Yield each batch's table rows, the sample and time index of each row, and the result.

    Its outputs are the targets, the states, and the parameters that each series has of its own. A
    row that no batch has is entered in `remarks`, with why it cannot be predicted.
    """
    table, reasons, equations = remarks.table, remarks.reasons, signature.equations
    assert equations is not None
    reader = SeriesReader.like_training(signature, config.data, table, reasons)
    series = read_series(reader, equations)
    cases = []
    for case in cases_to_predict(series, signature, config.data.case_sensitive):
        if case.series.times[0] >= start_of(case, equations):
            cases.append(case)
        else:
            problem = "this series begins before it did in training, where its states start."
            reader.refuse(reader.time, case.series.rows, problem)
    if not cases:
        first = min(reasons)
        raise DataError(f"{table.source}, row {table.rows[first]}: {reasons[first]}")
    _check_values(signature, remarks)
    _note_assumptions(model, equations, cases, remarks)
    every = pack(cases, signature)
    for chosen in every.batches(size):
        batch = every.padded(chosen).to(model.sizes.device)
        coordinates = coordinates_for(model, batch.inputs, batch.known)
        result = model(batch.inputs, coordinates)
        own = keep(result.solved, model.named.values(coordinates)[:, None, model.named.own_places])
        outputs = torch.cat([result.outputs, own.expand(-1, result.outputs.shape[1], -1)], 2)
        rows = [cases[i].series.rows for i in chosen.tolist()]
        yield (
            torch.tensor(np.concatenate(rows)),
            torch.repeat_interleave(torch.tensor(list(map(len, rows)))),
            torch.cat([torch.arange(len(own)) for own in rows]),
            result._replace(outputs=outputs),
        )


def _check_values(signature: Signature, remarks: Remarks) -> None:
    table, equations, extent = remarks.table, signature.equations, signature.extent
    assert equations is not None and extent is not None
    for name, low, high in zip(equations.columns, extent.low, extent.high, strict=True):
        values = table.numbers(table.find(name, THE_MODEL))
        if low < high:  # Equations are meant to go beyond one value that was tried.
            remarks.check(name, values, [low], [high])
        if name in equations.inputs.values():
            remarks.filled_in(name, values, "from the neighbouring rows")


def _note_assumptions(
    model: Equations, equations: EquationData, cases: Sequence[Case], remarks: Remarks
) -> None:
    def note(chosen: Sequence[Case], fact: str) -> None:
        if chosen:
            name = chosen[0].series.name
            which = f"The series {name!r}" if name else "The series"
            more = f" So it is for {counted(len(chosen) - 1, 'other')}." * (len(chosen) > 1)
            remarks.table.note(f"{which} {fact}.{more}")

    trained = [case for case in cases if case.number >= 0]
    if equations.t0 is None:
        later = [x for x in trained if x.series.times[0] > start_of(x, equations)]
        note(later, "is solved from its first time in training, and not from its first row here")
    if own := ", ".join(model.named.names[place] for place in model.named.own_places):
        new = [case for case in cases if case.number < 0]
        note(trained, f"was in training, and keeps its own {own}")
        note(
            [x for x in new if x.series.is_measured],
            f"is new, and has its own {own} fitted to its measurements",
        )
        note([x for x in new if not x.series.is_measured], f"is new, and has the typical {own}")
    if count := len(equations.doses):
        undosed = [case for case in cases if not case.series.inputs[:, -count:].any()]
        note(undosed, "has no dose. Give all of its doses, those of training too")
