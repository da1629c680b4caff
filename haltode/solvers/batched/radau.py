"""The stiff method: Radau IIA of order 5 (Hairer and Wanner, Solving ODEs II, section IV.8).

A step is the cubic that satisfies the equation at three nodes, and that cubic is its dense output.
A Rosenbrock method would need no iteration, but on the adjoint equation it would need the field's
second derivatives, and its dense output does not conserve the integral of a stiff adjoint.

The equation is M y′ = f. M is diagonal, with 0 for the algebraic entries and 1 for the others.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from haltode._torch import run_eagerly
from haltode.core.radau import (
    CHECKS,
    DAE_CHECKS,
    DENSE,
    ENOUGH_IF_ALGEBRAIC,
    GAMMA,
    NODES,
    POWERS,
    ROUNDINGS,
    A,
)
from haltode.core.system import Stage, States, Times, VectorField
from haltode.options import Settings
from haltode.solvers.batched.dense import DenseSteps
from haltode.solvers.batched.stepper import (
    Attempt,
    Method,
    StepController,
    Stepper,
    StepResult,
    nan_unless_finite,
    rms,
)

Jacobians = Float[Tensor, "rows outputs inputs"]

_MOST_ITERATIONS = 10
_UNCONVERGED = 10.0  # An error that halves the step.
# From a poor guess, each iteration on a diode's eᶻ moves z by only 1. Damped trials count too.
_MOST_TRIALS_FROM_A_GUESS, _LEAST_DAMPING = 200, 1e-10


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


def path_velocity(
    rhs: VectorField, algebraic: Sequence[int], steps: DenseSteps, t: Times, y: States
) -> States:
    """dy/dt within these steps: the field's in slow components, and the cubic's in stiff ones.

    The field magnifies a stiff component's error by λ, and the cubic's derivative is one order
    less accurate than the field in the others.
    """
    f, jacobian = linearise(rhs, t, y)
    of_cubic, h = steps.derivative(t), (steps.end - steps.start).to(y.dtype)[:, None, None]
    mass = _mass(y, algebraic)
    factors = _factor(mass.diag() - _finite(GAMMA * h * jacobian))
    return of_cubic + _solve(factors, (f - mass * of_cubic)[..., None])[..., 0]


class ConsistentStates(NamedTuple):
    y: States  # as it was given, in the rows without a solution
    found: Bool[Tensor, " rows"]
    evaluations: int


def make_consistent(
    rhs: VectorField, settings: Settings, t: Times, y: States, atol: float | Tensor
) -> ConsistentStates:
    """Solve the algebraic equations for the algebraic entries, from the guess in `y`.

    This is Newton's method, damped by Deuflhard's natural monotonicity test: a trial is kept if the
    correction there, with the same Jacobian, is shorter. The equations' units do not affect that.
    With an infinite `atol` it takes one step and that correction, which solves an affine equation.
    """
    z, given, controller = list(settings.algebraic), y, StepController(settings)
    going = torch.ones_like(t, dtype=torch.bool)
    found, damping, evaluations = ~going, y.new_ones(len(y), 1), 0
    for _ in range(_MOST_TRIALS_FROM_A_GUESS):
        f, jacobian = linearise(rhs, t, y)
        block = _AlgebraicBlock(_finite(jacobian), z)
        step = block.correction(f)
        going &= step.isfinite().all(1)  # At a higher index the block is singular.
        trial = torch.where(going[:, None], y + damping * step, y)
        correction = block.correction(rhs(t, trial))
        evaluations += 2

        enough = ENOUGH_IF_ALGEBRAIC * controller.tolerance(y, trial, atol)
        converged = going & (correction.abs() <= enough + block.rounding(trial)).all(1)
        shorter = rms(correction / enough) <= (1 - damping[:, 0] / 4) * rms(step / enough)
        y = torch.where((shorter | converged)[:, None], trial, y)
        y = torch.where((shorter & converged)[:, None], y + correction, y)
        damping = torch.where(shorter[:, None], (4 * damping).clamp(max=1), damping / 2)
        found |= converged
        going &= ~converged & (damping[:, 0] >= _LEAST_DAMPING)
        if not going.any():
            break
    return ConsistentStates(torch.where(found[:, None], y, given), found, evaluations)


class _AlgebraicBlock:
    """The algebraic equations g, linearised in the algebraic entries `z`."""

    def __init__(self, jacobian: Jacobians, z: list[int]) -> None:
        self._z, self._dg_dy = z, jacobian[:, z]
        inverse, singular = torch.linalg.inv_ex(self._dg_dy[:, :, z])
        self._inverse = inverse.masked_fill(singular[:, None, None] != 0, math.nan)

    def correction(self, f: States) -> States:
        """Newton's −(∂g/∂z)⁻¹ g, with zeros in the other entries."""
        return self._spread(-self._inverse @ f[:, self._z, None], f)

    def rounding(self, y: States) -> States:
        """How far the rounding of g's terms moves z. It is NaN if no digit is left.

        A z that is the small difference of large entries cannot be held to its own tolerance.
        """
        sizes = self._inverse.abs() @ (self._dg_dy.abs() @ y.abs()[..., None])
        rounding = ROUNDINGS * torch.finfo(y.dtype).eps * self._spread(sizes, y)
        return rounding.where(rounding <= 0.1 * y.abs().amax(1, keepdim=True), math.nan)

    def _spread(self, of_z: Float[Tensor, "rows z 1"], like: States) -> States:
        whole = torch.zeros_like(like)
        whole[:, self._z] = of_z[..., 0]
        return whole


class RadauIIA(Method):
    def __init__(self, settings: Settings, t: Times, y: States) -> None:
        super().__init__(settings, y, DENSE)
        checks = DAE_CHECKS if settings.algebraic else CHECKS
        self._c = t.new_tensor([*NODES, *checks[1:]])[:, None]
        self._a = y.new_tensor(A)
        self._state_at_checks = y.new_tensor(checks[1:, None] ** POWERS @ DENSE)
        self._slope_at_checks = y.new_tensor(POWERS * checks[:, None] ** (POWERS - 1) @ DENSE)
        # Newton's method stops when its update is below this fraction of the tolerance.
        self._enough = y.new_full(y.shape[1:], min(0.03, math.sqrt(settings.rtol)))
        self._algebraic, self._mass = list(settings.algebraic), _mass(y, settings.algebraic)
        self._enough[self._algebraic] = ENOUGH_IF_ALGEBRAIC
        self._rounding = ROUNDINGS * torch.finfo(y.dtype).eps

    def step(
        self, field: Any, t: Times, end: Times, h: Tensor, y: States, f: States, atol: Any
    ) -> StepResult:
        fields = field.at(torch.lerp(t, end, self._c))
        stages, checks = fields[:3], fields[3:]
        f, jacobian = linearise(field, t, y)
        jacobian = _finite(jacobian * h[..., None])
        if self._algebraic:
            atol = self._algebraic_atol(field, jacobian, y, atol)
        k, converged, iterations = self._collocate(stages, h, y, jacobian, atol)
        y1 = y + h * (self._a[-1] @ k)

        points = y + h * (self._state_at_checks @ k).transpose(0, 1)
        inside = [check(point.contiguous()) for check, point in zip(checks, points, strict=True)]
        defects = self._mass * (self._slope_at_checks @ k) - torch.stack([f, *inside], 1)
        # (M − γhJ)⁻¹ γh turns a defect into an error, in slow, stiff and algebraic entries alike.
        factors = _factor(self._mass.diag() - GAMMA * jacobian)
        errors = _solve(factors, (GAMMA * h[..., None] * defects).mT).mT
        tolerance = self.controller.tolerance(y, y1, atol)[:, None]
        error = rms(errors / tolerance, self.settings.norm_weights).amax(1)
        error = torch.where(converged, error, error.clamp(min=_UNCONVERGED))
        evaluations = 1 + 3 * iterations + len(checks)
        return StepResult(y1, k.transpose(0, 1), error + nan_unless_finite(y1), evaluations)

    def _algebraic_atol(self, field: Any, jacobian: Jacobians, y: States, atol: Any) -> States:
        """`atol` for each entry of a DAE. The `jacobian` has been multiplied by the step."""
        if getattr(field, "has_multipliers", False):
            # An adjoint's multiplier λ counts only through h λ ∂g/∂y, whatever the units of g. So a
            # short step can also pass the jump that λ makes at a kink of the field.
            atol = atol / jacobian.abs().amax(1).where(self._mass == 0, 1)
        rounding = _AlgebraicBlock(jacobian, self._algebraic).rounding(y).nan_to_num_(0.0)
        return rounding / ENOUGH_IF_ALGEBRAIC + atol

    def _collocate(
        self, stages: list[Stage], h: Tensor, y: States, jacobian: Jacobians, atol: float | Tensor
    ) -> tuple[Float[Tensor, "rows nodes state"], Tensor, int]:
        """Solve Mk = f(y + hAk) by simplified Newton: k, which rows converged, the iterations."""
        rows, size = y.shape
        blocks = self._a[:, None, :, None] * jacobian[:, None, :, None, :]
        factors = _factor(self._mass.repeat(3).diag() - blocks.reshape(rows, 3 * size, 3 * size))
        k = y.new_zeros(rows, 3, size)
        states = y[:, None].expand_as(k)
        going = torch.ones_like(h[:, 0], dtype=torch.bool)
        converged, previous, iterations = ~going, torch.full_like(h[:, 0], math.inf), 0
        while iterations < _MOST_ITERATIONS and going.any():
            iterations += 1
            wanted = [stage(states[:, i].contiguous()) for i, stage in enumerate(stages)]
            residual = (torch.stack(wanted, 1) - self._mass * k).view(rows, -1, 1)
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


class DAEStepper(Stepper):
    """Makes a row's state consistent again whenever its step is rejected.

    At a kink of an algebraic equation the Jacobian jumps, and Newton's method may stop on the wrong
    side of it. No step from there would pass, however short.
    """

    def step(self, field: VectorField, limit: Times, atol: float | Tensor) -> Attempt:
        attempt = super().step(field, limit, atol)
        if not attempt.accepted.all():
            y, _, evaluations = make_consistent(field, self.settings, self.t, self.y, atol)
            self.y = torch.where(attempt.accepted[:, None], self.y, y)
            self.evaluations += evaluations
        return attempt


def _mass(like: States, algebraic: Sequence[int]) -> Float[Tensor, " state"]:
    """The diagonal of M."""
    mass = like.new_ones(like.shape[1])
    mass[list(algebraic)] = 0
    return mass


def _finite(jacobian: Jacobians) -> Jacobians:
    """Newton's method needs only a rough Jacobian, and LAPACK needs a finite one."""
    return jacobian.nan_to_num(0.0, 0.0, 0.0)


def _factor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The LU factors. A singular matrix gives NaN later, and its step is refused."""
    lu, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    return lu, pivots


def _solve(factors: tuple[Tensor, Tensor], right: Tensor) -> Tensor:
    return torch.linalg.lu_solve(*factors, right)
