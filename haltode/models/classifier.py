"""A classifier around a halting block, and the plain networks that go into one."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from haltode.models.halting import HaltingODE, HaltingOutput

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "sigmoid": nn.Sigmoid,
}


def mlp(sizes: Sequence[int], activation: str) -> nn.Sequential:
    """Linear layers through `sizes`, with the activation between them and none at the end."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


class _ConvStem(nn.Sequential):
    """Convolves with the channels last in memory, which on the CPU shortens the backward pass."""

    def forward(self, input: Tensor) -> Tensor:
        # With one channel the two layouts coincide, and only a copy is marked as the second.
        x = input.clone(memory_format=torch.channels_last) if input.is_cpu else input
        layers = list(self)
        for layer in layers[:-4]:
            x = layer(x)
        # Back before the last ReLU, which is slow if its gradient, from Flatten, is laid out apart.
        x = x.contiguous()
        for layer in layers[-4:]:
            x = layer(x)
        return x


def conv_stem(shape: Sequence[int], channels: Sequence[int], dim: int) -> nn.Sequential:
    """From images of `shape`, (channels, height, width), to `dim` features."""
    depth, height, width = shape
    layers: list[nn.Module] = []
    for following in channels:
        layers += [nn.Conv2d(depth, following, 3, stride=2, padding=1), nn.ReLU()]
        depth, height, width = following, (height + 1) // 2, (width + 1) // 2
    return _ConvStem(*layers, nn.Flatten(), nn.Linear(depth * height * width, dim), nn.SiLU())


class WithTime(nn.Module):
    """Gives a network the time as its last input."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return self.net(torch.cat([x, t[:, None]], dim=1))


class Diffusion(nn.Module):
    """The scale of the noise in each entry of x: `scale`, times the sigmoid of `net` if given."""

    def __init__(self, scale: float, net: nn.Module | None) -> None:
        super().__init__()
        self.scale, self.net = scale, net

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.net is None:
            return torch.full_like(inputs[-1], self.scale)
        return self.scale * self.net(*inputs).sigmoid()


class Classifier(nn.Module):
    """Standardises raw inputs, then applies the stem, the halting block and a linear head."""

    mean: Tensor
    std: Tensor

    def __init__(self, stem: nn.Module, block: HaltingODE, head: nn.Module) -> None:
        super().__init__()
        self.stem, self.block, self.head = stem, block, head
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("std", torch.tensor(1.0))

    def encode(self, inputs: Tensor) -> Tensor:
        """The state from which the block starts."""
        return self.stem((inputs - self.mean) / self.std)

    def forward(self, inputs: Tensor, seed: int | None = None) -> tuple[Tensor, HaltingOutput]:
        out = self.block(self.encode(inputs), seed)
        return self.head(out.readout), out
