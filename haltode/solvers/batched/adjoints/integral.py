"""The parameter gradient ∫ aᵀ ∂f/∂θ dt, by quadrature over the dense output of a and y.

All the nodes of many panels go through one vector–Jacobian product, which sums over the rows and
so cannot say which panel is inaccurate. For that we watch the scalar s = aᵀ (∂f/∂θ) v, with a
fixed random v: a panel that integrates s badly is halved. Controlling the error of a is no
substitute, because a can be constant while the integrand oscillates.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from haltode._torch import Gradients, run_eagerly, vjp
from haltode.core import quadrature
from haltode.core.solution import Status, raise_for_failures
from haltode.core.system import Rows, Times
from haltode.sensitivity.parameters import add_gradients
from haltode.solvers.batched.adjoints.adjoint_solve import INSIDE, AdjointSteps
from haltode.solvers.batched.adjoints.integrand import Integrand, IntegrandValues
from haltode.solvers.batched.adjoints.switches import allowed_error, explained_noise
from haltode.solvers.batched.dense import find_steps
from haltode.solvers.batched.integrate import SegmentResult
from haltode.solvers.batched.stepper import shortest_step

# State entries in one product: enough to hide the cost of a call, few enough to stay in cache.
_ENTRIES_AT_ONCE = 2**19
_MOST_NODES_AT_ONCE = 2**12
_DEPTH_TO_SUSPECT_ROUNDING = 3
# What the Gauss rule's check gives for a random walk, as a fraction of the norm of its null rules.
_MISS_FOR_NOISE = 0.02

# (segment, leaves, backward steps, constant adjoints) → the gradient in each leaf
Integrator = Callable[
    [SegmentResult, Sequence[Tensor], Iterator[AdjointSteps], Tensor | None], Gradients
]


def integrate_each_step(
    result: SegmentResult,
    leaves: Sequence[Tensor],
    path: Iterator[AdjointSteps],
    constants: Tensor | None,
) -> Gradients:
    """The Gauss adjoint of SciMLSensitivity.jl: each backward step is a panel, and is not kept."""
    # With a fixed step the user has chosen the accuracy, and the rule has the method's order.
    settings = result.segment.settings
    rule = quadrature.gauss(settings.order, checked=settings.adaptive)
    integral = ParameterIntegral(result, leaves, rule, constants)
    waiting: list[AdjointSteps] = []

    def add_waiting() -> None:
        steps = AdjointSteps.join(waiting)
        waiting.clear()
        each = torch.arange(len(steps.rows), device=steps.rows.device)
        integral.add(steps, each, each)

    count = 0
    for part in path:
        if waiting and count + len(part.rows) > integral.panels_at_once:
            add_waiting()
            count = 0
        waiting.append(part)
        count += len(part.rows)
    if waiting:
        add_waiting()
    return integral.gradients


def integrate_afterwards(
    result: SegmentResult,
    leaves: Sequence[Tensor],
    path: Iterator[AdjointSteps],
    constants: Tensor | None,
) -> Gradients:
    """The quadrature adjoint of SciMLSensitivity.jl: Gauss–Kronrod, once the adjoint is solved."""
    integral = ParameterIntegral(result, leaves, quadrature.gauss_kronrod(), constants)
    if parts := list(path):
        steps = AdjointSteps.join(parts)
        parts.clear()
        steps = steps.take(steps.rows.argsort(stable=True))
        # No panel spans a jump in a, or a stiff adjoint's steps, whose lengths differ by decades.
        index = torch.arange(len(steps.rows), device=steps.rows.device)
        begins_panel = (steps.rows != steps.rows.roll(1)) | result.segment.settings.implicit
        if steps.jumps_at_end is not None:
            begins_panel |= steps.jumps_at_end.roll(1)
        since = index - (index * begins_panel).cummax(0).values
        first = index[since % quadrature.STEPS_IN_A_KRONROD_PANEL == 0]
        integral.add(steps, first, torch.cat([first[1:] - 1, index[-1:]]))
    return integral.gradients


class Panels(NamedTuple):
    """Intervals of time, each within one row's backward steps `first` to `last`."""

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


def _distinct_points(path: AdjointSteps, panels: Panels, nodes: int) -> tuple[Rows, Rows]:
    """Which nodes to evaluate, and every node's place among those. Neighbours share an end."""
    rows, count = path.rows[panels.first], len(panels.first)
    order = rows.argsort(stable=True)
    following = torch.empty_like(order).index_copy_(0, order, order.roll(-1))
    shared = (rows[following] == rows) & (panels.start[following] == panels.end)
    if path.jumps_at_end is not None:
        shared &= ~path.jumps_at_end[panels.last]
    others = torch.arange((nodes - 1) * count, device=rows.device)
    ends = torch.where(shared, following, len(others) + (~shared).cumsum(0) - 1)
    return torch.cat([others, len(others) + (~shared).nonzero()[:, 0]]), torch.cat([others, ends])


class ParameterIntegral:
    """Accumulates the integral in `gradients`, one entry for each of the `leaves`."""

    def __init__(
        self,
        result: SegmentResult,
        leaves: Sequence[Tensor],
        rule: quadrature.QuadratureRule,
        constants: Tensor | None,
    ) -> None:
        """`constants` are the adjoints that the backward steps leave out, if they do."""
        self.system, self.tape, self.leaves = result.segment.system, result.tape, leaves
        self.gradients: Gradients = [None] * len(leaves)
        self._constants, self._integrand = constants, Integrand(leaves)
        like, settings = result.y, result.segment.settings
        # Without a tape, the steps that wait here are most of the memory in use, so take fewer.
        entries = _ENTRIES_AT_ONCE if result.tape else _ENTRIES_AT_ONCE // 4
        nodes = min(entries // like.shape[1], _MOST_NODES_AT_ONCE)
        self.panels_at_once = max(1, max(nodes, len(like)) // len(rule.nodes))

        self._nodes = result.t.new_tensor(rule.nodes)[:, None]
        self._weights = like.new_tensor(rule.weights)
        self._checks = None if rule.checks is None else like.new_tensor(rule.checks)
        self._roughness = None if rule.checks is None else like.new_tensor(rule.roughness)
        self._rule = rule
        self._tolerance = settings.integral_tolerance(torch.finfo(like.dtype).eps)
        self._max_steps = settings.max_steps
        self._sums = like.new_zeros(len(like), 3)  # the integrals of s, |s| and its usual size
        self._splits = torch.zeros_like(result.status)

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

    def resolves(self, path: AdjointSteps) -> Tensor:
        """Whether each step, as one panel, passes the rule's checks. No gradient is added."""
        passed = []
        each = torch.arange(len(path.rows), device=path.rows.device)
        for some in each.split(self.panels_at_once):
            rows = path.rows[some]
            panels = Panels(some, some, path.steps.start[some], path.steps.end[some])
            t = torch.lerp(panels.start, panels.end, self._nodes)
            y, a = self._states(path, panels, t, rows)
            outputs = self._field_values(rows, t, y)
            values = self._integrand.evaluate(outputs, a, y.new_zeros(t.shape))
            s = values.s.view_as(t)
            fine = s.isfinite().all(0)
            # The integral of a panel that fails is no measure for the others, so judge them again.
            for _ in range(2):
                values = values._replace(s=s.where(fine, 0).flatten())
                coarse, sums = self._judge(path, panels, values, None)
                fine &= ~coarse
            self._sums.index_add_(0, rows, sums.masked_fill(~fine[:, None], 0))
            passed.append(fine)
        return torch.cat(passed)

    def _add_panels(self, path: AdjointSteps, panels: Panels, depth: int) -> Panels | None:
        """Add the panels that are accurate enough, and return the halves of the others."""
        rows = path.rows[panels.first]
        t = torch.lerp(panels.start, panels.end, self._nodes)  # (nodes, panels)
        # Backward steps run against the direction of the integral.
        width = (panels.start - panels.end).to(self._weights.dtype)
        weights = self._weights[:, None] * width
        y, a = self._states(path, panels, t, rows)
        if self._checks is None:
            outputs = self._field_values(rows, t, y)
            weighted = [part * weights.view(-1, 1) for part in a]
            self.gradients = add_gradients(self.gradients, vjp(outputs, self.leaves, weighted))
            return None

        points, places = _distinct_points(path, panels, len(t))
        outputs = self._field_values(rows, t, y, points)
        values = self._integrand.evaluate(outputs, [x.index_select(0, points) for x in a], weights)
        values = values.at(places)
        if not (finite := values.s.view_as(t).isfinite()).all():
            # The ends of a panel only serve the error estimate, so a singular one can be moved.
            t = t.where(
                finite, panels.start.lerp(panels.end, self._nodes.clamp(INSIDE, 1 - INSIDE))
            )
            y, a = self._states(path, panels, t, rows)
            values = self._integrand.evaluate(self._field_values(rows, t, y), a, weights)
        s = values.s.view_as(t)
        rounding = self._rounding(rows, t, y, a, s) if depth >= _DEPTH_TO_SUSPECT_ROUNDING else None
        coarse, sums = self._judge(path, panels, values, rounding)
        # The clock can place a jump no better than its shortest step.
        coarse &= width.abs() > shortest_step(panels.start, width.dtype)
        self._sums.index_add_(0, rows, sums.masked_fill(coarse[:, None], 0))
        if not coarse.any():
            self.gradients = add_gradients(self.gradients, values.total(None))
            return None

        self.gradients = add_gradients(self.gradients, values.total(weights.masked_fill(coarse, 0)))
        self._splits.index_add_(0, rows, coarse.long())
        status = (self._splits > self._max_steps) * Status.MAX_STEPS
        raise_for_failures(status, None, self._max_steps, self.system.rows)
        return panels.halves(coarse)

    def _judge(
        self, path: AdjointSteps, panels: Panels, values: IntegrandValues, rounding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Which panels are too coarse, and each one's part of `_sums`."""
        assert self._checks is not None
        assert self._roughness is not None
        s = values.s.view(len(self._nodes), -1)
        rows, width = path.rows[panels.first], (panels.start - panels.end).to(s.dtype)
        typical, miss = s.abs().mean(0), (self._checks @ s).abs().amax(0)
        roughness = self._roughness @ s  # Squared, it is negligible if s is smooth.
        miss = miss.fmax(0.1 * roughness * (roughness / typical))
        if rounding is not None:
            miss = miss.masked_fill(miss <= rounding, 0)
        # The estimate presumes a smooth integrand. Where it is large, as at a jump, trust it less.
        miss *= (100 * miss / typical).clamp_(1, 10)
        counted = self.tape is not None and self.tape.switches is not None
        usual = typical
        if counted:
            usual = values.usual_size().view_as(s).mean(0).nan_to_num_(0, 0).maximum(typical)
        sums = torch.stack(
            [width * (self._weights @ s), width.abs() * typical, width.abs() * usual], 1
        )
        total, size, usual_total = self._sums.index_add(0, rows, sums)[rows].unbind(1)
        # The tolerance is relative to the row's result, but at least to a tenth of ∫ |s| dt.
        coarse = width.abs() * miss > self._tolerance * torch.maximum(total.abs(), size / 10)
        if counted:
            coarse &= ~self._is_noise(path.source[panels.first], width.abs(), s, usual, usual_total)
        return coarse, sums

    def _is_noise(
        self, source: Rows, width: Tensor, s: Tensor, usual: Tensor, usual_total: Tensor
    ) -> Tensor:
        """Whether switches explain each panel's roughness, and are allowed the error of that.

        `usual` is the usual size of s in the panel, and `usual_total` its integral in the row.
        """
        assert self.tape is not None
        noise = torch.linalg.vector_norm(s.new_tensor(self._rule.null_rules) @ s, dim=0)
        explained = noise <= usual * explained_noise(self.tape, source, width)
        allowed = usual_total * allowed_error(self.tape, source, width, self._tolerance)
        return explained & (width * _MISS_FOR_NOISE * noise <= allowed)

    def _states(
        self, path: AdjointSteps, panels: Panels, t: Tensor, rows: Rows
    ) -> tuple[Tensor, list[Tensor]]:
        """y and the parts of a, each with a row for every node of every panel."""
        step = find_steps(path.steps.start, path.steps.end, panels.first, panels.last, t)
        a = path.steps.take(step).at(t).flatten(0, 1)
        if self.tape is None:
            y, a = a.chunk(2, -1)
            return y.contiguous(), [a]
        y = self.tape.steps.take(path.source[step]).first_entries(a.shape[1]).at(t).flatten(0, 1)
        if self._constants is None:
            return y, [a]
        return y, [a, self._constants.index_select(0, rows.repeat(len(t)))]

    def _field_values(
        self, rows: Rows, t: Tensor, y: Tensor, points: Rows | None = None
    ) -> list[Tensor]:
        """f at every node or at some `points`, in two parts if there are quadrature variables."""
        system, rows, t = self.system, rows.repeat(len(t)), t.flatten().to(y.dtype)
        if points is not None:
            rows, t, y = (x.index_select(0, points) for x in (rows, t, y))
        with torch.enable_grad(), run_eagerly():
            if self._constants is not None:
                return [system.dx_dt(t, y), system.dq_dt(t, y)]
            return [system.take(rows)(t, y)]

    def _rounding(self, rows: Rows, t: Tensor, y: Tensor, a: list[Tensor], s: Tensor) -> Tensor:
        """How much s changes with the last bits of t and y. No halving gets below that.

        It matters where the integrand is a small difference of large terms.
        """
        bits = 8 * torch.finfo(y.dtype).eps
        earliest, latest = t.aminmax(dim=0)
        perturbed = t + bits * t.abs() * ((earliest + latest) / 2 - t).sign()
        signs = y.new_tensor(quadrature.random_direction((len(t), 1, y.shape[1]), 0))
        y = (y.unflatten(0, t.shape) * (1 + bits * signs)).flatten(0, 1)
        outputs = self._field_values(rows, perturbed.clamp(earliest, latest), y)
        moved = self._integrand.evaluate(outputs, a, torch.zeros_like(s)).s.view_as(s)
        return (moved - s).abs().sort(0).values[len(s) // 2]
