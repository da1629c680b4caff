"""Decoding text in the encodings that editors use, and writing files atomically."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import chardet

PARTIAL = ".partial"
# Windows editors call the last of these ANSI.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode_text(raw: bytes) -> Decoded:
    """Raises `UnicodeError` if the bytes are not text."""
    encoding = chardet.detect(
        raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise UnicodeError("The bytes are not text.")
    return Decoded(raw.decode(encoding), encoding)


def write_atomically(path: Path, content: bytes) -> None:
    with partial_file(path.parent) as file:
        file.write(content)
        keep_as(file, path)


@contextmanager
def partial_file(folder: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, which is removed after the block unless `keep_as` has renamed it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        with path.open("wb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def keep_as(file: BinaryIO, path: Path) -> None:
    """Rename `file` to `path`, and sync both its content and its name against a power cut."""
    file.flush()
    os.fsync(file.fileno())
    os.replace(file.name, path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no such call for a folder.
            os.fsync(folder)
    finally:
        os.close(folder)
