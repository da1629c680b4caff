"""The user's functions, as functions of flat states on any subset of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from haltode import _torch
from haltode.core.functions import EventValues as EventValues
from haltode.core.functions import States as States
from haltode.core.functions import Times as Times
from haltode.core.functions import UserFunction, Wrapper, as_event_values
from haltode.core.interpolant import Interpolant
from haltode.core.noise import Diffusion, flatten_diffusion
from haltode.core.scalar_time import Flatten as Flatten
from haltode.core.scalar_time import (
    expects_scalar_time,
    may_come_from_shapes,
    with_scalar_time_hint,
)

Rows = Int64[Tensor, " rows"]
Rhs = Callable[[Times, States], States]
Stage = Callable[[States], States]  # the field at one stage's time


class VectorField(Protocol):
    """The right-hand side that a method integrates: the user's, or that of its adjoint."""

    def __call__(self, t: Times, y: States, /) -> States: ...

    def at(self, times: Float[Tensor, "times rows"], /) -> Sequence[Stage]:
        """The field at each of a step's times. Knowing them all lets it share work among them."""


class Guard(Protocol):
    """Makes a system's calls, so that no row's result depends on which rows share its call."""

    # For each function, the most rows on which it can be called without the guard.
    free_up_to: dict[UserFunction, float]

    def call(
        self,
        system: "System",
        function: UserFunction,
        flatten: Flatten,
        t: Times,
        y: States,
        values: tuple[Any, ...],
    ) -> Tensor:
        """`values` are an impulse's, which the function gets before `args`."""


@dataclass(frozen=True)
class Threshold:
    """The event that one entry of the state, which can only rise, reaches a value.

    The column counts the quadrature variables too. It cannot cross twice within a step, so an
    engine need not search the steps for it.
    """

    column: int
    value: float

    def __call__(self, t: Times, y: States, *args: Any) -> Float[Tensor, " rows"]:
        return y[:, self.column] - self.value


class Events:
    """The event functions, whose values stand side by side as the columns of g.

    Args:
        impulses_before: For each function, how many impulses precede it in the user's list.
    """

    def __init__(
        self,
        functions: Sequence[UserFunction],
        directions: Sequence[int],
        resets: Sequence[UserFunction | None],
        impulses_before: Sequence[int] = (),
    ) -> None:
        self.impulses_before = impulses_before
        self.functions, self.directions, self.resets = functions, directions, resets
        first = functions[0].function
        self.threshold = first if isinstance(first, Threshold) else None
        self._columns_known = False

    def wrapped_in(self, wrap: Wrapper) -> "Events":
        functions = [f if self.threshold else f.wrapped_in(wrap) for f in self.functions]
        resets = [reset and reset.wrapped_in(wrap) for reset in self.resets]
        return Events(functions, self.directions, resets, self.impulses_before)

    def learn_columns(self, values: Sequence[EventValues]) -> None:
        """Set each column's `owner` (its function), `direction` and `has_reset`, once."""
        if self._columns_known:
            return
        owners = [i for i, g in enumerate(values) for _ in range(g.shape[1])]
        self.owner = values[0].new_tensor(owners, dtype=torch.int64)
        self.direction = values[0].new_tensor([self.directions[i] for i in owners])
        self.has_reset = values[0].new_tensor([self.resets[i] is not None for i in owners]).bool()
        self._columns_known = True


class ImpulseTable(NamedTuple):
    """The values of one `Impulse`. Its times are among the problem's `jump_t`."""

    apply: UserFunction
    values: tuple[Tensor, ...]  # (batch, times, ...) each
    tree: _torch.TreeSpec

    @property
    def length(self) -> int:
        return self.values[0].shape[1]


class ArgsLayout(NamedTuple):
    """How to put `args` together again from its tensors. An interpolant has two of those."""

    signals: Sequence[Interpolant | None] = ()  # for each leaf of `args`, None if it is a tensor
    tree: _torch.TreeSpec | None = None  # None for a single leaf
    masks: int = 0  # So many leaves at the end are dropout's, and make one more argument.

    def select(self, data: Sequence[Tensor], rows: Rows) -> tuple[Any, ...]:
        """What to pass to the functions after t and y, for these rows."""
        each = iter(data)
        return self.assemble(
            [
                next(each)[rows]
                if signal is None
                else signal._on_rows(next(each), next(each), rows)
                for signal in self.signals
            ]
        )

    def assemble(self, leaves: list[Any]) -> tuple[Any, ...]:
        if self.masks:
            return *self._replace(masks=0).assemble(leaves[: -self.masks]), leaves[-self.masks :]
        return tuple(leaves) if self.tree is None else (_torch.tree_unflatten(leaves, self.tree),)

    def has_rows(self) -> list[bool]:
        """For each tensor, whether its first axis is the batch."""
        each = ([True] if s is None else [s.times.ndim > 1] * 2 for s in self.signals)
        return [flag for flags in each for flag in flags]


_NO_ARGS = ArgsLayout()


@dataclass(frozen=True)
class System:
    """The functions of a problem, for some of its rows. Calling it gives dy/dt.

    With an `integrand`, the state is y = [x, q]. The q are quadrature variables: integrals along x
    that no derivative reads. Then dx/dt = field(t, x) and dq/dt = integrand(t, x).
    """

    field: UserFunction
    rows: Rows  # their indices in the whole batch
    integrand: UserFunction | None = None
    events: Events | None = None
    diffusion: UserFunction | None = None
    data: tuple[Tensor, ...] = ()  # the tensors in `args`, for the whole batch
    args: ArgsLayout = _NO_ARGS
    impulses: tuple[ImpulseTable, ...] = ()
    saves_states: bool = False
    # The earliest and the latest time that the field may see: just inside the jumps on either side.
    window: Float[Tensor, "rows 2"] | None = None
    batch: int = 0  # how many rows the user gave, which `vmap` may repeat; by default all of them
    # Without a guard, the functions are called on the rows as they come.
    guard: Guard | None = None
    in_step: bool = False  # Every row takes the same steps, so the rows may depend on each other.
    observed: bool = False  # The guard's observer is to see which tensors the calls use.

    def __post_init__(self) -> None:
        if not self.batch:
            object.__setattr__(self, "batch", len(self.rows))

    def take(self, rows: Rows) -> "System":
        window = None if self.window is None else self.window[rows]
        return replace(self, rows=self.rows.index_select(0, rows), window=window)

    def functions(self) -> list[UserFunction]:
        """Those that a backward pass may call again, which are all but resets and impulses."""
        events = self.events.functions if self.events else ()
        return [f for f in (self.field, self.integrand, self.diffusion, *events) if f is not None]

    def callables(self) -> list[Callable[..., Any]]:
        """All that the user gave, with the resets and the impulses."""
        changes = [*(self.events.resets if self.events else ()), *(x.apply for x in self.impulses)]
        return [f.function for f in (*self.functions(), *changes) if f is not None]

    def wrapped_in(self, wrap: Wrapper) -> "System":
        """With `wrap(function)` in the place of each of the user's functions."""
        return replace(
            self,
            field=self.field.wrapped_in(wrap),
            integrand=self.integrand and self.integrand.wrapped_in(wrap),
            events=self.events and self.events.wrapped_in(wrap),
            diffusion=self.diffusion and self.diffusion.wrapped_in(wrap),
            impulses=tuple(x._replace(apply=x.apply.wrapped_in(wrap)) for x in self.impulses),
        )

    def call_each(self, t: Times, y: States) -> None:
        """Call every function once, for the sake of what it does or shows at its first call.

        Autograd stays as it is, for the sake of any tensor that a function builds once and keeps.
        """
        self(t, y)
        if self.diffusion is not None:
            self.noise(t, y)
        if self.events is not None:
            self.event_values(t, y)
            for reset in filter(None, self.events.resets):
                self.like_state(reset, t, y)
        for table in self.impulses:
            self.after_impulse(table, torch.zeros_like(self.rows), t, y)

    @cached_property
    def x_size(self) -> int | None:
        """How many entries come before the quadrature variables, if a step may set those apart.

        It then calls the integrand on many points for each row, and keeps no dense output of them.
        """
        layout = self.field.layout
        if self.integrand is None or self.data or self.saves_states or layout.tree is not None:
            return None
        return layout.size

    @cached_property
    def selected_args(self) -> tuple[Any, ...]:
        return self.args.select(self.data, self.rows)

    def __call__(self, t: Times, y: States) -> States:
        t = self._inside_window(t.to(y.dtype))
        if self.integrand is None:
            return self.dx_dt(t, y)
        x = y[:, : self.field.layout.size].contiguous()
        return torch.cat([self.dx_dt(t, x), self.dq_dt(t, x)], 1)

    def dx_dt(self, t: Times, x: States) -> States:
        """The user's field alone. Here `t` must have the type of `x`."""
        out = self.like_state(self.field, t, x)
        # A step holds on to its stages, and a field may write each into the same buffer.
        return out if torch.is_grad_enabled() else out.clone()

    def dq_dt(self, t: Times, x: States) -> Tensor:
        """The integrand of the quadrature variables."""
        assert self.integrand is not None
        return self._call(self.integrand, _as_it_is, t, x)

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self, t) for t in times.unbind()]

    def each_step(self, times: Float[Tensor, "steps times rows"]) -> list["System"]:
        """The field for each step of a block of fixed steps."""
        return [self] * len(times)

    def noise(self, t: Times, y: States) -> Diffusion:
        """The diffusion. It leaves out the quadrature variables, which have no noise."""
        assert self.diffusion is not None
        t, x = self._inside_window(t.to(y.dtype)), y[:, : self.field.layout.size].contiguous()
        shapes: list[torch.Size] = []

        def flatten(function: UserFunction, out: Any, y: States) -> Tensor:
            """The guard takes results with one axis after the rows'."""
            diffusion = flatten_diffusion(function.layout, out, y.shape[0], y.dtype)
            shapes.append(diffusion.shape[1:])
            return diffusion.flatten(1)

        return self._call(self.diffusion, flatten, t, x).unflatten(1, shapes[0])

    def after_impulse(self, table: ImpulseTable, items: Rows, t: Times, y: States) -> States:
        """The state after each row's own item of the table."""
        value = _torch.tree_unflatten([x[self.rows, items] for x in table.values], table.tree)
        return self.like_state(table.apply, t, y, value)

    def like_state(self, function: UserFunction, t: Times, y: States, *more: Any) -> States:
        """The result of a function that returns something shaped like the state."""
        return self._call(function, _as_states, t if t.dtype == y.dtype else t.to(y.dtype), y, more)

    def event_values(self, t: Times, y: States) -> EventValues:
        """g(t, y), whose changes of sign are the events."""
        assert self.events is not None
        t = t.to(y.dtype)
        values = [self._call(function, _as_events, t, y) for function in self.events.functions]
        self.events.learn_columns(values)
        return values[0] if len(values) == 1 else torch.cat(values, 1)

    def _call(
        self, function: UserFunction, flatten: Flatten, t: Times, y: States, values: Any = ()
    ) -> Tensor:
        guard, size = self.guard, y.shape[0]
        try:
            if (
                guard is None
                or size <= guard.free_up_to.get(function, 0)
                or isinstance(function.function, Threshold)
            ):
                out = flatten(function, function(t, y, values + self.selected_args), y)
            else:
                out = guard.call(self, function, flatten, t, y, values)
        except Exception as error:
            suspect = may_come_from_shapes(error) and not self.field.one_system
            if suspect and expects_scalar_time(
                function, flatten, t, y, values + self.selected_args
            ):
                raise with_scalar_time_hint(function.name, error) from error
            raise
        return _without_own_graph(out)

    @cached_property
    def is_whole_and_in_step(self) -> bool:
        """Whether the rows are one of the user's batches, in order, and all at one time."""
        if len(self.rows) != self.batch:
            return False
        if self.batch == 1 or not self.in_step:
            return self.batch == 1
        first = self.rows[0] - self.rows[0] % self.batch
        return torch.equal(self.rows - first, torch.arange(self.batch, device=first.device))

    def event_value(self, event: Rows, t: Times, y: States) -> Float[Tensor, " rows"]:
        """Each row's own column of g."""
        return self.event_values(t, y).gather(1, event[:, None])[:, 0]

    def event_gradient(self, event: Rows, t: Times, y: States) -> tuple[Times, States] | None:
        """∂g/∂t and ∂g/∂y of each row's own event, or None if autograd cannot give them."""
        t, y = (x.detach().to(y.dtype).requires_grad_() for x in (t, y))
        try:
            with torch.enable_grad(), _torch.run_eagerly():
                g = self.event_value(event, t, y).sum()
                dg_dt, dg_dy = torch.autograd.grad(g, (t, y), materialize_grads=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # It has run without autograd, as an event in NumPy does.
            return None
        return dg_dt, dg_dy

    def _inside_window(self, t: Times) -> Times:
        if self.window is None:
            return t
        inside = t.detach().clamp(self.window[:, 0], self.window[:, 1])
        return inside + (t - t.detach()) if _torch.is_tracked(t) else inside


def _as_states(function: UserFunction, out: Any, y: States) -> States:
    # A flat state that came back as it should is the usual case, and this is the inner loop.
    as_it_should = type(out) is Tensor and out.shape == y.shape and out.dtype == y.dtype
    if as_it_should and function.layout.flat:
        return out
    return function.layout.flatten(function.name, out, y.shape[0], y.dtype)


def _as_events(function: UserFunction, out: Any, y: States) -> EventValues:
    return as_event_values(out, y.shape[0], y.dtype)


def _as_it_is(function: UserFunction, out: Any, y: States) -> Tensor:
    return out


def _without_own_graph(out: Tensor) -> Tensor:
    """Drop the graph of a function that turned autograd on for itself. A clone keeps a tangent."""
    return out.clone() if out.requires_grad and not torch.is_grad_enabled() else out
