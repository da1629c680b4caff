"""Keeping the paths that a server's jobs read inside the folders of its --allow-path.

`folders` have no links in them. None stands for a run without a server, which may read anything.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from haltode.errors import DataError

ADVICE = (
    "Send the file with `haltode upload` and give the path that it prints, or give an "
    "absolute path inside a folder that the server allows with --allow-path."
)


def is_inside(path: str, folders: Sequence[str]) -> bool:
    """Whether the path leads into one of the folders just now."""
    try:
        return os.path.isabs(path) and any(map(Path(path).resolve().is_relative_to, folders))
    except (OSError, RuntimeError):  # The path is too long, or has a loop of links.
        return False


def check(path: str, folders: Sequence[str] | None) -> None:
    """Raise `DataError` if the path leads outside; or if it is a folder, and a link in it does."""
    if folders is None:
        return
    waiting, seen = [path], set[str]()
    while waiting:
        if not is_inside(name := waiting.pop(), folders):
            raise _outside(name)
        if os.path.isdir(name) and (real := os.path.realpath(name)) not in seen:
            seen.add(real)
            with os.scandir(name) as entries:
                waiting += [entry.path for entry in entries if entry.is_symlink() or entry.is_dir()]


@contextmanager
def pinned(path: str, folders: Sequence[str] | None) -> Iterator[str]:
    """Check a file, and yield a path to open it by, which on Linux no new link can divert."""
    check(path, folders)
    if folders is None or not hasattr(os, "O_PATH"):
        yield path
        return
    try:
        handle = os.open(path, os.O_PATH)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        if not is_inside(held := f"/proc/self/fd/{handle}", folders):
            raise _outside(path)
        yield held
    finally:
        os.close(handle)


def _outside(path: str) -> DataError:
    return DataError(f"{path} leads outside the folders that this server may read. {ADVICE}")
