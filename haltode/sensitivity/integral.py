"""The parameter gradient ∫ aᵀ ∂F/∂θ dt, by quadrature over the dense output of a and z.

All the nodes of many panels go through one vector–Jacobian product, which sums over the rows and
so cannot say which panel is inaccurate. For that we watch the scalar s = aᵀ (∂F/∂θ) v, with a
fixed random v: a panel that integrates s badly is halved. Controlling the error of a is no
substitute, because a can be constant while the integrand oscillates.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from haltode.sensitivity.sweep import AdjointSteps
from haltode.sensitivity.vjp import Gradients, add, dot, vjp
from haltode.solvers.dense import find_steps
from haltode.solvers.eager import run_eagerly
from haltode.solvers.legs import Run
from haltode.solvers.results import Status, raise_for_failures
from haltode.solvers.rules import Rule
from haltode.solvers.stepper import shortest_step
from haltode.solvers.system import Rows, Times

# State entries in one product: enough to hide the cost of a call, few enough to stay in cache.
_ENTRIES_AT_ONCE = 2**19
_MOST_NODES_AT_ONCE = 2**13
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

    def __init__(self, run: Run, leaves: Sequence[Tensor], rule: Rule) -> None:
        self.system, self.tape, self.leaves = run.leg.system, run.tape, leaves
        self.gradients: Gradients = [None] * len(leaves)
        like, settings = run.y, run.leg.settings
        # Without a tape the steps wait here for their turn, and they are all the memory there is.
        entries = _ENTRIES_AT_ONCE if run.tape else _ENTRIES_AT_ONCE // 4
        nodes = min(entries // like.shape[1], _MOST_NODES_AT_ONCE)
        self.panels_at_once = max(1, max(nodes, len(like)) // len(rule.nodes))

        self._nodes = run.t.new_tensor(rule.nodes)
        self._weights = like.new_tensor(rule.weights)
        self._checks = None if rule.checks is None else like.new_tensor(rule.checks.T.copy())
        self._tolerance = settings.integral_tolerance(torch.finfo(like.dtype).eps)
        self._max_steps = settings.max_steps
        self._sums = like.new_zeros(len(like), 2)  # ∫ s dt and ∫ |s| dt so far
        self._splits = torch.zeros_like(run.status)
        self._direction = None if rule.checks is None else _random_direction(leaves)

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
        t = torch.lerp(panels.start[:, None], panels.end[:, None], self._nodes)
        ranges = panels.first[:, None], panels.last[:, None]
        step = find_steps(path.steps.start, path.steps.end, *ranges, t)
        a = path.steps.take(step).at(t)
        if self.tape is None:
            z, a = a.chunk(2, -1)
        else:
            z = self.tape.steps.take(path.source[step]).at(t)
        # Backward steps run against the direction of the integral.
        width = (panels.start - panels.end).to(a.dtype)
        weighted = a * (width[:, None] * self._weights)[..., None]

        velocity = self._velocity(rows, t, z)
        if self._checks is None:
            self.gradients = add(self.gradients, vjp(velocity, self.leaves, weighted))
            return None

        terms, change = self._product_and_change(velocity, weighted)
        s = dot(a, change)
        typical, miss = s.abs().mean(1), (s @ self._checks).abs().amax(1)
        if depth >= _DEPTH_TO_SUSPECT_ROUNDING:
            miss = miss.masked_fill(miss <= self._rounding(rows, t, z, a, s), 0)
        # The estimate presumes a smooth integrand. Where it is large, as at a jump, trust it less.
        miss *= (100 * miss / typical).clamp_(1, 10)
        sums = torch.stack([width * (s @ self._weights), width.abs() * typical], 1)
        total, size = self._sums.index_add(0, rows, sums)[rows].unbind(1)
        # Relative to the row's result, which cancellation may shrink by up to ten times.
        coarse = width.abs() * miss > self._tolerance * torch.maximum(total.abs(), size / 10)
        coarse &= width.abs() > shortest_step(panels.start)  # The clock can place a jump no better.
        self._sums.index_add_(0, rows, sums.masked_fill(coarse[:, None], 0))
        if not coarse.any():
            self.gradients = add(self.gradients, terms)
            return None

        fine = weighted.detach().masked_fill(coarse[:, None, None], 0)
        self.gradients = add(self.gradients, vjp(velocity, self.leaves, fine))
        self._splits.index_add_(0, rows, coarse.long())
        status = (self._splits > self._max_steps) * Status.MAX_STEPS
        raise_for_failures(status, None, self._max_steps, self.system.rows)
        return panels.halves(coarse)

    def _velocity(self, rows: Rows, t: Tensor, z: Tensor) -> Tensor:
        with torch.enable_grad(), run_eagerly():
            system = self.system.take(rows.repeat_interleave(len(self._nodes)))
            return system(t.flatten(), z.flatten(0, 1)).reshape(z.shape)

    def _rounding(self, rows: Rows, t: Tensor, z: Tensor, a: Tensor, s: Tensor) -> Tensor:
        """How much s changes with the last bits of t and z. No halving gets below that.

        It matters where the integrand is a small difference of large terms.
        """
        bits = 8 * torch.finfo(z.dtype).eps
        earliest, latest = t.aminmax(dim=1, keepdim=True)
        nudged = t + bits * t.abs() * ((earliest + latest) / 2 - t).sign()
        z = z * (1 + bits * _random_direction([z[0]])[0])
        velocity = self._velocity(rows, nudged.clamp(earliest, latest), z)
        change = self._product_and_change(velocity, torch.ones_like(a))[1]
        return (dot(a, change) - s).abs().sort(1).values[:, s.shape[1] // 2]

    def _product_and_change(self, velocity: Tensor, weighted: Tensor) -> tuple[Gradients, Tensor]:
        """uᵀ ∂F/∂θ for u = `weighted`, and (∂F/∂θ) v at every node.

        The first is linear in u, so differentiating its product with v in u gives the second.
        Unlike forward mode, this works for tensors that the field merely closes over.
        """
        if self._direction is not None:
            try:
                with torch.enable_grad():
                    terms = vjp(velocity, self.leaves, weighted.requires_grad_(), create_graph=True)
                    pairs = zip(terms, self._direction, strict=True)
                    along = [(term * v).sum() for term, v in pairs if term is not None]
                    if not along:
                        return terms, torch.zeros_like(velocity)
                    return terms, torch.autograd.grad(along, weighted, retain_graph=True)[0]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._direction = None
                warnings.warn(
                    f"The field cannot be differentiated twice ({error}), so the error of its "
                    "parameter gradient is judged from the field's values. If the gradient varies "
                    "faster than they do, set `dt_max`.",
                    stacklevel=2,
                )
        return vjp(velocity, self.leaves, weighted.detach()), velocity.detach()


def _random_direction(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Entries of random sign and of size 0.5 to 1.5: none vanishes, and no two cancel."""
    generator = torch.Generator().manual_seed(0)
    draws = [torch.rand(leaf.shape, generator=generator, device="cpu") * 2 - 1 for leaf in leaves]
    return [(v + v.sign() / 2).to(leaf) for v, leaf in zip(draws, leaves, strict=True)]
