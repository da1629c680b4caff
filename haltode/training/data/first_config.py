"""A first config for a user's file, from what each of its columns is for."""

import math
from typing import Any

from haltode.training.config.defaults import EVALUATIONS, MOST_STEPS
from haltode.training.config.schema import Config
from haltode.training.config.sections import DataConfig
from haltode.training.data.datasets import load_dataset
from haltode.training.data.named_files import UploadedFiles, read_tables
from haltode.training.data.preview import Preview, preview

_MOST_EPOCHS, _LEAST_ROWS_TO_VALIDATE, _PATIENCE = 300, 500, 40


def first_config(
    data: DataConfig, uploads: UploadedFiles, model: object = None
) -> tuple[Config, list[str]]:
    """Complete a data section to a config, and load its data to be sure that it can be used.

    Args:
        model: Keys of that section which decide how samples are read.

    Returns:
        The config, and the notices of what was assumed or left out.
    """
    keys = data.model_dump(exclude_unset=True)
    if data.time is not None:
        config = Config.check({"data": keys, "model": {"kind": "trajectory"}})
        return config, list(load_dataset(config, uploads).notices)
    keys |= _for_samples(data, preview(read_tables(data, uploads)[0], data))
    given = {"data": keys} | ({"model": model} if model else {})
    config = Config.check(given)
    if config.model.settle_time is None:  # That brings an optimiser of its own.
        config = Config.check(given | {"optimizer": {"lr": 0.003, "schedule": "cosine"}})
    dataset = load_dataset(config, uploads)
    batches = math.ceil(len(dataset.train) / config.train.batch_size)
    epochs = min(math.ceil(MOST_STEPS / batches), _MOST_EPOCHS)
    if dataset.validation:
        config = config.with_keys("train", patience=_PATIENCE)
    else:
        config = config.with_keys("train", eval_every=math.ceil(epochs / EVALUATIONS))
    return config.with_keys("train", epochs=epochs), list(dataset.notices)


def _for_samples(data: DataConfig, seen: Preview) -> dict[str, Any]:
    """More keys for the data section. They overrule none that was given."""
    wanted = {name for key, name in data.columns if key != "ignore"}
    useless = (c.name for c in seen.columns if c.no_feature and c.name not in wanted)
    ignored = list(dict.fromkeys([*data.ignore, *useless]))
    keys: dict[str, Any] = {}
    if any(column.missing for column in seen.columns if column.name not in ignored):
        keys["missing"] = "mean"
    if seen.rows >= _LEAST_ROWS_TO_VALIDATE:
        keys["validation_fraction"] = 0.1
    unset = {key: value for key, value in keys.items() if key not in data.model_fields_set}
    return unset | {"ignore": ignored}
