"""The fused engine's adjoints, as one autograd Function over a whole solve in a kernel."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.sensitivity.failures import without_failed_rows
from haltode.sensitivity.first_order import first_order


class KernelSolve(Protocol):
    """A solve that has its own copy of all that its backward pass reads."""

    throw: bool
    status: Tensor  # of each row, after the forward pass

    def forward(self, needed: Sequence[bool] | None) -> tuple[Tensor | None, ...]:
        """`needed` says which inputs will want a gradient. If it is None, no tape is kept."""

    def backward(self, needed: Sequence[bool], *upstream: Tensor | None) -> Gradients:
        """The gradient of each input. Raises `SolveError` if a row's adjoint fails."""


class FusedAdjoint(torch.autograd.Function):
    """(solve, how many inputs it has, *inputs, *tensors that it does not use) → its results."""

    @staticmethod
    def forward(ctx: Any, solve: KernelSolve, count: int, *inputs: Tensor | None) -> Any:
        ctx.solve, ctx.inputs, ctx.unused = solve, inputs, inputs[count:]
        ctx.set_materialize_grads(False)
        return solve.forward(ctx.needs_input_grad[2:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        solve, needed = ctx.solve, ctx.needs_input_grad[2:]

        def pull_back(*given: Tensor) -> Gradients:
            each = iter(given)
            return solve.backward(needed, *[None if g is None else next(each) for g in upstream])

        def derivative(*given: Tensor) -> Gradients:
            return without_failed_rows(pull_back, given, solve.status, solve.throw)

        gradients = first_order(derivative, [g for g in upstream if g is not None], ctx.inputs)
        pairs = zip((*gradients, *map(torch.zeros_like, ctx.unused)), needed, strict=True)
        return None, None, *[g if need else None for g, need in pairs]


def run_kernel(
    solve: KernelSolve, inputs: Sequence[Tensor | None], parameters: Sequence[Tensor] = ()
) -> Any:
    """The solve's results. Any of the `parameters` that is no input gets a gradient of zero."""
    if torch.is_grad_enabled():
        used = set(map(id, inputs))
        unused = [p for p in parameters if id(p) not in used and p.requires_grad]
        if unused or any(x is not None and x.requires_grad for x in inputs):
            return FusedAdjoint.apply(solve, len(inputs), *inputs, *unused)
    return solve.forward(None)
