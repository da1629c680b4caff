"""Time series as equations take them: a row for each time, with the series' columns and doses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from haltode.core.interpolant import Interpolant

Paths = Float[Tensor, "batch rows columns"]

ELAPSED, T0, SERIES, FIRST_INPUT = range(4)


@dataclass(frozen=True)
class PathLayout:
    """A path's columns are: the time since t0; t0; the series' index in training, or −1; the
    inputs; the constants; and for each dosed state, the sum of its doses so far.

    A short path is padded with repeats of its last row, which therefore add no dose.
    """

    inputs: Sequence[str]  # as expressions name them
    constants: Sequence[str]
    dosed: Sequence[str]
    interpolation: Literal["linear", "hold"]
    has_dates: bool  # If so, `t` counts from t0.

    @property
    def first_dose(self) -> int:
        return FIRST_INPUT + len(self.inputs) + len(self.constants)

    @property
    def held(self) -> Sequence[str]:
        """The inputs that change only at rows."""
        return self.inputs if self.interpolation == "hold" else []

    def series(self, paths: Paths) -> Int64[Tensor, " batch"]:
        return paths[:, 0, SERIES].long()

    def time_at_start(self, paths: Paths) -> Float[Tensor, " batch"]:
        return paths[:, 0, T0] * (not self.has_dates)

    def columns(self, paths: Paths) -> Float[Tensor, "batch rows inputs+constants"]:
        return paths[..., FIRST_INPUT : self.first_dose]

    def signal(self, paths: Paths) -> Interpolant:
        """The inputs, as lines in the time since t0. Of the rows at one time, the last counts."""
        times = paths[..., ELAPSED]
        is_last = F.pad(times.diff() > 0, (0, 1), value=True)
        places = torch.arange(times.shape[1], device=times.device)
        rows = F.pad(places.where(is_last, places[-1]).sort().values, (0, 1), value=len(places) - 1)
        values = self.columns(paths)[..., : len(self.inputs)].take_along_dim(rows[..., None], 1)
        return Interpolant(times.gather(1, rows), values)

    def impulses(self, paths: Paths) -> tuple[Tensor, Tensor, Tensor]:
        """Of rows with a dose or a new held input: times padded with inf, doses, held inputs."""
        doses = F.pad(paths[..., self.first_dose :], (0, 0, 1, 0)).diff(dim=1)
        held = self.columns(paths)[..., : len(self.held)]
        changes = torch.cat([doses, held.diff(dim=1, prepend=held[:, :1])], 2).ne(0).any(2)
        times, rows = paths[..., ELAPSED].where(changes, torch.inf).sort(stable=True)
        rows = rows[:, : max(int(changes.sum(1).max()), 1), None]
        return (
            times[:, : rows.shape[1]],
            doses.take_along_dim(rows, 1),
            held.take_along_dim(rows, 1),
        )

    def doses_to_come(self, paths: Paths) -> Float[Tensor, "batch rows dosed"]:
        """Those of later rows with the same time, which a state saved at that time has too."""
        times, sums = paths[..., ELAPSED].contiguous(), paths[..., self.first_dose :]
        last = torch.searchsorted(times, times, right=True) - 1
        return sums.take_along_dim(last[..., None], 1) - sums
