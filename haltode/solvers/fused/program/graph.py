"""The graph of operations on the numbers of one sample.

A scalar is an integer. One above zero is a node. Zero and below stand for the numbers that all
samples share: −i is the i-th of a zero, the user's tensors, their Python numbers and the literals.
"""

import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ZERO = 0
Scalars = NDArray[np.int64]

COMPARISONS = ("lt", "le", "eq", "ne")
# These pass their first operand on. They matter only to differentiation, and are no instruction.
TRANSPARENT = ("alias", "detach", "with_slope")
_LONGEST_CHAIN = 8  # A sum of more terms is one `dot`, and not a chain of additions.
_SMALLEST_MATRIX = 25  # The product with a smaller one is written out.


class UntraceableError(Exception):
    """The functions do something that a program cannot. The message says what, after their name."""


class TooLargeError(UntraceableError):
    def __init__(self) -> None:
        super().__init__("would take too long to build")


class Node(NamedTuple):
    """An operation of `operations.py`, or one of these.

    "y", "cotangent", "row" and "noise" read the entry `detail` of the state, the cotangent, the
    row's data or a step's noise, and "t" the time.
    "dot" sums the products of its first half of operands with its second.
    "linear" applies the matrix `detail`, and "output" is the entry `detail` of its result.
    "lookup" and "knot" read the table `detail[0]`, as `csrc/instructions.h` describes.
    """

    operation: str
    operands: tuple[int, ...] = ()
    detail: Any = None


class Matrix(NamedTuple):
    """An affine map whose weights and biases are all shared numbers."""

    weights: Scalars  # (outputs, inputs)
    biases: Scalars


class LookupTable(NamedTuple):
    """`length` items of `stride` numbers, from `offset` in the shared numbers or the row's data."""

    per_row: bool
    offset: int
    stride: int
    length: int


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A build makes many tuples and no cycles. Searching those would take half of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """Equal nodes are made only once, and a node's operands always come before it.

    Args:
        first_literal: How many shared numbers come before the literals.
        most_work: Where to give up, in the units of `spend`.
        rows: How many the tensors have that it is traced from.
    """

    def __init__(self, first_literal: int, most_work: float, rows: int) -> None:
        self.nodes = [Node("zero")]
        self.first_literal, self.rows = first_literal, rows
        self.work, self._most_work = 0.0, most_work
        # What must be true for the function that is being built to give what torch does.
        self.requirements: set[int] = set()
        # Whether it computes both sides of a branch, of which the one not taken may have no value.
        self.has_forks = False
        # Where each of the user's tensors begins, and the last ends: shared ones, and each row's.
        self.tensor_starts: tuple[Sequence[int], Sequence[int]] = (), ()
        self.literals: list[float] = []
        self.matrices: list[Matrix] = []
        self._known: dict[object, int] = {}
        self._matrices_by_edges: dict[object, list[int]] = {}
        self.one = self.literal(1.0)

    def spend(self, work: float) -> None:
        """Call this before the work. Its unit is that of building one operation on one number."""
        self.work += work
        if self.work > self._most_work:
            raise TooLargeError

    def add_node(self, operation: str, operands: tuple[int, ...] = (), detail: Any = None) -> int:
        node = Node(operation, operands, detail)
        scalar = self._known.setdefault(node, len(self.nodes))
        if scalar == len(self.nodes):
            self.nodes.append(node)
        return scalar

    def literal(self, value: float) -> int:
        if value == 0 and math.copysign(1, value) > 0:
            return ZERO
        key = float(value).hex()
        if key not in self._known:
            self._known[key] = -(self.first_literal + len(self.literals))
            self.literals.append(float(value))
        return self._known[key]

    def node(self, scalar: int) -> Node:
        """That of a shared number is the "zero" node, which has no operands."""
        return self.nodes[scalar if scalar > 0 else 0]

    def apply(self, operation: str, *operands: int) -> int:
        """The node for an operation, after simplifications that change no bit of the result."""
        a, b = operands[0], operands[-1]
        left, right = self.node(a), self.node(b)
        if operation == "add" or operation == "sub":
            opposite = "sub" if operation == "add" else "add"
            if b == ZERO and operation == "sub":  # Adding zero would turn −0 into 0.
                return a
            if right.operation == "neg":
                return self.apply(opposite, a, right.operands[0])
            if right.operation == "mul":
                return self.add_node(f"{operation}_product", (*right.operands, a))
            if operation == "add" and left.operation in ("neg", "mul"):
                return self.apply("add", b, a)
        elif operation == "mul":
            if self.one in operands:
                return a if b == self.one else b
            if self._has_movable_sign(left):
                return self.apply("neg", self.apply("mul", left.operands[0], b))
            if self._has_movable_sign(right):
                return self.apply("neg", self.apply("mul", a, right.operands[0]))
        elif operation == "neg" and left.operation == "neg":
            return left.operands[0]
        elif operation == "div" and b == self.one:
            return a
        keeps_truth = operation == "to_float32" or (operation == "ne" and b == ZERO)
        if keeps_truth and left.operation in COMPARISONS:
            return a
        return self.add_node(operation, operands)

    def _has_movable_sign(self, factor: Node) -> bool:
        """A sign that is moved out of a product can be absorbed by a sum.

        That of a shared number or a cotangent stays, since it may be in a whole layer's products.
        """
        if factor.operation != "neg":
            return False
        return self.node(factor.operands[0]).operation not in ("zero", "cotangent")

    def total(self, terms: Sequence[int], from_zero: bool = False) -> int:
        """A sum that starts `from_zero`, as torch's do, is never −0."""
        terms = [term for term in terms if term != ZERO]
        if len(terms) <= _LONGEST_CHAIN:
            result, *others = [ZERO, *terms] if from_zero or not terms else terms
            for term in others:
                result = self.apply("add", result, term)
            return result
        signs = {self.node(term).operation == "neg" for term in terms}
        if signs == {True} and not from_zero:
            return self.apply("neg", self.total([self.node(term).operands[0] for term in terms]))
        nodes = map(self.node, terms)
        pairs = [
            node.operands if node.operation == "mul" else (term, self.one)
            for term, node in zip(terms, nodes, strict=True)
        ]
        left, right = zip(*pairs, strict=True)
        return self.add_node("dot", left + right)

    def add_matrix(self, weights: Scalars, biases: Scalars | None = None) -> int:
        biases = np.zeros(len(weights), np.int64) if biases is None else biases
        # The edges nearly always tell two matrices apart, without a pass over all their weights.
        key = weights[:1].tobytes(), weights[:, :1].tobytes(), biases.tobytes()
        alike = self._matrices_by_edges.setdefault(key, [])
        for index in alike:
            if np.array_equal(self.matrices[index].weights, weights):
                return index
        alike.append(len(self.matrices))
        self.matrices.append(Matrix(weights, biases))
        return alike[-1]

    def linear(self, matrix: int, inputs: Sequence[int], from_zero: bool = False) -> list[int]:
        """The entries of a matrix times a vector, plus the biases."""
        weights, biases = self.matrices[matrix]
        if weights.size >= _SMALLEST_MATRIX and len(inputs) > 1:
            product = self.add_node("linear", tuple(inputs), matrix)
            return [self.add_node("output", (product,), i) for i in range(len(weights))]
        sums = []
        for row, bias in zip(weights.tolist(), biases.tolist(), strict=True):
            products = [self.apply("mul", *pair) for pair in zip(row, inputs, strict=True)]
            sums.append(self.total([bias, *products], from_zero and bias == ZERO))
        return sums

    def ancestors(self, scalars: Iterable[int], of_value: bool = False) -> set[int]:
        """These scalars and all that they are computed from, short of the weights of matrices.

        Args:
            of_value: Leave out what only their derivatives need.
        """
        found, pending, nodes = set(), list(scalars), self.nodes
        while pending:
            if (scalar := pending.pop()) not in found:
                found.add(scalar)
                operation, operands, _ = nodes[scalar if scalar > 0 else 0]
                pending += operands[:1] if of_value and operation in TRANSPARENT else operands
        return found
