"""A pullback's gradient in the parameters, set aside for `csrc/terms.h` to add up."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltode.core.quadrature import random_direction
from haltode.solvers.fused import interface
from haltode.solvers.fused.program import functions
from haltode.solvers.fused.program.builder import Array, Lifetime, combine
from haltode.solvers.fused.program.instructions import Run, find_runs, moved, runs_of_copy
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import EVENTS, FIRST_CHANGE, Frame, Function, pullback

_SHORTEST_PROJECTED = 4
_MOST_WRITTEN_OUT = 64  # instructions at each point. More, as a convolution has, are a routine.


class _Scattered:
    """Entries that are read at each point."""

    def __init__(self, frame: Frame, entries: Sequence[int]) -> None:
        self._frame, self.size, self._routine = frame, len(entries), None
        self._runs = runs_of_copy(list(enumerate(entries)))
        if len(self._runs) > _MOST_WRITTEN_OUT:
            gathered = frame.new(self.size, Lifetime.INTERNAL)
            self._routine = frame.add_routines([gathered], self._gather)
            self._runs = [(Run(0, self.size), gathered.run)]

    def _gather(self, target: Array) -> None:
        for own, entries in self.paired(target):
            own.assign(entries)

    def paired(self, target: Array) -> list[tuple[Array, Array]]:
        """As `Builder.paired`, for consecutive entries."""
        frame, first = self._frame, target.run.first
        if self._routine is not None:
            frame.call(self._routine)
        return [
            (Array(frame, own._replace(first=first + own.first)), Array(frame, entries))
            for own, entries in self._runs
        ]


class Terms:
    """A function's pullback, with room for the terms of so many points.

    Args:
        like: Other terms of the same pullback, with which these then share it.
    """

    def __init__(
        self,
        frame: Frame,
        function: int,
        in_time: bool,
        points: int = 1,
        like: "Terms | None" = None,
    ) -> None:
        self.frame, self.points = frame, points
        self.pullback: Function = like.pullback if like else pullback(frame, function, in_time)
        self._of = of = frame.model.build_once(functions.pullback, function, in_time)[1]
        sizes = [len(of.shared) + len(of.row_columns), 2 * len(of.tables)]
        sizes += [size for weights in of.matrices for size in weights.shape]
        ends = pairwise(accumulate(sizes, initial=0))
        self._singles, self._tables, *factors = (self.pullback.terms[a:b] for a, b in ends)
        # A factor is its entries, and whether it is a cotangent. Matrices may have the same input.
        self._factors = [(tuple(entries), i % 2 == 0) for i, entries in enumerate(factors)]
        distinct = sorted(dict.fromkeys(self._factors), key=lambda factor: not factor[1])
        self._cotangents, self._inputs = (
            _Scattered(frame, [x for entries, own in distinct if own is kind for x in entries])
            for kind in (True, False)
        )
        self._scattered_singles = _Scattered(frame, self._singles)
        self._projection: tuple[int, Array] | None = None
        starts = list(accumulate((len(entries) for entries, _ in distinct), initial=0))
        self._factor_starts, self._factor_size = (
            dict(zip(distinct, starts, strict=False)),
            starts[-1],
        )
        self._totals = frame.new(sizes[0], Lifetime.LASTING)
        self.singles = frame.new(sizes[0], Lifetime.VISIBLE)
        self._of_tables = frame.new(points * sizes[1], Lifetime.VISIBLE)
        self._of_matrices = frame.new(points * self._factor_size, Lifetime.VISIBLE)
        # A lone point has no weight and no successor, so a CPU can read its factors where they are.
        are_runs = all(x == tuple(range(x[0], x[0] + len(x))) for x, _ in distinct)
        self._in_place = frame.recipe.ends_only and points == 1 and are_runs
        if self._in_place:
            frame.make_visible(entries[0] for entries, _ in distinct)

    def set_aside(self, point: int = 0, weight: Array | float = 1.0) -> None:
        """After the pullback has run its TERMS. The points must come in order."""
        frame = self.frame
        for own, terms in self._scattered_singles.paired(self.singles):
            own.assign(terms.multiply_add(weight, own) if point else terms * weight)
        pairs, stride = self._of_tables[2 * point :], 2 * self.points
        for own, values in frame.paired(pairs[::stride], self._tables[::2]):
            own.assign(values * weight)
        for own, items in frame.paired(pairs[1::stride], self._tables[1::2]):
            own.assign(items)
        if self._in_place:
            return
        place = self._of_matrices[point * self._factor_size :]
        for own, factor in self._cotangents.paired(place):
            own.assign(factor * weight)
        for own, factor in self._inputs.paired(place[self._cotangents.size :]):
            own.assign(factor)

    def project(self) -> Array:
        """The scalar s by which the integral's error is judged: the point's gradient, along a fixed
        direction. In a matrix the direction has rank one, so that s takes two dot products."""
        frame = self.frame
        if len(self._factors) <= _MOST_WRITTEN_OUT:
            return self._write_projection()
        if self._projection is None:
            s = frame.new(1, Lifetime.INTERNAL)
            self._projection = (
                frame.add_routines([s], lambda s: s.assign(self._write_projection())),
                s,
            )
        frame.call(self._projection[0])
        return self._projection[1] * 1.0  # a copy, since the next call writes there again

    def _write_projection(self) -> Array:
        frame = self.frame
        direction = iter(random_direction([len(self.pullback.terms)], 0).tolist())

        def along(entries: Sequence[int]) -> Array:
            pairs = sorted((entry, next(direction)) for entry in entries)
            total, others = frame.constant(0.0), []
            for first, (run,) in find_runs([(entry,) for entry, _ in pairs]):
                own = pairs[first : first + run.length]
                if run.length < _SHORTEST_PROJECTED:
                    others += own
                else:
                    total = Array(frame, run).reduce("project", [w for _, w in own], total)
            singles = [Array(frame, Run(entry)) for entry, _ in others]
            return combine([w for _, w in others], singles, base=total) if others else total

        s = along(self._singles)
        # In a table, the direction depends on the item too.
        for value, item in zip(self._tables[::2], self._tables[1::2], strict=True):
            size = Array(frame, Run(item)).random_size()
            s = combine([next(direction)], [Array(frame, Run(value))], size, s)
        projected = {factor: along(factor[0]) for factor in self._factor_starts}
        for left, right in zip(self._factors[::2], self._factors[1::2], strict=True):
            s = projected[left].multiply_add(projected[right], s)
        return s

    def run_at_a_point(self) -> None:
        """For a function whose gradient needs no integral."""
        self.pullback.run(Section.PRIMAL, Section.COMMON, Section.STATE, Section.TERMS)
        self.set_aside()

    def encode(self, starts: Mapping[int, int], targets: list[NDArray[Any]]) -> Any:
        """The struct `Terms`. It adds the shared number of each of its sums to `targets`."""
        encoder, of, first_sum = self.frame.encoder, self._of, _add_sums(targets, self._of.shared)
        tables = {table: table for table, _ in of.tables}
        for table in tables:
            if not table.per_row:
                places = table.offset + np.arange(table.length * table.stride)
                tables[table] = table._replace(offset=_add_sums(targets, places))
        return interface.Terms(
            points=self.points,
            singles=moved(self.singles.run.first, starts),
            totals=moved(self._totals.run.first, starts),
            shared_count=len(of.shared),
            first_sum=first_sum,
            row_columns=encoder.listed(of.row_columns),
            of_tables=moved(self._of_tables.run.first, starts),
            table_terms=encoder.listed((*tables[table], element) for table, element in of.tables),
            factors=0 if self._in_place else moved(self._of_matrices.run.first, starts),
            factor_size=self._factor_size,
        )

    def encode_products(
        self, struct: Any, starts: Mapping[int, int], targets: list[NDArray[Any]]
    ) -> list[Any]:
        places = [
            moved(factor[0][0], starts) if self._in_place else self._factor_starts[factor]
            for factor in self._factors
        ]
        products = [
            interface.Product(*weights.shape, left, right, _add_sums(targets, -weights.ravel()))
            for weights, left, right in zip(
                self._of.matrices, places[::2], places[1::2], strict=True
            )
        ]
        struct.products = self.frame.encoder.listed(products)
        return products


def _add_sums(targets: list[NDArray[Any]], places: Any) -> int:
    targets.append(np.asarray(places, np.int32))
    return sum(map(len, targets[:-1]))


def write_stops(frame: Frame) -> list[Terms]:
    """The routines by which an adjoint crosses events, resets and impulses, with their terms."""
    numbers = range(EVENTS, len(frame.model.functions))
    terms = [Terms(frame, function, in_time=True) for function in numbers]
    if frame.model.events:
        with frame.routine("event_derivative"):
            terms[0].run_at_a_point()
    frame.add_changes(lambda function: terms[1 + function - FIRST_CHANGE].run_at_a_point())
    return terms
