"""The nets that expressions call."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from haltode.models.equations.formulas import NetFunction
from haltode.models.nets import mlp

Offsets = Float[Tensor, "batch offsets"]  # added to the weights of the nets' last layers


class LearnedTerm(nn.Module):
    """A `net(…)`: an MLP of standardised arguments, whose output is zero at first."""

    last: nn.Linear
    mean: Tensor
    std: Tensor
    scale: Tensor

    def __init__(self, arguments: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        *layers, last = mlp([arguments, *hidden, 1], activation).double()
        assert isinstance(last, nn.Linear)
        self.layers, self.last = nn.Sequential(*layers), last
        for weights in self.last.parameters():
            nn.init.zeros_(weights)
        self.register_buffer("mean", torch.zeros(arguments, dtype=torch.float64))
        self.register_buffer("std", torch.ones(arguments, dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def forward(self, arguments: Tensor, offsets: Offsets | None = None) -> Tensor:
        features = self.layers((arguments - self.mean) / self.std)
        output = self.last(features)[:, 0]
        if offsets is not None:
            output = output + (features * offsets[:, :-1]).sum(1) + offsets[:, -1]
        return self.scale * output


def net_function(terms: Mapping[str, LearnedTerm], offsets: Offsets | None = None) -> NetFunction:
    own: dict[str, Tensor] = {}
    if offsets is not None:
        parts = offsets.split([term.last.in_features + 1 for term in terms.values()], 1)
        own = dict(zip(terms, parts, strict=True))
    return lambda name, arguments: terms[name](arguments, own.get(name))
