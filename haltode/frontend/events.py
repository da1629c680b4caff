"""What a user may pass as `event`: events, which are searched for, and impulses, which are not."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from haltode._torch import tree_flatten, tree_map
from haltode.core.functions import StateLayout, UserFunction
from haltode.core.problem import Span, TimeTable
from haltode.core.system import Events, ImpulseTable
from haltode.frontend.times import onto_ends, read_times


@dataclass(frozen=True)
class Event:
    """An event with a direction, or one that changes the state and lets the sample carry on.

    Args:
        fn: `fn(t, y) -> (B,)` or `(B, K)`. The event is a change of its sign.
        direction: +1 for rising only and −1 for falling only, as the solve proceeds; 0 for both.
        reset: `reset(t, y) -> y`, the state to carry on from. Without it the sample stops.
    """

    fn: Callable[..., Tensor]
    direction: int = 0
    reset: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`event` must be a function or a module, not {self.fn!r}.")
        if not isinstance(self.direction, (int, Real)) or self.direction not in (-1, 0, 1):
            raise ValueError(
                f"`direction` must be +1 (rising), -1 (falling) or 0 (both), not "
                f"{self.direction!r}. For several directions, pass a list of events."
            )
        if self.reset is not None and not callable(self.reset):
            raise TypeError(f"`reset` must be a function or a module, not {self.reset!r}.")


@dataclass(frozen=True, eq=False)
class Impulse:
    """Changes of the state at known times, such as doses or observations. Pass it in `event`.

    One at `t0` or `t1` counts, and those at equal times are applied in order. The times and the
    values get gradients.

    Args:
        times: (J,) for times that the samples share, or (B, J), padded with inf.
        values: (B, J, ...), or a tuple or dict of such. By default each is added to the state.
        apply: `apply(t, y, value) -> y`, the state to carry on from. If it requires a fourth
            argument, that is the solve's `args`.
    """

    times: Tensor | Sequence[float]
    values: Any
    apply: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.apply is not None and not callable(self.apply):
            raise TypeError(f"`apply` must be a function or a module, not {self.apply!r}.")


def as_list(event: object) -> Sequence[Any]:
    return [] if event is None else event if isinstance(event, (list, tuple)) else [event]


def read_events(listed: Sequence[Any], layout: StateLayout) -> Events | None:
    functions, resets, impulses_before = [], [], []
    directions: list[int] = []
    for place, entry in enumerate(listed):
        if not isinstance(entry, Impulse):
            event = entry if isinstance(entry, Event) else Event(entry)
            impulses_before.append(place - len(directions))
            functions.append(UserFunction("event", event.fn, layout))
            directions.append(event.direction)
            resets.append(
                None if event.reset is None else UserFunction("reset", event.reset, layout)
            )
    return Events(functions, directions, resets, impulses_before) if functions else None


def read_impulses(
    listed: Sequence[Any], layout: StateLayout, y0: Tensor, span: Span
) -> tuple[list[TimeTable], tuple[ImpulseTable, ...]]:
    """The times and the values of each impulse that has any."""
    all_times, tables = [], []
    for impulse in (entry for entry in listed if isinstance(entry, Impulse)):
        times = onto_ends(read_times("Impulse.times", impulse.times, span, "inf"), span)
        if impulse.apply is None:
            given = layout.parts("Impulse.values", impulse.values)
            values = [
                _shaped_like(_read_values(x, times, y0), s)
                for x, s in zip(given, layout.shapes, strict=True)
            ]
            tree = tree_flatten(values[0])[1] if layout.tree is None else layout.tree
        else:
            given, tree = tree_flatten(impulse.values)
            values = [_read_values(x, times, y0) for x in given or [impulse.values]]
        if times.shape[1]:
            apply = UserFunction("apply", _Apply(impulse.apply or _add), layout)
            all_times.append(times)
            tables.append(ImpulseTable(apply, tuple(values), tree))
    return all_times, tuple(tables)


def _read_values(values: object, times: TimeTable, like: Tensor) -> Tensor:
    batch, count = times.shape
    if not isinstance(values, Tensor):
        raise TypeError(f"`Impulse.values` must hold tensors, not {type(values).__name__}.")
    if values.shape[:2] not in ((batch, count), (1, count)):
        raise ValueError(
            f"`Impulse.values` has shape {tuple(values.shape)}. For {batch} samples and {count} "
            f"times it must be ({batch}, {count}, ...), or (1, {count}, ...) if they share them."
        )
    dtype = like.dtype if values.is_floating_point() else values.dtype
    # A copy of an inference tensor can be saved for the backward pass.
    values = values.to(like.device, dtype, copy=values.is_inference())
    return values.expand(batch, *values.shape[1:])


def _shaped_like(values: Tensor, state: tuple[int, ...]) -> Tensor:
    """So that adding one to a state of this shape cannot broadcast along the batch."""
    own = tuple(values.shape[2:])
    if torch.Size(own).numel() == torch.Size(state).numel() == 1:
        return values.reshape(values.shape[:2] + state)
    if len(own) != len(state) or any(n not in (1, m) for n, m in zip(own, state, strict=True)):
        raise ValueError(
            f"Each of `Impulse.values` has shape {own}, and is added to a state of shape {state}. "
            "Give it that shape, with zeros for the entries that stay, or pass `apply`."
        )
    return values


def _add(t: Tensor, y: Any, value: Any) -> Any:
    return tree_map(torch.add, y, value)


class _Apply:
    """Passes the solve's `args` on only to a function that requires them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self._takes_args = function, False
        try:
            inspect.signature(
                function.forward if isinstance(function, nn.Module) else function
            ).bind(0, 0, 0)
        except TypeError:
            self._takes_args = True
        except ValueError:  # It is built in, and has no signature.
            pass

    def __call__(self, t: Tensor, y: Any, value: Any, *args: Any) -> Any:
        return self.__wrapped__(t, y, value, *(args if self._takes_args else ()))
