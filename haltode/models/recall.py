"""The nets of a block that keeps its input in sight, after Bansal et al. (2022).

The state's first channels hold the input and do not move. The others are the block's memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Recall(nn.Module):
    """The memory m relaxes to what `net` makes of the state: dm/dt = layer_norm(net(x)) − m.

    The norm bounds the memory, so a sample may run for much longer than any did in training.

    Args:
        net: A function of x, or of (t, x). Its last `memory` channels are used.
    """

    def __init__(self, net: nn.Module, memory: int) -> None:
        super().__init__()
        self.net, self.memory = net, memory

    def forward(self, *arguments: Tensor) -> Tensor:
        *time, x = arguments
        goal = self.net(*time, x.clone())[:, -self.memory :]  # A net may change its input in place.
        goal = F.layer_norm(goal.movedim(1, -1), (self.memory,)).movedim(-1, 1)
        held = torch.zeros_like(x[:, : -self.memory])
        return torch.cat([held, goal - x[:, -self.memory :]], 1)


class LeastSettled(nn.Module):
    """A smooth minimum of the places' scores, so that one busy place keeps a sample running."""

    def forward(self, scores: Tensor) -> Tensor:
        return -(-scores.flatten(1)).logsumexp(1, keepdim=True)
