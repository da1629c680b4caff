"""Differentiation of a graph in either mode, into more nodes of the same graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from haltode.solvers.fused.program.graph import ZERO, Graph, LookupTable, Matrix, Node, Scalars
from haltode.solvers.fused.program.operations import OPERATIONS, STEEP, Scalar


class OuterTerm(NamedTuple):
    """The gradient in a matrix, which is the outer product of `cotangent` and `inputs`."""

    weights: Scalars
    cotangent: list[int]
    inputs: tuple[int, ...]


class TableTerm(NamedTuple):
    """The gradient in one element of the item of a table that the scalar `item` picks."""

    table: LookupTable
    element: int
    gradient: int
    item: int


class Pullback:
    """The gradient of Σ cotangent · output, in whatever is `wanted`.

    Args:
        seeds: Each output with its cotangent.
        wanted: Whether a scalar is one to differentiate in.
        wanted_weights: Whether any of these shared numbers is.
        wanted_table: Whether the numbers of a table are.
    """

    def __init__(
        self,
        graph: Graph,
        seeds: Iterable[tuple[int, int]],
        wanted: Callable[[int], bool],
        wanted_weights: Callable[[Scalars], bool] = lambda scalars: False,
        wanted_table: Callable[[LookupTable], bool] = lambda table: False,
    ) -> None:
        self._graph, self._wanted_weights, self._wanted_table = graph, wanted_weights, wanted_table
        self.gradients: dict[int, int] = {}  # of the wanted scalars, unless it is zero
        self.outer_terms: list[OuterTerm] = []
        self.table_terms: list[TableTerm] = []

        self._terms: dict[int, list[int]] = defaultdict(list)
        self._of_products: dict[int, dict[int, int]] = defaultdict(dict)
        seeds = list(seeds)
        used = sorted(graph.ancestors(output for output, _ in seeds))
        self._active: set[int] = set()
        for scalar in used:
            if wanted(scalar) or self._is_active(graph.node(scalar)):
                self._active.add(scalar)
        for output, cotangent in seeds:
            self._add(output, cotangent)
        for scalar in reversed(used):
            if scalar > 0 and (scalar in self._terms or scalar in self._of_products):
                gradient = graph.total(self._terms.pop(scalar, []))
                if wanted(scalar):
                    self.gradients[scalar] = gradient
                self._propagate(scalar, gradient)
        # What is left are shared numbers, among them the biases of matrices.
        self.gradients |= {s: graph.total(terms) for s, terms in self._terms.items() if wanted(s)}

    def _is_active(self, node: Node) -> bool:
        """Whether a node's value depends differentiably on something that is wanted."""
        if node.operation in OPERATIONS:
            pairs = zip(node.operands, OPERATIONS[node.operation], strict=True)
            return any(derivative and operand in self._active for operand, derivative in pairs)
        if node.operation in ("lookup", "knot"):
            return node.operation == "lookup" and self._wanted_table(node.detail[0])
        matrix = self._graph.matrices[node.detail] if node.operation == "linear" else ()
        return any(map(self._wanted_weights, matrix)) or not self._active.isdisjoint(node.operands)

    def _add(self, scalar: int, term: int) -> None:
        if term != ZERO and scalar in self._active:
            self._terms[scalar].append(term)

    def _if_taken(self, gradient: int, term: int) -> int:
        """The side of a fork that is not taken has a gradient of zero, but perhaps no slope."""
        is_safe = not self._graph.has_forks or term == gradient
        return term if is_safe else self._graph.apply("where", gradient, term, ZERO)

    def _propagate(self, scalar: int, gradient: int) -> None:
        graph = self._graph
        operation, operands, detail = graph.nodes[scalar]
        if operation in OPERATIONS:
            arguments = [Scalar(graph, s) for s in (gradient, scalar, *operands)]
            for operand, derivative in zip(operands, OPERATIONS[operation], strict=True):
                if derivative and operand in self._active:
                    self._add(operand, self._if_taken(gradient, derivative(*arguments).scalar))
        elif operation == "dot":
            half = len(operands) // 2
            for operand, other in zip(operands, operands[half:] + operands[:half], strict=True):
                if operand in self._active:
                    self._add(
                        operand, self._if_taken(gradient, graph.apply("mul", gradient, other))
                    )
        elif operation == "lookup":
            self.table_terms.append(TableTerm(detail[0], detail[1], gradient, operands[0]))
        elif operation == "output":
            self._of_products[operands[0]][detail] = gradient
        elif operation == "linear":
            self._through_matrix(detail, operands, self._of_products.pop(scalar))

    def _through_matrix(self, matrix: int, inputs: tuple[int, ...], rows: dict[int, int]) -> None:
        """`rows` has the gradient of each entry of the product that has one."""
        graph, order = self._graph, sorted(rows)
        weights, biases = (_select(part, order) for part in graph.matrices[matrix])
        cotangent = [rows[i] for i in order]
        for bias, gradient in zip(biases.tolist(), cotangent, strict=True):
            self._terms[bias].append(gradient)
        if self._wanted_weights(weights):
            factors = inputs
            if graph.has_forks:
                each = (Scalar(graph, x) for x in inputs)
                factors = tuple((x * 0).eq(0).choose(x, 0).scalar for x in each)
            self.outer_terms.append(OuterTerm(weights, cotangent, factors))
        if columns := [j for j, scalar in enumerate(inputs) if scalar in self._active]:
            transpose = graph.add_matrix(_select(weights.T, columns))
            for j, gradient in zip(columns, graph.linear(transpose, cotangent), strict=True):
                self._add(inputs[j], gradient)


def _select(array: Scalars, rows: list[int]) -> Scalars:
    """Some rows, in increasing order. If that is all of them, nothing is copied."""
    return array if len(rows) == len(array) else array[rows]


def push_forward(
    graph: Graph,
    outputs: Sequence[int],
    of_input: Callable[[int], int],
    of_shared: Callable[[Scalars], Scalars],
    of_table: Callable[[LookupTable], LookupTable | None],
) -> list[int]:
    """The tangent of each output, given those of the inputs, the shared numbers and the tables.

    An operation on single numbers multiplies a tangent by the same factor as it does a gradient.
    """
    tangents: dict[int, int] = {}
    products: dict[int, list[int]] = {}  # the tangents of each "linear" node's outputs
    for scalar in sorted(graph.ancestors(outputs)):
        operation, operands, detail = graph.node(scalar)
        given, terms = [tangents[s] for s in operands], []
        if not operands:
            terms = [of_input(scalar) if scalar > 0 else int(of_shared(np.array(scalar)))]
        elif operation in OPERATIONS:
            arguments = [Scalar(graph, s) for s in (scalar, *operands)]
            for d, derivative in zip(given, OPERATIONS[operation], strict=True):
                if derivative and d != ZERO:
                    tangent = Scalar(graph, d)
                    term = derivative(tangent, *arguments)
                    if operation in STEEP:  # What does not move stays still, whatever the slope.
                        term = tangent.choose(term, 0)
                    terms.append(term.scalar)
        elif operation == "dot":
            half = len(operands) // 2
            factors = zip(given, operands[half:] + operands[:half], strict=True)
            terms = [graph.apply("mul", d, other) for d, other in factors if d != ZERO]
        elif operation == "lookup" and (table := of_table(detail[0])):
            terms = [graph.add_node("lookup", operands, (table, detail[1]))]
        elif operation == "output":
            terms = [products[operands[0]][detail]]
        elif operation == "linear":
            weights, biases = graph.matrices[detail]
            moved = Matrix(of_shared(weights), of_shared(biases))
            parts = [moved.biases.tolist()]
            if moved.weights.any():
                parts = [graph.linear(graph.add_matrix(*moved), operands)]
            if any(given):
                parts.append(graph.linear(graph.add_matrix(weights), given))
            products[scalar] = list(map(graph.total, zip(*parts, strict=True)))
        tangents[scalar] = graph.total(terms)
    return [tangents[s] for s in outputs]
