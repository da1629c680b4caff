"""torchdiffeq's states, which are tensors or tuples of them, and its functions of those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


def each(function: Function, *states: Any) -> Any:
    """Apply a function to states, which are tensors or tuples of them."""
    if isinstance(states[0], Tensor):
        return function(*states)
    return tuple(function(*parts) for parts in zip(*states, strict=True))


def parts_of(state: Any) -> tuple[Any, ...]:
    return state if isinstance(state, tuple) else (state,)


def is_real(y0: Any) -> bool:
    parts = parts_of(y0)
    kinds = {part.dtype if isinstance(part, Tensor) and part.numel() else None for part in parts}
    return kinds in ({torch.float32}, {torch.float64})


def is_complex(y0: Any) -> bool:
    return all(isinstance(part, Tensor) and part.is_complex() for part in parts_of(y0))


def as_complex(state: Any) -> Any:
    return each(lambda part: torch.complex(*part.unbind(-1)), state)


class RowByRow:
    """A function of one system at a scalar time, as one of many rows, each at its own time."""

    def __init__(self, function: Function, is_event: bool = False) -> None:
        self.function, self.is_event = function, is_event
        # What tells one function's recordings from another's. A wrapper may be new at each solve.
        self.__code__ = getattr(function, "__code__", type(function))

    def __call__(self, t: Tensor, y: Any) -> Any:
        if not t.ndim:  # The tracer gives it the system as it is.
            return self.function(t, y)
        if (count := t.shape[0]) == 1:
            return self._on_row(0, t, y)
        # The next call may write into the same buffer.
        rows = [each(torch.clone, self._on_row(row, t, y)) for row in range(count)]
        return each(lambda *parts: torch.cat(parts), *rows)

    def _on_row(self, row: int, t: Tensor, y: Any) -> Any:
        out = self.function(t[row], each(lambda part: part[row], y))
        return out.reshape(1, -1) if self.is_event else each(_as_one_row, y, out)


def _as_one_row(states: Tensor, slope: Tensor) -> Tensor:
    shape = states.shape[1:]
    return slope.reshape(1, *shape) if slope.numel() == shape.numel() else slope.expand(1, *shape)
