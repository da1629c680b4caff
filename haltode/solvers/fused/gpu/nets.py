"""The nets on a tile of rows: loading them, evaluating them, and pulling a gradient back.

Weights are padded with zeros, so whatever an activation makes of a padded column goes no further.
A row of a product depends on that row alone, so a NaN stays in its row.
"""

import triton
import triton.language as tl

from haltode.solvers.fused.gpu.activations import activate


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Three products on the tensor cores, of high and low halves, give float32 accuracy."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def load_nets(p_weights: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    nets = ()
    for i in tl.static_range(plan.depth):
        nets += (_load_layer(p_weights, i, plan),)
    return nets


@triton.jit
def _load_layer(p_weights: tl.tensor, i: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    layer: tl.constexpr = plan.layers[i]
    outputs, inputs = tl.arange(0, layer.wide_out), tl.arange(0, layer.wide_in)
    real = outputs < layer.outputs
    p_rows, used = p_weights + layer.weight + outputs * layer.stride, inputs < layer.inputs
    weight = tl.load(p_rows[:, None] + inputs[None, :], real[:, None] & used[None, :], 0.0)
    turned = tl.load(p_rows[None, :] + inputs[:, None], real[None, :] & used[:, None], 0.0)
    zeros = tl.full(outputs.shape, 0, tl.float32)
    bias = tl.load(p_weights + layer.bias + outputs, real, 0.0) if layer.bias >= 0 else zeros
    p_drift = p_weights + layer.drift + outputs * layer.stride
    drift = tl.load(p_drift, real, 0.0) if layer.timed else zeros
    return weight, turned, bias, drift


@triton.jit
def evaluate(
    nets: tl.tuple, x: tl.tensor, t: tl.tensor, h_min: tl.tensor, plan: tl.constexpr
) -> tl.tuple:
    """The field, the rate, and for each layer its input and its activation's slope."""
    f, trace = _run(nets, x, t, 0, plan.field_depth, plan)
    if plan.dim < plan.width:
        f = tl.where((tl.arange(0, plan.width) < plan.dim)[None, :], f, 0.0)
    if plan.halts:
        out, rest = _run(nets, x, t, plan.field_depth, plan.depth, plan)
        rate = tl.sum(out, 1) + h_min
        trace += rest
    else:
        rate = tl.full(t.shape, 0, tl.float32)
    return f, rate, trace


@triton.jit
def _run(
    nets: tl.tuple,
    x: tl.tensor,
    t: tl.tensor,
    first: tl.constexpr,
    last: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tuple:
    trace = ()
    for i in tl.static_range(first, last):
        y, slope = _apply(nets[i], x, t, i, plan)
        trace += ((x, slope),)
        x = y
    return x, trace


@triton.jit
def _apply(loaded: tl.tuple, x: tl.tensor, t: tl.tensor, i: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    layer: tl.constexpr = plan.layers[i]
    weight, turned, bias, drift = loaded
    if layer.wide_out == 1:
        y = tl.sum(x * weight, 1)[:, None] + bias[None, :]
    else:
        y = product(x, turned) + bias[None, :]
    if layer.timed:
        y += t[:, None] * drift[None, :]
    return activate(y, layer.activation)


@triton.jit
def pull_back(
    nets: tl.tuple,
    trace: tl.tuple,
    gradient: tl.tensor,
    first: tl.constexpr,
    last: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tuple:
    """From the gradient in one net's output, that in x and each layer's before its activation."""
    deltas = ()
    for i in tl.static_range(last - 1, first - 1, -1):
        delta = gradient * trace[i][1]
        deltas = (delta,) + deltas
        if plan.layers[i].wide_out == 1:
            gradient = delta * nets[i][0]
        else:
            gradient = product(delta, nets[i][0])
    return gradient, deltas
