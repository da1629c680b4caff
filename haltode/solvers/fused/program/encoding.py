"""A program as the integers that `Program` in `csrc/interface.h` describes."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltode.solvers.fused import interface
from haltode.solvers.fused.program.graph import Matrix
from haltode.solvers.fused.program.instructions import Instruction

WIDEST_VECTOR = 16


class EncodedProgram(NamedTuple):
    header: Any  # an `interface.Program`
    integers: NDArray[np.int32]  # the header, its lists, and last of all the instructions
    constants: NDArray[np.float64]
    weights: NDArray[np.int32]  # the place of each among the shared numbers
    targets: NDArray[np.int32]  # the same for each sum of the gradient
    terms: list[Any]  # an `interface.Terms` for each function, with its `interface.Product`s
    # The rest is for emitted code.
    routines: list[list[tuple[Instruction, tuple[int, ...]]]]  # each also as its integers
    literals: dict[int, float]  # the entries that hold constants
    visible: int  # So many of the first entries are those that the control flow may read.


class Encoder:
    def __init__(self) -> None:
        self.constants: list[float] = []
        self._integers = [0] * (ctypes.sizeof(interface.Program) // 4)
        self._known: dict[object, int] = {}
        self._matrices: dict[int, Matrix] = {}  # by their places among the weights
        self._weight_count = 0

    def listed(self, items: Iterable[Any]) -> Any:
        """A `List` of integers, of tuples of them, or of structs."""
        items, first = list(items), len(self._integers)
        for item in items:
            if isinstance(item, ctypes.Structure):
                self._integers += np.frombuffer(bytes(item), np.int32).tolist()
            else:
                self._integers += item if isinstance(item, tuple) else [item]
        return interface.List(first, len(items))

    def place_of(self, constants: Sequence[float]) -> int:
        """Of the first of these, which are then consecutive among the program's constants."""
        key = np.array(constants, np.float64).tobytes()
        if key not in self._known:
            self._known[key] = len(self.constants)
            self.constants += map(float, constants)
        return self._known[key]

    def instruction(self, instruction: Instruction) -> tuple[int, ...]:
        """An operand that the operation lacks repeats `out`, so that it is a valid address."""
        operation, out, operands, detail = instruction
        count, pairs = instruction.length, [(run.first, run.step) for run in operands]
        if operation == "project":
            pairs[1] = self.place_of(detail), 1
        elif operation == "combine":
            assert all(run.step == 1 or count == 1 for run in operands[2:])
            terms = zip(operands[2:], detail, strict=True)
            listed = self.listed((run.first, self.place_of([weight])) for run, weight in terms)
            pairs[2:] = [(listed.first, listed.count)]
        elif operation == "polynomial":
            pairs = [pairs[1], pairs[0], (len(operands) - 1, 0)]
        elif operation == "linear":
            pairs += [(self._place_of_matrix(detail), operands[0].length)]
        elif operation in ("lookup", "knot"):
            table, elements = detail
            pairs += [(elements.first, elements.step), (self.listed([tuple(table)]).first, 0)]
        elif operation.startswith(("factor", "solve")):
            pairs += [(detail, 0)]
        elif operation == "call":
            pairs = [(detail, 0)]
        pairs = [(out.first, out.step), *pairs, *[(out.first, out.step)] * (3 - len(pairs))]
        return interface.OPCODES[operation], count, *(x for pair in pairs for x in pair)

    def _place_of_matrix(self, matrix: Matrix) -> int:
        """Its biases come first, and then each column. It begins a whole vector."""
        if (key := (id(matrix.weights), id(matrix.biases))) not in self._known:
            self._known[key], self._matrices[self._weight_count] = self._weight_count, matrix
            self._weight_count += -(-sum(x.size for x in matrix) // WIDEST_VECTOR) * WIDEST_VECTOR
        return self._known[key]

    def finish(
        self, header: Any
    ) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.int32]]:
        """The integers, the constants and the weights."""
        integers = np.array(self._integers, np.int32)
        start = np.frombuffer(header, np.int32)
        integers[: len(start)] = start
        weights = np.zeros(self._weight_count, np.int32)
        for first, (own, biases) in self._matrices.items():
            columns = weights[first : first + biases.size + own.size].reshape(-1, len(biases))
            columns[0], columns[1:] = biases, own.T
        return integers, np.array(self.constants, np.float64), np.negative(weights, out=weights)
