"""The field's Jacobian J, and the linear systems with M − sJ that an implicit method solves.

M is diagonal: 1 for a differential entry of the state, and 0 for an algebraic one.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from haltode.solvers.fused import interface
from haltode.solvers.fused.program import sparsity
from haltode.solvers.fused.program.builder import Array
from haltode.solvers.fused.program.instructions import Instruction, find_runs
from haltode.solvers.fused.program.schedule import Section
from haltode.solvers.fused.steps.frame import Frame, Function

# An algebraic row has no 1 on its diagonal to make it safe, so it is pivoted. Of more than so many,
# only those are whose diagonal is known to be zero, unless a row then fails.
MOST_PIVOTED_CONSTRAINTS = 128


class Jacobian:
    """Args:
    pullback: The field's.
    size: Of the equation that is solved, which may leave out the quadrature variables.
    transposed: Whether that equation is the adjoint's, which has Jᵀ.
    """

    def __init__(self, frame: Frame, pullback: Function, size: int, transposed: bool) -> None:
        self.frame, self.pullback, self.size = frame, pullback, size
        pattern = frame.model.build_once(sparsity.jacobian_pattern)[:size]
        self._colours = sparsity.colour_rows(pattern)
        self._values = frame.new((max(self._colours) + 1) * frame.x_size)
        sources: list[dict[int, int]] = [{} for _ in pattern]
        for i, columns in enumerate(pattern):
            for j in columns:
                row, column = (j, i) if transposed else (i, j)
                sources[row][column] = self._colours[i] * frame.x_size + j
        self._pattern, self._sources = pattern, sources
        algebraic = set(frame.recipe.algebraic)
        pivots_all = frame.recipe.pivots_all or len(algebraic) <= MOST_PIVOTED_CONSTRAINTS
        pivoted = {i for i in algebraic if pivots_all or i not in sources[i]}
        elimination = sparsity.eliminate(sources, pivoted)
        self._encoded = frame.encoder.listed([_encode(frame, elimination, sources)]).first
        self._numbers, self._block = elimination.size, elimination.block

    def compute(self, rows: Sequence[int] | None = None) -> None:
        """At the frame's point. If `rows` are given, the others are zero."""
        frame, colours = self.frame, self._colours
        self.pullback.run(Section.PRIMAL)
        seeds = frame.cotangent[: frame.size]
        for colour, out in enumerate(self._values.split(max(colours) + 1)):
            seeds.assign(0.0)
            for own in seeds.runs(i for i in rows or range(self.size) if colours[i] == colour):
                own.assign(1.0)
            self.pullback.run(Section.COMMON, Section.STATE, out=out)

    def size_of_terms(self, y: Array) -> Array:
        """Σ |Jᵢⱼ yⱼ| in each algebraic row of the equation, and zero in the others."""
        total = self.frame.new(self.size)
        total.assign(0.0)
        rows = {i: self._sources[i] for i in self.frame.recipe.algebraic}
        for own, entries, slopes in self._in_runs(rows, total, y):
            own.assign((entries * slopes).abs() + own)
        return total

    def largest_slopes(self) -> Array:
        """The largest |∂g/∂yⱼ| of each algebraic equation g, and zero for the others."""
        frame, largest = self.frame, self.frame.new(self.size)
        largest.assign(0.0)
        rows = {
            i: {j: self._colours[i] * frame.x_size + j for j in self._pattern[i]}
            for i in frame.recipe.algebraic
        }
        for own, _, slopes in self._in_runs(rows, largest, largest):
            own.assign(own.larger_magnitude(slopes))
        return largest

    def _in_runs(
        self, rows: dict[int, dict[int, int]], of_rows: Array, of_columns: Array
    ) -> Iterator[list[Array]]:
        """For some entries at a time, which are in different rows: the two arrays', and J's."""
        arrays = of_rows, of_columns, self._values
        each_row = [[(i, j, source) for j, source in row.items()] for i, row in rows.items()]
        for layer in zip_longest(*each_row):
            for _, runs in find_runs([places for places in layer if places]):
                yield [x.along(run) for x, run in zip(arrays, runs, strict=True)]

    def room_for_factors(self, parts: int) -> Array:
        """As `csrc/lu.h` lays them out, for numbers of one part or of two."""
        return self.frame.new(parts * (self._numbers + self.size) + self._block)

    def factor(self, factors: Array, scale: Array) -> None:
        """`scale` is s, or its real and its imaginary part."""
        operation = "factor" if len(scale) == 1 else "factor_complex"
        operands = self._values.run, scale.run
        self.frame.add(Instruction(operation, factors.run, operands, self._encoded))

    def solve(self, factors: Array, x: Array) -> None:
        """In place. A complex `x` has all its real parts first."""
        operation = "solve" if len(x) == self.size else "solve_complex"
        self.frame.add(Instruction(operation, x.run, (x.run, factors.run), self._encoded))


def _encode(
    frame: Frame, elimination: sparsity.Elimination, sources: Sequence[dict[int, int]]
) -> Any:
    order, block, lower, upper = elimination
    place = {unknown: p for p, unknown in enumerate(order)}
    entries: list[tuple[int, int, int]] = []

    def listed(i: int, columns: Sequence[int]) -> Any:
        entries.extend((j, place[j], sources[i].get(j, -1)) for j in columns)
        return interface.List(len(entries) - len(columns), len(columns))

    # The rows of the block come last and together, so they make a dense matrix.
    lowers = [listed(i, lower[i]) for i in order]
    uppers = [listed(i, upper[i]) for i in order]
    algebraic = set(frame.recipe.algebraic)
    rows = [
        interface.MatrixRow(i, i not in algebraic, right.first + upper[i].index(i), left, right)
        for i, left, right in zip(order, lowers, uppers, strict=True)
    ]
    return interface.Matrix(frame.encoder.listed(rows), frame.encoder.listed(entries), block)
