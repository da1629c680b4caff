"""A call in torchdiffeq's terms, solved by haltode as a batch of one row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from haltode._torch import is_any_autocast_enabled
from haltode.choices import FIXED_STEP_METHODS, MethodName
from haltode.frontend.arguments import build_problem, read_atol, read_state
from haltode.frontend.solve import solve_problem, solver_mode
from haltode.options import Adjoint, Settings
from haltode.sensitivity.failures import no_slope
from haltode.solvers.batched.adjoints.backprop import follow_root, taylor_step

Function = Callable[..., Any]

_SHARED_METHODS: dict[str | None, MethodName] = {
    None: "dopri5",
    "dopri5": "dopri5",
    "bosh3": "bosh3",
    "rk4": "rk4",
    "heun2": "heun",
    "midpoint": "midpoint",
    "euler": "euler",
}
_OUR_METHODS: dict[str | None, MethodName] = {"tsit5": "tsit5", "heun": "heun", "radau5": "radau5"}
_METHODS = _SHARED_METHODS | _OUR_METHODS
_ADAPTIVE_OPTIONS = {"first_step", "max_step", "max_num_steps", "jump_t"}
# torchdiffeq's limits.
_MOST_STEPS, _MOST_FIXED_STEPS_TO_AN_EVENT = 2**31 - 1, 20_000


def _each(function: Function, *states: Any) -> Any:
    """Apply a function to states, which are tensors or tuples of them."""
    if isinstance(states[0], Tensor):
        return function(*states)
    return tuple(function(*parts) for parts in zip(*states, strict=True))


def is_real(y0: Any) -> bool:
    parts = y0 if isinstance(y0, tuple) else (y0,)
    kinds = {part.dtype if isinstance(part, Tensor) and part.numel() else None for part in parts}
    return kinds in ({torch.float32}, {torch.float64})


def is_complex(y0: Any) -> bool:
    parts = y0 if isinstance(y0, tuple) else (y0,)
    return all(isinstance(part, Tensor) and part.is_complex() for part in parts)


def as_complex(state: Any) -> Any:
    return _each(lambda part: torch.complex(*part.unbind(-1)), state)


class _RowByRow:
    """A function of one system at a scalar time, as one of many rows, each at its own time."""

    def __init__(self, function: Function, is_event: bool = False) -> None:
        self.function, self.is_event = function, is_event

    def __call__(self, t: Tensor, y: Any) -> Any:
        results = []
        for row, time in enumerate(t.unbind()):
            state = _each(lambda part: part[row], y)  # noqa: B023
            out = self.function(time, state)
            out = out.reshape(-1) if self.is_event else _each(_shaped_like, state, out)
            # The next call may write into the same buffer.
            results.append(out if row == len(t) - 1 else _each(torch.clone, out))
        return _each(lambda *rows: rows[0][None] if len(rows) == 1 else torch.stack(rows), *results)


def _shaped_like(state: Tensor, slope: Tensor) -> Tensor:
    return slope.reshape(state.shape) if slope.numel() == state.numel() else slope.expand_as(state)


@dataclass(frozen=True)
class OdeintCall:
    """The arguments of `torchdiffeq.odeint`."""

    func: Function
    y0: Any
    t: Tensor
    rtol: Any
    atol: Any
    method: str | None
    options: dict[str, Any] | None
    event_fn: Function | None

    @property
    def method_is_only_ours(self) -> bool:
        return self.method in _OUR_METHODS

    @property
    def differs_in_haltode(self) -> bool:
        """Whether haltode's answer, although as right, would be noticeably another.

        torchdiffeq runs the field under autocast. With a fixed step, its adjoint lays out a new
        grid between each two times, and integrates the parameters by the same steps.
        """
        fixed = _METHODS.get(self.method) in FIXED_STEP_METHODS
        return fixed or is_any_autocast_enabled()

    def in_real_numbers(self) -> "OdeintCall":
        """The same call, with the two parts of each complex number along a last axis."""

        def wrap(function: Function, convert: Function) -> Function:
            return lambda t, y: convert(function(t, as_complex(y)))

        def to_real(state: Any) -> Any:
            return _each(
                lambda part, like: torch.view_as_real(part.to(like.dtype).resolve_conj()),
                state,
                self.y0,
            )

        event_fn = self.event_fn and wrap(self.event_fn, lambda g: g)
        return replace(self, func=wrap(self.func, to_real), y0=to_real(self.y0), event_fn=event_fn)

    def obstacle(self) -> str | None:
        """What haltode's solver does not implement in this call, if anything."""
        if self.method not in _METHODS:
            return f"the method {self.method!r}"
        fixed, t, options = _METHODS[self.method] in FIXED_STEP_METHODS, self.t, self.options or {}
        if others := set(options) - ({"step_size"} if fixed else _ADAPTIVE_OPTIONS):
            return f"the options {sorted(others)}"
        if not is_real(self.y0):
            return "states that are empty, or not all float32 or all float64"
        if any(name.startswith("callback_") for name in dir(self.func)):
            return "callbacks"
        atols = self.atol if isinstance(self.atol, tuple | list) else [self.atol]
        one_rtol = torch.as_tensor(self.rtol).ndim == 0
        tolerances = map(torch.as_tensor, (self.rtol, *atols))
        if not one_rtol or not all(((x > 0) & x.isfinite()).all() for x in tolerances):
            return "a tolerance of zero or infinity, or an `rtol` for each component"
        ordered = isinstance(t, Tensor) and t.ndim == 1 and len(t) and t.is_floating_point()
        if not (ordered and t.isfinite().all() and t.diff().sign().sum().abs() == len(t) - 1):
            return "a `t` that is not a strictly monotonic vector"
        if self.event_fn is not None and (len(t) != 2 or (fixed and not options.get("step_size"))):
            return "an event without two times in `t`, or without `step_size` for a fixed step"
        return None

    def solve(self, adjoint: Adjoint, params: tuple[Tensor, ...] | None) -> Any:
        """If `params` is given, no other tensor of the field's gets a gradient."""
        method, options = _METHODS[self.method], self.options or {}
        fixed = method in FIXED_STEP_METHODS
        y0, t = _each(lambda part: part[None], self.y0), self.t
        event = grid = weights = None
        t1: Tensor | float = t[-1]
        dt = options.get("step_size" if fixed else "first_step")
        dt = None if dt is None else float(dt)
        max_steps = int(options.get("max_num_steps", _MOST_STEPS)) * max(len(t) - 1, 1)

        if self.event_fn is not None:
            with torch.no_grad():
                at_once = (self.event_fn(t[0], self.y0) == 0).any()
            event = None if at_once else _RowByRow(self.event_fn, is_event=True)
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
        settings = Settings.check(
            method,
            adjoint,
            engine="batched",
            rtol=float(self.rtol),
            atol=read_atol(self.atol, layout, flat),
            dt=dt,
            dt_max=None if longest == math.inf else longest,
            max_steps=max_steps,
            three_eighths=method == "rk4",
        )
        with solver_mode(flat.device):
            problem = build_problem(
                _RowByRow(self.func),
                flat,
                layout,
                t[0],
                t1,
                settings,
                event=event,
                jump_t=jump_t,
                t_eval=saved,
                params=params,
                one_system=True,
                detach_time=True,
                time_dtype=t.dtype,
                only_params=params is not None and adjoint.name != "backprop",
            )
            if grid is not None:
                problem = replace(problem, grid=grid[1:].detach().to(problem.span.t0))
            sol = solve_problem(problem)

        if self.event_fn is not None:
            return sol.t[0].to(t), _each(lambda first, last: torch.cat([first, last]), y0, sol.y)
        if weights is None:
            return _each(lambda part: part[0], sol.ys)

        def join(part: Tensor) -> Tensor:
            before, after = part[0].chunk(2)
            return before.lerp(after, weights.to(part).view(-1, *[1] * (before.ndim - 1)))

        return _each(join, sol.ys)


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


def with_moving_root(
    func: Function, event_fn: Function, t0: Tensor, stop: Tensor, states: Any
) -> tuple[Tensor, Any]:
    """From states whose gradients take the `stop` as a constant, results that let it move."""
    y, layout = read_state(_each(lambda part: part[-1:], states))
    first, _ = read_state(_each(lambda part: part[:1].detach(), states))
    root = stop.detach().reshape(1).to(y.device)

    def field(t: Tensor, y: Tensor) -> Tensor:
        slope = _RowByRow(func)(t.to(y.dtype), layout.unflatten(y))
        return layout.flatten("func", slope, 1, y.dtype)

    def event_values(t: Tensor, y: Tensor) -> Tensor:
        return _RowByRow(event_fn, is_event=True)(t.to(y.dtype), layout.unflatten(y))[0]

    def state(t: Tensor) -> Tensor:
        return taylor_step(field, root.clone(), y, t - root)

    with torch.no_grad():
        fired = (
            event_values(root, y) * event_values(t0.reshape(1).to(root), first).sign()
        ).argmin()[None]
    with torch.enable_grad():
        probe = root.clone().requires_grad_()
        line = y.detach() + (probe - root).to(y.dtype) * field(root.clone(), y.detach()).detach()
        if not (g := event_values(probe, line)[fired]).requires_grad:
            return stop, states
        slope = torch.autograd.grad(g, probe, materialize_grads=True)[0].detach()
    steep = bool((1 / slope).isfinite())
    moved = follow_root(
        lambda t: event_values(t, state(t))[fired], root, slope if steep else slope + 1
    )
    if moved.requires_grad and not steep:
        moved.register_hook(_refuse)
    last = layout.unflatten(state(moved))
    return moved[0].to(stop), _each(lambda old, new: torch.cat([old[:-1], new]), states, last)


def _refuse(gradient: Tensor) -> None:
    if gradient.any():
        raise no_slope([0])
