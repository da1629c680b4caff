"""SDEs by torchsde's steps and Brownian motion, with a clock for each row.

A Brownian interval takes one time for the whole batch, so it is indexed by the step's number
instead, and each row scales that unit increment to its own step. A row's noise thus depends on the
seed and on its place in the batch, and not on when the other rows start or stop.

This is the only file that uses torchsde's private names, which is why its version is pinned.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchsde import BrownianInterval
from torchsde._core.base_sde import ForwardSDE
from torchsde._core.methods.euler import Euler
from torchsde._core.methods.heun import Heun
from torchsde._core.methods.midpoint import Midpoint
from torchsde._core.methods.milstein import MilsteinIto

from haltode.core.noise import Diffusion, check_noise_suits
from haltode.core.system import States, System, Times
from haltode.options import Settings
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.batched.integrate import StepperFactory
from haltode.solvers.batched.stepper import Stepper
from haltode.solvers.sde import SdeMethod

_SOLVERS = {"euler": Euler, "milstein": MilsteinIto, "heun": Heun, "midpoint": Midpoint}
# One interval must know its end, which a solve may not, so they are laid end to end.
_STEPS_IN_AN_INTERVAL = 16


class TorchsdeEngine(BatchedEngine):
    name = "torchsde"

    def stepper_factory(self, segment_number: int) -> StepperFactory:
        entropy, (noise_type, noises) = (self.problem.seed, segment_number), self._noise
        size = len(self.y0), noises
        return lambda settings, t, y, x_size: Stepper(
            TorchsdeMethod(settings, y, entropy, size, noise_type)
        )

    @cached_property
    def _noise(self) -> tuple[str, int]:
        """Its type and how many noises there are, which torchsde must know before a step."""
        if len(self.y0):
            with torch.no_grad():
                g = self.detached.noise(self.problem.span.t0.detach(), self.y0.detach())
            check_noise_suits(self.settings.method, is_diagonal=g.ndim == 2)
            if g.ndim == 3:
                return "general", g.shape[2]
        return "diagonal", self.y0.shape[1]


class _Step:
    """One step of some rows, as torchsde's solvers see it: an SDE and its Brownian motion.

    Their time runs from 0 to |h|.
    """

    levy_area_approximation = "none"

    def __init__(
        self, system: System, t: Times, h: Tensor, unit_increment: Tensor, types: tuple[str, str]
    ) -> None:
        self.system, self.t, self.h, self.unit_increment = system, t, h, unit_increment
        self.noise_type, self.sde_type = types

    def f(self, elapsed: Tensor, y: States) -> States:
        return self.system(self._time(elapsed), y) * self.h.sign()

    def g(self, elapsed: Tensor, y: States) -> Diffusion:
        g = self.system.noise(self._time(elapsed), y)
        quadratures = g.new_zeros(len(g), y.shape[1] - g.shape[1], *g.shape[2:])
        return torch.cat([g, quadratures], 1)

    def __call__(self, start: Tensor, end: Tensor) -> Tensor:
        return self.unit_increment * (end - start).sqrt()

    def _time(self, elapsed: Tensor) -> Times:
        return self.t + (elapsed * self.h.sign())[:, 0]


class TorchsdeMethod(SdeMethod):
    """Another with the same `entropy` has the same noise.

    Args:
        size: How many rows the batch has, and how many noises.
    """

    def __init__(
        self,
        settings: Settings,
        like: States,
        entropy: tuple[int, int],
        size: tuple[int, int],
        noise_type: str,
    ) -> None:
        super().__init__(settings, like)
        self._entropy, self._size, self._taken = entropy, size, 0
        self._types = noise_type, settings.calculus
        self._increments: list[Tensor] = []

    def advance(self, system: System, t: Times, end: Times, y: States) -> tuple[States, States]:
        if not self._increments:
            self._increments = self._draw(self._taken // _STEPS_IN_AN_INTERVAL)
        self._taken += 1
        h = (end - t).to(y.dtype)[:, None]
        step = _Step(system, t, h, self._increments.pop()[system.rows], self._types)
        sde = ForwardSDE(step)
        try:
            solver = _SOLVERS[self.settings.method](
                sde=sde, bm=step, dt=0, adaptive=False, rtol=0, atol=0, dt_min=0, options={}
            )
            y1 = solver.step(torch.zeros_like(h), h.abs(), y, ())[0]
        finally:
            vars(sde).clear()  # It refers to itself, and would wait for the cycle collector.
        return y1, (y1 - y) / h

    def _draw(self, interval: int) -> list[Tensor]:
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
