"""Instructions, each of which works on runs of a frame's entries.

Until a program is laid out, an entry is `space * SPACE + offset`. A space is any block of entries
that stay together, so code can be written before it is known where its blocks will be.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import sub
from typing import Any, NamedTuple

SPACE = 1 << 32
REDUCTIONS = ("dot", "project", "sum_of_squares", "largest")


class Run(NamedTuple):
    first: int
    length: int = 1
    step: int = 1

    def entries(self) -> Sequence[int]:
        if not self.step:
            return [self.first]
        return range(self.first, self.first + self.length * self.step, self.step)

    def spaces(self) -> tuple[int, int]:
        """Those of its ends. Only a run of two can have an end in each of two spaces."""
        return self.first // SPACE, (self.first + (self.length - 1) * self.step) // SPACE

    def moved(self, starts: Mapping[int, int]) -> "Run":
        """With each space put at its start."""
        first = moved(self.first, starts)
        step = moved(self.first + self.step, starts) - first if self.length == 2 else self.step
        return Run(first, self.length, step)


def moved(entry: int, starts: Mapping[int, int]) -> int:
    return starts[entry // SPACE] + entry % SPACE


class Instruction(NamedTuple):
    """An operation of `csrc/operations.h`. These have a `detail`, or operands of other lengths.

    | Operation | Operands | Detail |
    |---|---|---|
    | A reduction | Its runs, and then the result so far | For "project", the weights |
    | "combine" | The base, the scale and the terms | Their weights |
    | "polynomial" | θ, and the coefficients from the constant one up | |
    | "linear" | The vector | The `Matrix` |
    | "lookup", "knot" | The items, or the times | The table, and the `Run` of its elements |
    | "factor" | The Jacobian's values, and their scale | Where the struct `Matrix` is |
    | "solve" | `out`, and the factors | The same |
    | "call" | None | The routine |
    """

    operation: str
    out: Run
    operands: tuple[Run, ...]
    detail: Any = None

    @property
    def length(self) -> int:
        return (self.operands[0] if self.operation in REDUCTIONS else self.out).length

    def moved(self, starts: Mapping[int, int]) -> "Instruction":
        operands = tuple([run.moved(starts) for run in self.operands])
        return Instruction(self.operation, self.out.moved(starts), operands, self.detail)


def order_with_fewest_runs(rows: Sequence[tuple[int, ...]]) -> list[int]:
    """The rows' places as they are, or sorted from one of the columns on."""

    def sorted_from(first: int) -> tuple[int, ...]:
        keys = [row[first:] + row[:first] for row in rows]
        return tuple(sorted(range(len(rows)), key=keys.__getitem__))

    def count_runs(order: tuple[int, ...]) -> int:
        return len(_stretches([rows[i] for i in order]))

    given = tuple(range(len(rows)))
    if (fewest := count_runs(given)) <= 1:
        # A pullback makes its nodes from last to first, and a matrix takes only a rising run.
        return list(given[::-1] if rows and sum(rows[-1]) < sum(rows[0]) else given)
    others = dict.fromkeys(map(sorted_from, reversed(range(len(rows[0])))))
    counts = {order: fewest if order == given else count_runs(order) for order in (*others, given)}
    return list(min(counts, key=counts.__getitem__))


def runs_of_copy(pairs: Sequence[tuple[int, int]]) -> list[tuple[Run, ...]]:
    """Given each entry to write and the one to read, the same as few pairs of runs."""
    return [runs for _, runs in find_runs([pairs[i] for i in order_with_fewest_runs(pairs)])]


def find_runs(rows: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, tuple[Run, ...]]]:
    """Cut rows of numbers into stretches with constant steps: the first row, and each column."""
    for first, end, steps in _stretches(rows):
        columns = zip(rows[first], steps, strict=True)
        yield first, tuple([Run(start, end - first + 1, step) for start, step in columns])


def _stretches(rows: Sequence[tuple[int, ...]]) -> list[tuple[int, int, tuple[int, ...]]]:
    """Of each: its first row, its last, and its steps."""
    steps = [tuple(map(sub, later, earlier)) for earlier, later in pairwise(rows)]
    found, first, count = [], 0, len(steps)
    while first < len(rows):
        end = first
        while end < count and steps[end] == steps[first]:
            end += 1
        # A run of two that is followed by a longer one has taken that one's first row.
        if end == first + 1 and end + 1 < count and steps[end] == steps[end + 1]:
            end = first
        found.append((first, end, steps[first] if end > first else (1,) * len(rows[first])))
        first = end + 1
    return found
