"""Explicit Runge–Kutta steps, from a tableau.

No stage reads the quadrature variables q. So the stages solve x alone, and one call of the
integrand then serves all of them.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haltode.core.system import Stage, States, System, Times
from haltode.options import Settings
from haltode.solvers.batched.stepper import (
    Attempt,
    Method,
    StepBlock,
    StepResult,
    nan_unless_finite,
    step_error,
    weighted_sum,
)


class FieldOfX(NamedTuple):
    """A system's field, without the integrand of its quadrature variables."""

    system: System

    def at(self, times: Tensor) -> list[Stage]:
        return [partial(self.system.dx_dt, t) for t in times.unbind()]


class ExplicitRungeKutta(Method):
    def __init__(self, settings: Settings, t: Times, y: States, x_size: int | None = None) -> None:
        """`t` and `y` give the types and the device, and `x_size` is as in `System`."""
        tableau = settings.tableau
        super().__init__(settings, y, tableau.dense)
        self.takes_blocks, self.closing_stage = not tableau.adaptive, tableau.stages - 1
        self._dense_factors = [y.new_tensor(factor) for factor in tableau.dense_factors]
        self._x_size, self._rows_of_a = x_size, tableau.sparse_rows
        nodes, self._node_of_stage = tableau.distinct_nodes
        if x_size is not None:
            nodes = tableau.nodes[1:].tolist()
            self._node_of_stage = list(range(len(nodes)))
        self._nodes, self._c = nodes, t.new_tensor(nodes)[:, None]
        # The weights that are applied to all the stages at once: b for q, and those of the error.
        weights = [tableau.matrix[self.closing_stage].tolist()] if x_size else []
        weights += tableau.error_weights.tolist() if tableau.adaptive else []
        self._weights = y.new_tensor(weights)

    def step(
        self, field: Any, t: Times, end: Times, h: Tensor, y: States, f: States, atol: Any
    ) -> StepResult:
        times, size, evaluations = torch.lerp(t, end, self._c), self._x_size, len(self._rows_of_a)
        if size is None:
            states, stages = self._stages(field, times, h, y, f)
            y1, k, k_of_x = states[self.closing_stage - 1], torch.stack(stages), None
            if not self.controller.adaptive:
                return StepResult(y1, k, nan_unless_finite(y1 + stages[-1]), evaluations)
            estimates = weighted_sum(self._weights, k).mul_(h)
        else:
            times = times.to(y.dtype)
            states, stages = self._stages(FieldOfX(field), times, h, y[:, :size], f[:, :size])
            k_of_q = field.dq_dt(times.flatten(), torch.cat(states)).unflatten(0, times.shape)
            k_of_x = torch.stack(stages)
            k = torch.cat([k_of_x, torch.cat([f[None, :, size:], k_of_q])], 2)
            sums = weighted_sum(self._weights, k).mul_(h)
            y1, estimates = y + sums[0], sums[1:]
            if not self.controller.adaptive:
                return StepResult(y1, k, nan_unless_finite(y1 + k[-1]), evaluations, k_of_x)
        tolerance = self.controller.tolerance(y, y1, atol)
        error = step_error(self.settings.tableau, estimates / tolerance, self.settings.norm_weights)
        return StepResult(y1, k, error + nan_unless_finite(y1), evaluations, k_of_x)

    def powers(self, k: Tensor) -> Tensor:
        for factor in reversed(self._dense_factors):
            k = weighted_sum(factor, k)
        return k

    def block(self, field: Any, t: Times, ends: Tensor, y: States, f: States) -> StepBlock:
        count, rows, size = len(ends), len(y), self._x_size
        starts = torch.cat([t[None], ends[:-1]])
        h = (ends - starts).to(y.dtype)[..., None]
        times = torch.lerp(starts[:, None], ends[:, None], self._c)
        times = times if size is None else times.to(h.dtype)
        fields = field.each_step(times) if size is None else [FieldOfX(field)] * count
        x, dx_dt = y[:, :size].contiguous(), f[:, :size].contiguous()
        all_states, all_stages = [], []
        for step in zip(fields, times.unbind(), h.unbind(), strict=True):
            states, stages = self._stages(*step, x, dx_dt)
            x, dx_dt = states[-1], stages[-1]
            all_states.append(states)
            all_stages.append(stages)

        def by_stage(steps: list[list[States]]) -> Tensor:
            joined = torch.cat([x for stage in zip(*steps, strict=True) for x in stage])
            return joined.view(-1, ends.numel(), joined.shape[1])

        k, k_of_q, h = by_stage(all_stages), None, h.view(-1, 1)
        if size is None:
            y1 = torch.cat([states[-1] for states in all_states])
            error = nan_unless_finite(y1 + k[-1])
        else:
            points = by_stage(all_states)
            later = field.dq_dt(times.transpose(0, 1).flatten(), points.flatten(0, 1))
            # A step's first stage is the last stage of the step before it.
            first = [f[:, size:], later[-ends.numel() : -rows]]
            k_of_q = torch.cat([*first, later]).view(len(k), ends.numel(), -1)
            gains = weighted_sum(self._weights[0], k_of_q).mul_(h).view(count, rows, -1)
            q1 = torch.cat([*accumulate(gains.unbind(), initial=y[:, size:])][1:])
            y1 = torch.cat([points[-1], q1], 1)
            error = nan_unless_finite(points[-1] + k[-1]) + nan_unless_finite(q1 + k_of_q[-1])
        accepted = error <= 1
        y0, landed = torch.cat([y, y1[:-rows]]), torch.zeros_like(accepted)
        attempt = Attempt(
            starts.view(-1), ends.view(-1), y0, k, h, accepted, landed, ~accepted, error, k
        )
        return StepBlock(attempt, k_of_q, y1)

    def differentiable_step(
        self, system: System, t: Times, end: Times, y: States, f: States
    ) -> tuple[States, list[States]]:
        nodes, h = self._nodes, (end - t).to(y.dtype)[:, None]
        times = torch.stack([end if c == 1 else torch.lerp(t, end, c) for c in nodes])
        states, stages = self._stages(system, times, h, y, f)
        return states[self.closing_stage - 1], stages

    def _stages(
        self, field: Any, times: Tensor, h: Tensor, y: States, f: States
    ) -> tuple[list[States], list[States]]:
        """The state at each stage after the first, and every k."""
        fields = field.at(times)
        states, k = [], [f]
        for node, (scale, first, others) in zip(self._node_of_stage, self._rows_of_a, strict=True):
            total = k[first]
            for i, (j, ratio) in enumerate(others):
                total = total.add_(k[j], alpha=ratio) if i else total.add(k[j], alpha=ratio)
            states.append(torch.addcmul(y, h, total, value=scale))
            k.append(fields[node](states[-1]))
        return states, k
