"""Temporary folders that can be cleared away after their process was killed.

The process holds a lock on a file in the folder, and the system releases that when it dies.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = "haltode-", "in-use"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder for the length of the block, in `parent` or else the system's temporary folder."""
    if parent is not None:
        parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        with (folder / "new").open("wb") as lock:
            with suppress(OSError):  # Where there are no locks, none can be taken to remove it.
                fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / _LOCK)  # So it is never seen before it is locked.
            yield folder


def remove_abandoned(parent: Path | None = None) -> None:
    """Remove the scratch folders whose processes have died."""
    try:
        parent = parent or Path(tempfile.gettempdir())
    except FileNotFoundError:  # Python takes only a folder that it can write to, and all are full.
        parent = Path(os.environ.get("TMPDIR", "/tmp"))
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            with (folder / _LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
