"""Rows that sum up the others. Only their numbers can show that: a word in a name cannot."""

import reprlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from haltode.errors import DataError
from haltode.training.data.columns import Mask
from haltode.training.data.signature import Numbers
from haltode.training.data.table import Table

_SUM = r"(?i)\b((sub)?totals?|totale|sum|suma|summe|somme|gesamt|insgesamt)\b|^(over)?all$"
_MEAN = r"(?i)^(average|avg|mean|mittelwert|moyenne)\b"
_LABEL_COLUMNS = 2
_ADDENDS_BEYOND_CHANCE = 6  # 1, 2, 3 is data, although it ends with a sum.
_ROUNDING = 0.005


@np.errstate(over="ignore", invalid="ignore")  # Some programs write -1e308 for no data.
def without_total(table: Table) -> Table:
    """Leave out a last row that is the exact sum. Any other sum or mean is an error."""
    labels = [table.cells(name) for name in islice(table.columns, _LABEL_COLUMNS)]
    sums, means = (np.any([x.search(word) for x in labels], 0) for word in (_SUM, _MEAN))
    if _ends_with_the_sum(table, labelled=sums[-1]):
        return table.without(table.rows[-1:], "the sum of the others")
    # "Average" may be a class, unless it comes once, after all the data.
    means &= np.logical_and.accumulate((sums | means)[::-1])[::-1] & (means.sum() == 1)
    data = ~(sums | means)
    if _agree(table, sums, data, mean=False) or _agree(table, means, data, mean=True):
        rows = np.flatnonzero(~data)
        label = next(x[rows[0]] for x in labels if (x.search(_SUM) | x.search(_MEAN))[rows[0]])
        raise DataError(
            f"{table.source}, row {table.rows[rows[0]]} ({reprlib.repr(label)}) seems to sum up "
            f"other rows. If it is data, rename it. If not, "
            f"{table.reading.skipping(table.rows[rows])}."
        )
    return table


def _ends_with_the_sum(table: Table, labelled: bool) -> bool:
    addends = 0
    for values in _numeric_columns(table):
        parts, last = np.nan_to_num(values[:-1]), values[-1]
        if labelled and np.isnan(last):
            continue
        if not np.isclose(parts.sum(), last, rtol=1e-9, atol=0):
            return False
        if abs(last) > abs(parts).max(initial=0) or (labelled and last):
            addends += int(np.count_nonzero(parts))
    return len(table) > 2 and addends >= (2 if labelled else _ADDENDS_BEYOND_CHANCE)


def _agree(table: Table, labelled: Mask, data: Mask, mean: bool) -> bool:
    """Whether half of the labelled rows' numbers are the sum, or mean, of the rows they go with.

    Those are all the rows of data, or the ones back to the last labelled row, or on to the next.
    """
    if not labelled.any() or data.sum() < 2:
        return False
    hits, rows = [], np.flatnonzero(labelled)
    bounds = np.array([0, *(rows + 1), len(table)])
    for values in _numeric_columns(table):
        running = np.append(0, np.nancumsum(np.where(data, values, 0)))
        parts = np.diff(running[bounds])
        parts[np.diff(np.append(0, data.cumsum())[bounds]) < 2] = np.nan
        options = [running[-1], parts[:-1], parts[1:]]
        if mean:
            options = [running[-1] / max(np.isfinite(values[data]).sum(), 1)]
        close = np.any([np.isclose(values[rows], x, rtol=_ROUNDING, atol=0) for x in options], 0)
        hits += close[np.nan_to_num(values[rows]) != 0].tolist()
    return bool(hits) and 2 * sum(hits) >= len(hits)


def _numeric_columns(table: Table) -> Iterator[Numbers]:
    """A cell that cannot be read is NaN here. It is an error later, if its column is used."""
    table = replace(table, notices=[], symbols={}, reasons={})
    for name in filter(table.is_numeric, table.columns):
        try:
            yield table.numbers(name)[:, 0]
        except DataError:  # The decimal mark is in doubt, and either one gives the same sums.
            settled = replace(table, reading=table.reading._replace(decimal="point"))
            yield settled.numbers(name)[:, 0]
