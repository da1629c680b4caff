"""`compile=True`: each Runge–Kutta step, with the field inside it, as one compiled graph."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from haltode._torch import mark_dynamic, size_oblivious, tree_leaves
from haltode.core.dense import DenseSteps
from haltode.core.stepper import Attempt, Stepper
from haltode.core.system import CompilableSystem, System, Times, VectorField

CompilerOptions = tuple[tuple[str, Any], ...]


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class CompiledFunction:
    """The compiled form of a method for one kind of problem, or None if it has none."""

    checked = False  # whether it has passed the first-use check of a CUDA graph

    def __init__(self, name: str, options: CompilerOptions) -> None:
        # The compiler keeps a few graphs for each code object, so each kind gets a copy of its own.
        copy = FunctionType(_call.__code__.replace(co_name=name), _call.__globals__)
        self.call: Callable[..., Any] | None = torch.compile(
            copy, fullgraph=True, options=dict(options)
        )


@lru_cache(maxsize=64)
def _compile(kind: object, options: CompilerOptions) -> CompiledFunction:
    return CompiledFunction(f"step_{hash(kind) % 2**32}", options)


def _structure(field: Any) -> object:
    if not isinstance(field, CompilableSystem):
        return type(field), _structure(field.system)
    return tuple(_outline(getattr(f, "__wrapped__", f)) for f in field.functions)


def _system_of(field: Any) -> System:
    return field if isinstance(field, System) else _system_of(field.system)


def _warn_of_no_compiling(reason: str) -> None:
    warnings.warn(f"The field cannot be compiled, and runs as it is: {reason}", stacklevel=3)


def _outline(function: Any) -> object:
    if isinstance(function, nn.Module):
        return tuple(map(type, function.modules())), tuple(p.shape for p in function.parameters())
    return getattr(function, "__code__", None) or type(function).__qualname__


def _mark_rows(thing: Any, rows: int) -> None:
    """Tell the compiler that the number of rows will change."""
    for leaf in tree_leaves(thing):
        if isinstance(leaf, DenseSteps):
            _mark_rows(list(vars(leaf).values()), rows)
        elif isinstance(leaf, Tensor):
            axes = [axis for axis, size in enumerate(leaf.shape) if size == rows]
            mark_dynamic(leaf, axes)


class CompiledStepper(Stepper):
    compiler_options: CompilerOptions = ()
    _compiled: CompiledFunction | None = None

    def step(self, field: VectorField, limit: Times, atol: float | Tensor) -> Attempt:
        # As numbers, the tolerances would be built into the graph.
        self.controller.rtol, atol = (
            x if isinstance(x, Tensor) else self.y.new_full((), x)
            for x in (self.controller.rtol, atol)
        )
        return super().step(field, limit, atol)

    def run(self, function: Callable[..., Any], owner: Any, field: Any, *inputs: Any) -> Any:
        if len(self.y) == 1:  # The compiler would make a graph just for this size.
            return function(owner, field, *inputs)
        if _system_of(field).needs_guard():
            _warn_of_no_compiling("it reads values into Python, or is not known to be row-wise")
            return function(owner, field, *inputs)
        # The compiler would follow a view to its base, whose size is of no concern.
        inputs = tuple(x.detach() if isinstance(x, Tensor) else x for x in inputs)
        compilable, first = field.compilable(), self._compiled is None
        if self._compiled is None:
            shape = self.settings.method, self.y.shape[1], self.y.dtype
            kind = function, _structure(compilable), *shape
            self._compiled = _compile(kind, self.compiler_options)
            _mark_rows((compilable, inputs, self.snapshot()), len(self.y))
        if self._compiled.call is None:
            return function(owner, field, *inputs)
        try:
            with size_oblivious() if first else nullcontext():
                call = partial(self._compiled.call, function, owner, compilable, *inputs)
                return self._call_compiled(self._compiled, call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            out = function(owner, field, *inputs)  # A fault of the field's own is raised here.
            self._compiled.call = None
            _warn_of_no_compiling(str(error).strip().splitlines()[0])
            return out

    def _call_compiled(self, compiled: CompiledFunction, call: Callable[[], Any]) -> Any:
        return call()
