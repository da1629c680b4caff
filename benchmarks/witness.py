"""A plugin for the service's benchmarks: losses that tell when, and beside whom, a job ran."""

import fcntl
import time
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

import haltode


@haltode.register("loss", "timed")
def timed(outputs: Tensor, targets: Tensor, since: float) -> tuple[Tensor, dict[str, float]]:
    return F.cross_entropy(outputs, targets), {"made": time.time() - since}


@haltode.register("loss", "alone")
class Alone(nn.Module):
    """Holds a lock for as long as its process lives, and notes whether another had it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.file = Path(path).open("a", buffering=1)  # noqa: SIM115
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("overlap", file=self.file)
        else:
            print("alone", file=self.file)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)
