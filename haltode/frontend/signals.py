"""Making a solve land on the knots of the signals that its functions call.

A step could otherwise pass over a pulse that none of its stages sees. Nothing is looked for until
a function calls an `Interpolant`. That stops the solve, which starts again with the knots as jumps.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from haltode._torch import version
from haltode.core.functions import innermost
from haltode.core.interpolant import Interpolant, listening
from haltode.core.problem import HORIZON, Problem, TimeTable, rounding
from haltode.core.system import Rows, Times
from haltode.frontend import jumps
from haltode.frontend.knots import Knots, KnotSearch, by_row, is_discontinuous, knots_of, packed
from haltode.frontend.probing import (
    CallKey,
    SignalCall,
    differ,
    evaluate,
    rows_at_once,
    start_states,
)

T = TypeVar("T")

_ATTEMPTS_FOR_A_KNOT = 4  # They are added to `max_steps`, since the user did not ask for them.
_TIMES_TO_SEE_BRANCHES = 17
# The code of the fields that have called a signal. Their later solves are spared the false start.
_with_signals: WeakValueDictionary[int, object] = WeakValueDictionary()


class SignalCalled(BaseException):
    """Stops a solve. It is no `Exception`, so that an `except` on the way lets it pass."""

    def __init__(self, call: SignalCall) -> None:
        self.call = call


def stop_at_signal(signal: Interpolant, t: Tensor, derivative: bool) -> NoReturn:
    raise SignalCalled(SignalCall.of(signal, t, derivative))


class _Use(NamedTuple):
    """A call of a signal on a function of time."""

    key: CallKey
    call: SignalCall
    column: int | None  # as in `KnotSearch`; None if the argument is t itself


def solve_on_knots(problem: Problem, solve: Callable[[Problem], T]) -> T:
    """`solve(problem)`, with the knots of its signals among its jumps."""
    system = problem.system
    # With a fixed step, the stand-ins for torchdiffeq's functions keep to its grid.
    if not problem.span.batch or (system.field.one_system and not problem.settings.adaptive):
        with listening(None):
            return solve(problem)
    code = innermost(system.field.function)
    code = getattr(code, "__code__", code)
    uses = _find_uses(problem) if any(system.args.signals) or id(code) in _with_signals else None
    if uses is None:
        _with_signals.pop(id(code), None)
        try:
            with listening(stop_at_signal):
                return solve(problem)
        except SignalCalled as stop:
            first_call = stop.call
        # A function learns about itself in its first call, which may have been cut short.
        problem = replace(problem, system=system.wrapped_in(lambda function: function))
        uses = _uses_after(problem, first_call)
        with suppress(TypeError):  # It cannot be referred to weakly.
            _with_signals[id(code)] = code
    with listening(None):
        return solve(_with_knots(problem, uses))


def with_knots(problem: Problem, first_call: SignalCall) -> Problem:
    """The same jumps for another solver, which has been stopped by `SignalCalled`."""
    return _with_knots(problem, _uses_after(problem, first_call))


def _uses_after(problem: Problem, first_call: SignalCall) -> list[_Use]:
    """If the call cannot be brought about again, its argument is taken to be t."""
    if (uses := _find_uses(problem)) is not None:
        return uses
    return [_Use((), first_call, None)] if first_call.has_whole_batch else []


def _find_uses(problem: Problem) -> list[_Use] | None:
    """It is None if the functions call no signal, not even on the state."""
    rows, dtype = problem.system.rows, problem.y0.dtype
    if len(rows) > 1:
        # The usual call is u(t), and two rows are enough to show that.
        t = problem.span.t0.detach()[:2].to(dtype, copy=True)
        calls = evaluate(problem, rows[:2], t, start_states(problem, rows[:2])).calls
        on_t = all(call.argument is t and call.has_whole_batch for call in calls.values())
        if calls and on_t and not version(t):
            return [_Use(key, call, None) for key, call in calls.items()]
    found: dict[CallKey, list[_Use]] = {}
    for t in _times_to_look_at(problem):
        calls = evaluate(problem, rows, t, start_states(problem, rows)).calls
        if calls.keys() <= found.keys():
            continue
        moved = evaluate(problem, rows, t, start_states(problem, rows, moved=True)).calls
        for key in (key for key in calls if key not in found):
            columns = _columns_of_time(calls[key], moved.get(key, calls[key]), len(rows))
            found[key] = [_Use(key, calls[key], column) for column in columns]
    return [use for uses in found.values() for use in uses] if found else None


def _times_to_look_at(problem: Problem) -> Iterator[Times]:
    """Only the field of a single sample can take another branch at another time."""
    t0, t1 = problem.span.t0.detach(), problem.span.t1.detach()
    t1 = torch.where(t1.abs() == HORIZON, t0 + t1.sign(), t1)
    count = _TIMES_TO_SEE_BRANCHES if rows_at_once(problem) == 1 else 1
    for i in range(count):
        yield t0.lerp(t1, (i + 0.5) / count).to(problem.y0.dtype)


def _columns_of_time(call: SignalCall, moved: SignalCall, rows: int) -> list[int]:
    """Those arguments of a call that did not change with the state. The others look up a table."""
    argument, other = by_row(call.argument, rows), by_row(moved.argument, rows)
    if argument is None or other is None or argument.shape != other.shape:
        return []
    return (argument == other).all(0).nonzero()[:, 0].tolist()


def _with_knots(problem: Problem, uses: list[_Use]) -> Problem:
    impulses, given = jumps.split_jumps(problem)
    table = given
    # Where a signal only bends, another jump at the same time has the whole gradient.
    for use in sorted(uses, key=lambda use: not is_discontinuous(use.call)):
        is_zero = use.call.derivative and use.call.signal.kind == "hold"
        if not (is_zero or _is_listed(use, table)):
            knots = knots_of(use.call, problem)
            if use.column is not None:
                knots = KnotSearch(problem, use.key, use.column, knots).run()
            table = _merged(problem, table, knots, use)
    if table is given:
        return problem
    attempts = _ATTEMPTS_FOR_A_KNOT * (table.shape[1] - given.shape[1])
    settings = replace(problem.settings, max_steps=problem.settings.max_steps + attempts)
    # A step that sets the quadrature variables apart would not keep the field inside its segment.
    system = replace(problem.system, saves_states=True)
    return jumps.with_jumps(replace(problem, system=system, settings=settings), impulses, table)


def _is_listed(use: _Use, table: TimeTable) -> bool:
    """Whether the table is the signal's times, as with `jump_t=u.times`, and that settles it."""
    times = use.call.times
    if use.column is not None or times.shape[-1] != table.shape[1]:
        return False
    if is_discontinuous(use.call) and (jumps.moves(times) or jumps.moves(table)):
        return False
    return bool((times == table).all())


def _merged(problem: Problem, table: TimeTable, knots: Knots, use: _Use) -> TimeTable:
    """The table with the knots. Of a knot and a jump at one time, one is left out."""
    times, dtype = knots.times if knots.discontinuous else knots.times.detach(), problem.y0.dtype
    ends = torch.cat([problem.span.t0, problem.span.t1]).detach()
    reach = rounding(times, dtype)
    inside = (times + reach >= ends.min()) & (times - reach <= ends.max())
    times = packed(times, ~inside)
    if not times.shape[1] or not table.shape[1]:
        return times if times.shape[1] else table
    if table.stride(0) == 0 and not jumps.moves(table):
        table = table[:1]
    others = jumps.nearest(times, table)
    times = times.expand_as(others)
    needless = jumps.coincide(times, others, dtype)
    contested = needless & jumps.within(times, problem.span)
    if (
        knots.discontinuous
        and contested.any()
        and not jumps.move_together(times, others, contested)
    ):
        times, table = (x.expand(len(problem.y0), -1) for x in (times, table))
        alone, shared = _owners(problem, times.detach(), contested, use)
        replaced = jumps.nearest(table, times.masked_fill(~alone, math.inf))
        table = table.masked_fill(jumps.coincide(table, replaced, dtype), math.inf)
        needless = needless & ~alone
        if shared:
            times, table = (jumps.refusing_gradient(x, jumps.SHARED_TIME) for x in (times, table))
    times = packed(times, needless)
    rows = max(len(table), len(times))
    return torch.cat([table.expand(rows, -1), times.expand(rows, -1)], 1)


@torch.no_grad()
def _owners(
    problem: Problem, times: TimeTable, contested: Tensor, use: _Use
) -> tuple[Tensor, bool]:
    """At which of the contested knots nothing but the signal jumps; and whether both ever do."""
    rows, columns = contested.nonzero().unbind(1)
    size = rows_at_once(problem, times.shape[1])
    parts = zip(rows.split(size), times[rows, columns].split(size), strict=True)
    by_signal, by_others = torch.cat([_causes(problem, *part, use) for part in parts], 1)
    alone = torch.zeros_like(contested).index_put_((rows, columns), ~by_others)
    return alone, bool((by_signal & by_others).any())


def _causes(problem: Problem, rows: Rows, t: Times, use: _Use) -> Tensor:
    """Whether the field jumps at each time by way of the signal, and whether by anything else."""
    dtype = problem.y0.dtype
    early, late = ((t + side * rounding(t, dtype)).to(dtype) for side in (-1, 1))
    causes = torch.zeros(2, len(t), dtype=torch.bool, device=t.device)
    for y in (start_states(problem, rows), start_states(problem, rows, moved=True)):
        before, after = evaluate(problem, rows, early, y), evaluate(problem, rows, late, y)
        own = before.calls.get(use.key)
        held = {
            key: call.argument
            for key, call in before.calls.items()
            if own and call.signal.times is own.signal.times and call.argument.equal(own.argument)
        }
        between = evaluate(problem, rows, late, y, held)
        for i, (one, other) in enumerate(((after, before), (before, after))):
            changed = differ(between, one, [other])
            causes[i] |= True if changed is None else changed
    return causes
