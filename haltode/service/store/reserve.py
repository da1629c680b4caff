"""Room that is set aside in the data folder, so that a full disk does not refuse its own remedy.

Ending or deleting a job is a write to the database. SQLite needs room for any write, and even to
open a database.
"""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from haltode.training.files import write_atomically

_PIECE = 1 << 19
_BYTES = 16 * _PIECE

Outcome = TypeVar("Outcome")


def is_disk_full(error: BaseException) -> bool:
    cause = getattr(error, "orig", error)  # The driver's own error, if it is the database's.
    return (
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        # The second is of the index that SQLite makes beside a database as it opens it.
        or getattr(cause, "sqlite_errorname", None) in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
        or getattr(cause, "sqlstate", None) == "53100"
    )


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "reserve"

    def is_all_that_is_left(self) -> bool:
        return shutil.disk_usage(self._file.parent).free <= _PIECE

    def refill(self) -> None:
        if self._size() < _BYTES and shutil.disk_usage(self._file.parent).free > 2 * _BYTES:
            # Random bytes take their room on a file system that compresses, too.
            write_atomically(self._file, os.urandom(_BYTES))

    def spend_on(self, write: Callable[[], Outcome]) -> Outcome:
        """Make the write, giving up a piece of the reserve each time that it finds no room.

        Other writers may take what is freed, so the rest is kept for the next remedy.
        """
        while True:
            try:
                return write()
            except Exception as error:
                if not is_disk_full(error) or not (size := self._size()):
                    raise
                os.truncate(self._file, max(0, size - _PIECE))

    def _size(self) -> int:
        with suppress(FileNotFoundError):
            return self._file.stat().st_size
        return 0
