"""The stiff method: Radau IIA of order 5 (Hairer and Wanner, Solving ODEs II, section IV.8).

A step is the cubic that satisfies the equation at three nodes, and that cubic is its dense output.
A Rosenbrock method would need no iteration, but on the adjoint equation it would need the field's
second derivatives, and its dense output does not conserve the integral of a stiff adjoint.
"""

import math
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from haltode._torch import run_eagerly
from haltode.core.radau import CHECKS, DENSE, GAMMA, NODES, POWERS, A
from haltode.core.system import Stage, States, Times, VectorField
from haltode.options import Settings
from haltode.solvers.batched.dense import DenseSteps
from haltode.solvers.batched.stepper import Method, StepResult, nan_unless_finite, rms

Jacobians = Float[Tensor, "rows outputs inputs"]

_MOST_ITERATIONS = 10
_UNCONVERGED = 10.0  # An error that halves the step.


def linearise(rhs: VectorField, t: Times, y: States) -> tuple[States, Jacobians]:
    """The field and ∂f/∂y. A field that is affine in y can say so, and be spared autograd."""
    basis = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)[:, None].expand(-1, *y.shape)
    if getattr(rhs, "affine", False):
        (stage,) = rhs.at(t[None])
        offset = stage(torch.zeros_like(y))
        return stage(y), torch.stack([stage(unit) - offset for unit in basis], 2)
    y = y.detach().requires_grad_()
    with torch.enable_grad(), run_eagerly():
        f = rhs(t, y)
    if not f.requires_grad:
        return f, y.new_zeros(*y.shape, y.shape[1])
    lines = [torch.autograd.grad(f, y, unit, True, materialize_grads=True)[0] for unit in basis]
    return f.detach(), torch.stack(lines, 1)


def path_velocity(rhs: VectorField, steps: DenseSteps, t: Times, y: States) -> States:
    """dy/dt within these steps: the field's in slow components, and the cubic's in stiff ones.

    The field magnifies a stiff component's error by λ, and the cubic's derivative is one order
    less accurate than the field in the others.
    """
    f, jacobian = linearise(rhs, t, y)
    of_cubic, h = steps.derivative(t), (steps.end - steps.start).to(y.dtype)[:, None, None]
    factors = _factor((GAMMA * h * jacobian).nan_to_num_(0.0, 0.0, 0.0))
    return of_cubic + _solve(factors, (f - of_cubic)[..., None])[..., 0]


class RadauIIA(Method):
    def __init__(self, settings: Settings, t: Times, y: States) -> None:
        super().__init__(settings, y, DENSE)
        self._c = t.new_tensor([*NODES, CHECKS[1]])[:, None]
        self._a = y.new_tensor(A)
        self._state_at_check = y.new_tensor(CHECKS[1] ** POWERS @ DENSE)
        self._slope_at_checks = y.new_tensor(POWERS * CHECKS[:, None] ** (POWERS - 1) @ DENSE)
        # Newton's method stops when its update is below this fraction of the tolerance.
        self._enough = min(0.03, math.sqrt(settings.rtol))
        self._rounding = 10 * torch.finfo(y.dtype).eps

    def step(
        self, field: Any, t: Times, end: Times, h: Tensor, y: States, f: States, atol: Any
    ) -> StepResult:
        *stages, at_check = field.at(torch.lerp(t, end, self._c))
        f, jacobian = linearise(field, t, y)
        # Newton's method needs only a rough Jacobian, and LAPACK needs a finite one.
        jacobian = (jacobian * h[..., None]).nan_to_num_(0.0, 0.0, 0.0)
        k, converged, iterations = self._collocate(stages, h, y, jacobian, atol)
        y1 = y + h * (self._a[-1] @ k)

        inside = at_check(y + h * (self._state_at_check @ k))
        defects = self._slope_at_checks @ k - torch.stack([f, inside], 1)
        # (I − γhJ)⁻¹ γh turns a defect into an error, in slow and stiff components alike.
        errors = _solve(_factor(GAMMA * jacobian), (GAMMA * h[..., None] * defects).mT).mT
        tolerance = self.controller.tolerance(y, y1, atol)[:, None]
        error = rms(errors / tolerance, self.settings.norm_weights).amax(1)
        error = torch.where(converged, error, error.clamp(min=_UNCONVERGED))
        return StepResult(y1, k.transpose(0, 1), error + nan_unless_finite(y1), 3 * iterations + 2)

    def _collocate(
        self, stages: list[Stage], h: Tensor, y: States, jacobian: Jacobians, atol: float | Tensor
    ) -> tuple[Float[Tensor, "rows nodes state"], Tensor, int]:
        """Solve k = f(y + hAk) by simplified Newton: k, which rows converged, the iterations."""
        rows, size = y.shape
        blocks = self._a[:, None, :, None] * jacobian[:, None, :, None, :]
        factors = _factor(blocks.reshape(rows, 3 * size, 3 * size))
        k = y.new_zeros(rows, 3, size)
        states = y[:, None].expand_as(k)
        going = torch.ones_like(h[:, 0], dtype=torch.bool)
        converged, previous, iterations = ~going, torch.full_like(h[:, 0], math.inf), 0
        while iterations < _MOST_ITERATIONS and going.any():
            iterations += 1
            wanted = [stage(states[:, i].contiguous()) for i, stage in enumerate(stages)]
            residual = (torch.stack(wanted, 1) - k).view(rows, -1, 1)
            change = _solve(factors, residual).reshape(k.shape)
            k = torch.where(going[:, None, None], k + change, k)
            states = y[:, None] + h[..., None] * (self._a @ k)
            moved = h[..., None] * (self._a @ change)
            enough = self._enough * self.controller.tolerance(y, states[:, -1], atol)[:, None]
            update = rms((moved / (enough + self._rounding * states.abs())).flatten(1))
            converged |= going & (update <= 1)
            going &= ~converged & (update < 2 * previous)
            previous = update
        return k, converged, iterations


def _factor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The LU factors of I − matrix. A singular one gives NaN later, and its step is refused."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    lu, pivots, _ = torch.linalg.lu_factor_ex(identity - matrix)
    return lu, pivots


def _solve(factors: tuple[Tensor, Tensor], right: Tensor) -> Tensor:
    return torch.linalg.lu_solve(*factors, right)
