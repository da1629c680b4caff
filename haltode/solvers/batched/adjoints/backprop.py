"""The `backprop` adjoint: autograd through a segment's steps, with second derivatives too.

The segment is first solved without autograd, and its accepted steps are then taken again with it.
That keeps rejected steps and failed rows out of the graph, where one NaN, even times zero, would
reach every shared parameter.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from haltode._torch import is_tracked
from haltode.core.solution import Status
from haltode.core.system import Rhs, Rows, States, System, Times
from haltode.sensitivity.failures import lose_tangents, no_slope, warn_of_lost_gradient, zero_rows
from haltode.solvers.batched.adjoints.continuous import SolvedSegment, check_same_values
from haltode.solvers.batched.dense import DenseSteps, Tape
from haltode.solvers.batched.integrate import SegmentResult, with_tape


def backprop(
    solved: SolvedSegment, y0: States, t0: Times, t1: Times, times: Times, *inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same arguments and results as an adjoint's `apply`."""
    result, saved = solved.result, solved.saved
    result = with_tape(result)
    system = replace(result.segment.system, data=inputs[: len(result.segment.system.data)])
    good = result.status <= Status.EVENT
    moved = good & (result.segment.t0 != result.segment.t1)
    y, values = torch.zeros_like(y0), torch.zeros_like(saved.y)
    t = torch.where(result.status == Status.REACHED_END, t1, result.t)
    flat = torch.zeros_like(good)

    if len(rows := moved.nonzero()[:, 0]):
        assert result.tape is not None
        which = moved[saved.rows].nonzero()[:, 0]
        holding = result.tape.find(saved.rows[which], saved.t[which])
        last = result.tape.find(rows, result.t[rows])
        steps = _replay(
            result, result.tape, system, rows, y0, t0, t1, last, torch.cat([last, holding])
        )
        ends, held = torch.arange(len(steps.start), device=y.device).tensor_split([len(rows)])
        near = _LocalSolution(
            result, system.take(saved.rows[which]), steps.take(held), saved.t[which]
        )
        values = values.index_put((which,), near.at(times[which]))
        steps = steps.take(ends)
        y = y.index_put((rows,), steps.state(torch.ones_like(steps.end)))
        if len(stopped := (result.status[rows] != Status.REACHED_END).nonzero()[:, 0]):
            rows = rows[stopped]
            near = _LocalSolution(result, system.take(rows), steps.take(stopped), result.t[rows])
            near.field_point = result.off_surface("stop", rows, result.t[rows], result.y[rows])
            if not solved.detach_time:
                stop, flat[rows] = near.root(result.event[rows], result.y[rows])
                t = t.index_put((rows,), stop)
            y = y.index_put((rows,), near.at(t[rows]))

    # A span of zero has no steps, but it has derivatives in its ends.
    if len(rows := (good & ~moved).nonzero()[:, 0]):
        y = y.index_put(
            (rows,), taylor_step(system.take(rows), t0[rows], y0[rows], (t1 - t0)[rows])
        )
        if len(which := (good & ~moved)[saved.rows].nonzero()[:, 0]):
            rows = saved.rows[which]
            span = times[which] - t0[rows]
            values = values.index_put(
                (which,), taylor_step(system.take(rows), t0[rows], y0[rows], span)
            )
    return _KeepValues.apply(solved, flat, y, t, values, y0, t0, t1, times, *inputs)


def _replay(
    result: SegmentResult,
    tape: Tape,
    system: System,
    rows: Rows,
    y0: States,
    t0: Times,
    t1: Times,
    last: Rows,
    wanted: Rows,
) -> DenseSteps:
    """Take each row's steps up to its `last`, and return those at the tape's `wanted` places."""
    # With the longest rows first, those that are still going are a slice.
    count, order = (last - tape.first[rows] + 1).sort(descending=True, stable=True)
    rows = rows[order]
    going = (len(rows) - torch.bincount(count).cumsum(0)[:-1]).tolist()
    keep = torch.zeros_like(tape.order, dtype=torch.bool).index_fill_(0, wanted, True)
    # The steps move with t0, except for an end at t1, which moves with that.
    early, late = ((t - t.detach())[rows] for t in (t0, t1))
    first, limit = tape.first[rows], result.segment.t1[rows]

    system, y = system.take(rows), y0[rows]
    f = system(*result.off_surface("start", rows, t0[rows], y))
    if result.f0 is not None:
        check_same_values(f.detach(), result.f0[rows], result.segment.y0[rows])
    method = result.segment.make_stepper(result.segment.settings, result.t, result.y, None).method
    parts, places = [], []
    for k, n in enumerate(going):
        if n < len(y):
            system, y, f = system.take(torch.arange(n, device=y.device)), y[:n], f[:n]
        place = first[:n] + k
        start, end = tape.steps.start[tape.order[place]], tape.steps.end[tape.order[place]]
        if is_tracked(early) or is_tracked(late):
            start, end = start + early[:n], end + torch.where(end == limit[:n], late[:n], early[:n])
        y1, stages = method.differentiable_step(system, start, end, y, f)
        if len(i := keep[place].nonzero()[:, 0]):
            h = (end - start)[i].to(y.dtype)[:, None]
            powers = h * method.powers(torch.stack(stages)[:, i])
            parts.append(DenseSteps(start[i], end[i], torch.cat([y[None, i], powers])))
            places.append(place[i])
        y, f = y1, stages[method.closing_stage]
    known, order = torch.cat(places).sort()
    return DenseSteps.join(parts).take(order[torch.searchsorted(known, wanted)])


class _LocalSolution:
    """The state around the times `t` within some steps, as a function of time.

    That is the steps' dense output, which makes the gradient that of the very numbers returned.
    Above order 2 its derivative is an order short of the method's, so there the field gives it.
    """

    def __init__(self, result: SegmentResult, system: System, steps: DenseSteps, t: Times) -> None:
        self.system, self.steps, self.t = system, steps, t
        self._uses_field = result.segment.settings.order > 2
        # Where the field is to be evaluated, if not exactly on the steps.
        self.field_point: tuple[Times, States] | None = None

    def at(self, t: Times) -> States:
        if not self._uses_field:
            return self.steps.at(t)
        steps = self.steps
        theta = ((self.t - steps.start) / (steps.end - steps.start)).detach()
        anchor, y = steps.time(theta), steps.state(theta)
        span = t - anchor
        if not (is_tracked(span) and len(y)):
            return y
        field: Rhs = self.system
        if self.field_point is not None:
            dt, dy = self.field_point[0] - anchor.detach(), self.field_point[1] - y.detach()
            field = lambda t, y: self.system(t + dt, y + dy)  # noqa: E731
        return taylor_step(field, anchor, y, span - span.detach())

    def root(self, event: Rows, y: States) -> tuple[Times, Tensor]:
        """The times as differentiable roots of their events, and which of those have no slope."""
        system, t = self.system, self.t
        if (gradient := system.event_gradient(event, t, y)) is None:
            return t, torch.ones_like(event, dtype=torch.bool)
        with torch.no_grad():
            velocity = (
                system(*self.field_point or (t, y))
                if self._uses_field
                else self.steps.derivative(t)
            )
        slope = gradient[0] + (gradient[1] * velocity).sum(1)
        flat = ~(1 / slope).isfinite()
        slope = slope.masked_fill(flat, 1)
        return follow_root(lambda t: system.event_value(event, t, self.at(t)), t, slope), flat


class _KeepValues(torch.autograd.Function):
    """Gives the replayed results the first pass's values, from which they differ by rounding.

    Like the other adjoints it is a function of every input, used or not, and it will not
    differentiate a stop that has no slope.
    """

    @staticmethod
    def forward(
        ctx: Any, solved: SolvedSegment, flat: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        segment = solved.result.segment
        ctx.flat, ctx.names, ctx.throw = flat, segment.system.rows, segment.settings.throw
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in tensors[3:]]
        return solved.result.y.detach(), solved.result.t.detach(), solved.saved.y.detach()

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor) -> Any:
        if ctx.flat.any():
            lose_tangents(no_slope(ctx.names[ctx.flat].tolist()), ctx.throw)
        return (
            zero_rows(tangents[0], ctx.flat),
            zero_rows(tangents[1], ctx.flat),
            tangents[2].clone(),
        )

    @staticmethod
    def backward(ctx: Any, grad_y: States, grad_t: Times, grad_saves: States) -> Any:
        if ctx.flat.any() and (lost := ctx.flat & ((grad_y != 0).any(1) | (grad_t != 0))).any():
            error = no_slope(ctx.names[lost].tolist())
            if ctx.throw:
                raise error
            warn_of_lost_gradient(error)
            grad_y, grad_t = zero_rows(grad_y, lost), zero_rows(grad_t, lost)
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) if need else None
            for (shape, dtype, device), need in zip(
                ctx.inputs, ctx.needs_input_grad[5:], strict=True
            )
        ]
        return None, None, grad_y, grad_t, grad_saves, *zeros


def follow_root(event_value: Callable[[Times], Tensor], t: Times, slope: Tensor) -> Times:
    """The root `t` of an event, as a function of all that the event uses. `slope` is ġ there.

    Each Newton step from the detached root makes one more order of derivatives right, and the
    continuous adjoints' correction is the first. The residual is taken out, so the value stays `t`.
    """
    for _ in range(2):
        g = event_value(t)
        t = t - (g - g.detach()) / slope
    return t


def taylor_step(field: Rhs, t: Times, y: States, span: Times) -> States:
    """y(t + span) for a span whose value is zero. Heun's step has its first two derivatives."""
    f, h = field(t, y), span.to(y.dtype)[:, None]
    return y + h * (f + field(t + span, y + h * f)) / 2
