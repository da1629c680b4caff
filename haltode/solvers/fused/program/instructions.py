"""Instructions, each of which works on runs of a frame's entries.

Until a program is laid out, an entry is `space * SPACE + offset`. A space is any block of entries
that stay together, so code can be written before it is known where its blocks will be.
"""

from collections.abc import Iterator, Mapping, Sequence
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
    | "factor", "solve" | `out`, and for "solve" the factors | The rows and the columns |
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

    def sorted_from(first: int) -> list[int]:
        return sorted(range(len(rows)), key=lambda i: rows[i][first:] + rows[i][:first])

    def count_runs(order: list[int]) -> int:
        return len(list(find_runs([rows[i] for i in order])))

    if count_runs(given := list(range(len(rows)))) <= 1:
        return given
    return min(reversed([given, *map(sorted_from, range(len(rows[0])))]), key=count_runs)


def runs_of_copy(pairs: Sequence[tuple[int, int]]) -> list[tuple[Run, ...]]:
    """Given each entry to write and the one to read, the same as few pairs of runs."""
    return [runs for _, runs in find_runs([pairs[i] for i in order_with_fewest_runs(pairs)])]


def find_runs(rows: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, tuple[Run, ...]]]:
    """Cut rows of numbers into stretches with constant steps: the first row, and each column."""
    steps = [
        tuple([b - a for a, b in zip(rows[i], rows[i + 1], strict=True)])
        for i in range(len(rows) - 1)
    ]
    first = 0
    while first < len(rows):
        end = first
        while end < len(steps) and steps[end] == steps[first]:
            end += 1
        # A run of two that is followed by a longer one has taken that one's first row.
        if end == first + 1 and end + 1 < len(steps) and steps[end] == steps[end + 1]:
            end = first
        own = steps[first] if end > first else (1,) * len(rows[first])
        columns = zip(rows[first], own, strict=True)
        yield first, tuple([Run(start, end - first + 1, step) for start, step in columns])
        first = end + 1
