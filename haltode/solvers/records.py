"""Frozen dataclasses of tensors, which can be transformed as a whole."""

from collections.abc import Callable
from typing import Self

from torch import Tensor


class Record:
    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with the function applied to each tensor, in nested records too."""

        def visit(value: object) -> object:
            if isinstance(value, Record):
                return value.map(function)
            return function(value) if isinstance(value, Tensor) else value

        return type(self)(**{name: visit(value) for name, value in vars(self).items()})
