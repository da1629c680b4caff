"""The heat equation on 30 × 30 points of the unit square, whose edge is held at zero.

A hot patch spreads. The loss is the final mean square, and its gradient is in the conductivity and
in every initial temperature.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import haltode

POINTS = 30
SPACING = 1 / (POINTS + 1)
T1 = 0.1
TOLERANCE = 1e-6


def by_radau5(u0: Tensor, conductivity: Tensor, compile: bool = False) -> Tensor:
    def field(t: Tensor, u: Tensor) -> Tensor:
        edged = F.pad(u, (1, 1, 1, 1))
        around = edged[:, :-2, 1:-1] + edged[:, 2:, 1:-1] + edged[:, 1:-1, :-2] + edged[:, 1:-1, 2:]
        return conductivity * (around - 4 * u) / SPACING**2

    options = {"method": "radau5", "rtol": TOLERANCE, "atol": TOLERANCE, "compile": compile}
    return haltode.solve(field, u0, t1=T1, engine="fused", **options).y


def by_sines(u0: Tensor, conductivity: Tensor) -> Tensor:
    """The closed form: sin(kπx) is a mode of the second difference, with λ = −(2 sin(kπh/2)/h)²."""
    k = torch.arange(1, POINTS + 1, dtype=u0.dtype)
    modes = math.sqrt(2 * SPACING) * torch.sin(math.pi * SPACING * k.outer(k))  # Its own inverse.
    rates = (2 * torch.sin(math.pi * SPACING * k / 2) / SPACING) ** 2
    decay = torch.exp(-conductivity * T1 * (rates[:, None] + rates))
    return modes @ (decay * (modes @ u0 @ modes)) @ modes


def gradient(solve: Callable[[Tensor, Tensor], Tensor]) -> list[np.ndarray]:
    u0 = torch.zeros(1, POINTS, POINTS, dtype=torch.float64)
    u0[:, 5:15, 10:25] = 1
    conductivity = torch.tensor(1.0, dtype=torch.float64)
    inputs = u0.requires_grad_(), conductivity.requires_grad_()
    loss = solve(*inputs).square().mean()
    return [x.numpy() for x in torch.autograd.grad(loss, inputs)]
