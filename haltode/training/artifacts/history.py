"""A run's records on disk: writing them, and reading them back without torch."""

import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import safetensors

from haltode.errors import HaltodeError, TrainingError
from haltode.training.files import decode_text, write_atomically
from haltode.training.records import (
    FIT_FILE,
    FIT_VERSION,
    HALTING_FILE,
    HALTING_VERSION,
    METRICS_FILE,
    MODEL_FILE,
    Record,
    checkpoint_file,
    encode,
    with_named_warnings,
)


class History(NamedTuple):
    name: str
    config: Record  # empty, if only the records are there
    records: list[Record]
    halting: Record | None
    fit: Record | None = None


def read_history(path: Path) -> History:
    """Read a run's folder, or a file of records such as `haltode watch --json` prints."""
    file = path / METRICS_FILE if path.is_dir() else path
    if not file.exists():
        raise HaltodeError(f"{path} has no {METRICS_FILE}. Name the --out folder of a run.")
    if file.name != METRICS_FILE:
        return History(file.stem, {}, _records(file), None)
    folder = file.resolve().parent
    halting = _snapshot(folder / HALTING_FILE, HALTING_VERSION)
    fit = _snapshot(folder / FIT_FILE, FIT_VERSION)
    return History(folder.name, _config(folder), _records(file), halting, fit)


def _records(file: Path) -> list[Record]:
    try:
        lines = decode_text(file.read_bytes()).text.splitlines(keepends=True)
    except UnicodeError:
        raise HaltodeError(f"{file} is not text. Name the --out folder of a run.") from None
    records = []
    for number, line in enumerate(lines, 1):
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if isinstance(record, dict) and (
            record.get("type") == "state" or {"type", "step"} <= set(record)
        ):
            records.append(record)
        elif line.strip() and line.endswith(("\n", "\r")):  # The last may be still being written.
            raise HaltodeError(
                f"{file}, line {number}, is not a record of a run. Remove that line."
            )
    return list(with_named_warnings(records))


def _config(folder: Path) -> Record:
    for name in (MODEL_FILE, checkpoint_file("last")):
        with (
            suppress(OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError),
            safetensors.safe_open(folder / name, "numpy") as file,
        ):
            return json.loads(file.metadata()["config"])
    return {}


def _snapshot(file: Path, latest_version: int) -> Record | None:
    try:
        content = json.loads(file.read_bytes())
        if content["version"] > latest_version:
            raise HaltodeError(f"{file} was written by a newer haltode. Upgrade to read it.")
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        raise HaltodeError(f"{file} is damaged. Remove it to plot the rest.") from None
    return content


class Journal:
    """Appends to a run's `metrics.jsonl`, which it starts with the `earlier` records."""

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
        """Sync the records to disk, and return how many there are."""
        os.fsync(self._file.fileno())
        return self._count


def _line(seq: int, record: Record) -> bytes:
    return f"{encode({'seq': seq, **record})}\n".encode()


def read_records(folder: Path, count: int) -> list[Record]:
    """Read the first `count` records, which a resumed run repeats."""
    path = folder / METRICS_FILE
    try:
        with path.open("rb") as file:
            records = [json.loads(line) for line in islice(file, count)]
        if [record.pop("seq") for record in records] == list(range(1, count + 1)):
            return list(with_named_warnings(records))
    except (OSError, ValueError, KeyError):
        pass
    raise TrainingError(
        f"{path} does not have the {count:,} records that came before the checkpoint, so the run "
        "cannot resume. Restore that file, or train again."
    )
