"""The config that a command's argument stands for: a document, or a first one for a data file."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from haltode.errors import ConfigError
from haltode.imports import lasting_imports
from haltode.spelling import fold
from haltode.training.config.documents import absolute_paths, overridden, read
from haltode.training.config.schema import Config
from haltode.training.config.sections import DataConfig
from haltode.training.config.values import explain

_OF_DATA = (".csv", ".tsv", ".tab", ".dat", ".data", ".parquet", ".npz", ".xlsx", ".xls", ".ods")
# These decide whether sequences and grids are read place by place.
_OF_READING = ("model.settle_time", "model.recall", "model.field", "model.flatten")


def is_data_file(source: str) -> bool:
    return Path(source).suffix.lower() in _OF_DATA


def _key_of(override: str) -> str:
    return fold(override.partition("=")[0].strip())


def config_from(source: str, overrides: Sequence[str]) -> Config:
    if not is_data_file(source):
        return Config.check(absolute_paths(read(source, overrides)))
    # The keys of `data` decide what is proposed, and the others change the proposal.
    of_data = [text for text in overrides if fold(text).replace("=", ".").startswith("data.")]
    others = [text for text in overrides if text not in of_data]
    given = absolute_paths(overridden({"data": {"path": source}}, of_data))
    try:
        data = DataConfig.model_validate(given["data"])
    except ValidationError as error:
        found = error.errors()
        for details in found:
            details["loc"] = ("data", *details["loc"])
        raise ConfigError([explain(Config, details) for details in found]) from None

    with lasting_imports():  # Only a data file makes a command load torch to get its config.
        from haltode.training.data.first_config import first_config
        from haltode.training.data.first_equations import first_equations
        from haltode.training.data.named_files import UploadedFiles, read_tables

    if "model.kind=equations" in (fold(text).replace(" ", "") for text in others):
        config = first_equations(read_tables(data, UploadedFiles())[0], data)
    else:
        of_reading = [text for text in others if _key_of(text) in _OF_READING]
        model = overridden({"model": {}}, of_reading)["model"]
        config = first_config(data, UploadedFiles(), model)[0]
    proposed = config.model_dump(exclude_unset=True)
    return Config.check(absolute_paths(overridden(proposed, others)))
