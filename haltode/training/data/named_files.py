"""The files that a config names, and the columns that it names in them. None of it loads torch."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from haltode.errors import DataError
from haltode.training import allowed
from haltode.training.config.documents import UPLOAD
from haltode.training.config.sections import DataConfig
from haltode.training.data.readers import read_file
from haltode.training.data.table import Reading, Table

_OF_TRAINING_ALONE = ("ignore", "categorical")


class UploadedFiles(NamedTuple):
    """Where a server keeps the files that configs name as upload:ID, and what people call them.

    Any other path must lead into one of `allowed_folders`, unless that is None.
    """

    folder: Path | None = None
    names: Mapping[str, str] = {}
    allowed_folders: Sequence[str] | None = None

    def locate(self, path: str) -> str:
        if not path.startswith(UPLOAD):
            allowed.check(path, self.allowed_folders)
            return path
        if self.folder is None:
            raise DataError(
                f"{path} is a file on a server. Submit the config there, or give a path."
            )
        return str(self.folder / path.removeprefix(UPLOAD))

    def pinned(self, path: str) -> AbstractContextManager[str]:
        """Like `locate`, for a file that is read within the block."""
        if path.startswith(UPLOAD):
            return nullcontext(self.locate(path))
        return allowed.pinned(path, self.allowed_folders)


def read_tables(config: DataConfig, uploads: UploadedFiles) -> list[Table]:
    """The training table, and the test table if there is one."""
    wanted = [name for key, name in config.columns if key != "targets" or config.targets]
    tables: list[Table] = []
    for key, path in config.paths.items():
        reading = reading_of(config, key)._replace(trained=tables[0].notation() if tables else None)
        with uploads.pinned(path) as place:
            tables += read_file(place, wanted, reading, uploads.names.get(path, path))
    if len(tables) > 2:
        raise DataError("A file has its own training and test arrays. Remove data.test_path.")
    return tables


def reading_of(config: DataConfig, path_key: str = "path") -> Reading:
    key = path_key.replace("path", "skip_rows")
    return Reading(config.decimal, config.na_values, getattr(config, key), skip_key=f"data.{key}")


def target_names(config: DataConfig, table: Table) -> list[str]:
    if not config.targets and not table.matching("y"):
        listing = table.listing()
        raise DataError(f"Name what to predict from {table.source} in data.targets. {listing}")
    return list(dict.fromkeys(table.find(name, "data.targets") for name in config.targets or ["y"]))


def wrong_columns(config: DataConfig, tables: list[Table]) -> list[tuple[str, str]]:
    """Each key that names a column which a table lacks, with a message."""
    problems: dict[str, str] = {}
    for table in tables:
        for key, name in config.columns:
            try:
                if key == "targets" and not config.targets:  # This has its own message.
                    target_names(config, table)
                elif table is tables[0] or key not in _OF_TRAINING_ALONE:
                    table.find(name, f"data.{key}")
            except DataError as error:
                problems.setdefault(f"data.{key}", str(error))
    return list(problems.items())
