"""`compile=True`: each Runge–Kutta step, with the field inside it, as one compiled graph."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from haltode.solvers.dense import Steps
from haltode.solvers.explicit import ExplicitStepper
from haltode.solvers.stepper import Attempt
from haltode.solvers.system import Field, PlainSystem, Times


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _Graph:
    """The compiled form of a method for one kind of problem, or None if it has none."""

    def __init__(self, name: str) -> None:
        # The compiler keeps a few graphs for each code object, so each kind gets a copy of its own.
        copy = FunctionType(_call.__code__.replace(co_name=name), _call.__globals__)
        self.call: Callable[..., Any] | None = torch.compile(copy, fullgraph=True)


@lru_cache(maxsize=64)
def _graph(kind: object) -> _Graph:
    return _Graph(f"step_{hash(kind) % 2**32}")


def _structure(field: Any) -> object:
    if not isinstance(field, PlainSystem):
        return type(field), _structure(field.system)
    if isinstance(function := field.function, nn.Module):
        return tuple(map(type, function.modules())), tuple(p.shape for p in function.parameters())
    return getattr(function, "__code__", None) or type(function).__qualname__


def _size_oblivious() -> AbstractContextManager[Any]:
    """Without this, the compiler starts again once the rows are few enough for some shortcut."""
    config: Any = import_module("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=True)


def _mark_rows(thing: Any, rows: int) -> None:
    """Tell the compiler that the number of rows will change."""
    for leaf in tree_leaves(thing):
        if isinstance(leaf, Steps):
            _mark_rows(list(vars(leaf).values()), rows)
        elif isinstance(leaf, Tensor):
            axes = [axis for axis, size in enumerate(leaf.shape) if size == rows]
            torch._dynamo.maybe_mark_dynamic(leaf, axes)


class CompiledStepper(ExplicitStepper):
    _graph: _Graph | None = None

    def step(self, rhs: Field, limit: Times, atol: float | Tensor) -> Attempt:
        # As numbers, the tolerances would be built into the graph.
        self.rtol, atol = (
            x if isinstance(x, Tensor) else self.y.new_full((), x) for x in (self.rtol, atol)
        )
        return super().step(rhs, limit, atol)

    def _run(self, function: Callable[..., Any], field: Any, *inputs: Any) -> Any:
        if len(self.y) == 1:  # It would be compiled for on its own.
            return function(self, field, *inputs)
        # The compiler would follow a view to its base, whose size is of no concern.
        plain, inputs = (
            field.plain(),
            tuple(x.detach() if isinstance(x, Tensor) else x for x in inputs),
        )
        context: AbstractContextManager[Any] = nullcontext()
        if self._graph is None:
            kind = function, _structure(plain), self.settings.method, self.y.shape[1], self.y.dtype
            self._graph = _graph(kind)
            _mark_rows((plain, inputs, self.snapshot()), len(self.y))
            context = _size_oblivious()
        if self._graph.call is None:
            return function(self, field, *inputs)
        try:
            with context:
                return self._graph.call(function, self, plain, *inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            out = function(self, field, *inputs)  # A fault of the field's own is raised here.
            self._graph.call = None
            reason = str(error).strip().splitlines()[0]
            warnings.warn(
                f"The field cannot be compiled, and runs as it is: {reason}", stacklevel=2
            )
            return out
