"""Finding the tensors that a solve is differentiated in, so that none gets a silent zero."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from haltode.solvers.eager import run_eagerly
from haltode.solvers.system import States, System, Times

Edge = tuple[Node, int]

_DROPOUT = nn.modules.dropout._DropoutNd
_BATCH_NORM = nn.modules.batchnorm._BatchNorm


class Pinned:
    """A module, with the weights that it has now.

    The backward pass calls it again later, when `torch.func.functional_call` may have taken back
    the weights that it lent.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.weights = dict(module.named_parameters()) | dict(module.named_buffers())
        self._slots = [
            (store, name, tensor)
            for part in module.modules()
            for store in (part._parameters, part._buffers)
            for name, tensor in store.items()
        ]

    def __call__(self, *inputs: Any) -> Any:
        if all(store[name] is tensor for store, name, tensor in self._slots):
            return self.module(*inputs)
        return torch.func.functional_call(self.module, self.weights, inputs)


def owners(*functions: object) -> list[nn.Module]:
    """The modules that these functions are, or are methods of."""
    candidates = (getattr(function, "__self__", function) for function in functions)
    return [candidate for candidate in candidates if isinstance(candidate, nn.Module)]


def check_rows_are_independent(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if part.training and isinstance(part, _DROPOUT) and part.p > 0:
            problem = "draws a new mask at every call, so there is no one ODE to solve"
        elif isinstance(part, _BATCH_NORM) and (part.training or not part.track_running_stats):
            problem = "mixes the rows, and each is solved on its own"
        else:
            continue
        raise ValueError(
            f"The layer {name!r} ({type(part).__name__}) {problem}. Put it in eval mode, or "
            "remove it; LayerNorm and GroupNorm are fine."
        )


def find_parameters(
    system: System, declared: Iterable[Tensor], t0: Times, y0: States
) -> list[Tensor]:
    """The declared tensors that require grad, once each, and any leaves used besides them.

    The system's `args` must be detached.
    """
    params = list({id(p): p for p in declared if p.requires_grad}.values())
    if len(y0):
        params += _undeclared(system, {_edge(p) for p in params}, t0, y0)
    known = {_edge(p) for p in params}
    for p in params:
        if p.grad_fn is not None and known.intersection(_upstream(p.grad_fn.next_functions, set())):
            raise ValueError(
                f"A tensor of shape {tuple(p.shape)} in `params` is computed from another "
                "parameter of the solve, whose gradient would be counted twice. Compute it inside "
                "the field or the event instead."
            )
    return params


def _undeclared(system: System, known: set[Edge], t0: Times, y0: States) -> list[Tensor]:
    def trace() -> list[Edge]:
        # A field may turn on `requires_grad` for its inputs, to differentiate in them itself.
        t, y = t0.detach().to(y0.dtype, copy=True), y0.detach().clone()
        with run_eagerly():
            outputs = [system.velocity(t, y), *([] if system.event is None else [system.gap(t, y)])]
        return _upstream([_edge(x) for x in outputs if x.requires_grad], known)

    edges = trace()
    if not any(hasattr(node, "variable") for node, _ in edges):
        return []
    # What two calls have in common existed before either.
    again = set(trace())
    closed_over = [getattr(edge[0], "variable", None) for edge in edges if edge in again]
    leaves = [leaf for leaf in closed_over if leaf is not None]
    if len(leaves) < len(closed_over):
        raise ValueError(
            "The field or the event uses a tensor that was computed outside the solve and requires "
            "grad. Pass it in `params` (or in `args`, if it has a row for each sample), or detach "
            "it."
        )
    return leaves


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _upstream(start: Sequence[tuple[Node | None, int]], stops: set[Edge]) -> list[Edge]:
    """The edges of the autograd graph that `start` leads to, short of `stops`, in a fixed order."""
    seen: dict[Edge, None] = {}
    pending = list(start)
    while pending:
        node, number = pending.pop()
        if node is not None and (node, number) not in seen and (node, number) not in stops:
            seen[node, number] = None
            pending += node.next_functions
    return list(seen)
