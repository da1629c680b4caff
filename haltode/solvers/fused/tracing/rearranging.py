"""The operators that copy and move elements, and compute nothing. Views need no rule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltode._torch import tree_leaves, tree_map
from haltode.core.interpolant import interpolate
from haltode.solvers.fused.program.graph import LookupTable, Scalars
from haltode.solvers.fused.tracing.rules import RuleKind, add_rule, first_symbolic, rule
from haltode.solvers.fused.tracing.symbolic import ANY_ROW, Symbolic, own_marks, pack

aten = torch.ops.aten
SELECTING = RuleKind.SELECTING


def on_elements(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule that applies one of torch's functions to the elements themselves."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        like = first_symbolic(*tree_leaves((args, kwargs)))
        args, kwargs = tree_map(
            lambda x: torch.from_numpy(x.elements) if isinstance(x, Symbolic) else x, (args, kwargs)
        )
        out = function(*args, **kwargs)
        return like.like(out.numpy()) if isinstance(out, Tensor) else [like.like(x) for x in out]

    return apply


for _name in [
    *("cat", "stack", "flip", "roll", "rot90", "repeat", "tril", "triu", "diag_embed"),
    *("block_diag", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("select_scatter", "slice_scatter", "diagonal_scatter"),
    *("select_backward", "slice_backward", "diagonal_backward"),
]:
    add_rule(_name, on_elements(getattr(aten, _name)), SELECTING)
add_rule("clone _to_copy", lambda x, **_: x, SELECTING)
add_rule("copy", lambda x, source, non_blocking=False: x.lift(source), SELECTING)

for _name in [
    *("reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim", "expand"),
    *("clone", "chunk", "unbind", "narrow", "roll", "flip", "tril", "triu"),
]:
    Symbolic.methods[_name] = on_elements(getattr(Tensor, _name))
Symbolic.methods["to"] = lambda x, like: x  # for `interpolate`
stack, cat = on_elements(torch.stack), on_elements(torch.cat)


@rule("constant_pad_nd", SELECTING)
def pad(x: Symbolic, sides: Sequence[int], value: Any = 0) -> Symbolic:
    return on_elements(aten.constant_pad_nd)(x, sides, int(x.lift(value).elements))


def _by_way_of_floats(operator: Any) -> Callable[..., Any]:
    """For an operator that torch has for floating-point numbers only. Elements fit in those."""
    return on_elements(lambda elements, *args: operator(elements.double(), *args).long())


_PADS = [f"{mode}_pad{axes}d" for mode in ("reflection", "replication") for axes in (1, 2, 3)]
for _name in (*_PADS, "im2col"):
    add_rule(_name, _by_way_of_floats(getattr(aten, _name)), SELECTING)


def literals(like: Symbolic, numbers: Any) -> Symbolic:
    """An array of numbers as a symbolic tensor."""
    distinct, places = np.unique(numbers, return_inverse=True)
    like.graph.spend(len(distinct) / 10)
    scalars = np.array([like.graph.literal(number) for number in distinct.tolist()], np.int64)
    return like.like(pack(scalars[places].reshape(np.shape(numbers)), ANY_ROW))


def places_along(x: Symbolic, axis: int = -1) -> Symbolic:
    """0, 1, 2 and so on, for each entry of an axis."""
    return literals(x, np.arange(x.shape[axis]))


def groups_by_size(owners: Scalars, members: Scalars) -> Iterator[tuple[Scalars, Scalars]]:
    """For each size of group: the owners that have so many members, and a line of those for each.

    The members of a group stay in their order.
    """
    members, sizes = members[owners.argsort(kind="stable")], np.bincount(owners)
    firsts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 0]):
        alike = np.flatnonzero(sizes == size)
        yield alike, members[firsts[alike, None] + np.arange(size)]


def call_interpolant(
    kind: Any,
    times: LookupTable,
    values: LookupTable,
    item_shape: tuple[int, ...],
    t: Symbolic,
    derivative: bool,
) -> Symbolic:
    """`Interpolant._sample`, with the knots and the values as tables."""
    t = t.reshape(t.shape + (1,) * len(item_shape))

    if times.per_row:
        t = t.in_rows(own_marks(t.graph.rows, t.ndim))

    def time_at(i: Symbolic) -> Symbolic:
        return i.look_up(times)[..., 0]

    def value_at(i: Symbolic) -> Symbolic:
        return i.look_up(values).reshape(t.shape[: t.ndim - len(item_shape)] + item_shape)

    zero = t.lift(0).expand(t.shape).in_rows(t.marks)
    last_knot = (zero + np.inf).look_up(times, "knot")[..., 0]
    piece = t.look_up(times, "knot")[..., 0]
    if kind == "hold":
        return value_at(piece) * 0 if derivative else value_at(piece)
    start, stop = time_at(zero), time_at(last_knot)
    t, asked = (t < start).choose(start, (t > stop).choose(stop, t)), t
    piece = piece.minimum(last_knot - 1).maximum(0)
    out = interpolate(kind, derivative, t, piece, times.length - 1, time_at, value_at)
    return out * t.eq(asked) if derivative else out
