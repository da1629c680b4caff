"""The operators that copy, move and pick elements, and compute nothing. Views need no rule."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltode._torch import tree_leaves, tree_map
from haltode.core.interpolant import interpolate
from haltode.solvers.fused.program.graph import LookupTable, UntraceableError
from haltode.solvers.fused.tracing.rules import RuleKind, add_rule, first_symbolic, rule
from haltode.solvers.fused.tracing.symbolic import Symbolic, own_marks

aten = torch.ops.aten
SELECTING = RuleKind.SELECTING
_MOST_CHOICES = 64  # An index that depends on the sample picks among so many, or from a table.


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


for _name in ("cat", "stack", "flip", "roll", "rot90", "repeat", "tril", "triu", "diag_embed"):
    add_rule(_name, on_elements(getattr(aten, _name)), SELECTING)
add_rule("clone _to_copy", lambda x, **_: x, SELECTING)
add_rule("copy", lambda x, source, non_blocking=False: x.lift(source), SELECTING)

for _name in [
    *("reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim", "expand"),
    *("clone", "chunk", "unbind", "narrow", "roll", "diag_embed"),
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


for _name in ("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"):
    add_rule(_name, _by_way_of_floats(getattr(aten, _name)), SELECTING)


def _fixed_indices(indices: Sequence[Symbolic | None]) -> list[Any]:
    return [index if index is None else index.as_indices() for index in indices]


@rule("index", SELECTING)
def get_items(x: Symbolic, given: Sequence[Symbolic | None]) -> Symbolic:
    indices = _fixed_indices(given)
    moving = [axis for axis, index in enumerate(indices) if isinstance(index, Symbolic)]
    if not moving:
        return on_elements(aten.index)(x, indices)
    axis, *others = moving
    if others:
        raise UntraceableError("indexes along several axes by values that depend on the sample")
    before, index, after = indices[:axis], indices[axis], indices[axis + 1 :]
    index = (index < 0).choose(index + x.shape[axis], index)
    if not before and not after:
        return index_select(x, 0, index)
    return _pick(x, axis, index, lambda source, i: aten.index(source, [*before, i, *after]))


@rule("index_select", SELECTING)
def index_select(x: Symbolic, dim: int, index: Symbolic) -> Symbolic:
    leading: Any = (slice(None),) * (dim % x.ndim)
    if isinstance(fixed := index.as_indices(), Tensor):
        return x[(*leading, fixed.numpy())]
    scalars = x.scalars.ravel()
    if not leading and x.is_shared and (np.diff(scalars) == -1).all():
        _require_within(index, x.shape[0])
        table = LookupTable(False, -int(scalars[0]), len(scalars) // x.shape[0], x.shape[0])
        return index.look_up(table).reshape(index.shape + x.shape[1:])
    return _pick(x, dim, index, lambda source, i: source[(*leading, i)])


@rule("embedding", SELECTING)
def embedding(weight: Symbolic, index: Symbolic, padding: int, scaled: bool, sparse: bool) -> Any:
    if padding >= 0 or scaled or sparse:
        raise UntraceableError("uses `embedding` with options")
    return index_select(weight, 0, index)


@rule("gather", SELECTING)
def gather(x: Symbolic, dim: int, index: Symbolic, sparse_grad: bool = False) -> Symbolic:
    if isinstance(fixed := index.as_indices(), Tensor):
        return on_elements(torch.gather)(x, dim, fixed)
    return _pick(x, dim, index, lambda source, i: source.gather(dim, i))


def _require_within(index: Symbolic, size: int) -> None:
    """torch raises for any other index."""
    (index >= 0).require()
    (index < size).require()


def _pick(
    x: Symbolic, axis: int, index: Symbolic, take: Callable[[Tensor, Tensor], Tensor]
) -> Symbolic:
    """`take(x, index)` for an index that depends on the sample: a choice among all of them."""
    size, count = x.shape[axis], index.elements.size
    if size > _MOST_CHOICES:
        raise UntraceableError(f"picks among more than {_MOST_CHOICES} entries by a computed index")
    _require_within(index, size)
    # Taking from a tensor that holds the indices along the axis gives each result its own index.
    shape = [count if i == axis % x.ndim else 1 for i in range(x.ndim)]
    indices = index.reshape(shape).expand(
        [count if i == axis % x.ndim else length for i, length in enumerate(x.shape)]
    )
    places = torch.from_numpy(np.arange(count).reshape(index.shape))
    wanted = on_elements(take)(indices, places)
    result = x.lift(np.nan)
    for i in range(size):
        result = wanted.eq(i).choose(on_elements(take)(x, torch.full_like(places, i)), result)
    return result


@rule("scatter", SELECTING)
def scatter(x: Symbolic, dim: int, index: Symbolic, source: Any) -> Symbolic:
    source = x.lift(source)
    if source.ndim:
        source = source[tuple(map(slice, index.shape))]
    source = source.expand(index.shape)
    if isinstance(fixed := index.as_indices(), Tensor):
        return on_elements(torch.scatter)(x, dim, fixed, source)
    _require_within(index, x.shape[dim])
    x, index, source = (part.movedim(dim, -1) for part in (x, index, source))
    if index.shape[:-1] != x.shape[:-1]:
        raise UntraceableError("scatters into a part of a tensor by a computed index")
    places = stack([x.lift(i) for i in range(x.shape[-1])])
    for j in range(index.shape[-1]):
        x = index[..., j, None].eq(places).choose(source[..., j, None], x)
    return x.movedim(-1, dim)


@rule("index_put", SELECTING)
def put_items(x: Symbolic, given: Any, value: Symbolic, accumulate: bool = False) -> Symbolic:
    indices = _fixed_indices(given)
    if accumulate or any(isinstance(index, Symbolic) for index in indices):
        raise UntraceableError("assigns to an index that depends on the sample, or accumulates")
    return on_elements(aten.index_put)(x.clone(), indices, value)


@rule("index_add")
def index_add(x: Symbolic, dim: int, index: Symbolic, source: Symbolic, alpha: Any = 1) -> Symbolic:
    if not isinstance(fixed := index.as_indices(), Tensor):
        raise UntraceableError("adds at an index that depends on the sample")
    result, source = x.clone().movedim(dim, 0), (source * alpha).movedim(dim, 0)
    for i, target in enumerate(fixed.reshape(-1).tolist()):
        result.elements[target] = (result[target] + source[i]).elements
    return result.movedim(0, dim)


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
