"""Matrix products and their relatives. A product with shared weights becomes a "linear" node."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.rearranging import cat, pad, stack
from haltode.solvers.fused.tracing.rules import rule
from haltode.solvers.fused.tracing.symbolic import Symbolic, common_mark

_MOST_WRITTEN_OUT = 40_000  # products of one sample's numbers, in one call
_LARGEST_SYSTEM = 8


@rule("mm bmm")
def matmul(a: Symbolic, b: Symbolic) -> Symbolic:
    """Of two matrices, or of two stacks of them."""
    rows, columns = a, b.transpose(-1, -2)
    if (columns.scalars <= 0).all():
        return _times_shared(rows, columns)
    if (rows.scalars <= 0).all():
        return _times_shared(columns, rows).transpose(-1, -2)
    if math.prod((*a.shape, b.shape[-1])) > a.graph.rows * _MOST_WRITTEN_OUT:
        raise UntraceableError("multiplies large matrices that both depend on the sample")
    return (rows[..., :, None, :] * columns[..., None, :, :]).sum_of_last_axis()


def _times_shared(x: Symbolic, weights: Symbolic) -> Symbolic:
    """x weightsᵀ. Shared numbers have the marks of rows if they were repeated for the batch."""
    if x.ndim > 2:
        return stack([_times_shared(x[i], weights[i]) for i in range(x.shape[0])])
    marks = common_mark(weights.marks, -1)
    return x.times_matrix(weights).in_rows(marks)


@rule("mv dot")
def times_vector(a: Symbolic, b: Symbolic) -> Symbolic:
    return matmul(a.reshape(-1, b.shape[0]), b[:, None]).reshape(a.shape[:-1])


def linear(x: Symbolic, weight: Symbolic, bias: Symbolic | None = None) -> Symbolic:
    plain_bias = bias is None or (bias.is_shared and bias.shape == weight.shape[:1])
    if weight.is_shared and plain_bias:
        return x.times_matrix(weight, bias)
    product = matmul(x.reshape(-1, x.shape[-1]), weight.transpose(0, 1))
    product = product.reshape(x.shape[:-1] + weight.shape[:1])
    return product if bias is None else product + bias


@rule("addmm baddbmm addmv")
def add_product(c: Symbolic, a: Symbolic, b: Symbolic, beta: float, alpha: float) -> Symbolic:
    if b.ndim == 2 and alpha == beta == 1:
        return linear(a, b.transpose(0, 1), c)
    product = (times_vector if b.ndim == 1 else matmul)(a, b) * alpha
    return c * beta + product if beta else product


@rule("_trilinear")
def bilinear(a: Symbolic, weight: Symbolic, b: Symbolic, *axes: Any) -> Symbolic:
    if axes[:4] != ([1, 3], [0], [1, 2], [2, 3]):  # Those are what `F.bilinear` passes.
        raise UntraceableError("uses the operation `_trilinear`")
    halfway = linear(b, weight.flatten(0, 1)).reshape(-1, *weight.shape[:2])
    return (halfway * a[:, None]).sum_of_last_axis()


@rule("linalg_cross")
def cross(a: Symbolic, b: Symbolic, dim: int) -> Symbolic:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


@rule("convolution")
def convolve(
    x: Symbolic,
    weight: Symbolic,
    bias: Symbolic | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Symbolic:
    """For small ones, such as the stencil of a PDE: a linear layer on the patch at each place."""
    if transposed:
        raise UntraceableError("uses a transposed convolution")
    axes = weight.ndim - 2
    stride, padding, dilation = (
        np.broadcast_to(option, axes).tolist() for option in (stride, padding, dilation)
    )
    spans = [d * (size - 1) + 1 for d, size in zip(dilation, weight.shape[2:], strict=True)]
    padded = pad(x, [side for side in reversed(padding) for _ in range(2)]).elements
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(-axes, 0)))
    every: Any = [slice(None, None, step) for step in (*stride, *dilation)]
    picked = windows[..., *every]
    patches = x.like(np.moveaxis(picked, -2 * axes - 1, -axes - 1).copy()).flatten(-axes - 1)
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = zip(patches.chunk(groups, -1), weight.flatten(1).chunk(groups), biases, strict=True)
    return cat([linear(*part) for part in parts], -1).movedim(-1, -axes - 1)


@rule("_linalg_solve_ex")
def solve_system(a: Symbolic, b: Symbolic, left: bool = True, check_errors: bool = False) -> Any:
    """For small systems, such as a mass matrix: Gauss–Jordan elimination with partial pivoting."""
    size = a.shape[-1]
    if not left:
        raise UntraceableError("solves a linear system from the right")
    if size > _LARGEST_SYSTEM:
        raise UntraceableError(f"solves a linear system of more than {_LARGEST_SYSTEM} equations")
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _eliminate(a, b[..., None])[..., 0]
    return _eliminate(a, b)


def _eliminate(a: Symbolic, b: Symbolic) -> Symbolic:
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = cat([x.expand(leading + x.shape[-2:]) for x in (a, b)], -1).unbind(-2)
    for j in range(len(rows)):  # Each round takes the first column off every row.
        for i in range(j + 1, len(rows)):
            swap = rows[i][..., :1].abs() > rows[j][..., :1].abs()
            rows[i], rows[j] = swap.choose(rows[j], rows[i]), swap.choose(rows[i], rows[j])
        pivot = rows[j][..., 1:] / rows[j][..., :1]
        rows = [
            pivot if i == j else row[..., 1:] - row[..., :1] * pivot for i, row in enumerate(rows)
        ]
    return stack(rows, -2)


@rule("linalg_inv_ex")
def invert(a: Symbolic, check_errors: bool) -> Symbolic:
    identity = a.lift(1).expand(a.shape[-1]).diag_embed()
    return solve_system(a, identity.expand(a.shape))
