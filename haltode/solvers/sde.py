"""SDEs on the batched engine: the plain reference for those of the fused one.

A step is that of an explicit tableau for the field F = f + G ΔW / h, in which ΔW = √|h| Z is held
constant. Euler's then converges to Itô's solution, and any of order 2 or more to Stratonovich's.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltode import _torch
from haltode.core.noise import check_noise_suits, standard_normals
from haltode.core.system import Rows, States, System, Times
from haltode.options import Settings
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.batched.integrate import StepperFactory
from haltode.solvers.batched.stepper import Method, Stepper, StepResult, nan_unless_finite

# The generator takes a hundred operations however few numbers it gives, so it serves many steps.
_MOST_STEPS_IN_A_DRAW, _NUMBERS_IN_A_DRAW = 64, 2**16


class SdeEngine(BatchedEngine):
    def stepper_factory(self, segment_number: int) -> StepperFactory:
        seed, steps_before = self.problem.seed, self.counts[0].clone()
        return lambda settings, t, y, x_size: Stepper(
            StochasticRungeKutta(settings, y, _Normals(seed, steps_before))
        )


class SdeMethod(Method):
    """Takes a segment's steps in order, for rows that only ever become fewer.

    Within a step the path is taken to be straight, which is its mean given the two ends. So the one
    stage that a step hands back is its slope, and that is of no use to the next step.
    """

    def __init__(self, settings: Settings, like: States) -> None:
        super().__init__(settings, like, np.ones((1, 1)))

    @abstractmethod
    def advance(self, system: System, t: Times, end: Times, y: States) -> tuple[States, States]:
        """The state at the end of the next step, and the slope of the line to it."""

    def step(
        self, field: System, t: Times, end: Times, h: Tensor, y: States, f: States, atol: Any
    ) -> StepResult:
        y1, slope = self.advance(field, t, end, y)
        evaluations = self.settings.evaluations_in_a_step
        return StepResult(y1, slope[None], nan_unless_finite(y1), evaluations)

    def differentiable_step(
        self, system: System, t: Times, end: Times, y: States, f: States
    ) -> tuple[States, list[States]]:
        y1, slope = self.advance(system, t, end, y)
        return y1, [slope]


class _Normals:
    """Z for the steps of a segment, before which each row of the batch has taken `steps_before`."""

    def __init__(self, seed: int, steps_before: Rows) -> None:
        self._seed, self._steps_before = seed, steps_before
        self._places = torch.empty_like(steps_before)  # of each row, in what has been drawn
        self._drawn: dict[int, Tensor] = {}

    def of_step(self, step: int, rows: Rows, like: Tensor) -> Float[Tensor, "rows noises"]:
        """`like` has the type, and an entry for each noise along its last axis."""
        if step not in self._drawn:
            noises = like.shape[-1]
            count = min(_MOST_STEPS_IN_A_DRAW, 1 + _NUMBERS_IN_A_DRAW // (len(rows) * noises))
            ahead = torch.arange(step, step + count, device=rows.device)
            steps = self._steps_before[rows] + ahead[:, None]
            normals = standard_normals(self._seed, rows, steps, noises, like.dtype)
            self._drawn = dict(enumerate(normals, step))
            self._places[rows] = torch.arange(len(rows), device=rows.device)
        return self._drawn[step][self._places[rows]]


class StochasticRungeKutta(SdeMethod):
    def __init__(self, settings: Settings, like: States, normals: _Normals) -> None:
        super().__init__(settings, like)
        self._normals, self._taken = normals, 0

    def advance(self, system: System, t: Times, end: Times, y: States) -> tuple[States, States]:
        tableau, h = self.settings.tableau, (end - t).to(y.dtype)[:, None]
        noise_term = self._milstein_term if self.settings.method == "milstein" else self._noise_term
        k: list[States] = []
        for c, a in zip(tableau.c, ((), *tableau.a), strict=True):
            time = torch.lerp(t, end, c) if c else t
            state = y + h * _weighted(a, k) if k else y
            drift, noise = system(time, state), noise_term(system, time, state, h)
            # The quadrature variables have no noise.
            k.append(drift + F.pad(noise / h, (0, y.shape[1] - noise.shape[1])))
        self._taken += 1
        slope = _weighted(tableau.b, k)
        return y + h * slope, slope

    def _increment(self, system: System, g: Tensor, h: Tensor) -> Float[Tensor, "rows noises"]:
        """ΔW, for the diffusion `g`."""
        check_noise_suits(self.settings.method, is_diagonal=g.ndim == 2)
        return h.abs().sqrt() * self._normals.of_step(self._taken, system.rows, g)

    def _noise_term(self, system: System, t: Times, y: States, h: Tensor) -> States:
        """G ΔW."""
        g = system.noise(t, y)
        increment = self._increment(system, g, h)
        return g * increment if g.ndim == 2 else (g * increment[:, None]).sum(2)

    def _milstein_term(self, system: System, t: Times, y: States, h: Tensor) -> States:
        """g ΔW + ½ (∂g/∂y)ᵀ g (ΔW² − |h|)."""
        tracking = torch.is_grad_enabled()
        with torch.enable_grad():
            # The derivative in a copy is a partial one, whatever else depends on y.
            x = y[:, : system.field.layout.size].clone().requires_grad_()
            g = system.noise(t, x)
        increment = self._increment(system, g, h)
        cotangent = g * (increment**2 - h.abs()) / 2
        (correction,) = _torch.vjp([g], [x], [cotangent], create_graph=tracking)
        return g * increment if correction is None else g * increment + correction


def _weighted(weights: Sequence[float], k: Sequence[States]) -> States:
    first, *others = (w * stage for w, stage in zip(weights, k, strict=True) if w)
    return sum(others, first)
