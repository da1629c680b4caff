"""Noticing that `backsolve` has lost the path."""

import warnings

import torch

from haltode.solvers.legs import Run
from haltode.solvers.results import name_rows
from haltode.solvers.system import Rows, States

# Beyond this fraction of its size, a state that was solved backwards has lost its way.
_MOST_DRIFT = 0.1


class Drift:
    """Compares a state that was solved backwards with the forward pass's, where that is known."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lost: set[int] = set()

    def measure(self, rows: Rows, z: States, known: States) -> None:
        run = self._run
        scale = torch.maximum(known.abs(), run.y[rows].abs()).amax(1, keepdim=True)
        lost = ((z - known).abs() > _MOST_DRIFT * scale + 100 * run.leg.settings.atol).any(1)
        self._lost.update(run.leg.system.rows[rows[lost]].tolist())

    def warn(self) -> None:
        if self._lost:
            warnings.warn(
                f"{name_rows(sorted(self._lost))} did not retrace their path when solved "
                "backwards, so their gradient is not to be trusted. backsolve is unstable where "
                "trajectories converge, and rough with long steps. Use the gauss adjoint, with "
                "checkpoints to save memory.",
                stacklevel=2,
            )
