"""Writing entries at their indices, or combining them with what is there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from haltode.solvers.fused.program.graph import Scalars, UntraceableError
from haltode.solvers.fused.tracing.indexing import Selection, by_entries, by_items, by_slices
from haltode.solvers.fused.tracing.rearranging import (
    SELECTING,
    cat,
    groups_by_size,
    on_elements,
    stack,
)
from haltode.solvers.fused.tracing.reductions import extreme, fold, mean, total
from haltode.solvers.fused.tracing.rules import RuleKind, add_rule, rule
from haltode.solvers.fused.tracing.symbolic import MixesRowsError, Symbolic

_EXTREMES = {"amax": "maximum", "amin": "minimum"}
_REDUCTIONS: dict[str, Callable[[Symbolic], Symbolic]] = {
    "sum": partial(total, dim=-1),
    "mean": partial(mean, dim=-1),
    "prod": partial(fold, "mul"),
    **{name: partial(extreme, operation) for name, operation in _EXTREMES.items()},
}
_OLDER_NAMES = {"add": "sum", "multiply": "prod"}


def combine_at(
    x: Symbolic, places: Scalars, values: Symbolic, reduce: str, include_self: bool = True
) -> Symbolic:
    """Each of the values goes to its place in the flattened `x`."""
    out, values = x.like(x.elements.flatten()), values.reshape(-1)
    for targets, members in groups_by_size(places.ravel(), np.arange(places.size)):
        own, terms = out[targets, None], values[members]
        if include_self:
            terms = cat([own, terms], -1)
        if terms.has_rows_along_last_axis:
            raise MixesRowsError
        if reduce in _EXTREMES and not include_self:
            # In torch, what was there takes its share of a tie's gradient even so, and drops it.
            best = fold(_EXTREMES[reduce], terms)[..., None]
            rival = own.eq(best).choose(own.detach(), -np.inf if reduce == "amax" else np.inf)
            terms = cat([rival, terms], -1)
        out.elements[targets] = _REDUCTIONS[reduce](terms).elements
    return out.reshape(x.shape)


def _write(
    x: Symbolic,
    selection: Selection,
    values: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Symbolic:
    """Without a reduction, the last value for a place is the one that stays."""
    numbered = x.like(np.arange(x.elements.size).reshape(x.shape))
    places = selection.of(numbered, 0 if selection.fixed is None else selection.fixed).elements
    values = x.lift(values)
    values = values.reshape(values.shape[max(values.ndim - places.ndim, 0) :]).expand(places.shape)
    if selection.fixed is not None:
        if reduce is not None:
            return combine_at(x, places, values, reduce, include_self)
        out = x.elements.flatten()
        out[places.ravel()] = values.elements.ravel()
        return x.like(out.reshape(x.shape))
    if reduce not in (None, "sum") or not include_self:
        raise UntraceableError(f"takes the `{reduce}` at an index that depends on the sample")
    # Each value is offered to every place along the axis.
    index, choices = selection.index_of_each(x), selection.choices(x)
    hits = stack([index.eq(i) for i in choices], -1)
    places = np.stack([selection.of(numbered, i).elements for i in choices], -1)
    if reduce is not None:
        return combine_at(x, places, hits.choose(values[..., None], 0), reduce)
    return _overwrite(x, places, hits, values[..., None].expand(hits.shape))


def _overwrite(x: Symbolic, places: Scalars, hits: Symbolic, values: Symbolic) -> Symbolic:
    out, hits, values = x.like(x.elements.flatten()), hits.reshape(-1), values.reshape(-1)
    for targets, members in groups_by_size(places.ravel(), np.arange(places.size)):
        for offers in members.T:
            out.elements[targets] = hits[offers].choose(values[offers], out[targets]).elements
    return out.reshape(x.shape)


@rule("scatter", SELECTING)
@rule("scatter_reduce")
def scatter(
    x: Symbolic, dim: int, index: Symbolic, source: Any, reduce: Any = None, **options: bool
) -> Symbolic:
    source = x.lift(source)
    source = source[tuple(map(slice, index.shape))] if source.ndim else source
    return _write(x, by_entries(dim, index), source, _OLDER_NAMES.get(reduce, reduce), **options)


add_rule("scatter_add", partial(scatter, reduce="sum"), RuleKind.SUMMING)


@rule("index_put", SELECTING)
def put_items(x: Symbolic, given: Any, values: Symbolic, accumulate: bool = False) -> Symbolic:
    return _write(*by_items(x, given), values, "sum" if accumulate else None)


@rule("index_copy index_fill", SELECTING)
@rule("index_reduce")
def put_slices(x: Symbolic, dim: int, index: Symbolic, *arguments: Any, **options: Any) -> Any:
    return _write(
        *by_items(x, [*[None] * (dim % x.ndim), index.reshape(-1)]), *arguments, **options
    )


@rule("index_add", RuleKind.SUMMING)
def index_add(x: Symbolic, dim: int, index: Symbolic, source: Symbolic, alpha: Any = 1) -> Symbolic:
    return _write(x, by_slices(dim, index), source if alpha == 1 else source * alpha, "sum")


@rule("masked_scatter", SELECTING)
def masked_scatter(x: Symbolic, mask: Symbolic, source: Symbolic) -> Symbolic:
    if isinstance(fixed := mask.as_indices(), Symbolic):
        raise UntraceableError("selects by a mask that depends on the sample")
    return on_elements(torch.masked_scatter)(x, fixed.bool(), source)
