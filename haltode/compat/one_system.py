"""A call in torchdiffeq's terms, solved by haltode as a batch of one row."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.choices import FIXED_STEP_METHODS
from haltode.compat.call import METHODS, OdeintCall, Outline
from haltode.compat.states import RowByRow, each, parts_of
from haltode.core.functions import UserFunction
from haltode.core.problem import Problem, changed
from haltode.frontend.arguments import build_problem, read_atol, read_params, read_state
from haltode.frontend.solve import run_engine, solver_mode
from haltode.options import Adjoint, Settings

# torchdiffeq's limits.
_MOST_STEPS, _MOST_FIXED_STEPS_TO_AN_EVENT = 2**31 - 1, 20_000


def solve_as_one_system(
    call: OdeintCall, adjoint: Adjoint, params: tuple[Tensor, ...] | None, only_fused: bool = False
) -> Any:
    """If `params` is given, no other tensor of the field's gets a gradient."""
    flags: dict[str, Any] = {"params": read_params(params), "only_fused": only_fused}
    flags["only_params"] = params is not None and adjoint.name != "backprop"
    with solver_mode(parts_of(call.y0)[0].device):
        if only_fused and call.outline is not None:
            problem, weights = _problem_of(call.outline, adjoint)
            system, layout = problem.system, problem.system.field.layout
            field = UserFunction("field", RowByRow(call.func), layout, one_system=True)
            flat = [part.reshape(1, -1) for part in parts_of(call.y0)]
            y0 = flat[0] if len(flat) == 1 else torch.cat(flat, 1)
            problem = changed(problem, system=changed(system, field=field), y0=y0, **flags)
        else:
            problem, weights = _as_problem(call, adjoint)
            problem = replace(problem, **flags)
        _, result = run_engine(problem)
    layout = problem.system.field.layout
    if result.ys is None:
        return result.t[0].to(call.t), layout.unflatten(torch.cat([problem.y0, result.y]))
    if weights is None and layout.tree is None:
        shape = call.t.shape[0], *layout.shapes[0]
        return result.ys if result.ys.shape == shape else result.ys.view(shape)
    states = result.ys.view(-1, layout.size)
    if weights is not None:
        before, after = states.chunk(2)
        states = before.lerp(after, weights.to(states)[:, None])
    return layout.unflatten(states)


@lru_cache(maxsize=16)
def _problem_of(outline: Outline, adjoint: Adjoint) -> tuple[Problem, Tensor | None]:
    problem, weights = _as_problem(outline.example(), adjoint)
    return replace(problem, y0=problem.y0.new_empty(0)), weights


def _as_problem(call: OdeintCall, adjoint: Adjoint) -> tuple[Problem, Tensor | None]:
    """And where the times of `t` lie between the saved ones, unless they are those."""
    method, options = METHODS[call.method], call.options or {}
    fixed = method in FIXED_STEP_METHODS
    y0, t = each(lambda part: part[None], call.y0), call.t
    event = grid = weights = None
    ends: Any = t if _torch.is_tracked(t) or _torch.is_wrapped(t) else t.tolist()
    t0, t1 = ends[0], ends[-1]
    dt = options.get("step_size" if fixed else "first_step")
    dt = None if dt is None else float(dt)
    max_steps = int(options.get("max_num_steps", _MOST_STEPS)) * max(len(t) - 1, 1)

    if call.event_fn is not None:
        with torch.no_grad():
            at_once = (call.event_fn(t[0], call.y0) == 0).any()
        event = None if at_once else RowByRow(call.event_fn, is_event=True)
        t1 = t[0].detach() if at_once else math.inf if t[1] > t[0] else -math.inf
        max_steps = _MOST_FIXED_STEPS_TO_AN_EVENT if fixed else max_steps
        saved = None
    elif fixed:
        grid = t if dt is None else _grid(t, dt)
        saved, weights = (t, None) if dt is None else _between(grid, t)
        dt = dt or float((t[-1] - t[0]).detach().abs()) or 1.0
    else:
        saved = t

    jump_t, longest = options.get("jump_t"), float(options.get("max_step", math.inf))
    flat, layout = read_state(y0)
    # The kernel's grid has no gradient, and its results are not shaped for a transform.
    needs_autograd = (fixed and _torch.is_tracked(t)) or _torch.are_transforms_active()
    settings = Settings.check(
        method,
        adjoint,
        engine="batched" if needs_autograd else "auto",
        rtol=float(call.rtol),
        atol=read_atol(call.atol, layout, flat),
        dt=dt,
        dt_max=None if longest == math.inf else longest,
        max_steps=max_steps,
        three_eighths=method == "rk4",
    )
    problem = build_problem(
        RowByRow(call.func),
        flat,
        layout,
        t0,
        t1,
        settings,
        event=event,
        jump_t=jump_t,
        t_eval=saved,
        one_system=True,
        detach_time=True,
        time_dtype=t.dtype,
    )
    if grid is not None:
        problem = replace(problem, grid=grid[1:].detach().to(problem.span.t0))
    return problem, weights


def _grid(t: Tensor, dt: float) -> Tensor:
    """Steps of `dt` from the first time, of which the last is cut short at the last time."""
    span = t[-1] - t[0]
    count = math.ceil((span.detach().abs() / dt).item())
    grid = t[0] + span.detach().sign() * dt * torch.arange(count).to(t)
    return torch.cat([grid[(t[-1] - grid) * span > 0], t[-1:]])


def _between(grid: Tensor, t: Tensor) -> tuple[Tensor, Tensor | None]:
    """torchdiffeq joins fixed steps by lines: the ends on either side of each time, and weights."""
    if len(t) == 1:
        return t, None
    sign = (t[-1] - t[0]).detach().sign()
    after = torch.searchsorted(grid.detach() * sign, t.detach() * sign).clamp_(1, len(grid) - 1)
    start, end = grid[after - 1], grid[after]
    return torch.cat([start, end]), (t - start) / (end - start)
