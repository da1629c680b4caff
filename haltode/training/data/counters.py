"""Columns that only count the rows. In a file that is sorted by its target, they give it away."""

import re

import numpy as np

from haltode.training.data.table import Table, heading

_LEAST_ROWS = 20  # Fewer whole numbers may follow each other by chance.
_NAMES_A_COUNTER = re.compile(r"(.* )?(id|index|row|nr|no|#)\.?")
_NAMES_A_QUANTITY = re.compile(
    r"[tx]|.*\b(time|second|minute|hour|day|week|month|year|age|step)s?\b.*"
)
_YEARS = range(1500, 2200)


def counts_the_rows(table: Table, name: str) -> bool:
    """Whether the column has each of a run of whole numbers once, or skips a few as it rises."""
    if len(table) < 2 or table.shape(name) not in ((), (1,)) or not table.is_numeric(name):
        return False
    first = table.columns[name]
    if not isinstance(first, np.ndarray) and not first[0].removesuffix(".0").isdecimal():
        return False
    values = table.numbers(name)[:, 0]
    if (values % 1).any() or not np.diff(np.sort(values)).all():
        return False
    skipped = np.ptp(values) + 1 - len(values)
    if skipped > (len(values) if (np.diff(values) > 0).all() else 0):
        return False
    if _NAMES_A_COUNTER.fullmatch(heading(name)):
        return True
    years = int(values.min()) in _YEARS and int(values.max()) in _YEARS
    return (
        len(table) >= _LEAST_ROWS and not years and not _NAMES_A_QUANTITY.fullmatch(heading(name))
    )
