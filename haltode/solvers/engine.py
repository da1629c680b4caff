"""The interface between the front end and an engine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jaxtyping import Float, Int64
from torch import Tensor

from haltode.core.problem import TimeTable
from haltode.core.solution import Resets, Stats
from haltode.core.system import States, Times


class EngineResult(NamedTuple):
    """The parts of a `Solution`, with flat states. No gradient comes from a row that failed."""

    y: States
    quadratures: Sequence[Tensor]  # of the problem's `quadrature_sizes`
    t: Times
    event: Int64[Tensor, " batch"]
    status: Int64[Tensor, " batch"]
    stats: Stats
    ys: Float[Tensor, "batch times state"] | None
    resets: Resets
    # None unless some row failed. Then it is the step that each row would have tried next.
    h_at_failure: Times | None


class Engine(Protocol):
    """Solves one problem.

    The backward pass is not a method here, because autograd is what calls it: an engine joins its
    results to the graph through autograd Functions of its own.
    """

    def solve(self) -> EngineResult: ...

    def evaluate(self, times: TimeTable) -> Float[Tensor, "batch times state"]:
        """After `solve`, the states that `t_eval=times` would have given."""
