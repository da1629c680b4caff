"""A column of text, which Arrow holds and works on."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from haltode.training.data.signature import Mark, Numbers

Mask = NDArray[np.bool_]
_ROWS_AT_ONCE = 1000


class Text(NamedTuple):
    """A column's different values in order of appearance, and which one each row has."""

    values: list[str]
    codes: NDArray[np.intp]

    def first_row(self, value: int) -> int:
        return int(np.argmax(self.codes == value))


@dataclass(frozen=True, eq=False)
class Cells:
    """A column's cells as they were written, without the spaces around them."""

    array: pa.ChunkedArray
    mark: Mark | None = None  # known if the numbers came as numbers, and we wrote them out

    @classmethod
    def of(cls, cells: Iterable[object]) -> Self:
        cells = list(cells)
        mark: Mark | None = None
        if any(isinstance(cell, float | np.floating) and cell % 1 > 0 for cell in cells):
            mark = "point"
        return cls(pa.chunked_array([list(map(_text, cells))], pa.string()), mark)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: int) -> str:
        return self.array[row].as_py()

    def __iter__(self) -> Iterator[str]:
        for part in self.parts():
            yield from part.array.to_pylist()

    def parts(self) -> Iterator[Self]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield replace(self, array=self.array.slice(start, _ROWS_AT_ONCE))

    def select(self, rows: NDArray[np.intp]) -> Self:
        """Some rows, which may repeat. A run of them is not copied."""
        if len(rows) and (np.diff(rows) == 1).all():
            return replace(self, array=self.array.slice(rows[0], len(rows)))
        return replace(self, array=self.array.take(rows))

    def equal(self, text: str) -> Mask:
        return compute.equal(self.array, text).to_numpy()

    def search(self, pattern: str) -> Mask:
        return compute.match_substring_regex(self.array, pattern).to_numpy()

    @cached_property
    def text(self) -> Text:
        values = self.array.unique()
        return Text(values.to_pylist(), compute.index_in(self.array, values).to_numpy().astype(int))

    @cached_property
    def with_marks(self) -> list[str]:
        """The first different cells that have a point or a comma."""
        return self.array.filter(self.search("[.,]")).unique()[:_ROWS_AT_ONCE].to_pylist()

    def plain_numbers(self, mark: Mark, blanks: Collection[str]) -> Numbers | None:
        """The values, if each cell is blank or has only a sign, digits, a mark and an exponent."""
        values, marks, end = np.empty(len(self)), pa.array(blanks, pa.string()), 0
        for cells in self.array.chunks:
            cells = compute.if_else(compute.is_in(cells, marks), None, cells)
            if mark == "comma":
                cells = compute.replace_substring(cells, ".", "?")  # It would group digits.
                cells = compute.replace_substring(cells, ",", ".")
            try:
                part = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
            except pa.ArrowInvalid:
                return None
            if np.isfinite(part).sum() + cells.null_count < len(part):
                return None
            start, end = end, end + len(part)
            values[start:end] = part
        return values


def _text(cell: object) -> str:
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0")
    if not isinstance(cell, bytes):  # JSON can hold half of a surrogate pair, and Arrow cannot.
        cell = str("" if cell is None else cell).encode(errors="backslashreplace")
    return cell.decode(errors="backslashreplace").replace("\0", "").strip()
