"""Differentiating symbolic tensors, for a function that calls autograd or has a `backward`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haltode.solvers.fused.program.derivatives import Pullback
from haltode.solvers.fused.program.graph import ZERO, UntraceableError
from haltode.solvers.fused.tracing.custom_functions import with_slopes
from haltode.solvers.fused.tracing.symbolic import (
    ANY_ROW,
    SUM_OF_ROWS,
    MixesRowsError,
    Symbolic,
    pack,
)


def as_variable(value: Symbolic) -> Symbolic:
    if not value.marks.all():
        raise UntraceableError("differentiates in a tensor that does not depend on the sample")
    return with_own_nodes(value)


def with_own_nodes(value: Symbolic) -> Symbolic:
    """An alias of each element. The detail tells two apart that hold the same number."""
    graph, marks = value.graph, value.marks.ravel()
    own = [graph.add_node("alias", (s,), len(graph.nodes)) for s in value.in_each_row()]
    in_a_row = np.count_nonzero(marks) // graph.rows
    scalars = np.empty_like(marks)
    scalars[marks.argsort(kind="stable")] = own[in_a_row:] + own[:in_a_row] * graph.rows
    return value.like(pack(scalars, marks).reshape(value.shape))


def _pairs_in_a_row(terms: Symbolic, factors: Symbolic) -> list[tuple[int, int]]:
    """The pairs of scalars that one row gives to Σ term · factor."""
    marks = (terms * factors).marks  # The product checks that their rows agree.
    pairs = np.stack(np.broadcast_arrays(terms.scalars, factors.scalars), -1)
    summed = marks == SUM_OF_ROWS
    if (summed & ((terms.marks != SUM_OF_ROWS) | (factors.marks != ANY_ROW))).any():
        raise MixesRowsError
    flat = terms.like(pack(pairs[~summed], marks[~summed][:, None])).in_each_row()
    return [*zip(flat[::2], flat[1::2], strict=True), *map(tuple, pairs[summed].tolist())]


def outputs_of_function(
    cotangents: Sequence[Symbolic], inputs: Sequence[tuple[Symbolic, Symbolic]]
) -> list[Symbolic]:
    """The outputs of an autograd Function, given each input with its gradient."""
    if not cotangents:
        return []
    variables = [s for g in cotangents for s in g.in_each_row()]
    pairs = [pair for x, gradient in inputs for pair in _pairs_in_a_row(gradient, x)]
    outputs = with_slopes(cotangents[0].graph, variables, pairs)
    return [
        g.like(pack(g[..., None].once_each(lambda line: outputs[line[0]]), g.marks))
        for g in cotangents
    ]


def differentiate(
    outputs: Sequence[Symbolic],
    inputs: Sequence[Symbolic],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    materialize_grads: bool = False,
    is_grads_batched: bool = False,
    **_: Any,
) -> list[Symbolic]:
    """`torch.autograd.grad`. Each row's gradient must come from that row alone."""
    graph, seeds = inputs[0].graph, []
    wanted = {s for x in inputs for s in x.scalars.ravel().tolist()}
    if is_grads_batched or any(graph.node(s).operation != "alias" for s in wanted):
        raise UntraceableError("uses `autograd.grad` in a form that has no rule")
    given = (
        grad_outputs if isinstance(grad_outputs, list | tuple) else [grad_outputs] * len(outputs)
    )
    for output, cotangent in zip(outputs, given, strict=True):
        seeds += _pairs_in_a_row(output, output.lift(1 if cotangent is None else cotangent))
    gradients = Pullback(graph, seeds, wanted.__contains__).gradients
    used, results = graph.ancestors(output for output, _ in seeds), []
    for x in inputs:
        scalars = x.scalars.ravel().tolist()
        if used.isdisjoint(scalars) and not materialize_grads:
            raise UntraceableError("differentiates in a tensor that the result does not use")
        found = np.reshape([gradients.get(s, ZERO) for s in scalars], x.shape)
        result = x.like(pack(found, x.marks))
        results.append(result if create_graph else result.detach())
    return results
