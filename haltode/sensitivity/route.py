"""The times at which a backward pass must stop: each forward step's start, and each saved time."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from haltode.solvers.legs import Run, Saves
from haltode.solvers.system import States


@dataclass(frozen=True)
class Route:
    """Row r has the stops `first[r] : first[r] + count[r]`, from its start to short of its end."""

    first: Int64[Tensor, " batch"]
    count: Int64[Tensor, " batch"]
    t: Float[Tensor, " stops"]
    source: Int64[Tensor, " stops"]  # on the tape, the step that goes on from each
    saved: Int64[Tensor, " stops"]  # one of the saved times there, or −1
    kicks: Float[Tensor, "saves state"] | None  # at that one, the gradients of them all

    @staticmethod
    def plan(run: Run, saves: Saves, inside: Bool[Tensor, " saves"], upstream: States) -> "Route":
        """Without a tape, a row's only stops are its start and the saved times `inside` its leg."""
        leg, tape = run.leg, run.tape
        rows = source = torch.arange(len(run.t), device=run.t.device)
        t, direction = leg.t0, (leg.t1 - leg.t0).sign()
        if tape is not None:
            rows, source = rows.repeat_interleave(tape.count), tape.order
            t = tape.steps.start[source]
        short = (t - run.t[rows]) * direction[rows] < 0
        if not short.all():
            rows, t, source = rows[short], t[short], source[short]

        saved, kicks = torch.full_like(rows, -1), None
        if len(which := inside.nonzero()[:, 0]):
            steps = len(rows)
            rows, t = torch.cat([rows, saves.rows[which]]), torch.cat([t, saves.t[which]])
            order = (t * direction[rows]).argsort(stable=True)
            order = order[rows[order].argsort(stable=True)]
            rows, t = rows[order], t[order]
            source = source[torch.where(order < steps, order, 0).cummax(0).values]
            saved = torch.cat([saved, which])[order]
            # Stops at the same time become the last of them, which is a saved time if any is.
            last = torch.cat([(rows.diff() != 0) | (t.diff() != 0), inside.new_ones(1)])
            merged, is_saved = saved[last][last.cumsum(0) - last.long()], saved >= 0
            kicks = torch.zeros_like(upstream)
            kicks.index_add_(0, merged[is_saved], upstream[saved[is_saved]])
            rows, t, source, saved = rows[last], t[last], source[last], saved[last]
        count = torch.bincount(rows, minlength=len(run.t))
        return Route(count.cumsum(0) - count, count, t, source, saved, kicks)
