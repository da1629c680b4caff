"""The fused engine's Gauss adjoint, as an autograd Function over the native kernel."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity import rules
from haltode.sensitivity.backward import guarded
from haltode.sensitivity.vjp import Gradients
from haltode.solvers.fused import native
from haltode.solvers.results import Stats, raise_for_failures
from haltode.solvers.tableaus import TABLEAUS


@cache
def _method(name: str) -> ctypes.Structure:
    tableau = TABLEAUS[name]
    rule = rules.gauss(tableau.order, checked=tableau.adaptive)
    # The kernel has the integrand at both ends of a step already, from the adjoint's own stages.
    inside = (rule.nodes > 0) & (rule.nodes < 1)
    return native.describe_method(tableau, rule.nodes[inside], rule.weights[inside], rule.checks)


class FusedGaussAdjoint(torch.autograd.Function):
    """(block, x0, each layer's weight and bias) → (x, A, mean, T, counts)."""

    @staticmethod
    def forward(
        ctx: Any, block: native.Block, x0: Tensor, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        stops, counts, ctx.tape = native.forward(block, _method(block.settings.method), x0, True)
        ctx.block, ctx.status = block, counts[0].clone()
        return *stops, counts

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        block: native.Block = ctx.block

        def run(*given: Tensor) -> Gradients:
            grad_x0, flat, status = ctx.tape.backward(*given)
            raise_for_failures(status, None, block.settings.max_steps)
            layers = block.field.layers + block.halting.layers
            shapes = [shape for x in layers for shape in (x.weight.shape, x.weight.shape[:1])]
            parts = flat.split_with_sizes([shape.numel() for shape in shapes])
            return [grad_x0, *map(Tensor.view, parts, shapes)]

        gradients = guarded(run, upstream[:4], ctx.status, block.settings.throw)
        needed = ctx.needs_input_grad[1:]
        return None, *(g if need else None for g, need in zip(gradients, needed, strict=True))


def solve_fused(block: native.Block, x0: Tensor) -> tuple[tuple[Tensor, ...], Tensor, Stats]:
    """Returns x, A, the mean and T at each stop; each row's status; and the work done."""
    layers = block.field.layers + block.halting.layers
    inputs = [x0, *(tensor for layer in layers for tensor in (layer.weight, layer.bias))]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        *stops, counts = FusedGaussAdjoint.apply(block, *inputs)
    else:
        found, counts, _ = native.forward(block, _method(block.settings.method), x0, False)
        stops = list(found)
    status, steps, rejected, evaluations = counts.unbind()
    if block.settings.throw:
        raise_for_failures(status, stops[3], block.settings.max_steps)
    return tuple(stops), status, Stats(steps, rejected, evaluations, "fused")
