"""Tensors whose elements are scalars of a graph, each marked with the row that it belongs to.

An element is one integer, 16 × scalar + mark. So any function of torch that only moves elements
about can be applied to these integers as it is, and views share them as they share real memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from haltode.solvers.fused.program.graph import ZERO, Graph, LookupTable, Scalars, UntraceableError
from haltode.solvers.fused.program.operations import Arithmetic

# Functions are traced on this many rows, which few other axes are a multiple of.
ROWS = 11
# Row r has the mark r + 1. A sum over all rows may only be differentiated: Σ f(row) has the
# gradient of f in each row, which is how a field gets the gradient of its energy.
ANY_ROW, ALL_ROWS = 0, 15
MIXES_ROWS = "mixes the rows of the batch, or uses data of each sample that is not in `args`"

# The work of building, beside that of one operation on one number. A weight counts when it is first
# read, and again for each vector that it multiplies.
_WORK_OF_A_TERM, WORK_OF_A_WEIGHT = 0.25, 0.0007


def pack(scalars: Any, marks: Any) -> Scalars:
    return np.asarray(np.asarray(scalars, np.int64) * 16 + marks)


def own_marks(ndim: int) -> Scalars:
    """Those of a tensor whose first axis is the batch."""
    return np.arange(1, ROWS + 1).reshape(ROWS, *[1] * (ndim - 1))


def common_mark(marks: Scalars, axis: int) -> Scalars:
    """Of results that each combine the elements along `axis`."""
    highest = marks.max(axis, keepdims=True, initial=ANY_ROW)
    if ((marks != highest) & (marks != ANY_ROW)).any():
        raise UntraceableError(MIXES_ROWS)
    return highest.squeeze(axis)


def once_each(function: Callable[[tuple[int, ...]], Any], scalars: Scalars) -> Scalars:
    """The function of each line along the last axis. Most lines are the same in every row."""
    count = math.prod(scalars.shape[:-1])
    lines = list(map(tuple, scalars.reshape(count, scalars.shape[-1]).tolist()))
    results = {line: function(line) for line in dict.fromkeys(lines)}
    out = np.array([results[line] for line in lines], np.int64)
    return out.reshape(scalars.shape[:-1] + out.shape[1:])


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
        return self.elements >> 4

    @property
    def marks(self) -> Scalars:
        return self.elements & 15

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    @property
    def is_shared(self) -> bool:
        """Whether it is made of shared numbers alone, as a weight is."""
        any_marks = np.bitwise_or.reduce(self.elements, axis=None) & 15
        return bool(not any_marks and self.elements.max(initial=0) <= 0)

    def as_indices(self) -> "Tensor | Symbolic":
        """As a tensor of integers if every element is a literal, and otherwise as it is."""
        places = -self.scalars - self.graph.first_literal
        if not ((places >= 0) | (self.scalars == ZERO)).all():
            return self
        return torch.as_tensor(np.array([*self.graph.literals, 0])[np.maximum(places, -1)]).long()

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
        self.graph.spend(broadcast[0].size / ROWS)
        elements = np.stack(broadcast, -1)
        summed = elements & 15 == ALL_ROWS
        if summed.any() and not _keeps_sums(operation, summed):
            raise UntraceableError(MIXES_ROWS)
        scalars = once_each(lambda line: self.graph.apply(operation, *line), elements >> 4)
        return self.like(pack(scalars, common_mark(elements & 15, -1)))

    def with_axes_last(self, axes: Sequence[int]) -> "Symbolic":
        """With these axes flattened into one, after the others."""
        moved = np.moveaxis(self.elements, axes, range(-len(axes), 0))
        kept = moved.shape[: self.ndim - len(axes)]
        return self.like(moved.reshape(*kept, math.prod(moved.shape[len(kept) :])))

    def sum_of_last_axis(self) -> "Symbolic":
        self.graph.spend(self.elements.size / ROWS * _WORK_OF_A_TERM)
        marks = self.marks
        lowest = np.where(marks == ANY_ROW, ALL_ROWS, marks).min(-1, initial=ALL_ROWS)
        if (lowest >= marks.max(-1, initial=ANY_ROW)).all():
            sums = once_each(partial(self.graph.total, from_zero=True), self.scalars)
            return self.like(pack(sums, common_mark(marks, -1)))
        lines = self.elements.reshape(-1, self.shape[-1])
        totals = [self.graph.total(self.like(line).in_each_row()) for line in lines]
        return self.like(pack(totals, ALL_ROWS).reshape(self.shape[:-1]))

    def in_each_row(self) -> list[int]:
        """The scalars that belong to one row, in order, which must be the same for every row."""
        first, *others = (self.scalars[self.marks == row + 1].tolist() for row in range(ROWS))
        if any(scalars != first for scalars in others) or (self.marks == ALL_ROWS).any():
            raise UntraceableError(MIXES_ROWS)
        return first

    def times_matrix(self, weights: "Symbolic", biases: "Symbolic | None" = None) -> "Symbolic":
        """As `F.linear`, for shared weights and biases."""
        graph, (outputs, inputs) = self.graph, weights.shape
        lines = math.prod(self.shape[:-1]) / ROWS
        graph.spend(lines * (outputs + inputs * _WORK_OF_A_TERM))
        graph.spend(max(lines, 1) * weights.elements.size * WORK_OF_A_WEIGHT)
        matrix = graph.add_matrix(weights.scalars, None if biases is None else biases.scalars)
        scalars = once_each(lambda line: graph.linear(matrix, line, from_zero=True), self.scalars)
        return self.like(pack(scalars, common_mark(self.marks, -1)[..., None]))

    def look_up(self, table: LookupTable, operation: str = "lookup") -> "Symbolic":
        """The items of a table at these indices, along a new last axis. See `Node`."""
        self.graph.spend(self.elements.size / ROWS * table.stride)
        marks = self.marks
        if table.per_row:
            marks = common_mark(np.stack(np.broadcast_arrays(marks, own_marks(self.ndim))), 0)

        def item(index: tuple[int, ...]) -> list[int]:
            return [self.graph.add_node(operation, index, (table, j)) for j in range(table.stride)]

        return self.like(pack(once_each(item, self.scalars[..., None]), marks[..., None]))


def _keeps_sums(operation: str, summed: Any) -> bool:
    """Whether applying an operation to a sum over the rows is like applying it to each term."""
    if operation == "mul":
        return not summed.all(-1).any()
    if operation == "div":
        return not summed[..., 1].any()
    return operation in ("add", "sub", "neg", "to_float32")
