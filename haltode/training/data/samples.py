"""A user's tables, with a sample in each row, as a dataset."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from haltode.errors import DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data.counters import counts_the_rows
from haltode.training.data.features import (
    describe_feature,
    places,
    read_feature,
    read_images,
    standardise,
)
from haltode.training.data.named_files import target_names
from haltode.training.data.places import (
    Places,
    answers_by_place,
    by_place,
    folded,
    places_of_target,
    rows_of,
)
from haltode.training.data.signature import Extent, Feature, Numbers, Scale, Signature
from haltode.training.data.splits import Dataset, RowIndices, Split, hold_out
from haltode.training.data.table import Table, heading
from haltode.training.data.targets import entry_names, read_targets

Mask = NDArray[np.bool_]
Division = Sequence[RowIndices]  # the rows for training, for validation and for testing

_DIFFICULTY = "data.difficulty"


def from_tables(
    config: DataConfig,
    losses: Collection[str],
    tables: Sequence[Table],
    random: np.random.Generator,
    trained: Signature | None,
    is_local: bool,
) -> Dataset:
    """Build a dataset from one table, or from a training table and a test table.

    Args:
        trained: Of the weights that the run starts from, whose features it must keep.
        is_local: Whether the model can answer place by place.
    """
    first = tables[0]
    targets = target_names(config, first)
    names = _feature_names(config, first, targets)
    if not config.features:
        kept = {heading(feature.name) for feature in trained.features or ()} if trained else ()
        categorical = _categorical(config, first)
        doubtful = [x for x in names if x not in categorical and heading(x) not in kept]
        names = _without_counters(first, names, doubtful)
    if not is_local or not answers_by_place(first, names, targets[0]):
        return _from_rows(config, losses, tables, names, partial(_divide, config, tables, random))

    axes = len(places_of_target(first, targets[0]))
    sizes = [_places_in(config, table, axes) for table in tables]
    counts = np.repeat(np.prod(sizes, 1), list(map(len, tables)))

    def divide(usable: Mask, classes: Numbers | None, notices: list[str]) -> Division:
        whole = np.logical_and.reduceat(usable, counts.cumsum() - counts)
        return [rows_of(x, counts) for x in _divide(config, tables, random, whole, None, notices)]

    unfolded = list(map(by_place, tables, sizes))
    return folded(_from_rows(config, losses, unfolded, names, divide), sizes[0], sizes[-1])


def _places_in(config: DataConfig, table: Table, axes: int) -> Places:
    """The size of a table's samples, which all its targets must have."""
    names = target_names(config, table)
    places = table.shape(names[0])[:axes]
    for name in names:
        if table.shape(name) not in (places, (*places, 1)) or len(places) != axes:
            raise DataError(
                f"The target {name!r} of {table.source} has cells of shape {table.shape(name)}. "
                "Give every target one number for each place: all as sequences, or all as grids."
            )
    if config.difficulty is not None:
        _difficulty(config.difficulty, [table])  # It checks that there is one for each sample.
    return places


def _categorical(config: DataConfig, table: Table) -> set[str]:
    return {table.find(name, "data.categorical") for name in config.categorical}


def _from_rows(
    config: DataConfig,
    losses: Collection[str],
    tables: Sequence[Table],
    names: list[str],
    divide: Callable[[Mask, Numbers | None, list[str]], Division],
) -> Dataset:
    first, notices = tables[0], list[str]()
    targets, categorical = target_names(config, first), _categorical(config, first)
    task, labels, answers = read_targets(config, losses, tables, notices)
    usable = np.count_nonzero(np.isnan(answers), 1) == 0
    if images := len(names) == 1 and len(first.shape(names[0])) in (2, 3):
        inputs = read_images(first, names[0])
        shape, features = list(inputs.shape[1:]), [Feature(name=names[0], width=inputs[0].numel())]
        more = (read_images(t, t.find(names[0], first.source), shape) for t in tables[1:])
        inputs = torch.cat([inputs, *more])
    else:
        features = [
            describe_feature(config, tables, name, name in categorical, notices) for name in names
        ]
        shape = [sum(feature.width for feature in features)]
        for feature in features if config.missing == "drop" else ():
            usable &= ~np.isnan(_values(config, tables, feature)).any(1)
        if worded := [repr(feature.name) for feature in features if feature.categories]:
            notices.append(f"The text in {', '.join(worded)} is taken as categories.")

    classes = None if labels is None else answers[:, 0]
    train, validation, test = divide(usable, classes, notices)
    signature = Signature(
        task=task,
        shape=shape,
        classes=None if labels is None else len(labels),
        labels=labels,
        features=features,
        targets=entry_names(first, targets),
        target_scale=Scale.fit(answers[train], config.normalize) if task == "regression" else None,
    )
    if not images:
        inputs, signature = _standardised(signature, config, tables, features, train)
    signature = signature.model_copy(update={"notation": first.notation()})
    if signature.target_scale:
        answers = signature.target_scale.apply(answers)
    elif task == "distribution":
        answers = answers / answers.sum(1, keepdims=True)
    given = torch.from_numpy(np.nan_to_num(answers, copy=False))
    every = Split(inputs, given.float() if labels is None else given[:, 0].long())
    if config.difficulty is not None:
        every = replace(every, difficulty=_difficulty(config.difficulty, tables))
    return Dataset(
        config.name,
        " and ".join(table.source for table in tables),
        signature,
        train=every.take(train),
        test=every.take(test if len(test) else train),
        validation=every.take(validation) if len(validation) else None,
        tests_on_train=not len(test),
        notices=tuple(notices),
    )


def _feature_names(config: DataConfig, table: Table, targets: list[str]) -> list[str]:
    ignored = {table.find(name, "data.ignore") for name in config.ignore}
    chosen = dict.fromkeys(table.find(name, "data.features") for name in config.features)
    if config.difficulty and (name := table.find(config.difficulty, _DIFFICULTY)) not in chosen:
        ignored.add(name)
    if both := [name for name in targets if name in chosen]:
        raise DataError(f"{both[0]!r} is in data.features and is a target. Keep it in one.")
    ignored.update(targets)
    names = [name for name in chosen or table.columns if name not in ignored]
    if not names:
        raise DataError(f"{table.source} has no column left to predict from. {table.listing()}")
    return names


def _without_counters(table: Table, names: list[str], doubtful: list[str]) -> list[str]:
    counters = {name for name in doubtful if counts_the_rows(table, name)}
    if len(counters) == len(names):
        return names
    for name in sorted(counters):
        table.note(
            f"{name!r} counts the rows, so it is left out. To predict from it, list it in "
            "data.features."
        )
    return [name for name in names if name not in counters]


def _difficulty(given: str, tables: Sequence[Table]) -> torch.Tensor:
    parts = []
    for table in tables:
        name = table.find(given, _DIFFICULTY)
        if not table.is_numeric(name) or table.shape(name) not in ((), (1,)):
            raise DataError(
                f"{_DIFFICULTY} names {name!r}, which in {table.source} is not one number for each "
                "row. Write the levels as numbers that rise with the difficulty."
            )
        parts.append(table.numbers(name)[:, 0])
    return torch.tensor(np.concatenate(parts), dtype=torch.float32)


def _divide(
    config: DataConfig,
    tables: Sequence[Table],
    random: np.random.Generator,
    usable: Mask,
    classes: Numbers | None,
    notices: list[str],
) -> Division:
    if not usable.all():
        notices.append(f"Rows with a missing value are left out: {(~usable).sum():,}.")
    rows = np.flatnonzero(usable)
    train, test = np.split(rows, [rows.searchsorted(len(tables[0]))])
    for table, part in zip(tables, (train, test), strict=False):
        if not len(part):
            raise DataError(
                f"Every row of {table.source} has a missing value. List the empty columns in "
                "data.ignore."
            )
    if len(tables) == 1:
        train, test = hold_out(train, config.test_fraction, "data.test_fraction", random, classes)
    key = "data.validation_fraction"
    train = train[: config.train_samples]
    train, validation = hold_out(train, config.validation_fraction, key, random, classes)
    return train, validation, test[: config.test_samples]


def _values(config: DataConfig, tables: Sequence[Table], feature: Feature) -> Numbers:
    complete = config.missing == "error"
    parts = [read_feature(table, feature, config.case_sensitive, complete) for table in tables]
    return np.vstack(parts) if len(parts) > 1 else parts[0]


def _standardised(
    signature: Signature,
    config: DataConfig,
    tables: Sequence[Table],
    features: list[Feature],
    train: RowIndices,
) -> tuple[torch.Tensor, Signature]:
    """Every row's inputs, and the signature with the statistics of the training rows."""
    inputs = np.empty((sum(map(len, tables)), *signature.shape), np.float32)
    fill, mean, std, low, high = (list[float]() for _ in range(5))
    for feature, place in zip(features, places(features), strict=True):
        values = _values(config, tables, feature)
        for column in values.T:
            if np.isnan(column := column[train]).all():
                problem = f"The column {feature.name!r} is empty in training"
                raise DataError(f"{problem}. List it in data.ignore.")
            low.append(float(np.nanmin(column)))
            high.append(float(np.nanmax(column)))
            centre, spread = _moments(column, alone=signature.shape == [1])
            fill.append(float(centre))
            std.append(spread)
        scaled = config.normalize and feature.categories is None
        scale = Scale.of(np.array(fill[place]), np.array(std[place]), scaled)
        mean[place], std[place] = scale.mean, scale.std
        standardise(
            values, fill[place] if config.missing == "mean" else None, scale, inputs[:, place]
        )
    statistics = {
        "scale": Scale(mean=mean, std=std),
        "extent": Extent(low=low, high=high),
        "fill": fill if config.missing == "mean" else None,
    }
    return torch.from_numpy(inputs), signature.model_copy(update=statistics)


def _moments(column: Numbers, alone: bool) -> tuple[float, float]:
    """The mean and the standard deviation, ignoring NaN.

    A stored run resumes only if they come out the same to the last bit. So they are summed as NumPy
    sums a matrix's columns: in pairs if there is one `alone`, and otherwise row by row.
    """
    if alone:
        return float(np.nanmean(column)), float(np.nanstd(column))
    column = column[~np.isnan(column)]
    mean = column.cumsum()[-1] / len(column)
    column -= mean
    return mean, np.sqrt(np.square(column, out=column).cumsum(out=column)[-1] / len(column))
