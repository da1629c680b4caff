"""`compile=True`: each Runge–Kutta step, with the field inside it, as one compiled graph.

A field takes part through `unpacked()`, which gives (f, function, data) such that it is
f(function, data, t, y). `function` is the user's, and the compiler can follow `f`.
"""

import warnings
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from haltode.solvers.batched import ExplicitStepper, functional_step
from haltode.solvers.stepper import rms
from haltode.solvers.system import States, Times


def _step(
    field: Callable[..., States],
    function: Callable[..., Any],
    data: tuple[Any, ...],
    method: tuple[Any, tuple[float, ...] | None],
    state: tuple[Times, Times, Tensor, States, States],
    tolerances: tuple[Tensor, Tensor, Tensor | None],
) -> tuple[States, Tensor, Tensor]:
    (stages, error), (t, end, h, y, f), (rtol, atol, weights) = method, state, tolerances
    y1, slopes = functional_step(lambda t, y: field(function, data, t, y), stages, t, end, y, f)
    size = torch.zeros_like(h[:, 0])
    if error is not None:
        estimate = h * sum(w * slope for w, slope in zip(error, slopes, strict=True))
        size = rms(estimate / (atol + rtol * torch.maximum(y.abs(), y1.abs())), weights)
    # The compiler would fold the x · 0 of `nan_unless_finite` away.
    finite = (y1 + slopes[-1]).isfinite().all(1)
    return y1, torch.stack(slopes), torch.where(finite, size, torch.nan)


class _Graphs:
    """The compiled forms of `_step` for one kind of problem, or None if it has none."""

    def __init__(self, name: str) -> None:
        # The compiler keeps a few graphs for each code object, so each kind gets a copy of its own.
        copy = FunctionType(_step.__code__.replace(co_name=name), _step.__globals__)
        self.step: Callable[..., Any] | None = torch.compile(copy, fullgraph=True)


@lru_cache(maxsize=64)
def _graphs(kind: Hashable) -> _Graphs:
    return _Graphs(f"step_{hash(kind) % 2**32}")


def _structure(function: Callable[..., Any]) -> Hashable:
    if isinstance(function, nn.Module):
        return tuple(map(type, function.modules())), tuple(p.shape for p in function.parameters())
    return getattr(function, "__code__", None) or type(function).__qualname__


class CompiledStepper(ExplicitStepper):
    _graphs: _Graphs | None = None

    def _try(
        self, rhs: Any, end: Times, h: Tensor, atol: float | Tensor
    ) -> tuple[States, Tensor, Tensor]:
        settings, y = self.settings, self.y
        field, function, data = rhs.unpacked()
        if self._graphs is None:
            self._graphs = _graphs(
                (field, _structure(function), settings.method, y.shape[1], y.dtype)
            )
            self._rtol = y.new_tensor(settings.rtol)
        # A single row would be compiled for on its own.
        if self._graphs.step is None or len(y) == 1:
            return super()._try(rhs, end, h, atol)

        state = tuple(x.clone() if x._is_view() else x for x in (self.t, end, h, y, self.f))
        atol = torch.as_tensor(atol, dtype=y.dtype, device=y.device)
        for x in (*state, *tree_leaves(data), *([atol] if atol.ndim == 2 else [])):
            if isinstance(x, Tensor) and x.shape[:1] == y.shape[:1]:
                torch._dynamo.maybe_mark_dynamic(x, 0)
        method = settings.tableau.later_stages, settings.tableau.error
        try:
            out = self._graphs.step(
                field, function, data, method, state, (self._rtol, atol, settings.weights)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            out = super()._try(rhs, end, h, atol)  # A fault of the field's own is raised here.
            self._graphs.step = None
            reason = str(error).strip().splitlines()[0]
            warnings.warn(
                f"The field cannot be compiled, and runs as it is: {reason}", stacklevel=2
            )
            return out
        self.calls += len(method[0])
        return out
