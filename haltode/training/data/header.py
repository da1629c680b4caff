"""Finding a sheet's header among its first rows. The columns that a config or model names help."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice, zip_longest
from statistics import multimode
from typing import NamedTuple

import numpy as np

from haltode.training.data.columns import Cells
from haltode.training.data.numerals import BLANKS, is_number, mostly_numbers
from haltode.training.data.table import heading

Row = list[str]
FIRST_ROWS, _FIRST_CELLS, _ROWS_TO_TYPE = 500, 20_000, 9


class Header(NamedTuple):
    row: int  # its number, or without a header that of the first row of data
    names: Row | None
    found: int  # how many of the wanted names it has
    data_above: list[int]  # rows above it that look like those below


def first_rows(columns: Sequence[Cells], skipped: Collection[int]) -> dict[int, Row]:
    """The first rows that are not empty, by their numbers, without empty cells at their ends."""
    filled = np.flatnonzero(~np.logical_and.reduce([cells.equal("") for cells in columns]))
    kept = (place for place in filled if place + 1 not in skipped)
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
    counts = named is not False and _counts_up(rows[top]) and not _counts_up(body[-1])
    if count or counts or not numeric or False in over_numbers(rows[top]):
        data = [n for n in above if over_numbers(rows[n]) == {True} and rows[n][0][:1] != "#"]
        return Header(top, rows[top], count, data)
    while above and False not in over_numbers(rows[above[-1]]):
        top = above.pop()
    if above and 2 * len(rows[above[-1]]) > width:  # Too few names, which will be an error.
        return Header(above[-1], rows[above[-1]], 0, [])
    return Header(top, None, 0, [])


def _is_filled(cell: str) -> bool:
    return cell.lower() not in BLANKS


def _numbers_as_names(row: Row, wanted: set[str], named: bool | None) -> int:
    """How many wanted names, such as wavelengths, a row of numbers has, if it has most of them."""
    if named is None:
        named = not all(name.isdecimal() and 0 < int(name) <= 2 * len(row) for name in wanted)
    found = len(wanted.intersection(map(heading, row))) if named else 0
    return found if 2 * found > len(wanted) else 0


def _counts_up(row: Row) -> bool:
    """Whether its numbers are years in even steps, or 0, 1, 2, … as pandas names its columns."""
    numbers = list(filter(is_number, row))
    if len(numbers) > 1 and all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers):
        steps = set(np.diff(list(map(int, numbers))))
        return len(steps) == 1 and 0 < abs(steps.pop()) <= 10
    return len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
