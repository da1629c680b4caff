"""Discrete Fourier transforms, as a product with the transform's matrix along each axis.

A complex tensor comes with a first axis of two, for its parts, which `dim` does not count.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.tracing.rearranging import literals
from haltode.solvers.fused.tracing.rules import rule
from haltode.solvers.fused.tracing.symbolic import Symbolic

_LONGEST = 512


def _matrix(size: int, normalisation: int, forward: bool) -> NDArray[np.float64]:
    """Its axes are the result's part and entry, and then the operand's."""
    if size > _LONGEST:
        raise UntraceableError(f"takes the Fourier transform of more than {_LONGEST} numbers")
    steps = np.arange(size)
    roots = np.exp((-2j if forward else 2j) * np.pi * steps / size)
    roots = np.where(4 * steps % size, roots, roots.round()) / size ** (normalisation / 2)
    entries = roots[np.outer(steps, steps) % size]
    return np.array([[entries.real, -entries.imag], [entries.imag, entries.real]]).swapaxes(1, 2)


def _along(x: Symbolic, axis: int, matrix: NDArray[np.float64]) -> Symbolic:
    """All the real parts come before the imaginary ones, so that each makes one run."""
    parts, entries, *_ = matrix.shape
    lines = x.movedim((0, axis + 1), (-2, -1)).flatten(-2)
    out = lines.times_matrix(literals(x, matrix.reshape(parts * entries, -1)))
    return out.reshape(*out.shape[:-1], parts, entries).movedim((-2, -1), (0, axis + 1))


@rule("_fft_c2c")
def complex_to_complex(
    x: Symbolic, dim: Sequence[int], normalisation: int, forward: bool
) -> Symbolic:
    for axis in dim:
        x = _along(x, axis, _matrix(x.shape[axis + 1], normalisation, forward))
    return x


@rule("_fft_r2c")
def real_to_complex(x: Symbolic, dim: Sequence[int], normalisation: int, half: bool) -> Symbolic:
    size = x.shape[dim[-1]]
    matrix = _matrix(size, normalisation, True)[:, : size // 2 + 1 if half else size, :1]
    return complex_to_complex(_along(x[None], dim[-1], matrix), dim[:-1], normalisation, True)


@rule("_fft_c2r")
def complex_to_real(x: Symbolic, dim: Sequence[int], normalisation: int, size: int) -> Symbolic:
    kept = np.arange(size // 2 + 1)
    x = complex_to_complex(x.narrow(dim[-1] + 1, 0, len(kept)), dim[:-1], normalisation, False)
    # Every mode but the first and Nyquist's stands for its conjugate too.
    matrix = _matrix(size, normalisation, False)[:1, ..., kept] * np.where(2 * kept % size, 2, 1)
    return _along(x, dim[-1], matrix)[0]
