"""The linear algebra that turns M y′ = f into a semi-explicit system.

Let A = M[I, C] be a largest nonsingular block, with J the other rows and F the other columns. Then
M[I] = A [1 N] and M[J] = K M[I]. In the variables x = y[C] + N y[F] and z = y[F],

    x′ = A⁻¹ f[I],    0 = f[J] − K f[I].

The inverse of a large sparse A is dense. There x = M[I] y and x′ = f[I] instead, and the state gets
a *copy* of y[C], which the field reads and which 0 = x − M[I] y determines.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltode import _torch

_ROUNDINGS = 16  # that an entry of a small M may be off by, before it counts as more than noise
_MOST_FILL = 8  # The inverse of A may have so many times as many entries as A.


class Pivots(NamedTuple):
    rows: list[int]  # I, in the order of their columns
    columns: list[int]  # C
    other_rows: list[int]  # J
    other_columns: list[int]  # F


class Matrices(NamedTuple):
    """Square matrices or diagonals; None is the identity. x takes the places C, and z those F."""

    into: Tensor | None  # y → (x, z)
    back: Tensor | None  # (x, z) → y
    equations: Tensor | None  # f → (x′, g)


class LinearMap:
    """A constant matrix, applied so that a trace shows the zeros of its sparse rows."""

    def __init__(self, matrix: Tensor | None, is_implicit: bool) -> None:
        self._is_implicit = is_implicit
        self._matrix, self._places, self._dense = matrix, None, None
        if matrix is not None and matrix.ndim == 2:
            is_dense = 2 * matrix.count_nonzero(1) > len(matrix)
            if is_dense.any():
                self._dense = is_dense.nonzero()[:, 0], matrix[is_dense]
            self._places = matrix.masked_fill(is_dense[:, None], 0).nonzero(as_tuple=True)
            self._matrix = matrix[self._places]

    def __call__(self, y: Tensor, variation: Tensor | None = None) -> Tensor:
        """`variation` is the matrix less its value, as `Reduction.variations` gives it."""
        if self._matrix is None:
            out = y
        elif self._places is None:
            out = y * self._matrix
        else:
            out, (rows, columns) = torch.zeros_like(y), self._places
            if len(rows):
                out = out.index_add(1, rows, y[:, columns] * self._matrix)
            if self._dense is not None:
                out = out.index_add(1, self._dense[0], y @ self._dense[1].T)
        if variation is None:
            return out
        # An entry that is zero has a derivative too, so this term is dense. An implicit method
        # needs ∂/∂y sparse, and has no second derivatives, which are all that detaching changes.
        y = y.detach() if self._is_implicit else y
        return out + (y * variation if variation.ndim == 1 else y @ variation.T)


@dataclass(frozen=True)
class Reduction:
    pivots: Pivots
    has_copy: bool
    matrices: Matrices  # in float64, on the CPU
    into: LinearMap
    back: LinearMap
    equations: LinearMap

    @property
    def keeps_variables(self) -> bool:
        """Whether the state is still y, with no algebraic entry."""
        return not (self.has_copy or self.pivots.other_columns)

    def variations(self, mass: Tensor, like: Tensor) -> dict[str, Tensor]:
        """Zeros that carry each matrix's derivative, for the changes of M that keep its rank."""
        if not (_torch.tangent_of(mass) is not None or _needs_gradient(mass)):
            return {}
        matrices = _matrices(mass.to("cpu", torch.float64), self.pivots, self.has_copy)
        return {
            name: (x - x.detach()).to(like.device, like.dtype)
            for name, x in matrices._asdict().items()
            if x is not None and _torch.is_tracked(x)
        }


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def reduction_of(mass: Tensor, like: Tensor, is_implicit: bool) -> Reduction:
    """Only an implicit method can solve for a copy."""
    resolution = max(torch.finfo(x.dtype).eps for x in (mass, like))
    numbers = mass.detach().to("cpu", torch.float64).clone().numpy().tobytes()
    return _reduction(numbers, mass.shape, resolution, is_implicit, like.dtype, like.device)


@lru_cache(maxsize=4)
def _reduction(
    numbers: bytes,
    shape: torch.Size,
    resolution: float,
    is_implicit: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Reduction:
    values = np.frombuffer(numbers).reshape(shape).copy()
    if values.ndim == 2 and np.count_nonzero(values) == np.count_nonzero(values.diagonal()):
        values = values.diagonal().copy()
    tolerance = _ROUNDINGS * math.sqrt(len(values)) * resolution
    mass, pivots = torch.from_numpy(values), _find_pivots(values, tolerance)
    matrices = _matrices(mass, pivots, False, tolerance)
    assert matrices.equations is not None
    inverse = matrices.equations[pivots.columns]
    has_copy = is_implicit and bool(inverse.count_nonzero() > _MOST_FILL * mass.count_nonzero())
    if has_copy:
        matrices = _matrices(mass, pivots, True, tolerance)
    maps = (LinearMap(x if x is None else x.to(device, dtype), is_implicit) for x in matrices)
    return Reduction(pivots, has_copy, matrices, *maps)


def _find_pivots(mass: NDArray[np.float64], tolerance: float) -> Pivots:
    if mass.ndim == 1:
        row_of = {i: i for i in mass.nonzero()[0].tolist()}
    else:
        row_of = _eliminate(mass, tolerance)
    columns, everything = sorted(row_of), set(range(len(mass)))
    rows = [row_of[column] for column in columns]
    return Pivots(rows, columns, sorted(everything - set(rows)), sorted(everything - set(columns)))


def _eliminate(mass: NDArray[np.float64], tolerance: float) -> dict[int, int]:
    """The row of each column that has a pivot. Rook pivoting keeps K and N small.

    Each row and each column is judged on its own scale, so that farads may stand beside henries.
    """
    largest = np.abs(mass).max(1, keepdims=True)
    rest = mass / np.where(largest > 0, largest, 1)
    noise = tolerance * np.abs(rest).max(0)
    row_of = {}
    for first in range(len(rest)):
        while rest[:, first].any():
            row, column = _rook_pivot(rest, first)
            row_of[column] = row
            # The pivot's own row is among these, and becomes zero.
            rows, columns = rest[:, column].nonzero()[0], rest[row].nonzero()[0]
            multipliers = rest[rows, column] / rest[row, column]
            block = rest[np.ix_(rows, columns)] - np.outer(multipliers, rest[row, columns])
            rest[np.ix_(rows, columns)] = np.where(np.abs(block) > noise[columns], block, 0)
    return row_of


def _rook_pivot(rest: NDArray[np.float64], column: int) -> tuple[int, int]:
    """An entry that is the largest of both its row and its column."""
    while True:
        row = int(np.abs(rest[:, column]).argmax())
        best = int(np.abs(rest[row]).argmax())
        if abs(rest[row, best]) <= abs(rest[row, column]):
            return row, column
        column = best


def _matrices(mass: Tensor, pivots: Pivots, has_copy: bool, tolerance: float = 0) -> Matrices:
    """The entries of K and N that rounding by `tolerance` would explain are made zero."""
    if mass.ndim == 1:
        return Matrices(None, None, 1 / torch.where(mass == 0, 1, mass))
    rows, columns, other_rows, other_columns = pivots
    identity = torch.eye(len(mass), dtype=mass.dtype, device=mass.device)
    scale = 1 / mass.detach()[rows].abs().amax(1, keepdim=True)  # Then x is about as large as y.
    scaled, selected = scale * mass[rows], scale * identity[rows]
    block = scaled[:, columns]
    inverse = torch.linalg.inv(block)

    def with_rows(of_x: Tensor, of_z: Tensor) -> Tensor:
        return torch.cat([of_x, of_z])[np.argsort(columns + other_columns)]

    residuals, coupling = identity[other_rows], identity[:0]
    if other_rows:
        k = _solution(block.T, inverse.T, mass[other_rows][:, columns].T, tolerance).T
        n = _solution(block, inverse, scaled[:, other_columns], tolerance)
        residuals, coupling = residuals - k @ selected, n @ identity[other_columns]
    free = identity[other_columns]
    if has_copy:
        back = inverse @ identity[columns]
        back = with_rows(back - coupling if other_rows else back, free)
        return Matrices(with_rows(scaled, free), back, with_rows(selected, residuals))
    equations = with_rows(inverse @ selected, residuals)
    if not other_rows:
        return Matrices(None, None, equations)
    into, back = (with_rows(identity[columns] + sign * coupling, free) for sign in (1, -1))
    return Matrices(into, back, equations)


def _solution(a: Tensor, inverse: Tensor, b: Tensor, tolerance: float) -> Tensor:
    """Of a x = b, with a zero for what is within the componentwise bound on its error."""
    x = inverse @ b
    if not (tolerance and x.numel()):
        return x
    error = tolerance * inverse.abs() @ (a.abs() @ x.abs() + b.abs())
    return x.where(x.abs() > error.minimum(tolerance * x.abs().amax(0)), 0)
