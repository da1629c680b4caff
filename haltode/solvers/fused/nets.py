"""A stack of linear layers and activations, as the kernels take it, and the rules for one."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: str = "identity"


class Net(NamedTuple):
    """Layers applied to `inputs`, which names the parts of the first layer's input in order."""

    inputs: tuple[str, ...]
    layers: tuple[Layer, ...] = ()

    def evaluate(self, t: Tensor, x: Tensor) -> Tensor:
        """In PyTorch. `t` has the shape of `x` without its last axis."""
        x = torch.cat([x if name == "x" else t[..., None] for name in self.inputs], -1)
        for weight, bias, activation in self.layers:
            x = F.linear(x, weight, bias)
            x = x if activation == "identity" else getattr(F, activation)(x)
        return x


# A layer on its way to being one. Plain tuples are several times cheaper to make.
Draft = tuple[Tensor, Tensor | None, str]

# The activations that have settings, with the only ones that the kernels implement.
SETTINGS: dict[str, dict[str, Any]] = {
    "softplus": {"beta": 1, "threshold": 20},
    "gelu": {"approximate": "none"},
    "elu": {"alpha": 1},
}
_PLAIN, _STRIDED, _FLOAT32 = (nn.Parameter, Tensor), torch.strided, torch.float32


class Unknown(BaseException):
    """Not an `Exception`, so that the module's own `except` cannot swallow it."""


def is_plain(x: Tensor, device: torch.device) -> bool:
    """Whether a kernel on `device` can read it."""
    return type(x) in _PLAIN and x.dtype is _FLOAT32 and x.layout is _STRIDED and x.device == device


def outputs_of(weight: Tensor, bias: Tensor | None, inputs: int, device: torch.device) -> int:
    """The width of a linear layer's output, if a kernel can apply it to so many `inputs`."""
    if not is_plain(weight, device) or not (bias is None or is_plain(bias, device)):
        raise Unknown(f"has a weight that is not a plain float32 tensor on {device}")
    shape = weight.shape
    fits = len(shape) == 2 and shape[0] > 0 and shape[1] == inputs
    if not fits or not (bias is None or bias.shape == (shape[0],)):
        raise Unknown(f"has a layer of shape {tuple(shape)} that does not fit its input")
    return shape[0]


def activated(layers: tuple[Draft, ...], name: str) -> tuple[Draft, ...]:
    if not layers or (last := layers[-1])[2] != "identity":
        raise Unknown(f"applies {name} to something other than a linear layer's output")
    return (*layers[:-1], (last[0], last[1], name))
