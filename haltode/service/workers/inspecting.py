"""The process that reads a user's file before any job does: to show it, or to check a config."""

from pathlib import Path
from typing import Any

from haltode.errors import ConfigError, DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data.equation_columns import Outline
from haltode.training.data.named_files import UploadedFiles, read_tables, wrong_columns
from haltode.training.data.preview import preview


def answer(
    question: str,
    data: dict[str, Any],
    folder: str,
    names: dict[str, str],
    allowed: list[str],
    doses: str | None = None,
) -> dict[str, Any]:
    """The reply has an `answer`, or else the `problems` of a `ConfigError`."""
    config, uploads = DataConfig.model_validate(data), UploadedFiles(Path(folder), names, allowed)
    try:
        if question == "wrong_columns":
            return {"answer": wrong_columns(config, read_tables(config, uploads))}
        if question == "preview":
            return {"answer": preview(read_tables(config, uploads)[0], config).model_dump()}
        if question == "outline":
            return {"answer": Outline.of(read_tables(config, uploads)[0], config)}
        return {"answer": _first_config(config, uploads, question == "first_equations", doses)}
    except ConfigError as error:
        return {"problems": error.problems}
    except DataError as error:
        return {"problems": [("data", str(error))]}


def _first_config(
    data: DataConfig, uploads: UploadedFiles, has_equations: bool, doses: str | None
) -> dict[str, Any]:
    # Only these load torch.
    from haltode.training.data.datasets import load_dataset
    from haltode.training.data.first_config import first_config
    from haltode.training.data.first_equations import first_equations, with_guide

    if not has_equations:
        made, notices = first_config(data, uploads)
        return {"text": made.as_yaml(), "notices": notices}
    made = first_equations(table := read_tables(data, uploads)[0], data, doses)
    return {"text": with_guide(made, table), "notices": list(load_dataset(made, uploads).notices)}
