"""The parameter integral of one backward step.

Whether a step counts is known only after all its nodes, and registers cannot hold them all. So each
layer's input and delta go to the tile's own scratch in global memory, a (slots × ROWS, width) array
each. Threads read what others wrote there: the caller puts barriers on both sides of the reading.
"""

import triton
import triton.language as tl

from haltode.solvers.fused.gpu.nets import product
from haltode.solvers.fused.gpu.stepping import CHECK, COLUMNS, PLACE, QUADRATURE, ROWS

TINY = tl.constexpr(1.2e-38)  # just above the smallest normal float32


@triton.jit
def write_scratch(
    p_scratch: tl.tensor, slot: tl.tensor, trace: tl.tuple, deltas: tl.tuple, plan: tl.constexpr
) -> None:
    point = slot * ROWS + tl.arange(0, ROWS)
    for i in tl.static_range(plan.depth):
        p_input, p_delta = _addresses(p_scratch, point, i, plan)
        tl.store(p_input + tl.arange(0, trace[i][0].shape[1])[None, :], trace[i][0])
        tl.store(p_delta + tl.arange(0, deltas[i].shape[1])[None, :], deltas[i])


@triton.jit
def _addresses(
    p_scratch: tl.tensor, point: tl.tensor, i: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """Where a layer's input and delta start, for each point."""
    layer: tl.constexpr = plan.layers[i]
    p_input = p_scratch + plan.slots * ROWS * layer.scratch
    p_delta = p_input + plan.slots * ROWS * layer.wide_in
    return p_input + point[:, None] * layer.wide_in, p_delta + point[:, None] * layer.wide_out


@triton.jit
def scratch_times(
    t: tl.tensor, span: tl.tensor, p_method: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """The time of each point in the scratch, for a step back from `t`."""
    slot = tl.arange(0, plan.slots)
    p_place = p_method + (plan.stages + slot) * COLUMNS + PLACE
    place = tl.load(p_place, slot < plan.nodes, 1.0)
    times = t.to(tl.float32)[None, :] - place[:, None] * span[None, :]
    return tl.reshape(times, [plan.slots * ROWS])


@triton.jit
def along_direction(
    p_scratch: tl.tensor, p_direction: tl.tensor, times: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    """The integrand along a fixed direction in the parameters, (slots, ROWS).

    A layer's gradient is the outer product of delta and input, and its direction has rank one too.
    """
    total = tl.full(times.shape, 0, tl.float32)
    for i in tl.static_range(plan.depth):
        total += _layer_along(p_scratch, p_direction, times, i, plan)
    return tl.reshape(total, [plan.slots, ROWS])


@triton.jit
def _layer_along(
    p_scratch: tl.tensor,
    p_direction: tl.tensor,
    times: tl.tensor,
    i: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tensor:
    layer: tl.constexpr = plan.layers[i]
    p_input, p_delta = _addresses(p_scratch, tl.arange(0, plan.slots * ROWS), i, plan)
    inputs, outputs = tl.arange(0, layer.wide_in), tl.arange(0, layer.wide_out)
    right = tl.load(p_direction + layer.scratch + inputs, inputs < layer.inputs, 0.0)
    left = tl.load(
        p_direction + layer.scratch + layer.wide_in + outputs, outputs < layer.outputs, 0.0
    )
    factor = tl.sum(tl.load(p_input + inputs[None, :]) * right[None, :], 1)
    if layer.bias >= 0:
        factor += 1
    if layer.timed:
        factor += 0.618 * times  # Any number serves, if it is not a round one.
    return tl.sum(tl.load(p_delta + outputs[None, :]) * left[None, :], 1) * factor


@triton.jit
def check_integral(
    s: tl.tensor,
    s_start: tl.tensor,
    total: tl.tensor,
    size: tl.tensor,
    span: tl.tensor,
    tolerance: tl.tensor,
    p_method: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    """The step's error in tolerances, and with it the row's integral and that of its magnitude.

    This is the rule of `sensitivity/integral.py`, which gives the reasons.
    """
    slot = tl.arange(0, plan.slots)[:, None]
    miss = tl.sum(s * tl.load(p_method + CHECK * COLUMNS + slot), 0)
    miss = tl.abs(miss + s_start * tl.load(p_method + CHECK * COLUMNS + plan.slots))
    typical = (tl.sum(tl.abs(s), 0) + tl.abs(s_start)) / (plan.slots + 1)
    p_roughness = p_method + (CHECK + 1) * COLUMNS
    rough = tl.sum(s * tl.load(p_roughness + slot), 0) + s_start * tl.load(p_roughness + plan.slots)
    miss = tl.maximum(miss, 0.1 * rough * (rough / (typical + TINY)), tl.PropagateNan.ALL)
    miss *= tl.minimum(tl.maximum(100 * miss / (typical + TINY), 1.0), 10.0)
    total += span * tl.sum(s * tl.load(p_method + QUADRATURE * COLUMNS + slot), 0)
    size += tl.abs(span) * typical
    allowed = tolerance * tl.maximum(tl.abs(total), size / 10)
    return tl.abs(span) * miss / (allowed + TINY), total, size


@triton.jit
def add_gradient(
    p_gradient: tl.tensor,
    p_scratch: tl.tensor,
    times: tl.tensor,
    span: tl.tensor,
    p_method: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Add the step to the tile's own sum. `span` is zero in the rows that do not take it."""
    rule = tl.load(p_method + QUADRATURE * COLUMNS + tl.arange(0, plan.slots))
    weights = tl.reshape(rule[:, None] * span[None, :], [plan.slots * ROWS])
    for i in tl.static_range(plan.depth):
        _add_layer(p_gradient, p_scratch, times, weights, i, plan)


@triton.jit
def _add_layer(
    p_gradient: tl.tensor,
    p_scratch: tl.tensor,
    times: tl.tensor,
    weights: tl.tensor,
    i: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    layer: tl.constexpr = plan.layers[i]
    # This product sums over rows, and 0 × NaN is NaN, so both sides skip those of no weight.
    counted = (weights != 0)[:, None]
    p_input, p_delta = _addresses(p_scratch, tl.arange(0, plan.slots * ROWS), i, plan)
    x = tl.load(p_input + tl.arange(0, layer.wide_in)[None, :], counted, 0.0)
    inputs = tl.arange(0, layer.wide_in)
    # A part of the outputs at a time, which bounds the registers and the shared memory.
    part: tl.constexpr = min(layer.wide_out, 32)
    for first in range(0, layer.outputs, part):
        outputs = first + tl.arange(0, part)
        real, p_rows = outputs < layer.outputs, p_gradient + outputs * layer.stride
        delta = tl.load(p_delta + outputs[None, :], counted, 0.0) * weights[:, None]
        outer = tl.sum(delta * x, 0)[None, :] if part == 1 else product(tl.trans(delta), x)
        inside = real[:, None] & (inputs < layer.inputs)[None, :]
        _add(p_rows[:, None] + layer.weight + inputs[None, :], outer, inside)
        if layer.bias >= 0:
            _add(p_gradient + layer.bias + outputs, tl.sum(delta, 0), real)
        if layer.timed:
            time_weight = tl.sum(delta * tl.where(counted, times[:, None], 0.0), 0)
            _add(p_rows + layer.time_weight, time_weight, real)


@triton.jit
def _add(p_sum: tl.tensor, term: tl.tensor, mask: tl.tensor) -> None:
    tl.store(p_sum, tl.load(p_sum, mask, 0.0) + term, mask)
