"""Counting the kinks that each forward step passes: the units, such as ReLUs, that switch in it.

At each switch the adjoint's slope and the parameter integrand jump. Error control would give every
one a step of its own, which may err by the tolerance. A wide net has hundreds in one forward step.
Their errors are small and of either sign, so the backward pass is instead allowed their sum.
That is only on intervals that are too short for the rest of the field to hide anything among them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from haltode._dispatch import HandlingMode
from haltode._torch import result_shape, run_eagerly, saved_by
from haltode.core.system import Rows, States, System, Times
from haltode.solvers.batched.adjoints.pace import Arguments
from haltode.solvers.batched.dense import Switches, Tape
from haltode.solvers.batched.integrate import SegmentResult

# With fewer units in a row, a step seldom passes enough switches to repay the counting.
_FEWEST_UNITS = 256
_ENTRIES_AT_ONCE = 2**17


def _positive(name: str) -> Callable[[Any], Tensor]:
    return lambda node: saved_by(node, name) > 0


def _within_bounds(node: Any) -> Tensor:
    x: Tensor = saved_by(node, "self")
    return (x > saved_by(node, "min_val")) & (x < saved_by(node, "max_val"))


# For each node of the autograd graph that has a kink, which side of it each entry is on.
_SIDES = {
    "ReluBackward0": _positive("result"),
    "LeakyReluBackward0": _positive("self"),
    "LeakyReluBackward1": _positive("result"),
    "PreluKernelBackward0": _positive("self"),
    "HardtanhBackward0": _within_bounds,
}


def with_switches(result: SegmentResult, rows: Rows) -> SegmentResult:
    """Count the tape's `switches` in these rows, if the field has many units."""
    tape, settings = result.tape, result.segment.settings
    if tape is None or not settings.adaptive or settings.implicit:
        return result
    if len(rows := rows[tape.count[rows] > 0]) == 0:
        return result
    twice = rows[:1].repeat(2)  # A field with a bare `squeeze()` needs two rows.
    first = tape.order[tape.first[twice]]
    system, t, y = _points(result, twice, first, tape.steps.start[first])
    with torch.enable_grad(), run_eagerly():
        units = _read_units(system(t, y)).shape[1]
    if units < _FEWEST_UNITS:
        return result

    # The units are read at each row's start, in the middle of each of its steps, and at its stop.
    points = tape.count[rows] + 2
    rows = rows.repeat_interleave(points)
    starts = (points.cumsum(0) - points).repeat_interleave(points)
    number = torch.arange(len(rows), device=rows.device) - starts - 1
    source = tape.order[tape.first[rows] + number.clamp(min=0).minimum(tape.count[rows] - 1)]
    start, end = tape.steps.start[source], tape.steps.end[source]
    stop = torch.where(number >= tape.count[rows] - 1, result.t[rows], end)
    t = torch.where(number < 0, start, (start + stop) / 2)
    t = torch.where(number == tape.count[rows], stop, t)
    rates, paces = _changes(result, rows, source, t) / t.diff().abs()
    paces = paces.nan_to_num(0, math.inf).masked_fill(number[1:] < 0, 0)
    fastest = torch.zeros_like(result.t).scatter_reduce_(0, rows[1:], paces, "amax")

    # Units that switch all at once are one large jump, whose errors do not cancel. It raises the
    # rate on only one side of a step's middle, so the lower of the two is taken.
    middles = ((number >= 0) & (number < tape.count[rows])).nonzero()[:, 0]
    counts = rates[middles - 1].minimum(rates[middles]) * (end - start)[middles].abs()
    counts, rows = counts.nan_to_num(posinf=0), rows[middles]
    totals = torch.zeros_like(result.t).index_add_(0, rows, counts)
    table = result.y.new_zeros(3, len(tape.steps.start))
    table[:, source[middles]] = torch.stack([counts, totals[rows], fastest[rows]]).to(table)
    in_step, in_row, pace = table
    return replace(result, tape=replace(tape, switches=Switches(in_step, in_row, pace, units)))


def allowed_error(tape: Tape, source: Rows, length: Times, tolerance: float) -> Tensor:
    """The relative error that switches may add to a part of each of the forward steps `source`.

    A row's N switches are allowed N tolerances. The squares of independent errors add, so n of them
    get √(n/N) of that. No step gets more than √tolerance, which is about what backprop reaches.
    A part gets nothing unless it is short enough to resolve the field's smooth functions unchecked.
    """
    switches = tape.switches
    assert switches is not None
    of_step = tolerance * (switches.in_step[source] * switches.in_row[source]).sqrt()
    of_part = of_step.clamp_(max=tolerance**0.5) * _share(tape, source, length).sqrt().to(of_step)
    # Where its argument moves by u, the Gauss rule misses tanh by about (u / 5)⁶, and cos by less.
    resolved = switches.pace[source] * length.abs() <= 5 * tolerance ** (1 / 6)
    return of_part.where(resolved, 0)


def explained_noise(tape: Tape, source: Rows, length: Times) -> Tensor:
    """How rough switches can make an integrand there, relative to the size of its terms.

    It is a sum over the units, so a fraction q of them changes it by about √q. In convolutional
    and dense nets, all but a few panels in a hundred stay below 1.5 √q. An oscillation that the
    nodes do not resolve gives about 1, and must never pass for noise.
    """
    switches = tape.switches
    assert switches is not None
    expected = switches.in_step[source] * _share(tape, source, length).to(switches.in_step)
    # A short part may hold more than its share, or a unit that weighs as much as several.
    fraction = (expected + 16) / switches.units
    return (1.5 * fraction.sqrt()).clamp_(max=0.5)


def _share(tape: Tape, source: Rows, length: Times) -> Tensor:
    return (length / (tape.steps.end[source] - tape.steps.start[source])).abs()


def _changes(result: SegmentResult, rows: Rows, source: Rows, t: Times) -> Float[Tensor, "2 gaps"]:
    """From each point to the next: how many units switch, and how far any argument moves."""
    size, changes = max(2, _ENTRIES_AT_ONCE // result.y.shape[1]), []
    for i in range(0, len(t) - 1, size):
        part = slice(i, i + size + 1)
        system, times, y = _points(result, rows[part], source[part], t[part])
        arguments = Arguments(times, y)
        with torch.enable_grad(), run_eagerly(), HandlingMode(arguments.run):
            value = system(times, y)
        switched = _read_units(value).diff(dim=0).sum(1)
        changes.append(torch.stack([switched.to(t), arguments.moves.to(t)]))
    return torch.cat(changes, 1)


def _points(
    result: SegmentResult, rows: Rows, source: Rows, t: Times
) -> tuple[System, Times, States]:
    """The field and its operands on the tape's steps `source`."""
    assert result.tape is not None
    system, y = result.segment.system.take(rows), result.tape.steps.take(source).at(t)
    t = t.to(y.dtype)
    if system.window is not None:  # Left to the system, this would pass for a kink of the field.
        t = t.clamp(system.window[:, 0], system.window[:, 1])
    # So would the guard's spot checks. It is kept for one row, whose field may not take more.
    guard = system.guard if system.batch == 1 else None
    return replace(system, window=None, guard=guard), t, y.requires_grad_()


def _read_units(value: Tensor) -> Bool[Tensor, "rows units"]:
    rows = len(value)
    sides = [value.new_zeros(rows, 0, dtype=torch.bool)]
    pending: list[Any] = [value.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        # Only follow tensors that can have the batch as their first axis, alone or flattened.
        if not (shape := result_shape(node)) or shape[0] % rows:
            continue
        if shape[0] == rows and (side := _SIDES.get(type(node).__name__)):
            sides.append(side(node).reshape(rows, -1))
        pending += [operand for operand, _ in node.next_functions]
    return torch.cat(sides, 1)
