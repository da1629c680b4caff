"""The fused engine's adjoints, as one autograd Function over a kernel."""

from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity.backward import guarded
from haltode.sensitivity.vjp import Gradients
from haltode.solvers.fused.task import Counts, Kernel, Stops, Task


class FusedAdjoint(torch.autograd.Function):
    """(kernel, task, x0, each layer's weight and bias) → (*stops, counts)."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, task: Task, x0: Tensor, *weights: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        stops, counts, ctx.tape = kernel(task, x0, True)
        ctx.throw, ctx.status = task.settings.throw, counts[0].clone()
        return *stops, counts

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        def pull_back(*given: Tensor) -> Gradients:
            each = iter(given)
            stops: Any = [None if g is None else next(each) for g in upstream[:-1]]
            return ctx.tape.backward(Stops(*stops))

        present = [g for g in upstream[:-1] if g is not None]
        pairs = zip(
            guarded(pull_back, present, ctx.status, ctx.throw),
            ctx.needs_input_grad[2:],
            strict=True,
        )
        return None, None, *(g if need else None for g, need in pairs)


def solve_fused(kernel: Kernel, task: Task, x0: Tensor) -> tuple[Stops, Counts]:
    inputs = [x0, *(tensor for layer in task.layers for tensor in (layer.weight, layer.bias))]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        *stops, counts = FusedAdjoint.apply(kernel, task, *inputs)
        return Stops(*stops), counts
    return kernel(task, x0, False)[:2]
