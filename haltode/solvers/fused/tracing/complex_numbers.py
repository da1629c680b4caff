"""Operators on complex tensors, decomposed into operators on their real and imaginary parts.

A part that is known to be zero is the integer 0, so a real factor costs two products and not four.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode._torch import tree_leaves, tree_map


class Parts(NamedTuple):
    real: Any
    imag: Any


def is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def _parts(z: Any) -> Parts:
    if isinstance(z, Parts):
        return z
    if isinstance(z, complex):
        return Parts(z.real or 0, z.imag or 0)
    return Parts(z.real, z.imag) if is_complex(z) else Parts(z, 0)


def _is_zero(part: Any) -> bool:
    return isinstance(part, int) and part == 0


def _sum(a: Any, b: Any, sign: int = 1) -> Any:
    if _is_zero(a) or _is_zero(b):
        return a if _is_zero(b) else b if sign > 0 else -b
    return a + b if sign > 0 else a - b


def _product(a: Any, b: Any, multiply: Callable[[Any, Any], Any] = lambda x, y: x * y) -> Parts:
    def term(x: Any, y: Any) -> Any:
        return 0 if _is_zero(x) or _is_zero(y) else multiply(x, y)

    (p, q), (r, s) = _parts(a), _parts(b)
    return Parts(_sum(term(p, r), term(q, s), -1), _sum(term(p, s), term(q, r)))


def _add(a: Any, b: Any, alpha: Any = 1) -> Parts:
    return Parts(*map(_sum, _parts(a), _product(b, alpha)))


def _add_product(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Parts:
    return _add(_product(c, beta), _product(a, b, torch.matmul), alpha)


def _divide(a: Any, b: Any) -> Parts:
    """The divisor is scaled first, so that its square neither overflows nor underflows."""
    real, imag = _parts(b)
    if not _is_zero(imag):
        size = abs(b).detach() if isinstance(b, Tensor) else abs(b)
        real, imag = real / size, imag / size
        a, real = _product(a, Parts(real, -imag)), (real * real + imag * imag) * size
    return Parts(*(part if _is_zero(part) else part / real for part in _parts(a)))


def _power(z: Any, exponent: Any) -> Any:
    if isinstance(exponent, float) and exponent == 0.5:
        return _square_root(z)
    if not isinstance(exponent, int | float) or exponent % 1 or not 0 < abs(exponent) <= 20:
        return NotImplemented
    if exponent < 0:
        return _power(_divide(1, z), -exponent)
    return _parts(z) if exponent == 1 else _product(_power(z, exponent - 1), z)


def _modulus(z: Tensor) -> Tensor:
    """As in torch, it has no slope at zero."""
    is_zero = (z.real == 0) & (z.imag == 0)
    return z.real.masked_fill(is_zero, 1).hypot(z.imag).masked_fill(is_zero, 0)


def _polar(modulus: Tensor, angle: Tensor) -> Parts:
    return Parts(modulus * angle.cos(), modulus * angle.sin())


def _square_root(z: Tensor) -> Parts:
    return _polar(z.abs().sqrt(), z.angle() / 2)


def _sign(z: Tensor) -> Parts:
    """As in torch, it is zero at zero, and has no slope there."""
    modulus = z.abs()
    return _divide(z, modulus.masked_fill(modulus == 0, torch.inf))


def _tanh(z: Tensor) -> Parts:
    """sinh z and cosh z are both divided by cosh(Re z), which would overflow."""
    ratio, cos, sin = z.real.tanh(), z.imag.cos(), z.imag.sin()
    return _divide(Parts(ratio * cos, sin), torch.complex(cos, ratio * sin))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": Parts,
    "polar": _polar,
    "clone": lambda z, **_: _parts(z),
    "_to_copy": lambda z, dtype=None, **_: NotImplemented if dtype == torch.bool else _parts(z),
    "copy": lambda z, source, non_blocking=False: _parts(source),
    "fill": lambda z, value: _parts(value),
    "zero": lambda z: Parts(0, 0),
    "_conj_physical": lambda z: Parts(z.real, -z.imag),
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _add(b, a, -alpha),
    "mul": _product,
    "div": _divide,
    "reciprocal": lambda z: _divide(1, z),
    "pow": _power,
    "abs": _modulus,
    "angle": lambda z: z.imag.atan2(z.real),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "log": lambda z: Parts(z.abs().log(), z.angle()),
    "sqrt": _square_root,
    "sgn": _sign,
    "sin": lambda z: Parts(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda z: Parts(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "sinh": lambda z: Parts(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin()),
    "cosh": lambda z: Parts(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin()),
    "tanh": _tanh,
    "addcmul": lambda c, a, b, value=1: _add(c, _product(a, b), value),
    "lerp": lambda a, b, weight: _add(a, _add(b, a, -1), weight),
    "linalg_vector_norm": lambda z, *args, **kwargs: torch.linalg.vector_norm(
        _modulus(z), *args, **kwargs
    ),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda a, b: _product(a, b, torch.matmul)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
}
# These treat the two parts alike, and neither affects the other.
_OF_EACH_PART = {"neg", "sum", "mean", "cumsum", "trace", "where", "masked_fill", "constant_pad_nd"}
_OF_EACH_PART |= {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed"}
_OF_EACH_PART |= {"index", "index_select", "gather", "index_put", "index_add"}


def in_parts(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The real and the imaginary part of the result, or `NotImplemented`."""
    if name in _FUNCTIONS:
        out = _FUNCTIONS[name](*args, **kwargs)
        return Parts(out, 0) if isinstance(out, Tensor) else out
    if name not in _OF_EACH_PART or any(map(is_complex, tree_leaves(kwargs))):
        return NotImplemented

    def part(x: Any, which: int) -> Any:
        if is_complex(x):
            return (x.real, x.imag)[which]
        is_real = isinstance(x, Tensor) and x.is_floating_point()
        return torch.zeros_like(x) if is_real and which else x

    real, imag = (list(tree_map(lambda x, i=i: part(x, i), args)) for i in range(2))
    if name in ("masked_fill", "constant_pad_nd") and args[2:] and not is_complex(args[2]):
        imag[2] = imag[2] if isinstance(imag[2], Tensor) else 0
    return Parts(operator(*real, **kwargs), operator(*imag, **kwargs))
