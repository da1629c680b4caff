"""A traced model's functions and their derivatives, as schedules."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltode.solvers.fused.program.derivatives import Pullback, push_forward
from haltode.solvers.fused.program.graph import ZERO, LookupTable, Scalars
from haltode.solvers.fused.program.model import TensorShape, TracedModel
from haltode.solvers.fused.program.operations import Scalar
from haltode.solvers.fused.program.schedule import Schedule, Section

NOISY_FIELD, MILSTEIN_FIELD = -1, -2  # An SDE's step evaluates one of these.


class ParameterCotangents(NamedTuple):
    """What a pullback's `terms` are, in their order."""

    shared: list[int]  # the places of single shared numbers
    row_columns: list[int]
    tables: list[tuple[LookupTable, int]]  # A table's element has a value, and then its item.
    matrices: list[Scalars]  # A matrix has the cotangent of its result, and then its input.


def sizes_of(tensors: Sequence[TensorShape]) -> list[int]:
    return [math.prod(x.shape) for x in tensors]


def results_of(model: TracedModel, function: int) -> list[int]:
    """The diffusion is numbered after the model's `functions`."""
    if function in (NOISY_FIELD, MILSTEIN_FIELD):
        return model.build_once(_with_noise, function == MILSTEIN_FIELD)
    return [*model.functions, model.diffusion][function]


def _with_noise(model: TracedModel, milstein: bool) -> list[int]:
    """f + G ΔW / h. The inputs of "noise" are the normal numbers Z, and then s = √|h| / h."""
    graph, count = model.graph, model.noises
    *normals, scale = (Scalar(graph, graph.add_node("noise", (), j)) for j in range(count + 1))
    rates, diffusion = [z * scale for z in normals], [Scalar(graph, g) for g in model.diffusion]
    terms = [[f] for f in model.functions[0]]
    for place, g in enumerate(diffusion):
        entry, noise = (place, place) if model.has_diagonal_noise else divmod(place, count)
        if g.scalar != ZERO:
            terms[entry].append((g * rates[noise]).scalar)
    if milstein:  # ½ g ∂g/∂y (ΔW² − |h|) / h
        half = scale.sign() * 0.5
        pairs = zip(diffusion, normals, strict=True)
        seeds = [(g.scalar, (g * ((z * z - 1) * half)).scalar) for g, z in pairs]
        found = Pullback(graph, seeds, lambda scalar: graph.node(scalar).operation == "y")
        for y, gradient in found.gradients.items():
            terms[graph.nodes[y].detail].append(gradient)
    return list(map(graph.total, terms))


def value(model: TracedModel, function: int) -> Schedule:
    return Schedule(model.graph, results_of(model, function), [], Section.PRIMAL)


def pullback(
    model: TracedModel, function: int, in_time: bool
) -> tuple[Schedule, ParameterCotangents]:
    """Its results are the gradient in x; or if `in_time`, in the whole state, then in t, and then
    in the scale of any noise."""
    graph = model.graph
    of_time = [graph.add_node("t", (), 0)] if in_time else []
    if in_time and function in (NOISY_FIELD, MILSTEIN_FIELD):
        of_time.append(graph.add_node("noise", (), model.noises))
    # The last of these stands for all the shared numbers that follow the tensors.
    wanted_shared = np.pad(_needs_gradient(model.shared), 1)
    wanted_in_row = _needs_gradient(model.row_data)

    def wanted_weights(scalars: Scalars) -> bool:
        return any(wanted_shared.take(-line, mode="clip").any() for line in np.atleast_2d(scalars))

    def wanted_table(table: LookupTable) -> bool:
        return bool((wanted_in_row if table.per_row else wanted_shared)[table.offset])

    def wanted(scalar: int) -> bool:
        if scalar <= 0:
            return -scalar < len(wanted_shared) and wanted_shared[-scalar]
        operation, _, detail = graph.nodes[scalar]
        in_row = operation == "row" and wanted_in_row[detail]
        return operation == "y" or scalar in of_time or in_row

    results = results_of(model, function)
    seeds = [(s, graph.add_node("cotangent", (), i)) for i, s in enumerate(results)]
    found = Pullback(graph, seeds, wanted, wanted_weights, wanted_table)
    gradients = found.gradients
    inputs = [graph.add_node("y", (), i) for i in range(model.size if in_time else model.x_size)]
    inputs += of_time
    shared = sorted((s for s in gradients if s < 0), reverse=True)
    in_row = [s for s in gradients if graph.node(s).operation == "row"]
    terms = [gradients[s] for s in shared + in_row]
    terms += chain(*((term.gradient, term.item) for term in found.table_terms))
    terms += chain(*((*term.cotangent, *term.inputs) for term in found.outer_terms))
    schedule = Schedule(graph, [gradients.get(s, ZERO) for s in inputs], terms, Section.STATE)
    return schedule, ParameterCotangents(
        shared=[-s for s in shared],
        row_columns=[graph.nodes[s].detail for s in in_row],
        tables=[(term.table, term.element) for term in found.table_terms],
        matrices=[term.weights for term in found.outer_terms],
    )


def pushforward(model: TracedModel, function: int, in_time: bool) -> Schedule:
    """It has the tangent of the state, and then that of t, where a pullback has its cotangent."""
    graph, in_row = model.graph, _tangent_places(model.row_data)
    in_shared = np.pad(_tangent_places(model.shared) + 1, 1)

    def of_input(scalar: int) -> int:
        operation, _, index = graph.nodes[scalar]
        if operation == "row":
            return ZERO if in_row[index] < 0 else graph.add_node("row", (), int(in_row[index]))
        if operation == "t":
            return graph.add_node("cotangent", (), model.size) if in_time else ZERO
        is_item = index == model.size
        return ZERO if is_item else graph.add_node("cotangent", (), index)

    def of_shared(scalars: Scalars) -> Scalars:
        return -in_shared.take(-scalars, mode="clip")

    def of_table(table: LookupTable) -> LookupTable | None:
        offset = int((in_row if table.per_row else in_shared)[table.offset])
        return table._replace(offset=offset) if offset > 0 else None

    tangents = push_forward(graph, results_of(model, function), of_input, of_shared, of_table)
    return Schedule(graph, tangents, [], Section.STATE)


def _needs_gradient(tensors: Sequence[TensorShape]) -> NDArray[np.bool_]:
    return np.array([x.requires_grad for x in tensors], bool).repeat(sizes_of(tensors))


def _tangent_places(tensors: Sequence[TensorShape]) -> NDArray[np.int64]:
    """For each number of the tensors, where its tangent is among them all, or −1."""
    starts = np.cumsum([0, *sizes_of(tensors)])
    places = np.full(starts[-1], -1)
    for x, start, end in zip(tensors, starts, starts[1:], strict=False):
        if x.tangent is not None:
            places[start:end] = starts[x.tangent] + np.arange(end - start)
    return places
