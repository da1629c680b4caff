"""Vector–Jacobian products that accept functions which ignore some or all of their inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Gradients = list[Tensor | None]
# `torch.autograd.grad` without its checks, which take longer than a small field does. It takes
# outputs, cotangents, retain_graph, create_graph, inputs, allow_unused and accumulate_grad.
_run_backward: Any = torch.autograd.Variable._execution_engine.run_backward


def vjp(output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor) -> Gradients:
    """cotangentᵀ ∂output/∂input for each input, or None where the output does not use it."""
    if not output.requires_grad or not inputs:
        return [None] * len(inputs)
    return list(_run_backward((output,), (cotangent,), True, False, tuple(inputs), True, False))


def joint_vjp(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    create_graph: bool = False,
) -> Gradients:
    """The sum of `vjp` over several outputs."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs or not inputs:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    return list(_run_backward(roots, seeds, True, create_graph, tuple(inputs), True, False))


@contextmanager
def hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A user's gradient hook belongs to the finished gradient, not to each of its terms."""
    hooks = [(x._backward_hooks, dict(x._backward_hooks)) for x in tensors if x._backward_hooks]
    for live, _ in hooks:
        live.clear()
    try:
        yield
    finally:
        for live, saved in hooks:
            live.update(saved)


def add(totals: Gradients, terms: Gradients) -> Gradients:
    return [
        total if term is None else term.detach() if total is None else total + term.detach()
        for total, term in zip(totals, terms, strict=True)
    ]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)
