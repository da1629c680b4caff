"""Writing routines as arithmetic on arrays of a frame's entries, and laying the frame out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from haltode.solvers.fused import interface
from haltode.solvers.fused.program.instructions import (
    SPACE,
    Instruction,
    Run,
    find_runs,
    runs_of_copy,
)
from haltode.solvers.fused.program.operations import Arithmetic


class Lifetime(IntEnum):
    """How long a space's values matter. The frame has them in this order."""

    LASTING = 0  # from one step to the next
    VISIBLE = 1  # to the control flow, within a step
    INTERNAL = 2  # to other routines
    TEMPORARY = 3  # as far as the instructions that use it show


class Array(Arithmetic):
    """A run of entries. Any operation is a method, in which a single entry or a number repeats."""

    def __init__(self, code: "Builder", run: Run) -> None:
        self.code, self.run = code, run

    def __len__(self) -> int:
        return self.run.length

    def __getitem__(self, index: int | slice) -> "Array":
        places = range(len(self))[index]
        places = range(places, places + 1) if isinstance(places, int) else places
        return self.along(Run(places.start, len(places), places.step))

    def split(self, count: int) -> list["Array"]:
        size = len(self) // count
        return [self[i * size : (i + 1) * size] for i in range(count)]

    def runs(self, places: Iterable[int]) -> list["Array"]:
        """Some of its entries, in increasing order, as few arrays."""
        return [self.along(run) for _, (run,) in find_runs([(i,) for i in places])]

    def along(self, places: Run) -> "Array":
        first, _, step = self.run
        return Array(self.code, Run(first + places.first * step, places.length, places.step * step))

    def apply(self, operation: str, *operands: Any) -> "Array":
        length = next((len(x) for x in operands if isinstance(x, Array) and len(x) != 1), 1)
        return self.code.write(operation, length, [self.code.as_run(x, length) for x in operands])

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return lambda *others: self.apply(operation, self, *others)

    def assign(self, value: "Array | float") -> None:
        """If `value` has just been computed, that is done here instead, and it is this array."""
        if isinstance(value, Array) and self.code.redirect(value, self):
            return
        if len(self) and not (isinstance(value, Array) and value.run == self.run):
            self.code.add(Instruction("copy", self.run, (self.code.as_run(value, len(self)),)))

    def reduce(self, operation: str, other: Any = None, start: "Array | float" = 0.0) -> "Array":
        """One of the reductions. For "project", `other` is a weight for each entry."""
        code, weights = self.code, other if operation == "project" else None
        runs = [
            self.run,
            self.run if other is None or weights is not None else code.as_run(other, len(self)),
        ]
        return code.write(operation, 1, [*runs, code.as_run(start, 1)], weights)

    def nan_unless_finite(self, start: "Array | float" = 0.0) -> "Array":
        return self.reduce("dot", 0.0, start)

    def polynomial(self, theta: "Array", terms: int) -> "Array":
        """Of an array that has so many coefficients for each entry, from the constant one up."""
        length = len(self) // terms
        runs = [self.code.as_run(theta, length), *(self[j::terms].run for j in range(terms))]
        return self.code.write("polynomial", length, runs)


def combine(
    weights: Iterable[float],
    terms: Sequence[Array],
    scale: Array | float = 1.0,
    base: Array | float = 0.0,
) -> Array:
    """base + scale · Σ weight · term."""
    code, length = terms[0].code, len(terms[0])
    used = [(float(w), term.run) for w, term in zip(weights, terms, strict=False) if w != 0]
    runs = [code.as_run(base, length), code.as_run(scale, length), *(run for _, run in used)]
    return code.write("combine", length, runs, tuple(w for w, _ in used))


class Layout(NamedTuple):
    starts: dict[int, int]  # of the spaces
    ends: dict[Lifetime, int]


class Builder:
    """One program. `routines` begins with those that `csrc/interface.h` names."""

    def __init__(self) -> None:
        self.routines: list[list[Instruction]] = [[] for _ in range(interface.constant("routines"))]
        self.constants: dict[int, float] = {}  # by the entry that holds each
        self._spaces = [(0, Lifetime.TEMPORARY)]  # The first is that of runs with no entries.
        self._of_value: dict[str, Array] = {}
        self._code: list[Instruction] = []
        self._newest: Array | None = None

    def new(self, length: int, lifetime: Lifetime = Lifetime.TEMPORARY) -> Array:
        self._spaces.append((length, lifetime))
        return Array(self, Run((len(self._spaces) - 1) * SPACE, length))

    def make_visible(self, entries: Iterable[int]) -> None:
        """Let the control flow read the spaces that these are in."""
        for space in (entry // SPACE for entry in entries):
            length, lifetime = self._spaces[space]
            self._spaces[space] = length, min(lifetime, Lifetime.VISIBLE)

    def constant(self, value: float) -> Array:
        if (key := float(value).hex()) not in self._of_value:
            self._of_value[key] = entry = self.new(1, Lifetime.INTERNAL)
            self.constants[entry.run.first] = float(value)
        return self._of_value[key]

    def as_run(self, value: Array | float, length: int) -> Run:
        run = (value if isinstance(value, Array) else self.constant(value)).run
        assert run.length in (1, length)
        return run if run.length == length else Run(run.first, length, 0)

    def paired(self, target: Array, entries: Sequence[int]) -> list[tuple[Array, Array]]:
        """An array and as many scattered entries, as few pairs of arrays."""
        pairs = runs_of_copy(list(zip(target.run.entries(), entries, strict=False)))
        return [(Array(self, own), Array(self, other)) for own, other in pairs]

    @contextmanager
    def routine(self, name: str | int) -> Iterator[None]:
        """Within this, instructions are added to the routine of this name or number."""
        number = interface.constant(name) if isinstance(name, str) else name
        outer, self._code, self._newest = self._code, self.routines[number], None
        yield
        self._code, self._newest = outer, None

    def add_routines(self, items: Sequence[Any], write: Callable[[Any], None]) -> int:
        """Consecutive routines, each written by `write(item)`. Returns the number of the first."""
        first = len(self.routines)
        self.routines += [[] for _ in items]
        for number, item in enumerate(items, first):
            with self.routine(number):
                write(item)
        return first

    def add(self, instruction: Instruction) -> None:
        self._code.append(instruction)
        self._newest = None

    def call(self, routine: int) -> None:
        self.add(Instruction("call", Run(0, 0), (), routine))

    def write(
        self, operation: str, length: int, operands: Sequence[Run], detail: Any = None
    ) -> Array:
        """The result of an instruction, in a new array."""
        out = self.new(length)
        if length:
            self.add(Instruction(operation, out.run, tuple(operands), detail))
            self._newest = out
        return out

    def redirect(self, value: Array, target: Array) -> bool:
        if value is not self._newest or len(value) != len(target):
            return False
        self._code[-1] = self._code[-1]._replace(out=target.run)
        value.run, self._newest = target.run, None
        return True

    def lay_out(self) -> Layout:
        """A temporary that only one routine uses gives its place to the next of its size."""
        last_uses = [self._last_uses(routine) for routine in self.routines]
        users: dict[int, int] = defaultdict(int)
        for space in (space for uses in last_uses for space in uses):
            users[space] += 1
        starts, ends, size = {0: 0}, {}, 0
        for lifetime in Lifetime:
            for space, (length, own) in enumerate(self._spaces):
                if own is lifetime and (own is not Lifetime.TEMPORARY or users[space] > 1):
                    starts[space], size = size, size + length
            ends[lifetime] = size
        fixed = set(starts)
        free: dict[int, list[int]] = defaultdict(list)  # the first entries, by length
        for routine, uses in zip(self.routines, last_uses, strict=True):
            for place, instruction in enumerate(routine):
                for space in sorted(spaces := self._spaces_of(instruction) - fixed):
                    if space not in starts:
                        length = self._spaces[space][0]
                        starts[space] = free[length].pop() if free[length] else size
                        size = max(size, starts[space] + length)
                for space in sorted(spaces):
                    if uses[space] == place:
                        free[self._spaces[space][0]].append(starts[space])
        return Layout(starts, ends | {Lifetime.TEMPORARY: size})

    def _last_uses(self, routine: Sequence[Instruction]) -> dict[int, int]:
        return {space: i for i, x in enumerate(routine) for space in self._spaces_of(x)}

    @staticmethod
    def _spaces_of(instruction: Instruction) -> set[int]:
        runs = instruction.out, *instruction.operands
        return {space for run in runs if run.length for space in run.spaces()}
