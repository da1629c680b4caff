"""A look at ∂g/∂z at the start: whether the index is 1, and which equation is for which entry."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from haltode import _torch
from haltode.core.problem import Problem
from haltode.frontend.mass.projection import jacobian_rows
from haltode.frontend.mass.reduction import Reduction
from haltode.frontend.probing import start_states
from haltode.solvers.fused.steps.jacobian import MOST_PIVOTED_CONSTRAINTS

Matrix = NDArray[np.float64]

_ROWS = 4  # If only some samples are singular, the engine fails those.
_ROUNDINGS = 100  # A Jacobian that is within so many of a singular one is taken for singular.
_HIGHER_INDEX = (
    "The algebraic equations of this DAE do not determine its algebraic entries, at `y0` or near "
    "it, so its index is higher than 1. Differentiate the constraints in t until they do: a "
    "pendulum's x² + y² = 1 takes two derivatives to reach the tension. If they are only flat "
    "there, give the algebraic entries a better guess in `y0`."
)
_NO_JACOBIAN = (
    "A DAE needs the Jacobian of its field, but autograd does not see this one depend on y. Write "
    "it in torch's operations, without `detach`."
)


def order_of_equations(problem: Problem, reduction: Reduction) -> list[int]:
    """For each algebraic entry, an equation that reads it. Raises if the index is above 1.

    A sparse factorisation takes its pivots from that diagonal, if the entries are many. Fewer keep
    their order, since one found from the first rows would change the rounding of the others.
    """
    tolerance = _ROUNDINGS * torch.finfo(problem.y0.dtype).eps
    count, is_finite = len(reduction.pivots.other_columns), False
    entries = problem.y0.shape[1] if reduction.has_copy else count
    for jacobian, size in _jacobians(problem, reduction):
        if np.isfinite(size).all():
            if _is_regular(jacobian, size, tolerance):
                if entries <= MOST_PIVOTED_CONSTRAINTS:
                    return list(range(count))
                return _matching(np.abs(jacobian) > tolerance * size)
            is_finite = True
    if is_finite:
        raise ValueError(_HIGHER_INDEX)
    return list(range(count))


def _jacobians(problem: Problem, reduction: Reduction) -> Iterator[tuple[Matrix, Matrix]]:
    """∂g/∂z at some points, each with the sum of the magnitudes of the terms in its entries.

    A guess may be at a singular point by chance, as z = 0 is for z² = x, so points near it follow.
    """
    batch, free = len(problem.y0), reduction.pivots.other_columns
    rows = torch.linspace(0, batch - 1, min(batch, _ROWS), device=problem.y0.device).long()
    _, back, equations = reduction.matrices
    used, factors = free, None
    if back is not None and equations is not None:
        used = equations[free].any(0).nonzero()[:, 0].tolist()
        factors = equations[free][:, used].numpy(), back[:, free].numpy()
    system = problem.system.take(rows)
    t = problem.span.t0.detach()[rows]
    for moved in (False, True) if batch else ():
        y = start_states(problem, rows, moved).requires_grad_()
        with torch.enable_grad(), _torch.run_eagerly(), _torch.set_forward_mode_enabled(False):
            if not (f := system(t, y)).requires_grad:
                raise ValueError(_NO_JACOBIAN)
            slopes = jacobian_rows(f[:, used], y)
        for slope in slopes.to("cpu", torch.float64).numpy():
            if factors is None:
                yield slope[:, free], np.abs(slope[:, free])
                continue
            left, right = factors
            with np.errstate(invalid="ignore", over="ignore"):
                found = left @ slope @ right, np.abs(left) @ np.abs(slope) @ np.abs(right)
            yield found


def _is_regular(jacobian: Matrix, size: Matrix, tolerance: float) -> bool:
    """Whether rounding the terms of a column barely changes the determinant.

    That change is Σⱼ |J⁻¹ᵢⱼ| sizeⱼᵢ, whatever the units of the equations and of the entries.
    """
    with suppress(np.linalg.LinAlgError):
        sensitivity = (np.abs(np.linalg.inv(jacobian)) * size.T).sum(1).max()
        return bool(tolerance * sensitivity < 1)
    return False


def _matching(reads: NDArray[np.bool_]) -> list[int]:
    """The row of each column in a transversal, by augmenting paths from the diagonal."""
    row_of = {i: i for i in reads.diagonal().nonzero()[0].tolist()}
    for start in sorted(set(range(len(reads))) - set(row_of)):
        column_of = {row: column for column, row in row_of.items()}
        came_from: dict[int, int] = {}  # the row from which each column was reached
        rows = [start]
        for row in rows:
            new = [j for j in reads[row].nonzero()[0].tolist() if j not in came_from]
            came_from |= dict.fromkeys(new, row)
            if (column := next((j for j in new if j not in row_of), None)) is not None:
                break
            rows += [row_of[j] for j in new]
        else:
            return list(range(len(reads)))
        while column is not None:
            row_of[column] = came_from[column]
            column = column_of.get(came_from[column])
    return [row_of[column] for column in range(len(reads))]
