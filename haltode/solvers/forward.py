"""The forward loop of the `batched` and `torchdiffeq` engines: step until every row has stopped."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from haltode.solvers.batched import BatchedStepper
from haltode.solvers.dense import Steps, Tape
from haltode.solvers.events import Watch, locate
from haltode.solvers.results import Solution, Stats, Status
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Stepper, first_step, nan_unless_finite
from haltode.solvers.system import Rows, States, System, Times


def make_stepper(settings: Settings, t: Times, y: States, f: States) -> Stepper:
    if settings.engine == "torchdiffeq":
        # Imported here because it loads SciPy, which takes half a second.
        from haltode.solvers.with_torchdiffeq import TorchdiffeqStepper

        return TorchdiffeqStepper(settings, t, y, f)
    return BatchedStepper(settings, t, y, f)


@dataclass
class Log:
    """Steps as they are made, with the rows they belong to and one more tensor about each."""

    steps: list[Steps] = field(default_factory=list)
    rows: list[Rows] = field(default_factory=list)
    notes: list[Tensor] = field(default_factory=list)

    def add(self, steps: Steps, rows: Rows, note: Tensor) -> None:
        self.steps.append(steps)
        self.rows.append(rows)
        self.notes.append(note)

    def joined(self) -> tuple[Steps, Rows, Tensor]:
        return Steps.join(self.steps), torch.cat(self.rows), torch.cat(self.notes)


def integrate(
    system: System, y0: States, t0: Times, t1: Times, settings: Settings, record: bool
) -> tuple[Solution, Tape | None]:
    """Solve each row to its event or to `t1`. The tape is kept if asked for and not empty."""
    status, steps, rejected, evaluations = t0.new_zeros(4, len(y0), dtype=torch.int64).unbind()
    stats = Stats(steps, rejected, evaluations, settings.engine)
    out = Solution(y0.clone(), t0.clone(), torch.full_like(status, -1), status, stats)
    rows, stepper, watch = _start(system, t1, settings, out)
    if stepper is None:
        return out, None

    tape, crossings = Log(), Log()
    going, limit, accepted, attempts = system.take(rows), t1[rows], steps[rows], 0
    while len(rows):
        attempt = stepper.step(going.velocity, limit, settings.atol)
        attempts += 1
        accepted += attempt.accepted
        if record:
            tape.add(stepper.dense(attempt), rows, attempt.accepted)
        done = attempt.landed | attempt.stuck
        if attempts >= settings.max_steps:
            done |= stepper.spent >= settings.max_steps
        if watch is not None:
            signs = watch.crossed(going, stepper, attempt)
            crossed = signs.any(1)
            done |= crossed
        if not done.any():  # On a GPU, the loop's one synchronisation while no row leaves.
            continue

        gone, kept = done.nonzero()[:, 0], (~done).nonzero()[:, 0]
        left = rows[gone]
        out.y[left], out.t[left] = stepper.y[gone], stepper.t[gone]
        steps[left], rejected[left] = accepted[gone], attempts - accepted[gone]
        status[left] = attempt.failure().masked_fill_(attempt.landed, Status.REACHED_END)[gone]
        if watch is not None:
            fired = crossed.nonzero()[:, 0]
            if len(fired):
                last = tape.steps[-1] if record else stepper.dense(attempt)
                crossings.add(last.take(fired), rows[fired], signs[fired])
            watch.keep(kept)
        stepper.keep(kept)
        rows, going, limit, accepted = rows[kept], going.take(kept), limit[kept], accepted[kept]

    evaluations += (steps + rejected) * (settings.tableau.stages - 1)
    if crossings.rows:
        _stop_at_roots(system, crossings, out)
    return out, Tape.sort(*tape.joined(), len(y0)) if record else None


def _start(
    system: System, t1: Times, settings: Settings, out: Solution
) -> tuple[Rows, Stepper | None, Watch | None]:
    """Set up the rows that have a step to take, and mark those that begin as NaN or infinite."""
    t, y = out.t, out.y
    if len(y) == 0:
        return out.event, None, None
    f = system.velocity(t, y.clone())
    out.stats.evaluations.add_(1)
    broken = (nan_unless_finite(y) + nan_unless_finite(f)).isnan()
    if system.event is not None:
        gap = system.gap(t, y.clone())
        broken |= gap.isnan().any(1)
    out.status.masked_fill_(broken, Status.NONFINITE)
    rows = (~broken & (t != t1)).nonzero()[:, 0]
    if len(rows) == 0:
        return rows, None, None

    t, y, f, t1 = t[rows], y[rows], f[rows], t1[rows]
    if settings.dt is None:
        h = first_step(system.take(rows).velocity, t, y, f, t1, settings)
        out.stats.evaluations[rows] += 1
    else:
        h = torch.full_like(t, settings.dt)
    stepper = make_stepper(settings, t, y, f)
    stepper.begin(h, t1)
    return rows, stepper, None if system.event is None else Watch(gap[rows])


def _stop_at_roots(system: System, crossings: Log, out: Solution) -> None:
    """Move the rows that crossed an event back to its root. One search serves them all."""
    steps, rows, signs = crossings.joined()
    theta, event, real = locate(system.take(rows), steps, signs)
    out.y[rows], out.t[rows] = steps.state(theta), steps.time(theta)
    out.event[rows] = torch.where(real, event, -1)
    out.status[rows] = torch.where(real, Status.EVENT, Status.NONFINITE)
