"""A sampled input, as a function of each row's own time."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from haltode._torch import unwrapped
from haltode.spelling import check_choice

Kind = Literal["linear", "cubic", "hold"]
# (signal, argument, whether its derivative is wanted) → the argument to use
Listener = Callable[["Interpolant", Tensor, bool], Tensor]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


class listening:
    """Within this, each call of a signal goes to the listener first. So a solve finds its knots."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener

    def __enter__(self) -> None:
        self._token = _listener.set(self._listener)

    def __exit__(self, *_: object) -> None:
        _listener.reset(self._token)


class Interpolant:
    """A signal known at some times. `u(t)` maps times (B,) to values (B, ...), differentiably.

    A solve lands on its times by itself. Outside them it keeps its first or last value. Pass it in
    `args` if each sample has its own.

    Args:
        times: Increasing; (N,) for a signal that the samples share, or (B, N) for one each. A row
            may end in repeats of its last time, as padding.
        values: (N, ...) or (B, N, ...), to match; real or complex.
        kind: "linear"; "cubic", which also has a continuous slope; or "hold", which keeps each
            value until the next.
    """

    def __init__(self, times: Tensor, values: Tensor, kind: Kind = "linear") -> None:
        check_choice("kind", kind, Kind)
        if not isinstance(values, Tensor) or not values.dtype.to_real().is_floating_point:
            raise TypeError("`values` must be a tensor of floating-point numbers.")
        if not isinstance(times, Tensor) or not times.is_floating_point():
            times = torch.as_tensor(times, dtype=values.dtype.to_real())
        times = times.to(values.device)
        if times.ndim not in (1, 2) or values.shape[: times.ndim] != times.shape:
            raise ValueError(
                f"`times` has shape {tuple(times.shape)} and `values` {tuple(values.shape)}. They "
                "must be (N,) and (N, ...) for a shared signal, or (B, N) and (B, N, ...) for one "
                "for each sample; `times.expand(B, N)` shares only the times."
            )
        if times.shape[-1] < 2:
            raise ValueError("`times` must have at least two entries.")
        padding = times[..., :-1] == times[..., -1:]
        if not (
            unwrapped(times).isfinite().all() and unwrapped((times.diff() > 0) | padding).all()
        ):
            raise ValueError("`times` must be finite and increasing. Only the last may repeat.")
        if not unwrapped(values).isfinite().all():
            raise ValueError(
                "`values` must be finite. Leave out the times at which one is missing."
            )
        self.times, self.values, self.kind = times, values, kind
        self._rows: Tensor | None = None
        self._is_complex = values.is_complex()
        self._holds_pairs = False  # The values' last axis has the two parts of a complex number.

    def __call__(self, t: Tensor) -> Tensor:
        return self._at(t, False)

    def derivative(self, t: Tensor) -> Tensor:
        """du/dt, as a controlled differential equation needs it. It is zero outside the times.

        At one of the times it is that of the piece that starts there, or ends there if it is last.
        """
        return self._at(t, True)

    def _at(self, t: Tensor, derivative: bool) -> Tensor:
        if self._is_complex:
            return self._in_real_numbers()._at(t, derivative)
        listener = None if torch.compiler.is_compiling() else _listener.get()
        out = self._sample(t if listener is None else listener(self, t, derivative), derivative)
        return torch.complex(*out.unbind(-1)) if self._holds_pairs else out

    def _in_real_numbers(self) -> "Interpolant":
        """The same signal, from a real table, which is all that the engines read."""
        if not self._is_complex:
            return self
        other = self._on_rows(
            self.times, torch.view_as_real(self.values.resolve_conj()), self._rows
        )
        other._is_complex, other._holds_pairs = False, True
        return other

    def _sample(self, t: Tensor, derivative: bool) -> Tensor:
        if has_torch_function((t,)):  # This is how the tracer sees a call as one operation.
            return handle_torch_function(Interpolant._sample, (t,), self, t, derivative)
        times, values, rows = self.times, self.values, self._rows
        if times.ndim == 1:
            times, values, rows = times[None], values[None], torch.zeros_like(t, dtype=torch.int64)
        elif rows is None:
            if t.shape != times.shape[:1]:
                raise ValueError(
                    f"This interpolant has {len(times)} samples, but got times of shape "
                    f"{tuple(t.shape)}. Pass it to `solve` in `args` instead of closing over it."
                )
            rows = torch.arange(len(t), device=t.device)
        elif len(rows) != len(t):
            raise ValueError("Call an interpolant on one time for each row that the field got.")
        last, wide = times.shape[1] - 1, torch.promote_types(t.dtype, times.dtype)
        # The slope of `clamp` on a bound depends on the version of torch.
        start, stop = times[rows, 0], times[rows, last]
        t, asked = t.to(wide), t
        t = torch.where(t < start, start, torch.where(t > stop, stop, t))
        # The piece that starts at the last knot up to t. None starts at the end, or in the padding.
        knots = (times[0] if len(times) == 1 else times[rows]).detach().to(wide).contiguous()
        passed = torch.searchsorted(knots, t.detach()[..., None].contiguous(), right=True)
        end = torch.searchsorted(knots, knots[..., -1:].contiguous())
        i = torch.minimum(passed - 1, end if self.kind == "hold" else end - 1)[..., 0].clamp(min=0)
        if self.kind == "hold":
            return values[rows, i] * 0 if derivative else values[rows, i]
        shape = t.shape + (1,) * (values.ndim - 2)
        out = interpolate(
            self.kind,
            derivative,
            t.view(shape),
            i,
            last,
            lambda i: times[rows, i].view(shape),
            lambda i: values[rows, i],
        )
        # The ends are compared in the type of t, which may be too narrow to hold them exactly.
        return out * (t.to(asked.dtype) == asked).view(shape) if derivative else out

    def _on_rows(self, times: Tensor, values: Tensor, rows: Tensor | None) -> "Interpolant":
        """The same signal from other tensors, for some of the samples. Nothing is copied."""
        other = copy.copy(self)
        other.times, other.values, other._rows = times, values, rows
        return other


def interpolate(
    kind: Kind,
    derivative: bool,
    t: Any,
    i: Any,
    last: int,
    time_at: Callable[[Any], Any],
    value_at: Callable[[Any], Any],
) -> Any:
    """The line or the cubic from the knots `i` to `i + 1`, for real tensors or the tracer's."""
    value = value_at(i)

    def secant(low: Any, high: Any) -> tuple[Any, Any]:
        width = (time_at(high) - time_at(low)).to(value)
        width = width.masked_fill(width.eq(0), 1)
        return width, (value_at(high) - value_at(low)) / width

    width, slope = secant(i, i + 1)
    since = (t - time_at(i)).to(value)
    if kind == "linear":
        return slope if derivative else value + since * slope
    # Hermite's cubic. A knot's slope is that of the parabola through it and its neighbours.
    before, after = (i - 1).clamp(min=0), (i + 2).clamp(max=last)
    bends = []
    for low, high in ((before, i), (i + 1, after)):
        other_width, other = secant(low, high)
        exists = time_at(high) > time_at(low)
        bends.append(exists * (other - slope) * width / (width + other_width))
    theta = since / width
    if derivative:
        return slope + (1 - theta) * (1 - 3 * theta) * bends[0] - theta * (2 - 3 * theta) * bends[1]
    return value + since * slope + since * (1 - theta) * ((1 - theta) * bends[0] - theta * bends[1])
