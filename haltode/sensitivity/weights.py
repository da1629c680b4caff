"""Giving modules back the weights that they had in the forward pass.

The field is called again later, when `torch.func.functional_call` has taken back what it lent.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from torch import nn


def owners(functions: Iterable[object]) -> list[nn.Module]:
    """The modules that these functions are, or are methods of."""
    candidates = (getattr(function, "__self__", function) for function in functions)
    return [candidate for candidate in candidates if isinstance(candidate, nn.Module)]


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


class Weights:
    """The parameters and buffers that the modules behind some functions have now."""

    def __init__(self, functions: Iterable[object]) -> None:
        roots = {id(m): m for function in functions for m in _within_reach(function)}
        self._slots = [
            (store, name, tensor)
            for root in roots.values()
            for module in root.modules()
            for store in (module._parameters, module._buffers)
            for name, tensor in store.items()
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        moved = [(s, name, x, s[name]) for s, name, x in self._slots if s.get(name, x) is not x]
        for store, name, then, _ in moved:
            store[name] = then  # type: ignore[assignment]
        try:
            yield
        finally:
            for store, name, _, now in moved:
                store[name] = now  # type: ignore[assignment]
