"""Activations and their slopes, to about float32 rounding. NaN passes through all of them.

They choose with `where`, because `minimum` and `maximum` drop a NaN on the GPU. The approximations
are those of `csrc/activations.h`.
"""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, name: tl.constexpr) -> tl.tuple:
    if name == "tanh":
        y = _tanh(x)
        slope = 1 - y * y
    elif name == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
        slope = y * (1 - y)
    elif name == "silu":
        gate = 1 / (1 + tl.exp(-x))
        y = x * gate
        slope = tl.fma(y, 1 - gate, gate)
    elif name == "softplus":
        # max(x, 0) + ln(1 + u) for u = e^−|x|, and ln(1 + u) = 2 artanh(u / (2 + u)).
        u = tl.exp(-tl.abs(x))
        s = u / (2 + u)
        square = s * s
        series = tl.fma(square, 2 / 13, 2 / 11)
        for power in tl.static_range(9, 0, -2):
            series = tl.fma(series, square, 2 / power)
        y = tl.fma(series, s, tl.where(x < 0, 0.0, x))
        slope = tl.where(x > 0, 1.0, u) / (1 + u)
    elif name == "relu":
        y = tl.where(x < 0, 0.0, x)
        slope = tl.where(x > 0, 1.0, 0.0)
    elif name == "elu":
        half = _tanh(x / 2)  # It gives e^x − 1 without cancellation.
        y = tl.where(x > 0, x, 2 * half / (1 - half))
        slope = tl.where(x > 0, 1.0, tl.exp(x))
    elif name == "gelu":
        below = 0.5 + 0.5 * tl.erf(0.70710678 * x)
        y = x * below
        slope = below + 0.39894228 * x * tl.exp(-0.5 * x * x)
    else:
        tl.static_assert(name == "identity")
        y = x
        slope = tl.full(x.shape, 1, tl.float32)
    return y, slope


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    x = tl.where(x > 9, 9.0, tl.where(x < -9, -9.0, x))
    u = x * x
    p = tl.fma(tl.fma(u, 1.341982710e-08, 2.066126634e-05), u, 3.498996307e-03)
    q = tl.fma(tl.fma(u, 7.804731504e-07, 3.291038749e-04), u, 2.589020725e-02)
    p = tl.fma(tl.fma(p, u, 1.338398047e-01), u, 1.0)
    q = tl.fma(tl.fma(q, u, 4.671730195e-01), u, 1.0)
    return x * p / q
