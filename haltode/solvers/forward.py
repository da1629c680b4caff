"""The forward loop of the PyTorch engines: step through one leg until every row has stopped."""

from dataclasses import replace

import torch

from haltode.solvers.compiled import CompiledStepper
from haltode.solvers.dense import Recorder
from haltode.solvers.events import first_sides
from haltode.solvers.explicit import ExplicitStepper
from haltode.solvers.legs import Leg, Momentum, Run
from haltode.solvers.loop import Loop
from haltode.solvers.radau import RadauStepper
from haltode.solvers.results import Status
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import (
    Stepper,
    first_step,
    nan_unless_finite,
    shortest_step,
)
from haltode.solvers.system import Rows, States, Times


def make_stepper(
    settings: Settings, t: Times, y: States, f: States, reads: int | None = None
) -> Stepper:
    if settings.engine == "torchdiffeq":
        # Imported here because it loads SciPy, which takes half a second.
        from haltode.solvers.with_torchdiffeq import TorchdiffeqStepper

        return TorchdiffeqStepper(settings, t, y, f)
    if settings.implicit:
        return RadauStepper(settings, t, y, f)
    return (CompiledStepper if settings.compile else ExplicitStepper)(settings, t, y, f, reads)


@torch.no_grad()
def integrate(
    leg: Leg, recorder: Recorder | None, pause: int | None = None, until: Times | None = None
) -> Run:
    """Solve each row to its event or to `t1`.

    Args:
        pause: Stop the rows that are still going after this many attempts.
        until: Stop each row once it has passed this time, without shortening its last step.
    """
    run, rows, stepper = _start(leg)
    if stepper is None:
        return run
    loop = Loop(run, rows, stepper, recorder, until)
    period = stepper.look_every if leg.grid is None else 1
    while len(loop.rows):
        attempt = loop.attempts + 1
        if loop.strides:
            loop.stride(pause)
        elif attempt % period and attempt != pause:
            loop.step_unseen()
        else:
            loop.step(last=attempt == pause)
    loop.finish()
    return run if recorder is None else replace(run, tape=recorder.tape(len(run.y)))


def _start(leg: Leg) -> tuple[Run, Rows, Stepper | None]:
    """Set up the rows that have a step to take, and mark those that begin as NaN or infinite."""
    system, settings, t, y, before = leg.system, leg.settings, leg.t0, leg.y0, leg.momentum
    status, steps, rejected, evaluations = t.new_zeros(4, len(y), dtype=torch.int64).unbind()
    h = torch.full_like(t, settings.dt or 0.0)
    momentum = Momentum(h, torch.zeros_like(t) if before is None else before.spent.clone(), None)
    counts = (torch.full_like(status, -1), status, steps, rejected, evaluations)
    run = Run(leg, y.clone(), t.clone(), *counts, momentum, None, None)
    if len(y) == 0:
        return run, system.rows, None

    f = system(t, y.clone())
    evaluations += 1
    broken = (nan_unless_finite(y) + nan_unless_finite(f)).isnan()
    if system.events is not None and system.events.level is None:
        gap = system.gap(t, y.clone())
        broken |= gap.isnan().any(1)
        sides = first_sides(system, t, y, f, leg.t1, gap, None if before is None else before.sides)
        momentum = replace(momentum, sides=sides)
    run = replace(run, momentum=momentum, first_slope=f)
    status.masked_fill_(broken, Status.NONFINITE)
    rows = (~broken & (t != leg.t1)).nonzero()[:, 0]
    if len(rows) == 0:
        return run, rows, None

    t, y, f = t[rows], y[rows], f[rows]
    if before is not None and settings.adaptive:
        h = before.h[rows].maximum(100 * shortest_step(t))
    elif settings.dt is not None:
        h = h[rows]
    else:
        h = first_step(system.take(rows), t, y, f, leg.t1[rows], settings)
        evaluations[rows] += 1
        if settings.engine == "torchdiffeq":  # Its rows share a step, and the least guess is timid.
            h = h.median().expand_as(h)
    stepper: Stepper
    if settings.noisy:
        from haltode.solvers.with_torchsde import NoisyStepper

        stepper = NoisyStepper(leg, t, y, f)
    else:
        stepper = make_stepper(settings, t, y, f, system.reads)
    stepper.begin(h)
    stepper.spent = momentum.spent[rows]
    return run, rows, stepper


def retrace(run: Run) -> Run:
    """The same run with its whole tape, by taking its steps again."""
    leg = replace(run.leg, system=replace(run.leg.system, events=None))
    again = integrate(leg, Recorder(), until=run.t)
    tape, settings = again.tape, leg.settings
    if tape is None:
        return run
    rows = ((run.status <= Status.EVENT) & (run.t != leg.t0)).nonzero()[:, 0]
    t, y = run.t[rows], run.y[rows]
    same = bool((tape.count[rows] > 0).all())
    if same:
        # Steps repeat exactly, except where an operation is not deterministic or a mate failed.
        rtol = max(settings.rtol, 100 * torch.finfo(y.dtype).eps)
        allowed = 10 * (settings.atol + rtol * y.abs().amax(1, keepdim=True))
        taped = tape.around(rows, t).at(t)
        size = taped.shape[1]
        now = torch.where((again.t[rows] == t)[:, None], again.y[rows, :size], taped)
        same = bool(((now - y[:, :size]).abs() <= allowed).all())
    if not same:
        raise RuntimeError(FIELD_CHANGED)
    return replace(run, tape=tape)


FIELD_CHANGED = (
    "The field gives other values now than it did in the forward pass, so the result would be "
    "wrong. It must be deterministic, and what it uses (weights, a loop variable, a mode) must "
    "stay as it is until `backward` or `evaluate` has run."
)
