"""Putting a system in other variables, by wrapping each of its functions."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import StateLayout, States, Times, UserFunction
from haltode.core.system import System

# (the function as it was, t, the new flat state, the other arguments) → the new flat result
Rule = Callable[[UserFunction, Times, States, Sequence[Any]], Tensor]


def layout_of_vectors(sizes: Sequence[int]) -> StateLayout:
    """The parts stay apart, because the error norm holds each of them to the tolerance."""
    tree = None if len(sizes) == 1 else _torch.tree_flatten(tuple(sizes))[1]
    return StateLayout(tuple((size,) for size in sizes), tree)


def _returns_a_state(function: UserFunction) -> bool:
    return function.name not in ("event", "halting")


def call_flat(function: UserFunction, t: Times, y: States, others: Sequence[Any]) -> Tensor:
    """The result as a flat state if it is shaped like one, and otherwise as it is."""
    out = function.function(t, function.layout.unflatten(y), *others)
    if not _returns_a_state(function):
        return out
    return function.layout.flatten(function.name, out, y.shape[0], y.dtype)


def recast(function: UserFunction, layout: StateLayout, rule: Rule) -> UserFunction:
    """`layout` is one of vectors, and that of the new state."""
    return UserFunction(function.name, _Recast(function, layout, rule), layout)


def with_functions(system: System, change: Callable[[UserFunction], UserFunction]) -> System:
    """With `change(function)` in the place of each of the user's."""
    events = copy(system.events)
    if events is not None and events.threshold is None:
        events.functions = list(map(change, events.functions))
        events.resets = [reset and change(reset) for reset in events.resets]
    return replace(
        system,
        field=change(system.field),
        integrand=system.integrand and change(system.integrand),
        diffusion=system.diffusion and change(system.diffusion),
        events=events,
        impulses=tuple(table._replace(apply=change(table.apply)) for table in system.impulses),
    )


class _Recast:
    # In slots, these are spared the tracer's search for the variables that a function changes.
    __slots__ = ("__dict__", "_function", "_layout", "_rule")

    def __init__(self, function: UserFunction, layout: StateLayout, rule: Rule) -> None:
        self.__wrapped__ = function.function
        self._function, self._layout, self._rule = function, layout, rule

    def __call__(self, t: Times, state: Any, *others: Any) -> Any:
        if self._layout.tree is None:
            return self._rule(self._function, t, state, others)
        out = self._rule(self._function, t, torch.cat(state, 1), others)
        return out.split(self._layout.sizes, 1) if _returns_a_state(self._function) else out
