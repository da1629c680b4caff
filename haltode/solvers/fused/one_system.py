"""One system, as the stand-ins for torchdiffeq's functions have it, solved as its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import StateLayout, UserFunction
from haltode.core.problem import Problem, Span, changed
from haltode.errors import EngineError
from haltode.solvers.engine import EngineResult
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.tracing.rows import RowLayout
from haltode.solvers.fused.tracing.trace import Trace

_FEW_STEPS, _TOLERANCES_AT_REST = 3, 30


def as_rows(problem: Problem, trace: Trace) -> Problem:
    """With the traced model's rows. Its `system` and its saved times are still those of the one."""
    rows, settings, span = trace.rows, problem.settings, problem.span
    if (count := rows.count) == 1:
        return problem
    sizes = problem.system.field.layout.sizes
    if isinstance(settings.atol, Tensor):
        each = rows.split_state(settings.atol[None], sizes)
        if (each != each[0]).any():
            raise EngineError("its rows have an `atol` each")
        settings = replace(settings, atol=each[0])
    ends: Any = [x.repeat(count) if isinstance(x, Tensor) else x for x in span.ends]
    return changed(
        problem,
        y0=rows.split_state(problem.y0, sizes),
        span=Span(tuple(ends), span.shared, count, span.device),
        settings=settings,
        jump_t=None if problem.jump_t is None else problem.jump_t.expand(count, -1),
    )


def with_system_of_rows(problem: Problem, model: TracedModel) -> Problem:
    """What `as_rows` has left out, since only a solve in torch needs it."""
    system, count = problem.system, problem.span.batch
    if system.batch == count:
        return problem
    layout = StateLayout(tuple((size,) for size in model.state_sizes), system.field.layout.tree)
    field = UserFunction("field", system.field.function, layout, one_system=True)
    rows = torch.arange(count, device=problem.y0.device)
    return replace(problem, system=replace(system, field=field, rows=rows, batch=count))


def with_steps_for_rows_at_rest(rows: Problem, result: EngineResult) -> Problem | None:
    """The problem with a limit on its steps, if backprop needs one.

    A row at rest takes steps of any length, though its sensitivity moves. In one system it would
    have had to take those of the other rows.
    """
    settings = rows.settings
    if rows.span.batch == 1 or not (settings.adaptive and settings.adjoint.name == "backprop"):
        return None
    if not result.y.requires_grad or (most := max(result.stats.steps.tolist())) <= _FEW_STEPS:
        return None
    y0, y1 = rows.y0.detach(), result.y.detach()
    unseen = _TOLERANCES_AT_REST * (settings.atol + settings.rtol * y0.abs())
    if not ((y1 - y0).abs() <= unseen).all(1).any():
        return None
    length = abs((rows.span.t1[0] - rows.span.t0[0]).item())
    return replace(
        rows, settings=replace(settings, dt_max=min(length / most, settings.longest_step))
    )


def joined(states: Tensor, problem: Problem, rows: RowLayout) -> Tensor:
    """The system's states from its rows', which are (rows, times, state)."""
    if rows.count == 1:
        return states
    return rows.join_state(states, problem.system.field.layout.sizes)


def with_gradients_only_for(params: Sequence[Tensor], trace: Trace) -> Trace:
    """Its tensors pass their gradient on to these, and to nothing else."""
    listed, tensors = set(map(id, params)), [*trace.shared, *trace.row_data]
    others = [x for x in tensors if x.requires_grad and id(x) not in listed]
    if not others or not torch.is_grad_enabled():
        return trace
    cut = _OnlyThrough.apply(others, *(p for p in params if p.requires_grad))
    new = dict(zip(map(id, others), cut, strict=True))
    shared, row_data = ([new.get(id(x), x) for x in own] for own in (trace.shared, trace.row_data))
    return trace._replace(shared=shared, row_data=row_data)


class _OnlyThrough(torch.autograd.Function):
    """(a list of tensors, *params) → those tensors, as functions of the params alone."""

    @staticmethod
    def forward(ctx: Any, tensors: list[Tensor], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.tensors, ctx.params = tensors, params
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        with _torch.hooks_suspended(ctx.params):
            return None, *_torch.vjp(ctx.tensors, ctx.params, upstream, torch.is_grad_enabled())
