"""What tracing gives: the user's functions, as results in a graph of one sample's numbers."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from haltode.solvers.fused.program.graph import Graph, without_garbage_collection


class TensorShape(NamedTuple):
    shape: tuple[int, ...]  # for a tensor of `args`, that of one sample
    requires_grad: bool
    tangent: int | None = None  # where that is in the same list of tensors


class EventColumn(NamedTuple):
    owner: int  # which of the user's events it belongs to
    direction: int
    reset: int  # its place among the model's functions, or −1


@dataclass(frozen=True, eq=False)
class TracedModel:
    graph: Graph
    # The results of the field; and if there are events or impulses, of all the events together, of
    # each reset, and of each impulse.
    functions: list[list[int]]
    events: list[EventColumn]
    impulses: int
    state_sizes: Sequence[int]  # of the tensors in the user's state
    quadrature_sizes: Sequence[int]
    shared: Sequence[TensorShape]
    row_data: Sequence[TensorShape]
    literals: list[float]  # those among the shared numbers. Later ones are a program's constants.
    forward_mode: bool  # whether it has tangents
    # Whether a function gives NaN where a guard fails, or an index or an integer is out of range.
    has_requirements: bool
    resolution: float  # of the narrowest type of floating-point number that it computes in
    is_narrowed: bool  # It computes in float32 what torch, given a float64 constant, does not.
    # Of an SDE: the factor of each entry's own noise, or a matrix with a row for each entry of the
    # user's state and a column for each of the `noises`.
    diffusion: list[int] = field(default_factory=list)
    noises: int = 0
    has_diagonal_noise: bool = False
    # What has been built from it. That adds to the graph, so it takes the lock.
    built: dict[Any, Any] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def size(self) -> int:
        return len(self.functions[0])

    @property
    def part_sizes(self) -> list[int]:
        """Of the arrays that a state is handed back in."""
        return [sum(self.state_sizes), *self.quadrature_sizes]

    def is_checked_in_time(self, function: int) -> bool:
        """Whether its gradient in t is compared with the user's. No adjoint ODE needs the field's,
        but an SDE is always differentiated by backprop."""
        return function > 0 or bool(self.diffusion)

    @cached_property
    def x_size(self) -> int:
        """The entries after these, which the field never reads, are quadrature variables."""
        nodes = map(self.graph.node, self.graph.ancestors(self.functions[0] + self.diffusion))
        return 1 + max((node.detail for node in nodes if node.operation == "y"), default=0)

    def build_once(self, build: Any, *arguments: Any) -> Any:
        """`build(self, *arguments)`, which is kept for as long as the model is."""
        if (found := self.built.get(key := (build, arguments))) is None:
            with self.lock, without_garbage_collection():
                if (found := self.built.get(key)) is None:
                    found = self.built[key] = build(self, *arguments)
        return found
