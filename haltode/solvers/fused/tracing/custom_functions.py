"""Autograd Functions. Their `forward` is traced for the value, and their `backward` for the slopes.

`backward` runs on cotangents that are variables of the graph. If it is linear in them, as a
derivative is, their coefficients are the slopes. One that clips its cotangent, say, is refused.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.solvers.fused.program.graph import ZERO, Graph, UntraceableError
from haltode.solvers.fused.program.operations import OPERATIONS, Scalar

_NOT_LINEAR = "has an autograd Function whose `backward` is not linear in the gradient"
# The operands that each linear operation adds up, and those that it multiplies.
_SUMMANDS = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "neg": (0,), "alias": (0,)}
_SUMMANDS |= {"to_float32": (0,), "div": (0,), "through_tanh": (0,)}
_PRODUCTS = {"mul", "add_product", "sub_product"}


class Context(torch.autograd.function.FunctionCtx):
    to_save: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()

    def __init__(self, needs_input_grad: Iterable[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save

    saved_variables = saved_tensors


def run_both_passes(
    function: Any, args: Sequence[Any], context: Context, cotangent_of: Callable[[Tensor], Tensor]
) -> tuple[Any, list[Tensor], list[Tensor], list[tuple[Tensor, Tensor]]]:
    """What `forward` returns; its differentiable outputs; their cotangents; and each input that has
    a gradient, with that gradient."""
    if _torch.has_setup_context(function):
        out = function.forward(*args)
        function.setup_context(context, tuple(args), out)
    else:
        out = function.forward(context, *args)
    if context.dirty_tensors:
        raise UntraceableError("has an autograd Function that changes its input")
    outputs, cotangents = [], []
    given: list[Tensor | None] = []
    for x in out if isinstance(out, tuple) else (out,):
        if not isinstance(x, Tensor):
            given.append(None)
        elif not x.is_floating_point() or any(x is y for y in context.non_differentiable):
            given.append(torch.zeros_like(x))
        else:
            outputs.append(x)
            cotangents.append(cotangent_of(x))
            given.append(cotangents[-1])
    gradients = _torch.backward_of(function)(context, *given) if outputs else ()
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    triples = zip(args, gradients, context.needs_input_grad, strict=False)
    return (
        out,
        outputs,
        cotangents,
        [(x, g) for x, g, needed in triples if needed and g is not None],
    )


def with_slopes(
    graph: Graph, cotangents: Sequence[int], gradients: Sequence[tuple[int, int]]
) -> dict[int, int]:
    """For each cotangent, which is an alias of its output, that output with the given derivative.

    Args:
        gradients: Each input's gradient, and that input.
    """
    forms = _linear_forms(graph, cotangents, [gradient for gradient, _ in gradients])
    outputs = {g: graph.apply("detach", graph.nodes[g].operands[0]) for g in cotangents}
    for gradient, x in gradients:
        if gradient not in forms and not _is_zero(graph, gradient):
            raise UntraceableError(_NOT_LINEAR)
        for g, slope in forms.get(gradient, {}).items():
            outputs[g] = graph.apply("with_slope", outputs[g], x, slope)
    return outputs


def _is_zero(graph: Graph, scalar: int) -> bool:
    """Of a scalar that no cotangent enters. `zeros_like(x)` is zero, and so is `0 * x`."""
    operation, operands, _ = graph.node(scalar)
    return scalar == ZERO or (operation in ("mul", "neg") and ZERO in operands)


def _linear_forms(
    graph: Graph, variables: Sequence[int], results: Sequence[int]
) -> dict[int, dict[int, int]]:
    """For each scalar that depends on the variables, its coefficient of each."""
    forms = {g: {g: graph.one} for g in variables}

    def add_form(scalar: int, factors: Iterable[tuple[int, int]], summands: Iterable[int]) -> None:
        """Of Σ factor · operand, in which each of the `summands` must be linear too."""
        if not all(x in forms or _is_zero(graph, x) for x in summands):
            raise UntraceableError(_NOT_LINEAR)
        terms = defaultdict(list)
        for factor, operand in factors:
            graph.spend(len(forms.get(operand, ())))
            for g, coefficient in forms.get(operand, {}).items():
                terms[g].append(graph.apply("mul", factor, coefficient))
        forms[scalar] = {g: graph.total(own) for g, own in terms.items()}

    def linear_factor(a: int, b: int) -> int:
        if a in forms and b in forms:
            raise UntraceableError(_NOT_LINEAR)
        return b if b in forms or b == ZERO else a

    for scalar in sorted(graph.ancestors(results) - forms.keys()):
        operation, operands, detail = graph.node(scalar)
        if not any(x in forms for x in operands):
            continue
        if operation == "linear":
            forms[scalar] = {}
        elif operation == "output":
            _, inputs, matrix = graph.nodes[operands[0]]
            weights, biases = graph.matrices[matrix]
            pairs = zip(weights[detail].tolist(), inputs, strict=True)
            add_form(scalar, pairs, [*inputs, int(biases[detail])])
        elif operation == "dot":
            half = len(operands) // 2
            pairs = zip(operands[half:] + operands[:half], operands, strict=True)
            add_form(scalar, pairs, map(linear_factor, operands[:half], operands[half:]))
        else:
            if operation in _PRODUCTS:
                summands = [linear_factor(*operands[:2]), *operands[2:]]
            else:
                summands = [operands[i] for i in _SUMMANDS.get(operation, ())]
            if sum(x in forms for x in summands) != sum(x in forms for x in operands):
                raise UntraceableError(_NOT_LINEAR)
            arguments = [Scalar(graph, s) for s in (graph.one, scalar, *operands)]
            each = zip(OPERATIONS[operation], operands, strict=True)
            slopes = [(slope(*arguments).scalar, x) for slope, x in each if slope and x in forms]
            add_form(scalar, slopes, summands)
    return forms
