"""The process that reads a user's file before any job does: to show it, or to check a config."""

from pathlib import Path
from typing import Any

from haltode.errors import ConfigError, DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data.named_files import UploadedFiles, read_tables, wrong_columns
from haltode.training.data.preview import preview


def answer(
    question: str, data: dict[str, Any], folder: str, names: dict[str, str], allowed: list[str]
) -> dict[str, Any]:
    """The reply has an `answer`, or else the `problems` of a `ConfigError`."""
    config, uploads = DataConfig.model_validate(data), UploadedFiles(Path(folder), names, allowed)
    try:
        if question == "wrong_columns":
            return {"answer": wrong_columns(config, read_tables(config, uploads))}
        if question == "preview":
            return {"answer": preview(read_tables(config, uploads)[0], config).model_dump()}
        from haltode.training.data.first_config import first_config  # Only this loads torch.

        made, notices = first_config(config, uploads)
        return {"answer": {"text": made.as_yaml(), "notices": notices}}
    except ConfigError as error:
        return {"problems": error.problems}
    except DataError as error:
        return {"problems": [("data", str(error))]}
