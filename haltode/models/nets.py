"""The plain networks that go into a model: stems, fields and halting units."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "sigmoid": nn.Sigmoid,
}


def _activated(layers: Sequence[nn.Module], activation: str) -> list[nn.Module]:
    return [part for layer in layers for part in (layer, ACTIVATIONS[activation]())]


def mlp(sizes: Sequence[int], activation: str) -> nn.Sequential:
    """Linear layers through `sizes`, with the activation between them and none at the end."""
    layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
    return nn.Sequential(*_activated(layers, activation)[:-1])


def conv_field(channels: Sequence[int], activation: str, axes: int = 2) -> nn.Sequential:
    """Convolutions that keep the size of an image, or of a sequence: 1×1, then 3×3, and 1×1 last.

    Of two or fewer the first is 3×3, or no pixel would see another.
    """
    inner = len(channels) - 3
    sizes = [1, *[3] * inner, 1] if inner > 0 else [3, 1]
    pairs = zip(pairwise(channels), sizes, strict=False)
    conv = nn.Conv1d if axes == 1 else nn.Conv2d
    layers = [conv(*pair, size, padding=size // 2) for pair, size in pairs]
    return nn.Sequential(*_activated(layers, activation)[:-1])


def conv_score(channels: Sequence[int], activation: str) -> nn.Sequential:
    """One number for each image: 3×3 convolutions, the mean over pixels, and a linear layer."""
    layers = _activated([nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(channels)], activation)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 1))


class _ConvStem(nn.Sequential):
    """Convolves with the channels last in memory, which on the CPU shortens the backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        # With one channel the two layouts coincide, and only a copy is marked as the second.
        x = input.clone(memory_format=torch.channels_last) if input.is_cpu else input
        layers = list(self)
        for layer in layers[:-4]:
            x = layer(x)
        # Restore the usual layout before the last ReLU. Its gradient comes from Flatten in that
        # layout, and its backward pass is slow if the two differ.
        x = x.contiguous()
        for layer in layers[-4:]:
            x = layer(x)
        return x


def feature_maps(
    shape: Sequence[int], channels: Sequence[int]
) -> tuple[nn.Sequential, tuple[int, int, int]]:
    """Convolutions that each halve images of `shape`, and the shape that they end with."""
    depth, height, width = shape
    layers: list[nn.Module] = []
    for following in channels:
        layers += [nn.Conv2d(depth, following, 3, stride=2, padding=1), nn.ReLU()]
        depth, height, width = following, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers), (depth, height, width)


def conv_stem(shape: Sequence[int], channels: Sequence[int], dim: int) -> nn.Sequential:
    """From images of `shape`, (channels, height, width), to `dim` features."""
    layers, (depth, height, width) = feature_maps(shape, channels)
    return _ConvStem(*layers, nn.Flatten(), nn.Linear(depth * height * width, dim), nn.SiLU())


class Diffusion(nn.Module):
    """The scale of the noise in each entry of x: `scale`, times the sigmoid of `net` if given."""

    def __init__(self, scale: float, net: nn.Module | None) -> None:
        super().__init__()
        self.scale, self.net = scale, net

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.net is None:
            return torch.full_like(inputs[-1], self.scale)
        return self.scale * self.net(*inputs).sigmoid()


class Oscillator(nn.Module):
    """y'' = −ω² y, for a state of positions and then their velocities."""

    def __init__(self, omega: float = 1.0) -> None:
        super().__init__()
        self.omega = nn.Parameter(torch.tensor(float(omega)))

    def forward(self, state: Tensor) -> Tensor:
        position, velocity = state.chunk(2, dim=1)
        return torch.cat([velocity, -self.omega.square() * position], dim=1)
