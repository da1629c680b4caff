"""Named columns, whatever file they came from, and errors that name the cell at fault."""

import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from operator import index
from typing import TYPE_CHECKING, Any, NamedTuple, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from haltode.errors import DataError
from haltode.spelling import suggest
from haltode.training.data import numerals, quantities
from haltode.training.data.signature import Mark, Notation, Numbers, TimeForm

if TYPE_CHECKING:  # Arrow is slow to load, so a run without text in a table does without it.
    from haltode.training.data.columns import Cells, Text

Column: TypeAlias = "Cells | NDArray[Any]"

_MOST_LISTED = 30
_MOST_CATEGORIES, _FEW = 1000, 5
# These mark missing text. Unlike among numbers, "None" and "-" may well be categories.
_NO_TEXT = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")


def spelling(name: str, case_sensitive: bool = False) -> str:
    """Normalise a name's Unicode form, its white space and, unless it matters, its letter case."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", name)
        name = "".join(c for c in name if unicodedata.category(c) != "Cf")
    name = " ".join(name.split())
    return name if case_sensitive else name.casefold()


def heading(name: str) -> str:
    """Normalise a column's name for matching. Underscores count as spaces, and 400.0 is 400.

    NumPy writes `# ` before its header, so that does not count.
    """
    name = spelling(name.replace("_", " ")).removeprefix("# ")
    return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name


def most_categories(rows: int) -> int:
    """With more different pieces of text than this, a column is one of identifiers."""
    return min(max(rows // 2, _FEW), _MOST_CATEGORIES)


class _LazyColumnErrors(dict[str, Any]):
    """A column that cannot be read is an error only if it is used."""

    def __getitem__(self, name: str) -> Column:
        if isinstance(column := super().__getitem__(name), DataError):
            raise DataError(f"{column} To train without it, list it in data.ignore.")
        return column


def named_columns(
    pairs: Iterable[tuple[str, "Column | DataError"]], source: str, notices: list[str]
) -> Mapping[str, Column]:
    """Gather columns by name. Using one that is an error, or that shares its name, raises."""
    columns = _LazyColumnErrors()
    for name, column in pairs:
        if name in columns:
            column = DataError(f"{source} has two columns called {name!r}. Rename one.")
            notices.append(f"{source} has two columns called {name!r}, so neither can be used.")
        columns[name] = column
    return columns


class Reading(NamedTuple):
    """What the user, or the training file, has settled about how a file is read."""

    decimal: Mark | None = None  # for numbers that can be read both ways
    na_values: Sequence[str] | None = None  # the marks of a missing value, if not the usual ones
    skip_rows: Sequence[int] = ()
    trained: Notation | None = None  # of the training file, if this is another
    skip_key: str = "data.skip_rows"  # the setting that `skip_rows` came from

    @property
    def named(self) -> bool | None:
        return self.trained.named if self.trained else None

    @property
    def trained_commas(self) -> str | None:
        return self.trained.commas_between if self.trained else None

    @property
    def trained_symbols(self) -> Mapping[str, str]:
        return self.trained.symbols if self.trained else {}

    @property
    def for_training(self) -> bool:
        return self.skip_key.startswith("data.")

    def key(self, name: str) -> str:
        """A setting's name: in a config's data section, or bare when predicting."""
        return f"data.{name}" if self.for_training else name

    def skipping(self, rows: Iterable[SupportsIndex]) -> str:
        """The advice to leave out some rows. The dashboard makes a button of such a setting."""
        more = [index(row) for row in islice(rows, _MOST_LISTED)]
        what = f"row {more[0]}" if len(more) == 1 else "such rows"
        return f"leave {what} out with `{self.skip_key}: {sorted({*self.skip_rows, *more})}`"


@dataclass(frozen=True)
class Table:
    source: str
    columns: Mapping[str, Column]
    rows: NDArray[np.uint32]  # each row's number, as error messages give it
    reading: Reading = field(default_factory=Reading)
    named: bool = True  # false if there was no header, so that the names are 1, 2, …
    separator: str | None = None  # between the cells of a CSV file
    index: Mapping[str, Column] = field(default_factory=dict)  # columns that only name the rows
    # Reading a column adds to these: what was left out or assumed; each column's currency or
    # percent sign; and, if `refuse` is not to raise, why each row cannot be used.
    notices: list[str] = field(default_factory=list)
    symbols: dict[str, str] = field(default_factory=dict)
    reasons: dict[int, str] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def without(self, numbers: ArrayLike, taken_for: str | None = None) -> Self:
        """Leave out the rows with these numbers, with a notice if it says what they are."""
        if not (dropped := np.isin(self.rows, numbers)).any():
            return self
        if dropped.all():
            raise DataError(f"{self.source} has no rows of data.")
        if taken_for:
            first, rows = int(dropped.argmax()), self.rows[dropped]
            cell = next(filter(None, (self.cells(name)[first] for name in self.columns)), "")
            more = f", with {len(rows) - 1:,} more, up to row {rows[-1]}" * (len(rows) > 1)
            self.note(
                f"Row {rows[0]} of {self.source} ({reprlib.repr(cell)}) is taken for {taken_for}, "
                f"and left out{more}."
            )
        kept = np.flatnonzero(~dropped)
        columns = _LazyColumnErrors(self.columns.items())
        for name, column in columns.items():
            if not isinstance(column, DataError):
                columns[name] = (
                    column[kept] if isinstance(column, np.ndarray) else column.select(kept)
                )
        return replace(self, columns=columns, rows=self.rows[kept])

    def without_skipped(self) -> Self:
        key, skipped = self.reading.skip_key, self.reading.skip_rows
        if absent := [row for row in skipped if not self.rows[0] <= row <= self.rows[-1]]:
            raise DataError(
                f"{key} names row {absent[0]}, and {self.source} has the rows {self.rows[0]} to "
                f"{self.rows[-1]}. Correct it."
            )
        if skipped:
            self.note(f"{key} leaves out {len(set(skipped)):,} of the rows of {self.source}.")
        return self.without(skipped)

    def notation(self, times: TimeForm | None = None) -> Notation:
        has_commas = any(self.cells(name).search(",").any() for name in self.text_columns)
        commas_between = self.separator if has_commas and "comma" in self.marks[1] else None
        return Notation(
            named=self.named, commas_between=commas_between, times=times, symbols=self.symbols
        )

    def matching(self, name: str) -> list[str]:
        return [name] if name in self.columns else self._headings.get(heading(name), [])

    @cached_property
    def _headings(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.columns:
            names[heading(name)].append(name)
        return names

    def find(self, name: str, named_by: str) -> str:
        """This table's spelling of a column's name. Errors say that `named_by` asked for it."""
        if len(found := self.matching(name)) == 1:
            return found[0]
        if found:
            raise DataError(f"{named_by} names {name!r}, which in {self.source} could be {found}.")
        hint = suggest(name, list(self.columns)) if len(self.columns) <= _MOST_LISTED else ""
        raise DataError(
            f"{named_by} names the column {name!r}, which {self.source} lacks. "
            + (hint if hint and self.named else self.listing())
        )

    def listing(self) -> str:
        if not self.named:
            return f"It has no header row, so its columns are called 1 to {len(self.columns)}."
        more = ", …" if len(self.columns) > _MOST_LISTED else "."
        return f"Its columns are {', '.join(map(repr, islice(self.columns, _MOST_LISTED)))}{more}"

    def error(self, name: str, row: SupportsIndex, problem: str) -> DataError:
        return DataError(f"{self.source}, row {self.rows[index(row)]}, column {name!r}: {problem}")

    def refuse(self, name: str, codes: Any, problems: Mapping[int, str], advice: str) -> None:
        """Raise for the rows whose code has a problem, or else enter them in `reasons`."""
        rows = np.flatnonzero(np.isin(codes, list(problems))).tolist() if problems else []
        if self.reasons is not None:
            for row in rows:
                self.reasons.setdefault(row, f"In column {name!r}, {problems[codes[row]]}")
        elif rows:
            skipping = self.reading.skipping(self.rows[rows])
            raise self.error(name, rows[0], f"{problems[codes[rows[0]]]} {advice} or {skipping}.")

    @property
    def text_columns(self) -> list[str]:
        pairs = self.columns.items()
        return [name for name, x in pairs if not isinstance(x, np.ndarray | DataError)]

    @cached_property
    def marks(self) -> tuple[set[Mark], set[Mark]]:
        return quantities.marks_of(self)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one cell, which in an array may hold many numbers."""
        return column.shape[1:] if isinstance(column := self.columns[name], np.ndarray) else ()

    def is_numeric(self, name: str) -> bool:
        """Whether most cells are numbers. A mistyped number is then an error, not a category."""
        if isinstance(column := self.columns[name], np.ndarray):
            return column.dtype.kind != "b" or column.ndim > 1
        for part in column.parts():
            if (values := part.plain_numbers("point", self.blanks)) is not None:
                if not np.isnan(values).all():
                    return True
            elif filled := [cell for cell in part if not self.is_blank(cell)]:
                return numerals.mostly_numbers(filled)
        return True

    def is_blank(self, cell: str) -> bool:
        """Whether the cell marks a missing number or time."""
        return cell.lower() in self.blanks

    @cached_property
    def blanks(self) -> frozenset[str]:
        """The marks of a missing number, in the usual letter cases."""
        marks = numerals.BLANKS if self.reading.na_values is None else {"NaN", *self.no_text}
        return frozenset(x for mark in marks for x in (mark, mark.lower(), mark.upper(), "NaN"))

    @cached_property
    def no_text(self) -> set[str]:
        """The cells that mark a missing category or label."""
        marks = self.reading.na_values
        return {"", *map(str.strip, _NO_TEXT if marks is None else marks)}

    def cells(self, name: str) -> "Cells":
        """A column as text."""
        from haltode.training.data.columns import Cells

        if isinstance(column := self.columns[name], Cells):
            return column
        if column.size != len(column):
            raise DataError(f"{name!r} in {self.source} must have one value for each row.")
        return Cells.of(column.reshape(-1))

    def text(self, name: str) -> "Text":
        return self.cells(name).text

    def numbers(self, name: str) -> Numbers:
        """A column as a matrix, (rows, numbers in a cell), with NaN where one is missing."""
        mark: Mark = "point"
        if not isinstance(column := self.columns[name], np.ndarray):
            column, mark = quantities.read_numbers(self, name)
        elif column.dtype.kind in "mM":
            seconds = (column - np.zeros((), column.dtype)) / np.timedelta64(1, "s")
            return seconds.reshape(len(self), -1)
        values = column.reshape(len(self), -1).astype(np.float64, copy=column is self.columns[name])
        for cell in self.reading.na_values or ():  # With -999 among them, -999.0 is missing too.
            if (number := numerals.parse(cell, mark)) is not None:
                values[values == number] = np.nan
        if (infinite := np.isinf(values)).any():
            self.refuse(name, infinite.any(1), {True: "a value is infinite."}, "Correct it,")
        return values
