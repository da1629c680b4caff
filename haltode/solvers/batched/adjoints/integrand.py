"""The parameter integrand aᵀ ∂f/∂θ at many points: its weighted sum, and a scalar s at each.

s = aᵀ (∂f/∂θ) v, for a fixed random v, is what the error of the integral is judged by.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.graph import GradientEdge

from haltode._torch import Gradients, vjp
from haltode.core.quadrature import random_direction
from haltode.solvers.batched.adjoints.layers import Layer, find_layers

NodeWeights = Float[Tensor, "nodes panels"]  # zero at both ends, as in `QuadratureRule`


class IntegrandValues(NamedTuple):
    s: Float[Tensor, " points"]
    # Gives the weighted sum. Pass it None, or new weights if some panels are to be left out.
    total: Callable[[NodeWeights | None], Gradients]
    # Gives the size that s has along most directions. Along this one it may be small by chance.
    usual_size: Callable[[], Float[Tensor, " points"]]

    def at(self, places: Tensor) -> "IntegrandValues":
        """With the points in other places, where one may come twice."""
        return IntegrandValues(self.s[places], self.total, lambda: self.usual_size()[places])


class Integrand:
    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._leaves = leaves
        self._plain_leaves = all(leaf.grad_fn is None for leaf in leaves)
        self._direction: list[Tensor] | None = None
        self._rank_one: dict[tuple[object, ...], Sequence[Tensor]] = {}
        self._twice_differentiable = True

    def evaluate(
        self, outputs: Sequence[Tensor], a: Sequence[Tensor], weights: NodeWeights
    ) -> IntegrandValues:
        """`outputs` are the parts of f and `a` those of the adjoint, with a row for each weight.

        Some of the rows of the last node, whose weight is zero, may be left out.
        """
        if self._plain_leaves and (layers := find_layers(outputs)) is not None:
            return self._through_layers(layers, outputs, a, weights)

        def weighted(weights: NodeWeights) -> list[Tensor]:
            return [part * weights.view(-1, 1)[: len(part)] for part in a]

        cotangents, changes = self._sum_and_changes(outputs, weighted(weights))
        terms = [part * change for part, change in zip(a, changes, strict=True)]
        s: Any = sum(part.sum(1) for part in terms)
        return IntegrandValues(
            s,
            lambda w: cotangents if w is None else vjp(outputs, self._leaves, weighted(w)),
            lambda: torch.linalg.vector_norm(torch.cat(terms, 1), dim=1),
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
        layers: list[Layer],
        outputs: Sequence[Tensor],
        a: Sequence[Tensor],
        weights: NodeWeights,
    ) -> IntegrandValues:
        """This takes no second derivative."""
        deltas = vjp(outputs, [GradientEdge(layer.node, 0) for layer in layers], a)
        s = weights.new_zeros(len(outputs[0]))
        for i, (layer, delta) in enumerate(zip(layers, deltas, strict=True)):
            assert delta is not None
            s += layer.along(delta, partial(self._directions, i, delta))

        def total(fewer: NodeWeights | None) -> Gradients:
            w = weights if fewer is None else fewer
            used = slice(w.shape[1], w[:-1].numel())
            sums: dict[int, Tensor] = {}
            for layer, delta in zip(layers, deltas, strict=True):
                assert delta is not None
                weighted = delta[used] * w[1:-1].view(-1, *[1] * (delta.ndim - 1))
                cotangents = layer.gradients(weighted, used)
                for leaf, part in zip((layer.weight, layer.bias), cotangents, strict=True):
                    if leaf is not None:
                        sums[id(leaf)] = sums[id(leaf)] + part if id(leaf) in sums else part
            return [sums.get(id(leaf)) for leaf in self._leaves]

        def usual_size() -> Tensor:
            squares = torch.zeros_like(s)
            for layer, delta in zip(layers, deltas, strict=True):
                assert delta is not None
                squares += layer.mean_square(delta)
            return squares.sqrt()

        return IntegrandValues(s, total, usual_size)

    def _directions(self, layer: int, like: Tensor, *sizes: int) -> Sequence[Tensor]:
        if (key := (layer, like.dtype, sizes)) not in self._rank_one:
            self._rank_one[key] = like.new_tensor(random_direction([sum(sizes)], layer)).split(
                sizes
            )
        return self._rank_one[key]
