"""Tensors whose elements are scalars of a graph, each marked with the row that it belongs to.

An element is one integer, the scalar above the mark. So any function of torch that only moves
elements about can be applied to these integers as it is, and views share them as they share memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from haltode.solvers.fused.program.graph import ZERO, Graph, LookupTable, Scalars, UntraceableError
from haltode.solvers.fused.program.operations import Arithmetic

_MARK_BITS = 24
_MARKS = (1 << _MARK_BITS) - 1
# Row r has the mark r + 1. What is taken over all the rows has the scalar of one row's part, and
# may only be used where that is enough. A sum may be differentiated: Σ f(row) has the gradient of f
# in each row, which is how a field gets the gradient of its energy. An extreme may be compared, and
# a truth value may be a guard: no row has a NaN if each has none.
ANY_ROW = 0
GREATEST, LEAST, SOME_ROW, EVERY_ROW, SUM_OF_ROWS = range(_MARKS - 4, _MARKS + 1)
MOST_ROWS = GREATEST - 1
_MIXES_ROWS = "mixes the rows of the batch, or uses data of each sample that is not in `args`"
# The mark of a result, by the operation and the marks of its operands.
_ACROSS_ROWS: dict[tuple[Any, ...], int] = {
    **{(less, GREATEST, ANY_ROW): EVERY_ROW for less in ("lt", "le")},
    **{(less, ANY_ROW, GREATEST): SOME_ROW for less in ("lt", "le")},
    **{(less, LEAST, ANY_ROW): SOME_ROW for less in ("lt", "le")},
    **{(less, ANY_ROW, LEAST): EVERY_ROW for less in ("lt", "le")},
    ("ne", SOME_ROW, ANY_ROW): SOME_ROW,
    ("ne", EVERY_ROW, ANY_ROW): EVERY_ROW,
    ("eq", SOME_ROW, ANY_ROW): EVERY_ROW,
    ("eq", EVERY_ROW, ANY_ROW): SOME_ROW,
    ("maximum", SOME_ROW, SOME_ROW): SOME_ROW,
    ("mul", EVERY_ROW, EVERY_ROW): EVERY_ROW,
}

# The work of building, beside that of one operation on one number. A weight counts when it is first
# read, and again for each vector that it multiplies.
_WORK_OF_A_TERM, WORK_OF_A_WEIGHT = 0.25, 0.0007
_MANY_LINES = 500


class MixesRowsError(UntraceableError):
    def __init__(self, message: str = _MIXES_ROWS) -> None:
        super().__init__(message)


def pack(scalars: Any, marks: Any) -> Scalars:
    return np.asarray((np.asarray(scalars, np.int64) << _MARK_BITS) + marks)


def own_marks(rows: int, ndim: int) -> Scalars:
    """Those of a tensor whose first axis is the batch."""
    return np.arange(1, rows + 1).reshape(rows, *[1] * (ndim - 1))


def common_mark(marks: Scalars, axis: int) -> Scalars:
    """Of results that each combine the elements along `axis`."""
    highest = marks.max(axis, keepdims=True, initial=ANY_ROW)
    if ((marks != highest) & (marks != ANY_ROW)).any() or _has_extremes(highest):
        raise MixesRowsError
    return highest.squeeze(axis)


def _has_extremes(marks: Scalars) -> bool:
    return bool(((marks >= GREATEST) & (marks != SUM_OF_ROWS)).any())


class Symbolic(Arithmetic):
    """It has a tensor's elementwise methods, and those that only move elements about."""

    methods: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, graph: Graph, elements: Scalars) -> None:
        self.graph, self.elements = graph, elements

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self.methods:
            raise AttributeError(name)
        return lambda *args, **kwargs: self.methods[name](self, *args, **kwargs)

    def __getitem__(self, index: Any) -> "Symbolic":
        return self.like(self.elements[index])

    @property
    def scalars(self) -> Scalars:
        return self.elements >> _MARK_BITS

    @property
    def marks(self) -> Scalars:
        return self.elements & _MARKS

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    @property
    def is_shared(self) -> bool:
        """Whether it is made of shared numbers alone, as a weight is."""
        any_marks = np.bitwise_or.reduce(self.elements, axis=None) & _MARKS
        return bool(not any_marks and self.elements.max(initial=0) <= 0)

    def as_indices(self) -> "Tensor | Symbolic":
        """As a tensor of integers if every element is a literal, and otherwise as it is."""
        places = -self.scalars - self.graph.first_literal
        if not ((places >= 0) | (self.scalars == ZERO)).all():
            return self
        return torch.as_tensor(np.array([*self.graph.literals, 0])[np.maximum(places, -1)]).long()

    def in_rows(self, marks: Scalars) -> "Symbolic":
        """With these marks too. Its own must agree with them."""
        return self.like(
            pack(self.scalars, common_mark(np.stack(np.broadcast_arrays(self.marks, marks)), 0))
        )

    def require(self) -> None:
        """Where any of these truth values is false, the function being built gives NaN."""
        self.graph.requirements.update(np.unique(self.scalars).tolist())

    def like(self, elements: Any) -> "Symbolic":
        return Symbolic(self.graph, np.asarray(elements))

    def lift(self, value: Any) -> "Symbolic":
        """`value` as a symbolic tensor, if it is a number."""
        if isinstance(value, Symbolic):
            return value
        return self.like(pack(self.graph.literal(value), ANY_ROW))

    def apply(self, operation: str, *operands: Any) -> "Symbolic":
        broadcast = np.broadcast_arrays(*(self.lift(x).elements for x in operands))
        joined = self.like(np.moveaxis(np.stack(broadcast), 0, -1))
        marks = joined._marks_of_result(operation)
        scalars = joined.once_each(lambda line: self.graph.apply(operation, *line), 1)
        return self.like(pack(scalars, marks))

    def _marks_of_result(self, operation: str) -> Scalars:
        """Given its operands along the last axis."""
        marks = self.marks
        if marks.max(initial=ANY_ROW) <= MOST_ROWS:
            return common_mark(marks, -1)
        if not _has_extremes(marks):
            if not _keeps_sums(operation, marks == SUM_OF_ROWS):
                raise MixesRowsError
            return common_mark(marks, -1)
        first, *others = np.unique(marks.reshape(-1, self.shape[-1]), axis=0).tolist()
        is_with_a_number = operation in ("eq", "ne") and self.scalars[..., -1].any()
        if others or is_with_a_number or (operation, *first) not in _ACROSS_ROWS:
            raise MixesRowsError
        return np.full(self.shape[:-1], _ACROSS_ROWS[operation, *first])

    def once_each(self, function: Callable[[tuple[int, ...]], Any], work: float = 0) -> Scalars:
        """The function of the scalars of each line along the last axis, once for equal lines.

        Args:
            work: That of one call of the function.
        """
        (*outer, width), rows = self.shape, self.graph.rows
        count, scalars = math.prod(outer), self.scalars
        blocks = scalars.reshape(1, 1, count, width)
        # Most lines are the same in every row. The rows are along some axis, or a part of one.
        for before in accumulate(outer[:-1], mul, initial=1):
            if count and count // before % rows == 0:
                by_row = scalars.reshape(before, rows, count // before // rows, width)
                if (by_row == by_row[:, :1]).all():
                    blocks = by_row
                    break
        before, repeats, after, _ = blocks.shape
        distinct, places = _distinct(blocks[:, 0].reshape(before * after, width))
        # Rows that differ would be refused in the end, after as much work again for each.
        if len(distinct) > max(_MANY_LINES, 2 * count // rows) and self.marks.any(-1).all():
            raise MixesRowsError
        self.graph.spend(len(distinct) * work)
        out = np.array(list(map(function, map(tuple, distinct.tolist()))), np.int64)[places]
        item = out.shape[1:]
        return out.reshape(before, 1, after, *item).repeat(repeats, 1).reshape((*outer, *item))

    def with_axes_last(self, axes: Sequence[int]) -> "Symbolic":
        """With these axes flattened into one, after the others."""
        moved = np.moveaxis(self.elements, axes, range(-len(axes), 0))
        kept = moved.shape[: self.ndim - len(axes)]
        return self.like(moved.reshape(*kept, math.prod(moved.shape[len(kept) :])))

    @property
    def has_rows_along_last_axis(self) -> bool:
        marks = self.marks
        lowest = np.where(marks == ANY_ROW, _MARKS, marks).min(-1, initial=_MARKS)
        return bool((lowest < marks.max(-1, initial=ANY_ROW)).any())

    def sum_of_last_axis(self) -> "Symbolic":
        if self.has_rows_along_last_axis:
            return self.across_rows(Symbolic.sum_of_last_axis, SUM_OF_ROWS)
        marks = common_mark(self.marks, -1)
        total = partial(self.graph.total, from_zero=True)
        return self.like(pack(self.once_each(total, self.shape[-1] * _WORK_OF_A_TERM), marks))

    def across_rows(self, reduce: Callable[["Symbolic"], "Symbolic"], mark: int) -> "Symbolic":
        """Reduce the last axis, which has all the rows, by reducing one row's part of it."""
        lines = self.elements.reshape(-1, self.shape[-1])
        self.graph.spend(len(lines))
        parts = [self.like(pack(self.like(line).in_each_row(), ANY_ROW)) for line in lines]
        return self.like(pack([reduce(x).scalars for x in parts], mark).reshape(self.shape[:-1]))

    def in_each_row(self) -> list[int]:
        """The scalars that belong to one row, in order, which must be the same for every row."""
        marks, rows = self.marks.ravel(), self.graph.rows
        if marks.max(initial=ANY_ROW) > MOST_ROWS:
            raise MixesRowsError
        in_any, *counts = np.bincount(marks, minlength=rows + 1).tolist()
        scalars = self.scalars.ravel()[marks.argsort(kind="stable")]
        if min(counts) != max(counts):
            raise MixesRowsError
        by_row = scalars[in_any:].reshape(rows, counts[0])
        if (by_row != by_row[0]).any():
            raise MixesRowsError
        return [*by_row[0].tolist(), *scalars[:in_any].tolist()]

    def times_matrix(self, weights: "Symbolic", biases: "Symbolic | None" = None) -> "Symbolic":
        """As `F.linear`, for shared weights and biases."""
        graph, (outputs, inputs) = self.graph, weights.shape
        marks = common_mark(self.marks, -1)
        work = outputs + inputs * _WORK_OF_A_TERM + weights.elements.size * WORK_OF_A_WEIGHT
        matrix = graph.add_matrix(weights.scalars, None if biases is None else biases.scalars)
        scalars = self.once_each(lambda line: graph.linear(matrix, line, from_zero=True), work)
        return self.like(pack(scalars, marks[..., None]))

    def look_up(self, table: LookupTable, operation: str = "lookup") -> "Symbolic":
        """The items of a table at these indices, along a new last axis. See `Node`.

        The indices into a table of each row must have the marks of their rows.
        """
        marks = common_mark(self.marks[..., None], -1)

        def item(index: tuple[int, ...]) -> list[int]:
            return [self.graph.add_node(operation, index, (table, j)) for j in range(table.stride)]

        return self.like(pack(self[..., None].once_each(item, table.stride), marks[..., None]))


def _distinct(lines: Scalars) -> tuple[Scalars, Scalars]:
    """The different lines, in the order in which they first come, and each line's place there."""
    if len(lines) > _MANY_LINES:  # A hash of each line is much quicker to sort than the line.
        factors = np.random.default_rng(0).integers(1 << 62, size=lines.shape[1]) | 1
        hashes = lines @ factors
        known = np.unique(hashes)
        places = known.searchsorted(hashes)
        firsts = np.full(len(known), len(lines))
        np.minimum.at(firsts, places, np.arange(len(lines)))
        if (lines[firsts[places]] == lines).all():
            return lines[np.sort(firsts)], firsts.argsort().argsort()[places]
    seen: dict[tuple[int, ...], int] = {}
    places = np.array([seen.setdefault(tuple(x), len(seen)) for x in lines.tolist()], np.int64)
    return np.array(list(seen), np.int64).reshape(len(seen), lines.shape[1]), places


def _keeps_sums(operation: str, summed: Any) -> bool:
    """Whether applying an operation to a sum over the rows is like applying it to each term."""
    if operation == "mul":
        return not summed.all(-1).any()
    if operation == "div":
        return not summed[..., 1].any()
    return operation in ("add", "sub", "neg", "to_float32")
