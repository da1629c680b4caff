"""From a sheet's cells to a table. A row is left out only if it cannot be data."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from haltode.errors import DataError
from haltode.training.data.columns import Cells, Mask
from haltode.training.data.header import Header, empty_rows, find_header, first_rows
from haltode.training.data.numerals import mostly_numbers
from haltode.training.data.table import Reading, Table, heading, named_columns
from haltode.training.data.totals import without_total

_UNNAMED = re.compile(r"Unnamed: 0(\.\d+)*")  # pandas' name for an index that it read back
_UNIT = (
    r"(?:[pnµμumcdhkg]?(?:m|g|s|l|mol|a|v|w|wh|j|n|pa|hz|k|bar|cal|ev|b|ohm|ω|t|iu|u|eq|rad)"
    r"|(?:sec|second|min|minute|hr?|hour|d|day|wk|week|month|yr|year|deg|degree|count|unit|point)s?"
    r"|(?:kilo|centi|milli)?(?:gram|meter|metre|liter|litre)s?|inch(?:es)?|feet|miles|percent"
    r"|(?:[°º]|deg ?)[cfnew]?|c|in|ft|mi|lbs?|oz|ha|mph|rpm|bpm|psi|atm|mmhg|pp[mb]|db|lx|px|pcs"
    r"|a\.u\.|usd|eur|gbp|[%‰$€£¥])(?:\^?(?:-1|-?[2-4])|[⁻¹²³]+)?"
)
_UNITS = re.compile(
    rf"[\[(]?(?:in |1?/)?{_UNIT}(?:(?:[ *·.]| ?/ ?| per ){_UNIT})*[\])]?|-{{3,}}", re.I
)
_NO_UNIT = re.compile(r"|[\[(]?[-–—][\])]?|[\[(]?(?:[ymdhs]{2,4}[-./: ]?){2,6}[\])]?|UTC", re.I)


class Sheet(NamedTuple):
    """Every cell of a file, in columns of one length. Its rows count from 1."""

    source: str
    columns: list[Cells]
    separator: str
    written: Mask | bool = False  # rows that count although their cells are empty


def as_table(sheet: Sheet, wanted: Sequence[str], reading: Reading) -> Table:
    source, columns = sheet.source, {str(i): cells for i, cells in enumerate(sheet.columns, 1)}
    empty = empty_rows(sheet.columns)
    if not columns or not (top := first_rows(sheet.columns, empty, set(reading.skip_rows))):
        raise DataError(f"{source} has no rows.")
    header = find_header(top, wanted, reading.named)
    rows = np.arange(1, len(sheet.columns[0]) + 1, dtype=np.uint32)
    table = Table(source, columns, rows, reading, named=False, separator=sheet.separator)
    table = table.without_skipped().without(rows[empty & np.logical_not(sheet.written)])
    if len(header.data_above) > 1:
        raise DataError(
            f"{source}, row {header.data_above[0]}: this looks like data, and is above the header "
            f"in row {header.row}. Move it down, or {reading.skipping(header.data_above)}."
        )
    table = table.without([number for number in top if number < header.row], "a title")
    if header.names is None:
        table.note(f"{source} has no header row, so its columns are called 1, 2 and so on.")
    else:
        table = _below(table, header, header.names)
    return _named(without_total(table), header.names, wanted)


def _below(table: Table, header: Header, names: list[str]) -> Table:
    """The rows of data under a header, in the columns that it spans."""
    if len(table) < 2:
        raise DataError(f"{table.source} has a header in row {header.row}, and no rows below it.")
    table = table.without([header.row])
    for place in islice(table.columns, len(names), None):
        if len(beyond := np.flatnonzero(~table.cells(place).equal(""))):
            rows = [header.row] if len(beyond) == len(table) else table.rows[beyond]
            raise DataError(
                f"{table.source}, row {table.rows[beyond[0]]}, column {place}: "
                f"{reprlib.repr(table.cells(place)[beyond[0]])} is beyond the {len(names)} columns "
                f"of the header in row {header.row}. Name the column, put quotes around any cell "
                f"that has {table.separator!r} in it, or {table.reading.skipping(rows)}."
            )
    table = replace(table, columns=dict(islice(table.columns.items(), len(names))))
    if mostly_numbers(filter(None, names)):
        table.note(f"Row {header.row} of {table.source} has numbers, and is taken for its header.")
    elif len(names) > 1 or table.is_numeric("1"):  # In a list of words, any word can be data.
        again = np.ones(len(table), np.bool_)
        for place, name in zip(table.columns, names, strict=True):
            if again.any():
                again &= table.cells(place).equal(name)
        table = table.without(table.rows[again], "the header again")
    if _starts_with_units(table):
        return table.without(table.rows[:1], "units")
    if header.second is not None and not header.found:
        raise DataError(
            f"{table.source}, row {header.second}: this has only words, and so has row "
            f"{header.row}. To take it for the header, {table.reading.skipping([header.row])}. "
            f"Otherwise correct it, or {table.reading.skipping([header.second])}."
        )
    return table


def _starts_with_units(table: Table) -> bool:
    """Whether the first row has a unit over a column of numbers, and no data in any column."""
    firsts = {place: table.cells(place)[0] for place in table.columns}
    places = [place for place, cell in firsts.items() if not _NO_UNIT.fullmatch(cell)]
    found = not places and len(firsts) > 1  # Dashes say that there are no units.
    for place in places:
        cell, *later = islice(table.cells(place), 100)
        is_unit = _UNITS.fullmatch(cell) and not table.is_blank(cell) and cell not in later
        over_numbers = mostly_numbers(x for x in later if not table.is_blank(x))
        if not is_unit or not (over_numbers or cell[0] in "[("):  # A bare `m` may be a category.
            return False
        found |= over_numbers
    return found


def _named(table: Table, header: list[str] | None, wanted: Sequence[str]) -> Table:
    """Name the columns, leave out empty ones without a name, and set any index apart."""
    names, index = set(map(heading, wanted)), {}
    kept: list[tuple[str, Cells]] = []
    for place, name in zip(table.columns, header or [""] * len(table.columns), strict=True):
        cells = table.cells(place)
        if not name and cells.equal("").all():
            continue
        leads = header is not None and not name and not kept and _is_index(cells)
        is_wanted = heading(name or place) in names and (name or place not in (header or ()))
        if (leads or _UNNAMED.fullmatch(name)) and not is_wanted:
            table.note(f"Column {place} of {table.source} has no name, and is taken for an index.")
            index[name] = cells
        else:
            kept.append((name or place, cells))
    columns = named_columns(kept, table.source, table.notices)
    return replace(table, columns=columns, index=index, named=header is not None)


def _is_index(cells: Cells) -> bool:
    """An index counts rows, again and again if tables were joined, or else names each once."""
    return bool(cells.search(r"^\d+$").all()) or len(cells.array.unique()) == len(cells)
