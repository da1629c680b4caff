"""A traced model as the integers that `csrc/program.h` reads: functions and their derivatives."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltode.solvers.fused.program.derivatives import Pullback, push_forward
from haltode.solvers.fused.program.graph import ZERO, Graph, LookupTable, Matrix, Scalars
from haltode.solvers.fused.program.schedule import Instruction, Schedule


class TensorOutline(NamedTuple):
    shape: tuple[int, ...]  # for a tensor of `args`, that of one sample
    requires_grad: bool
    tangent: int | None = None  # where that is in the same list of tensors


class EventColumn(NamedTuple):
    owner: int  # which of the user's events it belongs to
    direction: int
    reset: int  # its place among the model's functions, or −1


@dataclass(frozen=True, eq=False)
class TracedModel:
    """The user's functions, for one sample."""

    graph: Graph
    # The results of the field; and if there are events or impulses, of all the events together, of
    # each reset, and of each impulse.
    functions: list[list[int]]
    events: list[EventColumn]
    impulses: int
    state_sizes: Sequence[int]  # of the tensors in the user's state
    quadrature_sizes: Sequence[int]
    shared: Sequence[TensorOutline]
    row_data: Sequence[TensorOutline]
    python_numbers: int
    forward_mode: bool  # whether the program needs pushforwards
    # Whether a function gives NaN where an index or an integer is out of the program's range.
    has_requirements: bool
    resolution: float  # of the narrowest type of floating-point number that it computes in
    lock: threading.Lock = field(default_factory=threading.Lock)


class RoutineCode(NamedTuple):
    sections: list[list[Instruction]]
    size: int  # of its frame
    kept: frozenset[int]  # the entries that the solver reads: the results and the terms


class EncodedModel(NamedTuple):
    code: NDArray[np.int32]
    literals: NDArray[np.float64]
    # The rest is for emitted code.
    routines: list[RoutineCode]
    x_size: int
    matrix_shapes: list[tuple[int, ...]]


_encoded: weakref.WeakKeyDictionary[TracedModel, EncodedModel] = weakref.WeakKeyDictionary()


def encode(model: TracedModel, opcodes: Mapping[str, int]) -> EncodedModel:
    with model.lock:  # Encoding adds the derivatives to the model's graph.
        if model not in _encoded:
            _encoded[model] = _Encoder(model, opcodes).encode()
        return _encoded[model]


def _listed(items: Any) -> list[Any]:
    """A count, and then the items' integers."""
    return [len(items), np.asarray(items, np.int32).ravel()]


def _sizes(tensors: Sequence[TensorOutline]) -> list[int]:
    return [math.prod(x.shape) for x in tensors]


def _needs_gradient(tensors: Sequence[TensorOutline]) -> NDArray[np.bool_]:
    return np.array([x.requires_grad for x in tensors], bool).repeat(_sizes(tensors))


def _tangent_places(tensors: Sequence[TensorOutline]) -> NDArray[np.int64]:
    """For each number of the tensors, where its tangent is among them all, or −1."""
    starts = np.cumsum([0, *_sizes(tensors)])
    places = np.full(starts[-1], -1)
    for x, start, end in zip(tensors, starts, starts[1:], strict=False):
        if x.tangent is not None:
            places[start:end] = starts[x.tangent] + np.arange(end - start)
    return places


class _Encoder:
    def __init__(self, model: TracedModel, opcodes: Mapping[str, int]) -> None:
        self.model, self.graph, self.opcodes = model, model.graph, opcodes
        self.routines: list[RoutineCode] = []
        self.tables: dict[LookupTable, int] = {}
        self.matrices: dict[int, int] = {}  # from the graph's numbers for them to the program's
        # Which numbers need a gradient. The last of the shared ones stands for all that follow it.
        self.wanted_shared = np.pad(_needs_gradient(model.shared), 1)
        self.wanted_in_row = _needs_gradient(model.row_data)

    def encode(self) -> EncodedModel:
        model, graph = self.model, self.graph
        results, *others = model.functions
        # The entries at the end of the state that the field never reads are quadrature variables.
        nodes = map(graph.node, graph.ancestors(results))
        x_size = 1 + max((node.detail for node in nodes if node.operation == "y"), default=0)
        routines = self._function(results, x_size, in_time=False)
        for place, other in enumerate(others):
            is_impulse = place >= len(others) - model.impulses
            routines += self._function(other, len(results) + is_impulse, in_time=True)

        parts = [sum(model.state_sizes), *model.quadrature_sizes]
        code: list[Any] = [len(results), x_size, *_listed(parts), *_listed(_sizes(model.shared))]
        code += [*_listed(_sizes(model.row_data)), len(self.wanted_in_row), model.python_numbers]
        tensors = [*model.state_sizes, *model.quadrature_sizes]  # Each is held to the tolerance.
        code += [
            len(graph.literals),
            *_listed(tensors if model.state_sizes[1:] else [len(results)]),
        ]
        code += [*_listed(list(self.tables)), *_listed(model.events), len(self.matrices)]
        for index in self.matrices:
            weights, biases = graph.matrices[index]
            repeats = len(np.unique(weights)) < weights.size
            code += [*weights.shape, repeats, *_listed(-weights.ravel()), *_listed(-biases)]
        code += [model.forward_mode, len(model.functions), *routines]
        shapes = [graph.matrices[index].weights.shape for index in self.matrices]
        return EncodedModel(
            np.hstack(code).astype(np.int32),
            np.array(graph.literals),
            self.routines,
            x_size,
            shapes,
        )

    def _index_of(self, thing: Matrix | LookupTable) -> int:
        if isinstance(thing, LookupTable):
            return self.tables.setdefault(thing, len(self.tables))
        return self.matrices.setdefault(self.graph.add_matrix(*thing), len(self.matrices))

    def _function(self, results: list[int], inputs: int, in_time: bool) -> list[Any]:
        """The routines for a function's value and for its derivatives, perhaps in t too."""
        graph = self.graph

        def wanted_weights(scalars: Scalars) -> bool:
            return bool(self.wanted_shared.take(-scalars, mode="clip").any())

        def wanted_table(table: LookupTable) -> bool:
            return bool((self.wanted_in_row if table.per_row else self.wanted_shared)[table.offset])

        def wanted(scalar: int) -> bool:
            if scalar <= 0:
                return -scalar < len(self.wanted_shared) and self.wanted_shared[-scalar]
            operation, _, detail = graph.nodes[scalar]
            in_row = operation == "row" and self.wanted_in_row[detail]
            return operation == "y" or (operation == "t" and in_time) or in_row

        seeds = [(s, graph.add_node("cotangent", (), i)) for i, s in enumerate(results)]
        pullback = Pullback(graph, seeds, wanted, wanted_weights, wanted_table)
        gradients = pullback.gradients
        state = [*(graph.add_node("y", (), i) for i in range(inputs)), graph.add_node("t", (), 0)]
        shared = sorted((s for s in gradients if s < 0), reverse=True)
        in_row = [s for s in gradients if graph.node(s).operation == "row"]
        terms = [gradients[s] for s in shared + in_row]
        terms += chain(*((term.gradient, term.item) for term in pullback.table_terms))
        terms += chain(*((*term.cotangent, *term.inputs) for term in pullback.outer_terms))

        value = Schedule(graph, results, [], inputs, 0, self._index_of)
        of_state = [gradients.get(s, ZERO) for s in state]
        product = Schedule(graph, of_state, terms, inputs, len(results), self._index_of)
        targets = [
            [-s for s in shared],
            [graph.nodes[s].detail for s in in_row],
            [(self._index_of(term.table), term.element) for term in pullback.table_terms],
            [
                self._index_of(Matrix(term.weights, np.zeros(len(term.weights), np.int64)))
                for term in pullback.outer_terms
            ],
        ]
        code = self._routine(value, inputs, 0, [[]] * 4)
        code += self._routine(product, inputs, len(results), targets)
        return (
            code + self._pushforward(results, inputs, in_time) if self.model.forward_mode else code
        )

    def _pushforward(self, results: list[int], inputs: int, in_time: bool) -> list[Any]:
        """The frame has the tangents of y and t where that of a pullback has its cotangent."""
        graph, in_row = self.graph, _tangent_places(self.model.row_data)
        in_shared = np.pad(_tangent_places(self.model.shared) + 1, 1)

        def of_input(scalar: int) -> int:
            operation, _, index = graph.nodes[scalar]
            if operation == "row":
                return ZERO if in_row[index] < 0 else graph.add_node("row", (), int(in_row[index]))
            if operation == "t":
                return graph.add_node("cotangent", (), inputs) if in_time else ZERO
            return graph.add_node("cotangent", (), index)

        def of_shared(scalars: Scalars) -> Scalars:
            return -in_shared.take(-scalars, mode="clip")

        def of_table(table: LookupTable) -> LookupTable | None:
            offset = int((in_row if table.per_row else in_shared)[table.offset])
            return table._replace(offset=offset) if offset > 0 else None

        tangents = push_forward(graph, results, of_input, of_shared, of_table)
        schedule = Schedule(graph, tangents, [], inputs, inputs + 1, self._index_of)
        return self._routine(schedule, inputs, inputs + 1, [[]] * 4)

    def _routine(
        self, schedule: Schedule, inputs: int, cotangents: int, targets: list[Any]
    ) -> list[Any]:
        sections = [list(map(self._instruction, section)) for section in schedule.sections]
        lists = [schedule.shared, schedule.row_data, *sections, schedule.terms, *targets]
        header = [
            len(self.routines),
            inputs,
            cotangents,
            schedule.size,
            *schedule.reads,
            int(schedule.reads_time),
        ]
        kept = frozenset([*schedule.results, *schedule.terms])
        self.routines.append(RoutineCode(schedule.sections, schedule.size, kept))
        return [*header, *chain(*map(_listed, lists))]

    def _instruction(self, instruction: Instruction) -> tuple[int, ...]:
        """An operand that the operation lacks repeats the first, so that it is a valid address."""
        operation, count, out, operands, steps = instruction
        operands, steps = (x + x[:1] * (3 - len(x)) for x in (operands, steps))
        return self.opcodes[operation], count, out, *operands, *steps
