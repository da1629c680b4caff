"""Pooling and interpolation, which treat every image of a batch and every channel alike.

torch's own kernel, run on each image of a basis, shows which entries make up each result and with
what weights. So no rule here knows of strides, padding, corners or antialiasing.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.rearranging import groups_by_size, literals
from haltode.solvers.fused.tracing.reductions import first_extreme
from haltode.solvers.fused.tracing.rules import RuleKind, add_rule
from haltode.solvers.fused.tracing.symbolic import MixesRowsError, Symbolic

Kernel = Callable[[Tensor], Tensor]
_LARGEST_IMAGE = 4096
_WORK_OF_A_PROBE = 1e-4  # for each entry of the basis and of its results, as in `Graph.spend`


def _matrix(x: Symbolic, kernel: Kernel, axes: int) -> NDArray[np.float64]:
    """Its rows are the entries of one result, and its columns those of one image."""
    size = math.prod(x.shape[-axes:])
    if size > _LARGEST_IMAGE:
        raise UntraceableError(f"pools or interpolates more than {_LARGEST_IMAGE} numbers at once")
    x.graph.spend(size * size * _WORK_OF_A_PROBE)
    results = kernel(torch.eye(size).view(size, 1, *x.shape[-axes:]))
    x.graph.spend(results.numel() * _WORK_OF_A_PROBE)
    return results.reshape(size, -1).T.double().numpy()


def _images(x: Symbolic, axes: int) -> Symbolic:
    images = x.flatten(-axes)
    if images.has_rows_along_last_axis:
        raise MixesRowsError
    return images


def _weighted_sums(axes: int, x: Symbolic, kernel: Kernel) -> Symbolic:
    """Only the terms that have a weight are summed, so that an infinity stays where it is."""
    matrix, images = _matrix(x, kernel, axes), _images(x, axes)
    out = np.zeros((*images.shape[:-1], len(matrix)), np.int64)
    for results, members in groups_by_size(*matrix.nonzero()):
        terms, weights = images[..., members], matrix[results[:, None], members]
        if (weights != weights[:, :1]).any():
            sums = (terms * literals(x, weights)).sum_of_last_axis()
        else:
            sums = terms.sum_of_last_axis() if members.shape[1] > 1 else terms[..., 0]
            sums = sums if (weights == 1).all() else sums * literals(x, weights[:, 0])
        out[..., results] = sums.elements
    return x.like(out)


def _maxima(axes: int, x: Symbolic, kernel: Kernel) -> list[Symbolic]:
    """The first greatest entry of each window, and its place in the image."""
    matrix, images = _matrix(x, kernel, axes), _images(x, axes)
    if (matrix.max(1) != 1).any():
        raise UntraceableError("pools over a window that has only padding")
    out = np.zeros((2, *images.shape[:-1], len(matrix)), np.int64)
    for results, members in groups_by_size(*matrix.nonzero()):
        found = first_extreme("maximum", images[..., members], literals(x, members))
        out[..., results] = [part.elements for part in found]
    return [x.like(part) for part in out]


_LINEAR = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d "
    "_upsample_bilinear2d_aa avg_pool2d _adaptive_avg_pool2d",
    3: "upsample_nearest3d upsample_trilinear3d avg_pool3d _adaptive_avg_pool3d",
}
for _axes, _names in _LINEAR.items():
    add_rule(_names, partial(_weighted_sums, _axes), RuleKind.PROBING)
for _axes in (2, 3):  # torch pools along one axis as along two.
    _names = f"max_pool{_axes}d_with_indices adaptive_max_pool{_axes}d"
    add_rule(_names, partial(_maxima, _axes), RuleKind.PROBING)
