"""What an engine is asked to solve: a user's arguments, checked and flat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltode._torch import parameters_of
from haltode.core.system import States, System, Times
from haltode.options import Settings

T = TypeVar("T")
TimeTable = Float[Tensor, "batch times"]

# This stands for an infinite `t1`. A step of this length is still finite in float32.
HORIZON = 1e30


def changed(record: T, **fields: Any) -> T:
    """`dataclasses.replace` in a tenth of the time. Cached properties are copied too."""
    new = object.__new__(type(record))
    vars(new).update(vars(record), **fields)
    return new


def clock_type(device: torch.device) -> torch.dtype:
    """Time is kept in float64 whatever the state's type, on every device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def rounding(t: Tensor, dtype: torch.dtype) -> Tensor:
    """How far inside its segment the field is shown a time. Jumps twice as close are one to it."""
    limits = torch.finfo(dtype)
    return 2 * limits.eps * t.detach().abs() + limits.tiny


class Ties(Enum):
    """What is known of the entries of a user's `jump_t` that share a time."""

    HARMLESS = auto()  # There are none, or they have the same derivatives.
    REPEATS = auto()  # The others each repeat the entry before them, and may be padding.
    DISTINCT = auto()


@dataclass
class Span:
    """Each row's `t0` and `t1`. A number becomes a tensor only if an engine wants that."""

    ends: tuple[float | Times, float | Times]
    shared: tuple[bool, bool]  # for each end, whether the user gave one for all the rows
    batch: int
    device: torch.device

    @cached_property
    def t0(self) -> Times:
        return self._each_row(self.ends[0])

    @cached_property
    def t1(self) -> Times:
        return self._each_row(self.ends[1])

    def _each_row(self, end: float | Times) -> Times:
        if isinstance(end, Tensor):
            return end
        return torch.full((self.batch,), end, dtype=clock_type(self.device), device=self.device)

    @property
    def direction(self) -> Times:
        return 1 - 2 * (self.t1 < self.t0).to(self.t0.dtype)


@dataclass(frozen=True)
class Problem:
    system: System
    y0: States  # without the quadrature variables, which start at zero
    span: Span
    settings: Settings
    params: Sequence[Tensor] = ()
    jump_t: TimeTable | None = None  # The times of the impulses come first, in the tables' order.
    t_eval: TimeTable | None = None
    seed: int = 0
    mass: Tensor | None = None  # a matrix or its diagonal, which the front end takes out
    quadrature_sizes: tuple[int, ...] = ()  # of the tensors that those are handed back in
    detach_time: bool = False  # Treat each event's time as a constant.
    ties: Ties = Ties.HARMLESS
    pivots_all: bool = False  # Have `fused` pivot every algebraic row, however many there are.
    # These four are for the functions that stand in for torchdiffeq's.
    only_params: bool = False  # A continuous adjoint gives no other tensor a gradient.
    only_fused: bool = False  # Where `fused` would be passed over or would not gain, raise why.
    grid: Tensor | None = None  # where each fixed step ends, if not after `dt`
    time_dtype: torch.dtype | None = None  # of the stop times, if not the state's

    def whole_y0(self) -> States:
        """A copy of `y0`, with the quadrature variables."""
        return F.pad(self.y0, (0, sum(self.quadrature_sizes)))

    @cached_property
    def declared_parameters(self) -> list[Tensor]:
        """`params` and the parameters of the functions' modules. All get a gradient, if only 0."""
        functions = [] if self.only_params else self.system.functions()
        modules = [module for f in functions if (module := f.module) is not None]
        return [*self.params, *parameters_of(modules)]

    def on_rows(self, count: int) -> tuple[System, Times, States]:
        """The system, t0 and y0 of so many rows, which repeat if the batch has fewer."""
        rows = torch.arange(count, device=self.y0.device) % len(self.y0)
        return self.system.take(rows), self.span.t0[rows], self.whole_y0()[rows]

    def map_tensors(self, function: Callable[[Tensor, bool], Tensor]) -> "Problem":
        """With `function(tensor, whether it has rows)` for each of its tensors but `params`."""

        def of_rows(x: Any) -> Any:
            return function(x, True) if isinstance(x, Tensor) else x

        system, y0 = self.system, function(self.y0, True)
        span = replace(self.span, ends=tuple(map(of_rows, self.span.ends)), batch=len(y0))
        system = replace(
            system,
            rows=torch.arange(len(y0), device=y0.device),
            data=tuple(map(function, system.data, system.args.has_rows())),
            impulses=tuple(
                x._replace(values=tuple(map(of_rows, x.values))) for x in system.impulses
            ),
        )
        jump_t, t_eval = of_rows(self.jump_t), of_rows(self.t_eval)
        mass = None if self.mass is None else function(self.mass, False)
        return replace(
            self, system=system, y0=y0, span=span, jump_t=jump_t, t_eval=t_eval, mass=mass
        )
