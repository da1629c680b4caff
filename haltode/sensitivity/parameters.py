"""Finding the tensors that a solve is differentiated in, so that none gets a silent zero."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from haltode._torch import Gradients, run_eagerly, tensor_stores
from haltode.core.functions import innermost

Edge = tuple[Node, int]


class ParameterFinder:
    """Collects in `params` the declared tensors that require grad, and the leaves used besides.

    Args:
        strict: The gradient will be sent to `params` by hand, so a tensor that is missing from
            them, or computed from another of them, is an error. Backprop needs no such care.
    """

    def __init__(self, declared: Iterable[Tensor], strict: bool) -> None:
        self.params = list({id(p): p for p in declared if p.requires_grad}.values())
        self._known = {_edge(p) for p in self.params}
        self._strict = strict
        self._check_none_is_computed_from_another()

    def inspect(self, call: Callable[[], Tensor]) -> Tensor:
        """Make a call, whose inputs must not require grad, and take note of what it uses."""
        with torch.enable_grad(), run_eagerly():
            out = call()
            edges = _graph_of(out, self._known)
            if not any(hasattr(node, "variable") for node, _ in edges):
                return out
            # A function may make leaves of its own, to differentiate in them itself. What two
            # calls have in common existed before either.
            again = set(_graph_of(call(), self._known))
        closed_over = [getattr(edge[0], "variable", None) for edge in edges if edge in again]
        leaves = [leaf for leaf in closed_over if leaf is not None]
        if self._strict and len(leaves) < len(closed_over):
            raise ValueError(
                "The field or the event uses a tensor that was computed outside the solve and "
                "requires grad. Pass it in `params` (or in `args`, if it has a row for each "
                "sample), or detach it."
            )
        if leaves:
            self.params += leaves
            self._known.update(map(_edge, leaves))
            self._check_none_is_computed_from_another()
        return out

    def _check_none_is_computed_from_another(self) -> None:
        for p in self.params if self._strict else ():
            sources = () if p.grad_fn is None else _upstream(p.grad_fn.next_functions, set())
            if self._known.intersection(sources):
                raise ValueError(
                    f"A tensor of shape {tuple(p.shape)} in `params` is computed from another "
                    "parameter of the solve, whose gradient would be counted twice. Compute it "
                    "inside the field or the event instead."
                )


def used_by(out: Tensor, params: Sequence[Tensor]) -> set[int]:
    """The places in `params` of those that `out` was computed from."""
    if not out.requires_grad:
        return set()
    places = {_edge(p): i for i, p in enumerate(params) if p.requires_grad}
    inner = _graph_of(out, set(places))
    reached = {_edge(out), *(edge for node, _ in inner for edge in node.next_functions)}
    return {i for edge, i in places.items() if edge in reached}


def leaves_of(out: Tensor) -> list[Tensor]:
    """The leaves that require grad, and that `out` was computed from."""
    return [node.variable for node, _ in _graph_of(out, set()) if hasattr(node, "variable")]


def _edge(tensor: Tensor) -> Edge:
    if (node := tensor.grad_fn) is not None:
        return node, tensor.output_nr
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _graph_of(out: Tensor, stops: set[Edge]) -> list[Edge]:
    return _upstream([_edge(out)], stops) if out.requires_grad else []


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


def add_gradients(totals: Gradients, terms: Gradients) -> Gradients:
    return [
        total if term is None else term.detach() if total is None else total + term.detach()
        for total, term in zip(totals, terms, strict=True)
    ]


def _within_reach(thing: object, depth: int = 3) -> Iterator[nn.Module]:
    """The modules that a function is, belongs to, closes over or names as globals."""
    if isinstance(thing, nn.Module):
        yield thing
    elif callable(thing) and not isinstance(thing, type) and depth:
        near = [getattr(thing, "__self__", None), *getattr(thing, "__dict__", {}).values()]
        if isinstance(thing, partial):
            near += [thing.func, *thing.args, *thing.keywords.values()]
        for cell in getattr(thing, "__closure__", None) or ():
            with suppress(ValueError):  # The variable has no value yet.
                near.append(cell.cell_contents)
        if hasattr(thing, "__code__") and hasattr(thing, "__globals__"):
            near += [thing.__globals__.get(name) for name in thing.__code__.co_names]
        for other in near:
            yield from _within_reach(other, depth - 1)


class ModuleWeights:
    """The parameters and buffers that the modules behind some functions have now.

    The field is called again later, when `torch.func.functional_call` has taken back what it lent.
    """

    def __init__(self, functions: Iterable[object]) -> None:
        roots = {id(m): m for function in functions for m in _within_reach(innermost(function))}
        self._slots = [
            (store, name, tensor)
            for root in roots.values()
            for module in root.modules()
            for store in tensor_stores(module)
            for name, tensor in store.items()
            if tensor is not None
        ]

    @contextmanager
    def restored(self, substitute: Callable[[Tensor], Tensor] = lambda x: x) -> Iterator[None]:
        """Within this the modules have those tensors again, or what `substitute` makes of them."""
        wanted = [(store, name, substitute(x)) for store, name, x in self._slots if name in store]
        moved = [(store, name, x, store[name]) for store, name, x in wanted if store[name] is not x]
        for store, name, then, _ in moved:
            store[name] = then
        try:
            yield
        finally:
            for store, name, _, now in moved:
                store[name] = now
