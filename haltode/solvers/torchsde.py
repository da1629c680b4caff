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

from haltode.core.system import States, System, Times
from haltode.options import Settings
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.batched.integrate import StepperFactory
from haltode.solvers.batched.stepper import Method, Stepper, StepResult, nan_unless_finite

_SOLVERS = {"euler": Euler, "milstein": MilsteinIto}
# One interval must know its end, which a solve may not, so they are laid end to end.
_STEPS_IN_AN_INTERVAL = 16


class TorchsdeEngine(BatchedEngine):
    name = "torchsde"

    def stepper_factory(self, segment_number: int) -> StepperFactory:
        entropy, batch = (self.problem.seed, segment_number), len(self.y0)
        return lambda settings, t, y, x_size: Stepper(ItoMethod(settings, y, entropy, batch))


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


class ItoMethod(Method):
    """Takes a segment's steps in order. Another with the same `entropy` has the same noise.

    Within a step the path is taken to be straight, which is its mean given the two ends.
    """

    def __init__(
        self, settings: Settings, like: States, entropy: tuple[int, int], batch: int
    ) -> None:
        super().__init__(settings, like, np.ones((1, 1)))
        self._entropy, self._size, self._taken = entropy, (batch, like.shape[1]), 0
        self._increments: list[States] = []

    def step(
        self, field: System, t: Times, end: Times, h: Tensor, y: States, f: States, atol: Any
    ) -> StepResult:
        y1, (k,) = self.differentiable_step(field, t, end, y, f)
        return StepResult(y1, k[None], nan_unless_finite(y1), 1)

    def differentiable_step(
        self, system: System, t: Times, end: Times, y: States, f: States
    ) -> tuple[States, list[States]]:
        if not self._increments:
            self._increments = self._draw(self._taken // _STEPS_IN_AN_INTERVAL)
        self._taken += 1
        h = (end - t).to(y.dtype)[:, None]
        step = _Step(system, t, h, self._increments.pop()[system.rows])
        sde = ForwardSDE(step)
        try:
            solver = _SOLVERS[self.settings.method](
                sde=sde, bm=step, dt=0, adaptive=False, rtol=0, atol=0, dt_min=0, options={}
            )
            y1 = solver.step(torch.zeros_like(h), h.abs(), y, ())[0]
        finally:
            vars(sde).clear()  # It refers to itself, and would wait for the cycle collector.
        return y1, [(y1 - y) / h]

    def _draw(self, interval: int) -> list[States]:
        entropy = np.random.SeedSequence([*self._entropy, interval]).generate_state(1, np.uint64)
        motion = BrownianInterval(
            t1=float(_STEPS_IN_AN_INTERVAL),
            size=self._size,
            dtype=self.dense.dtype,
            device=self.dense.device,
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
