"""A call in torchdiffeq's terms, solved by haltode as a batch of one row."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.choices import FIXED_STEP_METHODS, MethodName
from haltode.core.tableaus import TABLEAUS
from haltode.frontend.arguments import build_problem, read_atol, read_state
from haltode.frontend.solve import run_engine, solver_mode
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
_CALLBACKS = {
    f"callback_{step}{of}"
    for step in ("step", "accept_step", "reject_step")
    for of in ("", "_adjoint")
}
_FEWEST_EVALUATIONS = 32  # that are worth a trace, or half as many with their gradient
# torchdiffeq's limits.
_MOST_STEPS, _MOST_FIXED_STEPS_TO_AN_EVENT = 2**31 - 1, 20_000


def _each(function: Function, *states: Any) -> Any:
    """Apply a function to states, which are tensors or tuples of them."""
    if isinstance(states[0], Tensor):
        return function(*states)
    return tuple(function(*parts) for parts in zip(*states, strict=True))


def _parts(state: Any) -> tuple[Any, ...]:
    return state if isinstance(state, tuple) else (state,)


def is_real(y0: Any) -> bool:
    parts = _parts(y0)
    kinds = {part.dtype if isinstance(part, Tensor) and part.numel() else None for part in parts}
    return kinds in ({torch.float32}, {torch.float64})


def is_complex(y0: Any) -> bool:
    return all(isinstance(part, Tensor) and part.is_complex() for part in _parts(y0))


def as_complex(state: Any) -> Any:
    return _each(lambda part: torch.complex(*part.unbind(-1)), state)


class _RowByRow:
    """A function of one system at a scalar time, as one of many rows, each at its own time."""

    def __init__(self, function: Function, is_event: bool = False) -> None:
        self.function, self.is_event = function, is_event
        # What tells one function's recordings from another's. A wrapper may be new at each solve.
        self.__code__ = getattr(function, "__code__", type(function))

    def __call__(self, t: Tensor, y: Any) -> Any:
        if (count := t.shape[0]) == 1:
            return self._on_row(0, t, y)
        # The next call may write into the same buffer.
        rows = [_each(torch.clone, self._on_row(row, t, y)) for row in range(count)]
        return _each(lambda *parts: torch.cat(parts), *rows)

    def _on_row(self, row: int, t: Tensor, y: Any) -> Any:
        out = self.function(t[row], _each(lambda part: part[row], y))
        return out.reshape(1, -1) if self.is_event else _each(_as_one_row, y, out)


def _as_one_row(states: Tensor, slope: Tensor) -> Tensor:
    shape = states.shape[1:]
    return slope.reshape(1, *shape) if slope.numel() == shape.numel() else slope.expand(1, *shape)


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
    def has_fixed_steps(self) -> bool:
        return _METHODS.get(self.method) in FIXED_STEP_METHODS

    @property
    def is_too_short(self) -> bool:
        """Whether its few fixed steps would take torchdiffeq less time than a trace takes."""
        if not self.has_fixed_steps or self.method_is_only_ours or not isinstance(self.t, Tensor):
            return False
        steps, dt = self.t.numel() - 1, (self.options or {}).get("step_size")
        if dt and self.t.ndim == 1 and steps > 0 and not _torch.is_wrapped(self.t):
            times = self.t.tolist()
            steps = abs(times[-1] - times[0]) / float(dt)
        least = _FEWEST_EVALUATIONS // (2 if torch.is_grad_enabled() else 1)
        return steps * len(TABLEAUS[_METHODS[self.method]].c) < least

    def why_not_by_default(self, adjoint: Adjoint) -> str | None:
        """Why torchdiffeq is to run this call, though haltode's solver has no `obstacle`."""
        if _torch.is_any_autocast_enabled():
            return "torchdiffeq runs the field under autocast"
        if _torch.in_forward_mode() or _torch.are_transforms_active() or _torch.is_being_traced():
            return "a transform of torch's is active"
        if not _parts(self.y0)[0].is_cpu or not self.t.is_cpu:
            return "the state is not on a CPU"
        if len(self.t) == 1 or self.is_too_short:
            return "it is too short to gain"
        if self.has_fixed_steps and self.t.requires_grad and torch.is_grad_enabled():
            return "the times of fixed steps require grad"
        if self.has_fixed_steps and self.event_fn is not None:
            return "torchdiffeq finds an event on a straight line between two fixed steps"
        if self.has_fixed_steps and adjoint.name != "backprop" and torch.is_grad_enabled():
            return "torchdiffeq's adjoint takes fixed steps of its own, and so has another gradient"
        return None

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
        fixed, t, options = self.has_fixed_steps, self.t, self.options or {}
        if others := set(options) - ({"step_size"} if fixed else _ADAPTIVE_OPTIONS):
            return f"the options {sorted(others)}"
        if not is_real(self.y0):
            return "states that are empty, or not all float32 or all float64"
        if _has_callbacks(self.func):
            return "callbacks"
        atols = self.atol if isinstance(self.atol, tuple | list) else [self.atol]
        one_rtol = isinstance(self.rtol, float) or torch.as_tensor(self.rtol).ndim == 0
        if not one_rtol or not all(map(_is_positive, (self.rtol, *atols))):
            return "a tolerance of zero or infinity, or an `rtol` for each component"
        if not _is_monotonic(t):
            return "a `t` that is not a strictly monotonic vector"
        if self.event_fn is not None and (len(t) != 2 or (fixed and not options.get("step_size"))):
            return "an event without two times in `t`, or without `step_size` for a fixed step"
        return None

    def solve(
        self, adjoint: Adjoint, params: tuple[Tensor, ...] | None, only_fused: bool = False
    ) -> Any:
        """If `params` is given, no other tensor of the field's gets a gradient."""
        method, options = _METHODS[self.method], self.options or {}
        fixed = method in FIXED_STEP_METHODS
        y0, t = _each(lambda part: part[None], self.y0), self.t
        event = grid = weights = None
        ends: Any = (
            (t[0], t[-1])
            if _torch.is_tracked(t) or _torch.is_wrapped(t)
            else t[:: max(len(t) - 1, 1)].tolist()
        )
        t0, t1 = ends[0], ends[-1]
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
        # The kernel's grid has no gradient, and its results are not shaped for a transform.
        needs_autograd = (fixed and _torch.is_tracked(t)) or _torch.are_transforms_active()
        settings = Settings.check(
            method,
            adjoint,
            engine="batched" if needs_autograd else "auto",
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
                t0,
                t1,
                settings,
                event=event,
                jump_t=jump_t,
                t_eval=saved,
                params=params,
                one_system=True,
                only_fused=only_fused,
                detach_time=True,
                time_dtype=t.dtype,
                only_params=params is not None and adjoint.name != "backprop",
            )
            if grid is not None:
                problem = replace(problem, grid=grid[1:].detach().to(problem.span.t0))
            _, result = run_engine(problem)

        if self.event_fn is not None:
            return result.t[0].to(t), layout.unflatten(torch.cat([flat, result.y]))
        assert result.ys is not None
        states = result.ys.squeeze(0)
        if weights is not None:
            before, after = states.chunk(2)
            states = before.lerp(after, weights.to(states)[:, None])
        return layout.unflatten(states)


def _has_callbacks(func: Function) -> bool:
    names = getattr(func, "__dict__", {}), *map(vars, type(func).__mro__)
    return not all(own.keys().isdisjoint(_CALLBACKS) for own in names)


def _is_positive(tolerance: Any) -> bool:
    if isinstance(tolerance, float):
        return 0 < tolerance < math.inf
    each = torch.as_tensor(tolerance)
    return bool(((each > 0) & each.isfinite()).all())


def _is_monotonic(t: Any) -> bool:
    if not (isinstance(t, Tensor) and t.ndim == 1 and len(t) and t.is_floating_point()):
        return False
    if _torch.is_wrapped(t):
        return bool(t.isfinite().all() and t.diff().sign().sum().abs() == len(t) - 1)
    times = t.tolist()
    in_order = operator.lt if times[0] < times[-1] else operator.gt
    return math.isfinite(times[-1] - times[0]) and all(map(in_order, times, times[1:]))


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
