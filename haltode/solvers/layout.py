"""Between a user's state, which may be a tuple or dict of tensors, and the engines' flat one."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_unflatten

SUBSET_HINT = (
    "haltode calls the field and the event on any subset of the rows, in any order. "
    "Pass per-sample data through `args` instead of closing over it."
)


@dataclass(frozen=True)
class Layout:
    shapes: tuple[tuple[int, ...], ...]  # of each tensor, for one sample
    tree: TreeSpec | None  # None for a single tensor

    @property
    def flat(self) -> bool:
        """Whether the user's state is already (batch, state)."""
        return self.tree is None and len(self.shapes[0]) == 1

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def unflatten(self, flat: Tensor) -> Any:
        """From (..., state), keeping the leading axes."""
        if self.tree is None:
            (shape,) = self.shapes
            return flat if len(shape) == 1 else flat.reshape(flat.shape[:-1] + shape)
        # Copies, so that a module can `view` them.
        parts = zip(flat.split(self.sizes, -1), self.shapes, strict=True)
        tensors = [part.contiguous().view(flat.shape[:-1] + shape) for part, shape in parts]
        return tree_unflatten(tensors, self.tree)

    def parts(self, name: str, value: Any) -> list[Any]:
        """What `value` has in the place of each of the state's tensors."""
        if self.tree is None:
            return [value]
        if self.tree.type in (tuple, list) and isinstance(value, tuple | list):
            value = self.tree.type(value)
        try:
            return self.tree.flatten_up_to(value)
        except ValueError as error:
            raise ValueError(f"`{name}` must have the structure of `y0`. {error}") from None

    def flatten(self, name: str, value: Any, rows: int, dtype: torch.dtype) -> Tensor:
        """What the function `name` returned for `rows` rows, as (rows, state)."""
        flat = []
        for part, shape in zip(self.parts(name, value), self.shapes, strict=True):
            part = as_numbers(name, part, dtype)
            if part.shape != (rows, *shape):
                raise ValueError(
                    f"`{name}` returned shape {tuple(part.shape)} for a state of shape "
                    f"{(rows, *shape)}; they must be equal. {SUBSET_HINT}"
                )
            flat.append(part if len(shape) == 1 else part.reshape(rows, math.prod(shape)))
        return flat[0] if len(flat) == 1 else torch.cat(flat, 1)


def as_numbers(name: str, out: object, dtype: torch.dtype) -> Tensor:
    if not isinstance(out, Tensor):
        raise TypeError(f"`{name}` must return a tensor, not {type(out).__name__}.")
    if out.dtype == dtype:
        return out
    if out.dtype == torch.bool:
        raise TypeError(f"`{name}` returned booleans. Return numbers: `y - 1` in place of `y > 1`.")
    if out.is_complex():
        raise TypeError(f"`{name}` returned complex numbers. Use `torch.view_as_real`.")
    return out.to(dtype)
