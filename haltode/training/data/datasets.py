"""Loading the data that a config names."""

import reprlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from haltode import registry
from haltode.errors import PluginError
from haltode.training import allowed
from haltode.training.config.named_series import NAMED_SERIES, with_columns
from haltode.training.config.schema import Config
from haltode.training.config.sections import DataConfig
from haltode.training.data import (
    equation_series,
    generated,
    generated_series,
    samples,
    series_splits,
    sums,
)
from haltode.training.data.images import load_images
from haltode.training.data.named_files import UploadedFiles, read_tables, reading_of
from haltode.training.data.readers import from_columns, is_table, release_unused_memory
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Dataset, hold_out
from haltode.training.data.table import Table, heading

_DATASETS: dict[str, Callable[[DataConfig, int], Dataset]] = {
    **dict.fromkeys(("mnist", "mnist_5k", "fashion_mnist", "cifar10"), load_images),
    "annuli": generated.annuli,
    "spirals": generated.spirals,
    "2d_twist": generated.twist,
}


def load_dataset(
    config: Config, uploads: UploadedFiles | None = None, trained: Signature | None = None
) -> Dataset:
    """`trained` is the signature of the weights that the run starts from, if it has any."""
    data, uploads = config.data, uploads or UploadedFiles()
    seed = config.data_seed
    random = np.random.default_rng([seed, 1])  # Split with another stream than the data's.
    if data.name in _DATASETS:
        if data.path:
            allowed.check(data.path, uploads.allowed_folders)
        return _divide(_DATASETS[data.name](data, seed), data, random)
    if data.name in NAMED_SERIES:
        data, tables = with_columns(data), generated_series.TABLES[data.name](seed)
    elif data.name == "32_bit_sums":
        data, tables = data.model_copy(update=sums.COLUMNS), sums.tables(seed)
    else:
        tables = (
            read_tables(data, uploads) if data.name == "file" else _registered(data, seed, uploads)
        )
    found: Dataset
    if config.model.kind == "equations":
        found = equation_series.from_tables(data, config.model, tables, random)
    elif data.time is not None:
        found = series_splits.from_tables(data, config.model, tables, random)
    else:
        losses, is_local = config.loss.weights, config.model.is_local
        found = samples.from_tables(data, losses, tables, random, trained, is_local)
    if trained is not None:
        found = replace(found, signature=_spelled_like(found.signature, trained))
    if uploads.names and data.name == "file":  # A name is for messages, and may not be unique.
        found = replace(found, source=" and ".join(data.paths.values()))
    notices = [notice for table in tables for notice in table.notices]
    if data.name == "file":
        del tables
        release_unused_memory()
    return found.noting(*notices)


def _spelled_like(signature: Signature, trained: Signature) -> Signature:
    """Name the columns as `trained` does, where a heading differs only in its spelling."""
    names = [*(feature.name for feature in trained.features or ()), *trained.targets]
    spellings = {heading(name): name for name in names} | {name: name for name in names}

    def spelled(name: str) -> str:
        return spellings.get(name) or spellings.get(heading(name), name)

    features = [x.model_copy(update={"name": spelled(x.name)}) for x in signature.features or ()]
    targets = list(map(spelled, signature.targets))
    return signature.model_copy(update={"features": features, "targets": targets})


def _divide(data: Dataset, config: DataConfig, random: np.random.Generator) -> Dataset:
    train, validation = data.train.take(slice(config.train_samples)), None
    if fraction := config.validation_fraction:
        rows, key = np.arange(len(train)), "data.validation_fraction"
        train, validation = map(train.take, hold_out(rows, fraction, key, random, train.targets))
    test = data.test.take(slice(config.test_samples))
    return replace(data, train=train, validation=validation, test=test)


def _registered(config: DataConfig, seed: int, uploads: UploadedFiles) -> list[Table]:
    function = registry.find("dataset", config.name)
    offered = {"seed": seed, "path": config.path and uploads.locate(config.path)}
    given = registry.make(function, "data.options", config.options, **offered)

    split = _is_pair(given) and all(_is_pair(part) or is_table(part) for part in given)
    tables = []
    for name, part in zip(("train", "test"), given if split else [given], strict=False):
        found = dict(zip("xy", part, strict=True)) if _is_pair(part) else part
        if not is_table(found):
            raise PluginError(
                f"The dataset {config.name!r} returned {reprlib.repr(given)}. It must return "
                "(inputs, targets) or a mapping of named columns; or two of either, for training "
                "and for testing."
            )
        table = from_columns(found, f"the dataset {config.name}" + f" ({name})" * split)
        tables.append(replace(table, reading=reading_of(config)))
    return tables


def _is_pair(given: object) -> bool:
    return isinstance(given, tuple) and len(given) == 2
