"""Calling a problem's functions outside the solve, to see how they use their signals."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from haltode._torch import run_eagerly
from haltode.core.interpolant import Interpolant, listening
from haltode.core.noise import flatten_diffusion
from haltode.core.problem import Problem
from haltode.core.system import Rows, States, Times

# What tells a call of a signal from the others, and is the same in the next evaluation.
CallKey = tuple[object, ...]
_MOST_ROWS, _MOST_ENTRIES = 2**12, 2**20


@dataclass(frozen=True)
class SignalCall:
    signal: Interpolant
    derivative: bool
    argument: Tensor
    # The signal's, but as torch sees them within the call, where `torch.func` may put others.
    times: Tensor
    values: Tensor

    @staticmethod
    def of(signal: Interpolant, t: Tensor, derivative: bool) -> "SignalCall":
        return SignalCall(signal, derivative, t, signal.times[...], signal.values[...])

    @property
    def has_whole_batch(self) -> bool:
        """False if the signal may have been built in the function, from the rows that it got."""
        return self.times.ndim == 1 or self.signal._rows is not None


@dataclass
class Evaluation:
    """One call of the field and the events. It ends early if one of them raises."""

    held: Mapping[CallKey, Tensor]
    calls: dict[CallKey, SignalCall] = field(default_factory=dict)
    velocity: Tensor | None = None  # dy/dt, beside any diffusion
    complete: bool = False
    _counts: Counter[CallKey] = field(default_factory=Counter)

    def note(self, signal: Interpolant, t: Tensor, derivative: bool) -> Tensor:
        call = SignalCall.of(signal, t, derivative)
        checksum = float(call.times.detach().sum()) if call.has_whole_batch else None
        kind = signal.kind, derivative, call.times.shape[-1], checksum
        self._counts[kind] += 1
        key = *kind, self._counts[kind]
        self.calls[key] = call
        return self.held.get(key, t)


def evaluate(
    problem: Problem, rows: Rows, t: Times, y: States, held: Mapping[CallKey, Tensor] | None = None
) -> Evaluation:
    """The functions at these points, which need not be in their domain: errors are not raised.

    Args:
        held: For some calls of signals, the argument to use in the place of the function's.
    """
    evaluation = Evaluation(held or {})
    with suppress(Exception):
        _call_functions(problem, rows, t, y.clone(), evaluation)
    if not evaluation.complete:  # It may differentiate in its state, as a normalising flow does.
        again = Evaluation(held or {})
        with suppress(Exception), torch.enable_grad():
            _call_functions(problem, rows, t, y.clone().requires_grad_(), again)
        return again if len(again.calls) >= len(evaluation.calls) else evaluation
    return evaluation


def _call_functions(problem: Problem, rows: Rows, t: Times, y: States, out: Evaluation) -> None:
    system = problem.system
    layout, args = system.field.layout, system.args.select(system.data, rows)
    events = system.events.functions if system.events and not system.events.threshold else ()
    with run_eagerly(), listening(out.note):
        parts = []
        for function in filter(None, (system.field, system.integrand, system.diffusion)):
            value = function.function(t, layout.unflatten(y), *args)
            if function is system.diffusion:
                value = flatten_diffusion(layout, value, len(y), y.dtype).flatten(1)
            elif function is not system.integrand:
                value = layout.flatten(function.name, value, len(y), y.dtype)
            parts.append(value.detach())
        out.velocity = torch.cat(parts, 1)
        for event in events:
            event.function(t, layout.unflatten(y), *args)
    out.complete = True


def start_states(problem: Problem, rows: Rows, moved: bool = False) -> States:
    """y0; or, `moved`, states near it in which no entry is the same, or is likely to be zero."""
    y = problem.y0.detach()[rows]
    if not moved:
        return y
    shares = torch.linspace(0.07, 0.13, y.shape[1], dtype=y.dtype, device=y.device)
    return y + shares * (1 + y.abs())


def rows_at_once(problem: Problem, entries: int = 1) -> int:
    """How many points to evaluate in one call, if a signal gathers so many `entries` for each.

    The field of a single sample may branch on its time, and so gets a single point.
    """
    batch, size = problem.y0.shape
    if batch == 1 and not _takes_two_rows(problem):
        return 1
    return max(batch, min(_MOST_ROWS, _MOST_ENTRIES // max(size, entries)))


def _takes_two_rows(problem: Problem) -> bool:
    if problem.system.field.one_system:
        return False
    rows = problem.system.rows.repeat(2)
    t = problem.span.t0.detach()[rows].to(problem.y0.dtype)
    return evaluate(problem, rows, t, start_states(problem, rows)).complete


def differ(a: Evaluation, b: Evaluation, others: Collection[Evaluation] = ()) -> Tensor | None:
    """At which points two velocities differ by more than a few roundings of t would explain.

    The `others` add to the scale. It is None if a velocity is missing.
    """
    if a.velocity is None or b.velocity is None:
        return None
    known = [x.velocity for x in (a, b, *others) if x.velocity is not None]
    scale = torch.stack(known).nan_to_num(0.0, 0.0, 0.0).abs().amax((0, 1))
    resolution = torch.finfo(scale.dtype).eps ** 0.5
    return ((a.velocity - b.velocity).abs() > resolution * scale).any(1)
