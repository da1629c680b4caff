"""The `batched` engine's explicit Runge–Kutta steps.

With small tensors the time goes on the number of operations, not on their size. So whatever need
not be done stage by stage is done for a whole step at once, or for a stride of several fixed steps.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from haltode.solvers.batched import BatchedStepper, Trial
from haltode.solvers.settings import Settings
from haltode.solvers.stepper import Attempt, nan_unless_finite, rms, weigh
from haltode.solvers.system import Driving, Field, Rows, Stage, States, Times
from haltode.solvers.tableaus import Line

T = TypeVar("T")

# Reading a result makes the host wait for an accelerator, so there it does so only once in so many
# steps. A row that needs its attention in between is held, and repeats its attempt until then.
STEPS_BETWEEN_LOOKS = {"cpu": 1, "other": 4}
_ENTRIES_WORTH_A_WAIT = 2**22  # Above this, a repeated attempt costs more than a wait.
_LONGEST_STRIDE, _ENTRIES_IN_A_STRIDE = 32, 2**16


class Stride(NamedTuple):
    """Several attempts of each row, as one of (steps × rows) rows, and where each of them led."""

    attempt: Attempt  # Its slopes leave out those of any integrals,
    integrands: Tensor | None  # which are here.
    y: States


class ExplicitStepper(BatchedStepper):
    """With `reads`, as in `System`, the stages leave the integrals out, and one call has them."""

    def __init__(
        self, settings: Settings, t: Times, y: States, f: States, reads: int | None = None
    ) -> None:
        tableau = settings.tableau
        super().__init__(settings, t, y, f, tableau.dense)
        if y.numel() <= _ENTRIES_WORTH_A_WAIT:
            self.look_every = STEPS_BETWEEN_LOOKS["cpu" if y.is_cpu else "other"]
        self._reads, self._lines = reads, tableau.lines
        nodes, self._time_of_stage = tableau.distinct_nodes
        if reads is not None:
            nodes, self._time_of_stage = tableau.nodes[1:].tolist(), list(range(len(self._lines)))
        self._c = t.new_tensor(nodes)[:, None]
        sums = [tableau.matrix[-1].tolist()] if reads else []
        self._sums = y.new_tensor([*sums, tableau.error] if tableau.error else sums)

    def _run(self, function: Callable[..., T], field: Any, *inputs: Any) -> T:
        """Call a method that a subclass may compile."""
        return function(self, field, *inputs)

    def step(self, rhs: Field, limit: Times, atol: float | Tensor) -> Attempt:
        self.calls += len(self._lines)
        return self._run(BatchedStepper.step, rhs, limit, atol)

    def _stages(
        self, field: Field | Driving, times: Tensor, h: Tensor, y: States, f: States
    ) -> tuple[list[States], list[States]]:
        fields = field.at(times)
        return runge_kutta([fields[i] for i in self._time_of_stage], self._lines, h, y, f)

    def _try(self, rhs: Any, end: Times, h: Tensor, atol: float | Tensor) -> Trial:
        times, y, f, size = torch.lerp(self.t, end, self._c), self.y, self.f, self._reads
        if size is None:
            states, each = self._stages(rhs, times, h, y, f)
            y1, slopes, read = states[-1], torch.stack(each), None
            if not self.adaptive:
                return Trial(y1, slopes, nan_unless_finite(y1 + each[-1]))
            estimate = weigh(self._sums[0], slopes).mul_(h)
        else:
            times = times.to(y.dtype)
            states, each = self._stages(Driving(rhs), times, h, y[:, :size], f[:, :size])
            rest = rhs.integrand(times.flatten(), torch.cat(states)).unflatten(0, times.shape)
            read = torch.stack(each)
            slopes = torch.cat([read, torch.cat([f[None, :, size:], rest])], 2)
            *sums, estimate = weigh(self._sums, slopes).mul_(h).unbind()
            y1 = y + (sums[0] if sums else estimate)
            if not self.adaptive:
                return Trial(y1, slopes, nan_unless_finite(y1 + slopes[-1]), read)
        error = rms(estimate / self._tolerance(y1, atol), self.settings.weights)
        return Trial(y1, slopes, error + nan_unless_finite(y1), read)

    def stride_length(self, wanted: int) -> int:
        """As near to `wanted` as keeps a stride's slopes small."""
        most = min(_LONGEST_STRIDE, _ENTRIES_IN_A_STRIDE // self.y.numel())
        return max(min(wanted, most), self.look_every)

    def fixed_ends(self, limit: Times, count: int) -> Float[Tensor, "steps rows"]:
        """Where the next fixed steps end. Those after the limit has been reached have no length."""
        h = self.h.copysign(limit - self.t)
        clock = torch.cat([self.t[None], h.expand(count, -1)]).cumsum(0)
        return torch.where(self._reaches((limit - clock[:-1]) * h.sign(), self.h), limit, clock[1:])

    def stride(self, rhs: Any, ends: Float[Tensor, "steps rows"]) -> Stride:
        """Take fixed steps to each of the `ends` in turn. No row moves until `stop_at`."""
        count, size = len(ends), self._reads
        self.calls += count * len(self._lines)
        starts = torch.cat([self.t[None], ends[:-1]])
        h = (ends - starts).to(self.y.dtype)[..., None]
        times = torch.lerp(starts[:, None], ends[:, None], self._c)
        times = times if size is None else times.to(h.dtype)
        fields = rhs.each(times) if size is None else [Driving(rhs)] * count
        x, f = self.y[:, :size].contiguous(), self.f[:, :size].contiguous()
        states, slopes = [], []
        for step in zip(fields, times.unbind(), h.unbind(), strict=True):
            later, each = self._run(ExplicitStepper._stages, *step, x, f)
            x, f = later[-1], each[-1]
            states.append(later)
            slopes.append(each)

        def by_stage(steps: list[list[States]]) -> Tensor:
            joined = torch.cat([x for stage in zip(*steps, strict=True) for x in stage])
            return joined.view(-1, ends.numel(), joined.shape[1])

        rows, k, rest, h = len(self.y), by_stage(slopes), None, h.view(-1, 1)
        if size is None:
            y1 = torch.cat([later[-1] for later in states])
            error = nan_unless_finite(y1 + k[-1])
        else:
            points = by_stage(states)
            rest = rhs.integrand(times.transpose(0, 1).flatten(), points.flatten(0, 1))
            first = [self.f[:, size:], rest[-ends.numel() : -rows]]
            rest = torch.cat([*first, rest]).view(len(k), ends.numel(), -1)
            gains = weigh(self._sums[0], rest).mul_(h).view(count, rows, -1)
            totals = torch.cat([*accumulate(gains.unbind(), initial=self.y[:, size:])][1:])
            y1 = torch.cat([points[-1], totals], 1)
            error = nan_unless_finite(points[-1] + k[-1]) + nan_unless_finite(totals + rest[-1])
        accepted = error <= 1
        y = torch.cat([self.y, y1[:-rows]])
        flags = accepted, torch.zeros_like(accepted), ~accepted
        return Stride(Attempt(starts.view(-1), ends.view(-1), y, k, h, *flags, error, k), rest, y1)

    def stop_at(self, stride: Stride, last: Rows) -> Attempt:
        """Move each row as its attempts up to its `last` do, and return that one."""
        index = last * len(last) + torch.arange(len(last), device=last.device)
        attempt = stride.attempt.take(index)
        if stride.integrands is not None:
            parts = attempt.slopes, stride.integrands.index_select(1, index)
            attempt = attempt._replace(slopes=torch.cat(parts, 2))
        self.t, self.y, self.f = attempt.start, attempt.y, attempt.slopes[0]
        self._move(
            attempt.accepted, attempt.end, stride.y.index_select(0, index), attempt.slopes[-1]
        )
        self.spent = self.spent + last + 1
        return attempt


def runge_kutta(
    stages: Sequence[Stage], lines: Sequence[Line], h: Tensor, y: States, f: States
) -> tuple[list[States], list[States]]:
    """The state at each stage after the first, of which the last ends the step; and every slope."""
    states, slopes = [], [f]
    for stage, (scale, first, others) in zip(stages, lines, strict=True):
        total = slopes[first]
        for i, (j, ratio) in enumerate(others):
            total = total.add_(slopes[j], alpha=ratio) if i else total.add(slopes[j], alpha=ratio)
        state = torch.addcmul(y, h, total, value=scale)
        states.append(state)
        slopes.append(stage(state))
    return states, slopes
