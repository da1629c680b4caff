"""The parameter integrand aᵀ ∂f/∂θ at many points: its weighted sum, and a scalar s at each.

s = aᵀ (∂f/∂θ) v, for a fixed random v, is what the error of the integral is judged by.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.graph import GradientEdge

from haltode._torch import Gradients, result_shape, saved_by, vjp
from haltode.core.quadrature import random_direction

NodeWeights = Float[Tensor, "nodes panels"]  # zero at both ends, as in `QuadratureRule`
# Operations whose result's row is made from the same row of each operand, and from no other.
_ROW_BY_ROW = {
    f"{name}Backward{number}"
    for name in (
        *("Tanh", "Sigmoid", "Silu", "Softplus", "Relu", "LeakyRelu", "Gelu", "Elu", "Mish"),
        *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Exp", "Sin", "Cos", "Abs", "Clone"),
    )
    for number in (0, 1)
}
_VIEWS = {"ViewBackward0", "SqueezeBackward0", "SqueezeBackward1", "UnsqueezeBackward0"}


class IntegrandValues(NamedTuple):
    s: Float[Tensor, " points"]
    # Gives the weighted sum. Pass it None, or new weights if some panels are to be left out.
    total: Callable[[NodeWeights | None], Gradients]


class _Linear(NamedTuple):
    node: Any
    weight: Tensor
    bias: Tensor | None


class Integrand:
    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._leaves = leaves
        self._plain_leaves = all(leaf.grad_fn is None for leaf in leaves)
        self._direction: list[Tensor] | None = None
        self._rank_one: dict[tuple[int, int, int], tuple[Tensor, ...]] = {}
        self._twice_differentiable = True

    def evaluate(
        self, outputs: Sequence[Tensor], a: Sequence[Tensor], weights: NodeWeights
    ) -> IntegrandValues:
        """`outputs` are the parts of f and `a` those of the adjoint, with a row for each weight."""
        if self._plain_leaves and (layers := _linear_layers(outputs)) is not None:
            return self._through_layers(layers, outputs, a, weights)

        def weighted(weights: NodeWeights) -> list[Tensor]:
            return [part * weights.view(-1, 1) for part in a]

        cotangents, changes = self._sum_and_changes(outputs, weighted(weights))
        s: Any = sum((part * change).sum(1) for part, change in zip(a, changes, strict=True))
        return IntegrandValues(
            s, lambda w: cotangents if w is None else vjp(outputs, self._leaves, weighted(w))
        )

    def _sum_and_changes(
        self, outputs: Sequence[Tensor], u: Sequence[Tensor]
    ) -> tuple[Gradients, Sequence[Tensor]]:
        """uᵀ ∂f/∂θ, and (∂f/∂θ) v at every point.

        The first is linear in u, so differentiating its product with v in u gives the second.
        Unlike forward mode, this works for tensors that the field merely closes over.
        """
        if self._twice_differentiable:
            self._direction = self._direction or [
                x.new_tensor(random_direction(x.shape, i)) for i, x in enumerate(self._leaves)
            ]
            try:
                with torch.enable_grad():
                    u = [part.requires_grad_() for part in u]
                    cotangents = vjp(outputs, self._leaves, u, create_graph=True)
                    pairs = zip(cotangents, self._direction, strict=True)
                    along = [
                        (cotangent * v).sum().real
                        for cotangent, v in pairs
                        if cotangent is not None
                    ]
                    if not along:
                        return cotangents, [torch.zeros_like(part) for part in u]
                    changes = torch.autograd.grad(along, u, None, True, allow_unused=True)
                    if all(change is None for change in changes):
                        raise RuntimeError("its gradient is not in the graph")
                    pairs = zip(changes, u, strict=True)
                    return cotangents, [0 * part.detach() if c is None else c for c, part in pairs]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._twice_differentiable = False
                warnings.warn(
                    f"The field cannot be differentiated twice ({error}), so the error of its "
                    "parameter gradient is judged from the field's values. If the gradient varies "
                    "faster than they do, set `dt_max`.",
                    stacklevel=2,
                )
        cotangents = vjp(outputs, self._leaves, [part.detach() for part in u])
        return cotangents, [out.detach() for out in outputs]

    def _through_layers(
        self,
        layers: list[_Linear],
        outputs: Sequence[Tensor],
        a: Sequence[Tensor],
        weights: NodeWeights,
    ) -> IntegrandValues:
        """A point's gradient in a layer is the outer product of the layer's δ and its input.

        So with v of rank one in each layer, s takes two dot products, and no second derivative.
        """
        deltas = vjp(outputs, [GradientEdge(layer.node, 0) for layer in layers], a)
        inputs = [saved_by(layer.node, "mat1").detach() for layer in layers]
        s = weights.new_zeros(weights.numel())
        for i, (delta, x) in enumerate(zip(deltas, inputs, strict=True)):
            assert delta is not None
            if (key := (i, delta.shape[1], x.shape[1])) not in self._rank_one:
                self._rank_one[key] = x.new_tensor(random_direction([sum(key[1:])], i)).split(
                    key[1:]
                )
            left, right = self._rank_one[key]
            s.addcmul_(delta @ left, (x @ right).add_(1))

        def total(fewer: NodeWeights | None) -> Gradients:
            w = weights if fewer is None else fewer
            used = slice(w.shape[1], -w.shape[1])
            w = w[1:-1].view(-1, 1)
            sums: dict[int, Tensor] = {}
            for layer, delta, x in zip(layers, deltas, inputs, strict=True):
                assert delta is not None
                weighted = delta[used] * w
                cotangents = (layer.weight, weighted.T @ x[used]), (layer.bias, weighted.sum(0))
                for leaf, cotangent in cotangents:
                    sums[id(leaf)] = sums[id(leaf)] + cotangent if id(leaf) in sums else cotangent
            return [sums.get(id(leaf)) for leaf in self._leaves]

        return IntegrandValues(s, total)


def _linear_layers(outputs: Sequence[Tensor]) -> list[_Linear] | None:
    """The graph's linear layers, if leaves enter in no other way and each row is one point's."""
    if any(out.requires_grad and out.grad_fn is None for out in outputs):
        return None
    layers: dict[Any, _Linear | None] = {}
    # Each node comes with the number of axes that its result must have. With fewer, broadcasting
    # would turn its rows into columns.
    pending: list[tuple[Any, int | None]] = [(out.grad_fn, 2) for out in outputs]
    while pending:
        node, axes = pending.pop()
        if node is None:
            continue
        name, shape = type(node).__name__, result_shape(node)
        if shape[:1] != [len(outputs[0])] or axes not in (None, len(shape)):
            return None
        if node in layers:
            continue
        layers[node], operands = None, [edge[0] for edge in node.next_functions]
        joins = name == "CatBackward0" and len(shape) == 2 and saved_by(node, "dim") % 2 == 1
        if name == "AddmmBackward0" and (layer := _as_layer(node, *operands)):
            layers[node], operands = layer, operands[1:2]
        elif not (joins or name in _ROW_BY_ROW or name in _VIEWS):
            return None
        pending += [(operand, None if name in _VIEWS else len(shape)) for operand in operands]
    return [layer for layer in layers.values() if layer]


def _as_layer(node: Any, bias: Any, _: Any, transposed: Any) -> _Linear | None:
    """The node as `bias + x @ weight.T`, if that is what it is, and those two are leaves."""
    unscaled = saved_by(node, "alpha") == saved_by(node, "beta") == 1
    if type(transposed).__name__ != "TBackward0" or not unscaled:
        return None
    weight = getattr(transposed.next_functions[0][0], "variable", None)
    offset = getattr(bias, "variable", None)
    if weight is None or not (bias is None or getattr(offset, "shape", 0) == weight.shape[:1]):
        return None
    return _Linear(node, weight, offset)
