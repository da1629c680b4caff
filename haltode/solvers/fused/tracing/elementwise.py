"""torch's elementwise operators, in terms of the kernel's operations.

Where a function has a kink, its rule has the derivative there that torch chooses.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from haltode.solvers.fused.program.graph import UntraceableError
from haltode.solvers.fused.program.operations import OPERATIONS
from haltode.solvers.fused.tracing.rules import RuleKind, add_rule, first_symbolic, is_number
from haltode.solvers.fused.tracing.symbolic import Symbolic


def _operation(name: str) -> Callable[..., Symbolic]:
    return lambda *operands: first_symbolic(*operands).apply(name, *operands)


def _divide(a: Any, other: Any, rounding_mode: str | None = None) -> Symbolic:
    if rounding_mode != "floor":
        return (a / other).trunc() if rounding_mode == "trunc" else a / other
    # By way of the remainder, which is exact, as torch does.
    rest, quotient = _operation("fmod")(a, other), a / other
    whole = ((a - rest) / other - (rest.sign() * other < 0)).round()
    return rest.lift(other).eq(0).choose(quotient, whole.copysign(quotient)).detach()


def _remainder(a: Any, other: Any) -> Symbolic:
    rest = _operation("fmod")(a, other)
    return (rest.sign() * other < 0).choose(rest + other, rest)


def _power(base: Any, exponent: Any) -> Symbolic:
    """A small, fixed, whole or half exponent takes only products and a square root."""
    if isinstance(exponent, Symbolic) or not abs(exponent) <= 20 or exponent % 0.5:
        return _operation("pow")(base, exponent)
    if exponent < 0:
        return _power(1 / base, -exponent)
    if exponent in (0, 1):
        return base if exponent else base.apply("where", base, 1, 1)
    if exponent % 1:
        root = base.sqrt() if exponent == 0.5 else base.apply("sqrt_cubed", base)
        return root if exponent < 2 else root * _power(base, exponent - 1.5)
    half = _power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _clamp(x: Symbolic, min: Any = None, max: Any = None) -> Symbolic:
    def bounded(x: Symbolic, beyond: Symbolic, bound: Any) -> Symbolic:
        may_be_nan = isinstance(bound, Symbolic) or math.isnan(bound)
        return (beyond + x.lift(bound).isnan() if may_be_nan else beyond).choose(bound, x)

    x = x if min is None else bounded(x, x < min, min)
    return x if max is None else bounded(x, x > max, max)


def _clamp_to_numbers(x: Symbolic, min: Any = None, max: Any = None) -> Symbolic:
    """As from torch 2.14 on, with no slope on a bound."""
    for bound in (min, max):
        x = x if bound is None else x.eq(bound).choose(x.detach(), x)
    return _clamp(x, min, max)


def _clamp_to_tensors(x: Symbolic, min: Any = None, max: Any = None) -> Symbolic:
    """As from torch 2.14 on, where a bound shares the gradient of a tie."""
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _lerp(start: Symbolic, end: Symbolic, weight: Any) -> Symbolic:
    """From the nearer end, so that both ends are exact."""
    weight, change = start.lift(weight), end - start
    return (weight.abs() < 0.5).choose(start + weight * change, end - change * (1 - weight))


def _hardtanh(x: Symbolic, min_val: Any = -1.0, max_val: Any = 1.0) -> Symbolic:
    return (x <= min_val).choose(min_val, (x >= max_val).choose(max_val, x))


def _softplus(x: Symbolic, beta: Any = 1, threshold: Any = 20) -> Symbolic:
    scaled = x * beta
    smooth = x.apply("softplus", scaled) / beta
    return smooth if is_number(threshold, 20) else (scaled > threshold).choose(x, smooth)


def _elu(x: Symbolic, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Symbolic:
    if not is_number(input_scale, 1):
        below = ((x > 0).choose(0, x) * input_scale).expm1()
        return (x > 0).choose(x, alpha * below) * scale
    elu = x.apply("elu", x)
    return (elu if is_number(alpha, 1) else (x > 0).choose(x, alpha * elu)) * scale


def _gelu(x: Symbolic, approximate: str = "none") -> Symbolic:
    if approximate == "none":
        return x.apply("gelu", x)
    return x * (x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi))).sigmoid()


def _leaky_relu(x: Symbolic, negative_slope: Any = 0.01) -> Symbolic:
    return (x > 0).choose(x, x * negative_slope)


def _rrelu(x: Symbolic, noise: Symbolic, lower: Any, upper: Any, training: bool, _: Any) -> Any:
    if training:
        raise UntraceableError("draws random numbers, by `rrelu`")
    return _leaky_relu(x, (lower + upper) / 2)


def _log_sigmoid(x: Symbolic) -> tuple[Symbolic, Symbolic]:
    """With the buffer that torch's backward operator takes."""
    return (x < 0).choose(x - x.softplus(), 0 - (-x).softplus()), (-x.abs()).exp()


def _sinc(x: Symbolic) -> Symbolic:
    angle = x.eq(0).choose(1, x * math.pi)
    return x.eq(0).choose(1, angle.sin() / angle)


def _logit(x: Symbolic, eps: Any = None) -> Symbolic:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return (x / (1 - x)).log()


def _xlogy(a: Any, b: Any) -> Symbolic:
    a, b = map(first_symbolic(a, b).lift, (a, b))
    product = a * (a.eq(0) * ((b <= 0) + b.eq(math.inf))).choose(1, b).log()
    return a.eq(0).choose(product + 0, product)


def _log_add_exp(a: Symbolic, b: Symbolic) -> Symbolic:
    gap = (a.eq(b) * a.isinf()).choose(0, a - b)
    return (a < b).choose(b + gap.softplus(), a + (-gap).softplus())


def _nan_to_num(x: Symbolic, nan: Any, posinf: Any, neginf: Any) -> Symbolic:
    x = x.eq(math.inf).choose(posinf, x.eq(-math.inf).choose(neginf, x))
    return x.isnan().choose(nan or 0.0, x)


def _round(x: Symbolic, decimals: int = 0) -> Symbolic:
    if decimals < 0:
        return x.apply("round", x / 10.0**-decimals) * 10.0**-decimals
    return x.apply("round", x * 10.0**decimals) / 10.0**decimals


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _operation(name) for name in OPERATIONS},
    "add": lambda a, other, alpha=1: a + other * alpha,
    "sub": lambda a, other, alpha=1: a - other * alpha,
    "rsub": lambda a, other, alpha=1: other - a * alpha,
    "div": _divide,
    "floor_divide": lambda a, other: _divide(a, other, "floor"),
    "remainder": _remainder,
    "sgn": _operation("sign"),
    "addcmul": lambda c, a, b, value=1: c + a * value * b,
    "addcdiv": lambda c, a, b, value=1: c + a * value / b,
    "lerp": _lerp,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "pow": _power,
    "ceil": lambda x: -(-x).floor(),
    "round": _round,
    "frac": lambda x: x - x.trunc(),
    "fill": lambda x, value: x.lift(value),
    "zero": lambda x: x.lift(0),
    # Comparisons and logic
    "gt": lambda a, other: a > other,
    "ge": lambda a, other: a >= other,
    "logical_not bitwise_not": lambda x: x.eq(0),
    "logical_and bitwise_and": lambda a, b: a.ne(0) * a.lift(b).ne(0),
    "logical_or bitwise_or": lambda a, b: a.ne(0).maximum(a.lift(b).ne(0)),
    "logical_xor bitwise_xor": lambda a, b: a.ne(0).ne(a.lift(b).ne(0)),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.abs().eq(math.inf),
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "heaviside": lambda x, values: x.eq(0).choose(values, x > 0),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "fmax": lambda a, b: (b.isnan() + (a >= b)).choose(a, b),
    "fmin": lambda a, b: (b.isnan() + (a <= b)).choose(a, b),
    "nan_to_num": _nan_to_num,
    # The elementary functions
    "logit": _logit,
    "xlogy": _xlogy,
    "logaddexp": _log_add_exp,
    "tan": lambda x: x.sin() / x.cos(),
    "sinc": _sinc,
    "atan": lambda x: x.atan2(1),
    "atanh": lambda x: (x.log1p() - (-x).log1p()) * 0.5,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    # Activations
    "softplus": _softplus,
    "silu": lambda x: x.apply("silu", x, x.sigmoid()),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "mish": lambda x: x * x.softplus().tanh(),
    "leaky_relu _prelu_kernel": _leaky_relu,
    "rrelu_with_noise": _rrelu,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "log_sigmoid_forward": _log_sigmoid,
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: (x.abs() <= lambd).choose(0, x),
    "threshold": lambda x, threshold, value: (x <= threshold).choose(value, x),
    # What `torch.func` makes of some. The kernel has shorter ways than torch's decompositions.
    "tanh_backward": lambda g, y: g.through_tanh(y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "silu_backward": lambda g, x: g * x.silu_slope(x.sigmoid()),
}
if torch.__version__ >= "2.14":
    _FUNCTIONS |= {
        "clamp": _clamp_to_numbers,
        "clamp_min": lambda x, min: _clamp_to_numbers(x, min=min),
        "clamp_max": lambda x, max: _clamp_to_numbers(x, max=max),
        "clamp.Tensor": _clamp_to_tensors,
        "clamp_min.Tensor": lambda x, min: _clamp_to_tensors(x, min=min),
        "clamp_max.Tensor": lambda x, max: _clamp_to_tensors(x, max=max),
        "fmax": lambda a, b: b.isnan().choose(a, a.isnan().choose(b, a.maximum(b))),
        "fmin": lambda a, b: b.isnan().choose(a, a.isnan().choose(b, a.minimum(b))),
    }
for _names, _function in _FUNCTIONS.items():
    add_rule(_names, _function, RuleKind.ELEMENTWISE)
