"""A halting block as a problem for the PyTorch engines."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from haltode.solvers.results import Stats
from haltode.solvers.settings import Settings
from haltode.solvers.system import Level
from haltode.solving.posing import pose, solve_problem

if TYPE_CHECKING:
    from haltode.models.halting import HaltingODE


def solve_in_torch(
    block: "HaltingODE", x: Tensor, settings: Settings, seed: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Stats]:
    """Each row's x, mean-field readout, T and status at its stop, and the work done."""
    size, threshold = x.shape[1:].numel(), 1 - block.eps
    flat = x.reshape(len(x), size)
    shape, timed = x.shape[1:], block.time_dependent
    problem = pose(
        _Dynamics(block.field, block.halting, shape, block.h_min, timed),
        torch.cat([flat, flat.new_zeros(len(x), size + 1)], dim=1),
        *(0.0, block.t_max, Level(size, threshold)),
        diffusion=None if block.diffusion is None else _Noise(block.diffusion, shape, timed),
        seed=seed,
    )
    system = replace(problem.system, reads=size)
    sol = solve_problem(replace(problem, system=system, detach_time=block.detach_time), settings)
    state, mass, mean = sol.y.split([size, 1, size], dim=1)
    mean_field = torch.addcmul(mean, 1 - mass, state)
    return state.reshape(x.shape), mean_field.reshape(x.shape), sol.t, sol.status, sol.stats


class _OfState(nn.Module):
    """A function of the flat state z = [x, A, x̄], made from a user's functions of x."""

    def __init__(self, shape: torch.Size, time_dependent: bool) -> None:
        super().__init__()
        self.shape, self.time_dependent = shape, time_dependent
        # Whether a net changes its input in place, and so needs its own. The first call shows it.
        self.copying: bool | None = None

    def part(self, z: Tensor) -> Tensor:
        """x, as a copy, so that a module can `view` it and both nets read it in order."""
        return z[:, : self.shape.numel()].contiguous()

    def inputs(self, t: Tensor, flat: Tensor) -> tuple[Tensor, ...]:
        """The arguments of the user's functions."""
        x = flat.clone() if self.copying else flat
        x = x if len(self.shape) == 1 else x.view(x.shape[0], *self.shape)
        return (t, x) if self.time_dependent else (x,)

    def flatten(self, name: str, out: Tensor, x: Tensor) -> Tensor:
        if out.shape != x.shape:
            raise ValueError(
                f"`{name}` returned shape {tuple(out.shape)} for x of shape {tuple(x.shape)}; "
                "they must be equal."
            )
        out = out if out.dtype == x.dtype else out.to(x.dtype)
        return out if len(self.shape) == 1 else out.reshape(x.shape[0], self.shape.numel())


class _Noise(_OfState):
    def __init__(
        self, diffusion: Callable[..., Tensor], shape: torch.Size, time_dependent: bool
    ) -> None:
        super().__init__(shape, time_dependent)
        self.diffusion = diffusion

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        inputs = self.inputs(t, self.part(z))
        noise = self.flatten("diffusion", self.diffusion(*inputs), inputs[-1])
        return nn.functional.pad(noise, (0, z.shape[1] - noise.shape[1]))


class _Dynamics(_OfState):
    def __init__(
        self,
        field: Callable[..., Tensor],
        halting: Callable[..., Tensor],
        shape: torch.Size,
        h_min: float,
        time_dependent: bool,
    ) -> None:
        super().__init__(shape, time_dependent)
        self.field, self.halting, self.h_min = field, halting, h_min

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        if self.copying is not None:
            return self._slopes(t, self.part(z))
        x = self.part(z).clone()
        slopes = self._slopes(t, x)
        self.copying = x._version > 0
        return self.forward(t, z) if self.copying else slopes

    def _slopes(self, t: Tensor, x: Tensor) -> Tensor:
        return torch.cat([self.velocity(t, x), self.integrand(t, x)], dim=1)

    def velocity(self, t: Tensor, x: Tensor) -> Tensor:
        inputs = self.inputs(t, x)
        return self.flatten("field", self.field(*inputs), inputs[-1])

    def integrand(self, t: Tensor, x: Tensor) -> Tensor:
        """The slopes of A and x̄."""
        rows, rate = x.shape[0], self.halting(*self.inputs(t, x))
        if rate.shape != (rows, 1):
            # A bare `squeeze()` leaves no axis at all once a single row remains.
            if rate.ndim > 1 or rate.numel() != rows:
                raise ValueError(
                    f"`halting` returned shape {tuple(rate.shape)} for {rows} rows. It must give "
                    f"one rate for each: ({rows},) or ({rows}, 1)."
                )
            rate = rate.reshape(rows, 1)
        if self.h_min:
            rate = rate + self.h_min
        return torch.cat([rate, rate * x], dim=1).to(x.dtype)
