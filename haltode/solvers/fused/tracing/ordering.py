"""Sorting, and what follows from it. As in torch, NaN is greater than every number.

Entries that tie stay in their order, also where torch leaves open which of them comes first.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from haltode.solvers.fused.program.graph import Scalars
from haltode.solvers.fused.tracing.rearranging import SELECTING, places_along, stack
from haltode.solvers.fused.tracing.reductions import shared_among_ties
from haltode.solvers.fused.tracing.rules import add_rule, rule
from haltode.solvers.fused.tracing.symbolic import Symbolic


def _network(size: int) -> Iterator[tuple[Scalars, Scalars]]:
    """The pairs that each round of Batcher's merge exchange compares (Knuth, Algorithm 5.2.2M)."""
    bits = [1 << i for i in reversed(range((size - 1).bit_length()))]
    for p in bits:
        for distance, wanted in [(p, 0), *((q - p, p) for q in bits if q > p)]:
            lower = np.flatnonzero(np.arange(size - distance) & p == wanted)
            yield lower, lower + distance


def _sorted(x: Symbolic, descending: bool = False) -> tuple[Symbolic, Symbolic]:
    """Along the last axis, with the indices."""
    # A NaN is sorted as an infinity whose index is beyond those of the true ones.
    size, is_nan = x.shape[-1], x.isnan()
    shift = -size if descending else size
    keys, ranks = is_nan.choose(math.inf, x), places_along(x) + is_nan * shift
    for lower, upper in _network(size):
        a, b = keys[..., lower], keys[..., upper]
        swap = a.eq(b).choose(ranks[..., upper] < ranks[..., lower], a < b if descending else b < a)
        for part in (keys, ranks):
            a, b = part[..., lower], part[..., upper]
            part.elements[..., lower] = swap.choose(b, a).elements
            part.elements[..., upper] = swap.choose(a, b).elements
    is_nan = ranks < 0 if descending else ranks >= size
    return is_nan.choose(math.nan, keys), ranks - is_nan * shift


def _ranked(x: Symbolic, dim: int, descending: bool, wanted: slice) -> list[Symbolic]:
    return [part[..., wanted].movedim(-1, dim) for part in _sorted(x.movedim(dim, -1), descending)]


@rule("sort", SELECTING)
def sort(x: Symbolic, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _ranked(x, dim, descending, slice(None))


@rule("topk", SELECTING)
def top(x: Symbolic, k: int, dim: int, largest: bool, in_order: bool) -> list[Symbolic]:
    return _ranked(x, dim, largest, slice(k))


@rule("kthvalue", SELECTING)
def kth_value(x: Symbolic, k: int, dim: int, keepdim: bool) -> list[Symbolic]:
    return _ranked(x, dim, False, slice(k - 1, k))


@rule("median", SELECTING)
def median(x: Symbolic, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle, or the first NaN."""
    x = x.flatten() if dim is None else x.movedim(dim, -1)
    values, indices = _sorted(x)
    size, nans = x.shape[-1], x.isnan().sum_of_last_axis()
    value = nans.choose(math.nan, values[..., (size - 1) // 2])
    if dim is None:
        return shared_among_ties(value.detach(), x)
    first_nan = (places_along(x).eq(size - nans[..., None]) * indices).sum_of_last_axis()
    return value, nans.choose(first_nan, indices[..., (size - 1) // 2])


def _running_extreme(is_greatest: bool, x: Symbolic, dim: int) -> list[Symbolic]:
    """The last of the entries that tie, and the last NaN."""
    first, *others = x.unbind(dim)
    values, indices = [first], [x.lift(0).expand(first.shape)]
    for i, entry in enumerate(others, 1):
        wins = entry.isnan() + (entry >= values[-1] if is_greatest else entry <= values[-1])
        values.append(wins.choose(entry, values[-1]))
        indices.append(wins.choose(i, indices[-1]))
    return [stack(values, dim), stack(indices, dim)]


add_rule("cummax", partial(_running_extreme, True), SELECTING)
add_rule("cummin", partial(_running_extreme, False), SELECTING)
