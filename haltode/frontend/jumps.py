"""Jumps that share a time.

An engine sees one change of the field there, and gives its gradient to one of them. That is right
if they all move together, or if the others change nothing. Otherwise their gradients are refused.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode import _torch
from haltode.core.interpolant import Interpolant
from haltode.core.problem import Problem, Span, Ties, TimeTable, rounding
from haltode.core.system import Rows, Times
from haltode.errors import HaltodeError
from haltode.frontend.probing import differ, evaluate, rows_at_once, start_states
from haltode.sensitivity.parameters import leaves_of

SHARED_TIME = (
    "Two jumps of the field share a time, so their gradients cannot be told apart. If they are one "
    "jump, list it once: pad `jump_t` with inf, and leave out the times of an `Interpolant`. If "
    "they are two, move them apart by a little more than rounding, or detach their times."
)


def moves(times: Tensor) -> bool:
    """Whether the solve will be differentiated in these times."""
    in_reverse = times.requires_grad and torch.is_grad_enabled()
    return in_reverse or _torch.tangent_of(times) is not None


def coincide(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return ((a - b).detach().abs() <= 2 * rounding(a, dtype)) & a.isfinite()


def within(times: TimeTable, span: Span) -> Bool[Tensor, "batch times"]:
    return (times - span.t0[:, None]).sign() * (span.t1[:, None] - times).sign() > 0


def nearest(times: TimeTable, others: TimeTable) -> TimeTable:
    """For each of the `times`, the nearest of the `others` in its row."""
    rows = max(len(times), len(others))
    times = times.detach().expand(rows, -1).contiguous()
    others = others.expand(rows, -1).sort(stable=True).values
    place = torch.searchsorted(others.detach().contiguous(), times)
    below = others.gather(1, (place - 1).clamp(min=0))
    above = others.gather(1, place.clamp(max=others.shape[1] - 1))
    return torch.where(times - below < above - times, below, above)


def move_together(a: Tensor, b: Tensor, where: Tensor) -> bool:
    """Whether these entries of `a` and `b` are known to have the same derivatives."""
    gap = torch.where(where, a - b, 0)
    if not moves(gap):
        return not _torch.is_wrapped(gap)  # A transform further out may follow it.
    tangent = _torch.tangent_of(gap)
    if tangent is not None and _torch.unwrapped(tangent).any():
        return False
    if not gap.requires_grad:
        return True
    # Sums of small integers are exact. They are scaled to leave no trace in a retained gradient.
    weights = torch.arange(gap.numel(), device=gap.device).square() % 251 + 1
    leaves = leaves_of(gap)
    try:
        with _torch.hooks_suspended(leaves):
            gradients = _torch.vjp([gap], leaves, [weights.view_as(gap).to(gap) * 2.0**-60])
    except RuntimeError:  # The graph has been freed, or can be gone through only once.
        return False
    return not any(_torch.unwrapped(g).any() for g in gradients if g is not None)


def refusing_gradient(times: TimeTable, message: str) -> TimeTable:
    """The same times, but a derivative in them raises. The solve's other gradients can be had."""

    def refuse(_: Tensor) -> None:
        raise HaltodeError(message)

    if (tangent := _torch.tangent_of(times)) is not None and tangent.any():
        refuse(tangent)
    if (times := times.clone()).requires_grad:
        times.register_hook(refuse)
    return times


def find_ties(times: TimeTable, span: Span, dtype: torch.dtype) -> Ties:
    """Of a user's `jump_t`. Under `torch.func` only the caller of `solve` has its history."""
    if not (moves(times) or _torch.is_wrapped(times)) or times.shape[1] < 2:
        return Ties.HARMLESS
    repeats = _repeats(times, span)
    others = torch.cat([times[:, :1], times[:, 1:].masked_fill(repeats, math.inf)], 1).sort().values
    tied = coincide(others[:, 1:], others[:, :-1], dtype) & within(others[:, 1:], span)
    for table, mask, ties in ((others, tied, Ties.DISTINCT), (times, repeats, Ties.REPEATS)):
        if _torch.unwrapped(mask).any() and not move_together(table[:, 1:], table[:, :-1], mask):
            return ties
    return Ties.HARMLESS


def _repeats(times: TimeTable, span: Span) -> Tensor:
    """Which of the columns after the first repeat the one before them."""
    return (times[:, 1:] == times[:, :-1]) & within(times[:, 1:], span)


def split_jumps(problem: Problem) -> tuple[TimeTable, TimeTable]:
    """The times of the impulses, and those of the plain jumps."""
    times = problem.jump_t
    if times is None:
        times = problem.span.t0.new_empty(len(problem.y0), 0)
    if not (count := sum(table.length for table in problem.system.impulses)):
        return times.detach()[:, :0], times
    return times[:, :count], times[:, count:]


def with_jumps(problem: Problem, impulses: TimeTable, jumps: TimeTable) -> Problem:
    jumps = jumps.expand(len(problem.y0), -1)
    return replace(problem, jump_t=torch.cat([impulses, jumps], 1) if impulses.shape[1] else jumps)


def with_ties_checked(problem: Problem) -> Problem:
    """Refuse the gradient in `jump_t` unless its ties are harmless, or are only padding."""
    if problem.ties is Ties.HARMLESS:
        return problem
    impulses, jumps = split_jumps(problem)
    if not moves(jumps) or (problem.ties is Ties.REPEATS and _only_padding(problem, jumps)):
        return problem
    return with_jumps(problem, impulses, refusing_gradient(jumps, SHARED_TIME))


def with_jumps_after_impulses(problem: Problem) -> Problem:
    """Move a jump that shares its time with an impulse to the clock's next tick.

    The segment between the two then gives each its own gradient.
    """
    if not problem.system.impulses or problem.jump_t is None or not moves(problem.jump_t):
        return problem
    impulses, jumps = split_jumps(problem)
    at = nearest(jumps, impulses)
    if not (tied := coincide(jumps, at, problem.y0.dtype)).any():
        return problem
    if problem.settings.noisy:  # The noise of so short a step has no useful derivative.
        if move_together(jumps, at, tied & within(jumps, problem.span)):
            return problem
        return replace(problem, jump_t=refusing_gradient(problem.jump_t, SHARED_TIME))
    later = at.detach().nextafter(problem.span.direction[:, None] * math.inf)
    moved = jumps + torch.where(tied, later - jumps.detach(), 0)
    return with_jumps(problem, impulses, moved)


def _only_padding(problem: Problem, jumps: TimeTable) -> bool:
    """Whether the field reads tables with the same repeats, and ignores those."""
    rows, columns = _repeats(jumps.detach(), problem.span).nonzero().unbind(1)
    ties = torch.stack([rows, jumps.detach()[rows, columns]], 1).unique(dim=0)
    size = rows_at_once(problem, jumps.shape[1])
    for rows, t in (part.unbind(1) for part in ties.split(size)):
        # With more points than columns, an axis of jumps is not taken for that of the batch.
        copies = 1 if size == 1 else jumps.shape[1] // len(t) + 1
        if not _ignores_repeats(problem, rows.long().repeat(copies), t.repeat(copies)):
            return False
    return True


@torch.no_grad()
def _ignores_repeats(problem: Problem, rows: Rows, t: Times) -> bool:
    dtype = problem.y0.dtype
    after = (t + rounding(t, dtype)).to(dtype)
    for y in (start_states(problem, rows), start_states(problem, rows, moved=True)):
        plain = evaluate(problem, rows, after, y)
        with _DelayingRepeats(t, dtype) as mode:
            delayed = evaluate(problem, rows, after, y)
        changed = differ(plain, delayed)
        if changed is None or changed.any() or not mode.seen.all():
            return False
    return True


class _DelayingRepeats(TorchFunctionMode):
    """Where a tensor repeats one of the `times` along its last axis, the repeats come later."""

    def __init__(self, times: Times, dtype: torch.dtype) -> None:
        self._times, self._dtype = times, dtype
        self.seen = torch.zeros_like(times, dtype=torch.bool)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Interpolant._sample:  # Its repeats are padding by definition.
            self._delayed(args[0].times)
            return func(*args)
        args, kwargs = _torch.tree_map(self._delayed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _delayed(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim and x.shape[-1] > 1):
            return x
        if x.shape == self._times.shape:
            return x
        times = self._times.to(x)
        repeats = torch.zeros_like(x, dtype=torch.bool)
        repeats[..., 1:] = (x[..., 1:] == x[..., :-1]) & torch.isin(x[..., 1:], times)
        if not repeats.any():
            return x
        self.seen |= torch.isin(times, x[repeats]).to(self.seen.device)
        delay = torch.maximum(rounding(x, self._dtype), rounding(x, x.dtype))
        return torch.where(repeats, x + 4 * delay, x)
