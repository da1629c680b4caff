"""Finding a sheet's header among its first rows. The columns that a config or model names help."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice, zip_longest
from statistics import multimode
from typing import NamedTuple

import numpy as np

from haltode.training.data.columns import Cells, Mask
from haltode.training.data.numerals import BLANKS, is_number, mostly_numbers
from haltode.training.data.table import heading

Row = list[str]
FIRST_ROWS, _FIRST_CELLS, _ROWS_TO_TYPE = 500, 20_000, 9
_WHOLE, _YEAR = re.compile(r"\d{1,9}"), re.compile(r"(19|20)\d\d")


class Header(NamedTuple):
    row: int  # its number, or without a header that of the first row of data
    names: Row | None
    found: int  # how many of the wanted names it has
    data_above: Sequence[int] = ()  # rows above it that look like those below
    second: int | None = None  # the next row, if that could be the header too


def empty_rows(columns: Sequence[Cells]) -> Mask:
    return np.logical_and.reduce([cells.equal("") for cells in columns])


def first_rows(columns: Sequence[Cells], empty: Mask, skipped: Collection[int]) -> dict[int, Row]:
    """The first rows that are not empty, by their numbers, without empty cells at their ends."""
    kept = (place for place in np.flatnonzero(~empty) if place + 1 not in skipped)
    places = np.fromiter(islice(kept, min(FIRST_ROWS, _FIRST_CELLS // len(columns) + 10)), np.intp)
    rows = map(list, zip(*(cells.select(places) for cells in columns), strict=True))
    numbered = dict(zip((places + 1).tolist(), rows, strict=True))
    for row in numbered.values():
        while not row[-1]:
            row.pop()
    return numbered


def find_header(rows: Mapping[int, Row], wanted: Sequence[str], named: bool | None) -> Header:
    """`named` says whether `wanted` came from a header or only count the columns, if known."""
    body = list(rows.values())[len(rows) // 2 :]
    width = max(multimode(map(len, body)))
    columns = zip_longest(*body[:_ROWS_TO_TYPE], fillvalue="")
    numeric = {i for i, cells in enumerate(columns) if mostly_numbers(filter(_is_filled, cells))}

    def over_numbers(row: Row) -> set[bool]:
        """For each of the row's cells in a column of numbers, whether it is one."""
        return {is_number(x) for i, x in enumerate(row) if i in numeric and _is_filled(x)}

    names = set(map(heading, wanted))
    words = {name for name in names if not is_number(name)}
    found = {number: len(words.intersection(map(heading, row))) for number, row in rows.items()}
    first = next(number for number, row in rows.items() if len(row) >= width)
    # Further down, a wanted name may be a value, as Y is for the name y.
    places = [n for n in rows if n <= first or (found[n] and False in over_numbers(rows[n]))]
    top = max(places, key=lambda n: (found[n], min(len(rows[n]), width)))
    above = [number for number in rows if number < top]
    count = found[top] or _numbers_as_names(rows[top], names, named)
    counts = named is not False and _counts_up(rows[top], body[-1])
    if count or counts or not numeric or False in over_numbers(rows[top]):
        data = [n for n in above if over_numbers(rows[n]) == {True} and rows[n][0][:1] != "#"]
        after = next((number for number in rows if number > top), top)
        new_words = {cell for cell in rows[after] if cell[:1].isalpha()}.difference(rows[top])
        doubt = len(numeric) > 1 and len(new_words) >= width
        return Header(top, rows[top], count, data, after if doubt else None)
    while above and False not in over_numbers(rows[above[-1]]):
        top = above.pop()
    if above and 2 * len(rows[above[-1]]) > width:  # Too few names, which will be an error.
        return Header(above[-1], rows[above[-1]], 0)
    return Header(top, None, 0)


def _is_filled(cell: str) -> bool:
    return cell.lower() not in BLANKS


def _numbers_as_names(row: Row, wanted: set[str], named: bool | None) -> int:
    """How many wanted names, such as wavelengths, a row of numbers has, if it has most of them."""
    if named is None:
        named = not all(name.isdecimal() and 0 < int(name) <= 2 * len(row) for name in wanted)
    found = len(wanted.intersection(map(heading, row))) if named else 0
    return found if 2 * found > len(wanted) else 0


def _counts_up(row: Row, data: Row) -> bool:
    """Whether it has years in order, 0, 1, 2, …, or a word and even steps, unlike a row of data."""
    cells, values = (list(filter(is_number, x)) for x in (row, data))
    if len(cells) < 2 or not all(map(_WHOLE.fullmatch, cells)):
        return False
    steps = np.diff(np.array(cells, np.int64))
    if all(map(_YEAR.fullmatch, cells)):
        return abs(np.sign(steps).sum()) == len(steps) and not any(map(_YEAR.fullmatch, values))
    if len(cells) < 3 or steps[0] <= 0 or (steps != steps[0]).any():
        return False
    if cells[:2] == ["0", "1"]:  # So pandas names columns that have no names.
        return cells != values
    return row[0].isalpha() and not all(map(_WHOLE.fullmatch, values))
