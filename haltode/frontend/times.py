"""Checking the times that a user gives: the span, and tables of times for each row."""

import math

import torch
from torch import Tensor

from haltode._torch import is_tracked, is_wrapped, unwrapped
from haltode.core.problem import HORIZON, Span, TimeTable, clock_type


def _as_times(name: str, t: object, device: torch.device) -> Tensor:
    if isinstance(t, Tensor) and t.is_complex():
        raise TypeError(f"`{name}` must be real. For imaginary time, multiply the field by 1j.")
    try:
        if isinstance(t, list | tuple) and any(isinstance(x, Tensor) for x in t):
            # Stacking keeps their gradients.
            return torch.stack([_as_times(name, x, device) for x in t])
        return torch.as_tensor(t, dtype=clock_type(device), device=device)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"`{name}` must be a number or a tensor, not {type(t).__name__}.") from None


def read_span(t0: object, t1: object, like: Tensor, has_event: bool) -> Span:
    batch, device = like.shape[0], like.device

    def read(name: str, given: object) -> tuple[float | Tensor, bool]:
        endless = name == "t1" and has_event
        if isinstance(given, (float, int)):
            if math.isfinite(given):
                return float(given), True
            if endless and math.isinf(given):
                return math.copysign(HORIZON, given), True
        else:
            t = _as_times(name, given, device)
            if t.shape not in ((), (1,), (batch,)):
                raise ValueError(
                    f"`{name}` has shape {tuple(t.shape)}. Give one time, or one for each of the "
                    f"{batch} samples."
                )
            if unwrapped(t).isfinite().all():
                return t.expand(batch).clone(), t.ndim == 0
            if endless and not unwrapped(t).isnan().any():
                return t.clamp(-HORIZON, HORIZON).expand(batch).clone(), t.ndim == 0
        way_out = ", or infinite with an `event` to stop at" if name == "t1" else ""
        raise ValueError(f"`{name}` must be finite{way_out}.")

    (start, one_start), (end, one_end) = read("t0", t0), read("t1", t1)
    return Span((start, end), (one_start, one_end), batch, device)


def read_times(name: str, given: object, span: Span, padding: str = "its last time") -> TimeTable:
    """Times of shape (N,) or (B, N), as (B, N)."""
    t = _as_table(name, given, span)
    if unwrapped(t).isnan().any():
        raise ValueError(f"`{name}` has NaN in it. Pad a row with {padding} instead.")
    return _for_each_row(t, span)


def _as_table(name: str, given: object, span: Span) -> Tensor:
    t, batch = _as_times(name, given, span.device), span.batch
    if t.ndim > 2 or (t.ndim == 2 and len(t) not in (1, batch)):
        raise ValueError(
            f"`{name}` has shape {tuple(t.shape)}. It must be (N,) for times that the samples "
            f"share, or ({batch}, N) for each sample's own."
        )
    return t


def _for_each_row(t: Tensor, span: Span) -> TimeTable:
    return t.expand(span.batch, t.shape[-1] if t.ndim else 1)


def read_saved_times(name: str, given: object, span: Span) -> TimeTable:
    """As `read_times`, but they must be within the span."""
    if _surely_within(t := _as_table(name, given, span), span):
        return _for_each_row(t, span)
    t = onto_ends(read_times(name, t, span), span)
    for end, shared, outwards in zip((span.t0, span.t1), span.shared, (-1, 1), strict=True):
        beyond = (t - end[:, None]) * span.direction[:, None] * outwards > 0
        # With a span for each sample, a grid that they share is bound to overhang some.
        if shared and unwrapped(beyond).any():
            culprits = unwrapped(t.detach().where(beyond, torch.nan))
            raise ValueError(
                f"`{name}` has the time {culprits[~culprits.isnan()][0].item():.6g}, which is "
                f"{'after `t1`' if outwards > 0 else 'before `t0`'}. Widen the span, or leave "
                "that time out."
            )
    return t


def onto_ends(t: TimeTable, span: Span) -> TimeTable:
    """A time that misses an end of the span by rounding is moved onto it."""
    eps = torch.finfo(torch.float32).eps  # Either may have been made in that type.
    for end, outwards in ((span.t0, -1), (span.t1, 1)):
        end = end.detach()[:, None]
        beyond = (t.detach() - end) * span.direction[:, None] * outwards
        t = torch.where((beyond > 0) & (beyond <= 2 * eps * end.abs()), end + (t - t.detach()), t)
    return t


def _surely_within(t: Tensor, span: Span) -> bool:
    """The usual case is settled by the extremes, in a fraction of the time. A NaN is in both."""
    t0, t1 = span.ends
    if not (isinstance(t0, float) and isinstance(t1, float) and t.numel()) or is_wrapped(t):
        return False
    least, most = (t.detach() if is_tracked(t) else t).aminmax()
    return min(t0, t1) <= least.item() and most.item() <= max(t0, t1)
