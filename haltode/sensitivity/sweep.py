"""Solving the adjoint equation da/dt = −aᵀ ∂F/∂z backwards, with z read from the tape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from haltode.sensitivity.vjp import vjp
from haltode.solvers.dense import Steps, Tape
from haltode.solvers.forward import make_stepper
from haltode.solvers.results import Status, raise_for_failures
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import nan_unless_finite
from haltode.solvers.system import Rows, States, System, Times


@dataclass(frozen=True)
class AdjointSteps:
    """Accepted backward steps: the dense output of a, and the forward step that each lies in."""

    steps: Steps
    rows: Rows
    source: Rows

    @staticmethod
    def join(parts: list["AdjointSteps"]) -> "AdjointSteps":
        return AdjointSteps(
            Steps.join([part.steps for part in parts]),
            torch.cat([part.rows for part in parts]),
            torch.cat([part.source for part in parts]),
        )

    def take(self, index: Rows) -> "AdjointSteps":
        return AdjointSteps(self.steps.take(index), self.rows[index], self.source[index])


class _AdjointField:
    """−aᵀ ∂F/∂z within one forward step for each row."""

    def __init__(self, system: System, steps: Steps) -> None:
        self.system, self.steps = system, steps
        self._t: Times | None = None

    def __call__(self, t: Times, a: States) -> States:
        # z depends on t alone, so stages at the same time share one evaluation of the field.
        if t is not self._t:
            self._t, self._z = t, self.steps.at(t).requires_grad_()
            with torch.enable_grad():
                self._velocity = self.system.velocity(t, self._z)
        (slope,) = vjp(self._velocity, (self._z,), -a)
        return torch.zeros_like(a) if slope is None else slope


def check_field_is_unchanged(system: System, tape: Tape) -> None:
    """Raise if the field no longer gives the slopes with which the forward pass began."""
    rows = tape.count.nonzero()[:, 0]
    if len(rows) == 0:
        return
    first = tape.steps.take(tape.order[tape.first[rows]])
    y0, then = first.coefficients[:2]
    h = (first.end - first.start).to(y0.dtype)[:, None]
    now = system.take(rows).velocity(first.start, y0.clone()) * h
    # Wide enough for reduced-precision products that round differently by batch size.
    if (now - then).norm() > 1e-2 * then.norm() + torch.finfo(y0.dtype).eps * y0.norm():
        raise RuntimeError(
            "The field gives other values in the backward pass than it did in the forward pass, so "
            "its gradient would be wrong. It must be deterministic, and what it closes over (a "
            "loop variable, borrowed weights, a mode) must stay as it is until `backward` has run."
        )


def sweep(
    system: System, tape: Tape, t: Times, a: States, settings: Settings, dense: bool
) -> Iterator[AdjointSteps]:
    """Take `a` from each row's stop time `t` back to its start, in place.

    Yields the steps on the way if `dense`. No backward step spans two forward steps: where a is
    nearly constant they would otherwise grow without limit, and skip what the field does.
    """
    raise_for_failures(nan_unless_finite(a).isnan() * Status.NONFINITE, None, settings.max_steps)
    rows = ((tape.count > 0) & (a != 0).any(1)).nonzero()[:, 0]
    if len(rows) == 0:
        return
    first = tape.first[rows]
    cursor = first + tape.count[rows] - 1
    going = system.take(rows)
    field = _AdjointField(going, tape.steps.take(tape.order[cursor]))
    t, start = t[rows], a[rows]
    stepper = make_stepper(replace(settings, dt_max=None), t, start, field(t, start))
    stepper.begin(torch.full_like(t, math.inf), field.steps.start)

    limits = torch.finfo(a.dtype)
    floor = settings.adjoint_floor(limits.eps)
    # A forward step that has to be split costs a rejection and two steps.
    budget = settings.max_steps + 3 * int(tape.count.max())
    while len(rows):
        source = tape.order[cursor]
        field = _AdjointField(going, tape.steps.take(source))
        atol: float | Tensor = 0.0
        if settings.tableau.adaptive:
            atol = stepper.y.abs().amax(1, keepdim=True).mul_(floor).add_(limits.tiny)
        attempt = stepper.step(field, field.steps.start, atol)
        if dense:
            made = AdjointSteps(stepper.dense(attempt), rows, source)
            yield made if attempt.accepted.all() else made.take(attempt.accepted.nonzero()[:, 0])

        cursor = cursor - attempt.landed.long()
        done = cursor < first
        failed = attempt.stuck | (stepper.spent > budget)
        if not (done | failed).any():
            continue
        status = tape.count.new_zeros(len(a)).index_put_((rows,), attempt.failure() * failed)
        raise_for_failures(status, None, settings.max_steps)
        a[rows[done]] = stepper.y[done]
        kept = (~done).nonzero()[:, 0]
        stepper.keep(kept)
        rows, first, cursor, going = rows[kept], first[kept], cursor[kept], going.take(kept)
