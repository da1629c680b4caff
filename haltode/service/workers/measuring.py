"""The process that finds what a packed file unpacks to, before the server takes the file.

A size that a file states is believed only if it is too large. Damage ends the count of that part,
as it will end the reading, and is left for the reader to report.
"""

import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import IO, Any

Stream = IO[bytes] | gzip.GzipFile

_GZIP, _ZIP, _PARQUET = b"\x1f\x8b", b"PK\3\4", b"PAR1"
_CHUNK = 1 << 20
_DEEPEST = 4  # archives within archives. One can be made to hold itself.

# A string takes an offset besides its text, and Parquet keeps small integers as INT32.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8}
_WIDTHS |= {"INT96": 8, "INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
_DICTIONARY, _PREFIXES = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}, "DELTA_BYTE_ARRAY"
_CODES_AT_ONCE, _STRINGS_AT_ONCE = 1 << 18, 64


def is_packed(file: Stream) -> bool:
    file.seek(0)
    return file.read(4).startswith((_GZIP, _ZIP, _PARQUET))


def _unpacked(file: IO[bytes], most: int, depth: int = 0) -> int:
    """The bytes that a packed file unpacks to. The count stops once it is over `most`."""
    file.seek(0)
    start, total = file.read(4), 0
    file.seek(0)
    with suppress(Exception):  # Each format and each codec has errors of its own.
        if start == _PARQUET:
            parts = _parquet_parts(file)
        elif start == _ZIP:
            parts = _zip_parts(zipfile.ZipFile(file), most, depth)
        else:
            parts = iter([_stream_bytes(gzip.GzipFile(fileobj=file), most, depth)])
        for total in accumulate(parts):
            if total > most:
                break
    return total


def _stream_bytes(stream: Stream, most: int, depth: int) -> int:
    """The stream's length; or if it is a packed file too, and that is more, what it unpacks to."""
    size = 0
    with suppress(Exception):
        while size <= most and (chunk := stream.read(_CHUNK)):
            size += len(chunk)
        if size <= most and is_packed(stream):
            if depth == _DEEPEST:
                return most + 1
            stream.seek(0)
            return max(size, _unpacked(io.BytesIO(stream.read()), most, depth + 1))
    return size


def _zip_parts(archive: zipfile.ZipFile, most: int, depth: int) -> Iterator[int]:
    if (stated := sum(member.file_size for member in archive.infolist())) > most:
        yield stated
    for member in archive.infolist():
        member.file_size = most + 2 * _CHUNK  # Python would stop at the stated size; others do not.
        with suppress(Exception):
            yield _stream_bytes(archive.open(member), most, depth)


def _parquet_parts(file: IO[bytes]) -> Iterator[int]:
    """Its "uncompressed" sizes are of values that are still encoded, so count the values."""
    from pyarrow import parquet  # The server imports this module too.

    metadata = parquet.read_metadata(file)
    coded, prefixed = [], []
    for group in range(metadata.num_row_groups):
        for place in range(metadata.num_columns):
            column, chunk = metadata.schema.column(place), metadata.row_group(group).column(place)
            width = _WIDTHS.get(column.converted_type) or _WIDTHS.get(column.physical_type)
            size = chunk.num_values * (width or column.length)
            if column.physical_type != "BYTE_ARRAY":
                yield max(0, size)
            elif _PREFIXES in chunk.encodings:
                prefixed.append((group, place))
                yield max(0, size)
            elif _DICTIONARY.intersection(chunk.encodings):
                coded.append((group, place))
                yield max(0, size)
            else:
                yield max(0, size, chunk.total_uncompressed_size)
    # Only reading tells how long these strings are. As codes, repeated ones take no memory.
    for chunks, as_codes in ((coded, True), (prefixed, False)):
        places = sorted({place for _, place in chunks}) if as_codes else None
        reader = parquet.ParquetFile(file, metadata=metadata, read_dictionary=places).reader
        rows = _CODES_AT_ONCE if as_codes else _STRINGS_AT_ONCE
        for group, place in chunks:
            for batch in reader.iter_batches(rows, [group], [place], use_threads=False):
                yield _text_bytes(batch.column(0))


def _text_bytes(values: Any) -> int:
    """The length of all the strings in an Arrow array that has one kind of leaf."""
    import pyarrow as pa
    from pyarrow import compute

    if isinstance(values, pa.ExtensionArray):
        return _text_bytes(values.storage)
    if pa.types.is_struct(values.type):
        return _text_bytes(values.field(0))
    if pa.types.is_nested(values.type):
        return _text_bytes(values.values)
    if pa.types.is_dictionary(values.type):
        lengths = compute.binary_length(values.dictionary).take(values.indices)
        return compute.sum(lengths).as_py() or 0
    return values.nbytes


def answer(path: str, most: int) -> dict[str, Any]:
    with open(path, "rb") as file:
        return {"bytes": _unpacked(file, most)}
