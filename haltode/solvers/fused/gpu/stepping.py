"""What both kernels share: Runge–Kutta arithmetic and step control, as in `csrc/stepping.h`.

A step's slopes are a tuple with one tile for each stage, which stays in registers. Clocks are
float64, and everything else is float32.
"""

import triton
import triton.language as tl

from haltode.core.solution import Status
from haltode.solvers.fused.gpu import plan

ROWS, COLUMNS, PLACE = map(tl.constexpr, (plan.ROWS, plan.COLUMNS, plan.PLACE))
ERROR, DENSE = tl.constexpr(plan.ERROR), tl.constexpr(plan.DENSE)
QUADRATURE, CHECK = tl.constexpr(plan.QUADRATURE), tl.constexpr(plan.CHECK)
NULL_RULES = tl.constexpr(plan.NULL_RULES)

GOING = tl.constexpr(-1)
REACHED_END = tl.constexpr(Status.REACHED_END.value)
EVENT = tl.constexpr(Status.EVENT.value)
MAX_STEPS = tl.constexpr(Status.MAX_STEPS.value)
NONFINITE = tl.constexpr(Status.NONFINITE.value)
STEP_TOO_SMALL = tl.constexpr(Status.STEP_TOO_SMALL.value)


@triton.jit
def some(rows: tl.tensor) -> tl.tensor:
    return tl.max(rows.to(tl.int32), 0) > 0


@triton.jit
def locate(tile: tl.tensor, batch: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """A tile's rows and columns, and which of each are not padding. Rows are 64 bits wide."""
    row, column = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, plan.width)[None, :]
    return row, row < batch, column, column < plan.dim


@triton.jit
def begin(slope: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """Stages to come are zero, since a weight of zero would not cancel a NaN left in them."""
    k: tl.tuple = (slope,)
    zero = tl.full(slope.shape, 0, tl.float32)
    for _ in tl.static_range(1, plan.stages):
        k += (zero,)
    return k


@triton.jit
def put(k: tl.tuple, stage: tl.tensor, slope: tl.tensor) -> tl.tuple:
    """Registers cannot be indexed at run time, so each stage asks whether it is the one."""
    out: tl.tuple = (k[0],)
    for i in tl.static_range(1, len(k)):
        out += (tl.where(stage == i, slope, k[i]),)
    return out


@triton.jit
def combine(k: tl.tuple, p_method: tl.tensor, line: tl.tensor) -> tl.tensor:
    """The sum of the slopes, weighted by a row of the method's table."""
    p_line = p_method + line * COLUMNS
    total = k[0] * tl.load(p_line)
    for i in tl.static_range(1, len(k)):
        total = tl.fma(k[i], tl.load(p_line + i), total)
    return total


@triton.jit
def squares(
    v: tl.tensor, y0: tl.tensor, y1: tl.tensor, atol: tl.tensor, rtol: tl.tensor
) -> tl.tensor:
    scaled = v / (atol + rtol * tl.maximum(tl.abs(y0), tl.abs(y1)))
    return scaled * scaled


@triton.jit
def error_terms(
    k: tl.tuple,
    span: tl.tensor,
    y0: tl.tensor,
    y1: tl.tensor,
    atol: tl.tensor,
    rtol: tl.tensor,
    p_method: tl.tensor,
) -> tl.tuple:
    """In tolerances and squared: the embedded estimate, the null rules, and the change of slope."""
    embedded = squares(span * combine(k, p_method, ERROR), y0, y1, atol, rtol)
    null = squares(span * combine(k, p_method, NULL_RULES), y0, y1, atol, rtol)
    null += squares(span * combine(k, p_method, NULL_RULES + 1), y0, y1, atol, rtol)
    return embedded, null, squares(span * (k[len(k) - 1] - k[0]), y0, y1, atol, rtol)


@triton.jit
def step_end(
    t: tl.tensor, h: tl.tensor, limit: tl.tensor, longest: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """Where a step of about `h` from `t` ends. It stretches to `limit` to leave no sliver."""
    remaining = tl.abs(limit - t)
    reach = h * 1.05 if plan.adaptive else h + h * 1e-9
    reaches = (remaining <= reach) & (remaining <= longest + longest * 1e-9)
    return tl.where(reaches, limit, tl.where(limit < t, t - h, t + h))


@triton.jit
def next_step(span: tl.tensor, error: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    factor = 0.9 * tl.exp2(tl.log2(error) * (-1 / plan.order))
    return tl.abs(span) * tl.where(factor > 0.2, tl.minimum(factor, 10.0), 0.2)  # NaN gives 0.2.


@triton.jit
def shortest_step(t: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(t) * 2.0**-50, 1e-30)


@triton.jit
def why_stuck(error: tl.tensor) -> tl.tensor:
    return tl.where(error * 0 == 0, STEP_TOO_SMALL, NONFINITE)
