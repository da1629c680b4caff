"""Solving a trained trajectory for each row of a table."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from haltode.errors import DataError
from haltode.models.network import Result
from haltode.training.config.schema import Config
from haltode.training.data.features import THE_MODEL
from haltode.training.data.remarks import Remarks, known_extent
from haltode.training.data.series import Series, SeriesReader, read_series
from haltode.training.data.series_splits import to_forecast
from haltode.training.data.signature import Scale, Signature
from haltode.training.data.table import Table
from haltode.training.data.windows import Window, windows
from haltode.training.records import counted


def forecasts(
    model: nn.Module,
    config: Config,
    signature: Signature,
    remarks: Remarks,
    size: int,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Result]]:
    """Yield each batch's table rows, the sample and time index of each row, and the result.

    A row that no batch has is entered in `remarks`, with why it cannot be predicted.
    """
    table, reasons = remarks.table, remarks.reasons
    entries, device = len(signature.targets) + config.model.augment, next(model.parameters()).device
    found = read_series(SeriesReader.like_training(signature, config.data, table, reasons))
    solves = [
        (series, window)
        for series in (one.standardised(signature) for one in found)
        for window in windows(series.times, series.states, config.model.start_rows, entries)
    ]
    if not solves:
        first = min(reasons)
        raise DataError(f"{table.source}, row {table.rows[first]}: {reasons[first]}")
    _check_values(signature, remarks)
    _note_guesses(table, solves, signature.targets, entries)
    every = to_forecast(solves)
    for chosen in every.batches(size):
        some, batch = [solves[i] for i in chosen.tolist()], every.padded(chosen).to(device)
        yield (
            torch.tensor(np.concatenate([series.rows[w.first : w.end] for series, w in some])),
            torch.repeat_interleave(torch.tensor([w.end - w.first for _, w in some])),
            torch.cat([torch.arange(w.first, w.end) - w.begin for _, w in some]),
            model(batch.inputs, batch.known),
        )


def _check_values(signature: Signature, remarks: Remarks) -> None:
    table, scale, states = remarks.table, signature.scale, signature.target_scale
    assert scale is not None and states is not None
    both = Scale(mean=scale.mean + states.mean, std=scale.std + states.std)
    extent = known_extent(signature.extent, both)
    assert extent is not None
    _, *names = signature.columns
    for name, low, high in zip(names, extent.low, extent.high, strict=True):
        values = table.numbers(table.find(name, THE_MODEL))
        remarks.check(name, values, [low], [high])
        if name not in signature.targets:
            remarks.filled_in(name, values, "from the neighbouring rows")


def _note_guesses(
    table: Table, solves: Sequence[tuple[Series, Window]], targets: Sequence[str], entries: int
) -> None:
    """Say which forecasts start from measurements that leave some of the state open."""
    few: list[tuple[int, int]] = []
    absent: dict[str, int] = {}
    for series, window in solves:
        measured = np.isfinite(series.states[window.begin : window.given])
        row = table.rows[series.rows[window.given - 1]]
        if measured.sum() < entries:
            few.append((row, int(measured.sum())))
        for column in np.flatnonzero(~measured.any(0)).tolist():
            absent.setdefault(targets[column], row)
    if few:
        (row, count), others = few[0], f" So it is for {len(few) - 1:,} more." * (len(few) > 1)
        table.note(
            f"The forecast from row {row} has {counted(count, 'measured value')}, too few to "
            f"settle the {entries} entries of the model's state, so it is partly a guess.{others} "
            "Give more measured rows."
        )
    for name, row in absent.items():
        table.note(
            f"{name!r} is not measured in the rows that the forecast from row {row} starts from, "
            "so it is inferred from the other columns, and may be a guess."
        )
