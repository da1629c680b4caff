"""Writing a table as CSV or JSON, so that no spreadsheet runs a user's text as a formula."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from haltode.training.data.numerals import is_number
from haltode.training.records import OutputColumn, Record, encode


def as_csv(columns: Sequence[OutputColumn]) -> str:
    return "".join(csv_chunks(columns))


def csv_chunks(
    columns: Sequence[OutputColumn], separator: str = ",", decimal_commas: bool = False
) -> Iterator[str]:
    values = (map(_with_a_comma, cells) if decimal_commas else cells for _, cells in columns)
    rows = zip(*values, strict=True)
    return csv_lines(chain([_names(columns)], rows), separator)


def csv_lines(rows: Iterable[Iterable[object]], separator: str = ",") -> Iterator[str]:
    """Yield CSV text in chunks of many lines."""
    rows = iter(rows)
    while some := list(islice(rows, 1000)):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=separator, lineterminator="\n")
        writer.writerows(map(_cell, row) for row in some)
        yield text.getvalue()


def as_json_lines(columns: Sequence[OutputColumn]) -> str:
    return "".join(f"{encode(row)}\n" for row in as_rows(columns))


def as_rows(columns: Sequence[OutputColumn]) -> list[Record]:
    names, rows = _names(columns), zip(*(values for _, values in columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _names(columns: Sequence[OutputColumn]) -> list[str]:
    """Make the names unique, since a user's column may have the name of one of ours."""
    names: dict[str, None] = {}
    for name, _ in columns:
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def _with_a_comma(value: object) -> object:
    return str(value).replace(".", ",") if isinstance(value, float) else value


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = value.replace("\r\n", "\n").replace("\r", "\n")  # A bare return would go unquoted.
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) and not is_number(text) else text
