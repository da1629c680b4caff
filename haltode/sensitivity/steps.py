"""What the backward pass hands to the parameter integral."""

from dataclasses import dataclass

import torch
from torch import Tensor

from haltode.solvers.dense import Steps
from haltode.solvers.system import Rows


@dataclass(frozen=True)
class AdjointSteps:
    """Accepted backward steps: the dense output of a, and the forward step that each lies in.

    Without a tape it is the dense output of [z, a].
    """

    steps: Steps
    rows: Rows
    source: Rows
    kicked: Tensor | None  # whether a jumps at its end, if it ever does

    @staticmethod
    def join(parts: list["AdjointSteps"]) -> "AdjointSteps":
        if len(parts) == 1:
            return parts[0]
        kicked = [part.kicked for part in parts if part.kicked is not None]
        return AdjointSteps(
            Steps.join([part.steps for part in parts]),
            torch.cat([part.rows for part in parts]),
            torch.cat([part.source for part in parts]),
            torch.cat(kicked) if kicked else None,
        )

    def take(self, index: Rows) -> "AdjointSteps":
        kicked = None if self.kicked is None else self.kicked[index]
        return AdjointSteps(self.steps.take(index), self.rows[index], self.source[index], kicked)
