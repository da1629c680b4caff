"""ODEs on which a specialised solver is the one to beat.

Each has a field as a PyTorch user writes it, and most have their equations on scalars too, for the
symbolic peers. The loss is the batch's mean of sum(w · y(t1)^power).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Gradient = list[np.ndarray]
Run = Callable[[], Gradient]
Contenders = dict[str, Callable[[float], Run]]  # By the name of their settings, given a tolerance.


class Problem:
    y0: np.ndarray  # (batch, state)
    p: np.ndarray  # (batch, parameters)
    w: np.ndarray  # (state,)
    t1: float
    power = 1
    atol_share = 1.0  # of `rtol`
    wants_y0 = False
    dtype = "float64"
    methods: tuple[str, ...] = ("dop853", "tsit5")  # Those of haltode's that are tried.

    def equations(self, y: Sequence[Any], p: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def field(self, t: Tensor, y: Tensor, p: Tensor) -> Tensor:
        return torch.stack(self.equations(y.unbind(1), p.unbind(1)), 1)

    def cotangent(self, y: np.ndarray) -> np.ndarray:
        """The gradient of the loss in the final states."""
        return self.w * self.power * y ** (self.power - 1) / len(y)

    def gradient(self, in_y0: np.ndarray | None, in_p: np.ndarray) -> Gradient:
        """What is compared: the gradients in y0, if wanted, and in the logarithms of p."""
        parts = [in_y0] if self.wants_y0 else []
        if self.p.size:
            parts.append(in_p * self.p)
        return parts


class Lorenz(Problem):
    t1 = 1.0
    power = 2
    wants_y0 = True
    w = np.full(3, 1 / 3)

    def __init__(self, random: np.random.Generator, dtype: str) -> None:
        self.dtype = dtype
        self.y0 = random.uniform(0.5, 1.5, (4096, 3))
        self.p = random.uniform([10, 8 / 3, 0], [10, 8 / 3, 21], (4096, 3))

    def equations(self, u: Sequence[Any], p: Sequence[Any]) -> list[Any]:
        x, y, z = u
        return [p[0] * (y - x), x * (p[2] - z) - y, x * y - p[1] * z]


class Kepler(Problem):
    """Orbits of eccentricity 0.1 to 0.7, for nearly ten periods."""

    t1 = 60.0
    wants_y0 = True
    w = np.array([1.0, 0.7, 0.4, 0.2])

    def __init__(self, random: np.random.Generator) -> None:
        e = random.uniform(0.1, 0.7, 256)
        self.y0 = np.stack([1 - e, 0 * e, 0 * e, np.sqrt((1 + e) / (1 - e))], 1)
        self.p = np.zeros((256, 0))

    def equations(self, y: Sequence[Any], p: Sequence[Any]) -> list[Any]:
        pull = (y[0] * y[0] + y[1] * y[1]) ** -1.5
        return [y[2], y[3], -y[0] * pull, -y[1] * pull]

    def field(self, t: Tensor, y: Tensor, p: Tensor | None = None) -> Tensor:
        r2 = y[:, :2].square().sum(1, keepdim=True)
        return torch.cat([y[:, 2:], -y[:, :2] / (r2 * r2.sqrt())], 1)


class Hires(Problem):
    """Schäfer's plant physiology, with each sample's rates within about 10% of the published."""

    t1 = 321.8122
    atol_share = 1e-3
    methods = ("radau5",)
    w = 1 / np.array([7e-4, 1.4e-4, 6e-5, 1.2e-3, 2.4e-3, 6e-3, 3e-3, 6e-3]) / 8

    def __init__(self, random: np.random.Generator, batch: int) -> None:
        rates = np.array([1.71, 0.43, 8.32, 0.69, 0.035, 8.32, 280, 0.69, 0.69, 0.0007])
        self.p = rates * np.exp(random.uniform(-0.1, 0.1, (batch, 10)))
        self.y0 = np.tile([1.0, 0, 0, 0, 0, 0, 0, 0.0057], (batch, 1))

    def equations(self, y: Sequence[Any], p: Sequence[Any]) -> list[Any]:
        k1, k2, k3, k4, k5, k6, kp, km, ks, source = p
        bind = kp * y[5] * y[7]
        net = bind - (k2 + km + ks) * y[6]
        return [
            k2 * y[1] - k1 * y[0] + k6 * y[2] + source,
            k1 * y[0] - (k2 + k3) * y[1],
            k2 * y[3] - (k1 + k6) * y[2] + k5 * y[4],
            k3 * y[1] + k1 * y[2] - (k2 + k4) * y[3],
            k2 * (y[5] + y[6]) - (k1 + k5) * y[4],
            k4 * y[3] + k1 * y[4] - k2 * y[5] + km * y[6] - bind,
            net,
            -net,
        ]


class Brusselator(Problem):
    """Reaction and diffusion on n points, with u before v. p is A, B and the diffusion."""

    t1 = 10.0
    power = 2
    methods = ("radau5", "tsit5")

    def __init__(self, random: np.random.Generator, n: int, diffusion: float) -> None:
        self.n = n
        self.w = np.full(2 * n, 0.5 / n)
        x = np.arange(1, n + 1) / (n + 1)
        self.y0 = np.tile(np.concatenate([1 + np.sin(2 * np.pi * x), 3 + 0 * x]), (8, 1))
        self.p = np.array([1, 3, diffusion]) * np.exp(random.uniform(-0.1, 0.1, (8, 3)))

    def field(self, t: Tensor, y: Tensor, p: Tensor) -> Tensor:
        u, v = y.chunk(2, 1)
        c = p[:, 2:] * (self.n + 1) ** 2
        spread_u = F.pad(u, (1, 1), value=1.0).diff(2)
        spread_v = F.pad(v, (1, 1), value=3.0).diff(2)
        reaction = u * u * v - p[:, 1:2] * u
        return torch.cat([p[:, :1] + reaction - u + c * spread_u, c * spread_v - reaction], 1)
