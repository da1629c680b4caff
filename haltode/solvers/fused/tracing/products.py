"""Matrix products and their relatives. A product with shared weights becomes a "linear" node."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from haltode.solvers.fused.program.graph import Scalars, UntraceableError
from haltode.solvers.fused.tracing.rearranging import cat, pad
from haltode.solvers.fused.tracing.rules import rule
from haltode.solvers.fused.tracing.scattering import combine_at
from haltode.solvers.fused.tracing.symbolic import Symbolic, common_mark

_MOST_WRITTEN_OUT = 40_000  # products of one sample's numbers, in one call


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
    marks = common_mark(weights.marks, -1)[..., None, :]
    if x.ndim == 2:
        return x.times_matrix(weights).in_rows(marks)
    alike = defaultdict(list)  # A stack often has the same few matrices for every row.
    for i, matrix in enumerate(weights.scalars):
        alike[matrix.tobytes()].append(i)
    elements = np.empty((*x.shape[:2], weights.shape[1]), np.int64)
    for places in alike.values():
        elements[places] = x[places].times_matrix(weights[places[0]]).elements
    return x.like(elements).in_rows(marks)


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
    axes = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        np.broadcast_to(option, axes).tolist()
        for option in (stride, padding, dilation, output_padding)
    )
    spans = [d * (size - 1) + 1 for d, size in zip(dilation, weight.shape[2:], strict=True)]

    def patches_of(images: Scalars) -> Scalars:
        """The axes are the batch, the place, the channel and the place within the patch."""
        windows = np.lib.stride_tricks.sliding_window_view(images, spans, tuple(range(-axes, 0)))
        every: Any = [slice(None, None, step) for step in (*stride, *dilation)]
        return np.moveaxis(windows[..., *every], 1, axes + 1).copy()

    # Each number of a patch is gathered by an instruction of its own, or nearly so.
    places_in_a_row = x.elements.size / x.graph.rows / math.prod(stride)
    x.graph.spend(places_in_a_row * math.prod(weight.shape[2:]))
    if not transposed:
        padded = pad(x, [side for side in reversed(padding) for _ in range(2)])
        patches = x.like(patches_of(padded.elements)).flatten(-axes - 1)
        return _grouped_linear(patches, weight.flatten(1).chunk(groups), bias).movedim(-1, 1)
    # Each place gives a whole patch of the result, and the patches are added where they overlap.
    matrices = [part.transpose(0, 1) for part in weight.flatten(1).chunk(groups)]
    patches = _grouped_linear(x.movedim(1, -1), matrices, None)
    sizes = (np.array(x.shape[2:]) - 1) * stride + spans + output_padding
    start = x.lift(0) if bias is None else bias.reshape(-1, *[1] * axes)
    out = start.expand(x.shape[0], weight.shape[1] * groups, *sizes.tolist())
    places = patches_of(np.arange(out.elements.size).reshape(out.shape))
    out = combine_at(out, places[:, *map(slice, x.shape[2:])], patches, "sum")
    return pad(out, [-side for side in reversed(padding) for _ in range(2)])


def _grouped_linear(x: Symbolic, matrices: Sequence[Symbolic], bias: Symbolic | None) -> Symbolic:
    biases = [None] * len(matrices) if bias is None else bias.chunk(len(matrices))
    parts = zip(x.chunk(len(matrices), -1), matrices, biases, strict=True)
    return cat([linear(*part) for part in parts], -1)
