"""The fused engine's adjoints, as one autograd Function over a whole solve in a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from haltode import _torch
from haltode._torch import Gradients
from haltode.core.solution import Status
from haltode.errors import SolveError
from haltode.sensitivity.failures import without_failed_rows, zero_rows
from haltode.sensitivity.first_order import first_order

Tensors = Sequence[Tensor | None]


class SolveAgain(NamedTuple):
    # From a kernel's inputs to its results, by operations that autograd can differentiate twice.
    function: Callable[[Tensors], Tensors]
    on_failure: bool  # Where the kernel meets a NaN, give whatever autograd does, and no error.


class KernelSolve(Protocol):
    """A solve that has its own copy of all that its backward pass reads."""

    throw: bool
    status: Tensor  # of each row, after the forward pass

    def forward(self, needed: Sequence[bool] | None) -> tuple[Tensor | None, ...]:
        """`needed` says which inputs will want a gradient. If it is None, no tape is kept."""

    def backward(self, needed: Sequence[bool], *upstream: Tensor | None) -> Gradients:
        """The gradient of each input. Raises `SolveError` if a row's adjoint fails."""


class FusedAdjoint(torch.autograd.Function):
    """(solve, again, how many inputs it has, *inputs, *tensors that it does not use) → results."""

    @staticmethod
    def forward(
        ctx: Any, solve: KernelSolve, again: SolveAgain | None, count: int, *inputs: Tensor | None
    ) -> Any:
        ctx.solve, ctx.inputs, ctx.unused = solve, inputs, inputs[count:]
        ctx.in_torch = None if again is None else _SolveInTorch(again, inputs[:count])
        ctx.set_materialize_grads(False)
        return solve.forward(ctx.needs_input_grad[3:])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        solve, needed = ctx.solve, ctx.needs_input_grad[3:]

        def pull_back(*given: Tensor) -> Gradients:
            each = iter(given)
            return solve.backward(needed, *[None if g is None else next(each) for g in upstream])

        def derivative(*given: Tensor) -> Gradients:
            return without_failed_rows(pull_back, given, solve.status, solve.throw)

        if ctx.in_torch is not None and _is_being_differentiated():
            failed = None if solve.throw else solve.status > Status.EVENT
            gradients = ctx.in_torch.backward(needed, upstream, failed)
        else:
            try:
                gradients = first_order(
                    derivative, [g for g in upstream if g is not None], ctx.inputs
                )
            except SolveError:
                if ctx.in_torch is None or not ctx.in_torch.again.on_failure:
                    raise
                gradients = ctx.in_torch.backward(needed, upstream, None)
        pairs = zip((*gradients, *map(torch.zeros_like, ctx.unused)), needed, strict=True)
        return None, None, None, *[g if need else None for g, need in pairs]


def _is_being_differentiated() -> bool:
    return torch.is_grad_enabled() or _torch.in_forward_mode() or _torch.are_transforms_active()


class _SolveInTorch:
    """The same solve under autograd. It is made by the first backward pass that needs it."""

    def __init__(self, again: SolveAgain, inputs: Tensors) -> None:
        self.again, self._inputs, self._versions = again, inputs, _versions(inputs)
        self._graph: tuple[list[Tensor], Tensors] | None = None

    def backward(
        self, needed: Sequence[bool], upstream: Tensors, failed: Tensor | None
    ) -> Gradients:
        if _versions(self._inputs) != self._versions:
            raise RuntimeError(
                "A tensor that the solve used has been modified by an inplace operation since, so "
                "its gradient cannot be differentiated again. Take that gradient before the "
                "change, such as an optimiser's step, or solve again."
            )
        needed = needed[: len(self._inputs)]
        if torch.is_grad_enabled():  # The rows of a Jacobian share one solve.
            variables, results = self._graph = self._graph or self._solve(needed)
        else:  # This pass may have come through that solve's graph, and freed it.
            variables, results = self._solve(needed)
        outputs, cotangents = [], []
        for result, g in zip(results, upstream, strict=True):
            if result is not None and g is not None:
                g = g if failed is None else zero_rows(g, failed)
                if result.shape != g.shape:  # The resets' times are padded to the most of any row.
                    width = min(result.shape[1], g.shape[1])
                    with torch.enable_grad():
                        result, g = result[:, :width], g[:, :width]
                outputs.append(result)
                cotangents.append(g)
        found = _torch.vjp(outputs, variables, cotangents, create_graph=torch.is_grad_enabled())
        pairs = zip(variables, found, strict=True)
        gradients = (torch.zeros_like(x) if g is None else g for x, g in pairs)
        return [next(gradients) if need else None for need in needed]

    def _solve(self, needed: Sequence[bool]) -> tuple[list[Tensor], Tensors]:
        """The tensors to differentiate in, and the results."""
        # Each input gets a view of its own. The gradient in the input itself would include that
        # through any other input which is computed from it, and autograd adds that once more.
        inputs, variables = [], []
        with (
            _torch.outside_transforms(),
            _torch.set_forward_mode_enabled(False),
            torch.enable_grad(),
        ):
            for x, need in zip(self._inputs, needed, strict=True):
                if x is not None:
                    x = x.view_as(x).requires_grad_() if need else x.detach()
                    variables += [x] if need else []
                inputs.append(x)
            return variables, self.again.function(inputs)


def _versions(tensors: Tensors) -> list[int]:
    return [_torch.version(x) for x in tensors if x is not None]


def run_kernel(
    solve: KernelSolve,
    inputs: Tensors,
    parameters: Sequence[Tensor] = (),
    *,
    again: SolveAgain | None = None,
) -> Any:
    """The solve's results. Any of the `parameters` that is no input gets a gradient of zero.

    Args:
        again: What a backward pass goes through if it is itself differentiated. Without it, the
            gradients raise when they are.
    """
    if torch.is_grad_enabled():
        used = set(map(id, inputs))
        unused = [p for p in parameters if id(p) not in used and p.requires_grad]
        if unused or any(x is not None and x.requires_grad for x in inputs):
            return _torch.apply_unseen(FusedAdjoint, solve, again, len(inputs), *inputs, *unused)
    return solve.forward(None)
