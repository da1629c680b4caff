"""A run's records on disk, from which a resumed run repeats those up to its checkpoint."""

import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from haltode.errors import TrainingError
from haltode.training.files import write_atomically
from haltode.training.records import METRICS_FILE, Record, encode


class Journal:
    def __init__(self, out: Path, earlier: list[Record]) -> None:
        lines = (_line(seq, record) for seq, record in enumerate(earlier, 1))
        write_atomically(out / METRICS_FILE, b"".join(lines))
        self.folder = out
        self._file, self._count = (out / METRICS_FILE).open("ab"), len(earlier)

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, half a record is still waiting to be written.
            self._file.close()

    def add(self, record: Record) -> None:
        self._count += 1
        self._file.write(_line(self._count, record))
        self._file.flush()

    def sync(self) -> int:
        """How many records there are, all of which will now survive a power cut."""
        os.fsync(self._file.fileno())
        return self._count


def _line(seq: int, record: Record) -> bytes:
    return f"{encode({'seq': seq, **record})}\n".encode()


def read_records(folder: Path, count: int) -> list[Record]:
    """The first so many."""
    path = folder / METRICS_FILE
    try:
        with path.open("rb") as file:
            records = [json.loads(line) for line in islice(file, count)]
        if [record.pop("seq") for record in records] == list(range(1, count + 1)):
            return records
    except (OSError, ValueError, KeyError):
        pass
    raise TrainingError(
        f"{path} does not have the {count:,} records that came before the checkpoint, so the run "
        "cannot resume. Restore that file, or train again."
    )
