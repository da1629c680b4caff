"""Factorisations of small matrices, such as a mass matrix or a covariance, written out.

As LAPACK's do, they give an `info`: the first pivot that fails, counted from 1, or else 0.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltode.solvers.fused.program.graph import ZERO, UntraceableError
from haltode.solvers.fused.tracing.rearranging import cat, literals, places_along, stack
from haltode.solvers.fused.tracing.reductions import first_extreme, fold, norm, total
from haltode.solvers.fused.tracing.rules import rule
from haltode.solvers.fused.tracing.symbolic import Symbolic

_LARGEST_SYSTEM = 16
_LARGEST_BY_MINORS = 4


def _check_size(size: int) -> None:
    if size > _LARGEST_SYSTEM:
        raise UntraceableError(f"factorises a matrix of more than {_LARGEST_SYSTEM} rows")


def _size(a: Symbolic) -> int:
    if a.shape[-2] != a.shape[-1]:
        raise UntraceableError("factorises a matrix that is not square")
    _check_size(a.shape[-1])
    return a.shape[-1]


def _transposed(a: Symbolic) -> Symbolic:
    return a.transpose(-1, -2)


def _diagonal(a: Symbolic) -> Symbolic:
    return a.like(a.elements.diagonal(0, -2, -1).copy())


def _identity(a: Symbolic) -> Symbolic:
    return literals(a, np.eye(a.shape[-1]))


def _info(fails: Symbolic, check_errors: bool) -> Symbolic:
    info = fails.lift(0)
    for i in reversed(range(fails.shape[-1])):
        info = fails[..., i].choose(i + 1, info)
    if check_errors:
        info.eq(0).require()
    return info


@rule("linalg_cholesky_ex")
def cholesky(a: Symbolic, upper: bool, check_errors: bool) -> tuple[Symbolic, Symbolic]:
    size, a = _size(a), _transposed(a) if upper else a
    # torch reads one triangle, but shares its gradient with the other.
    rest = a.detach().with_slope(a, 0.5).with_slope(_transposed(a), 0.5)
    factor, pivots = np.zeros(a.shape, np.int64), []
    for j in range(size):
        column = rest[..., j:, j]
        for k in range(j):
            column = column - a.like(factor[..., j:, k]) * a.like(factor[..., j, k, None])
        pivots.append(column[..., 0])
        root = column[..., :1].sqrt()
        factor[..., j:, j] = cat([root, column[..., 1:] / root], -1).elements
    lower = a.like(factor)
    return _transposed(lower) if upper else lower, _info(
        (stack(pivots, -1) > 0).eq(0), check_errors
    )


@rule("linalg_solve_triangular")
def solve_triangular(
    a: Symbolic, b: Symbolic, upper: bool, left: bool = True, unitriangular: bool = False
) -> Symbolic:
    if not left:
        a, b = _transposed(a), _transposed(b)
        return _transposed(solve_triangular(a, b, not upper, True, unitriangular))
    if upper:
        return solve_triangular(a.flip(-1, -2), b.flip(-2), False, True, unitriangular).flip(-2)
    rows = []
    for j in range(a.shape[-1]):  # Each round takes the first row off `b`.
        row = b[..., :1, :] if unitriangular else b[..., :1, :] / a[..., j, j, None, None]
        b = b[..., 1:, :] - a[..., j + 1 :, j, None] * row
        rows.append(row.expand(*b.shape[:-2], 1, -1))
    return cat(rows, -2)


@rule("cholesky_solve")
def cholesky_solve(b: Symbolic, factor: Symbolic, upper: bool) -> Symbolic:
    lower = _transposed(factor) if upper else factor
    return solve_triangular(_transposed(lower), solve_triangular(lower, b, False), True)


@rule("cholesky_inverse")
def cholesky_inverse(factor: Symbolic, upper: bool) -> Symbolic:
    _diagonal(factor).ne(0).require()
    return cholesky_solve(_identity(factor), factor, upper)


def _exchanged(a: Symbolic, j: int, other: Symbolic) -> Symbolic:
    """With the row j in the place of the row `other`, which is not before it, and the reverse."""
    is_other = other[..., None, None].eq(places_along(a, -2)[j + 1 :, None])
    row = a[..., j : j + 1, :]
    later = is_other.choose(row, a[..., j + 1 :, :])
    for i in range(later.shape[-2]):
        row = is_other[..., i, None, :].choose(a[..., j + 1 + i, None, :], row)
    return cat([x.expand(*later.shape[:-2], -1, -1) for x in (a[..., :j, :], row, later)], -2)


@rule("linalg_lu_factor_ex")
def lu_factor(a: Symbolic, pivot: bool = True, check_errors: bool = False) -> list[Symbolic]:
    """By elimination with partial pivoting. The pivots' rows are counted from 1."""
    size, rows = _size(a), []
    a = a.clone()
    for j in range(size):
        _, best = first_extreme("maximum", a[..., j:, j].abs(), places_along(a)[j:])
        rows.append(best + 1)
        a = _exchanged(a, j, best)
        divisor = a[..., j, j, None, None]
        multipliers = a[..., j + 1 :, j, None] / divisor.choose(divisor, 1)
        rest = a[..., j + 1 :, j + 1 :] - multipliers * a[..., j, None, j + 1 :]
        a.elements[..., j + 1 :, j:] = cat([multipliers, rest], -1).elements
    return [a, stack(rows, -1), _info(_diagonal(a).eq(0), check_errors)]


@rule("linalg_lu_solve")
def lu_solve(
    factors: Symbolic, pivots: Symbolic, b: Symbolic, left: bool = True, adjoint: bool = False
) -> Symbolic:
    if not left:
        return _transposed(lu_solve(factors, pivots, _transposed(b), True, not adjoint))
    exchanges = [(j, pivots[..., j] - 1) for j in range(factors.shape[-1] - 1)]
    if adjoint:
        b = solve_triangular(_transposed(factors), b, False)
        b = solve_triangular(_transposed(factors), b, True, unitriangular=True)
    for j, other in reversed(exchanges) if adjoint else exchanges:
        b = _exchanged(b, j, other)
    if adjoint:
        return b
    return solve_triangular(factors, solve_triangular(factors, b, False, unitriangular=True), True)


@rule("linalg_lu")
def lu(a: Symbolic, pivot: bool) -> list[Symbolic]:
    (factors, pivots, _), order = lu_factor(a), _identity(a)
    for j in range(a.shape[-1]):
        order = _exchanged(order, j, pivots[..., j] - 1)
    return [_transposed(order), factors.tril(-1) + _identity(a), factors.triu()]


@rule("linalg_qr")
def qr(a: Symbolic, mode: str) -> list[Symbolic]:
    """By Householder's reflections, applied to the identity too, with LAPACK's signs."""
    *leading, rows, columns = a.shape
    _check_size(max(rows, columns))
    rest = cat([a, literals(a, np.eye(rows)).expand(*leading, -1, -1)], -1)
    done = []
    for j in range(min(rows, columns)):  # Each round takes the first row off `rest`.
        column = rest[..., j, None]
        length = norm(column, 2, -2, True).copysign(column[..., :1, :])
        length.ne(0).require()
        head = column[..., :1, :] + length
        normal = cat([head, column[..., 1:, :]], -2)
        reflected = rest - normal * (total(normal * rest, -2, True) / head / length)
        # LAPACK does not reflect a column that has only zeros below the diagonal.
        below = total(column[..., 1:, :].ne(0), -2, True)
        done.append(below.choose(reflected[..., :1, :], -reflected[..., :1, :]))
        rest = reflected[..., 1:, :]
    both = cat([*done, rest] if mode == "complete" else done, -2)
    q = _transposed(both[..., columns:])
    return [q.flatten()[:0] if mode == "r" else q, both[..., :columns].triu()]


@rule("_linalg_solve_ex")
def solve(a: Symbolic, b: Symbolic, left: bool, check_errors: bool) -> list[Symbolic | None]:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b[..., None] if is_vector else b
    if left and a.shape[-1] > _LARGEST_SYSTEM:
        x, info = _solve_by_blocks(a, b, check_errors)
        return [x, None, None, info]
    factors, pivots, info = lu_factor(a, check_errors=check_errors)
    return [lu_solve(factors, pivots, b, left), factors, pivots, info]


def _solve_by_blocks(a: Symbolic, b: Symbolic, check_errors: bool) -> tuple[Symbolic, Symbolic]:
    """A larger matrix may have zeros that make it block triangular, as a DAE's Jacobian often has.

    The `info` is that of some block that is singular.
    """
    size = a.shape[-1]
    reads = np.logical_or.reduce(_may_be_nonzero(a).reshape(-1, size, size))
    blocks = _triangular_blocks(reads)
    _check_size(max(map(len, blocks)))
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x, info = b.expand(*leading, -1, -1).clone(), a.lift(0)
    for block in blocks:
        rows, rest = a[..., block, :], x[..., block, :]
        for j in np.setdiff1d(reads[block].any(0).nonzero()[0], block):
            rest = rest - rows[..., j, None] * x[..., j, None, :]
        factors, pivots, own = lu_factor(rows[..., block], check_errors=check_errors)
        x.elements[..., block, :] = lu_solve(factors, pivots, rest).elements
        info = own.choose(own, info)
    return x, info


def _may_be_nonzero(a: Symbolic) -> NDArray[np.bool_]:
    def is_nonzero(line: tuple[int, ...]) -> bool:
        (scalar,) = line
        while (node := a.graph.node(scalar)).operation == "detach":
            (scalar,) = node.operands
        return scalar != ZERO

    return a[..., None].once_each(is_nonzero) != 0


def _triangular_blocks(reads: NDArray[np.bool_]) -> list[list[int]]:
    """The strongly connected components of a pattern, each after those that it reads."""
    reaches = reads | np.eye(len(reads), dtype=bool)
    for k in range(len(reads)):  # Warshall's transitive closure.
        reaches[reaches[:, k]] |= reaches[k]
    leaders = (reaches & reaches.T).argmax(1)
    in_order = sorted(set(leaders.tolist()), key=lambda i: reaches[i].sum())
    return [(leaders == i).nonzero()[0].tolist() for i in in_order]


@rule("linalg_inv_ex")
def invert(a: Symbolic, check_errors: bool) -> list[Symbolic]:
    factors, pivots, info = lu_factor(a, check_errors=check_errors)
    return [lu_solve(factors, pivots, _identity(a)), info]


def _parity(pivots: Symbolic) -> Symbolic:
    return fold("mul", pivots.eq(places_along(pivots) + 1).choose(1, -1))


def _by_minors(a: Symbolic) -> Symbolic:
    """Laplace's expansion, whose derivatives hold at a singular matrix too."""

    @cache
    def minor(columns: tuple[int, ...]) -> Symbolic:
        row = a[..., -len(columns), :]
        if len(columns) == 1:
            return row[..., columns[0]]
        out = row[..., columns[0]] * minor(columns[1:])
        for i in range(1, len(columns)):
            term = row[..., columns[i]] * minor(columns[:i] + columns[i + 1 :])
            out = out - term if i % 2 else out + term
        return out

    return minor(tuple(range(a.shape[-1])))


@rule("_linalg_det")
def determinant(a: Symbolic) -> list[Any]:
    factors, pivots, _ = lu_factor(a)
    if a.shape[-1] <= _LARGEST_BY_MINORS:
        return [_by_minors(a), factors, pivots]
    _diagonal(factors)[..., :-1].ne(0).require()  # Elimination has no derivative past a zero.
    return [fold("mul", _diagonal(factors)) * _parity(pivots), factors, pivots]


@rule("_linalg_slogdet")
def log_determinant(a: Symbolic) -> list[Symbolic]:
    factors, pivots, _ = lu_factor(a)
    diagonal = _diagonal(factors)
    sign = fold("mul", diagonal.sign()) * _parity(pivots)
    return [sign, diagonal.abs().log().sum_of_last_axis(), factors, pivots]
