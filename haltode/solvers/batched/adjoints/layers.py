"""Fields whose parameters are all in standard layers, as the autograd graph shows them.

A point's gradient in such a layer is a product of the layer's input and its δ, the cotangent of its
output. So one backward pass gives both the points' sum and each point's part along a direction.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from haltode._torch import result_shape, saved_by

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

# Given some sizes, a fixed random vector of each size.
Directions = Callable[..., Sequence[Tensor]]


class Layer:
    """A node of the graph, whose `weight` is a leaf, as is its `bias` if it has a gradient."""

    def __init__(self, node: Any, weight: Tensor, bias: Tensor | None) -> None:
        self.node, self.weight, self.bias = node, weight, bias

    @cached_property
    def x(self) -> Tensor:
        """What the weight multiplies."""
        raise NotImplementedError

    def along(self, delta: Tensor, directions: Directions) -> Float[Tensor, " points"]:
        """Each point's gradient along a direction, which has rank one to make that cheap."""
        raise NotImplementedError

    def mean_square(self, delta: Tensor) -> Float[Tensor, " points"]:
        """About what the square of `along` is, on average over the directions."""
        of_x, of_delta = (torch.linalg.vector_norm(x.flatten(1), dim=1) for x in (self.x, delta))
        seen = self.weight[0].numel() / self.x[0].numel()  # the part of x that one output reads
        squares: Tensor = of_delta.square() * (seen * of_x.square() + 1)
        return squares

    def gradients(self, weighted: Tensor, points: slice) -> Sequence[Tensor]:
        """Of the weight and the bias, summed over some `points`, whose δ is `weighted`."""
        raise NotImplementedError


class _Linear(Layer):
    @cached_property
    def x(self) -> Tensor:
        x: Tensor = saved_by(self.node, "mat1")
        return x.detach()

    def along(self, delta: Tensor, directions: Directions) -> Tensor:
        left, right = directions(delta.shape[1], self.x.shape[1])
        return (delta @ left).mul_((self.x @ right).add_(1))

    def gradients(self, weighted: Tensor, points: slice) -> Sequence[Tensor]:
        return weighted.T @ self.x[points], weighted.sum(0)


class _Convolution(Layer):
    @cached_property
    def x(self) -> Tensor:
        x: Tensor = saved_by(self.node, "input")
        return x.detach()

    @cached_property
    def geometry(self) -> list[Any]:
        names = "stride", "padding", "dilation", "transposed", "output_padding"
        return [saved_by(self.node, name) for name in names]

    def along(self, delta: Tensor, directions: Directions) -> Tensor:
        x, window = self.x, self.weight.shape[2:]
        left, right, kernel = directions(delta.shape[1], x.shape[1], window.numel())
        mixed = (right @ x.flatten(2)).view(1, len(x), *x.shape[2:])
        # With the points as channels, each in a group of its own, this is a fast convolution.
        kernels = kernel.view(window).expand(len(x), 1, *window)
        change = torch.ops.aten.convolution(mixed, kernels, None, *self.geometry, len(x))
        return torch.linalg.vecdot(left @ delta.flatten(2), change.view(len(x), -1).add_(1))

    def gradients(self, weighted: Tensor, points: slice) -> Sequence[Tensor]:
        groups, wanted = saved_by(self.node, "groups"), (False, True, self.bias is not None)
        _, *gradients = torch.ops.aten.convolution_backward(
            weighted,
            self.x[points],
            self.weight,
            weighted.shape[1:2],
            *self.geometry,
            groups,
            wanted,
        )
        return gradients


class _GroupNorm(Layer):
    @cached_property
    def x(self) -> Float[Tensor, "points channels places"]:
        x, mean, scale = (saved_by(self.node, name) for name in ("input", "result1", "result2"))
        groups = x.detach().reshape(*mean.shape, -1)
        normalised: Tensor = (groups - mean[..., None]).mul_(scale[..., None])
        return normalised.view(*x.shape[:2], -1)

    def along(self, delta: Tensor, directions: Directions) -> Tensor:
        delta = delta.reshape_as(self.x)
        for_weight, for_bias = directions(delta.shape[1], delta.shape[1])
        return torch.linalg.vecdot(delta, self.x) @ for_weight + delta.sum(2) @ for_bias

    def gradients(self, weighted: Tensor, points: slice) -> Sequence[Tensor]:
        normalised = self.x[points]
        weighted = weighted.reshape_as(normalised)
        return (weighted * normalised).sum(0).sum(1), weighted.sum(0).sum(1)


def find_layers(outputs: Sequence[Tensor]) -> list[Layer] | None:
    """The graph's layers, if leaves enter in no other way and each row is one point's."""
    if any(out.requires_grad and out.grad_fn is None for out in outputs):
        return None
    layers: dict[Any, Layer | None] = {}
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
        joins = name == "CatBackward0" and _joins_within_rows(node, len(shape))
        if name == "AddmmBackward0" and (layer := _as_linear(node, *operands)):
            layers[node], operands = layer, operands[1:2]
        elif name in _OF_CHANNELS and (layer := _as_layer_of_channels(node, name, *operands)):
            layers[node], operands = layer, operands[:1]
        elif not (joins or name in _ROW_BY_ROW or name in _VIEWS):
            return None
        pending += [(operand, None if name in _VIEWS else len(shape)) for operand in operands]
    return [layer for layer in layers.values() if layer]


def _joins_within_rows(node: Any, axes: int) -> bool:
    # A negative axis is saved as an unsigned number.
    axis: int = saved_by(node, "dim")
    return axis not in (0, -axes, 2**64 - axes)


def _as_linear(node: Any, bias: Any, _: Any, transposed: Any) -> Layer | None:
    """The node as `bias + x @ weight.T`, if that is what it is, and those two are leaves."""
    unscaled = saved_by(node, "alpha") == saved_by(node, "beta") == 1
    if type(transposed).__name__ != "TBackward0" or not unscaled:
        return None
    weight = getattr(transposed.next_functions[0][0], "variable", None)
    offset = getattr(bias, "variable", None)
    if weight is None or not (bias is None or getattr(offset, "shape", 0) == weight.shape[:1]):
        return None
    return _Linear(node, weight, offset)


_OF_CHANNELS = {"ConvolutionBackward0": _Convolution, "NativeGroupNormBackward0": _GroupNorm}


def _as_layer_of_channels(node: Any, name: str, _: Any, weight: Any, bias: Any) -> Layer | None:
    """The node as a layer, if its weight is a leaf, and so is its bias if it has a gradient."""
    if not hasattr(weight, "variable") or not (bias is None or hasattr(bias, "variable")):
        return None
    return _OF_CHANNELS[name](node, weight.variable, None if bias is None else bias.variable)
