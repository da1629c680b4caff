"""A loss of your own, which charges only for the time that a sample takes beyond a deadline.

haltode train examples/custom_loss.yaml --plugin examples/custom_loss.py
"""

import torch.nn.functional as F
from torch import Tensor

import haltode


@haltode.register("loss", "punctual")
def punctual(
    outputs: Tensor, targets: Tensor, halt_time: Tensor, deadline: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """`deadline` comes from `loss.options`. The statistic is streamed with every step."""
    overtime = (halt_time - deadline).relu()
    loss = F.cross_entropy(outputs, targets) + overtime.mean()
    return loss, {"late": (overtime > 0).float().mean()}
