"""The tensors and the numbers among a call's arguments, however deep in lists and dicts.

Pytrees would do the same, but slowly, and in cycles of references that keep the tensors alive.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [x for item in value for x in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def numbers_in(value: Any) -> list[Any]:
    """A NaN is given as text, which equals itself."""
    if isinstance(value, Tensor):
        return []
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple | range):
        return [x for item in value for x in numbers_in(item)]
    return [value if value == value else "nan"] if isinstance(value, int | float | Real) else []


def shares_memory(a: Tensor, b: Tensor) -> bool:
    is_dense = a.layout is b.layout is torch.strided
    return is_dense and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
