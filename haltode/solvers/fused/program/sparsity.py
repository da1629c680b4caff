"""The zeros of the field's Jacobian, and how to compute and to factor it with the least work."""

import heapq
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import count
from operator import or_
from typing import NamedTuple

import numpy as np

from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.program.operations import OPERATIONS

Pattern = Sequence[Collection[int]]  # for each row, the columns that may be nonzero
_DENSE = 0.7  # What is left to eliminate is taken as dense once it is so full.


def jacobian_pattern(model: TracedModel) -> list[list[int]]:
    graph, field = model.graph, model.functions[0]
    reads: dict[int, int] = {}  # for each scalar, a bit for each entry of y that it has a slope in
    for scalar in sorted(graph.ancestors(field)):
        operation, operands, detail = graph.node(scalar)
        if operation in OPERATIONS:
            pairs = zip(operands, OPERATIONS[operation], strict=True)
            operands = tuple(operand for operand, derivative in pairs if derivative)
        elif operation in ("lookup", "knot"):
            operands = ()
        elif operation == "output":
            _, inputs, matrix = graph.nodes[operands[0]]
            if not (weights := graph.matrices[matrix].weights[detail]).all():
                operands = tuple(inputs[j] for j in np.flatnonzero(weights))
        own = 1 << detail if operation == "y" else 0
        reads[scalar] = reduce(or_, (reads[operand] for operand in operands), own)
    return [_set_bits(reads[scalar]) for scalar in field]


def _set_bits(bits: int) -> list[int]:
    data = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little")).tolist()


def colour_rows(pattern: Pattern) -> list[int]:
    """Rows of one colour share no column, so one pullback gives them all (Curtis, Powell, Reid)."""
    in_column = [0] * len(pattern)  # a bit for each colour that it has
    colours = []
    for columns in pattern:
        taken = reduce(or_, (in_column[j] for j in columns), 0)
        colours.append(colour := next(c for c in count() if not taken >> c & 1))
        for j in columns:
            in_column[j] |= 1 << colour
    return colours


class Elimination(NamedTuple):
    """Gaussian elimination on the diagonal, up to a dense block that is left to be pivoted."""

    order: list[int]  # of the unknowns, with those of the block last
    block: int  # its size
    lower: list[list[int]]  # for each unknown: those before the block that its row is reduced by,
    upper: list[list[int]]  # and the columns that are then left in it, with any pivot first

    @property
    def size(self) -> int:
        """How many numbers its factors have."""
        return sum(map(len, self.lower)) + sum(map(len, self.upper))


def eliminate(pattern: Pattern, pivoted: Collection[int]) -> Elimination:
    """In Markowitz's order, which takes next the pivot that can fill in the fewest entries.

    Args:
        pivoted: Unknowns to leave to the block, since their diagonal may be zero.
    """
    size = len(pattern)
    rows = [{i, *columns} for i, columns in enumerate(pattern)]
    columns: list[set[int]] = [set() for _ in pattern]
    for i, row in enumerate(rows):
        for j in row:
            columns[j].add(i)

    def cost(i: int) -> int:
        return (len(rows[i]) - 1) * (len(columns[i]) - 1)

    # Of equal pivots the one that has waited longest goes first. It seldom needs the result of the
    # last, so the processor can overlap the two.
    arrivals = count()
    queue = sorted((cost(i), next(arrivals), i) for i in range(size) if i not in pivoted)
    order: dict[int, None] = {}
    lower: list[list[int]] = [[] for _ in pattern]
    filled = sum(map(len, rows))
    while queue and filled <= _DENSE * (size - len(order)) ** 2:
        expected, _, pivot = heapq.heappop(queue)
        if pivot in order or expected != cost(pivot):
            continue
        order[pivot] = None
        right, below = rows[pivot] - {pivot}, columns[pivot] - {pivot}
        filled -= 1 + len(right) + len(below)
        for i in below:
            lower[i].append(pivot)
            rows[i].remove(pivot)
            filled += len(right - rows[i])
            rows[i] |= right
        for j in right:
            columns[j].remove(pivot)
            columns[j] |= below
        for i in sorted(right | below):
            if i not in pivoted:
                heapq.heappush(queue, (cost(i), next(arrivals), i))
    block = [i for i in range(size) if i not in order]
    upper = [[i, *sorted(row - {i})] if i in order else block for i, row in enumerate(rows)]
    return Elimination([*order, *block], len(block), lower, upper)
