"""Reading entries by their indices, and finding the indices of values.

An index is *fixed* if it is made of literals. Any other is *computed*, as the program runs.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltode.solvers.fused.program.graph import LookupTable, UntraceableError
from haltode.solvers.fused.tracing.rearranging import SELECTING, aten, stack
from haltode.solvers.fused.tracing.rules import add_rule, rule
from haltode.solvers.fused.tracing.symbolic import Symbolic, common_mark, pack

_MOST_CHOICES = 64  # A computed index picks among so many, or from a table.
_MOST_EDGES = 256  # A search compares with each of so many, or bisects a table.


class Selection:
    """Entries of a tensor, as `take(tensor, index)` gives them for an index along one axis."""

    def __init__(
        self, take: Callable[[Tensor, Tensor], Tensor], axis: int, index: Symbolic
    ) -> None:
        self._take, self.axis, self.index = take, axis, index
        fixed = index.as_indices()
        self.fixed = fixed if isinstance(fixed, Tensor) else None

    def of(self, x: Symbolic, index: Tensor | int) -> Symbolic:
        """With another index in the place of its own. A number is that index throughout."""
        if isinstance(index, int):
            index = torch.full(self.index.shape, index)
        return x.like(self._take(torch.from_numpy(x.elements), index).numpy())

    def index_of_each(self, x: Symbolic) -> Symbolic:
        """The computed index, in the shape of the entries."""
        axis, count = self.axis % x.ndim, self.index.elements.size
        _require_within(self.index, x.shape[axis])
        # Taking from a tensor that holds the indices along the axis gives each entry its own.
        along_axis = self.index.reshape(-1, *[1] * (x.ndim - 1 - axis))
        indices = along_axis.expand(*x.shape[:axis], count, *x.shape[axis + 1 :])
        return self.of(indices, torch.arange(count).view(self.index.shape))

    def choices(self, x: Symbolic) -> range:
        if x.shape[self.axis] > _MOST_CHOICES:
            raise UntraceableError(
                f"picks among more than {_MOST_CHOICES} entries by a computed index"
            )
        return range(x.shape[self.axis])


def by_items(x: Symbolic, given: Sequence[Symbolic | None]) -> tuple[Symbolic, Selection]:
    """As `x[given]`. Axes with computed indices are first flattened into one."""
    indices: list[Any] = [index if index is None else index.as_indices() for index in given]
    computed = [axis for axis, index in enumerate(indices) if isinstance(index, Symbolic)]
    first = computed[0] if computed else max(i for i, x in enumerate(given) if x is not None)
    last = max(computed, default=first)
    index: Any = given[first]
    for axis in range(first, last + 1) if computed else ():
        own, size = given[axis], x.shape[axis]
        if own is None:
            raise UntraceableError("has a slice between two indices that depend on the sample")
        own = (own < 0).choose(own + size, own)
        _require_within(own, size)
        index = own if axis == first else index * size + own
    before, after = indices[:first], indices[last + 1 :]
    selection = Selection(lambda source, i: aten.index(source, [*before, i, *after]), first, index)
    return x.flatten(first, last), selection


def _require_within(index: Symbolic, size: int) -> None:
    """torch raises for any other index."""
    (index >= 0).require()
    (index < size).require()


def by_slices(dim: int, index: Symbolic) -> Selection:
    """As `index_select`."""
    return Selection(lambda source, i: source.index_select(dim, i), dim, index.reshape(-1))


def by_entries(dim: int, index: Symbolic) -> Selection:
    """As `gather`."""
    return Selection(lambda source, i: source.gather(dim, i), dim, index)


def _read(x: Symbolic, selection: Selection) -> Symbolic:
    if selection.fixed is not None:
        return selection.of(x, selection.fixed)
    index = selection.index_of_each(x)
    if (tables := _tables_along(x, selection.axis)) is not None:
        return _look_up("lookup", tables, selection.of(x, 0), index)
    result = x.lift(np.nan)
    for i in selection.choices(x):
        result = index.eq(i).choose(selection.of(x, i), result)
    return result


add_rule("index", lambda x, given: _read(*by_items(x, given)), SELECTING)
add_rule("index_select", lambda x, dim, index: _read(x, by_slices(dim, index)), SELECTING)
add_rule("gather", lambda x, dim, index, **_: _read(x, by_entries(dim, index)), SELECTING)


@rule("embedding", SELECTING)
def embedding(weight: Symbolic, index: Symbolic, padding: int, scaled: bool, sparse: bool) -> Any:
    if scaled or sparse:
        raise UntraceableError("uses `embedding` with options")
    out = _read(weight, by_slices(0, index))
    return out if padding < 0 else index.reshape(-1, 1).eq(padding).choose(out.detach(), out)


@rule("take", SELECTING)
def take(x: Symbolic, index: Symbolic) -> Symbolic:
    return _read(*by_items(x.flatten(), [index]))


# By the first scalar of a line: the table that has the line, and which element of each item it is.
Tables = dict[int, tuple[LookupTable, int]]


def _tables_along(x: Symbolic, axis: int) -> Tables | None:
    """If each line along the axis steps evenly through a shared tensor, or one of each row's."""
    graph, lines = x.graph, x.movedim(axis, -1)
    if (lines.marks != lines[..., :1].marks).any():
        return None
    tables: Tables = {}
    seen: dict[int, tuple[int, ...]] = {}

    def has_table(line: tuple[int, ...]) -> bool:
        per_row = line[0] > 0
        if per_row and any(graph.node(scalar).operation != "row" for scalar in line):
            return False
        places = [graph.node(scalar).detail if per_row else -scalar for scalar in line]
        first, stride = places[0], places[1] - places[0] if places[1:] else 1
        starts = graph.tensor_starts[per_row]
        following = bisect_right(starts, first)
        if stride < 1 or (np.diff(places) != stride).any() or not 0 < following < len(starts):
            return False
        element = (first - starts[following - 1]) % stride
        tables[line[0]] = LookupTable(per_row, first - element, stride, len(line)), element
        is_within = first - element + stride * len(line) <= starts[following]
        return is_within and seen.setdefault(line[0], line) == line

    return tables if lines.once_each(has_table).all() else None


def _look_up(operation: str, tables: Tables, firsts: Symbolic, index: Symbolic) -> Symbolic:
    """As `Symbolic.look_up`, but of one element, in the line that begins with each of `firsts`."""
    graph, shape = index.graph, np.broadcast_shapes(firsts.shape, index.shape)
    pairs = stack([firsts.expand(shape), index.expand(shape)], -1)
    marks = common_mark(pairs.marks, -1)

    def node(pair: tuple[int, ...]) -> int:
        graph.spend(1)
        return graph.add_node(operation, pair[1:], tables[pair[0]])

    return index.like(pack(pairs.once_each(node), marks))


@rule("searchsorted", SELECTING)
def search_sorted(
    edges: Symbolic, x: Any, out_int32: bool, right: bool, side: Any = None, sorter: Any = None
) -> Symbolic:
    if sorter is not None:
        raise UntraceableError("uses `searchsorted` with a `sorter`")
    x, edges = edges.lift(x), edges if edges.ndim == 1 else edges[..., None, :]
    right = right or side == "right"
    if edges.shape[-1] > _MOST_EDGES:
        return _bisect(edges, x, right)
    later = edges > x[..., None] if right else edges >= x[..., None]  # None is later than NaN.
    return edges.shape[-1] - later.sum_of_last_axis()


def _bisect(edges: Symbolic, x: Symbolic, right: bool) -> Symbolic:
    tables = _tables_along(edges, -1)
    if tables is None or any(table.stride > 1 for table, _ in tables.values()):
        raise UntraceableError(f"searches more than {_MOST_EDGES} edges that are not one tensor's")
    first, last, count = edges[..., 0], edges[..., -1], edges.shape[-1]
    knot = _look_up("knot", tables, first, x)
    if right:
        return (x < first).choose(0, (x < last).choose(knot + 1, count))
    # The knot is the last of several that equal x, where the first is wanted.
    before = _look_up("lookup", tables, first, (knot - 1).maximum(0))
    ((before.ne(x) + (x <= first)) > 0).require()
    within = knot + (_look_up("lookup", tables, first, knot) < x)
    return (x <= first).choose(0, (x <= last).choose(within, count))


add_rule("bucketize", lambda x, edges, **options: search_sorted(edges, x, **options), SELECTING)
