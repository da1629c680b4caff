"""Calling a function with other tensors in the place of those that it closes over."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode import _torch
from haltode.core.interpolant import Interpolant

Substitute = Callable[[Tensor], Tensor]


class Substituting:
    """A function whose calls of torch get `substitute(tensor)` in the place of each tensor.

    Args:
        own: If given, it collects by id the function's arguments and all that it computes.
    """

    def __init__(
        self,
        substitute: Substitute,
        function: Callable[..., Any],
        own: dict[int, Tensor] | None = None,
    ) -> None:
        self.__wrapped__, self._substitute, self._own = function, substitute, own

    def __call__(self, *args: Any) -> Any:
        mode = _SubstitutingMode(self._substitute, self._own)
        with mode:
            out = self.__wrapped__(*mode.noted(args))
        return mode.replaced(out)


class _SubstitutingMode(TorchFunctionMode):
    def __init__(self, substitute: Substitute, own: dict[int, Tensor] | None) -> None:
        self._substitute, self._own = substitute, own

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.noted(func(*self.replaced(args), **self.replaced(kwargs or {})))

    def noted(self, value: Any) -> Any:
        if self._own is not None:
            self._own |= {id(x): x for x in _torch.tree_leaves(value) if isinstance(x, Tensor)}
        return value

    def replaced(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._substitute(value)
        if type(value) in (tuple, list):
            return type(value)(map(self.replaced, value))
        if type(value) is dict:
            return {key: self.replaced(x) for key, x in value.items()}
        if isinstance(value, Interpolant):
            times, values = self._substitute(value.times), self._substitute(value.values)
            if times is not value.times or values is not value.values:
                return value._on_rows(times, values, value._rows)
        return value
