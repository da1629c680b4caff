"""Vector–Jacobian products that accept functions which ignore some or all of their inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Gradients = list[Tensor | None]


def vjp(
    output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor, create_graph: bool = False
) -> Gradients:
    """cotangentᵀ ∂output/∂input for each input, or None where the output does not use it."""
    if not output.requires_grad or not inputs:
        return [None] * len(inputs)
    return list(
        torch.autograd.grad(
            output, inputs, cotangent, True, create_graph=create_graph, allow_unused=True
        )
    )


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
