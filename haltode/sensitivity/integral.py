"""The parameter gradient ∫ aᵀ ∂F/∂θ dt, by quadrature over the dense output of a and z.

All the nodes of many panels go through one vector–Jacobian product, which sums over the rows and
so cannot say which panel is inaccurate. For that we watch the scalar s = aᵀ (∂F/∂θ) v, with a
fixed random v: a panel that integrates s badly is halved. Controlling the error of a is no
substitute, because a can be constant while the integrand oscillates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from haltode.sensitivity.probe import Probe
from haltode.sensitivity.steps import AdjointSteps
from haltode.sensitivity.vjp import Gradients, add, joint_vjp
from haltode.solvers.dense import find_steps
from haltode.solvers.eager import run_eagerly
from haltode.solvers.legs import Run
from haltode.solvers.results import Status, raise_for_failures
from haltode.solvers.rules import Rule, random_direction
from haltode.solvers.stepper import shortest_step
from haltode.solvers.system import Rows, Times

# State entries in one product: enough to hide the cost of a call, few enough to stay in cache.
_ENTRIES_AT_ONCE = 2**19
_MOST_NODES_AT_ONCE = 2**12
_DEPTH_TO_SUSPECT_ROUNDING = 3


class Panels(NamedTuple):
    """Stretches of time, each within one row's backward steps `first` to `last`."""

    first: Rows
    last: Rows
    start: Times
    end: Times

    def halves(self, which: Tensor) -> "Panels":
        first, last, start, end = (part[which] for part in self)
        middle = (start + end) / 2
        return Panels(
            first.repeat(2), last.repeat(2), torch.cat([start, middle]), torch.cat([middle, end])
        )


class ParameterIntegral:
    """Accumulates the integral in `gradients`, one entry for each of the `leaves`."""

    def __init__(
        self, run: Run, leaves: Sequence[Tensor], rule: Rule, constants: Tensor | None
    ) -> None:
        """`constants` are the adjoints that the backward steps leave out, if they do."""
        self.system, self.tape, self.leaves = run.leg.system, run.tape, leaves
        self.gradients: Gradients = [None] * len(leaves)
        self._constants, self._probe = constants, Probe(leaves)
        like, settings = run.y, run.leg.settings
        # Without a tape the steps wait here for their turn, and they are all the memory there is.
        entries = _ENTRIES_AT_ONCE if run.tape else _ENTRIES_AT_ONCE // 4
        nodes = min(entries // like.shape[1], _MOST_NODES_AT_ONCE)
        self.panels_at_once = max(1, max(nodes, len(like)) // len(rule.nodes))

        self._nodes = run.t.new_tensor(rule.nodes)[:, None]
        self._weights = like.new_tensor(rule.weights)
        self._checks = None if rule.checks is None else like.new_tensor(rule.checks)
        self._tolerance = settings.integral_tolerance(torch.finfo(like.dtype).eps)
        self._max_steps = settings.max_steps
        self._sums = like.new_zeros(len(like), 2)  # ∫ s dt and ∫ |s| dt so far
        self._splits = torch.zeros_like(run.status)

    def add(self, path: AdjointSteps, first: Rows, last: Rows) -> None:
        """Integrate over panels, each made of a row's consecutive steps `first` to `last`."""
        pending = [Panels(first, last, path.steps.start[first], path.steps.end[last])]
        depth = 0
        while pending:
            panels = Panels(*map(torch.cat, zip(*pending, strict=True)))
            pending = []
            for chunk in zip(*(part.split(self.panels_at_once) for part in panels), strict=True):
                if len(chunk[0]) and (halves := self._add_panels(path, Panels(*chunk), depth)):
                    pending.append(halves)
            depth += 1

    def _add_panels(self, path: AdjointSteps, panels: Panels, depth: int) -> Panels | None:
        """Add the panels that are accurate enough, and return the halves of the others."""
        rows = path.rows[panels.first]
        t = torch.lerp(panels.start, panels.end, self._nodes)  # (nodes, panels)
        step = find_steps(path.steps.start, path.steps.end, panels.first, panels.last, t)
        z, a = self._states(path, step, t, rows)
        # Backward steps run against the direction of the integral.
        width = (panels.start - panels.end).to(z.dtype)
        weights = self._weights[:, None] * width

        outputs = self._slopes(rows, t, z)
        if self._checks is None:
            weighted = [part * weights.view(-1, 1) for part in a]
            self.gradients = add(self.gradients, joint_vjp(outputs, self.leaves, weighted))
            return None

        reading = self._probe.read(outputs, a, weights)
        s = reading.s.view_as(t)
        typical, miss = s.abs().mean(0), (self._checks @ s).abs().amax(0)
        if depth >= _DEPTH_TO_SUSPECT_ROUNDING:
            miss = miss.masked_fill(miss <= self._rounding(rows, t, z, a, s), 0)
        # The estimate presumes a smooth integrand. Where it is large, as at a jump, trust it less.
        miss *= (100 * miss / typical).clamp_(1, 10)
        sums = torch.stack([width * (self._weights @ s), width.abs() * typical], 1)
        total, size = self._sums.index_add(0, rows, sums)[rows].unbind(1)
        # Relative to the row's result, which cancellation may shrink by up to ten times.
        coarse = width.abs() * miss > self._tolerance * torch.maximum(total.abs(), size / 10)
        coarse &= width.abs() > shortest_step(panels.start)  # The clock can place a jump no better.
        self._sums.index_add_(0, rows, sums.masked_fill(coarse[:, None], 0))
        if not coarse.any():
            self.gradients = add(self.gradients, reading.total(None))
            return None

        self.gradients = add(self.gradients, reading.total(weights.masked_fill(coarse, 0)))
        self._splits.index_add_(0, rows, coarse.long())
        status = (self._splits > self._max_steps) * Status.MAX_STEPS
        raise_for_failures(status, None, self._max_steps, self.system.rows)
        return panels.halves(coarse)

    def _states(
        self, path: AdjointSteps, step: Rows, t: Tensor, rows: Rows
    ) -> tuple[Tensor, list[Tensor]]:
        """z and the parts of a, each with a row for every node of every panel."""
        a = path.steps.take(step).at(t).flatten(0, 1)
        if self.tape is None:
            z, a = a.chunk(2, -1)
            return z.contiguous(), [a]
        z = self.tape.steps.take(path.source[step]).first_entries(a.shape[1]).at(t).flatten(0, 1)
        if self._constants is None:
            return z, [a]
        return z, [a, self._constants.index_select(0, rows.repeat(len(t)))]

    def _slopes(self, rows: Rows, t: Tensor, z: Tensor) -> list[Tensor]:
        """The parts of F."""
        system, t = self.system, t.flatten().to(z.dtype)
        with torch.enable_grad(), run_eagerly():
            if self._constants is not None:
                return [system.velocity(t, z), system.integrand(t, z)]
            return [system.take(rows.repeat(len(self._nodes)))(t, z)]

    def _rounding(self, rows: Rows, t: Tensor, z: Tensor, a: list[Tensor], s: Tensor) -> Tensor:
        """How much s changes with the last bits of t and z. No halving gets below that.

        It matters where the integrand is a small difference of large terms.
        """
        bits = 8 * torch.finfo(z.dtype).eps
        earliest, latest = t.aminmax(dim=0)
        nudged = t + bits * t.abs() * ((earliest + latest) / 2 - t).sign()
        signs = z.new_tensor(random_direction((len(t), 1, z.shape[1]), 0))
        z = (z.unflatten(0, t.shape) * (1 + bits * signs)).flatten(0, 1)
        outputs = self._slopes(rows, nudged.clamp(earliest, latest), z)
        moved = self._probe.read(outputs, a, torch.zeros_like(s)).s.view_as(s)
        return (moved - s).abs().sort(0).values[len(s) // 2]
