"""A model of fixed-size samples: a stem, a block that integrates, and a head."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from haltode.core.solution import Stats, Status
from haltode.frontend.solve import solve
from haltode.models.discrete import PonderNet, TiedResidual
from haltode.models.fields import as_field
from haltode.models.halting import HaltingODE, HaltingOutput
from haltode.models.penalties import kinetic_energy, work, work_times

SolverOptions = Mapping[str, Any]  # the arguments that `solve` and `HaltingODE` have in common


class Mixture(NamedTuple):
    """The outputs that a model might give, over which its task loss is an expectation."""

    outputs: Float[Tensor, "solved choices ..."]
    probabilities: Float[Tensor, "solved choices"]


class Result(NamedTuple):
    """A model's output for a batch. All but `status` and `stats` leave out the failed rows."""

    outputs: Float[Tensor, "solved ..."]
    solved: Int64[Tensor, " solved"] | None  # their indices in the batch; None means all rows
    time: Float[Tensor, " solved"]
    halted: Bool[Tensor, " solved"]
    status: Int64[Tensor, " batch"]
    stats: Stats
    penalties: dict[str, Float[Tensor, " solved"]]
    mixture: Mixture | None = None
    growth: Float[Tensor, ""] | None = None  # the factor by which the block enlarged the state
    # If the answer is to settle, the task's loss is over these, and `outputs` has no gradient.
    late_outputs: Float[Tensor, "solved times ..."] | None = None


def solved_rows(status: Tensor, throw: bool) -> Tensor | None:
    """The indices of the rows that did not fail, or None if none failed."""
    if throw or (solved := status <= Status.EVENT).all():
        return None
    return solved.nonzero()[:, 0]


def keep(rows: Tensor | None, x: Tensor) -> Tensor:
    return x if rows is None else x[rows]


def growth_of(start: Tensor, end: Tensor) -> Tensor:
    return end.detach().abs().max() / start.detach().abs().max().clamp(min=1)


class FixedTimeODE(nn.Module):
    """The usual neural ODE, in which every sample runs to `t_max`, with `HaltingODE`'s output."""

    def __init__(
        self,
        field: nn.Module,
        *,
        t_max: float,
        time_dependent: bool,
        diffusion: nn.Module | None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.field, self.diffusion = field, diffusion
        self.t_max, self.time_dependent, self.options = t_max, time_dependent, options

    def forward(
        self, x: Tensor, seed: int | None = None, *, t_eval: Tensor | None = None
    ) -> HaltingOutput:
        noise = None if self.diffusion is None else timed(self, self.diffusion)
        field = timed(self, self.field)
        sol = solve(
            field, x, t1=self.t_max, t_eval=t_eval, diffusion=noise, seed=seed, **self.options
        )
        never = torch.zeros_like(sol.status, dtype=torch.bool)
        return HaltingOutput(sol.y, sol.y, sol.t.detach(), never, sol.status, sol.stats, sol.ys)


class NoBlock(nn.Module):
    """Passes x on, for the baseline that integrates nothing."""

    def forward(self, x: Tensor, seed: int | None = None) -> HaltingOutput:
        none = x.new_zeros(len(x), dtype=torch.int64)
        return HaltingOutput(x, x, none.to(x), none.bool(), none, Stats(none, none, none, "none"))


def timed(block: HaltingODE | FixedTimeODE, module: Any) -> nn.Module:
    """One of the block's networks as a function of (t, x), which is what `solve` calls."""
    return module if block.time_dependent else as_field(module)


class Network(nn.Module):
    """Standardises raw inputs, then applies the stem, the block and the head.

    Args:
        augment: How many features or channels of zeros to add to the stem's output.
        channels: How many `mean` and `std` there are.
        by_place: The inputs are (batch, *places, channels), and so are the head's outputs.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        stem: nn.Module,
        block: HaltingODE | FixedTimeODE | TiedResidual | NoBlock,
        head: nn.Module,
        options: SolverOptions,
        augment: int = 0,
        channels: int = 1,
        by_place: bool = False,
    ) -> None:
        super().__init__()
        self.stem, self.block, self.head = stem, block, head
        self.options, self.augment, self.by_place = options, augment, by_place
        shape = (channels, 1, 1) if channels > 1 else ()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    @cached_property
    def halts(self) -> bool:
        """Whether its samples choose when to stop."""
        return any(isinstance(part, HaltingODE | PonderNet) for part in self.modules())

    def encode(self, inputs: Tensor) -> Tensor:
        """The state from which the block starts."""
        x = self.stem((inputs - self.mean) / self.std)
        x = x.movedim(-1, 1) if self.by_place else x
        return F.pad(x, [0, 0] * (x.ndim - 2) + [0, self.augment]) if self.augment else x

    def read(self, x: Tensor) -> Tensor:
        """The outputs for a state."""
        return self.head(x.movedim(1, -1) if self.by_place else x.flatten(1))

    def read_path(self, path: Float[Tensor, "batch times ..."]) -> Float[Tensor, "batch times ..."]:
        return self.read(path.flatten(0, 1)).unflatten(0, path.shape[:2])

    def forward(
        self, inputs: Tensor, seed: int | None = None, penalties: Collection[str] = ()
    ) -> Result:
        """Predict, and measure the `penalties` that are named: "kinetic", "work" and "ponder"."""
        x, block = self.encode(inputs), self.block
        found, mixture = {}, None
        if isinstance(block, PonderNet) and "ponder" in penalties:
            out, states, probabilities, found["ponder"] = block.unroll(x)
            mixture = Mixture(self.read_path(states), probabilities)
        elif "work" in penalties:
            out = block(x, seed, t_eval=work_times(self._stop_times(x))[:, 1:-1])
        else:
            out = block(x, seed)
        rows = solved_rows(out.status, self.options["throw"])
        time, growth = keep(rows, out.time), None
        if penalties and len(time) and not isinstance(block, NoBlock):
            start, end = keep(rows, x), keep(rows, out.state)
            growth = growth_of(start, end)
            if isinstance(block, HaltingODE | FixedTimeODE):
                field = timed(block, block.field)
                if "kinetic" in penalties:
                    found["kinetic"] = kinetic_energy(field, start, time, self.options)
                if "work" in penalties:
                    path = torch.cat([start[:, None], keep(rows, out.states), end[:, None]], 1)
                    found["work"] = work(field, self._rate if self.halts else None, path, time)
        if isinstance(block, HaltingODE) and "ponder" in penalties:
            found["ponder"] = time
        outputs, halted = self.read(keep(rows, out.readout)), keep(rows, out.halted)
        return Result(outputs, rows, time, halted, out.status, out.stats, found, mixture, growth)

    @torch.no_grad()
    def _stop_times(self, x: Tensor) -> Tensor:
        """A solve is told beforehand where to save its path, so the stops take one of their own."""
        if isinstance(self.block, FixedTimeODE):
            return x.new_full((len(x),), self.block.t_max)
        return self.block(x).time

    def _rate(self, t: Tensor, x: Tensor) -> Tensor:
        block = self.block
        assert isinstance(block, HaltingODE)
        return timed(block, block.halting)(t, x) + block.h_min
