"""How a file is read: its first rows, each column's type, and what was left out."""

from itertools import islice
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from haltode.errors import DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data import dates
from haltode.training.data.counters import counts_the_rows
from haltode.training.data.table import Table, most_categories
from haltode.training.data.times import read_times

_FIRST_ROWS, _LONGEST_CELL = 10, 80

ColumnType = Literal["number", "text", "time", "array"]


class ColumnView(BaseModel):
    name: str
    type: ColumnType | None = Field(default=None, description="Null if it cannot be read at all.")
    first: list[str] = Field(
        default=[], description="Its first cells, with numbers as they were read."
    )
    missing: int = Field(default=0, description="How many of its cells have no value.")
    problem: str | None = Field(default=None, description="Why it cannot be read, and the way out.")
    no_feature: str | None = Field(default=None, description="Why it is of no use to predict from.")


class Preview(BaseModel):
    rows: int
    columns: list[ColumnView]
    notices: list[str] = Field(description="What was left out or assumed.")


def preview(table: Table, config: DataConfig) -> Preview:
    # A spreadsheet's heading may have a line break, for which a config has a space.
    columns = [ColumnView(name=" ".join(name.split())) for name in table.columns]
    for column, name in zip(columns, table.columns, strict=True):
        try:
            _describe(column, table, name, config)
        except DataError as error:
            column.problem, column.no_feature = str(error), "It cannot be read."
        if column.missing == len(table):
            column.no_feature = "It is empty."
    return Preview(rows=len(table), columns=columns, notices=table.notices)


def _describe(column: ColumnView, table: Table, name: str, config: DataConfig) -> None:
    """Fill in the view step by step, so that it keeps what was found before any `DataError`."""
    if (shape := table.shape(name)) not in ((), (1,)):
        column.type = "array"
        column.first = [" × ".join(map(str, shape))] * min(len(table), _FIRST_ROWS)
        return
    column.first = [cell[:_LONGEST_CELL] for cell in islice(table.cells(name), _FIRST_ROWS)]
    if _has_times(table, name):
        column.type, column.no_feature = "time", "It holds times."
        read_times(table, name, None if config.time_format == "auto" else config.time_format)
    elif table.is_numeric(name):
        column.type = "number"
        values = table.numbers(name)[:, 0]
        column.first = ["" if np.isnan(x) else f"{x:.12g}" for x in values[:_FIRST_ROWS]]
        column.missing = int(np.isnan(values).sum())
        if len(table.columns) > 2 and counts_the_rows(table, name):
            column.no_feature = "It counts the rows."
    else:
        column.type, (texts, codes) = "text", table.text(name)
        blank = np.array([text in table.no_text for text in texts])
        column.missing = int(blank[codes].sum())
        if (~blank).sum() > most_categories(len(table)):
            column.no_feature = "It has too many different values for categories."


def _has_times(table: Table, name: str) -> bool:
    if isinstance(cells := table.columns[name], np.ndarray):
        return cells.dtype.kind in "mM"
    if table.is_numeric(name):
        return False
    filled = islice((cell for cell in cells if not table.is_blank(cell)), _FIRST_ROWS)
    return all(any(dates.seconds(x, order) is not None for order in dates.ORDERS) for x in filled)
