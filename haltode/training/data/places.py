"""Sequences and grids that have an answer at each place.

Their table is read as one with a row for each place, so that a column means what it does in any
other table. The rows are then folded back into samples.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haltode.errors import DataError
from haltode.training.data.splits import Dataset, RowIndices, Split
from haltode.training.data.table import Column, Table, named_columns

Places = tuple[int, ...]  # (length,) of a sequence, or (height, width) of a grid

_ONE_VALUE = ((), (1,))


def places_of_target(table: Table, name: str) -> Places:
    """The shape of a target's cells, without a last axis of one."""
    shape = table.shape(name)
    return shape[:-1] if shape[-1:] == (1,) else shape


def answers_by_place(table: Table, features: Sequence[str], target: str) -> bool:
    """Whether some feature has the target's axes, as its first or its last."""
    places = places_of_target(table, target)
    axes, shapes = len(places), map(table.shape, features)
    return axes in (1, 2) and any(places in (shape[:axes], shape[-axes:]) for shape in shapes)


def places_of_inputs(table: Table, features: Sequence[str], axes: int) -> Places:
    """The size of the samples to predict from, which need not be that of training."""
    largest = max(map(table.shape, features), key=lambda shape: (len(shape) >= axes, shape))
    if len(largest) < axes:
        what = "sequence" if axes == 1 else "grid"
        raise DataError(
            f"The model takes a {what} in each row, and {table.source} has none. Give it arrays, "
            "as NPZ, Parquet or JSON, whose first axis counts the samples even if there is one."
        )
    return largest[:axes]


def by_place(table: Table, places: Places) -> Table:
    """A row for each place, numbered as its sample. A sample's single value is in all of them."""
    owners = np.arange(len(table)).repeat(math.prod(places))

    def unfolded(name: str, column: "Column | DataError") -> "Column | DataError":
        if isinstance(column, DataError):
            return column
        if not isinstance(column, np.ndarray):
            return column.select(owners)
        shape = column.shape[1:]
        if shape[: len(places)] == places and len(shape) <= len(places) + 1:
            numbers = column.view(np.uint8) if column.dtype == np.bool_ else column
            return numbers.reshape(len(owners), -1)
        if shape in _ONE_VALUE:
            return column[owners]
        sizes = ", ".join(map(str, places))
        return DataError(
            f"{name!r} in {table.source} has the shape {column.shape}, and a sample has "
            f"{' × '.join(map(str, places))} places. Give it the shape (rows, {sizes}), or (rows, "
            f"{sizes}, channels) with the channels last."
        )

    pairs = ((name, unfolded(name, column)) for name, column in table.columns.items())
    return replace(table, columns=named_columns(pairs, table.source, []), rows=table.rows[owners])


def rows_of(samples: RowIndices, counts: RowIndices) -> RowIndices:
    """The rows of these samples' places, given how many places every sample has."""
    firsts, own = (counts.cumsum() - counts)[samples], counts[samples]
    return (firsts - (own.cumsum() - own)).repeat(own) + np.arange(own.sum())


def folded(data: Dataset, places: Places, test_places: Places) -> Dataset:
    """The dataset whose rows were places, with a row for each sample again."""

    def fold(split: Split, sizes: Places) -> Split:
        inputs, targets = (x.unflatten(0, (-1, *sizes)) for x in (split.inputs, split.targets))
        difficulty = None if split.difficulty is None else split.difficulty[:: math.prod(sizes)]
        return Split(inputs, targets, difficulty=difficulty)

    return replace(
        data,
        signature=data.signature.model_copy(update={"place_axes": len(places)}),
        train=fold(data.train, places),
        test=fold(data.test, test_places),
        validation=None if data.validation is None else fold(data.validation, places),
    )
