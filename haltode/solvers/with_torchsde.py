"""Itô SDEs with diagonal noise: torchsde's steps and Brownian motion, with a clock for each row.

A Brownian interval takes one time for the whole batch, so it is indexed by the step's number
instead, and each row scales that unit increment to its own step. A row's noise thus depends on the
seed and on its place in the batch, and not on when the other rows start or stop.

This is the only file that uses torchsde's private names, which is why its version is pinned.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchsde import BrownianInterval
from torchsde._core.base_sde import ForwardSDE
from torchsde._core.methods.euler import Euler
from torchsde._core.methods.milstein import MilsteinIto

from haltode.solvers.batched import BatchedStepper, Trial
from haltode.solvers.legs import Leg
from haltode.solvers.stepper import nan_unless_finite
from haltode.solvers.system import Field, States, System, Times

_SOLVERS = {"euler": Euler, "milstein": MilsteinIto}
# One interval must know its end, which a solve may not, so they are laid end to end.
_STEPS_IN_AN_INTERVAL = 16


class _Step:
    """One step of some rows, as torchsde's solvers see it: an SDE and its Brownian motion."""

    noise_type, sde_type, levy_area_approximation = "diagonal", "ito", "none"

    def __init__(self, system: System, t: Times, h: Tensor, unit_increment: States) -> None:
        self.system, self.t, self.h, self.unit_increment = system, t, h, unit_increment

    def f(self, _: Tensor, y: States) -> States:
        return self.system(self.t, y) * self.h.sign()

    def g(self, _: Tensor, y: States) -> States:
        return self.system.noise(self.t, y)

    def __call__(self, start: Tensor, end: Tensor) -> States:
        return self.unit_increment * (end - start).sqrt()


class NoisySteps:
    """Takes a leg's steps in order. The same leg gives the same noise again."""

    def __init__(self, leg: Leg) -> None:
        self._leg, self._taken = leg, 0
        self._solver = _SOLVERS[leg.settings.method]
        self._increments: list[States] = []

    def __call__(self, system: System, t: Times, h: Tensor, y: States) -> States:
        """The state after a step of `h` from `t`. It is differentiable in all three."""
        if not self._increments:
            self._increments = self._draw(self._taken // _STEPS_IN_AN_INTERVAL)
        self._taken += 1
        step = _Step(system, t, h, self._increments.pop()[system.rows])
        sde = ForwardSDE(step)
        try:
            solver = self._solver(
                sde=sde, bm=step, dt=0, adaptive=False, rtol=0, atol=0, dt_min=0, options={}
            )
            return solver.step(torch.zeros_like(h), h.abs(), y, ())[0]
        finally:
            vars(sde).clear()  # It refers to itself, and would wait for the cycle collector.

    def _draw(self, interval: int) -> list[States]:
        leg = self._leg
        assert leg.noise is not None
        seed, number, batch = leg.noise
        entropy = np.random.SeedSequence([seed, number, interval]).generate_state(1, np.uint64)
        motion = BrownianInterval(
            t1=float(_STEPS_IN_AN_INTERVAL),
            size=(batch, leg.y0.shape[1]),
            dtype=leg.y0.dtype,
            device=leg.y0.device,
            entropy=int(entropy[0]),
            cache_size=2,
        )
        increments = [motion(k, k + 1) for k in range(_STEPS_IN_AN_INTERVAL)]
        _dismantle(motion)
        return increments[::-1]


def _dismantle(motion: Any) -> None:
    """Break the cycles in a Brownian interval's tree, so that its tensors are freed at once."""
    motion._increment_and_space_time_levy_area_cache = motion._last_interval = None
    nodes = [motion]
    while nodes:
        node = nodes.pop()
        node._parent = node._top = None
        if node._midway is not None:
            nodes += [node._left_child, node._right_child]


class NoisyStepper(BatchedStepper):
    """Within a step the path is taken to be straight, which is its mean given the two ends."""

    def __init__(self, leg: Leg, t: Times, y: States, f: States) -> None:
        super().__init__(leg.settings, t, y, f, np.ones((1, 1)))
        self._advance = NoisySteps(leg)

    def _try(self, rhs: Field, end: Times, h: Tensor, atol: float | Tensor) -> Trial:
        assert isinstance(rhs, System)
        y1 = self._advance(rhs, self.t, h, self.y)
        self.calls += 1
        return Trial(y1, ((y1 - self.y) / h)[None], nan_unless_finite(y1))
