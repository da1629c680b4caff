"""What a table's target columns ask a model to learn, and their values."""

import reprlib
from collections.abc import Collection, Sequence

import numpy as np

from haltode.choices import Task
from haltode.errors import DataError
from haltode.training.config.sections import DataConfig
from haltode.training.data.features import codes_in, require_values, vocabulary
from haltode.training.data.named_files import target_names
from haltode.training.data.signature import Label, Numbers
from haltode.training.data.table import Table

_MOST_GUESSED_CLASSES = 20
_OF_ONE_CLASS = {"cross_entropy", "kl_divergence"}
_OF_CLASSES = {*_OF_ONE_CLASS, "binary_cross_entropy"}
_CODE = r"^0\d"  # A label such as 007, whose zeros would be lost in a number.
_TRUTH = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_KEY = "data.targets"


def entry_names(table: Table, names: Sequence[str]) -> list[str]:
    """A name for each number, where a column has several in a cell."""
    widths = [int(np.prod(table.shape(name))) for name in names]
    pairs = zip(names, widths, strict=True)
    return [name if width == 1 else f"{name}_{i}" for name, width in pairs for i in range(width)]


def read_targets(
    config: DataConfig, losses: Collection[str], tables: Sequence[Table], notices: list[str]
) -> tuple[Task, list[Label] | None, Numbers]:
    """Returns the task, the class labels, and each row's values or class index, NaN if missing."""
    names = target_names(config, tables[0])
    single = len(entry_names(tables[0], names)) == 1
    if config.task == "classification" and not single:
        raise DataError(
            f"A classification has one column of labels, and {_KEY} has several numbers a row. "
            "Set data.task to distribution for one-hot rows, or to multilabel."
        )
    labels: list[Label] | None = None
    task = config.task
    if single and task in ("auto", "classification") and _is_text(config, tables[0], names[0]):
        words = vocabulary(tables, names[0], config.case_sensitive, notices)
        parts = []
        for table in tables:
            codes = codes_in(table, table.find(names[0], _KEY), words, config.case_sensitive)
            parts.append([np.where(codes < 0, np.nan, codes)[:, None]])
        task, labels = "classification", [*words]
    else:
        parts = [[_numbers(table, table.find(name, _KEY)) for name in names] for table in tables]
        all_truths = not any(map(tables[0].is_numeric, names))
        if task == "auto" and all_truths and not _OF_ONE_CLASS.intersection(losses):
            task = "multilabel"
    for name, own, *others in zip(names, *parts, strict=True):
        if others and others[0].shape[1] != own.shape[1]:
            raise DataError(
                f"The target {name!r} has {own.shape[1]} numbers in a row of {tables[0].source}, "
                f"and {others[0].shape[1]} in one of {tables[1].source}. Make them agree; or for "
                "sequences or grids of another size, set model.recall, and model.field to conv."
            )
    values: Numbers = np.block(parts)
    if task == "auto":
        task = _guess(names[0], values, losses, notices)
    for table, columns in zip(tables, parts, strict=True):
        for name, column in zip(names, columns, strict=True):
            if config.missing == "error":
                require_values(table, name, column)
            _check_range(task, table, name, column, labels is None)
        if task == "distribution":
            _check_sums(table, names[-1], np.hstack(columns))
    if task == "classification" and labels is None:
        numbers = np.unique(values[~np.isnan(values)])
        labels = [int(number) for number in numbers]
        values = np.where(np.isnan(values), np.nan, numbers.searchsorted(values))
    if labels is not None:
        _check_classes(tables, names[0], labels)
    return task, labels, values


def _numbers(table: Table, name: str) -> Numbers:
    """A target's numbers, where true and false are 1 and 0."""
    if table.is_numeric(name):
        return table.numbers(name)
    text = table.text(name)
    found = [np.nan if table.is_blank(x) else _TRUTH.get(x.lower()) for x in text.values]
    if None in found:
        raise DataError(
            f"The target {name!r} of {table.source} is text, such as "
            f"{reprlib.repr(text.values[found.index(None)])}. Text can be the only target of a "
            "classification; any other target must be numbers, or true and false."
        )
    return np.array(found, np.float64)[text.codes, None]


def _is_text(config: DataConfig, table: Table, name: str) -> bool:
    declared = (table.find(given, "data.categorical") for given in config.categorical)
    if name in declared or not table.is_numeric(name):
        return True
    if isinstance(cells := table.columns[name], np.ndarray):
        return False
    return bool(cells.search(r"^\d*$").all() and cells.search(_CODE).any())


def _guess(name: str, values: Numbers, losses: Collection[str], notices: list[str]) -> Task:
    """Infer the task from the loss if that implies one, and otherwise from the values."""
    present, single = values[~np.isnan(values)], values.shape[1] == 1
    whole = single and (present == present.round()).all()
    if "binary_cross_entropy" in losses and not whole:
        return "multilabel"
    if _OF_CLASSES.intersection(losses):
        return "classification" if single else "distribution"
    if not whole or {"mse", "huber"}.intersection(losses):
        return "regression"
    few = (count := len(np.unique(present))) <= _MOST_GUESSED_CLASSES
    notices.append(
        f"{name!r} has {count:,} different whole numbers, which are taken as "
        f"{'classes' if few else 'quantities'}. Set data.task to decide."
    )
    return "classification" if few else "regression"


def _check_range(task: Task, table: Table, name: str, values: Numbers, numeric: bool) -> None:
    if task == "classification" and numeric:
        bad, expected = values % 1 > 0, "a class, which is text or a whole number"
    elif task in ("multilabel", "distribution"):
        bad, expected = (values < 0) | (values > 1), "a probability"
    else:
        return
    if bad.any():
        raise table.error(
            name,
            bad.any(1).argmax(),
            f"{values[bad][0]:g} is not {expected}. To predict quantities, set data.task to "
            "regression and loss.task to mse or huber.",
        )


def _check_sums(table: Table, name: str, values: Numbers) -> None:
    sums = values.sum(1)
    if (bad := abs(sums - 1) > 0.005 * values.shape[1] + 1e-9).any():  # Allow for rounding.
        raise table.error(
            name,
            bad.argmax(),
            f"the row's probabilities add up to {sums[bad][0]:g}, not 1. If each stands alone, set "
            "data.task to multilabel and loss.task to binary_cross_entropy.",
        )


def _check_classes(tables: Sequence[Table], name: str, labels: Sequence[Label]) -> None:
    where, rows = f"The column {name!r} of {tables[0].source}", sum(map(len, tables))
    if len(labels) < 2:
        raise DataError(f"{where} has fewer than two classes, so there is nothing to learn.")
    if len(labels) > max(rows // 2, _MOST_GUESSED_CLASSES):
        raise DataError(
            f"{where} has {len(labels):,} different labels in {rows:,} rows, such as "
            f"{labels[0]!r}. If they are quantities, write them as plain numbers and set "
            "data.task to regression."
        )
