"""The `backprop` adjoint: autograd through a leg's steps, with second derivatives too.

The leg is first solved without autograd, and its accepted steps are then taken again with it. That
keeps rejected steps and failed rows out of the graph, where one NaN, even times zero, would reach
every shared parameter.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity.adjoints import Solved, check_same_slopes
from haltode.sensitivity.backward import warn_of_lost_gradient, zero_rows
from haltode.sensitivity.stop import follow_root, glide, no_slope
from haltode.sensitivity.vjp import dot
from haltode.solvers.dense import Steps, Tape
from haltode.solvers.explicit import runge_kutta
from haltode.solvers.forward import retrace
from haltode.solvers.legs import Run
from haltode.solvers.results import Status
from haltode.solvers.system import Rows, States, System, Times

# (system, start, end, y, f) → the state at `end`, and the slopes on the way
Advance = Callable[[System, Times, Times, States, States], tuple[States, list[States]]]


def backprop(
    solved: Solved, y0: States, t0: Times, t1: Times, times: Times, *inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same arguments and results as an adjoint's `apply`."""
    run, saves = solved.run, solved.saves
    run = retrace(run) if run.tape is None else run
    system = replace(run.leg.system, data=inputs[: len(run.leg.system.data)])
    good = run.status <= Status.EVENT
    moved = good & (run.leg.t0 != run.leg.t1)
    y, values = torch.zeros_like(y0), torch.zeros_like(saves.y)
    t = torch.where(run.status == Status.REACHED_END, t1, run.t)
    flat = torch.zeros_like(good)

    if len(rows := moved.nonzero()[:, 0]):
        assert run.tape is not None
        which = moved[saves.rows].nonzero()[:, 0]
        holding = run.tape.find(saves.rows[which], saves.t[which])
        last = run.tape.find(rows, run.t[rows])
        steps = _replay(run, run.tape, system, rows, y0, t0, t1, last, torch.cat([last, holding]))
        ends, held = torch.arange(len(steps.start), device=y.device).tensor_split([len(rows)])
        near = _Nearby(run, system.take(saves.rows[which]), steps.take(held), saves.t[which])
        values = values.index_put((which,), near.at(times[which]))
        steps = steps.take(ends)
        y = y.index_put((rows,), steps.state(torch.ones_like(steps.end)))
        if len(stopped := (run.status[rows] != Status.REACHED_END).nonzero()[:, 0]):
            rows = rows[stopped]
            near = _Nearby(run, system.take(rows), steps.take(stopped), run.t[rows])
            if not solved.detach_time:
                stop, flat[rows] = near.root(run.event[rows], run.y[rows])
                t = t.index_put((rows,), stop)
            y = y.index_put((rows,), near.at(t[rows]))

    # A span of zero has no steps, but it has derivatives in its ends.
    if len(rows := (good & ~moved).nonzero()[:, 0]):
        y = y.index_put((rows,), glide(system.take(rows), t0[rows], y0[rows], (t1 - t0)[rows]))
        if len(which := (good & ~moved)[saves.rows].nonzero()[:, 0]):
            rows = saves.rows[which]
            span = times[which] - t0[rows]
            values = values.index_put((which,), glide(system.take(rows), t0[rows], y0[rows], span))
    return _Settle.apply(solved, flat, y, t, values, y0, t0, t1, times, *inputs)


def _replay(
    run: Run,
    tape: Tape,
    system: System,
    rows: Rows,
    y0: States,
    t0: Times,
    t1: Times,
    last: Rows,
    wanted: Rows,
) -> Steps:
    """Take each row's steps up to its `last`, and return those at the tape's `wanted` places."""
    # With the longest rows first, those that are still going are a slice.
    count, order = (last - tape.first[rows] + 1).sort(descending=True, stable=True)
    rows = rows[order]
    going = (len(rows) - torch.bincount(count).cumsum(0)[:-1]).tolist()
    keep = torch.zeros_like(tape.order, dtype=torch.bool).index_fill_(0, wanted, True)
    # The steps move with t0, except for an end at t1, which moves with that.
    early, late = ((t - t.detach())[rows] for t in (t0, t1))
    first, limit = tape.first[rows], run.leg.t1[rows]

    system, y = system.take(rows), y0[rows]
    f = system(t0[rows], y)
    if run.first_slope is not None:
        check_same_slopes(f.detach(), run.first_slope[rows], run.leg.y0[rows])
    advance, dense = _method(run)
    parts, places = [], []
    for k, n in enumerate(going):
        if n < len(y):
            system, y, f = system.take(torch.arange(n, device=y.device)), y[:n], f[:n]
        place = first[:n] + k
        start, end = tape.steps.start[tape.order[place]], tape.steps.end[tape.order[place]]
        if early.requires_grad or late.requires_grad:
            start, end = start + early[:n], end + torch.where(end == limit[:n], late[:n], early[:n])
        y1, slopes = advance(system, start, end, y, f)
        if len(i := keep[place].nonzero()[:, 0]):
            h = (end - start)[i].to(y.dtype)[:, None]
            powers = h * torch.tensordot(dense, torch.stack(slopes)[:, i], 1)
            parts.append(Steps(start[i], end[i], torch.cat([y[None, i], powers])))
            places.append(place[i])
        y, f = y1, slopes[-1]
    known, order = torch.cat(places).sort()
    return Steps.join(parts).take(order[torch.searchsorted(known, wanted)])


def _method(run: Run) -> tuple[Advance, Tensor]:
    """A step in operations that autograd can follow, and the matrix of its dense output."""
    if run.leg.settings.noisy:
        from haltode.solvers.with_torchsde import NoisySteps

        noisy_step = NoisySteps(run.leg)

        def with_noise(system: System, start: Times, end: Times, y: States, _: States) -> Any:
            h = (end - start).to(y.dtype)[:, None]
            y1 = noisy_step(system, start, h, y)
            return y1, [(y1 - y) / h]

        return with_noise, run.y.new_ones(1, 1)

    tableau = run.leg.settings.tableau

    def without_noise(system: System, start: Times, end: Times, y: States, f: States) -> Any:
        times = [end if c == 1 else torch.lerp(start, end, c) for c in tableau.nodes[1:].tolist()]
        stages, h = [partial(system, t) for t in times], (end - start).to(y.dtype)[:, None]
        states, slopes = runge_kutta(stages, tableau.lines, h, y, f)
        return states[-1], slopes

    return without_noise, run.y.new_tensor(tableau.dense)


class _Nearby:
    """The state around the times `t` within some steps, as a function of time.

    That is the steps' dense output, which makes the gradient that of the very numbers returned.
    Above order 3 its slope is an order short of the method's, so there the field gives the slope.
    """

    def __init__(self, run: Run, system: System, steps: Steps, t: Times) -> None:
        self.system, self.steps, self.t = system, steps, t
        self._glides = run.leg.settings.order > 3

    def at(self, t: Times) -> States:
        if not self._glides:
            return self.steps.at(t)
        steps = self.steps
        theta = ((self.t - steps.start) / (steps.end - steps.start)).detach()
        anchor, y = steps.time(theta), steps.state(theta)
        span = t - anchor
        if not (span.requires_grad and len(y)):
            return y
        return glide(self.system, anchor, y, span - span.detach())

    def root(self, event: Rows, y: States) -> tuple[Times, Tensor]:
        """The times as differentiable roots of their events, and which of those have no slope."""
        system, t = self.system, self.t
        if (gradient := system.gap_gradient(event, t, y)) is None:
            return t, torch.ones_like(event, dtype=torch.bool)
        with torch.no_grad():
            velocity = system(t, y) if self._glides else self.steps.slope(t)
        slope = gradient[0] + dot(gradient[1], velocity)
        flat = ~(1 / slope).isfinite()
        slope = slope.masked_fill(flat, 1)
        return follow_root(lambda t: system.gap_of(event, t, self.at(t)), t, slope), flat


class _Settle(torch.autograd.Function):
    """Gives the replayed results the first pass's values, from which they differ by rounding.

    Like the other adjoints it is a function of every input, used or not, and it will not
    differentiate a stop that has no slope.
    """

    @staticmethod
    def forward(ctx: Any, solved: Solved, flat: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        leg = solved.run.leg
        ctx.flat, ctx.names, ctx.throw = flat, leg.system.rows, leg.settings.throw
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in tensors[3:]]
        return solved.run.y.detach(), solved.run.t.detach(), solved.saves.y.detach()

    @staticmethod
    def backward(ctx: Any, grad_y: States, grad_t: Times, grad_saves: States) -> Any:
        lost = ctx.flat & ((grad_y != 0).any(1) | (grad_t != 0))
        if lost.any():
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
