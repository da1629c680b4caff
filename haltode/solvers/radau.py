"""The stiff method: Radau IIA of order 5 (Hairer and Wanner, Solving ODEs II, section IV.8).

It is the cubic that has the field's slope at three nodes, and that cubic is its dense output. A
Rosenbrock method would need no iteration, but on the adjoint equation it would need the field's
second derivatives, and its dense output does not conserve the integral of a stiff adjoint.
"""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltode.solvers.batched import BatchedStepper, Trial
from haltode.solvers.dense import Steps
from haltode.solvers.eager import run_eagerly
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import nan_unless_finite, rms
from haltode.solvers.system import Field, Stage, States, Times

Jacobians = Float[Tensor, "rows outputs inputs"]

NODES = np.array([(4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1])
_POWERS = np.arange(1, 4)
# From the slopes at the nodes to the coefficients of θ, θ² and θ³, and so to Butcher's matrix.
DENSE = np.linalg.inv(_POWERS * NODES[:, None] ** (_POWERS - 1))
_A = NODES[:, None] ** _POWERS @ DENSE
GAMMA = float(min(np.linalg.eigvals(_A), key=lambda value: abs(value.imag)).real)
# The error is judged from the defect u′ − f(u) at these fractions of the step. The first is the
# book's estimate. It is blind to the dense output of a stiff component, which the second shows.
CHECKS = np.array([0, 0.4])
_MOST_ITERATIONS = 10
_UNCONVERGED = 10.0  # An error that halves the step.


def linearise(rhs: Field, t: Times, y: States) -> tuple[States, Jacobians]:
    """The field and ∂f/∂y. A field that is linear in y can say so, and be spared autograd."""
    basis = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)[:, None].expand(-1, *y.shape)
    if getattr(rhs, "linear", False):
        (stage,) = rhs.at(t[None])
        return stage(y), torch.stack([stage(unit) for unit in basis], 2)
    y = y.detach().requires_grad_()
    with torch.enable_grad(), run_eagerly():
        f = rhs(t, y)
    if not f.requires_grad:
        return f, y.new_zeros(*y.shape, y.shape[1])
    lines = [torch.autograd.grad(f, y, unit, True, materialize_grads=True)[0] for unit in basis]
    return f.detach(), torch.stack(lines, 1)


def steady_slope(rhs: Field, steps: Steps, t: Times, y: States) -> States:
    """dy/dt within these steps: the field's in slow components, and the cubic's in stiff ones.

    The field magnifies a stiff component's error by λ, and the cubic's slope is an order short.
    """
    f, jacobian = linearise(rhs, t, y)
    slope, h = steps.slope(t), (steps.end - steps.start).to(y.dtype)[:, None, None]
    factors = _factor((GAMMA * h * jacobian).nan_to_num_(0.0, 0.0, 0.0))
    return slope + _solve(factors, (f - slope)[..., None])[..., 0]


class RadauStepper(BatchedStepper):
    def __init__(self, settings: Settings, t: Times, y: States, f: States) -> None:
        super().__init__(settings, t, y, f, DENSE)
        self._c = t.new_tensor([*NODES, CHECKS[1]])[:, None]
        self._a = y.new_tensor(_A)
        self._state_at_check = y.new_tensor(CHECKS[1] ** _POWERS @ DENSE)
        self._slope_at_checks = y.new_tensor(_POWERS * CHECKS[:, None] ** (_POWERS - 1) @ DENSE)
        self._enough = min(0.03, math.sqrt(settings.rtol))  # Of the tolerance, for Newton's method.
        self._rounding = 10 * torch.finfo(y.dtype).eps

    def _try(self, rhs: Field, end: Times, h: Tensor, atol: float | Tensor) -> Trial:
        y = self.y
        *stages, at_check = rhs.at(torch.lerp(self.t, end, self._c))
        f, jacobian = linearise(rhs, self.t, y)
        # Newton's method needs only a rough Jacobian, and LAPACK needs a finite one.
        jacobian = (jacobian * h[..., None]).nan_to_num_(0.0, 0.0, 0.0)
        slopes, converged = self._collocate(stages, h, jacobian, atol)
        y1 = y + h * (self._a[-1] @ slopes)

        inside = at_check(y + h * (self._state_at_check @ slopes))
        self.calls += 2
        defects = self._slope_at_checks @ slopes - torch.stack([f, inside], 1)
        # (I − γhJ)⁻¹ γh turns a defect into an error, in slow and stiff components alike.
        errors = _solve(_factor(GAMMA * jacobian), (GAMMA * h[..., None] * defects).mT).mT
        error = rms(errors / self._tolerance(y1, atol)[:, None], self.settings.weights).amax(1)
        error = torch.where(converged, error, error.clamp(min=_UNCONVERGED))
        return Trial(y1, slopes.transpose(0, 1), error + nan_unless_finite(y1))

    def _collocate(
        self, stages: list[Stage], h: Tensor, jacobian: Jacobians, atol: float | Tensor
    ) -> tuple[Float[Tensor, "rows nodes state"], Tensor]:
        """Solve k = f(y + hAk) by Newton's method with one matrix. Also, which rows converged."""
        y, (rows, size) = self.y, self.y.shape
        blocks = self._a[:, None, :, None] * jacobian[:, None, :, None, :]
        factors = _factor(blocks.reshape(rows, 3 * size, 3 * size))
        slopes = y.new_zeros(rows, 3, size)
        states = y[:, None].expand_as(slopes)
        going = torch.ones_like(h[:, 0], dtype=torch.bool)
        converged, previous = ~going, torch.full_like(h[:, 0], math.inf)
        for _ in range(_MOST_ITERATIONS):
            wanted = [stage(states[:, i].contiguous()) for i, stage in enumerate(stages)]
            self.calls += 3
            residual = (torch.stack(wanted, 1) - slopes).view(rows, -1, 1)
            change = _solve(factors, residual).reshape(slopes.shape)
            slopes = torch.where(going[:, None, None], slopes + change, slopes)
            states = y[:, None] + h[..., None] * (self._a @ slopes)
            moved = h[..., None] * (self._a @ change)
            enough = self._enough * self._tolerance(states[:, -1], atol)[:, None]
            size_of_move = rms((moved / (enough + self._rounding * states.abs())).flatten(1))
            converged |= going & (size_of_move <= 1)
            going &= ~converged & (size_of_move < 2 * previous)
            previous = size_of_move
            if not going.any():
                break
        return slopes, converged


def _factor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The LU factors of I − matrix. A singular one gives NaN later, and its step is refused."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    lu, pivots, _ = torch.linalg.lu_factor_ex(identity - matrix)
    return lu, pivots


def _solve(factors: tuple[Tensor, Tensor], right: Tensor) -> Tensor:
    return torch.linalg.lu_solve(*factors, right)
