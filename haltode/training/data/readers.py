"""From a file, or from arrays in memory, to tables. A file's first bytes say what it is."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np

from haltode.errors import DataError
from haltode.training.data import idx
from haltode.training.data.json_rows import is_json, read_json
from haltode.training.data.table import Column, Reading, Table, named_columns
from haltode.training.files import decode_text

_OF_A_SPLIT = re.compile(r"(train|test)_(.+)|(.+)_(train|test)", re.IGNORECASE)
_DAMAGE = (ValueError, OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_ZIP, _OLD_EXCEL = (b"PK\3\4", b"PK\5\6"), b"\xd0\xcf\x11\xe0"


def read_file(
    path: str | Path,
    wanted: Sequence[str],
    reading: Reading,
    source: str | None = None,
) -> list[Table]:
    """Read one table, or two if the arrays are named like `x_train` and `x_test`.

    For predicting, only the second of those is read, and the file may also be JSON.

    Args:
        wanted: The columns that will be asked for, if known. They tell a header from a title.
        source: What messages call the file, if not its path.
    """
    # These load Arrow, which a run that reads no file does without.
    from haltode.training.data import delimited, sheet, workbooks

    source = source or str(path)
    try:
        content = idx.unpack(Path(path).expanduser().read_bytes(), source)
    except OSError as error:
        raise DataError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    if content.startswith(b"PAR1"):
        tables = [_parquet(content, source)]
    elif content.startswith(_OLD_EXCEL) or _is_other_zip(content):
        return [sheet.as_table(workbooks.read_workbook(content, source), wanted, reading)]
    elif content.startswith((*_ZIP, b"\x93NUMPY")):
        tables = _numpy(content, source)
    elif content.startswith(b"\0\0\x08\x03"):
        tables = [from_array(idx.decode(content, 3, source), source)]
    else:
        try:
            text, encoding = decode_text(content.rstrip(b"\x1a"))  # DOS ends a file with that.
        except UnicodeError:
            raise DataError(
                f"{source} is not CSV, a workbook, Parquet or NPZ. Save it as one, with text in "
                "UTF-8."
            ) from None
        if not reading.for_training and is_json(text):
            return [from_values(read_json(text, wanted), source, reading)]
        del content  # Each of these takes as much memory as the file.
        file = delimited.examine(text, source, wanted, reading)
        del text
        cells = delimited.as_sheet(file)
        del file
        table = sheet.as_table(cells, wanted, reading)
        release_unused_memory()
        if encoding == "cp1252":
            table.note(
                f"{source} is not valid UTF-8, and is read as Windows-1252. If letters come out "
                "wrong, such as Ã© for é, save it again as UTF-8."
            )
        return [table]
    if not reading.for_training:
        tables = tables[-1:]
    first, *others = (replace(table, reading=reading) for table in tables)
    unskipped = reading._replace(skip_rows=(), skip_key="data.test_skip_rows")
    return [first.without_skipped(), *(replace(table, reading=unskipped) for table in others)]


def release_unused_memory() -> None:
    """Arrow keeps what it has freed in reserve, where NumPy and torch cannot use it."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()


def _is_other_zip(content: bytes) -> bool:
    """Whether it is a zip file with something other than arrays in it."""
    with suppress(*_DAMAGE):
        if content.startswith(_ZIP):
            names = zipfile.ZipFile(io.BytesIO(content)).namelist()
            return not all(name.endswith(".npy") for name in names)
    return False


def _numpy(content: bytes, source: str) -> list[Table]:
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [from_array(loaded, source)]
        arrays = dict(loaded)
    except _DAMAGE as error:
        if "allow_pickle" not in str(error):
            raise DataError(f"{source} is damaged ({error}). Save it again.") from None
        raise DataError(
            f"{source} has an array of Python objects, and reading those could run code. Convert "
            "it with `.astype(str)` or `.astype(float)` before saving."
        ) from None
    scalars = [repr(name) for name, array in arrays.items() if not array.ndim]
    arrays = {name: array for name, array in arrays.items() if array.ndim}
    splits: dict[str, dict[str, Any]] = {"train": {}, "test": {}}
    for name, array in arrays.items():
        if parts := _OF_A_SPLIT.fullmatch(name):
            splits[(parts[1] or parts[4]).lower()][parts[2] or parts[3]] = array
    if all(splits.values()) and sum(map(len, splits.values())) == len(arrays):
        tables = [from_columns(found, f"{source} ({split})") for split, found in splits.items()]
    else:
        tables = [from_columns(arrays, source)]
    if scalars:
        tables[0].note(f"{source} has single values, which are left out: {', '.join(scalars)}.")
    return tables


def _parquet(content: bytes, source: str) -> Table:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{source} is a damaged Parquet file ({error}). Save it again.") from None

    def cells(column: Any) -> Any:
        plain = pa.types.is_primitive(column.type) and not pa.types.is_boolean(column.type)
        return column.to_numpy() if plain else column.to_pylist()

    pairs = zip(table.column_names, table.columns, strict=True)
    kept = [(name, cells(x)) for name, x in pairs if not name.startswith("__index_level_")]
    found = _from_pairs(kept, source)
    if len(kept) < table.num_columns:
        found.note(f"The index that pandas saved in {source} is left out.")
    return found


def is_table(given: object) -> bool:
    """Whether `given` is a mapping of columns or a data frame."""
    return isinstance(given, Mapping) or (hasattr(given, "columns") and hasattr(given, "items"))


def from_values(given: Any, source: str, reading: Reading) -> Table:
    """Make a table from named columns, or else from an array."""
    table = from_columns(given, source) if is_table(given) else from_array(given, source)
    return replace(table, reading=reading).without_skipped()


def from_array(array: Any, source: str) -> Table:
    """A structured array's fields are named columns. Any other is one column without a name."""
    if names := getattr(getattr(array, "dtype", None), "names", None):
        return from_columns({name: array[name] for name in names}, source)
    return replace(from_columns({"1": array}, source), named=False)


def from_columns(given: Mapping[Any, Any], source: str) -> Table:
    """Make a table from a mapping of columns or a data frame. Its rows count from 0."""
    return _from_pairs(given.items(), source)


def _from_pairs(given: Iterable[tuple[Any, Any]], source: str) -> Table:
    pairs: list[tuple[str, Column | DataError]] = []
    for name, cells in given:
        try:
            pairs.append((str(name), _column(cells, f"{str(name)!r} in {source}")))
        except DataError as error:
            pairs.append((str(name), error))
    lengths = {i: len(x) for i, (_, x) in enumerate(pairs) if not isinstance(x, DataError)}
    if not lengths and pairs and isinstance(first := pairs[0][1], DataError):
        raise first
    if not (rows := max(multimode(lengths.values()), default=0)):
        raise DataError(f"{source} has no rows.")
    for i in (i for i, length in lengths.items() if length != rows):
        name, problem = pairs[i][0], f"one entry for each row, but it has {lengths[i]:,}"
        pairs[i] = name, DataError(f"{name!r} in {source} must have {problem} for {rows:,}.")
    notices: list[str] = []
    columns = named_columns(pairs, source, notices)
    return Table(source, columns, np.arange(rows, dtype=np.uint32), notices=notices)


def _column(cells: Any, what: str) -> Column:
    if hasattr(cells, "detach"):  # It is a tensor. Reading a file must not load torch.
        cells = cells.detach().cpu()
        cells = cells.float() if cells.is_floating_point() and cells.itemsize < 4 else cells
    elif hasattr(cells, "isna") and cells.isna().any():  # pandas has several missing values.
        cells = cells.astype(object).where(cells.notna(), None)
    try:
        array = np.asarray(cells)
        if array.dtype == object and array.ndim == 1 and any(map(np.ndim, array)):
            array = np.stack(list(array))
        if array.dtype == object and array.ndim > 1:
            array = array.astype(np.float64)
    except (ValueError, TypeError):
        problem = f"The rows of {what} must all be numbers of one shape"
        raise DataError(f"{problem}. Pad any that are shorter.") from None
    if array.dtype.kind in "OUS" and array.ndim and array.size == len(array):
        from haltode.training.data.columns import Cells

        return Cells.of(array.reshape(-1))
    if array.dtype.kind not in "biufmM" or not array.ndim or 0 in array.shape[1:]:
        raise DataError(
            f"{what} must have real numbers or one piece of text for each row, but it is "
            f"{array.dtype} of shape {array.shape}."
        )
    return array
