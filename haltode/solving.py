"""`solve`: checks the user's arguments, and joins an engine to an adjoint."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor, nn

from haltode.choices import Adjoint, Engine, Method
from haltode.errors import EngineError
from haltode.sensitivity.adjoints import ADJOINTS, Problem
from haltode.sensitivity.parameters import (
    Pinned,
    check_rows_are_independent,
    find_parameters,
    owners,
)
from haltode.solvers.eager import never_traced
from haltode.solvers.forward import integrate
from haltode.solvers.results import Solution, raise_for_failures
from haltode.solvers.settings import Settings
from haltode.solvers.system import System, clock_dtype


@never_traced
def solve(
    field: Callable[..., Tensor],
    y0: Tensor,
    *,
    t0: float | Tensor = 0.0,
    t1: float | Tensor,
    event: Callable[..., Tensor] | None = None,
    method: Method = "tsit5",
    adjoint: Adjoint = "gauss",
    engine: Engine = "auto",
    rtol: float = 1e-4,
    atol: float | Tensor = 1e-6,
    dt: float | None = None,
    dt_max: float | None = None,
    args: Tensor | tuple[Tensor, ...] | None = None,
    params: Iterable[Tensor] | None = None,
    max_steps: int = 10_000,
    throw: bool = True,
) -> Solution:
    """Solve dy/dt = field(t, y) for a batch, stopping each sample at its own event or at `t1`.

    The field and the event are called on any subset of the rows, in any order, so a row's result
    must depend on that row alone.

    Args:
        field: `field(t, y) -> dy/dt`, with `t` of shape (B,) and `y` of shape (B, ...).
        y0: The initial states, (B, ...), in float32 or float64.
        t0, t1: Numbers or (B,) tensors, which may require grad. `t1 < t0` runs backwards.
        event: `event(t, y) -> (B,)` or `(B, K)`. A sample stops at the first change of sign.
        method: "tsit5" or "dopri5" (adaptive), or "rk4" (classical, with a fixed step).
        adjoint: "gauss" or "quadrature".
        engine: "batched" (a step size for each sample), "torchdiffeq" (one for the batch), or
            "auto".
        rtol, atol: The error allowed in one step. `atol` may have one entry for each component.
        dt: The step of a fixed-step method, or the first step of an adaptive one.
        dt_max: The longest step allowed.
        args: Per-sample data, (B, ...) or a tuple of such, given to `field` and `event` last.
        params: Tensors that plain functions close over. An `nn.Module`'s are found.
        max_steps: How many steps a sample may try, rejected ones included.
        throw: If false, a failed sample gets a status and no gradient instead of an exception.

    Returns:
        The state `y` and time `t` of each stop, both differentiable; the `event` that fired, or
        −1; each sample's `status`; and `stats`.

    Raises:
        SolveError: Some samples failed, and `throw` is true.
    """
    settings = Settings(method, adjoint, engine, rtol, atol, dt, dt_max, max_steps, throw)
    if engine == "fused":
        raise EngineError(
            "The fused engine runs halting blocks only. Use `haltode.HaltingODE`, or pass "
            "engine='batched'."
        )
    return solve_with(settings, field, y0, t0, t1, event, args, params)


def solve_with(
    settings: Settings,
    field: Callable[..., Tensor],
    y0: Tensor,
    t0: float | Tensor,
    t1: float | Tensor,
    event: Callable[..., Tensor] | None,
    args: Tensor | tuple[Tensor, ...] | None = None,
    params: Iterable[Tensor] | None = None,
    detach_time: bool = False,
) -> Solution:
    """`solve` on a PyTorch engine, with settings that are already checked."""
    check_states("y0", y0)
    for name, function in (("field", field), ("event", field if event is None else event)):
        if not callable(function):
            raise TypeError(f"`{name}` must be a function or a module, not {function!r}.")
    start, end = _times("t0", t0, y0), _times("t1", t1, y0)
    flat = y0.reshape(len(y0), y0.shape[1:].numel())
    data = _per_sample(args, len(y0))
    declared = _tensors(params)
    for module in owners(field, event):
        check_rows_are_independent(module)
        declared += module.parameters()
    settings = replace(
        settings,
        engine="batched" if settings.engine == "auto" else settings.engine,
        atol=_flat_atol(settings.atol, y0),
    )
    system = System(
        Pinned(field) if isinstance(field, nn.Module) else field,
        Pinned(event) if isinstance(event, nn.Module) else event,
        tuple(y0.shape[1:]),
        tuple(arg.detach() for arg in data),
        isinstance(args, tuple | list),
    )

    # Half precision would drown the error estimate, and the backward pass must see the same field.
    with torch.autocast(y0.device.type, enabled=False):
        inputs: tuple[Tensor, ...] = ()
        if torch.is_grad_enabled():
            inputs = (flat, start, end, *data, *find_parameters(system, declared, start, flat))
        if any(tensor.requires_grad for tensor in inputs):
            problem = Problem(system, settings, detach_time)
            out = Solution(*ADJOINTS[settings.adjoint].apply(problem, *inputs))
        else:
            with torch.no_grad():
                out, _ = integrate(system, flat, start, end, settings, record=False)

    if settings.throw:
        raise_for_failures(out.status, out.t, settings.max_steps)
    return replace(out, y=out.y.reshape(y0.shape), t=out.t.to(y0.dtype))


def check_states(name: str, y: object) -> None:
    if not isinstance(y, Tensor):
        raise TypeError(f"`{name}` must be a tensor, not {type(y).__name__}.")
    if y.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"`{name}` must be float32 or float64, not {y.dtype}. Call `.float()`.")
    if y.ndim == 0 or y.shape[1:].numel() == 0:
        raise ValueError(
            f"`{name}` has shape {tuple(y.shape)}. It must be (batch, ...), with at least one "
            f"number for each sample; a single sample is `{name}[None]`."
        )


def _times(name: str, t: object, y0: Tensor) -> Tensor:
    if not isinstance(t, Tensor | Real):
        raise TypeError(f"`{name}` must be a number or a tensor, not {type(t).__name__}.")
    times = torch.as_tensor(t, dtype=clock_dtype(y0.device), device=y0.device)
    if times.shape not in ((), (1,), (len(y0),)):
        raise ValueError(
            f"`{name}` has shape {tuple(times.shape)}. Give one time, or one for each of the "
            f"{len(y0)} samples."
        )
    if not times.isfinite().all():
        raise ValueError(f"`{name}` must be finite. To wait for an event, give a generous `t1`.")
    return times.expand(len(y0))


def _per_sample(args: object, batch: int) -> tuple[Tensor, ...]:
    data = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    for arg in data:
        if not isinstance(arg, Tensor) or arg.shape[:1] != (batch,):
            got = f"shape {tuple(arg.shape)}" if isinstance(arg, Tensor) else type(arg).__name__
            raise ValueError(
                f"`args` must hold tensors with one row for each of the {batch} samples, but got "
                f"{got}. Close over data that the samples share."
            )
    return data


def _tensors(params: Iterable[Tensor] | None) -> list[Tensor]:
    tensors = [] if params is None else [params] if isinstance(params, Tensor) else list(params)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"`params` must hold tensors, not {type(tensor).__name__}. For a module, pass "
                "`module.parameters()`."
            )
    return tensors


def _flat_atol(atol: float | Tensor, y0: Tensor) -> float | Tensor:
    if not isinstance(atol, Tensor):
        return atol
    try:
        return atol.detach().to(y0).expand(y0.shape[1:]).reshape(-1)
    except RuntimeError:
        raise ValueError(
            f"`atol` has shape {tuple(atol.shape)}, which does not broadcast to one sample's "
            f"state, {tuple(y0.shape[1:])}."
        ) from None
