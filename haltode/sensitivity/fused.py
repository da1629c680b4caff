"""The fused engine's Gauss adjoint, as an autograd Function over the native kernel."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity import rules
from haltode.sensitivity.backward import guarded
from haltode.solvers.fused import native
from haltode.solvers.results import Stats
from haltode.solvers.tableaus import TABLEAUS


@cache
def _method(name: str) -> ctypes.Structure:
    tableau = TABLEAUS[name]
    rule = rules.gauss(tableau.order, checked=tableau.adaptive)
    # The kernel has the integrand at both ends of a step already, from the adjoint's own stages.
    inside = (rule.nodes > 0) & (rule.nodes < 1)
    return native.describe_method(tableau, rule.nodes[inside], rule.weights[inside], rule.checks)


class FusedGaussAdjoint(torch.autograd.Function):
    """(block, x0, each layer's weight and bias) → (x, mean-field readout, T, counts)."""

    @staticmethod
    def forward(
        ctx: Any, block: native.Block, x0: Tensor, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, ctx.tape = native.forward(block, _method(block.settings.method), x0, record=True)
        ctx.throw, ctx.status = block.settings.throw, outputs[-1][0].clone()
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = guarded(ctx.tape.backward, upstream[:-1], ctx.status, ctx.throw)
        needed = ctx.needs_input_grad[1:]
        return None, *(g if need else None for g, need in zip(gradients, needed, strict=True))


def solve_fused(block: native.Block, x0: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Stats]:
    """Each row's x, mean-field readout, T and status at its stop, and the work done."""
    layers = block.field.layers + block.halting.layers
    inputs = [x0, *(tensor for layer in layers for tensor in (layer.weight, layer.bias))]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        outputs = FusedGaussAdjoint.apply(block, *inputs)
    else:
        outputs, _ = native.forward(block, _method(block.settings.method), x0, record=False)
    state, mean_field, time, counts = outputs
    status, steps, rejected, evaluations = counts.unbind()
    return state, mean_field, time, status, Stats(steps, rejected, evaluations, "fused")
