"""Solving the adjoint equation da/dt = −aᵀ ∂F/∂z backwards.

z is read from the tape, or if there is none, solved backwards beside a.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity.route import Route
from haltode.sensitivity.vjp import vjp
from haltode.solvers.dense import Steps
from haltode.solvers.forward import make_stepper
from haltode.solvers.legs import Run, Saves
from haltode.solvers.results import Status, name_rows, raise_for_failures
from haltode.solvers.stepper import Stepper, nan_unless_finite
from haltode.solvers.system import Rhs, Rows, States, System, Times, plain_field

# Beyond this fraction of its size, a state that was solved backwards has lost its way.
_MOST_DRIFT = 0.1


@dataclass(frozen=True)
class AdjointSteps:
    """Accepted backward steps: the dense output of a, and the forward step that each lies in.

    Without a tape it is the dense output of [z, a].
    """

    steps: Steps
    rows: Rows
    source: Rows
    kicked: Tensor  # whether a jumps at its end

    @staticmethod
    def join(parts: list["AdjointSteps"]) -> "AdjointSteps":
        return AdjointSteps(
            Steps.join([part.steps for part in parts]),
            torch.cat([part.rows for part in parts]),
            torch.cat([part.source for part in parts]),
            torch.cat([part.kicked for part in parts]),
        )

    def take(self, index: Rows) -> "AdjointSteps":
        others = self.rows[index], self.source[index], self.kicked[index]
        return AdjointSteps(self.steps.take(index), *others)


def _adjoint_slope(velocity: States, z: States, a: States) -> States:
    (slope,) = vjp(velocity, (z,), -a)
    return torch.zeros_like(a) if slope is None else slope


class _AlongTape:
    """−aᵀ ∂F/∂z within one forward step for each row."""

    linear = True

    def __init__(self, system: System, steps: Steps) -> None:
        self.system, self.steps = system, steps
        self._t: Times | None = None

    def __call__(self, t: Times, a: States) -> States:
        # z depends on t alone, so stages at the same time share one evaluation of the field.
        if t is not self._t:
            self._t, self._z = t, self.steps.at(t).requires_grad_()
            with torch.enable_grad():
                self._velocity = self.system(t, self._z)
        return _adjoint_slope(self._velocity, self._z, a)

    def unpacked(self) -> tuple[Any, ...]:
        _, function, data = self.system.unpacked()
        steps = self.steps.start, self.steps.end, *self.steps.coefficients.unbind()
        return _plain_along_tape, function, (data, tuple(x.clone() for x in steps))


def _plain_along_tape(function: Any, both: Any, t: Times, a: States) -> States:
    data, steps = both
    z = Steps(steps[0], steps[1], torch.stack(steps[2:])).at(t)
    return torch.func.vjp(partial(plain_field, function, data, t), z)[1](-a)[0]


@dataclass(frozen=True)
class _Alongside:
    """The slope of [z, a]."""

    system: System

    def __call__(self, t: Times, both: States) -> States:
        z, a = both.chunk(2, 1)
        z = z.contiguous().detach().requires_grad_()
        with torch.enable_grad():
            velocity = self.system(t, z)
        return torch.cat([velocity, _adjoint_slope(velocity, z, a)], 1)

    def unpacked(self) -> tuple[Any, ...]:
        _, function, data = self.system.unpacked()
        return _plain_alongside, function, data


def _plain_alongside(function: Any, data: Any, t: Times, both: States) -> States:
    z, a = both.chunk(2, 1)
    velocity, pull_back, *_ = torch.func.vjp(
        partial(plain_field, function, data, t), z.contiguous()
    )
    return torch.cat([velocity, *pull_back(-a)], 1)


def sweep(run: Run, saves: Saves, route: Route, a: States, dense: bool) -> Iterator[AdjointSteps]:
    """Take `a` from each row's stop back to its start, in place.

    Yields the steps on the way if `dense`. No backward step spans two forward steps: where a is
    nearly constant they would otherwise grow without limit, and skip what the field does.
    """
    system, settings, tape, size = run.leg.system, run.leg.settings, run.tape, a.shape[1]

    def fail(status: Tensor, rows: Rows) -> None:
        raise_for_failures(status, None, settings.max_steps, system.rows[rows])

    def field(going: System, cursor: Rows) -> Rhs:
        if tape is None:
            return _Alongside(going)
        return _AlongTape(going, tape.steps.take(route.source[cursor]))

    matters = (a != 0).any(1)  # Rows that the loss ignores are never evaluated again.
    if route.kicks is not None:
        matters[saves.rows[(route.kicks != 0).any(1)]] = True
    rows = matters.nonzero()[:, 0]
    fail(nan_unless_finite(a[rows]).isnan() * Status.NONFINITE, rows)
    if len(rows := rows[route.count[rows] > 0]) == 0:
        return
    first, going = route.first[rows], system.take(rows)
    cursor = first + route.count[rows] - 1
    stepper = _begin(run, rows, a[rows], field(going, cursor))

    limits = torch.finfo(a.dtype)
    floor, peak = settings.adjoint_floor(limits.eps), torch.zeros_like(a[rows, :1])
    drift = _Drift(run)
    # A forward step that has to be split costs a rejection and two steps.
    budget = settings.max_steps + 3 * int(route.count.max())
    while len(rows):
        atol: float | Tensor = 0.0
        if settings.adaptive:
            largest = stepper.y[:, -size:].abs().amax(1, keepdim=True)
            # A stiff adjoint would be followed down through every decade until it underflows.
            peak = torch.maximum(peak, largest) if settings.implicit else largest
            atol = peak * floor + limits.tiny
            if tape is None:
                of_z = torch.zeros_like(stepper.y[:, :size]) + settings.atol
                atol = torch.cat([of_z, atol.expand_as(of_z)], 1)
        rhs = field(going, cursor)
        attempt = stepper.step(rhs, route.t[cursor], atol)
        kicks = attempt.landed & (route.saved[cursor] >= 0)
        if dense:
            made = AdjointSteps(stepper.dense(attempt), rows, route.source[cursor], kicks)
            yield made if attempt.accepted.all() else made.take(attempt.accepted.nonzero()[:, 0])

        if route.kicks is not None and len(kicked := kicks.nonzero()[:, 0]):
            y, saved = stepper.y.clone(), route.saved[cursor[kicked]]
            y[kicked, -size:] += route.kicks[saved]
            if tape is None:
                drift.measure(rows[kicked], y[kicked, :size], saves.y[saved])
                y[kicked, :size] = saves.y[saved]
            fail(nan_unless_finite(y).isnan() * Status.NONFINITE, rows)
            stepper.y, stepper.f = y, rhs(stepper.t, y)

        cursor = cursor - attempt.landed.long()
        done = cursor < first
        failed = ~done & (attempt.stuck | (stepper.spent > budget))
        if not (done | failed).any():
            continue
        fail(attempt.failure() * failed, rows)
        a[rows[done]] = stepper.y[done, -size:]
        if tape is None:
            drift.measure(rows[done], stepper.y[done, :size], run.leg.y0[rows[done]])
        kept = (~done).nonzero()[:, 0]
        stepper.keep(kept)
        rows, first, cursor, peak = rows[kept], first[kept], cursor[kept], peak[kept]
        going = going.take(kept)
    drift.warn()


def _begin(run: Run, rows: Rows, a: States, rhs: Rhs) -> Stepper:
    settings, t = run.leg.settings.backward, run.t[rows]
    if run.tape is None:
        weights = None if settings.weights is None else settings.weights.repeat(2)
        settings, y = replace(settings, weights=weights), torch.cat([run.y[rows], a], 1)
        h = run.momentum.h[rows] if settings.adaptive else torch.full_like(t, settings.dt or 0.0)
    else:
        settings, y, h = replace(settings, dt_max=None), a, torch.full_like(t, math.inf)
    stepper = make_stepper(settings, t, y, rhs(t, y))
    stepper.follow = run.tape is not None
    stepper.begin(h)
    return stepper


class _Drift:
    """Compares a state that was solved backwards with the forward pass's, where that is known."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lost: set[int] = set()

    def measure(self, rows: Rows, z: States, known: States) -> None:
        run = self._run
        scale = torch.maximum(known.abs(), run.y[rows].abs()).amax(1, keepdim=True)
        lost = ((z - known).abs() > _MOST_DRIFT * scale + 100 * run.leg.settings.atol).any(1)
        self._lost.update(run.leg.system.rows[rows[lost]].tolist())

    def warn(self) -> None:
        if self._lost:
            warnings.warn(
                f"{name_rows(sorted(self._lost))} did not retrace their path when solved "
                "backwards, so their gradient is not to be trusted. backsolve is unstable where "
                "trajectories converge, and rough with long steps. Use the gauss adjoint, with "
                "checkpoints to save memory.",
                stacklevel=2,
            )
