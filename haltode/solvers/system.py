"""The user's problem, as functions of flat states on a subset of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from haltode.solvers.callback import Callback
from haltode.solvers.eager import run_eagerly
from haltode.solvers.layout import SUBSET_HINT, Layout, as_numbers

Times = Float[Tensor, " rows"]
States = Float[Tensor, "rows state"]
Rows = Int64[Tensor, " rows"]
Gaps = Float[Tensor, "rows events"]
Rhs = Callable[[Times, States], States]
Stage = Callable[[States], States]


class Field(Protocol):
    """What a stepper follows."""

    def __call__(self, t: Times, y: States, /) -> States: ...

    def at(self, times: Float[Tensor, "times rows"], /) -> Sequence[Stage]:
        """The field at each of a step's times. Knowing them all lets it share work among them."""

    def plain(self) -> Any:
        """The same, with nothing that the compiler cannot follow."""


@dataclass(frozen=True)
class Level:
    """The event that one entry of the state, which can only rise, reaches a value."""

    column: int
    value: float

    def __call__(self, t: Times, y: States) -> Float[Tensor, " rows"]:
        return y[:, self.column] - self.value


def clock_dtype(device: torch.device) -> torch.dtype:
    """Time is kept in float64 whatever the state's type, on every device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


class Events:
    """The event functions, whose results stand side by side as columns."""

    def __init__(
        self,
        functions: Sequence[Callback],
        directions: Sequence[int],
        resets: Sequence[Callback | None],
    ) -> None:
        self.functions, self.resets = functions, resets
        first = functions[0].function
        self.level = first if isinstance(first, Level) else None
        self._directions = directions
        self._known = False

    def note_columns(self, gaps: Sequence[Gaps]) -> None:
        """Learn from the first results which function each column belongs to."""
        if self._known:
            return
        owners = [i for i, gap in enumerate(gaps) for _ in range(gap.shape[1])]
        self.owner = gaps[0].new_tensor(owners, dtype=torch.int64)
        self.direction = gaps[0].new_tensor([self._directions[i] for i in owners])
        self.carries_on = gaps[0].new_tensor([self.resets[i] is not None for i in owners]).bool()
        self._known = True


@dataclass(frozen=True)
class System:
    field: Callback
    events: Events | None
    diffusion: Callback | None
    data: tuple[Tensor, ...]  # the tensors in `args`, for the whole batch
    select: Callable[[Sequence[Tensor], Rows], tuple[Any, ...]]  # some rows' `args`, from `data`
    rows: Rows  # in the whole batch
    # The times that the field may see: just inside the jumps on either side.
    window: Float[Tensor, "rows 2"] | None = None
    # Makes each call of the field, to see what it depends on.
    spy: Callable[..., Tensor] | None = None
    # If set, the field reads only so many entries x of the state, and the rest are integrals along
    # x. Its function then has the methods `velocity(t, x)` and `integrand(t, x)` for the two parts.
    reads: int | None = None

    def take(self, rows: Rows) -> "System":
        window = None if self.window is None else self.window[rows]
        return replace(self, rows=self.rows.index_select(0, rows), window=window)

    def functions(self) -> list[Callable[..., Any]]:
        """Those of the user's that a backward pass may call again."""
        callbacks = [self.field, self.diffusion, *(self.events.functions if self.events else ())]
        return [callback.function for callback in callbacks if callback is not None]

    @cached_property
    def _extra(self) -> tuple[Any, ...]:
        return self.select(self.data, self.rows)

    def __call__(self, t: Times, y: States) -> States:
        """The field."""
        t = self._inside(t.to(y.dtype))
        if self.spy is None:
            return _kept(self.like_state(self.field, t, y))
        return _kept(self.spy(partial(self.like_state, self.field, t, y)))

    slope = __call__

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self, t) for t in times.unbind()]

    def each(self, times: Float[Tensor, "steps times rows"]) -> list["System"]:
        """The field for each step of a stride."""
        return [self] * len(times)

    def velocity(self, t: Times, x: States) -> States:
        """The slope of the entries that the field `reads`. `t` has the type of `x`."""
        if self.spy is None:
            return _kept(self.field.call_part("velocity", t, x))
        return _kept(self.spy(partial(self.field.call_part, "velocity", t, x)))

    def integrand(self, t: Times, x: States) -> Tensor:
        """The slope of the other entries, at any number of points."""
        call = partial(self.field.call_part, "integrand", t, x)
        return _tracked(call() if self.spy is None else self.spy(call, always=True))

    def plain(self) -> "PlainSystem":
        """A field that the compiler can follow has no branch that a `spy` would find."""
        extra = self.select(self.data, self.rows)
        return PlainSystem(self.field.function, self.field.layout, extra, self.window, self.rows)

    def noise(self, t: Times, y: States) -> States:
        assert self.diffusion is not None
        return self.like_state(self.diffusion, self._inside(t.to(y.dtype)), y)

    def like_state(self, function: Callback, t: Times, y: States) -> States:
        """The result of a function that returns something shaped like the state."""
        out = function(t if t.dtype == y.dtype else t.to(y.dtype), y, self._extra)
        # A flat state that came back as it should is the usual case, and this is the inner loop.
        if not (function.layout.flat and type(out) is Tensor and _alike(out, y)):
            out = function.layout.flatten(function.name, out, y.shape[0], y.dtype)
        return _tracked(out)

    def gap(self, t: Times, y: States) -> Gaps:
        """The event functions, whose changes of sign are the events."""
        assert self.events is not None
        gaps = []
        for function in self.events.functions:
            out = as_numbers("event", function(t.to(y.dtype), y, self._extra), y.dtype)
            if out.ndim not in (1, 2) or len(out) != len(y) or out.shape[1:] == (0,):
                raise ValueError(
                    f"`event` returned shape {tuple(out.shape)} for {len(y)} rows; it must be "
                    f"({len(y)},), or ({len(y)}, K) for K events. {SUBSET_HINT}"
                )
            gaps.append(out[:, None] if out.ndim == 1 else out)
        self.events.note_columns(gaps)
        return _tracked(gaps[0] if len(gaps) == 1 else torch.cat(gaps, 1))

    def gap_of(self, event: Rows, t: Times, y: States) -> Float[Tensor, " rows"]:
        """Each row's own column of `gap`."""
        return self.gap(t, y).gather(1, event[:, None])[:, 0]

    def gap_gradient(self, event: Rows, t: Times, y: States) -> tuple[Times, States] | None:
        """∂g/∂t and ∂g/∂y of each row's own event, or None if autograd cannot give them."""
        t, y = (x.detach().to(y.dtype).requires_grad_() for x in (t, y))
        try:
            with torch.enable_grad(), run_eagerly():
                gap = self.gap_of(event, t, y).sum()
                dg_dt, dg_dy = torch.autograd.grad(gap, (t, y), materialize_grads=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # It has run without autograd, as an event in NumPy does.
            return None
        return dg_dt, dg_dy

    def _inside(self, t: Times) -> Times:
        if self.window is None:
            return t
        inside = t.detach().clamp(self.window[:, 0], self.window[:, 1])
        return inside + (t - t.detach()) if t.requires_grad else inside


class PlainSystem(NamedTuple):
    """A `System`'s field, without the checks."""

    function: Any
    layout: Layout
    extra: tuple[Any, ...]
    window: Tensor | None
    rows: Rows  # Here so that their number is marked as dynamic: an interpolant holds them.

    def slope(self, t: Times, y: States) -> States:
        t = t.to(y.dtype)
        t = t if self.window is None else t.clamp(self.window[:, 0], self.window[:, 1])
        out = self.function(t, self.layout.unflatten(y), *self.extra)
        return self.layout.flatten("field", out, y.shape[0], y.dtype)

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self.slope, t) for t in times.unbind()]

    def velocity(self, t: Times, x: States) -> States:
        return self.function.velocity(t, x)

    def integrand(self, t: Times, x: States) -> Tensor:
        return self.function.integrand(t, x)


class Driving(NamedTuple):
    """The field of the entries that a system's field reads."""

    system: Any

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self.system.velocity, t) for t in times.unbind()]

    def plain(self) -> "Driving":
        return Driving(self.system.plain())


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def _kept(slope: States) -> States:
    """A step holds on to its slopes, and a field may write each into the same buffer."""
    return slope if torch.is_grad_enabled() else _tracked(slope).clone()


def _tracked(out: Tensor) -> Tensor:
    """Without the graph of a function that turned autograd on for itself."""
    return out.detach() if out.requires_grad and not torch.is_grad_enabled() else out
