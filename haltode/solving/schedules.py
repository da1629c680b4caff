"""Times that are fixed before a solve: the field's jumps, and those at which the state is saved."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltode.solvers.legs import Run, Saves
from haltode.solvers.system import Rows, States, Times

Grid = Float[Tensor, "batch times"]


class Jumps:
    """Each jump ends one leg and starts the next, which gives it the gradient a · (F⁻ − F⁺)."""

    def __init__(self, times: Grid, direction: Times, dtype: torch.dtype) -> None:
        self._direction, self._dtype = direction, dtype
        keys = (times * direction[:, None]).sort(stable=True).values
        self._keys = F.pad(F.pad(keys, (1, 0), value=-math.inf), (0, 1), value=math.inf)

    def next_leg(self, rows: Rows, t: Times, t1: Times) -> tuple[Times, Tensor, Tensor]:
        """Where each row's leg from `t` ends, whether that is a jump, and the field's window."""
        direction, keys = self._direction[rows], self._keys.detach()[rows]
        after = torch.searchsorted(keys, (t * direction)[:, None], right=True)
        following = self._keys[rows, after[:, 0]]
        at_jump = following < t1 * direction
        # On a jump the field could take either side, so it is shown a time just inside the leg.
        ends = (keys.gather(1, torch.cat([after - 1, after], 1)) * direction[:, None]).sort().values
        limits = torch.finfo(self._dtype)
        ends = ends.clamp(limits.min, limits.max).to(self._dtype)
        window = ends + (2 * limits.eps * ends.abs() + limits.tiny) * ends.new_tensor([1, -1])
        return torch.where(at_jump, following * direction, t1), at_jump, window


class SavedStates:
    """Gathers the states at some times from the legs that hold them. A later leg has the say."""

    def __init__(self, times: Grid, direction: Times) -> None:
        self._times, self._direction = times, direction
        self.keys, self._order = (times.detach() * direction[:, None]).sort(stable=True)
        self._source = torch.full_like(self._order, -1)
        self._parts: list[States] = []
        self._count = 0

    def read(self, run: Run, slack: Times) -> tuple[Saves, Times]:
        """The states in this leg, and their times with gradients. Hand the states to `add`.

        A time up to `slack` before the leg counts as its start.
        """
        leg, names = run.leg, run.leg.system.rows
        keys, direction = self.keys[names], self._direction[names]
        low = torch.searchsorted(keys, (leg.t0 * direction - slack)[:, None])[:, 0]
        count = torch.searchsorted(keys, (run.t * direction)[:, None], right=True)[:, 0] - low
        rows = torch.repeat_interleave(count)
        index = torch.arange(len(rows), device=rows.device)
        place = names[rows], self._order[names[rows], index + (low + count - count.cumsum(0))[rows]]
        self._source[place] = self._count + index
        self._count += len(rows)

        times, start = self._times[place], leg.t0[rows]
        t = torch.where((times.detach() - start) * direction[rows] < 0, start, times.detach())
        at_stop = t == run.t[rows]
        y = torch.where(at_stop[:, None], run.y[rows], leg.y0[rows])
        if len(inside := ((t != start) & ~at_stop).nonzero()[:, 0]):
            assert run.tape is not None
            y[inside] = run.tape.around(rows[inside], t[inside]).at(t[inside])
        return Saves(rows, t, y), t + (times - times.detach())

    def add(self, states: States) -> None:
        self._parts.append(states)

    def gather(self, y0: States, t0: Times, y: States) -> Float[Tensor, "batch times state"]:
        """Outside every leg a row is where it began, or where it stopped."""
        rows = torch.arange(len(y), device=y.device)[:, None]
        early = (self._times - t0[:, None]) * self._direction[:, None] < 0
        outside = self._count + rows + len(y) * ~early
        source = torch.where(self._source < 0, outside, self._source)
        return torch.cat([*self._parts, y0, y])[source]
