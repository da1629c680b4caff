"""The forward loop of the PyTorch engines: step through one leg until every row has stopped."""

from dataclasses import replace

import torch
from torch import Tensor

from haltode.solvers.batched import ExplicitStepper
from haltode.solvers.compiled import CompiledStepper
from haltode.solvers.dense import Steps, Tape
from haltode.solvers.events import Brackets, Watch, first_sides
from haltode.solvers.legs import PAUSED, Leg, Momentum, Run
from haltode.solvers.radau import RadauStepper
from haltode.solvers.results import Status
from haltode.solvers.roots import stop_at_roots
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, Stepper, first_step, nan_unless_finite, shortest_step
from haltode.solvers.system import Rows, States, System, Times


def make_stepper(settings: Settings, t: Times, y: States, f: States) -> Stepper:
    if settings.engine == "torchdiffeq":
        # Imported here because it loads SciPy, which takes half a second.
        from haltode.solvers.with_torchdiffeq import TorchdiffeqStepper

        return TorchdiffeqStepper(settings, t, y, f)
    if settings.compile:
        return CompiledStepper(settings, t, y, f)
    return (RadauStepper if settings.implicit else ExplicitStepper)(settings, t, y, f)


class Recorder:
    """Makes the tape: of every step, or only of those that hold one of the `wanted` times.

    Args:
        wanted: Each row's times, multiplied by its direction and sorted.
    """

    def __init__(self, wanted: Tensor | None = None) -> None:
        self._wanted = wanted
        self._parts: list[tuple[Steps, Rows, Tensor]] = []

    def add(self, steps: Steps, rows: Rows, accepted: Tensor) -> None:
        if self._wanted is not None:
            ends = torch.stack([steps.start, steps.end], 1)
            ends = ends * (steps.end - steps.start).sign()[:, None]
            passed = torch.searchsorted(self._wanted[rows], ends, right=True)
            useful = (accepted & (passed[:, 1] > passed[:, 0])).nonzero()[:, 0]
            if len(useful) == 0:
                return
            steps, rows, accepted = steps.take(useful), rows[useful], accepted[useful]
        self._parts.append((steps, rows, accepted))

    def tape(self, batch: int) -> Tape | None:
        if not self._parts:
            return None
        steps, rows, accepted = zip(*self._parts, strict=True)
        self._parts.clear()
        return Tape.sort(Steps.join(steps), torch.cat(rows), torch.cat(accepted), batch)


@torch.no_grad()
def integrate(
    leg: Leg, recorder: Recorder | None, pause: int | None = None, until: Times | None = None
) -> Run:
    """Solve each row to its event or to `t1`.

    Args:
        pause: Stop the rows that are still going after this many attempts.
        until: Stop each row once it has passed this time, without shortening its last step.
    """
    settings = leg.settings
    run, rows, stepper = _start(leg)
    if stepper is None:
        return run

    sides, crossings = run.momentum.sides, []
    watch = None if sides is None else Watch(leg.system, sides, leg.t0)
    going, limit, accepted, attempts = leg.system.take(rows), leg.t1[rows], run.steps[rows], 0
    spare_steps = settings.max_steps - (0 if leg.momentum is None else float(stepper.spent.max()))
    while len(rows):
        if leg.grid is None:
            attempt = stepper.step(going, limit, settings.atol)
        else:
            attempt = stepper.step(going, leg.grid[attempts].expand_as(limit), settings.atol)
            attempt = replace(attempt, landed=attempt.landed & (attempt.end == limit))
        attempts += 1
        accepted += attempt.accepted
        steps = None
        if recorder is not None:
            recorder.add(steps := stepper.dense(attempt), rows, attempt.accepted)
        failed = attempt.stuck
        if attempts >= spare_steps:
            failed = failed | (stepper.spent >= settings.max_steps)
        done = attempt.landed | failed
        if going.events is not None:
            found = _crossed(watch, going, rows, stepper, attempt, steps)
            if found is not None:
                crossings.append(found)
                done |= torch.isin(rows, found.rows)
        if until is not None:
            done |= (stepper.t - until[rows]) * (attempt.end - attempt.start).sign() >= 0
        if attempts == pause:
            done.fill_(True)
        if not done.any():
            continue

        gone, kept = done.nonzero()[:, 0], (~done).nonzero()[:, 0]
        left = rows[gone]
        run.y[left], run.t[left] = stepper.y[gone], stepper.t[gone]
        run.steps[left], run.rejected[left] = accepted[gone], attempts - accepted[gone]
        run.evaluations[left] += stepper.calls
        status = torch.where(failed, attempt.failure(), PAUSED)
        run.status[left] = status.masked_fill_(attempt.landed, Status.REACHED_END)[gone]
        run.momentum.h[left] = stepper.next_steps()[gone]
        run.momentum.spent[left] = stepper.spent[gone]
        stepper.keep(kept)
        rows, going, limit, accepted = rows[kept], going.take(kept), limit[kept], accepted[kept]

    if crossings:
        stop_at_roots(Brackets.join(crossings), run)
    return run if recorder is None else replace(run, tape=recorder.tape(len(run.y)))


def _crossed(
    watch: Watch | None,
    going: System,
    rows: Rows,
    stepper: Stepper,
    attempt: Attempt,
    steps: Steps | None,
) -> Brackets | None:
    """The events of this attempt. One that can only rise needs no `watch`: the end shows it."""
    which = attempt.accepted if watch is not None else going.gap(stepper.t, stepper.y)[:, 0] >= 0
    index = which.nonzero()[:, 0]
    if len(index) == 0:
        return None
    steps, y = steps or stepper.dense(attempt), stepper.y
    if len(index) < len(rows):
        steps, rows, y = steps.take(index), rows[index], y[index]
    if watch is not None:
        return watch.crossed(rows, steps, y)
    low = torch.zeros_like(steps.start)
    return Brackets(rows, steps, low, low + 1, y.new_full((len(rows), 1), -1))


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
    if system.events is not None and not system.events.rising:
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
    stepper: Stepper
    if settings.noisy:
        from haltode.solvers.with_torchsde import NoisyStepper

        stepper = NoisyStepper(leg, t, y, f)
    else:
        stepper = make_stepper(settings, t, y, f)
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
        now = torch.where((again.t[rows] == t)[:, None], again.y[rows], tape.around(rows, t).at(t))
        same = bool(((now - y).abs() <= allowed).all())
    if not same:
        raise RuntimeError(FIELD_CHANGED)
    return replace(run, tape=tape)


FIELD_CHANGED = (
    "The field gives other values now than it did in the forward pass, so the result would be "
    "wrong. It must be deterministic, and what it uses (weights, a loop variable, a mode) must "
    "stay as it is until `backward` or `evaluate` has run."
)
