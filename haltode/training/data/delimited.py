"""From the text of a CSV file to its cells. Arrow splits it, at the separator that fits best."""

import re
from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import compute, csv

from haltode.errors import DataError
from haltode.training.data.columns import Cells
from haltode.training.data.header import FIRST_ROWS, empty_rows, find_header, first_rows
from haltode.training.data.numerals import is_number
from haltode.training.data.sheet import Sheet
from haltode.training.data.table import Reading

_SEPARATORS = "\t;|, "  # In order of preference: later ones are likelier to be inside a cell.
_SAMPLE = 1 << 17  # characters
_BLOCK, _BLOCK_PER_COLUMN = 1 << 20, 1 << 9  # bytes that Arrow takes at once. A row must fit.
_LINE_END = re.compile(r"\r\n?|\n|\Z")
_QUOTED = r'"(?:[^"]++|"")*+"'
_WORD = re.compile(rf"^# \S+|{_QUOTED}(?!\S)|\S+")  # NumPy writes `# ` before its header.


class Delimited(NamedTuple):
    """A CSV file that is ready to be split."""

    source: str
    content: bytes  # in UTF-8, with tabs if the separator is a space
    separator: str
    width: int


def examine(text: str, source: str, wanted: Sequence[str], reading: Reading) -> Delimited:
    # Joined files have several BOMs, and some programs pad their text with NULs.
    text = text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "").replace("\0", "")
    lines = re.match(rf"(?:\s*+[^\r\n]*+){{1,{FIRST_ROWS}}}", text)
    end = _LINE_END.search(text, _SAMPLE)
    assert lines and end
    sample = text[: min(lines.end(), end.end())] + "\n"
    fits = {x: _fit(sample, x, source, wanted, reading) for x in _SEPARATORS}
    separator = max(fits, key=lambda x: fits[x][0])
    _, width = fits[separator]
    text = _tidied(text, separator, source, width)
    _check_quotes(text, separator.replace(" ", "\t"), source)
    return Delimited(source, text.encode(), separator, width)


def as_sheet(file: Delimited) -> Sheet:
    columns, _ = _split(file.content, file.separator, file.source, file.width)
    # `""` is how a row with one missing value is written, so as not to be an empty line.
    written = len(columns) == 1 and compute.equal(columns[0], "").fill_null(False).to_numpy()
    return Sheet(file.source, _cells(columns), file.separator, written)


def _fit(
    sample: str, separator: str, source: str, wanted: Sequence[str], reading: Reading
) -> tuple[tuple[float, ...], int]:
    """A score that puts the wanted names first and even rows next, and the table's width."""
    columns, widths = _split(_tidied(sample, separator, source, 0).encode(), separator, source, 1)
    cells = _cells(columns)
    if not (rows := first_rows(cells, empty_rows(cells), reading.skip_rows)):
        return (), 1
    header = find_header(rows, wanted, reading.named)
    width = len(header.names or max((rows[n] for n in rows if n >= header.row), key=len))
    even = {n: width in (len(row), widths.get(n)) for n, row in rows.items()}
    splits = width > 1 and mean(n in widths for n in rows if n >= header.row) > 0.5
    if separator == " " and not any(is_number(cell) for row in rows.values() for cell in row):
        splits &= '"' in sample  # Otherwise it is likelier to be one column of phrases.
    evenness = mean(1 if even[n] else 0.5 * (len(row) < width) for n, row in rows.items())
    return (header.found, splits, evenness), width


def _split(
    content: bytes, separator: str, source: str, width: int
) -> tuple[list[pa.ChunkedArray], dict[int, int]]:
    """Every line's cells, with nulls for empty ones; and how many each has that exceeds `width`."""
    wider: dict[int, int] = {}

    def note(row: Any) -> str:
        wider[row.number] = row.actual_columns
        return "skip"

    names = [str(place) for place in range(width)]
    lines = max(content.count(b"\n"), content.count(b"\r"))
    if width * lines > 10 * (len(content) + _BLOCK):
        raise DataError(f"A row of {source} has {width:,} cells, and most have few. Remove it.")
    reading = csv.ReadOptions(use_threads=False, column_names=names)
    block = max(_BLOCK, len(content) // 64, _BLOCK_PER_COLUMN * width)
    reading.block_size = block if lines > FIRST_ROWS else len(content) + 1
    parsing = csv.ParseOptions(delimiter=separator.replace(" ", "\t"), newlines_in_values=True)
    parsing.ignore_empty_lines = False
    parsing.pad_short_rows = True
    parsing.invalid_row_handler = note
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), null_values=[""])
    as_text.strings_can_be_null = True
    as_text.quoted_strings_can_be_null = False
    try:
        table = csv.read_csv(pa.BufferReader(content or b"\n"), reading, parsing, as_text)
    except pa.ArrowInvalid:
        raise DataError(
            f"A row of {source} is over 1 MB long. Save it as Parquet or NPZ."
        ) from None
    if wider:
        del table
        return _split(content, separator, source, max(wider.values()))[0], wider
    return table.columns, wider


def _cells(columns: list[pa.ChunkedArray]) -> list[Cells]:
    """Empties `columns` as it goes, so that the file is not held twice."""
    cells = []
    while columns:
        written = columns.pop().fill_null("")
        trimmed = compute.utf8_trim_whitespace(written)
        cells.append(Cells(written if trimmed.equals(written) else trimmed))
    return cells[::-1]


def _tidied(text: str, separator: str, source: str, width: int) -> str:
    """The text as Arrow can split it."""
    if separator == " ":
        text, separator = _with_tabs(text, source, width), "\t"
    elif ' "' in text:
        text = re.sub(rf"(?<![^{separator}\r\n]) *+({_QUOTED}?)", r"\1", text)
    return separator + text if _has_row_names(text, separator) else text


def _has_row_names(text: str, separator: str) -> bool:
    """R quotes text but not numbers, and begins each row with a name that has no heading."""
    lines = re.sub(_QUOTED, '"', text[:_SAMPLE]).splitlines()[:FIRST_ROWS]
    rows = [line.split(separator) for line in lines if line]
    if len(rows) < 2 or set(rows[0]) != {'"'} or set(rows[1]) == {'"'}:
        return False
    whole = rows[1:-1] or rows[1:]  # The last may be cut short.
    return all(len(row) == len(rows[0]) + 1 and row[0] == '"' for row in whole)


def _check_quotes(text: str, separator: str, source: str) -> None:
    """Arrow would take all that follows an open quote for one cell."""
    ends = rf"{separator}\r\n"
    within_a_line = r'"(?:[^"\r\n]++|"")*+"'
    sound = rf'(?:[^"]++|(?<=[^{ends}])"|{within_a_line}|{_QUOTED}(?= *(?![^{ends}])))*+'
    found = re.match(sound, text)
    if found and found.end() < len(text):
        columns, widths = _split(f"{found[0]}_".encode(), separator, source, 1)
        row = len(columns[0])
        raise DataError(
            f"{source}, row {row}, column {widths.get(row, 1)}: a quote opens here and is not "
            "closed at the end of a cell. Close it, or remove it."
        )


def _with_tabs(text: str, source: str, width: int) -> str:
    """Put a tab for each run of spaces. A line with under `width` cells keeps them in place."""
    lines, full = _LINE_END.split(text), ""
    for place, line in enumerate(lines):
        cells = _WORD.findall(line)
        if len(cells) == width:
            full = line
        elif full and 0 < len(cells) < width and not (cells := _aligned(line, full)):
            raise DataError(
                f"{source}, row {place + 1}: a cell is blank, and the spaces do not show which. "
                "Write NA in it, or save the file with commas."
            )
        lines[place] = "\t".join(cells)
    return "\n".join(lines)


def _aligned(line: str, full: str) -> list[str]:
    """Put each cell under the one of the `full` line that it overlaps, or else return none."""
    above, gaps = [word.span() for word in _WORD.finditer(full)], _WORD.split(line)[:-1]
    if "  " not in full.strip() and len(apart := line.split(" ")) == len(above):
        return apart
    if gaps == _WORD.split(full)[: len(gaps)] or "  " not in f" {line.rstrip()}":
        return _WORD.findall(line)
    placed = [""] * len(above)
    for word in _WORD.finditer(line):
        under = [
            i for i, (start, end) in enumerate(above) if start < word.end() and word.start() < end
        ]
        if len(under) != 1 or placed[under[0]]:
            return []
        placed[under[0]] = word[0]
    return placed
