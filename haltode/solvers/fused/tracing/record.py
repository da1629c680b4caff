"""What the recorder writes down: calls of torch, in a form that can be compared and hashed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode.source import Line

# Functions of a batch are recorded on this many rows, which few other axes are a multiple of.
ROWS = 11


class Reference(NamedTuple):
    """An argument that is not part of the record itself."""

    source: str  # "traced", "shared" or "number"
    number: int
    # A shared tensor's shape, strides, type and whether it requires grad; or if a number is whole.
    shape_and_type: Any = None


class Indices(NamedTuple):
    """A shared tensor of indices, sizes or truth values, whose values are part of the record."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: bytes


class Container(NamedTuple):
    """A list, a tuple or a slice; or a bool or a float, which would equal the same integer."""

    kind: type
    items: tuple[Any, ...]


class Call(NamedTuple):
    """`function` is one of torch's, or a word: "input", "output", "branch" or "slopes"."""

    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    detached: bool  # It was made under `no_grad`.
    # Of each result: its number among the traced tensors, its shape and its type.
    results: tuple[tuple[int, torch.Size, torch.dtype], ...]


class Memo:
    """The recordings made so far of some functions, as a tree with a call at each node."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.line: Line | None = None  # where the user first made it
        self.new: list[Tensor] = []  # those of its results that no earlier call has returned
        self.container: Any = None  # the type that holds the results, or None for a single tensor
        self.next: dict[object, Memo] = {}
        self.known: Any = None  # At the end of a recording, what has been found out about it.


def references_in(encoded: Iterable[Any]) -> list[Reference]:
    found = []
    for item in encoded:
        if isinstance(item, Reference):
            found.append(item)
        elif isinstance(item, tuple):
            found += references_in(item)
    return found
